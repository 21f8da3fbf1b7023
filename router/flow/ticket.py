"""What the flow core keeps for one request, and the states that a request can be in."""

import enum
import math
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from policies import Request
from router.flow.events import Arrival, Rule, Trouble, WaitSpan
from router.flow.quotas import QuotaCharge
from router.flow.replica_load import AttemptLoad
from router.flow.sessions import Session

# A pause that comes before any output throws the attempt's work away. After this many, the request
# is left to finish.
MAX_RESTARTS = 2
GRACE_SHARE = 0.05  # of the TTL; see `ModelQueue.grant_grace`


class State(enum.StrEnum):
    """Where a request is in its life. `state_machine` has every move between these states."""

    NEW = "new"  # only while its arrival is being handled
    RATE_THROTTLED = "rate-throttled"  # waits for its tenant's rates, or for a grant of a budget
    CONCURRENCY_THROTTLED = "concurrency-throttled"  # waits for one of its tenant's requests to end
    QUEUED = "queued"  # waits for its turn, and for room on a replica
    PARKED = "parked"  # waits out of the queue, for certain replicas or its session's turn
    RUNNING = "running"  # holds room on a replica
    PAUSING = "pausing"  # still holds that room, but has been told to give it to a higher band
    ENDED = "ended"


THROTTLED = frozenset({State.RATE_THROTTLED, State.CONCURRENCY_THROTTLED})
ON_A_REPLICA = frozenset({State.RUNNING, State.PAUSING})


class Ticket(Struct, eq=False):
    """The core's record of one request, from its arrival to its end."""

    arrival: Arrival
    request: Request  # what policies see of its current or next attempt
    expires: float  # when it is rejected, if it is still waiting
    input_tokens: int  # an estimate, until an engine has counted them
    grace: float  # the seconds that it may yet be given beyond its TTL
    ttl: float
    spans: list[WaitSpan]
    state: State = State.NEW
    output_tokens: int = 0  # over all attempts
    # While it is on a replica: the attempt that answers, and then any on a prefill replica.
    attempts: list[AttemptLoad] = []
    charge: QuotaCharge | None = None  # if its tenant has limits
    sort_key: Any = None  # within its queue

    # Whether it counts against the queues' capacity, and so can be displaced. A caller that waits
    # for room does not count, nor does a request that has been dispatched before.
    takes_capacity: bool = False
    exceeded: Rule | None = None  # the capacity for which it was last chosen to be displaced
    counted_as_demand: bool = False
    blocking_since: float = math.inf  # when others first had to wait behind it, for this attempt

    session: Session | None = None  # the one that it continues, or may be beginning
    admitted: bool = False  # whether it is past the line of sessions, by its turn or a dispatch
    homebound_until: float | None = None  # until then it waits for its session's replica alone

    # What its earlier attempts have left.
    was_paused: bool = False  # by a higher band, or by a failure after its answer had begun
    restarts_left: int = MAX_RESTARTS  # at 0, it is never told to pause
    failed_on: str | None = None
    weights_id: str | None = None  # the weights that wrote its output
    adapter_version: str | None = None  # that of its last dispatch, which it keeps with its weights
    # Bounds the parking of a request with no TTL, since what it needs may be gone for good.
    parked_until: float = math.inf

    @classmethod
    def issue(
        cls,
        arrival: Arrival,
        flow: str,
        input_tokens: int,
        band_ttl: float,
        sparse: bool,
        now: float,
    ) -> "Ticket":
        """Make the ticket for an arrival. `sparse` says that its flow has nothing waiting."""
        now -= arrival.waited
        ttl = arrival.ttl or band_ttl
        block = arrival.prefix_block_tokens
        request = Request(
            arrival.id,
            flow,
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
            key=arrival.key or "",
        )
        grace = GRACE_SHARE * ttl
        if arrival.max_wait and arrival.max_wait < ttl:
            ttl = arrival.max_wait
            grace = 0.0
        return cls(arrival, request, now + ttl, input_tokens, grace, ttl, [WaitSpan()])

    @property
    def throttled(self) -> bool:
        """Whether its tenant's own limits keep it out of the queue."""
        return self.state in THROTTLED

    @property
    def ttl_rule(self) -> Rule:
        """The setting that its TTL came from."""
        if self.ttl == self.arrival.max_wait:
            return Rule("caller", "ttl", self.ttl)
        if self.arrival.ttl:
            return Rule("objective", "ttl", self.ttl)
        return Rule("band", "defaultRequestTTL", self.ttl)

    @property
    def needs_specific_replica(self) -> bool:
        """Whether it needs an adapter, weights or a conversation that only some replicas have."""
        return bool(self.request.adapter or self.weights_id is not None or self.arrival.endpoint)

    @property
    def sheds(self) -> bool:
        """Whether it should be rejected once it cannot get its first token in time."""
        return (self.arrival.sheds_on_miss or self.leaves_if("late")) and not self.was_paused

    def leaves_if(self, trouble: Trouble) -> bool:
        """Return whether this would send it to another model. None escapes its tenant's limits."""
        if trouble not in self.arrival.leaves_if or self.output_tokens:
            return False
        return not (trouble == "late" and self.throttled)

    @property
    def pausable(self) -> bool:
        """Whether this running request may be paused, and could be continued afterwards."""
        if self.restarts_left <= 0:
            return False
        return self.arrival.resumable or not (self.output_tokens or self.attempts[0].delivering)

    @property
    def used_tokens(self) -> tuple[int, int]:
        """Its input and output so far. The input counts while it runs, and once it has output."""
        return self.input_tokens if self.attempts or self.output_tokens else 0, self.output_tokens

    def fold_output_into_prompt(self) -> None:
        """Describe the next attempt, which reads the output so far as part of its prompt."""
        limit = self.arrival.max_output_tokens
        self.request = replace(
            self.request,
            input_tokens=self.input_tokens + self.output_tokens,
            max_output_tokens=limit and max(limit - self.output_tokens, 1),
            sparse=False,
            resumed_at=self.output_tokens,
        )
