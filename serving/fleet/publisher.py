"""Builds the table that the routers follow, and keeps the reports that they send back.

The table has the routers' part of the config, the engines that they may use, what to expect of a
model that has none ready, and figures for the metrics. A report says which engines are busy or
have failed the router.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Container, Iterator
from typing import get_args

from policies.faults import Fault, Faults
from router.config.keys import KeyRecord
from router.config.routing import RouterConfig
from router.division import Seat
from router.flow.events import Endpoint
from router.table import Backend, GpuSharing, Report, Scale, Table
from serving.config.role import stage_of
from serving.config.root import Config
from serving.engine_args import max_loras
from serving.fleet.state import FleetState
from serving.plan.outlook import outlook_of
from serving.plan.records import ModelState, RoleReplica, Turn

SYNC_WAIT = 0.5  # how long a router's call waits for a new table
REPORT_LIFETIME = 5.0
# After the first report, other routers get this long to be heard. In a deploy the new Router may be
# heard before the old one, which still has streams to finish.
OTHER_ROUTERS_WAIT = REPORT_LIFETIME
# A policy can fail twice a second for ever, and each new count of its failures makes a new table.
FAULT_COUNT_INTERVAL = 5.0


class Publisher:
    """Holds the current table, and hands it to each router that reports an older one."""

    def __init__(
        self, sync_wait: float = SYNC_WAIT, other_routers_wait: float = OTHER_ROUTERS_WAIT
    ) -> None:
        self.table = Table(0, RouterConfig({}, {}, {}), ())
        self.faults = FleetFaults()
        self._sync_wait = sync_wait
        self._other_routers_wait = other_routers_wait
        self._config: Config | None = None
        self._keys: KeyRecord | None = None
        self._published = asyncio.Event()
        self._reports: dict[str, tuple[float, Report]] = {}  # each router's latest, with its time
        self._all_heard_at = math.inf

    def publish(self, config: Config, state: FleetState) -> None:
        """Rebuild the table. If it has changed, give it a new version and wake the routers."""
        if config is not self._config or state.keys is not self._keys:
            self._config, self._keys = config, state.keys
            self._routing = config.routing(state.keys)
        launched = (_backend_of(model, replica) for model, replica in state.all_replicas())
        backends = (*_external_backends(config), *filter(None, launched))
        outlooks = {model.name: outlook_of(model) for model in state.models}
        scales = tuple(scale for model in state.models for scale in scales_of(model))
        faults = self.faults.to_publish(state.servings, time.monotonic())
        sharing = tuple(_sharing_of(model) for model in state.models if model.scaled)
        gpus = {model.name: _gpus_held_by(model) for model in state.models}
        table = Table(
            self.table.version, self._routing, backends, outlooks, scales, faults, sharing, gpus
        )
        if table != self.table:
            # Versions come from the clock, so that a new Fleet's tables come after the last one's.
            self.table = dataclasses.replace(table, version=max(time.time_ns(), table.version + 1))
            self._published.set()
            self._published = asyncio.Event()

    async def sync(self, report: Report) -> Table | None:
        """Keep a router's report. Return a newer table than it has, or None if none comes soon."""
        now = time.monotonic()
        self._reports[report.router] = now, report
        self._all_heard_at = min(self._all_heard_at, now + self._other_routers_wait)
        if report.version > self.table.version:  # the last Fleet's clock was ahead of ours
            self.table = dataclasses.replace(self.table, version=report.version + 1)
        if report.version >= self.table.version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), self._sync_wait)
        return self.table if report.version < self.table.version else None

    def busy(self) -> set[str]:
        """Return the ids of the endpoints that may have a request running.

        An endpoint is idle only once every router has seen it withdrawn, and reports it idle.
        """
        reports = self._recent_reports()
        all_heard = _speak_of_every_model(reports) and time.monotonic() >= self._all_heard_at
        all_current = all_heard and all(report.version >= self.table.version for report in reports)
        offered = {b.endpoint.id for b in self.table.backends if not (all_current and b.draining)}
        return offered.union(*(report.busy for report in reports))

    def condemned(self) -> dict[str, str]:
        """Return the ids of the endpoints that a router has given up on, each with the reason."""
        reports = self._recent_reports()
        return {key: why for report in reports for key, why in report.condemned.items()}

    def _recent_reports(self) -> list[Report]:
        oldest = time.monotonic() - REPORT_LIFETIME
        self._reports = {key: item for key, item in self._reports.items() if item[0] > oldest}
        return [report for _, report in self._reports.values()]


def _speak_of_every_model(reports: list[Report]) -> bool:
    """Return whether some division of the models has a report from each of its Routers."""
    seats = [report.seat for report in reports]
    return any(
        all(Seat(index, seat.division) in seats for index in range(seat.division.routers))
        for seat in seats
    )


class FleetFaults:
    """The failures of each model's scaling policies and launch plugins, for the table."""

    def __init__(self) -> None:
        self._by_model: dict[str, Faults] = {}
        self._published: tuple[Fault, ...] = ()
        self._published_at = -math.inf

    def of(self, model: str) -> Faults:
        """Return the place to note a model's failures."""
        return self._by_model.setdefault(model, Faults(model))

    def to_publish(self, models: Container[str], now: float) -> tuple[Fault, ...]:
        """Return these models' faults. A new fault shows at once, and a rising count only later."""
        faults = tuple(f for name, own in self._by_model.items() if name in models for f in own)
        if len(faults) != len(self._published) or now >= self._published_at + FAULT_COUNT_INTERVAL:
            self._published = faults
            self._published_at = now
        return self._published


def _external_backends(config: Config) -> Iterator[Backend]:
    """Yield the engines that the user runs, and has listed as `endpoints`."""
    for spec in config.models:
        for index, url in enumerate(dict.fromkeys(spec.endpoints or ())):
            endpoint = Endpoint(f"{spec.name} {url}", f"{spec.name}-{index}")
            yield Backend(endpoint, spec.name, url, spec.served_name, spec.api_key, external=True)


def _backend_of(model: ModelState, replica: RoleReplica) -> Backend | None:
    """Return how the routers reach a replica, or None if it is not up, or not awake."""
    entry = replica.entry
    if entry.phase != "ready" or replica.stopping or not (entry.id and entry.url and entry.launch):
        return None
    if replica.turn not in ("awake", "draining"):
        return None
    revision = model.revisions[replica.revision]
    limit = entry.launch.engine_args.get("max-num-seqs")
    ranks = entry.launch.engine_args.get("data-parallel-size", 1)  # the limit is for each rank
    named_by_us = revision.roles[replica.role].kind != "command"
    slots_known = named_by_us or "max-loras" in entry.launch.engine_args
    endpoint = Endpoint(
        id=entry.id,
        name=model.name_of(replica, entry),
        stage=stage_of(replica.role),
        group=replica.group,
        adapters=frozenset(entry.adapters),
        max_sequences=int(str(limit)) * ranks if str(limit).isdecimal() else None,
        weights_id=revision.weights_id,
        max_adapters=max_loras(entry.launch.engine_args) if slots_known else None,
        adapter_versions=tuple(entry.adapter_versions),
    )
    served_name = model.name if named_by_us else revision.spec.served_name
    draining = model.removed or not replica.serving
    return Backend(endpoint, model.name, entry.url, served_name, entry.key, draining=draining)


def _gpus_held_by(model: ModelState) -> float:
    """Count the GPUs of engines that are starting, serving or leaving, but not those asleep."""
    holders = (replica for replica in model.role_replicas if replica.granted and replica.holds_gpu)
    return sum(bundle.gpus for replica in holders for bundle in model.bundles(replica))


def _sharing_of(model: ModelState) -> GpuSharing:
    turns = [r.turn for r in model.role_replicas if r.ready and model.sleeps(r)]
    states = [turn for turn in get_args(Turn) if turn != "cold" and (turns or model.spec.sleep)]
    sleepers = {state: turns.count(state) for state in states}
    return GpuSharing(model.name, sleepers, dict(model.handover_counts), dict(model.swap_seconds))


def scales_of(model: ModelState) -> Iterator[Scale]:
    """Yield how each of a model's roles has been autoscaled, for the metrics."""
    if model.scaled and not model.removed:
        log = model.scaling_log
        for role in model.scaled.roles:
            counts = dict(log.counts.get(role, {}))
            figures = log.figures.get(role, {})
            yield Scale(model.name, role, model.scaled.total(role), counts, figures)
