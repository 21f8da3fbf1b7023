"""The defaults of the Gateway API Inference Extension's endpoint picker (EPP), as policies.

`static-threshold` has EPP's parameters but is kinder: it judges each replica by itself, and adds
what was sent since the last reading. These go by the readings alone, as EPP does.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from policies import Attempt, Reading, Replica, ReplicaPicker, Request, SaturationController

# A replica is saturated at this many waiting requests, or this share of its KV cache.
QUEUE_DEPTH = 5
KV_USAGE = 0.8
CYCLE_SECONDS = 0.001  # seconds; EPP's dispatch loop releases at most one request in each

_IDLE = Reading(0.0, 0, 0.0)


@dataclass
class DispatchCycle:
    """The time at which EPP's dispatch loop may release its next request."""

    next_at: float = 0.0


class UtilizationDetector(SaturationController):
    """EPP's gate: opens the whole pool while its replicas' mean saturation is under 1."""

    @property
    def metrics_interval(self) -> float:
        return 0.05

    def new_state(self) -> DispatchCycle:
        return DispatchCycle()

    def should_dispatch(
        self, state: DispatchCycle, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        total = sum(self.saturation(state, replica, now) for replica in replicas)
        return replicas if now >= state.next_at and total < len(replicas) else []

    def recheck_after(self, state: DispatchCycle, replicas: Sequence[Replica], now: float) -> float:
        return CYCLE_SECONDS if now < state.next_at else math.inf

    def saturation(self, state: DispatchCycle, replica: Replica, now: float) -> float:
        reading = _latest(replica)
        return max(reading.waiting / QUEUE_DEPTH, reading.kv_usage / KV_USAGE)

    def on_dispatched(self, state: DispatchCycle, attempt: Attempt) -> None:
        state.next_at = attempt.sent_at + CYCLE_SECONDS


class MaxScore(ReplicaPicker):
    """EPP's picker: adds queue, KV and prefix scores, weighted 2, 2 and 3. Ties go at random."""

    def new_state(self) -> random.Random:
        return random.Random(0)

    def pick(self, state: random.Random, request: Request, replicas: Sequence[Replica]) -> Replica:
        queues = [_latest(replica).waiting for replica in replicas]
        longest = max(queues)
        spread = longest - min(queues)

        def score(replica: Replica) -> tuple[float, float]:
            reading = _latest(replica)
            queue = (longest - reading.waiting) / spread if spread else 1.0
            prefix = replica.cached_tokens(request) / max(request.input_tokens, 1)
            return 2 * queue + 2 * (1 - reading.kv_usage) + 3 * prefix, state.random()

        return max(replicas, key=score)


def _latest(replica: Replica) -> Reading:
    """Return the reading that EPP would have of a replica.

    Sluice seldom reads an idle engine, where EPP would have seen at once that it is idle.
    """
    return replica.reading if replica.reading and replica.in_flight else _IDLE
