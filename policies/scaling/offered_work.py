import math
from dataclasses import dataclass, field

from policies.interfaces import ScalingPolicy
from policies.scaling.capacity import ReplicaThroughput
from policies.scaling.window import Window
from policies.views import Load, Stage, Tokens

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
