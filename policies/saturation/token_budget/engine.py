"""All that the gate knows of one replica, and whether that leaves room for a request."""

import math

from policies.averages import TenantAverages
from policies.saturation.concurrency_limit import EPP_DEFAULT
from policies.saturation.token_budget.memory import Memory
from policies.saturation.token_budget.pace import Pace
from policies.saturation.token_budget.slots import Slots
from policies.views import Attempt, Reading, Replica, Request

KV_SHARE = 0.98  # the rest covers part-filled blocks and chance
STALE_AFTER = 5.0
# Prefill that cannot be watched is paced by the readings. Between two, the engine may be sent this
# share of its KV cache, or half as much again as it began last time.
UNSEEN_SHARE, UNSEEN_GROWTH = 0.125, 1.5
GAP_STEPS = 32  # the time between tokens is a mean over about this many


class EngineEstimate:
    def __init__(self) -> None:
        self.pace = Pace()
        self.memory = Memory()
        self.slots = Slots()
        self.capacity = math.inf
        self._fresh_until = -math.inf
        self._unseen_sent, self._unseen_cap = 0, math.inf
        self._token_gap = 0.0
        self._last_tokens: dict[Attempt, tuple[float, int]] = {}  # when, and the count by then

    def can_start(self, request: Request, replica: Replica, now: float) -> bool:
        if replica.prefill_tokens and not self.pace.takes(request, replica, now):
            return False
        return self._unseen_load(replica, now) < 1

    def free_memory(self, replica: Replica, now: float) -> float:
        return self.capacity - self.memory.needed(replica, now < self._fresh_until)

    def fits(self, request: Request, output: float, replica: Replica, now: float) -> bool:
        # No wait would make room for a prompt over the capacity, and only the engine may refuse it.
        if not (replica.sequences or replica.tokens) or request.input_tokens > self.capacity:
            return True
        size = request.input_tokens + (0 if replica.stage == "prefill" else output)
        return size <= self.free_memory(replica, now)

    def slower_than(self, token_gap: float) -> bool:
        return bool(self._last_tokens) and self._token_gap > token_gap

    def saturation(self, replica: Replica, now: float) -> float:
        return max(self.fullness(replica, now))

    def fullness(self, replica: Replica, now: float) -> tuple[float, float, float, float]:
        """Of its slots, its memory, the prefill that can be watched, and the rest of that."""
        return (
            replica.sequences / self.slots.limit(replica, now),
            self.memory.needed(replica, now < self._fresh_until) / self.capacity,
            self.pace.remaining(replica.prefill_tokens, now) / self.pace.cap,
            self._unseen_load(replica, now),
        )

    def sent(self, attempt: Attempt, lengths: TenantAverages) -> None:
        if attempt.replica.stage != "prefill":
            self.memory.sent(attempt, lengths)
        if not attempt.watched:
            self._unseen_sent += attempt.prefill_tokens
        elif not attempt.answering:
            self.pace.sent(attempt)

    def time_tokens(self, attempt: Attempt, now: float) -> None:
        then, before = self._last_tokens.get(attempt, (now, attempt.output_tokens))
        self._last_tokens[attempt] = now, attempt.output_tokens
        if (steps := (attempt.output_tokens - before) / (attempt.request.sequences or 1)) > 0:
            weight = min(steps / (GAP_STEPS * len(self._last_tokens)), 1.0)
            self._token_gap += weight * ((now - then) / steps - self._token_gap)

    def ended(self, attempt: Attempt) -> None:
        self.pace.forget(attempt)
        self._last_tokens.pop(attempt, None)

    def read(self, replica: Replica, reading: Reading, lengths: TenantAverages) -> None:
        self.slots.read(replica, reading)
        if not reading.kv_capacity:
            return
        self.capacity = KV_SHARE * reading.kv_capacity
        self._fresh_until = reading.at + STALE_AFTER
        self.memory.correct(replica, reading)
        if replica.stage != "prefill":
            self.memory.project(replica, lengths)
        begun, self._unseen_sent = self._unseen_sent - replica.unseen_tokens, replica.unseen_tokens
        self._unseen_cap = max(UNSEEN_SHARE * reading.kv_capacity, UNSEEN_GROWTH * begun)

    def _unseen_load(self, replica: Replica, now: float) -> float:
        if not replica.unseen_tokens:
            return 0.0
        if now < self._fresh_until:
            return replica.unseen_tokens / self._unseen_cap
        return replica.unanswered / (replica.max_sequences or EPP_DEFAULT)
