"""Puts the router together and keeps it in step with the fleet. Nothing here needs Ray."""

import asyncio
import dataclasses
import logging
import uuid
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from router.clock import Clock, LiveClock
from router.control.hub import Hub
from router.control.local import LocalControl
from router.driver import CoreDriver
from router.engines.monitor import Engines
from router.errors import ApiError
from router.flow.core import FlowCore
from router.flow.events import Command, Outlook, OutlookChanged
from router.relay.frontend import FrontEnd
from router.request.record import RequestRecord
from router.table import AdminReply, FleetLink, Report, Table
from router.telemetry.explain import RecentRequests
from router.telemetry.history import History
from router.telemetry.metrics import Metrics, ScalingMetrics
from router.telemetry.status import FaultReport, LimitReport, describe_models
from router.timings import DEFAULT_TIMINGS, Timings
from router.usage.budgets import BudgetLoader
from router.usage.ledger import UsageLedger

logger = logging.getLogger("sluice")

RETRY_INTERVAL = 0.5
STATUS_TIMEOUT = 3.0
ADMIN_TIMEOUT = 60.0


class Router:
    def __init__(
        self,
        fleet: FleetLink,
        gateways: int = 0,
        ledger: Path | None = None,
        *,
        timings: Timings = DEFAULT_TIMINGS,
        clock: Clock | None = None,
    ) -> None:
        self.timings = timings
        self.clock = clock or LiveClock()
        self.driver = CoreDriver(FlowCore(explains=True), self.clock, self._deliver)
        self.snapshots = snapshots = self.driver.snapshots
        self.engines = Engines(self.driver, timings)
        self.metrics = Metrics(snapshots, self._open_records)
        self.recent = RecentRequests(snapshots, self._open_records, self.clock, timings)
        self.history = History(snapshots, self.clock, timings)
        self.usage = UsageLedger(ledger) if ledger else None
        if self.usage:
            self.metrics.registry.register(self.usage)
        self._budgets = BudgetLoader(self.driver, self.usage)
        self._limits = LimitReport(snapshots)
        self.metrics.registry.register(self._limits)
        control = LocalControl(
            self.driver, self.engines, self.metrics, self.recent, self.history, self.usage
        )
        self.front = FrontEnd(control)
        self.gateways = Hub(control, gateways, timings)
        if gateways:
            meaning = "Gateways that the Router hears from."
            gauge = Gauge("sluice_gateways", meaning, registry=self.metrics.registry)
            gauge.set_function(self.gateways.count_present)
        self._scaling = ScalingMetrics()
        self.metrics.registry.register(self._scaling)
        self._faults = FaultReport(snapshots)
        self.metrics.registry.register(self._faults)
        self._fleet = fleet
        self._id = uuid.uuid4().hex
        self._table: Table | None = None
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self.usage:
            self.usage.start()
        while not self._table:
            await self._sync()
        self._following = asyncio.create_task(self._follow())
        self.history.start()

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
        self.history.close()
        self.gateways.close()
        await self.engines.close()
        if self.usage:
            await asyncio.to_thread(self.usage.close)

    def apply(self, table: Table) -> None:
        if self._table and table.version <= self._table.version:
            return
        # With those no longer listed, since a `Dispatch` to one may still be on its way.
        known = [dataclasses.replace(engine.backend, draining=True) for engine in self.engines]
        self.gateways.offer(table.config, [*known, *table.backends])
        if not self._table or table.config != self._table.config:
            self.front.configure(table.config)
            self.metrics.configure(table.config)
            self.history.listed = table.config.weights
            self.recent.logging = table.config.monitoring.request_log
            if self.usage:
                self.usage.configure(table.config.usage, table.config.weights)
            self.driver.configure(table.config)
        self._table = table
        self.engines.update(table)
        self._scaling.scales, self._faults.in_fleet = table.scales, table.faults
        for name in table.config.models:
            self.driver.handle(OutlookChanged(name, table.outlooks.get(name, Outlook())))

    def is_ready(self, name: str) -> bool:
        targets = self.front.catalog.targets(name)
        able = all(self.snapshots.can_serve(target.model, target.adapter) for target in targets)
        return able and not self.front.stopping

    async def admin(
        self, operation: str, *arguments: Any, wait: float = ADMIN_TIMEOUT
    ) -> AdminReply:
        try:
            reply = await asyncio.wait_for(self._fleet.admin(operation, *arguments), wait)
        except Exception as error:
            logger.warning("The fleet did not answer %s: %r", operation, error)
            raise ApiError.of(503, "fleet_unavailable", "The fleet did not answer.") from error
        if reply.table:
            self.apply(reply.table)
            await self._budgets.catch_up(self.gateways.reports)
            await self._until_in_force()
        return reply

    async def status(self) -> dict[str, Any]:
        try:
            fleet = (await self.admin("status", wait=STATUS_TIMEOUT)).body
        except ApiError:
            fleet = {"fleet": "unreachable", "models": {}}
        models = describe_models(self.snapshots, self.engines, fleet["models"])
        gateways = {"gateways": self.gateways.describe()} if self.gateways.expected else {}
        usage = {"usage": self.usage.status()} if self.usage else {}
        warnings = [*fleet.get("warnings", ()), *self._faults.warnings(self.clock.now)]
        own = {"warnings": warnings, "limits": self._limits.describe(), "models": models}
        return {**fleet, **gateways, **usage, **own}

    def _open_records(self) -> list[RequestRecord]:
        return [*self.front.open_records, *self.gateways.open_records]

    def _deliver(self, command: Command) -> None:
        if not self.gateways.deliver(command):
            self.front.deliver(command)

    async def _until_in_force(self) -> None:
        try:
            await asyncio.wait_for(self.gateways.in_force(), ADMIN_TIMEOUT)
        except TimeoutError:
            message = "The change is made, but a gateway has not confirmed it."
            raise ApiError.of(504, "gateway_unconfirmed", message) from None

    async def _follow(self) -> None:
        while True:
            await self._sync()

    def _report(self) -> Report:
        if not self._table:
            return Report(self._id)
        if not self.gateways.load_known:
            every = frozenset(backend.endpoint.id for backend in self._table.backends)
            return Report(self._id, self._table.version, busy=every)
        scaled = {scale.model for scale in self._scaling.scales}
        traffic = {name: self.driver.take_traffic(name) for name in scaled}
        busy = self.engines.busy | self.gateways.busy
        return Report(self._id, self._table.version, busy, self.engines.condemned, traffic)

    async def _sync(self) -> None:
        self.engines.forget_unlisted()
        self._faults.log(self.clock.now)
        report = self._report()
        try:
            if table := await self._fleet.sync(report):
                self.apply(table)
        except Exception as error:
            # The last table stays in force: engines outlive the fleet, and so does traffic.
            logger.warning("Could not hear from the fleet: %r", error)
            await asyncio.sleep(RETRY_INTERVAL)
        await self._budgets.catch_up(self.gateways.reports)
