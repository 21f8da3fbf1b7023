"""What `/admin/status` says: the router's queues and ledger, laid over the fleet's replicas."""

import heapq
import logging
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from policies.faults import Fault
from router.clock import now
from router.engines.client import EngineClient
from router.engines.monitor import Engines
from router.flow.snapshots import (
    AccountSnapshot,
    BandSnapshot,
    ModelSnapshot,
    RequestSnapshot,
    Snapshots,
)
from router.telemetry.metrics import Labels, counter

TENANTS_SHOWN = 20

Json = dict[str, Any]


def describe_models(
    snapshots: Snapshots, engines: Engines, fleet: dict[str, Json]
) -> dict[str, Json]:
    described: dict[str, Json] = {
        name: {"queued": 0, "paused": 0, "inFlight": 0, "bands": []} | fleet[name] for name in fleet
    }
    for model in snapshots.models(now()):
        queues = _queues(model, snapshots.requests(model.name))
        described[model.name] = {"replicas": []} | described.get(model.name, {}) | queues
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
            _overlay(replica, engine, snapshots)
    return described


def _queues(model: ModelSnapshot, requests: list[RequestSnapshot]) -> Json:
    waiting = [request for request in requests if not request.running]
    bands = sorted(model.bands, key=lambda band: -band.priority)
    return {
        "queued": len(waiting),
        "paused": sum(request.was_paused for request in waiting),
        "inFlight": len(requests) - len(waiting),
        "saturation": round(model.saturation, 3),
        "bands": [_band(band) for band in bands],
    }


def _band(band: BandSnapshot) -> Json:
    flows = band.flows
    busiest = heapq.nlargest(TENANTS_SHOWN, flows, key=lambda flow: flow.queued + flow.running)
    return {
        "priority": band.priority,
        "sheddable": band.priority < 0,
        "queued": sum(flow.queued for flow in flows),
        "inFlight": sum(flow.running for flow in flows),
        "tenants": {f.tenant: {"queued": f.queued, "inFlight": f.running} for f in busiest},
    }


def _overlay(replica: Json, engine: EngineClient, snapshots: Snapshots) -> None:
    load = snapshots.replica(engine.backend.model, engine.backend.endpoint.id)
    replica["inFlight"] = load.in_flight if load else 0
    replica["tokens"] = load.tokens if load else 0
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
    def __init__(self, snapshots: Snapshots) -> None:
        self.in_fleet: tuple[Fault, ...] = ()
        self._snapshots = snapshots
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
        here = self._snapshots.faults()
        return {(f.model, f.policy, f.method): f for f in (*here, *self.in_fleet)}


def describe(fault: Fault) -> str:
    times = f", {fault.count:,} times so far" if fault.count > 1 else ""
    return f"{fault.policy} failed in {fault.method} for model {fault.model}{times}: {fault.error}"


# MERGED limits:
# MERGED What surrounds the core's limits: the ledger behind the budgets, status and metrics.


class LimitReport(Collector):
    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots

    def describe(self) -> dict[str, Json]:
        tenants: dict[str, Json] = {}
        for account in self._snapshots.accounts(now()):
            entry = tenants.setdefault(account.tenant, {})
            if account.objective:
                entry = entry.setdefault("objectives", {}).setdefault(account.objective, {})
            entry.update(held=account.throttled, **_uses(account))
        return tenants

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["tenant", "objective", "limit"]
        limit = GaugeMetricFamily("sluice_limit", "A tenant's own limit.", labels=labels)
        used = GaugeMetricFamily("sluice_limit_used", "How much of it is in use.", labels=labels)
        held = GaugeMetricFamily("sluice_held", "Requests that wait on it.", labels=labels[:2])
        for account in self._snapshots.accounts(now()):
            whose = [account.tenant, account.objective or ""]
            held.add_metric(whose, account.throttled)
            for name, use in _uses(account).items():
                limit.add_metric([*whose, name], use["limit"])
                used.add_metric([*whose, name], use["used"])
        yield from (limit, used, held)


def _uses(account: AccountSnapshot) -> dict[str, Json]:
    uses: dict[str, Json] = {}
    for name, each in account.limits.items():
        uses[name] = {"limit": each.limit, "used": round(each.used)}
        if each.renews_in is not None:
            uses[name]["renewsIn"] = math.ceil(each.renews_in)
    return uses
