"""The fleet as a Ray Serve deployment."""

import asyncio
from typing import Any

from router import ray_compat
from router.deployment import log_to_console
from router.table import AdminReply, Report, Table
from serving.fleet.operations import Admin
from serving.fleet.reconciler import Reconciler
from serving.keyring import Keyring


class FleetDeployment:
    """The Fleet: the Serve replica that runs the reconciler. Only the Router calls it."""

    async def __init__(self, deploy_id: str, args: dict[str, Any]) -> None:  # type: ignore[misc]
        log_to_console()
        ray_compat.keep_to_loopback()
        app = ray_compat.app_name()
        host = await asyncio.to_thread(ray_compat.http_host)
        self._reconciler = Reconciler(app, Keyring(app, host))
        self._admin = Admin(self._reconciler)
        await self._reconciler.start(deploy_id, args)

    async def sync(self, report: Report) -> Table | None:
        """Take the Router's report, and return the routing table if there is a newer one."""
        self._reconciler.check_in_charge()
        return await self._reconciler.sync(report)

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        """Run the admin operation of this name, for one of the Router's admin routes."""
        self._reconciler.check_in_charge()
        reply: AdminReply = await getattr(self._admin, operation)(*arguments)
        return reply

    async def __del__(self) -> None:
        if hasattr(self, "_reconciler"):  # Serve may stop a replica at any point of its start
            self._reconciler.close()
