"""The Router: the process that holds the queues. It joins this package's parts together.

A request comes in through `api` on a gateway, is parsed and authorised in `request`, and is then
held there by a `relay.frontend.FrontEnd`. That reports it through `control` to the `flow` core,
which decides when and where it runs. `engines` watches the engines. When a request ends,
`telemetry` counts it and `usage` bills it. Nothing here needs Ray, which `deployment` adds.
"""

import asyncio
import dataclasses
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from router.clock import Clock, LiveClock
from router.config.routing import RouterConfig
from router.control.hub import Hub
from router.control.local import LocalControl
from router.control.quarantine import Quarantine
from router.division import ALONE, FIRST, Seat
from router.driver import CoreDriver
from router.engines.monitor import Engines
from router.errors import ApiError
from router.flow.core import FlowCore
from router.flow.events import Command, Outlook, OutlookChanged
from router.jobs import JobSummary
from router.peers import Answer, Arguments, Peer, Peers
from router.request.access import Catalog
from router.request.record import RequestRecord
from router.table import AdminReply, FleetLink, Report, Table
from router.telemetry.engine_metrics import EngineMetrics
from router.telemetry.explain import RecentRequests
from router.telemetry.history import History
from router.telemetry.metrics import Metrics, ScalingMetrics
from router.telemetry.status import (
    FaultReport,
    LimitReport,
    SchedulerPluginReport,
    describe_jobs,
    describe_models,
    job_warnings,
    with_empty_queues,
)
from router.timings import DEFAULT_TIMINGS, Timings
from router.usage.carryover import Carryover
from router.usage.ledger import UsageLedger, joined_status

logger = logging.getLogger("sluice")

# In seconds, for calls to the fleet.
SYNC_RETRY_INTERVAL = 0.5
STATUS_TIMEOUT = 3.0
ADMIN_TIMEOUT = 60.0


class Router:
    """Owns the flow core and all that feeds it, and keeps them in step with the fleet's table.

    `gateways` is how many the config asks for, and `ledger` is the path of the usage ledger.
    `seat` says which models it has. The first of several Routers has the others as `peers`.
    Only tests and benchmarks pass `timings`, `clock` or `core`.
    """

    config: RouterConfig  # of the whole app; it comes with the first table

    def __init__(
        self,
        fleet: FleetLink,
        gateways: int = 1,
        ledger: Path | None = None,
        *,
        seat: Seat = ALONE,
        peers: Sequence[Peer] = (),
        timings: Timings = DEFAULT_TIMINGS,
        clock: Clock | None = None,
        core: FlowCore | None = None,
    ) -> None:
        self.seat = seat
        self.peers = Peers(self, peers)
        self.timings = timings
        self.clock = clock or LiveClock()
        self.driver = CoreDriver(core or FlowCore(explains=True), self.clock, self._deliver)
        self.snapshots = snapshots = self.driver.snapshots
        self.engines = Engines(self.driver, timings)

        self.metrics = Metrics(snapshots, self._open_records)
        self.recent = RecentRequests(snapshots, self._open_records, self.clock, timings)
        self.history = History(snapshots, self.engines.plugin_totals, self.clock, timings)
        self._limits = LimitReport(snapshots)
        self._scaling = ScalingMetrics()
        self._faults = FaultReport(snapshots)
        self._scheduler_plugins = SchedulerPluginReport(self.engines)
        self.usage = UsageLedger(ledger) if ledger else None
        self._carryover = Carryover(self.driver, self.usage)

        quarantine = Quarantine(lambda bulletin: self.gateways.announce(bulletin))
        self._control = control = LocalControl(
            self.driver,
            self.engines,
            self.metrics,
            self.recent,
            self.history,
            self.usage,
            quarantine,
        )
        self.gateways: Hub = Hub(control, self._carryover, gateways, seat.division, timings)
        self._register_metrics()

        self._fleet = fleet
        self._id = uuid.uuid4().hex
        self._table: Table | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Wait for the fleet's first table, and from then on follow the fleet in the background."""
        while not self._table:
            await self._sync()
        if self.usage:
            self.usage.start()
        work = [self._keep_syncing(), self.peers.keep_in_touch()]
        self._tasks = list(map(asyncio.create_task, work))
        self.history.start()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.history.close()
        self.gateways.close()
        await self.engines.close()
        if self.usage:
            await asyncio.to_thread(self.usage.close)

    def apply(self, table: Table) -> None:
        """Put a table from the fleet in force, unless it is no newer than the one that is."""
        if self._table and table.version <= self._table.version:
            return
        # Gateways also get the backends that have just gone: a `Dispatch` to one may be on its way.
        known = [dataclasses.replace(engine.backend, draining=True) for engine in self.engines]
        own = table.part_for(self.seat)
        is_first = self.seat.index == FIRST
        self.gateways.configure(table.config if is_first else None, [*known, *own.backends])
        if not self._table or table.config != self.config:
            self._configure(table.config, own.config)
        self._table = own
        self.engines.update(own)
        if self.usage:
            self.usage.hold_gpus(table.gpus)
        if is_first:
            self._scaling.scales = table.scales
            self._scaling.sharing = table.sharing
            self._faults.in_fleet = table.faults
        for name in own.config.models:
            self.driver.handle(OutlookChanged(name, table.outlooks.get(name, Outlook())))

    @property
    def jobs(self) -> list[JobSummary]:
        """The batches that have not ended and the few that ended last, oldest first."""
        return self._control.jobs

    async def ask_every(
        self, question: Callable[["Router", *Arguments], Awaitable[Answer]], *arguments: *Arguments
    ) -> list[Answer]:
        """Run a function in every Router, and return the answers that come, this one's first."""
        others = await self.peers.ask_all(question, *arguments)
        return [await question(self, *arguments), *others]

    async def admin(
        self, operation: str, *arguments: Any, wait: float = ADMIN_TIMEOUT
    ) -> AdminReply:
        """Pass an admin operation to the fleet, and wait until any change is in force."""
        try:
            reply = await asyncio.wait_for(self._fleet.admin(operation, *arguments), wait)
        except Exception as error:
            logger.warning("The fleet did not answer %s: %r", operation, error)
            raise ApiError.of(503, "fleet_unavailable", "The fleet did not answer.") from error
        if reply.table:
            await self.peers.ask_all(Router._put_in_force, reply.table)
            await self._put_in_force(reply.table)
            await self._wait_for_gateways_to_apply()
        return reply

    async def status(self) -> dict[str, Any]:
        """Return `/admin/status`: the fleet's status, with what the Router knows laid over it."""
        try:
            fleet = (await self.admin("status", wait=STATUS_TIMEOUT)).body
        except ApiError:
            fleet = {"fleet": "unreachable", "models": {}}
        status = dict(fleet)
        parts = await self.ask_every(Router._own_status, fleet["models"])
        status["gateways"] = self.gateways.describe([part["requests"] for part in parts[1:]])
        if self.usage:
            status["usage"] = joined_status([part["usage"] for part in parts])
        status["warnings"] = [
            *fleet.get("warnings", ()),
            *(warning for part in parts for warning in part["warnings"]),
            *(f"Router {index + 1} does not answer." for index in sorted(self.peers.silent)),
            *job_warnings(self.jobs),
        ]
        status["batches"] = describe_jobs(self.jobs)
        status["limits"] = await self._limits.status()
        status["models"] = with_empty_queues(fleet["models"])  # for a Router that is silent
        for part in parts:
            status["models"] |= part["models"]
        if self.seat.division.routers > 1:
            status["routers"] = [part["router"] for part in parts]
        return status

    async def _own_status(self, fleet: dict[str, Any]) -> dict[str, Any]:
        """Return the part of the status that concerns this Router's models."""
        own = {name: model for name, model in fleet.items() if self.seat.has(name)}
        models = describe_models(self.snapshots, self.engines, self.history, own)
        return {
            "router": {"number": self.seat.index + 1, "pid": os.getpid(), "models": [*models]},
            "models": models,
            "requests": {link.name: len(link.requests) for link in self.gateways.links},
            "usage": self.usage and self.usage.status(),
            "warnings": [
                *self._faults.warnings(self.clock.now),
                *self._scheduler_plugins.warnings(),
            ],
        }

    async def team_status(self, tenant: str) -> dict[str, Any]:
        """Return the part of the status that is one tenant's own."""
        return {
            "tenant": tenant,
            "warnings": list(job_warnings(self.jobs, tenant)),
            "batches": describe_jobs(self.jobs, tenant),
            "limits": await self._limits.status(tenant),
        }

    def _register_metrics(self) -> None:
        registry = self.metrics.registry
        if self.usage:
            registry.register(self.usage)
        if self.seat.index == FIRST:  # these are of the whole app
            registry.register(self._limits)
            meaning = "Gateways that the Router hears from."
            gauge = Gauge("sluice_gateways", meaning, registry=registry)
            gauge.set_function(self.gateways.count_in_sync)
            registry.register(self._scaling)
        registry.register(self._faults)
        registry.register(EngineMetrics(self.engines))
        registry.register(self._scheduler_plugins)

    def _configure(self, config: RouterConfig, own: RouterConfig) -> None:
        self.config = config
        self.catalog = Catalog(config)
        self.metrics.configure(own)
        self.history.listed_tenants = config.tenant_weights
        self.recent.logging = config.monitoring.request_log
        if self.usage:
            tariffs = {name: model.pool_settings.tariff for name, model in config.models.items()}
            self.usage.configure(config.usage, config.tenant_weights, tariffs)
        self.driver.configure(own)

    def _open_records(self) -> list[RequestRecord]:
        return self.gateways.open_records

    def _deliver(self, command: Command) -> None:
        self.gateways.deliver(command)

    async def _put_in_force(self, table: Table) -> None:
        self.apply(table)
        await self._carryover.catch_up()

    async def _wait_for_gateways_to_apply(self) -> None:
        try:
            await asyncio.wait_for(self.gateways.until_applied(), ADMIN_TIMEOUT)
        except TimeoutError:
            message = "The change is made, but a gateway has not confirmed it."
            raise ApiError.of(504, "gateway_unconfirmed", message) from None

    async def _keep_syncing(self) -> None:
        while True:
            await self._sync()

    async def _sync(self) -> None:
        """Send the fleet a report, and apply the newer table that it may answer with."""
        self.engines.forget_unlisted()
        self._faults.log(self.clock.now)
        report = self._report()
        try:
            if table := await self._fleet.sync(report):
                self.apply(table)
        except Exception as error:
            # The last table stays in force: engines outlive the fleet, and so does traffic.
            logger.warning("Could not hear from the fleet: %r", error)
            await asyncio.sleep(SYNC_RETRY_INTERVAL)
        await self._carryover.catch_up()

    def _report(self) -> Report:
        if not self._table:
            return Report(self._id, seat=self.seat)
        if not self.gateways.load_known:
            # A gateway may be using any engine, so the fleet must not scale or take one for idle.
            every = frozenset(backend.endpoint.id for backend in self._table.backends)
            return Report(self._id, self._table.version, busy=every, seat=self.seat)
        scaled = {scale.model for scale in self._table.scales if self.seat.has(scale.model)}
        traffic = {name: self.driver.take_traffic(name) for name in scaled}
        busy = self.engines.busy | self.gateways.busy
        return Report(
            self._id, self._table.version, busy, self.engines.condemned, traffic, self.seat
        )
