"""What each replica has been sent and has not finished: the one count that every gate reads."""

import contextlib
from collections.abc import Callable, Iterator, Reversible

from msgspec import Struct

from policies import Reading, Request
from router.flow.messages import Endpoint
from router.flow.prefixes import ASSUMED_CAPACITY, PrefixIndex


class AttemptLoad(Struct, eq=False):
    id: int
    request: Request
    replica: "ReplicaLoad"
    sent_at: float
    input_tokens: int
    output_tokens: int = 0
    prefill_tokens: int = 0
    watched: bool = True
    answering: bool = False
    interrupted: bool = False
    # A finished prefill has given up its slot, but holds its tokens until decode takes them.
    holds_slot: bool = True


class ReplicaLoad:
    """Its totals are always the sum over its attempts."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.describe(endpoint)
        self.reading: Reading | None = None
        self.updates = 0  # moves whenever the engine is heard from
        self.in_flight = self.sequences = self.unanswered = 0
        self.tokens = self.prefill_tokens = self.unseen_tokens = 0
        self._attempts: dict[int, AttemptLoad] = {}
        self._prefixes = PrefixIndex()
        self.cached_tokens: Callable[[Request], int] = self._prefixes.cached_tokens

    @property
    def attempts(self) -> Reversible[AttemptLoad]:
        return self._attempts.values()

    @property
    def busy(self) -> bool:
        return bool(self._attempts)

    def describe(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.id, self.name, self.stage = endpoint.id, endpoint.name, endpoint.stage
        self.group, self.max_sequences = endpoint.group, endpoint.max_sequences

    def reserve(self, attempt_id: int, request: Request, now: float) -> AttemptLoad:
        attempt = AttemptLoad(attempt_id, request, self, now, request.input_tokens)
        attempt.prefill_tokens = max(request.input_tokens - self.cached_tokens(request), 1)
        if self.stage != "prefill":
            shows_first_token = request.streamed or request.max_output_tokens in (0, 1)
            attempt.watched = shows_first_token and self.stage == "whole"
        if request.prefix_hashes:
            self._prefixes.add(request)
        self._attempts[attempt_id] = attempt
        self._count(attempt, +1)
        return attempt

    def advance(self, attempt: AttemptLoad, input_tokens: int, output_tokens: int) -> None:
        self.tokens += input_tokens + output_tokens - attempt.input_tokens - attempt.output_tokens
        attempt.input_tokens, attempt.output_tokens = input_tokens, output_tokens
        if not attempt.answering:
            attempt.answering = True
            self.unanswered -= 1
            self._end_prefill(attempt)
        self.updates += 1

    def free_slot(self, attempt: AttemptLoad) -> None:
        self._count(attempt, -1)
        attempt.holds_slot = False
        self._count(attempt, +1)

    def release(self, attempt: AttemptLoad) -> None:
        del self._attempts[attempt.id]
        self._count(attempt, -1)

    def observe(self, reading: Reading) -> None:
        """An engine starts requests in order, so all but the last that it was sent have begun."""
        self.reading = reading
        self._prefixes.capacity = reading.kv_capacity or ASSUMED_CAPACITY
        if self.unseen_tokens:
            sent = [a for a in self.attempts if a.prefill_tokens and a.sent_at < reading.at]
            for attempt in sent[: max(len(sent) - reading.waiting, 0)]:
                if not attempt.watched:
                    self._end_prefill(attempt)

    @contextlib.contextmanager
    def without(self, attempt: AttemptLoad) -> Iterator[None]:
        """The totals as they would be if the attempt had ended."""
        self._count(attempt, -1)
        try:
            yield
        finally:
            self._count(attempt, +1)

    def _end_prefill(self, attempt: AttemptLoad) -> None:
        self._count_prefill(attempt, -1)
        attempt.prefill_tokens = 0

    def _count(self, attempt: AttemptLoad, sign: int) -> None:
        self.tokens += sign * (attempt.input_tokens + attempt.output_tokens)
        if attempt.holds_slot:
            self.in_flight += sign
            self.sequences += sign * attempt.request.sequences
        if not attempt.answering:
            self.unanswered += sign
            self._count_prefill(attempt, sign)

    def _count_prefill(self, attempt: AttemptLoad, sign: int) -> None:
        if attempt.watched:
            self.prefill_tokens += sign * attempt.prefill_tokens
        else:
            self.unseen_tokens += sign * attempt.prefill_tokens
