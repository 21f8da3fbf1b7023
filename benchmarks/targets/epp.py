"""The defaults of the Gateway API Inference Extension's endpoint picker (EPP), as policies.

`static-threshold` has EPP's parameters but is kinder: it judges each replica by itself, and adds
what was sent since the last reading. These go by the readings alone, as EPP does.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from policies import Attempt, Reading, Replica, ReplicaPicker, Request, SaturationController

QUEUE_DEPTH, KV_USAGE = 5, 0.8
CYCLE = 0.001  # each releases at most one request

_IDLE = Reading(0.0, 0, 0.0)


@dataclass
class Cycle:
    next_at: float = 0.0


class UtilizationDetector(SaturationController):
    """The whole pool is open while the mean saturation of its replicas is under 1."""

    @property
    def metrics_interval(self) -> float:
        return 0.05

    def new_state(self) -> Cycle:
        return Cycle()

    def should_dispatch(
        self, state: Cycle, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        total = sum(self.saturation(state, replica, now) for replica in replicas)
        return replicas if now >= state.next_at and total < len(replicas) else []

    def recheck_after(self, state: Cycle, replicas: Sequence[Replica], now: float) -> float:
        return CYCLE if now < state.next_at else math.inf

    def saturation(self, state: Cycle, replica: Replica, now: float) -> float:
        reading = _latest(replica)
        return max(reading.waiting / QUEUE_DEPTH, reading.kv_usage / KV_USAGE)

    def on_dispatched(self, state: Cycle, attempt: Attempt) -> None:
        state.next_at = attempt.sent_at + CYCLE


class MaxScore(ReplicaPicker):
    """The queue, KV and prefix scorers, weighted 2, 2 and 3. Ties go at random."""

    def new_state(self) -> random.Random:
        return random.Random(0)

    def pick(self, state: random.Random, request: Request, replicas: Sequence[Replica]) -> Replica:
        queues = [_latest(replica).waiting for replica in replicas]
        longest, spread = max(queues), max(queues) - min(queues)

        def score(replica: Replica) -> tuple[float, float]:
            reading = _latest(replica)
            queue = (longest - reading.waiting) / spread if spread else 1.0
            prefix = replica.cached_tokens(request) / max(request.input_tokens, 1)
            return 2 * queue + 2 * (1 - reading.kv_usage) + 3 * prefix, state.random()

        return max(replicas, key=score)


def _latest(replica: Replica) -> Reading:
    """Sluice reads an idle engine seldom, where EPP would have seen that it is idle."""
    return replica.reading if replica.reading and replica.in_flight else _IDLE
