"""Lets a router run with no Ray, over engines that a benchmark starts itself."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from router.api.server import router_routes
from router.control.wire import RouterAddress
from router.flow.events import Endpoint
from router.gateway import Gateway
from router.router import Router
from router.table import AdminReply, Backend, Report, Table
from serving.config.root import Config
from serving.fleet.publisher import SYNC_WAIT


class FixedFleet:
    """Stands in for the Fleet, with one model whose engines never change.

    The router sends ranks, and reads reports, only if the engines are not `external`.
    """

    def __init__(
        self, config: Config, urls: list[str], served_name: str, external: bool = True
    ) -> None:
        (model,) = config.models
        backends = (
            Backend(Endpoint(u, u), model.name, u, served_name, external=external) for u in urls
        )
        self._table = Table(1, config.routing(), tuple(backends))

    async def sync(self, report: Report) -> Table | None:
        """Return the routing table the first time. Later calls find no change."""
        if report.version:
            await asyncio.sleep(SYNC_WAIT)  # so that the Router does its periodic work
            return None
        return self._table

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        return AdminReply(404, {"error": "This fleet cannot be changed."})


async def open_to(router: Router, *gateways: str, admin_token: str = "-") -> RouterAddress:
    """Start a Router, which will dispatch once the gateways with these names have connected."""

    async def roster() -> set[str]:
        return set(gateways)

    await router.start()
    routes = router_routes(router, admin_token, "none")
    return await router.gateways.open(routes, admin_token, roster)


@contextlib.asynccontextmanager
async def running(
    fleet: FixedFleet, ledger: Path | None = None, admin_token: str = "-"
) -> AsyncIterator[tuple[Router, Gateway]]:
    """Run a Router and one gateway, both in this process."""

    async def find_router() -> RouterAddress:
        return address

    router, gateway = Router(fleet, ledger=ledger), Gateway("only", find_router)
    try:
        address = await open_to(router, gateway.name, admin_token=admin_token)
        await gateway.start()
        yield router, gateway
    finally:
        await gateway.close()
        await router.close()
