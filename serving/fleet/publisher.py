"""The table that routers follow, and what they report back."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator

from router.config.routing import RouterConfig
from router.flow.events import Endpoint
from router.table import Backend, Report, Table
from serving.config.role import stage_of
from serving.config.root import Config
from serving.fleet.hooks import FleetFaults
from serving.fleet.scalers import scales_of
from serving.fleet.state import FleetState
from serving.plan.records import ModelState, Revision, RoleReplica
from serving.plan.rollout import outlook_of

SYNC_WAIT = 0.5
REPORT_LIFETIME = 5.0
# In a deploy the new Router may be heard before the old, which still has streams to finish.
ROLL_CALL = REPORT_LIFETIME

_WEIGHT_ARGS = ("revision", "tokenizer", "tokenizer-revision", "quantization", "dtype")


class Publisher:
    def __init__(self) -> None:
        self.table = Table(0, RouterConfig({}, {}, {}), ())
        self.faults = FleetFaults()
        self._config: Config | None = None
        self._published = asyncio.Event()
        self._reports: dict[str, tuple[float, Report]] = {}
        self._all_heard_at = math.inf

    def publish(self, config: Config, state: FleetState) -> None:
        if config is not self._config:
            self._config, self._routing = config, config.routing(state.keys)
        servings = state.servings.values()
        backends = (*_external(config), *filter(None, (_launched(*pair) for pair in state.units())))
        outlooks = {serving.name: outlook_of(serving) for serving in servings}
        scales = tuple(scale for serving in servings for scale in scales_of(serving))
        faults = self.faults.to_publish(state.servings, time.monotonic())
        table = Table(self.table.version, self._routing, backends, outlooks, scales, faults)
        if table != self.table:
            # From the clock, so that a new Fleet's tables come after the last one's.
            self.table = dataclasses.replace(table, version=max(time.time_ns(), table.version + 1))
            self._published.set()
            self._published = asyncio.Event()

    async def sync(self, report: Report) -> Table | None:
        self._reports[report.router] = time.monotonic(), report
        self._all_heard_at = min(self._all_heard_at, time.monotonic() + ROLL_CALL)
        if report.version > self.table.version:  # the last Fleet's clock was ahead of ours
            self.table = dataclasses.replace(self.table, version=report.version + 1)
        if report.version >= self.table.version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), SYNC_WAIT)
        return self.table if report.version < self.table.version else None

    def busy(self) -> set[str]:
        """An endpoint is idle only once every router has seen it withdrawn, and says so."""
        reports = self._recent()
        settled = bool(reports) and time.monotonic() >= self._all_heard_at
        heard = settled and all(report.version >= self.table.version for report in reports)
        offered = {b.endpoint.id for b in self.table.backends if not (heard and b.draining)}
        return offered.union(*(report.busy for report in reports))

    def condemned(self) -> dict[str, str]:
        return {key: why for report in self._recent() for key, why in report.condemned.items()}

    def _recent(self) -> list[Report]:
        oldest = time.monotonic() - REPORT_LIFETIME
        self._reports = {key: item for key, item in self._reports.items() if item[0] > oldest}
        return [report for _, report in self._reports.values()]


def _external(config: Config) -> Iterator[Backend]:
    for model in config.models:
        for index, url in enumerate(dict.fromkeys(model.endpoints or ())):
            endpoint = Endpoint(f"{model.name} {url}", f"{model.name}-{index}")
            yield Backend(
                endpoint, model.name, url, model.served_name, model.api_key, external=True
            )


def _launched(serving: ModelState, unit: RoleReplica) -> Backend | None:
    entry = unit.replicas[0]
    if entry.phase != "ready" or unit.stopping or not (entry.id and entry.url and entry.launch):
        return None
    revision = serving.revisions[unit.revision]
    limit = entry.launch.engine_args.get("max-num-seqs")
    ranks = entry.launch.engine_args.get("data-parallel-size", 1)  # the limit is for each rank
    endpoint = Endpoint(
        id=entry.id,
        name=serving.name_of(unit, entry),
        stage=stage_of(unit.role),
        group=unit.group,
        adapters=frozenset(entry.adapters),
        max_sequences=int(str(limit)) * ranks if str(limit).isdecimal() else None,
        weights=_weights(revision),
    )
    named_by_us = revision.roles[unit.role].kind != "command"
    served_name = serving.name if named_by_us else revision.spec.served_name
    draining = serving.removed or not unit.ready
    return Backend(endpoint, serving.name, entry.url, served_name, entry.key, draining=draining)


def _weights(revision: Revision) -> str:
    """Narrower than the revision, so that a stream can cross a rollout that only tunes engines."""
    sources = {
        repr((role.kind, role.command, [role.engine_args.get(name) for name in _WEIGHT_ARGS]))
        for role in revision.roles.values()
    }
    return repr((revision.spec.model, sorted(sources)))
