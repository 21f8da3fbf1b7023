"""Whether a request may go now, and to which replicas."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from policies.interfaces import SaturationController
from policies.settings import Limit, Positive, TimeLimit
from policies.views import Reading, Replica, Request


class NoGate(SaturationController):
    """Everything goes at once and waits inside the engine, where no policy reaches it."""

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return replicas


EPP_DEFAULT = 100


class ConcurrencyLimit(SaturationController):
    """A hard limit on the requests in flight on each replica."""

    # Unset, it follows the engine's own limit: anything more would only queue inside the engine.
    max_concurrency: Limit | None = None
    """On each replica. Default: the role's `max-num-seqs`, else 100."""

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return [replica for replica in replicas if self.saturation(state, replica, now) < 1]

    def saturation(self, state: None, replica: Replica, now: float) -> float:
        return replica.in_flight / (self.max_concurrency or replica.max_sequences or EPP_DEFAULT)

    def pressures(
        self, state: None, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        return {"slots": self.saturation(state, replica, now)}


class StaticThreshold(SaturationController):
    """A replica is full once its engine's queue or KV cache passes a threshold.

    What was sent since the last reading is added to it, so a burst cannot pass between two. With
    no fresh reading the ledger stands in, and every attempt with no first token counts as queued.
    The names and defaults are those of EPP's utilization detector.
    """

    queue_depth_threshold: Limit = 5
    """Requests waiting in the engine."""
    kv_cache_util_threshold: Annotated[Positive, Field(le=1)] = 0.8
    """The share of its KV cache in use."""
    metrics_staleness_threshold: TimeLimit = 0.2
    """An older reading is not used."""
    max_concurrency: Limit | None = None
    """Requests in flight: a third way to be full."""

    @property
    def metrics_interval(self) -> float:
        return min(self.metrics_staleness_threshold / 4, 1.0)

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return [replica for replica in replicas if self.saturation(state, replica, now) < 1]

    def saturation(self, state: None, replica: Replica, now: float) -> float:
        return max(self._fullness(replica, now))

    def pressures(
        self, state: None, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        queue, memory, slots = self._fullness(replica, now)
        limited = {"slots": slots} if self.max_concurrency else {}
        return limited | {"kv-memory": memory, "engine-queue": queue}

    def _fullness(self, replica: Replica, now: float) -> tuple[float, float, float]:
        reading = replica.reading
        if reading and now - reading.at <= self.metrics_staleness_threshold:
            waiting, kv_usage = _read_plus_sent(replica, reading)
        else:
            waiting, kv_usage = replica.unanswered, _kv_share(replica.tokens, reading)
        return (
            waiting / self.queue_depth_threshold,
            kv_usage / self.kv_cache_util_threshold,
            replica.in_flight / (self.max_concurrency or math.inf),
        )


def _read_plus_sent(replica: Replica, reading: Reading) -> tuple[int, float]:
    waiting, tokens = reading.waiting, 0
    for sent in itertools.takewhile(lambda a: a.sent_at >= reading.at, reversed(replica.attempts)):
        waiting += not sent.answering
        tokens += sent.input_tokens + sent.output_tokens
    return waiting, reading.kv_usage + _kv_share(tokens, reading)


def _kv_share(tokens: int, reading: Reading | None) -> float:
    return tokens / reading.kv_capacity if reading and reading.kv_capacity else 0.0
