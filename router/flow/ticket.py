import math
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from policies import Request
from router.flow.events import Arrival, Rule, WaitSpan
from router.flow.quotas import QuotaCharge
from router.flow.replica_load import AttemptLoad

# A pause that comes before any output throws the attempt's work away. After this many, the request
# is left to finish.
MAX_RESTARTS = 2
GRACE = 0.05  # of the TTL


class Ticket(Struct, eq=False):
    """A request from its arrival to its end. It is running while it has attempts, else waiting."""

    arrival: Arrival
    request: Request  # as its next or current attempt will be
    expires: float
    # The request's own totals, over all attempts. The input is an estimate until the engine counts.
    input_tokens: int
    grace: float  # seconds that it may yet be given beyond its TTL
    ttl: float
    legs: list[WaitSpan]
    # Whether it counts against the queue bounds, and so can be displaced. A caller that waits for
    # room does not, nor does a request that has been dispatched before.
    bounded: bool = False
    output_tokens: int = 0
    attempts: list[AttemptLoad] = []
    failed_on: str | None = None
    weights: str | None = None  # those that wrote its output
    # With no TTL: the end of its wait for an adapter or weights, which may be gone for good.
    stranded_until: float = math.inf
    paused: bool = False
    pinned: bool = False  # it must not be paused
    restarts: int = 0
    rank: Any = None  # its place in the order of its queue
    demanded: bool = False  # it has been counted as demand
    claim: QuotaCharge | None = None  # if its tenant has limits
    lined_up: bool = False  # it is waiting, under a concurrency limit
    deferred: bool = False  # it is waiting for a rate limit to let it in
    held: bool = False  # by either, out of the queue
    over: Rule | None = None  # the bound on the queues that it last had to make way for

    @classmethod
    def issue(
        cls, arrival: Arrival, input_tokens: int, band_ttl: float, sparse: bool, now: float
    ) -> "Ticket":
        ttl, block = arrival.ttl or band_ttl, arrival.prefix_block_tokens
        request = Request(
            arrival.id,
            arrival.tenant,
            arrival.priority,
            now,
            now + (arrival.ttft or ttl),
            input_tokens,
            arrival.max_output_tokens,
            arrival.sequences,
            arrival.body_bytes,
            arrival.streamed,
            sparse,
            arrival.adapter,
            arrival.prefix_hashes,
            block * input_tokens // arrival.input_tokens if arrival.input_tokens else block,
        )
        grace = GRACE * ttl
        if arrival.max_wait and arrival.max_wait < ttl:
            ttl, grace = arrival.max_wait, 0.0
        return cls(arrival, request, now + ttl, input_tokens, grace, ttl, [WaitSpan()])

    @property
    def ttl_rule(self) -> Rule:
        if self.ttl == self.arrival.max_wait:
            return Rule("caller", "ttl", self.ttl)
        if self.arrival.ttl:
            return Rule("objective", "ttl", self.ttl)
        return Rule("band", "defaultRequestTTL", self.ttl)

    @property
    def particular(self) -> bool:
        """Whether it needs something that only some replicas have."""
        return bool(self.request.adapter or self.weights is not None or self.arrival.endpoint)

    @property
    def sheds(self) -> bool:
        return self.arrival.sheds_on_miss and not self.paused

    @property
    def pausable(self) -> bool:
        if self.pinned or self.restarts >= MAX_RESTARTS:
            return False
        return self.arrival.resumable or not (self.output_tokens or self.attempts[0].answering)

    @property
    def used(self) -> tuple[int, int]:
        """Input and output. A prompt counts while an engine has it, and once it has an answer."""
        return self.input_tokens if self.attempts or self.output_tokens else 0, self.output_tokens

    def fold_output_into_prompt(self) -> None:
        """What the next attempt must read, and may still write."""
        limit = self.arrival.max_output_tokens
        self.request = replace(
            self.request,
            input_tokens=self.input_tokens + self.output_tokens,
            max_output_tokens=limit and max(limit - self.output_tokens, 1),
            sparse=False,
            resumed_at=self.output_tokens,
        )
