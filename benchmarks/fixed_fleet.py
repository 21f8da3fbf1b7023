"""Lets a router run with no Ray, over engines that a benchmark starts itself."""

import asyncio
from typing import Any

from router.flow.events import Endpoint
from router.table import AdminReply, Backend, Report, Table
from serving.config.root import Config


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
        """Return the routing table the first time. Later calls wait for ever for a change."""
        if report.version:
            await asyncio.Event().wait()
        return self._table

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        return AdminReply(404, {"error": "This fleet cannot be changed."})
