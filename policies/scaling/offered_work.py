import math
from dataclasses import dataclass, field

from policies.interfaces import ScalingPolicy
from policies.scaling.capacity import Capacity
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
LEAST_TIME_TO_DRAIN = 60.0


@dataclass(slots=True)
class Learned:
    capacity: Capacity = field(default_factory=Capacity)
    recent: Window = field(default_factory=lambda: Window(RECENT))
    burst: Window = field(default_factory=lambda: Window(BURST))
    figures: dict[str, float] = field(default_factory=dict)


class OfferedWork(ScalingPolicy):
    """Enough replicas for the work that is offered, and to clear what queues while they start."""

    def new_state(self) -> Learned:
        return Learned()

    def desired(self, state: Learned, load: Load, now: float) -> float:
        if load.ready:
            served = _work(load.served, load.stage) / load.ready
            state.capacity.observe(load.seconds, served, load.fullness)
        for window in (state.recent, state.burst):
            window.add(load.seconds, _work(load.offered, load.stage))
        state.figures = {"offered": state.recent.rate, "queued": load.queued}
        if not (capacity := state.capacity.per_replica):
            return load.current if state.recent.rate and load.fullness else 0
        # From here on, work is in replicas and replica-seconds.
        offered, burst = state.recent.rate / capacity, state.burst.rate / capacity
        backlog = _work(load.backlog, load.stage) / capacity
        to_drain = _backlog_ahead(backlog, max(offered, burst), load)
        extra = to_drain / max(load.cold_start, LEAST_TIME_TO_DRAIN)
        state.figures |= {"capacity": capacity, "backlog": to_drain, "coldStart": load.cold_start}
        needed = math.ceil(max(offered / USE, burst) + extra)
        copes = max(offered / BUSY, burst) + extra <= load.current
        return min(needed, load.current) if copes else needed

    def figures(self, state: Learned) -> dict[str, float]:
        return state.figures


def _work(tokens: Tokens, stage: Stage) -> float:
    return tokens.input * _COSTS[stage].input + tokens.output * _COSTS[stage].output


def _backlog_ahead(backlog: float, offered: float, load: Load) -> float:
    """What will be queued when a replica ordered now is ready. Those on their way do their part."""
    if not backlog:
        return 0.0
    coming = sum(max(load.cold_start - wait, 0) for wait in load.starting)
    return max(backlog + (offered - load.ready) * load.cold_start - coming, 0)
