"""The last minutes of every model, in bounded memory.

A request adds to its flow's tally as it ends. Every `STEP` the open requests are counted in, with
the tokens that they have had so far, and the tallies become a sample.
"""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from router.flow.core import FlowCore, ModelQueue
from router.record import RequestRecord
from router.scheduler import now
from router.ui.causes import Causes, pressures
from router.ui.tally import FlowStats, bucket_of, percentile

STEP = 2.0
POINTS = 150  # for the charts
RECENT = 15  # samples, for the figures
FLOWS_COUNTED = 500  # of a model, between two samples; listed tenants are counted beyond that
FLOWS_SHOWN = 10  # the busiest, and as many again of listed tenants

Json = dict[str, Any]
FlowKey = tuple[int, str | None]  # priority and tenant; None stands for all that are not named
Flows = dict[FlowKey, FlowStats]


@dataclass(frozen=True, slots=True)
class HistorySample:
    seconds: float
    flows: Flows
    pressures: dict[str, float]


class Past:
    """One model's."""

    def __init__(self) -> None:
        self.open: Flows = {}
        self.recent: deque[HistorySample] = deque(maxlen=RECENT)
        self.points: deque[Json] = deque(maxlen=POINTS)


class History:
    def __init__(self, core: FlowCore) -> None:
        self.models: defaultdict[str, Past] = defaultdict(Past)
        self.listed: Collection[str] = ()
        self._core = core
        self._counted: dict[int, tuple[int, int]] = {}  # open requests' tokens in past samples
        self._sampled_at = now()
        self._timer: asyncio.TimerHandle | None = None

    def record(self, record: RequestRecord) -> None:
        tally = self._tally(self.models[record.model].open, record.priority, record.tenant)
        tally.outcomes[record.outcome] += 1
        read, written = self._counted.pop(record.id, (0, 0))
        if record.ttft is not None:
            tally.input_tokens += record.input_tokens - read
            tally.output_tokens += record.output_tokens - written
            tally.waits[bucket_of(record.wait)] += 1
            if record.streamed:
                tally.ttfts[bucket_of(record.ttft)] += 1

    def start(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(STEP, self._on_timer)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_timer(self) -> None:
        self.start()  # first, since a sample calls the gate, which may be a user's and may raise
        self.sample(now())

    def sample(self, at: float) -> None:
        seconds, self._sampled_at = at - self._sampled_at, at
        counted, self._counted = self._counted, {}
        for name in self.models.keys() - self._core.models.keys():
            del self.models[name]
        for name, model in self._core.models.items():
            past = self.models[name]
            flows, past.open = past.open, {}
            self._count_open(model, flows, counted, at)
            sample = HistorySample(seconds, busiest(flows, self.listed), pressures(model, at))
            past.recent.append(sample)
            past.points.append(_point(sample, len(model.pool.ready)))

    def _count_open(
        self, model: ModelQueue, flows: Flows, counted: Mapping[int, tuple[int, int]], at: float
    ) -> None:
        causes = Causes(model, at)
        for key, ticket in model.tickets.items():
            request = ticket.request
            tally = self._tally(flows, request.priority, request.tenant)
            if ticket.attempts:
                tally.running += 1
            else:
                tally.waiting[causes.of(ticket)] += 1
                # A paused request has spent some of its time running.
                if at - request.arrival > tally.longest_wait and not ticket.paused:
                    tally.longest_wait = at - request.arrival
            if ticket.output_tokens:
                read, written = counted.get(key, (0, 0))
                tally.input_tokens += ticket.input_tokens - read
                tally.output_tokens += ticket.output_tokens - written
                self._counted[key] = ticket.input_tokens, ticket.output_tokens

    def _tally(self, flows: Flows, priority: int, tenant: str) -> FlowStats:
        if tally := flows.get((priority, tenant)):
            return tally
        named = len(flows) < FLOWS_COUNTED or tenant in self.listed
        key = priority, tenant if named else None
        return flows.get(key) or flows.setdefault(key, FlowStats())


def busiest(flows: Flows, listed: Collection[str]) -> Flows:
    """The rest of each band become one. A crowd of unknown names cannot hide a listed tenant."""
    named = {key: tally.requests for key, tally in flows.items() if key[1] is not None}
    shown = {
        key
        for among in (named, [key for key in named if key[1] in listed])
        for key in heapq.nlargest(FLOWS_SHOWN, among, key=named.__getitem__)
    }
    groups = defaultdict(list)
    for key, tally in flows.items():
        groups[key if key in shown else (key[0], None)].append(tally)
    return {key: FlowStats.total(group) for key, group in groups.items()}


def _point(sample: HistorySample, ready: int) -> Json:
    """Names are values, never keys, since a page must not find `__proto__` among those."""
    by_band, by_tenant = defaultdict(list), defaultdict(list)
    for (priority, tenant), tally in sample.flows.items():
        by_band[priority].append(tally)
        by_tenant[tenant].append(tally)
    bands = {priority: FlowStats.total(group) for priority, group in by_band.items()}
    tenants = {tenant: FlowStats.total(group) for tenant, group in by_tenant.items()}
    refusals = FlowStats.total(bands.values()).refusals

    def rate(count: int) -> float:
        return round(max(count, 0) / sample.seconds, 2)

    return {
        "at": round(time.time(), 3),
        "ready": ready,
        "tokens": [(tenant, rate(tally.tokens)) for tenant, tally in tenants.items()],
        "ttft": [(name, percentile(t.ttfts, 0.95)) for name, t in tenants.items() if t.ttfts],
        "queued": [(priority, tally.queued) for priority, tally in bands.items()],
        "wait": [(priority, round(tally.longest_wait, 3)) for priority, tally in bands.items()],
        "refusals": [(reason, rate(count)) for reason, count in refusals.items()],
        "pressures": list(sample.pressures.items()),
    }
