"""What each replica has been sent and has not finished, which is the load that every gate reads."""

from __future__ import annotations

import bisect
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Reversible, Sequence

from msgspec import Struct

from policies import Reading, Request
from router.flow.events import Endpoint

ASSUMED_KV_CAPACITY = 500_000  # tokens, for an engine that does not say
MAX_INDEXED_BLOCKS = 65_536


class ReplicaLoad:
    """One replica's attempts, and totals that are always the sum over those attempts.

    Policies see it as a `policies.Replica`, which explains each total.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.describe(endpoint)
        self.reading: Reading | None = None
        self.updates = 0  # rises whenever one of its attempts makes progress
        self.in_flight = self.sequences = self.unanswered = 0
        self.tokens = self.prefill_tokens = self.unseen_tokens = 0
        self._attempts: dict[int, AttemptLoad] = {}
        self._prefixes = PrefixIndex()
        self.cached_tokens: Callable[[Request], int] = self._prefixes.cached_tokens

    @property
    def attempts(self) -> Reversible[AttemptLoad]:
        """Its attempts, oldest first."""
        return self._attempts.values()

    @property
    def busy(self) -> bool:
        return bool(self._attempts)

    def describe(self, endpoint: Endpoint) -> None:
        """Take on an endpoint's description, keeping the load."""
        self.endpoint = endpoint
        self.id = endpoint.id
        self.name = endpoint.name
        self.stage = endpoint.stage
        self.group = endpoint.group
        self.max_sequences = endpoint.max_sequences

    def reserve(self, attempt_id: int, request: Request, now: float) -> AttemptLoad:
        """Count a new attempt, and assume that its prompt is cached here from now on."""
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
        """Count an attempt's new token totals. The first call marks the end of its prefill."""
        self.tokens += input_tokens + output_tokens - attempt.input_tokens - attempt.output_tokens
        attempt.input_tokens = input_tokens
        attempt.output_tokens = output_tokens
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
        """Keep a reading, and infer from it which prefills that cannot be watched have begun.

        An engine starts requests in order, so those that it reports as waiting are the last sent.
        """
        self.reading = reading
        self._prefixes.capacity = reading.kv_capacity or ASSUMED_KV_CAPACITY
        if self.unseen_tokens:
            sent = [a for a in self.attempts if a.prefill_tokens and a.sent_at < reading.at]
            for attempt in sent[: max(len(sent) - reading.waiting, 0)]:
                if not attempt.watched:
                    self._end_prefill(attempt)

    @contextlib.contextmanager
    def without(self, attempt: AttemptLoad) -> Iterator[None]:
        """Leave an attempt out of the totals for the moment, as if it had ended."""
        self._count(attempt, -1)
        try:
            yield
        finally:
            self._count(attempt, +1)

    def _end_prefill(self, attempt: AttemptLoad) -> None:
        self._count_prefill(attempt, -1)
        attempt.prefill_tokens = 0

    def _count(self, attempt: AttemptLoad, sign: int) -> None:
        """Add an attempt to the totals, or with a `sign` of -1 subtract it."""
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


class AttemptLoad(Struct, eq=False):
    """One attempt's part of a replica's load. `policies.Attempt` explains its fields."""

    id: int
    request: Request
    replica: ReplicaLoad
    sent_at: float
    input_tokens: int
    output_tokens: int = 0
    prefill_tokens: int = 0
    watched: bool = True
    answering: bool = False
    interrupted: bool = False
    # A finished prefill has given up its slot, but holds its tokens until decode takes them.
    holds_slot: bool = True


class PrefixIndex:
    """What one replica probably has in its prefix cache. A wrong guess costs only time.

    It evicts as vLLM does: the least recently used first, and a prompt's tail before its head.
    """

    def __init__(self) -> None:
        self.capacity = ASSUMED_KV_CAPACITY
        self._blocks: OrderedDict[int, int] = OrderedDict()  # each hash, with its tokens
        self._tokens = 0

    def cached_tokens(self, request: Request) -> int:
        """Return how many tokens of a request's prompt are probably cached."""
        hashes = request.prefix_hashes
        if not hashes or hashes[0] not in self._blocks:
            return 0
        matched = self._leading_blocks(hashes)
        # The last token is always computed.
        return max(min(matched * request.prefix_block_tokens, request.input_tokens - 1), 0)

    def add(self, request: Request) -> None:
        """Record a prompt's blocks as just used, and evict what no longer fits."""
        blocks = self._blocks
        tokens = self._tokens
        size = request.prefix_block_tokens
        for block in reversed(request.prefix_hashes):
            if block in blocks:
                tokens -= blocks.pop(block)
            blocks[block] = size
            tokens += size
        while tokens > self.capacity or len(blocks) > MAX_INDEXED_BLOCKS:
            tokens -= blocks.popitem(last=False)[1]
        self._tokens = tokens

    def _leading_blocks(self, hashes: Sequence[int]) -> int:
        """Return how many of a prompt's first blocks are here.

        Hashes are chained and tails are evicted first, so those present come before those absent.
        """
        return bisect.bisect_left(hashes, True, key=lambda block: block not in self._blocks)
