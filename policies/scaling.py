"""The built-in scaling policies, which say how many replicas a role should have.

The default, `OfferedWork`, divides the work that clients offer by what one replica can do:

    replicas = offered work / (80% of one replica's capacity) + enough to clear the backlog

- Offered work is the tokens of every request that arrives, served or not. Unlike a queue's length,
  it shows a shortage before anyone waits, and it shows a surplus too.
- Capacity is learned from the running replicas, which need never have been full; see
  `ReplicaThroughput`.
- The backlog is what will be queued by the time that a new replica is ready.

No replica is added while those already ordered would be under 90% used, unless a queue will not
clear. The gap between 80% and 90% keeps a steady load from flapping.

It also asks for a reserve, which takes no GPU from another model: for the next of a model's
`Bursts`, and for a batch job that would miss its window.

`TargetMetric` is the simpler rule of Kthena and Ray Serve: a metric's total over its target.

The constants were chosen on the loads of `benchmarks.scaling`, in the simulator.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from policies.interfaces import ScalingPolicy
from policies.settings import Duration, Positive, Settings
from policies.views import JobLoad, Load, Stage, Tokens

TARGET_USE = 0.8  # the share of their capacity at which the replicas should run
SCALE_UP_USE = 0.9  # the share above which more are added
RECENT_SECONDS = 30.0  # the offered work is a mean over this long
SUDDEN_SECONDS = 5.0  # or over this long, if that was busier than chance explains
CHANCE_DEVIATIONS = 2.0  # chance explains this many standard deviations of a count of arrivals
BACKLOG_SECONDS = 3.0  # a queue that has stood this long is a backlog, not a clump of arrivals
STUCK_SECONDS = 10.0  # a queue that has stood this long is not going to clear by itself
MIN_DRAIN_SECONDS = 60.0  # a backlog is cleared in this long, or in one cold start if longer
BEHIND_SECONDS = 60.0  # a job gets more replicas once it has been behind for this long

# The work in one token, measured in input tokens. Capacity is learned in the same unit, so an error
# here matters only while the mix of requests is changing.
_TOKEN_COSTS: dict[Stage, Tokens] = {
    "whole": Tokens(input=1, output=3),
    "prefill": Tokens(input=1, output=0),
    "decode": Tokens(input=0, output=1),
}


class OfferedWork(ScalingPolicy):
    """Asks for enough replicas to do the offered work, and to clear what queues as they start."""

    def new_state(self) -> "OfferedWorkState":
        return OfferedWorkState()

    def desired(self, state: "OfferedWorkState", load: Load, now: float) -> float:
        state.observe(load)
        state.figures = {"offered": state.recent.rate, "queued": load.queued}
        capacity = state.throughput.per_replica
        if not capacity:
            return load.current if state.recent.rate else 0

        # From here on, rates are in replicas, and the backlog is in replica-seconds.
        surely_offered = max(state.recent.lower_bound, state.sudden.lower_bound) / capacity
        offered = max(state.recent.rate / capacity, surely_offered)
        backlog = 0.0
        if state.queued_for >= BACKLOG_SECONDS:
            backlog_now = _work(load.backlog, load.stage) / capacity
            backlog = _backlog_after_cold_start(backlog_now, offered, load)
        state.figures |= {"capacity": capacity, "backlog": backlog, "coldStart": load.cold_start}
        for_backlog = backlog / max(load.cold_start, MIN_DRAIN_SECONDS)
        needed = offered / TARGET_USE + for_backlog

        has_enough = surely_offered / SCALE_UP_USE + for_backlog <= load.current
        # Clients that wait for each answer offer no more than is served, however many there are.
        # Only a standing queue at full replicas shows that they need more.
        stuck = state.queued_for >= STUCK_SECONDS and state.fullness.rate >= SCALE_UP_USE
        none_starting = load.ready >= load.current
        if has_enough and not (stuck and none_starting):
            return min(needed, load.current)
        return needed

    def reserve(self, state: "OfferedWorkState", load: Load, now: float) -> float:
        capacity = state.throughput.per_replica
        if not capacity:
            return 0.0
        reserves = {"forJobs": _for_jobs(state, load, capacity)}
        if load.scale_down_delay is None:  # or else the config says what to keep, and for how long
            reserves["forBursts"] = state.bursts.replicas
        state.figures |= {name: count for name, count in reserves.items() if count}
        return max(reserves.values())

    def figures(self, state: "OfferedWorkState") -> dict[str, float]:
        return state.figures


class OfferedWorkState:
    """What `OfferedWork` has measured of one role."""

    def __init__(self) -> None:
        self.throughput = ReplicaThroughput()
        self.recent = OfferedRate(RECENT_SECONDS)
        self.sudden = OfferedRate(SUDDEN_SECONDS)
        self.bursts = Bursts()
        self.fullness = RateWindow(STUCK_SECONDS)
        self.jobs_behind_for = 0.0
        self.queued_for = 0.0  # the seconds since the queue was last empty
        self.figures: dict[str, float] = {}

    def observe(self, load: Load) -> None:
        if load.ready:
            served = _work(load.served, load.stage) / load.ready
            self.throughput.observe(load.seconds, served, load.fullness)
        self.recent.add(load)
        self.sudden.add(load)
        self.bursts.add(load, self.throughput.per_replica or math.inf)
        self.fullness.add(load.seconds, load.fullness * load.seconds)
        self.queued_for = self.queued_for + load.seconds if load.queued else 0.0


def _work(tokens: Tokens, stage: Stage) -> float:
    """Return the work that these tokens are for a replica of this stage."""
    cost = _TOKEN_COSTS[stage]
    return tokens.input * cost.input + tokens.output * cost.output


def _backlog_after_cold_start(backlog: float, offered: float, load: Load) -> float:
    """Return the backlog that there will be when a replica that is ordered now is ready.

    The replicas that are already starting clear some of it before then.
    """
    cleared = sum(max(load.cold_start - wait, 0) for wait in load.starting)
    return max(backlog + (offered - load.ready) * load.cold_start - cleared, 0)


def _for_jobs(state: OfferedWorkState, load: Load, capacity: float) -> float:
    """Return the replicas with which the batch jobs end in time, beside the other work.

    That is more than there are only if a job has for some time been on course to miss its window.
    """
    other = state.recent.rate / capacity
    least = ample = 0.0
    for job, work in _work_until_each_ends(load):
        if job.queued:  # otherwise its tenant's limits set its pace
            ample = max(ample, work / max(job.seconds - load.cold_start, MIN_DRAIN_SECONDS))
            if job.seconds > load.cold_start:
                least = max(least, work / job.seconds)
    behind = least > 0 and other + least / capacity > load.current
    change = load.seconds if behind else -load.seconds
    state.jobs_behind_for = min(max(state.jobs_behind_for + change, 0), BEHIND_SECONDS)
    wanted = ample and other + ample / capacity / TARGET_USE
    return wanted if state.jobs_behind_for >= BEHIND_SECONDS else min(wanted, load.current)


def _work_until_each_ends(load: Load) -> Iterator[tuple[JobLoad, float]]:
    """Yield each job with all the jobs' work until it ends, given that they take equal turns."""
    jobs = sorted(load.jobs, key=lambda job: _work(job.work, load.stage))
    of_smaller = 0.0
    for index, job in enumerate(jobs):
        own = _work(job.work, load.stage)
        yield job, of_smaller + own * (len(jobs) - index)
        of_smaller += own


PEAK_SECONDS = 10.0  # a burst's size is its highest mean over this long
SWING = 2.0  # arrivals rise by this factor as a burst begins, and fall by it as it ends
CHANCE_SWING = 4.0  # in a steady load, chance moves the root of their count by less than this
SMALLEST_BURST = 0.5  # in replicas; a smaller one leaves a model free to go to zero
LONGEST_BURST_IN_COLD_STARTS = 5  # new replicas can follow a rise that lasts longer
BURST_MEMORY = 3600.0
LONGEST_GAP = 900.0  # no replica is kept from one burst to the next if they are further apart
GAPS_AWAITED = 2.0  # after this many of their longest gap, the bursts are taken to be over
BURST_FADE = 400.0  # an older burst's size counts for less, by a factor of e in this long
BURST_DEVIATIONS = 0.5  # standard deviations above their mean
BURST_DOUBT = 4.5  # replicas of margin, after a first burst of one replica
DOUBT_DECAY = 0.75  # the margin falls as this power of the number of bursts


class Bursts:
    """Learns how many replicas to keep for bursts, which end before a new replica could help.

    It keeps enough for a burst somewhat above their mean. The first few say little of the next, so
    it adds a margin that shrinks as more are seen. The margin grows only as the root of their size,
    since a small first burst is the likeliest to be outdone.
    """

    def __init__(self) -> None:
        self._offered = OfferedRate(PEAK_SECONDS)
        self._now = 0.0
        self._extreme = 0.0  # the fewest arrivals since the last burst, or the most in this one
        self._began_at: float | None = None  # while a burst is under way
        self._peak = 0.0  # its work a second
        self._past: dict[float, float] = {}  # each one's size in replicas, by the time of its end
        self._replicas = 0.0
        self._awaited_until = 0.0

    @property
    def replicas(self) -> float:
        """The replicas for the next burst, or 0 if none is expected."""
        return self._replicas if self._now <= self._awaited_until else 0.0

    def add(self, load: Load, capacity: float) -> None:
        self._offered.add(load)
        self._now += load.seconds
        arrivals = self._offered.arrivals
        if self._began_at is None:
            self._extreme = min(self._extreme, arrivals)
            if _is_swing(self._extreme, arrivals):
                self._began_at, self._extreme, self._peak = self._now, arrivals, 0.0
            return
        self._extreme = max(self._extreme, arrivals)
        self._peak = max(self._peak, self._offered.rate)
        has_ended = _is_swing(arrivals, self._extreme)
        if has_ended and self._peak >= SMALLEST_BURST * capacity:
            self._learn(self._peak / capacity)
        if has_ended or self._now - self._began_at > LONGEST_BURST_IN_COLD_STARTS * load.cold_start:
            self._began_at, self._extreme = None, arrivals

    def _learn(self, size: float) -> None:
        now = self._now
        past = {end: each for end, each in self._past.items() if now - end <= BURST_MEMORY}
        self._past = past = past | {now: size}
        weights = [math.exp((end - now) / BURST_FADE) for end in past]
        mean = fmean(past.values(), weights)
        variance = fmean([(each - mean) ** 2 for each in past.values()], weights)
        margin = BURST_DOUBT * math.sqrt(mean) / math.pow(len(past), DOUBT_DECAY)
        self._replicas = mean + BURST_DEVIATIONS * math.sqrt(variance) + margin
        gaps = (later - earlier for earlier, later in pairwise(past))
        longest = max((gap for gap in gaps if gap <= LONGEST_GAP), default=0.0)
        self._awaited_until = now + GAPS_AWAITED * longest


def _is_swing(few: float, many: float) -> bool:
    """Return whether two counts of arrivals differ greatly, and by more than chance explains."""
    return many > SWING * few and math.sqrt(many) - math.sqrt(few) > CHANCE_SWING


class OfferedRate:
    """The work that clients offered each second, over the last `span` seconds."""

    def __init__(self, span: float) -> None:
        self._work = RateWindow(span)
        self._arrivals = RateWindow(span)

    @property
    def rate(self) -> float:
        return self._work.rate

    @property
    def arrivals(self) -> float:
        return self._arrivals.total

    @property
    def lower_bound(self) -> float:
        """The rate, less the part that chance could explain. Fewer arrivals leave more doubt."""
        doubt = CHANCE_DEVIATIONS / math.sqrt(self._arrivals.total or 1)
        return self._work.rate * max(1 - doubt, 0)

    def add(self, load: Load) -> None:
        self._work.add(load.seconds, _work(load.offered, load.stage))
        self._arrivals.add(load.seconds, load.arrivals)


class RateWindow:
    """An amount for each second, over the last `span` seconds or as many as there have been."""

    def __init__(self, span: float) -> None:
        self.total = 0.0
        self._span = span
        self._seconds = 0.0
        self._periods: deque[tuple[float, float]] = deque()  # each is (seconds, amount)

    @property
    def rate(self) -> float:
        return self.total / self._seconds if self._seconds else 0.0

    def add(self, seconds: float, amount: float) -> None:
        """Add the newest period, and drop those that the span no longer needs."""
        self._periods.append((seconds, amount))
        self._seconds += seconds
        while len(self._periods) > 1 and self._seconds - self._periods[0][0] >= self._span:
            self._seconds -= self._periods.popleft()[0]
        # Sum afresh, since rounding would keep a running total from ever coming back to 0.
        self.total = sum(amount for _, amount in self._periods)


SAMPLE_SECONDS = 10.0  # longer than most answers, so that the work begun and the work done agree
CROWDING_MEMORY_SAMPLES = 180  # half an hour
CAPACITY_MEMORY_SAMPLES = 6  # a minute
ASSUMED_CROWDING = 0.8  # until the samples show otherwise
MAX_CROWDING = 0.95
# The assumption counts for as much as samples with this sum of squared differences in fullness.
ASSUMPTION_WEIGHT = 0.05


class ReplicaThroughput:
    """Learns how much work one full replica does each second, without having to fill one.

    An engine batches, so it slows as it fills, and half full gives far more than half of its
    throughput. The time that work spends in it grows in a straight line with its fullness. By
    Little's law, so does its slowness, which is fullness over throughput. That gives

        throughput = capacity x fullness / (1 - crowding + crowding x fullness)

    Crowding is the share of a full replica's slowness that comes from being full. It is 0 for an
    engine that runs requests side by side at no cost, and about 0.9 for a GPU that is limited by
    its KV cache. It is learned slowly, by fitting the line. Capacity follows from the last minute.
    """

    def __init__(self) -> None:
        self.per_replica: float | None = None  # the capacity, once there has been a sample
        self._start_sample()
        # The capacity is the ratio of these two sums, in which old samples fade.
        self._recent_work = 0.0
        self._recent_use = 0.0
        # These are the terms of a least-squares fit of slowness to fullness, which fade too.
        self._weight = 0.0
        self._mean_fullness = 0.0
        self._mean_slowness = 0.0
        self._variance = 0.0
        self._covariance = 0.0

    def observe(self, seconds: float, work: float, fullness: float) -> None:
        """Add a period in which one replica, at this `fullness`, did this much `work`."""
        self._seconds += seconds
        self._work += work
        self._fullness_seconds += fullness * seconds
        if self._seconds < SAMPLE_SECONDS:
            return
        if self._work > 0:
            self._learn(self._work / self._seconds, self._fullness_seconds / self._seconds)
            self._start_sample()
        elif not fullness:
            self._start_sample()
        # Otherwise the sample goes on: unstreamed answers show their work only when they end.

    def _start_sample(self) -> None:
        self._seconds = 0.0
        self._work = 0.0
        self._fullness_seconds = 0.0

    def _learn(self, throughput: float, fullness: float) -> None:
        """Update the crowding and the capacity from one sample."""
        if fullness <= 0:
            return
        self._add_to_fit(fullness, slowness=fullness / throughput)
        crowding = self._crowding()
        use = fullness / (1 - crowding + crowding * fullness)  # as a share of the capacity
        kept = math.exp(-1 / CAPACITY_MEMORY_SAMPLES)
        self._recent_work = kept * self._recent_work + throughput
        self._recent_use = kept * self._recent_use + use
        self.per_replica = self._recent_work / self._recent_use

    def _add_to_fit(self, fullness: float, slowness: float) -> None:
        """Update the fit's means, variance and covariance, by Welford's method."""
        kept = math.exp(-1 / CROWDING_MEMORY_SAMPLES)
        self._weight = kept * self._weight + 1
        fuller = fullness - self._mean_fullness
        slower = slowness - self._mean_slowness
        self._mean_fullness += fuller / self._weight
        self._mean_slowness += slower / self._weight
        self._variance = kept * self._variance + fuller * (fullness - self._mean_fullness)
        self._covariance = kept * self._covariance + slower * (fullness - self._mean_fullness)

    def _crowding(self) -> float:
        """Return the fitted line's slope over its height at a full replica.

        Samples of much the same fullness say little about the slope, so it then stays near the
        assumed one.
        """
        fullness, slowness = self._mean_fullness, self._mean_slowness
        assumed_slope = slowness * ASSUMED_CROWDING / (1 - ASSUMED_CROWDING * (1 - fullness))
        covariance = max(self._covariance + ASSUMPTION_WEIGHT * assumed_slope, 0)
        slope = covariance / (self._variance + ASSUMPTION_WEIGHT)
        return min(slope / (slowness + slope * (1 - fullness)), MAX_CROWDING)


MetricName = Literal[
    "ongoing", "queued", "running", "engine-waiting", "kv-usage", "saturation", "request-rate"
]

# How to read each metric, as a total over the role's replicas.
_METRIC_TOTALS: dict[MetricName, Callable[[Load], float]] = {
    "ongoing": lambda load: load.queued + load.running,
    "queued": lambda load: load.queued,
    "running": lambda load: load.running,
    "engine-waiting": lambda load: load.engine_waiting,
    "kv-usage": lambda load: load.kv_usage * load.ready,
    "saturation": lambda load: load.fullness * load.ready,
    "request-rate": lambda load: load.arrivals / load.seconds,
}


class Metric(Settings):
    """A metric to scale on, and its target."""

    name: MetricName
    """`ongoing` is `queued` plus `running`. `request-rate` is in requests a second. `kv-usage` and
    `saturation` go from 0 to 1."""
    target_value: Positive
    """The value that the metric should have for each replica."""


@dataclass(slots=True)
class TargetMetricState:
    """What `TargetMetric` has measured of one role."""

    means: dict[MetricName, RateWindow] = field(default_factory=dict)
    short_since: float = math.inf  # since when the role has had too few replicas


class TargetMetric(ScalingPolicy):
    """Asks for enough replicas to bring each metric to its target, as Kthena and Ray Serve do."""

    metrics: Annotated[list[Metric], Field(min_length=1)]
    """The metrics to scale on. The one that needs the most replicas wins."""
    tolerance_percent: Annotated[float, Field(strict=True, ge=0, le=100)] = 10
    """The count does not change while the metric is this close to its target."""
    look_back: Annotated[Duration, Field(le=1800)] = 30.0
    """Each metric is a mean over this time."""
    scale_up_delay: Duration = 0.0
    """How long a metric must stay above its target before replicas are added."""

    def new_state(self) -> TargetMetricState:
        return TargetMetricState({m.name: RateWindow(self.look_back) for m in self.metrics})

    def desired(self, state: TargetMetricState, load: Load, now: float) -> float:
        for name, mean in state.means.items():
            mean.add(load.seconds, _METRIC_TOTALS[name](load) * load.seconds)
        needed = max(state.means[m.name].rate / m.target_value for m in self.metrics)
        if abs(needed - load.current) <= load.current * self.tolerance_percent / 100:
            needed = load.current
        state.short_since = min(state.short_since, now) if needed > load.current else math.inf
        if now - state.short_since >= self.scale_up_delay:
            return needed
        return min(needed, load.current)

    def figures(self, state: TargetMetricState) -> dict[str, float]:
        return {name: mean.rate for name, mean in state.means.items()}
