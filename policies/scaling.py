"""How many replicas a role should have."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from policies.interfaces import ScalingPolicy
from policies.settings import Duration, Positive, Settings
from policies.views import Load, Stage, Tokens


class Window:
    """A rate over the last `span` seconds, or over as many as there have been."""

    def __init__(self, span: float) -> None:
        self._span = span
        self._periods: deque[tuple[float, float]] = deque()
        self._seconds = self.amount = 0.0

    @property
    def rate(self) -> float:
        return self.amount / self._seconds if self._seconds else 0.0

    def add(self, seconds: float, amount: float) -> None:
        self._periods.append((seconds, amount))
        self._seconds += seconds
        while len(self._periods) > 1 and self._seconds - self._periods[0][0] >= self._span:
            self._seconds -= self._periods.popleft()[0]
        # Summed afresh, as a running total would never quite come back to 0.
        self.amount = sum(amount for _, amount in self._periods)


# MERGED capacity:
# MERGED How much work one replica can do, learned without having to fill one.
# MERGED
# MERGED An engine batches, so it slows as it fills, and half full is far more than half its
# throughput. The
# MERGED time that work spends in it grows in a line with its fullness. So does fullness over
# throughput, by
# MERGED Little's law. That line's shape is learned slowly, and its height from the last minute or
# so.


PERIOD = 10.0  # of one sample: longer than most answers, so that work in and work out agree
SHAPE_MEMORY = 180  # samples
HEIGHT_MEMORY = 6  # samples
# The share of a full replica's slowness that comes from being full. It is 0 for one that runs
# requests side by side at no cost, and about 0.9 for a GPU limited by its KV cache.
ASSUMED_CROWDING, MOST_CROWDING = 0.8, 0.95
# The assumption counts for as much as this sum of squared differences in fullness.
TRUST = 0.05


class ReplicaThroughput:
    def __init__(self) -> None:
        self.per_replica: float | None = None
        self._seconds = self._work = self._fullness = 0.0  # of the sample being taken
        self._recent_work = self._recent_use = 0.0
        self._weight = self._mean_fullness = self._mean_slowness = 0.0
        self._variance = self._covariance = 0.0

    def observe(self, seconds: float, work: float, fullness: float) -> None:
        """`work` is what one replica did in that time."""
        self._seconds += seconds
        self._work += work
        self._fullness += fullness * seconds
        if self._seconds >= PERIOD and self._work > 0:
            self._learn(self._work / self._seconds, self._fullness / self._seconds)
        if self._seconds >= PERIOD and (self._work > 0 or not fullness):
            self._seconds = self._work = self._fullness = 0.0

    def _learn(self, rate: float, fullness: float) -> None:
        if fullness <= 0:
            return
        self._fit(fullness, fullness / rate)
        crowding = self._crowding()
        use = fullness / (1 - crowding + crowding * fullness)
        kept = math.exp(-1 / HEIGHT_MEMORY)
        self._recent_work = kept * self._recent_work + rate
        self._recent_use = kept * self._recent_use + use
        self.per_replica = self._recent_work / self._recent_use

    def _fit(self, fullness: float, slowness: float) -> None:
        kept = math.exp(-1 / SHAPE_MEMORY)
        self._weight = kept * self._weight + 1
        fuller, slower = fullness - self._mean_fullness, slowness - self._mean_slowness
        self._mean_fullness += fuller / self._weight
        self._mean_slowness += slower / self._weight
        self._variance = kept * self._variance + fuller * (fullness - self._mean_fullness)
        self._covariance = kept * self._covariance + slower * (fullness - self._mean_fullness)

    def _crowding(self) -> float:
        fullness, slowness = self._mean_fullness, self._mean_slowness
        assumed = slowness * ASSUMED_CROWDING / (1 - ASSUMED_CROWDING * (1 - fullness))
        slope = max(self._covariance + TRUST * assumed, 0) / (self._variance + TRUST)
        return min(slope / (slowness + slope * (1 - fullness)), MOST_CROWDING)


# What a token costs, in input tokens. Capacity is measured in the same units, so an error here
# matters only while the mix of requests is changing.
_COSTS: dict[Stage, Tokens] = {
    "whole": Tokens(1, 3),
    "prefill": Tokens(1, 0),
    "decode": Tokens(0, 1),
}

USE = 0.8  # of the capacity, at the recent load
BUSY = 0.9  # no replica is added below this, so that a steady load near a step does not flap
RECENT, BURST = 30.0, 5.0  # seconds
CHANCE = 2.0  # standard deviations of a count of arrivals
STANDING = 3.0  # seconds that tell a backlog from a clump of arrivals
STUCK = 10.0  # and that show a queue is not going to clear by itself
LEAST_TIME_TO_DRAIN = 60.0


class Offered:
    def __init__(self, span: float) -> None:
        self.work, self._arrivals = Window(span), Window(span)

    def add(self, load: Load) -> None:
        self.work.add(load.seconds, _work(load.offered, load.stage))
        self._arrivals.add(load.seconds, load.arrivals)

    @property
    def at_least(self) -> float:
        """The rate, less what chance could explain."""
        return self.work.rate * max(1 - CHANCE / math.sqrt(self._arrivals.amount or 1), 0)


@dataclass(slots=True)
class OfferedWorkState:
    capacity: ReplicaThroughput = field(default_factory=ReplicaThroughput)
    recent: Offered = field(default_factory=lambda: Offered(RECENT))
    burst: Offered = field(default_factory=lambda: Offered(BURST))
    fullness: Window = field(default_factory=lambda: Window(STUCK))
    queued_for: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)


class OfferedWork(ScalingPolicy):
    """Enough replicas for the work that is offered, and to clear what queues while they start."""

    def new_state(self) -> OfferedWorkState:
        return OfferedWorkState()

    def desired(self, state: OfferedWorkState, load: Load, now: float) -> float:
        _observe(state, load)
        state.figures = {"offered": state.recent.work.rate, "queued": load.queued}
        if not (capacity := state.capacity.per_replica):
            return load.current if state.recent.work.rate else 0
        # From here on, work is in replicas and replica-seconds.
        surely = max(state.recent.at_least, state.burst.at_least) / capacity
        offered, backlog = max(state.recent.work.rate / capacity, surely), 0.0
        if state.queued_for >= STANDING:
            backlog = _backlog_ahead(_work(load.backlog, load.stage) / capacity, offered, load)
        state.figures |= {"capacity": capacity, "backlog": backlog, "coldStart": load.cold_start}
        to_drain = backlog / max(load.cold_start, LEAST_TIME_TO_DRAIN)
        needed = offered / USE + to_drain
        # Clients that wait for their answers offer no more than is served, however many there are.
        stuck = state.queued_for >= STUCK and state.fullness.rate >= BUSY
        copes = surely / BUSY + to_drain <= load.current
        if copes and not (stuck and load.ready >= load.current):
            return min(needed, load.current)
        return needed

    def figures(self, state: OfferedWorkState) -> dict[str, float]:
        return state.figures


def _observe(state: OfferedWorkState, load: Load) -> None:
    if load.ready:
        served = _work(load.served, load.stage) / load.ready
        state.capacity.observe(load.seconds, served, load.fullness)
    state.recent.add(load)
    state.burst.add(load)
    state.fullness.add(load.seconds, load.fullness * load.seconds)
    state.queued_for = state.queued_for + load.seconds if load.queued else 0.0


def _work(tokens: Tokens, stage: Stage) -> float:
    return tokens.input * _COSTS[stage].input + tokens.output * _COSTS[stage].output


def _backlog_ahead(backlog: float, offered: float, load: Load) -> float:
    """What will be queued when a replica ordered now is ready. Those on their way do their part."""
    coming = sum(max(load.cold_start - wait, 0) for wait in load.starting)
    return max(backlog + (offered - load.ready) * load.cold_start - coming, 0)


MetricName = Literal[
    "ongoing", "queued", "running", "engine-waiting", "kv-usage", "saturation", "request-rate"
]

# Each is a total over the role's replicas.
_TOTALS: dict[MetricName, Callable[[Load], float]] = {
    "ongoing": lambda load: load.queued + load.running,
    "queued": lambda load: load.queued,
    "running": lambda load: load.running,
    "engine-waiting": lambda load: load.engine_waiting,
    "kv-usage": lambda load: load.kv_usage * load.ready,
    "saturation": lambda load: load.fullness * load.ready,
    "request-rate": lambda load: load.arrivals / load.seconds,
}


class Metric(Settings):
    name: MetricName
    """`ongoing` is `queued` and `running`. `request-rate` is a second. `kv-usage` and `saturation`
    are 0 to 1."""
    target_value: Positive
    """For each replica."""


@dataclass(slots=True)
class Seen:
    means: dict[MetricName, Window] = field(default_factory=dict)
    short_since: float = math.inf


class TargetMetric(ScalingPolicy):
    """As many replicas as bring each metric down to its target, as Kthena and Ray Serve scale."""

    metrics: Annotated[list[Metric], Field(min_length=1)]
    """The one that needs the most replicas wins."""
    tolerance_percent: Annotated[float, Field(strict=True, ge=0, le=100)] = 10
    """No change while the metric is this close to its target."""
    look_back: Annotated[Duration, Field(le=1800)] = 30.0
    """The metric is a mean over this time."""
    scale_up_delay: Duration = 0.0
    """How long it must stay above."""

    def new_state(self) -> Seen:
        return Seen({metric.name: Window(self.look_back) for metric in self.metrics})

    def desired(self, state: Seen, load: Load, now: float) -> float:
        for name, mean in state.means.items():
            mean.add(load.seconds, _TOTALS[name](load) * load.seconds)
        needed = max(state.means[m.name].rate / m.target_value for m in self.metrics)
        if abs(needed - load.current) <= load.current * self.tolerance_percent / 100:
            needed = load.current
        state.short_since = min(state.short_since, now) if needed > load.current else math.inf
        return (
            needed if now - state.short_since >= self.scale_up_delay else min(needed, load.current)
        )

    def figures(self, state: Seen) -> dict[str, float]:
        return {name: mean.rate for name, mean in state.means.items()}
