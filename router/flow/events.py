"""The plain data that enters and leaves the core."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from policies.views import Stage as Stage


class Outcome(enum.StrEnum):
    """Every way that a request can end. The refusals that EPP has too have its names."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    INVALID = "invalid"  # the engine answered 4xx
    ENGINE_ERROR = "engine-error"
    SATURATED = "rejected-saturated"
    FLOW_LIMIT = "rejected-flow-limit"
    TTL_EXPIRED = "rejected-ttl-expired"
    NO_ENDPOINTS = "rejected-no-endpoints"
    SHED = "rejected-deadline"  # it could no longer get its first token in time
    PAUSE_EXPIRED = "rejected-pause-expired"  # part of the answer may have gone out
    RATE_LIMITED = "rejected-rate-limit"
    BUDGET_SPENT = "rejected-budget-spent"
    SHUTTING_DOWN = "rejected-shutting-down"  # part of the answer may have gone out


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One start of one engine. A restarted replica keeps its name and gets a new id."""

    id: str
    name: str
    stage: Stage = "whole"
    group: str = ""  # prefill and decode pair up only within a group
    adapters: frozenset[str] = frozenset()
    max_sequences: int | None = None
    weights: str = ""  # an answer may continue only where this is the same


@dataclass(frozen=True, slots=True)
class Outlook:
    """What to expect of a model while it has no ready replica."""

    patience: float = 0.0  # one is on its way, or would be: the TTL stands still for this long
    hopeless: bool = False  # none can come, so nothing should wait
    why: str = ""  # what keeps one from coming


@dataclass(frozen=True, slots=True)
class Arrival:
    id: int  # ours, and unique; of those that arrive at one instant, the least counts as first
    model: str
    tenant: str
    priority: int = 0
    ttft: float | None = None
    ttl: float | None = None  # None takes the band's
    waits_for_room: bool = False
    adapter: str | None = None
    input_tokens: int = 0
    max_output_tokens: int | None = None
    sequences: int = 1
    body_bytes: int = 0
    streamed: bool = True
    # Whether it can be continued faithfully once bytes have gone out. Until then, any request can
    # be paused and simply sent again.
    resumable: bool = False
    sheds_on_miss: bool = False
    prefix_hashes: Sequence[int] = ()  # chained, one for each leading full block of the prompt
    prefix_block_tokens: int = 0  # the estimated tokens in each
    objective: str | None = None
    endpoint: str | None = None  # the only one that may answer, as it has the conversation so far
    max_wait: float | None = None  # shortens the TTL, but not the deadline by which it is ordered


@dataclass(frozen=True, slots=True)
class RecoveredRequest:
    """A request that arrived at an earlier core, and is still open. Its TTL starts again."""

    arrival: Arrival
    age: float = 0.0  # seconds since it arrived
    paused: bool = False  # it has been, at any time
    input_tokens: int | None = None  # once an engine has counted them
    output_tokens: int = 0  # over all attempts
    weights: str | None = None  # those that wrote its output, if it is waiting
    # If it is running:
    answer: Endpoint | None = None
    prefill: Endpoint | None = None  # until the first token
    prefilled: bool = False
    carried: int = 0  # the output of its earlier attempts


@dataclass(frozen=True, slots=True)
class Spent:
    """What the usage ledger has billed."""

    tenant: str
    objective: str | None
    model: str
    input_tokens: int
    output_tokens: int


class Rule(NamedTuple):
    """The setting by which a request was refused, and its value then."""

    scope: Literal["model", "band", "objective", "tenant", "tenant-objective", "caller"]
    key: str
    value: float | str


class WaitSpan(Struct, array_like=True, gc=False):
    """One wait in the queue, and where the request went after it."""

    after: Literal["arrival", "pause", "failure", "restart"] = "arrival"
    waited: dict[str, float] = {}  # seconds, by `Cause`
    replica: str | None = None
    prefill: str | None = None
    # The replicas that were ready, those of them that it could use, and those of them with room.
    choices: tuple[int, int, int] = (0, 0, 0)
    picker: str = ""
    in_flight: int = 0  # on that replica, before it
    cached_tokens: int = 0  # probably
    most_cached: bool = False  # more than on any other with room


# The next four are made for every request, and a Struct is the quickest to make.
class Allowance(Struct, gc=False):
    limit: int
    remaining: int
    reset: float  # seconds until all of it is back


class Allowances(Struct, gc=False):
    """Where a tenant stands against its limits for a minute."""

    requests: Allowance | None = None
    tokens: Allowance | None = None


class Reservation(Struct, gc=False):
    attempt: int
    endpoint: str


class Dispatch(Struct, gc=False):
    """Send the request. With `prefill`, send that step first; both are already reserved."""

    request: int
    answer: Reservation
    prefill: Reservation | None = None
    allowances: Allowances | None = None


@dataclass(frozen=True, slots=True)
class Reject:
    """The request has ended without an answer, or without the rest of it."""

    request: int
    outcome: Outcome
    # Seconds until what is queued ahead of a retry should have drained, at the recent rate; or
    # until a limit lets a retry in.
    retry_after: float = field(default=1.0, compare=False)
    detail: str = field(default="", compare=False)
    allowances: Allowances | None = field(default=None, compare=False)
    rule: Rule | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Revoke:
    """Abandon the running attempt, then report `requeue` or `finish`, which frees its place.

    With `pause` the replica is sound, and a higher band needs the place. Report `paused`, and
    continue the answer on the next `Dispatch`; or `finish`; or, if it cannot be continued
    faithfully after all, leave it running and report `keep_running`.
    """

    request: int
    attempt: int
    pause: bool = False


Command = Dispatch | Reject | Revoke
