"""The Router's part of `/admin/status`: its queues, its tenants' limits, and plugins' faults.

The fleet gives the rest. The limits, the faults and the engines' scheduler plugins are also served
as metrics.
"""

import heapq
import logging
import math
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from policies.faults import Fault
from router.clock import now
from router.engines.client import EngineClient
from router.engines.monitor import Engines
from router.engines.reports import PluginState
from router.flow.snapshots import (
    AccountSnapshot,
    BandSnapshot,
    LimitSnapshot,
    ModelSnapshot,
    RequestSnapshot,
    SessionsSnapshot,
    Snapshots,
)
from router.jobs import JobSummary
from router.telemetry.exposition import in_slices
from router.telemetry.history import History
from router.telemetry.metric_families import Labels, counter, gauge

logger = logging.getLogger("sluice")

MAX_TENANTS_SHOWN = 20  # in each band
FAULT_LOG_INTERVAL = 60.0  # the least seconds between two log lines about one fault
FAULT_WARNING_SECONDS = 600.0  # how long the status warns of a fault after it last happened

Json = dict[str, Any]


# Models.


def with_empty_queues(fleet: dict[str, Json]) -> dict[str, Json]:
    """Return the fleet's status of each model, as it stands until a Router adds its queues."""
    empty: Json = {"queued": 0, "paused": 0, "inFlight": 0, "bands": []}
    return {name: empty | model for name, model in fleet.items()}


def describe_models(
    snapshots: Snapshots, engines: Engines, history: History, fleet: dict[str, Json]
) -> dict[str, Json]:
    """Return the fleet's status of each model, with the Router's queues and replica load added.

    `fleet` is empty if the fleet did not answer. Its entries for replicas are changed in place.
    """
    models = with_empty_queues(fleet)
    for model in snapshots.models(now()):
        queues = _describe_queues(model, snapshots.requests(model.name))
        queues["sessions"] = describe_sessions(snapshots.sessions(model.name, history.clock.now))
        queues["cacheHits"] = history.cache_hits(model.name)
        models[model.name] = {"replicas": []} | models.get(model.name, {}) | queues
    listed = {replica["id"]: replica for model in fleet.values() for replica in model["replicas"]}
    for engine in engines:
        backend = engine.backend
        endpoint = backend.endpoint
        replica = listed.get(endpoint.id)
        if not replica and backend.model in models and not backend.draining:
            # The fleet has not listed this engine, but the Router sends requests to it.
            replica = {
                "id": endpoint.id,
                "name": endpoint.name,
                "state": "ready",
                "url": backend.url,
            }
            models[backend.model]["replicas"].append(replica)
        if replica:
            _add_load_and_health(replica, engine, snapshots)
            replica["schedulerPlugin"] = engines.plugin(engine.id).state.value
    return models


def _describe_queues(model: ModelSnapshot, requests: list[RequestSnapshot]) -> Json:
    waiting = [request for request in requests if not request.running]
    bands = sorted(model.bands, key=lambda band: -band.priority)
    return {
        "queued": len(waiting),
        "paused": len([request for request in waiting if request.was_paused]),
        "inFlight": len(requests) - len(waiting),
        "saturation": round(model.saturation, 3),
        "bands": [_describe_band(band) for band in bands],
    }


def describe_sessions(sessions: SessionsSnapshot) -> Json:
    return {
        "held": sessions.resident,
        "waiting": sessions.waiting,
        "heldTokens": sessions.held_tokens,
        "cacheTokens": sessions.capacity_tokens,
    }


def _describe_band(band: BandSnapshot) -> Json:
    flows = band.flows
    busiest = heapq.nlargest(MAX_TENANTS_SHOWN, flows, key=lambda flow: flow.queued + flow.running)
    return {
        "priority": band.priority,
        "sheddable": band.priority < 0,
        "queued": sum(flow.queued for flow in flows),
        "inFlight": sum(flow.running for flow in flows),
        "tenants": {
            flow.tenant: {"queued": flow.queued, "inFlight": flow.running} for flow in busiest
        },
    }


def _add_load_and_health(replica: Json, engine: EngineClient, snapshots: Snapshots) -> None:
    """Add a replica's load to its entry. If the Router cannot use a "ready" one, say so."""
    load = snapshots.replica(engine.backend.model, engine.backend.endpoint.id)
    replica["inFlight"] = load.in_flight if load else 0
    replica["tokens"] = load.tokens if load else 0
    if replica["state"] != "ready":
        return
    health = engine.health
    if health.ejected_for:
        complaint = f" ({health.complaint})" if health.complaint else ""
        replica.update(state="ejected", message=health.ejected_for + complaint)
    elif not health.reachable:
        replica.update(state="unreachable", message=engine.problem)
    elif health.resting_until is not None:
        replica.update(state="resting", message=health.complaint)
    elif health.complaint:
        replica["message"] = health.complaint


# Batch jobs.


def describe_jobs(jobs: Iterable[JobSummary], tenant: str | None = None) -> list[Json]:
    """Return the jobs of one tenant, or of all."""
    return [msgspec.to_builtins(job) for job in jobs if tenant in (None, job.tenant)]


def job_warnings(jobs: Iterable[JobSummary], tenant: str | None = None) -> Iterator[str]:
    for job in jobs:
        if tenant in (None, job.tenant) and (job.paused or job.late):
            why = f"is paused: {job.paused}" if job.paused else "is too slow to end in time."
            yield f"The batch {job.id} of {job.tenant} {why}"


# The engines' scheduler plugins.


class SchedulerPluginReport(Collector):
    """Reports how the engines' scheduler plugins stand and what they have done."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    def warnings(self) -> list[str]:
        """Return one line for each engine whose plugin has failed."""
        return [
            f"The scheduler plugin of {engine.backend.endpoint.name} has failed: {fault}"
            for engine in self._engines
            if (fault := self._engines.plugin(engine.id).fault)
        ]

    def collect(self) -> Iterator[Metric]:
        totals = self._engines.plugin_totals
        states = {(model, state.value): 0 for model in totals for state in PluginState}
        for engine in self._engines:
            states[engine.backend.model, self._engines.plugin(engine.id).state] += 1
        yield gauge(
            "sluice_scheduler_plugins",
            "Engines, by the state of their scheduler plugin.",
            ("model", "state"),
            states,
        )
        yield counter(
            "sluice_engine_preemptions",
            "Sequences that the scheduler plugin preempted inside an engine.",
            ("model",),
            {(model,): total.preemptions for model, total in totals.items()},
        )
        yield counter(
            "sluice_engine_paced_steps",
            "Engine steps that the scheduler plugin paced, to keep some answers quick.",
            ("model",),
            {(model,): total.paced_steps for model, total in totals.items()},
        )


# Tenants' limits.


class LimitReport(Collector):
    """Reports each tenant's limits and how much of them is in use, as status and as metrics."""

    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots

    async def status(self, only: str | None = None) -> dict[str, Json]:
        """Return each tenant's limits, or `only` one's, with narrower ones nested inside."""
        tenants: dict[str, Json] = {}
        async for accounts in in_slices(self._snapshots.each_account(now, only)):
            for account in accounts:
                entry = tenants.setdefault(account.tenant, {"held": 0})
                parts = {
                    "objectives": account.objective,
                    "models": account.model,
                    "keys": account.key,
                }
                for kind, part in parts.items():
                    if part:
                        entry = entry.setdefault(kind, {}).setdefault(part, {})
                entry["held"] = account.throttled
                for name, limit in account.limits.items():
                    entry[name] = _describe_limit(name, limit)
        return tenants

    def collect(self) -> Iterator[Metric]:
        labels = ("tenant", "objective", "model", "limit")
        held = ((scope, account.throttled) for scope, account in self._accounts())
        yield gauge("sluice_limit", "A tenant's own limit.", labels, self._by_limit("limit"))
        used = self._by_limit("used")
        yield gauge("sluice_limit_used", "How much of a limit is in use.", labels, used)
        yield gauge("sluice_held", "Requests throttled by a limit.", labels[:-1], held)

    def _by_limit(self, figure: str) -> Iterator[tuple[Labels, float]]:
        for scope, account in self._accounts():
            for name, limit in account.limits.items():
                yield (*scope, name), _describe_limit(name, limit)[figure]

    def _accounts(self) -> Iterator[tuple[Labels, AccountSnapshot]]:
        """Yield each account with its labels, up to those of keys, which may be too many."""
        for account in self._snapshots.each_account(now):
            if account.key:
                return
            yield (account.tenant, account.objective or "", account.model or ""), account


def _describe_limit(name: str, limit: LimitSnapshot) -> Json:
    decimals = 9 if name.startswith("cost") else None
    used = round(limit.used, decimals)
    left = round(max(limit.limit - used, 0), decimals)
    described = {"limit": limit.limit, "used": used, "left": left}
    if limit.renews_in is not None:
        described["renewsIn"] = math.ceil(limit.renews_in)
    return described


# Faults of users' policies and plugins.


@dataclass(slots=True)
class _LoggedFault:
    """A fault that has been logged at least once."""

    fault: Fault
    changed_at: float
    logged_at: float
    logged_count: int  # the fault's count in its last log line


class FaultReport(Collector):
    """Reports the failures of users' policies and plugins in the log, the status and a metric."""

    def __init__(self, snapshots: Snapshots) -> None:
        self.in_fleet: tuple[Fault, ...] = ()  # the Router sets them from each table
        self._snapshots = snapshots
        self._logged: dict[Labels, _LoggedFault] = {}

    def log(self, now: float) -> None:
        """Log each new fault with its traceback, and a recurring one at most once a minute."""
        earlier = self._logged
        self._logged = {}  # so that a fault which is no longer reported is forgotten
        for key, fault in self._faults().items():
            logged = earlier.get(key)
            if not logged:
                trace = textwrap.indent(fault.trace, "    | ")
                logger.warning("%s", f"{describe_fault(fault)}\n{trace}".rstrip())
                logged = _LoggedFault(fault, now, now, fault.count)
            elif fault != logged.fault:
                logged.fault = fault
                logged.changed_at = now
            if fault.count != logged.logged_count and now >= logged.logged_at + FAULT_LOG_INTERVAL:
                logger.warning("%s", describe_fault(fault))
                logged.logged_at = now
                logged.logged_count = fault.count
            self._logged[key] = logged

    def warnings(self, now: float) -> list[str]:
        """Return one line for each fault that has happened lately, after logging any new ones."""
        self.log(now)
        return [
            describe_fault(logged.fault)
            for logged in self._logged.values()
            if now < logged.changed_at + FAULT_WARNING_SECONDS
        ]

    def collect(self) -> Iterator[Metric]:
        yield counter(
            "sluice_plugin_failures",
            "Times that a user's policy or plugin raised, or gave an unusable answer.",
            ("model", "plugin", "method"),
            {key: fault.count for key, fault in self._faults().items()},
        )

    def _faults(self) -> dict[Labels, Fault]:
        """Return the Router's own faults and the fleet's, by model, policy and method."""
        faults = (*self._snapshots.faults(), *self.in_fleet)
        return {(fault.model, fault.policy, fault.method): fault for fault in faults}


def describe_fault(fault: Fault) -> str:
    """Return one line that says what failed, how often, and with which error."""
    times = f", {fault.count:,} times so far" if fault.count > 1 else ""
    return f"{fault.policy} failed in {fault.method} for model {fault.model}{times}: {fault.error}"
