"""The read-only views that a policy decides from.

    Request   A summary of one request.
    Turn      A request's place in a session.
    Flow      One tenant's queue in one priority band.
    Replica   One engine, with totals of the work that it has been sent.
    Attempt   One request's run on one replica.
    Reading   What an engine's `/metrics` last said.
    Load      A role's recent traffic, for a scaling policy.

Times are in seconds on the router's clock, and `inf` means never. To prefill is to process a
prompt, which an engine does before it can write the first token of the answer.
"""

import math
from collections.abc import Reversible, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

Stage = Literal["whole", "prefill", "decode"]
"""The part of a request that a replica runs: all of it, or one half if the model splits them."""


class Turn(Struct, frozen=True, gc=False):
    """A request's place in a session, which is a conversation whose prompts extend one another."""

    session: int
    """Identifies the session. It is the id of its first request."""
    number: int
    """1 for the session's first request."""
    context_tokens: int = 0
    """The last turn's prompt and answer, or 0 if this prompt does not extend them."""
    replica: str | None = None
    """The id of the replica that answered the last turn."""


class Request(Struct, frozen=True, gc=False):
    """A summary of one request. Neither the policies nor the flow core ever see its body."""

    id: int
    tenant: str
    """The team or service that sent it. First requests of unlisted ones may be "(newcomers)"."""
    priority: int = 0
    """Its band. Higher goes first, and below 0 it is sheddable."""
    arrival: float = 0.0
    """When it reached the router."""
    deadline: float = math.inf
    """When its first token is due: by its TTFT target, or else by its TTL."""
    input_tokens: int = 0
    """An estimate of the tokens in all of its prompts."""
    max_output_tokens: int | None = None
    """The client's limit on the output of each sequence, if it set one."""
    sequences: int = 1
    """How many answers it asks for: more than one with `n`, or with a list of prompts."""
    body_bytes: int = 0
    streamed: bool = True
    """Whether the answer is streamed. If not, only a scheduler plugin shows its first token."""
    sparse: bool = False
    """Whether its tenant had nothing else waiting in the band when it arrived."""
    adapter: str | None = None
    """The LoRA adapter that it asks for."""
    prefix_hashes: Sequence[int] = ()
    """A hash for each leading full block of the prompt, covering that block and all before it."""
    prefix_block_tokens: int = 0
    """The tokens in one such block."""
    resumed_at: int = 0
    """The output tokens already written, if it continues an answer that was interrupted.

    They have been added to `input_tokens`, and taken off `max_output_tokens`.
    """
    turn: Turn | None = None
    """Its place in a session, if its client names one or its prompt extends an earlier one."""
    # The rest is judged when the request comes to the front of the queue.
    share: float = 1.0
    """What `FairnessPolicy.share` gives its tenant."""
    owed: bool = False
    """Whether its tenant is under its fair share, while another in the band is far over."""
    light: bool = False
    """Whether it is `owed`, and all that its tenant asks for is far under its fair share."""
    outranks: bool = False
    """Whether a lower band has requests."""
    among_keys: bool = False
    """Whether `owed` and `light` set its key against its tenant's others, which alone yield."""
    key: str = ""
    """The name of its API key, if it has one. Sluice has a tenant's keys take turns."""


class Holding(Struct, gc=False):
    """The part of a replica that some of its attempts hold."""

    tokens: int = 0
    sequences: int = 0
    prefill_tokens: int = 0
    passed_sequences: int = 0
    """Those of `sequences` that keep their room, but whose prompts wait for a light key's."""


class Flow(Protocol):
    """One tenant's requests in one priority band."""

    @property
    def tenant(self) -> str: ...

    @property
    def weight(self) -> float:
        """The tenant's configured weight. Twice the weight should get twice the service."""

    @property
    def queued(self) -> int:
        """How many of its requests are waiting."""

    @property
    def running(self) -> int:
        """How many of its requests have been dispatched and have not finished."""

    @property
    def head(self) -> Request:
        """The queued request that would go next. Read it only while `queued` is above 0."""

    @property
    def head_key(self) -> Any:
        """The ordering policy's least sort key in the queue, to compare with other flows'.

        It is that of `head`, unless several of the tenant's keys are taking turns.
        """


@dataclass(frozen=True, slots=True)
class Reading:
    """What an engine's `/metrics` said at one moment."""

    at: float
    """When the router asked. The reading may leave out any request that was sent after this."""
    waiting: int
    """The requests in the engine's own queue."""
    kv_usage: float
    """The share of the KV cache that is in use, from 0 to 1."""
    kv_capacity: int | None = None
    """The size of the KV cache in tokens, if the engine reports it."""
    deferred: int = 0
    """How many of `waiting` wait for an adapter, a grammar or a KV transfer, and not for room."""


class Replica(Protocol):
    """One engine, with totals of the work that the router has sent it and that has not ended.

    The router updates the totals as it dispatches, so unlike `reading` they never lag. They leave
    out any other clients of the engine.
    """

    @property
    def id(self) -> str:
        """Identifies one run of the engine. A restarted replica gets a new id."""

    @property
    def name(self) -> str:
        """The name that operators see. A restarted replica keeps it."""

    @property
    def stage(self) -> Stage:
        """Whether it runs whole requests, only their prefill, or only their decode."""

    @property
    def group(self) -> str:
        """The group that it is in. A split request's two replicas must be in the same one."""

    @property
    def in_flight(self) -> int:
        """How many requests are running on it, or waiting inside it."""

    @property
    def sequences(self) -> int:
        """The sum of `Request.sequences` over the requests in flight."""

    @property
    def unanswered(self) -> int:
        """How many of its attempts have had no first token yet."""

    @property
    def prefill_tokens(self) -> int:
        """The tokens that its `watched` attempts have yet to prefill."""

    @property
    def unseen_tokens(self) -> int:
        """The tokens that its other attempts have yet to prefill.

        Their first tokens cannot be seen, so each counts until a reading shows that it has begun.
        """

    @property
    def tokens(self) -> int:
        """The input tokens of all its attempts, plus their output so far."""

    @property
    def attempts(self) -> Reversible["Attempt"]:
        """The attempts that have not ended, oldest first."""

    @property
    def max_sequences(self) -> int | None:
        """The most sequences that it runs at once, if its config or its scheduler plugin says."""

    @property
    def reading(self) -> Reading | None:
        """Its latest reading, however old, or None if there has been none."""

    @property
    def has_plugin(self) -> bool:
        """Whether it runs Sluice's scheduler plugin, and so makes room for a request by itself.

        Such an engine also reports the progress of unstreamed requests.
        """

    @property
    def paced(self) -> bool:
        """Whether its plugin is keeping its steps short, for a light tenant or a higher band."""

    def ahead_of(self, request: Request) -> Holding | None:
        """Return the work that would not yield to a request, or None if none of it would yield.

        Lower bands yield. If the request is `owed`, so do tenants that hold far more than its own,
        or with `among_keys`, such keys of its own tenant.
        """

    def cached_tokens(self, request: Request) -> int:
        """Return how many tokens of the prompt are probably in the replica's prefix cache.

        This is a guess from the prompts that the replica has been sent.
        """


class Attempt(Protocol):
    """One request's run on one replica.

    A request that is retried or resumed gets a new attempt. A split request has one on its prefill
    replica and one on its decode replica.
    """

    @property
    def request(self) -> Request: ...

    @property
    def replica(self) -> Replica: ...

    @property
    def sent_at(self) -> float:
        """When it was dispatched."""

    @property
    def answering(self) -> bool:
        """Whether its first token has come. Unstreamed, only a scheduler plugin shows it."""

    @property
    def input_tokens(self) -> int:
        """The size of its prompt: an estimate, until the engine reports its own count."""

    @property
    def output_tokens(self) -> int:
        """The tokens that it has written so far, over all of its sequences."""

    @property
    def prefill_tokens(self) -> int:
        """Its input less what is probably cached, or 0 once its prefill is known to be done."""

    @property
    def watched(self) -> bool:
        """Whether the router will see its prefill end.

        It will not if another replica does the prefill, or if the answer is unstreamed and the
        engine has no scheduler plugin.
        """

    @property
    def interrupted(self) -> bool:
        """Whether it ended early, for another attempt to take over."""

    @property
    def transit(self) -> float:
        """The seconds of its wait for a first token that were spent outside its engine."""


@dataclass(frozen=True, slots=True)
class Tokens:
    """An amount of input and output tokens."""

    input: float = 0.0
    output: float = 0.0


@dataclass(frozen=True, slots=True)
class JobLoad:
    """The work that one batch job has left, and the time in which to do it."""

    work: Tokens
    """An estimate from its lines so far."""
    seconds: float
    """The time until its window ends."""
    queued: bool
    """Whether any of its lines waits for room, so that another replica would speed it up."""


@dataclass(frozen=True, slots=True)
class Load:
    """One role's replicas and traffic over one short period, for a scaling policy.

    The fields from `arrivals` to `running` leave out sheddable requests, unless the config sets
    `scaleForSheddable`.
    """

    seconds: float
    """The length of the period, which is about half a second."""
    stage: Stage = "whole"
    current: int = 0
    """The replicas that have been asked for, whether they are ready or not."""
    ready: int = 0
    """The replicas that can take requests."""
    starting: tuple[float, ...] = ()
    """For each replica that is on its way, the seconds until it should be ready."""
    cold_start: float = 0.0
    """The measured seconds from ordering a replica until it is ready."""
    arrivals: float = 0.0
    """The requests that arrived. Rejected ones count, unless a tenant's own limit was the cause."""
    offered: Tokens = Tokens()
    """The tokens of those arrivals. The output is an estimate."""
    queued: float = 0.0
    """The requests that are waiting in the router."""
    backlog: Tokens = Tokens()
    """The tokens of those queued requests."""
    running: float = 0.0
    """The requests that are in flight on the replicas."""
    served: Tokens = Tokens()
    """The tokens that the replicas processed in the period."""
    fullness: float = 0.0
    """The replicas' mean saturation, or 1 while the next request finds no room."""
    engine_waiting: float = 0.0
    """The requests in the engines' own queues."""
    kv_usage: float = 0.0
    """The mean share of the replicas' KV caches that is in use, from 0 to 1."""
    jobs: tuple[JobLoad, ...] = ()
    """The batch jobs that are running."""
    scale_down_delay: float | None = None
    """The `scaleDownDelay`, if the config sets it or the model has `sleep`."""


_AnyReplica = TypeVar("_AnyReplica", bound=Replica)

_PARTNER_STAGE = {"whole": "whole", "prefill": "decode", "decode": "prefill"}


def paired(replicas: Sequence[_AnyReplica]) -> list[_AnyReplica]:
    """Return the replicas that can serve a request, alone or together with another of `replicas`.

    That leaves out a prefill replica with no decode replica in its group, and the reverse.
    """
    present = {(replica.group, replica.stage) for replica in replicas}
    return [r for r in replicas if (r.group, _PARTNER_STAGE[r.stage]) in present]
