"""The fleet as a Serve deployment. Only the Router calls it."""

import asyncio
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from router.deployment import log_to_console
from router.ray_compat import keep_to_loopback
from router.table import AdminReply, Report, Table
from serving.fleet.operations import Admin
from serving.fleet.reconciler import Reconciler
from serving.keyring import Keyring


class FleetDeployment:
    async def __init__(self, deploy: str, args: dict[str, Any]) -> None:  # type: ignore[misc]
        log_to_console()
        keep_to_loopback()
        app = serve.get_replica_context().app_name
        self._reconciler = Reconciler(app, Keyring(app, await asyncio.to_thread(_listening_host)))
        self._admin = Admin(self._reconciler)
        await self._reconciler.start(deploy, args)

    async def sync(self, report: Report) -> Table | None:
        self._reconciler.check_in_charge()
        return await self._reconciler.sync(report)

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        self._reconciler.check_in_charge()
        reply: AdminReply = await getattr(self._admin, operation)(*arguments)
        return reply

    async def __del__(self) -> None:
        if hasattr(self, "_reconciler"):  # Serve may stop it at any point of its start
            self._reconciler.close()


def _listening_host() -> str:
    """Serve has no public view of it, and it may have been started from another file than ours."""
    client = _get_global_client()
    assert client
    return str(client.http_config.host)
