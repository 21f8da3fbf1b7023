"""How much prefill keeps one engine fed: the product of its rate and its latency, as in TCP.

The rate is the prompt tokens answered for each second that any were outstanding. The latency is the
part of the quickest first token that was not prefill. Both come from the engine itself, so the same
few latencies' worth suits a small model or a large one, on a GPU or a CPU.
"""

import math

from policies.views import Attempt, Replica, Request

# Latencies' worth of prefill that may be outstanding. With less, steps are too small to be
# efficient; with more, a newcomer only waits longer behind it.
DEPTH = 6.0
LEAD = 0.18  # of the cap: with no more than this left to do, any prompt may follow
SPARSE_ROOM = 1.4  # caps, for a tenant with no backlog, so that it need not wait for a flood's
STANDING_QUEUE = 1.0  # seconds of waiting that tell an overload from a burst
# A rate that is too low explains a whole first token as prefill, and the small cap that follows
# keeps it too low. So the latency is at least this share of that wait, up to this much prefill.
LEAST_SHARE, LEAST_TOKENS = 0.5, 900
FIRST_CAP = 2048.0  # until the engine has been seen under load
MEMORY = 16  # how far the rate looks back, in waits for a first token
RISE = 1.02  # of the quickest first token, when even one with nothing ahead of it was far slower
# Under steady load every first token has queued, so now and then one must go alone: at first after
# this many latencies, then twice as many each time, up to the second figure.
FIRST_PROBE, RAREST_PROBE = 8, 2048
MAX_PROBE_SECONDS = 120.0


class Pace:
    def __init__(self) -> None:
        self.cap = FIRST_CAP
        self.rate = 0.0
        self.latency = math.inf
        self._sparse = 0  # pending attempts of tenants with no backlog
        self._pending: dict[Attempt, int] = {}  # oldest first, with the tokens to prefill
        self._since = 0.0  # the last first token, or when there began to be any to wait for
        self._loaded = False
        self._tokens = self._seconds = 0.0
        self._quickest, self._quickest_tokens = math.inf, 0
        self._alone: Attempt | None = None  # the last to be sent with nothing ahead of it
        self._probed_at = -math.inf
        self._probe, self._probe_after = False, FIRST_PROBE

    def takes(self, request: Request, replica: Replica, now: float) -> bool:
        remaining = self.remaining(replica.prefill_tokens, now)
        room = SPARSE_ROOM if request.sparse else 1.0
        if self._probing(now, patience=room):
            return False
        # A step ends for all its prompts at once, so a flood's long one must not join a sparse one.
        if remaining <= LEAD * self.cap and (request.sparse or not self._sparse):
            return True
        cap, cached = self.cap * room, replica.cached_tokens(request)
        if now - request.arrival < STANDING_QUEUE:
            cap += cached  # waiting behind that many tokens is no worse than a miss elsewhere
        return remaining + request.input_tokens - cached <= cap

    def remaining(self, outstanding: int, now: float) -> float:
        """Less what should be done by now, so that more is sent before the engine runs dry."""
        done = min(self.rate * (now - self._since), self._credit()) if self._pending else 0.0
        return max(outstanding - done, 0.0)

    def draining(self, now: float) -> bool:
        return bool(self._pending) and 0 <= self.rate * (now - self._since) < self._credit()

    def sent(self, attempt: Attempt) -> None:
        if not self._pending:
            self._alone, self._loaded = attempt, False
            self._since = attempt.sent_at
            self._probe = attempt.sent_at - self._probed_at >= self._probe_interval()
            if self._probe:
                self._probed_at = attempt.sent_at
                self._probe_after = min(2 * self._probe_after, RAREST_PROBE)
        self._pending[attempt] = attempt.prefill_tokens
        self._sparse += attempt.request.sparse
        self._loaded |= attempt.replica.prefill_tokens >= self.cap / 2

    def answered(self, attempt: Attempt, now: float) -> None:
        if (tokens := self.forget(attempt)) is None:
            return
        took, elapsed, self._since = now - attempt.sent_at, now - self._since, now
        if took <= 0:
            return
        self._learn_quickest(took, tokens, alone=attempt is self._alone)
        # An engine with little to do shows how much it was given, not how fast it is.
        self._loaded |= took > DEPTH * self._quickest
        if self._loaded:
            kept = math.exp(-elapsed / (MEMORY * took))
            self._tokens = self._tokens * kept + tokens
            self._seconds = self._seconds * kept + elapsed
        self._resize()

    def forget(self, attempt: Attempt) -> int | None:
        if (tokens := self._pending.pop(attempt, None)) is not None:
            self._sparse -= attempt.request.sparse
        return tokens

    def _probing(self, now: float, patience: float) -> bool:
        """While the backlog drains for a probe, and until that has had time to start its step."""
        if self._probe and self._alone in self._pending:
            return patience == 1 and now - self._probed_at < self.latency / 2 < math.inf
        return bool(self._pending) and now - self._probed_at > patience * self._probe_interval()

    def _probe_interval(self) -> float:
        return min(self._probe_after * self.latency, MAX_PROBE_SECONDS)

    def _credit(self) -> float:
        """The most that is taken on trust, since the engine may be stuck."""
        return max(next(iter(self._pending.values())), self.cap)

    def _learn_quickest(self, took: float, tokens: int, alone: bool) -> None:
        lower = self.rate and self._latency_of(took, tokens) < self.latency
        if lower or (not self.rate and took < self._quickest):
            self._quickest, self._quickest_tokens = took, tokens
        elif alone and took > DEPTH * self._quickest + tokens / (self.rate or math.inf):
            self._quickest *= RISE

    def _latency_of(self, took: float, tokens: int) -> float:
        least = min(LEAST_SHARE * took, LEAST_TOKENS / self.rate)
        return max(took - tokens / self.rate, least)

    def _resize(self) -> None:
        if self._tokens and self._seconds:
            self.rate = self._tokens / self._seconds
            self.latency = self._latency_of(self._quickest, self._quickest_tokens)
            self.cap = DEPTH * self.rate * self.latency
