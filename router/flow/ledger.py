"""What each replica has been sent and has not finished: the one count that every gate reads."""

from collections.abc import Reversible
from dataclasses import dataclass

from policies import Reading, Request
from router.flow.messages import Endpoint


@dataclass(eq=False, slots=True)
class Attempt:
    id: int
    request: Request
    replica: "Replica"
    sent_at: float
    input_tokens: int
    output_tokens: int = 0
    answering: bool = False
    # A finished prefill has given up its slot, but holds its tokens until decode takes them.
    holds_slot: bool = True


class Replica:
    """Its totals are always the sum over its attempts, because only `_count` moves them."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.reading: Reading | None = None
        self.updates = 0  # moves whenever the engine is heard from
        self.in_flight = self.unanswered = self.prefill_tokens = self.tokens = 0
        self._attempts: dict[int, Attempt] = {}

    @property
    def name(self) -> str:
        return self.endpoint.name

    @property
    def max_sequences(self) -> int | None:
        return self.endpoint.max_sequences

    @property
    def attempts(self) -> Reversible[Attempt]:
        return self._attempts.values()

    @property
    def busy(self) -> bool:
        return bool(self._attempts)

    def reserve(self, attempt: Attempt) -> None:
        self._attempts[attempt.id] = attempt
        self._count(attempt, +1)

    def advance(self, attempt: Attempt, input_tokens: int, output_tokens: int) -> None:
        self._count(attempt, -1)
        attempt.input_tokens, attempt.output_tokens = input_tokens, output_tokens
        attempt.answering = True
        self._count(attempt, +1)
        self.updates += 1

    def free_slot(self, attempt: Attempt) -> None:
        self._count(attempt, -1)
        attempt.holds_slot, attempt.answering = False, True
        self._count(attempt, +1)
        self.updates += 1

    def release(self, attempt: Attempt) -> None:
        del self._attempts[attempt.id]
        self._count(attempt, -1)

    def _count(self, attempt: Attempt, sign: int) -> None:
        self.in_flight += sign * attempt.holds_slot
        self.tokens += sign * (attempt.input_tokens + attempt.output_tokens)
        if not attempt.answering:
            self.unanswered += sign
            self.prefill_tokens += sign * attempt.input_tokens
