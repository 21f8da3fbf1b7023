"""What `/admin/status` says: the router's queues and ledger, laid over the fleet's replicas."""

import asyncio
import heapq
import logging
import math
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from policies.faults import Fault
from router.clock import now
from router.engines.client import EngineClient
from router.engines.monitor import Engines
from router.flow.core import FlowCore, ModelQueue
from router.flow.events import Spent
from router.flow.queues import Band
from router.flow.quotas import Account, Budget, Period
from router.telemetry.metrics import Labels, counter
from router.usage.database import LedgerError, day_of
from router.usage.ledger import UsageLedger

TENANTS_SHOWN = 20

Json = dict[str, Any]


def describe_models(core: FlowCore, engines: Engines, fleet: dict[str, Json]) -> dict[str, Json]:
    described: dict[str, Json] = {
        name: {"queued": 0, "paused": 0, "inFlight": 0, "bands": []} | fleet[name] for name in fleet
    }
    for name, model in core.models.items():
        if not model.removed or model.tickets:
            described[name] = {"replicas": []} | described.get(name, {}) | _queues(model)
    listed = {replica["id"]: replica for model in fleet.values() for replica in model["replicas"]}
    for engine in engines:
        backend = engine.backend
        replica = listed.get(backend.endpoint.id)
        if not replica and backend.model in described and not backend.draining:
            endpoint = backend.endpoint
            replica = {
                "id": endpoint.id,
                "name": endpoint.name,
                "state": "ready",
                "url": backend.url,
            }
            described[backend.model]["replicas"].append(replica)
        if replica:
            _overlay(replica, engine, core)
    return described


def _queues(model: ModelQueue) -> Json:
    running = sum(bool(ticket.attempts) for ticket in model.tickets.values())
    bands = sorted(model.queues.bands.values(), key=lambda band: -band.priority)
    return {
        "queued": len(model.tickets) - running,
        "paused": sum(t.paused and not t.attempts for t in model.tickets.values()),
        "inFlight": running,
        "saturation": round(model.pool.saturation(now()), 3),
        "bands": [_band(band) for band in bands],
    }


def _band(band: Band) -> Json:
    flows = band.flows.values()
    busiest = heapq.nlargest(TENANTS_SHOWN, flows, key=lambda flow: flow.queued + flow.running)
    return {
        "priority": band.priority,
        "sheddable": band.priority < 0,
        "queued": sum(flow.queued for flow in flows),
        "inFlight": sum(flow.running for flow in flows),
        "tenants": {f.tenant: {"queued": f.queued, "inFlight": f.running} for f in busiest},
    }


def _overlay(replica: Json, engine: EngineClient, core: FlowCore) -> None:
    ledger = core.replica(engine.backend.model, engine.backend.endpoint.id)
    replica["inFlight"] = ledger.in_flight if ledger else 0
    replica["tokens"] = ledger.tokens if ledger else 0
    if replica["state"] != "ready":
        return
    if engine.health.ejected_for:
        replica.update(state="ejected", message=engine.health.ejected_for)
    elif not engine.health.reachable:
        replica.update(state="unreachable", message=engine.problem)


# MERGED faults:
# MERGED Tells the operator what users' policies and plugins have got wrong, here and in the fleet.


logger = logging.getLogger("sluice")

LOG_EVERY = 60.0
WARN_FOR = 600.0


@dataclass(slots=True)
class _Seen:
    fault: Fault
    changed_at: float
    logged_at: float
    logged_count: int


class FaultReport(Collector):
    def __init__(self, core: FlowCore) -> None:
        self.in_fleet: tuple[Fault, ...] = ()
        self._core = core
        self._seen: dict[Labels, _Seen] = {}

    def log(self, now: float) -> None:
        """The first failure of a method with its traceback, and then a line a minute at most."""
        known, self._seen = self._seen, {}
        for key, fault in self._faults().items():
            if not (seen := known.get(key)):
                trace = textwrap.indent(fault.trace, "    | ")
                logger.warning("%s", f"{describe(fault)}\n{trace}".rstrip())
                seen = _Seen(fault, now, now, fault.count)
            elif fault != seen.fault:
                seen.fault, seen.changed_at = fault, now
            if fault.count != seen.logged_count and now >= seen.logged_at + LOG_EVERY:
                logger.warning("%s", describe(fault))
                seen.logged_at, seen.logged_count = now, fault.count
            self._seen[key] = seen

    def warnings(self, now: float) -> list[str]:
        self.log(now)
        return [describe(s.fault) for s in self._seen.values() if now < s.changed_at + WARN_FOR]

    def collect(self) -> Iterator[Metric]:
        counts = {key: fault.count for key, fault in self._faults().items()}
        meaning = "Times that a user's policy or plugin raised, or gave an answer of no use."
        yield counter("sluice_plugin_failures", meaning, ("model", "plugin", "method"), counts)

    def _faults(self) -> dict[Labels, Fault]:
        here = (fault for model in self._core.models.values() for fault in model.faults)
        return {(f.model, f.policy, f.method): f for f in (*here, *self.in_fleet)}


def describe(fault: Fault) -> str:
    times = f", {fault.count:,} times so far" if fault.count > 1 else ""
    return f"{fault.policy} failed in {fault.method} for model {fault.model}{times}: {fault.error}"


# MERGED limits:
# MERGED What surrounds the core's limits: the ledger behind the budgets, status and metrics.


READ_WAIT = 10.0  # a disk that hangs does not stop serving


class LimitReport(Collector):
    def __init__(self, core: FlowCore, ledger: UsageLedger | None) -> None:
        self._core, self._ledger = core, ledger
        self._read_for: object = None
        self._reading: asyncio.Task[None] | None = None

    async def catch_up(self, gateway_reports: int) -> None:
        """Reads the ledger for a new budget, and again whenever a gateway has told of an outage."""
        self._core.date_seen(time.time(), now())
        budgets = [budget for _, budget in self._core.accounts.budgets]
        occasion, busy = (budgets, gateway_reports), self._reading and not self._reading.done()
        if self._ledger and budgets and occasion != self._read_for and not busy:
            self._reading = asyncio.create_task(self._read(self._ledger, occasion))
            await asyncio.wait([self._reading], timeout=READ_WAIT)

    def describe(self) -> dict[str, Json]:
        tenants: dict[str, Json] = {}
        for account in self._core.accounts:
            entry = tenants.setdefault(account.tenant, {})
            if account.objective:
                entry = entry.setdefault("objectives", {}).setdefault(account.objective, {})
            entry.update(held=self._core.held(account), **_uses(account))
        return tenants

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["tenant", "objective", "limit"]
        limit = GaugeMetricFamily("sluice_limit", "A tenant's own limit.", labels=labels)
        used = GaugeMetricFamily("sluice_limit_used", "How much of it is in use.", labels=labels)
        held = GaugeMetricFamily("sluice_held", "Requests that wait on it.", labels=labels[:2])
        for account in self._core.accounts:
            whose = [account.tenant, account.objective or ""]
            held.add_metric(whose, self._core.held(account))
            for name, use in _uses(account).items():
                limit.add_metric([*whose, name], use["limit"])
                used.add_metric([*whose, name], use["used"])
        yield from (limit, used, held)

    async def _read(self, ledger: UsageLedger, occasion: object) -> None:
        today = day_of(time.time())
        starts: dict[Period, date] = {"day": today, "month": today.replace(day=1)}
        for period, start in starts.items():
            try:
                totals = await asyncio.to_thread(ledger.spent_since, start)
            except LedgerError as error:
                logger.warning("Budgets do not yet count what was spent before: %s", error)
                return
            if day_of(time.time()) != today:
                return
            spent = [
                Spent(tenant, objective or None, model, each.input_tokens, each.output_tokens)
                for (tenant, objective, model), each in totals.items()
            ]
            self._core.spending_seen(period, spent, now())
        self._read_for = occasion


def _uses(account: Account) -> dict[str, Json]:
    uses: dict[str, Json] = {}
    if account.concurrency < math.inf:
        uses["concurrency"] = {"limit": account.concurrency, "used": account.running}
    for name, quota in account.quotas.items():
        uses[name] = {"limit": quota.limit, "used": round(quota.used(now()))}
        if isinstance(quota, Budget):
            uses[name]["renewsIn"] = math.ceil(quota.renews_in(now()))
    return uses
