"""The last minutes of every model, in bounded memory.

A request adds to its flow's tally as it ends. At each step the open requests are counted in, with
the tokens that they have had so far, and the tallies become a sample.
"""

import asyncio
import bisect
import functools
import heapq
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from router.clock import Clock
from router.flow.events import Outcome
from router.flow.snapshots import CongestionSnapshot, RequestSnapshot, Snapshots, State
from router.request.record import RequestRecord
from router.timings import DEFAULT_TIMINGS, Timings

# MERGED tally:
# MERGED What one flow did in a while, in a form that adds up and never grows with the traffic.


# Durations are counted in buckets that widen with them, from a millisecond to three days.
_WIDENING = 2 ** (1 / 16)  # so the middle of one is within 2.2% of all that it holds
bucket_of = functools.partial(bisect.bisect, [0.001 * _WIDENING**step for step in range(448)])


# The first five are the built-in gates' pressures. Another gate's are shown by their own names.
WORDS = {
    "slots": ("Slots", "every slot is taken"),
    "kv-memory": ("KV memory", "the KV cache is full"),
    "prefill": ("Prefill", "the engines have all the prompts that they can read"),
    "engine-queue": ("Engine queue", "the engines' own queues are at their threshold"),
    "token-gap": ("Token gap", "tokens come slower than targetTimeBetweenTokens"),
    "saturation": ("Saturation", "the saturation controller admits no more"),
    "ceiling": ("Band ceiling", "the rest is kept for a higher band"),
    "higher-band": ("Higher band", "a higher band goes first"),
    "no-replica": ("No replica", "no replica that could answer is ready"),
    "tenant-limit": ("Own limit", "the tenant is at its own limit"),
}


def label(cause: str) -> str:
    return WORDS[cause][0] if cause in WORDS else cause


def sentence(cause: str) -> str:
    return WORDS[cause][1] if cause in WORDS else f"the replicas are full ({cause})"


def _cause_of_wait(request: RequestSnapshot, congestion: CongestionSnapshot) -> str:
    """Name what a request waits for. None may pass the one that is next, so most wait with it."""
    if request.state is State.PARKED:
        return "no-replica"
    if request.throttled:
        return "tenant-limit"
    turn = congestion.next_priority
    if turn is not None and request.priority < turn and congestion.bottleneck != "no-replica":
        return "higher-band"
    return congestion.bottleneck


def percentile(buckets: Mapping[int, int], share: float) -> float | None:
    left = share * sum(buckets.values())
    for bucket in sorted(buckets):
        if (left := left - buckets[bucket]) <= 0:
            return round(0.001 * _WIDENING ** (bucket - 0.5), 6) if bucket else 0
    return None


@dataclass(slots=True)
class FlowStats:
    # Over the while:
    input_tokens: int = 0
    output_tokens: int = 0
    outcomes: defaultdict[Outcome, int] = field(default_factory=lambda: defaultdict(int))
    waits: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))  # by bucket
    ttfts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    # At its end:
    running: int = 0
    waiting: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))  # by cause
    longest_wait: float = 0.0

    @classmethod
    def total(cls, tallies: Iterable["FlowStats"]) -> Self:
        """Of several flows in the same while."""
        total = cls()
        for tally in tallies:
            total.add_past(tally)
            total.running += tally.running
            total.longest_wait = max(total.longest_wait, tally.longest_wait)
            _add(total.waiting, tally.waiting)
        return total

    def add_past(self, other: "FlowStats") -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        _add(self.outcomes, other.outcomes)
        _add(self.waits, other.waits)
        _add(self.ttfts, other.ttfts)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def queued(self) -> int:
        return sum(self.waiting.values())

    @property
    def requests(self) -> int:
        return self.running + self.queued + sum(self.outcomes.values())

    @property
    def cause(self) -> str | None:
        """What most of its waiting requests wait for."""
        return max(self.waiting, key=self.waiting.__getitem__, default=None)

    @property
    def refusals(self) -> dict[str, int]:
        """The commonest first. What an engine failed is counted too."""
        counts = Counter(self.outcomes).most_common()
        return {outcome.value: count for outcome, count in counts if outcome not in _NO_REFUSAL}


_NO_REFUSAL = (Outcome.COMPLETED, Outcome.CANCELLED, Outcome.INVALID)
_Key = TypeVar("_Key")


def _add(total: defaultdict[_Key, int], more: Mapping[_Key, int]) -> None:
    for key, count in more.items():
        total[key] += count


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

    def __init__(self, timings: Timings) -> None:
        self.open: Flows = {}
        self.recent: deque[HistorySample] = deque(maxlen=timings.history_recent)
        self.points: deque[Json] = deque(maxlen=timings.history_points)


class History:
    def __init__(
        self, snapshots: Snapshots, clock: Clock, timings: Timings = DEFAULT_TIMINGS
    ) -> None:
        self.timings = timings
        self._clock = clock
        self.models: defaultdict[str, Past] = defaultdict(lambda: Past(timings))
        self.listed: Collection[str] = ()
        self._snapshots = snapshots
        self._counted: dict[int, tuple[int, int]] = {}  # open requests' tokens in past samples
        self._sampled_at = self._clock.now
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
        self._timer = asyncio.get_running_loop().call_later(
            self.timings.history_step, self._on_timer
        )

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_timer(self) -> None:
        self.start()  # first, since a sample calls the gate, which may be a user's and may raise
        self.sample(self._clock.now)

    def sample(self, at: float) -> None:
        seconds, self._sampled_at = at - self._sampled_at, at
        counted, self._counted = self._counted, {}
        names = self._snapshots.model_names()
        for name in self.models.keys() - names:
            del self.models[name]
        for name in names:
            past = self.models[name]
            flows, past.open = past.open, {}
            congestion = self._snapshots.congestion(name, at)
            self._count_open(self._snapshots.requests(name), congestion, flows, counted, at)
            sample = HistorySample(seconds, busiest(flows, self.listed), congestion.pressures)
            past.recent.append(sample)
            past.points.append(_point(sample, congestion.ready_replicas))

    def _count_open(
        self,
        requests: Iterable[RequestSnapshot],
        congestion: CongestionSnapshot,
        flows: Flows,
        counted: Mapping[int, tuple[int, int]],
        at: float,
    ) -> None:
        for request in requests:
            tally = self._tally(flows, request.priority, request.tenant)
            if request.running:
                tally.running += 1
            else:
                tally.waiting[_cause_of_wait(request, congestion)] += 1
                # A paused request has spent some of its time running.
                if at - request.arrived_at > tally.longest_wait and not request.was_paused:
                    tally.longest_wait = at - request.arrived_at
            if request.output_tokens:
                read, written = counted.get(request.id, (0, 0))
                tally.input_tokens += request.input_tokens - read
                tally.output_tokens += request.output_tokens - written
                self._counted[request.id] = request.input_tokens, request.output_tokens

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
