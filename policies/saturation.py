"""The simple built-in gates, which say whether a replica has room for a request.

The default gate is in `token_budget`. EPP, whose defaults these borrow, is the endpoint picker of
Kubernetes' Gateway API Inference Extension.
"""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from policies.interfaces import SaturationController
from policies.settings import Limit, Positive, TimeLimit
from policies.views import Reading, Replica, Request

DEFAULT_CONCURRENCY = 100  # for an engine whose own limit is not known; it is EPP's default


class NoGate(SaturationController):
    """Sends every request at once. It then waits inside the engine, out of any policy's reach."""

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return replicas


class ConcurrencyLimit(SaturationController):
    """Sets a hard limit on the requests in flight on each replica."""

    # Unset, it follows the engine's own limit: anything more would only queue inside the engine.
    max_concurrency: Limit | None = None
    """The most requests in flight on a replica. Default: the role's `max-num-seqs`, else 100."""

    def should_dispatch(
        self, state: None, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        return [replica for replica in replicas if self.saturation(state, replica, now) < 1]

    def saturation(self, state: None, replica: Replica, now: float) -> float:
        limit = self.max_concurrency or replica.max_sequences or DEFAULT_CONCURRENCY
        return replica.in_flight / limit

    def pressures(
        self, state: None, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        return {"slots": self.saturation(state, replica, now)}


class StaticThreshold(SaturationController):
    """Counts a replica as full once its engine's queue or KV cache reaches a threshold.

    What was sent since the last reading is added to it, so a burst cannot slip in between two
    readings. With no fresh reading, the router's own counts stand in, and every attempt with no
    first token counts as queued. The names and defaults are those of EPP's utilization detector.
    """

    queue_depth_threshold: Limit = 5
    """A replica is full when this many requests wait in its engine."""
    kv_cache_util_threshold: Annotated[Positive, Field(le=1)] = 0.8
    """A replica is full when this share of its KV cache is in use."""
    metrics_staleness_threshold: TimeLimit = 0.2
    """A reading that is older than this is not used."""
    max_concurrency: Limit | None = None
    """If set, a replica is also full with this many requests in flight."""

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
        """Return the engine's queue, its KV use and its requests, each over its threshold."""
        reading = replica.reading
        if reading and now - reading.at <= self.metrics_staleness_threshold:
            waiting, kv_usage = _reading_plus_sent_since(replica, reading)
        else:
            waiting = replica.unanswered
            kv_usage = _kv_share(replica.tokens, reading)
        return (
            waiting / self.queue_depth_threshold,
            kv_usage / self.kv_cache_util_threshold,
            replica.in_flight / (self.max_concurrency or math.inf),
        )


def _reading_plus_sent_since(replica: Replica, reading: Reading) -> tuple[int, float]:
    """Return a reading's (waiting requests, KV usage), with what was sent after it added."""
    waiting = reading.waiting
    tokens = 0
    for attempt in reversed(replica.attempts):
        if attempt.sent_at < reading.at:
            break
        if not attempt.answering:
            waiting += 1
        tokens += attempt.input_tokens + attempt.output_tokens
    return waiting, reading.kv_usage + _kv_share(tokens, reading)


def _kv_share(tokens: int, reading: Reading | None) -> float:
    """Return `tokens` as a share of the KV cache, or 0 if the cache's size is not known."""
    return tokens / reading.kv_capacity if reading and reading.kv_capacity else 0.0
