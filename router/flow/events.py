"""The events that enter the flow core, the commands that leave it, and the data in both.

Each is defined here alone. The Router's direct calls, a gateway's socket and the simulator all
carry these same objects.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from policies import Reading
from policies.views import Stage as Stage
from router.engine_protocol import UNRANKED, EngineProgress, EngineReport, Rank
from router.flow.config import Limits, PoolSettings, TenantLimits

Period = Literal["day", "month"]
# Why a request may leave a model for another: no replica is ready and none is being started for
# it, a first replica is being started or woken, or its first token would not come in time.
Trouble = Literal["down", "cold", "late"]


class Outcome(enum.StrEnum):
    """The ways in which a request can end. A rejection that EPP also has takes EPP's name."""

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
    """A replica as the core knows it. A restarted replica keeps its name and gets a new id."""

    id: str
    name: str
    stage: Stage = "whole"
    group: str = ""  # prefill and decode pair up only within a group
    adapters: frozenset[str] = frozenset()
    max_sequences: int | None = None
    weights_id: str = ""  # names the model's weights; an answer continues only on the same ones
    max_adapters: int | None = None  # the most that it runs at once, if that is known
    # Pairs of an adapter and the engine's name for one version of it, the newest version first.
    adapter_versions: tuple[tuple[str, str], ...] = ()

    def versions_of(self, adapter: str) -> list[str]:
        """Return the engine's names for an adapter, newest first. By default it is its own name."""
        return [version for name, version in self.adapter_versions if name == adapter] or [adapter]


@dataclass(frozen=True, slots=True)
class Outlook:
    """What a request should expect from a model that has no ready replica."""

    patience: float = 0.0  # seconds that a request may wait for a cold start, beyond its TTL
    hopeless: bool = False  # no replica can start, so no request should wait
    why: str = ""  # what keeps a replica from starting
    sleep: str = ""  # "asleep" or "waking", if that is why none is ready


class Scope(NamedTuple):
    """Some of a tenant's requests: those of an objective, a model or a key, or else all."""

    tenant: str
    objective: str | None = None
    model: str | None = None
    key: str | None = None


class Spent(NamedTuple):
    """What the usage ledger has billed to one tenant, objective, model and key."""

    scope: Scope
    weighted_tokens: int
    cost: int = 0  # in nanos


class LimitUse(Struct, array_like=True, gc=False):
    """What one Router's requests have done with the limits of one scope. Limits go by name."""

    scope: Scope
    running: int  # now
    taken: dict[str, int | float]  # since the Router's last report, less what was given back
    granted: dict[str, tuple[int, int]]  # now: how much of each budget, and in how many grants
    # If a request waits there for a place: its priority, and for how many reports it has waited.
    claim: tuple[int, int] | None = None
    held: int = 0  # the requests that are throttled there now


class PastRequest(Struct, gc=False):
    """A request that has ended and was billed some tokens. Its times are seconds ago."""

    tenant: str
    objective: str | None
    model: str
    priority: int
    input_tokens: int
    output_tokens: int
    arrived: float
    started: float
    ended: float
    waits_for_room: bool = False  # if so, the rate limits may have held it until it started
    key: str | None = None
    weighted_tokens: int | None = None  # as billed; None takes the model's weights of today


class Rule(NamedTuple):
    """The setting that caused a rejection, and its value at that time."""

    scope: Literal[
        "model", "band", "objective", "tenant", "tenant-objective", "tenant-model", "key", "caller"
    ]
    key: str
    value: float | str


class WaitSpan(Struct, array_like=True, gc=False):
    """One of a request's waits in the queue, and the replica that it went to afterwards."""

    after: Literal["arrival", "pause", "failure", "restart"] = "arrival"
    waited: dict[str, float] = {}  # seconds, by `waits.WaitCause`
    replica: str | None = None
    prefill: str | None = None
    # How many replicas were ready, how many of those suited it, and how many of those had room.
    choices: tuple[int, int, int] = (0, 0, 0)
    picker: str = ""
    in_flight: int = 0  # the requests that the chosen replica already had
    cached_tokens: int = 0  # the prompt's tokens that were probably in that replica's cache
    most_cached: bool = False  # whether no other replica with room had as many
    standing: int = 0  # an `engine_protocol.Standing`
    # What the engine's scheduler plugin then did to it.
    preemptions: int = 0
    paced: bool = False
    session_turn: int = 0  # the request's number in its session, if it is in one
    # By the core's clock: when the wait ended, and when the attempt had its first token, if seen.
    sent_at: float = 0.0
    first_token_at: float | None = None
    # The seconds for which its engine had set it aside, and the last report that they go by.
    set_aside: float = 0.0
    reported_at: float = 0.0
    reported_output: int | None = None

    def take_report(self, progress: EngineProgress, now: float) -> None:
        """Note what the engine's scheduler plugin says of the attempt."""
        self.preemptions = max(self.preemptions, progress.preemptions)
        self.paced = self.paced or progress.paced
        if progress.prefilled and self.first_token_at is None:
            self.first_token_at = now
        if progress.preemptions and progress.output_tokens == self.reported_output:
            self.set_aside += now - self.reported_at
        self.reported_at = now
        self.reported_output = progress.output_tokens if progress.prefilled else None


class Allowance(Struct, gc=False):
    """What is left of one per-minute limit, for the `x-ratelimit-` headers."""

    limit: int
    remaining: int
    reset: float  # seconds until all of it is back


class Allowances(Struct, gc=False):
    """What is left of a tenant's requests and tokens per minute."""

    requests: Allowance | None = None
    tokens: Allowance | None = None


class JobLeft(Struct, array_like=True, gc=False, frozen=True):
    """What a batch job still had to do on a model, when it sent one of its lines."""

    id: str
    lines: int
    seconds: float  # until its window ends


class Reservation(Struct, gc=False):
    """The room that one attempt holds on one replica."""

    attempt: int
    endpoint: str


class Message(Struct, array_like=True, tag=True, gc=False, frozen=True):
    """The base of events and commands. The tag lets a gateway's socket carry them as they are."""


# Events about one request, which come from a front end.


class Arrival(Message, frozen=True):
    """A request has arrived. This summary is all that the core learns of its body."""

    id: int  # unique; of those that arrive at one instant, the lowest counts as first
    model: str
    tenant: str
    priority: int = 0
    ttft: float | None = None
    ttl: float | None = None  # None takes the band's
    waits_for_room: bool = False  # it waits where a full queue or a rate limit would reject others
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
    prefix_block_tokens: int = 0  # the estimated tokens in each block
    objective: str | None = None
    endpoint: str | None = None  # the only one that may answer, as it has the conversation so far
    max_wait: float | None = None  # shortens the TTL, but not the deadline by which it is ordered
    # A hash of the client's own name for its conversation. It has meaning only within its tenant.
    session: int | None = None
    key: str | None = None  # the name of its API key, which is unique within its tenant
    job_left: JobLeft | None = None
    # It has another model to go to, so in these cases it is rejected by the rule `fallbacks`.
    leaves_if: tuple[Trouble, ...] = ()
    waited: float = 0.0  # seconds that it has spent at models that it has left
    returning: bool = False  # it left this model, and found no better one


class RecoveredRequest(Message, frozen=True):
    """A gateway still has a request that arrived at an earlier Router. Its TTL starts again."""

    arrival: Arrival
    age: float = 0.0  # seconds since it arrived
    was_paused: bool = False
    input_tokens: int | None = None  # None until an engine has counted them
    output_tokens: int = 0  # over all attempts
    weights_id: str | None = None  # the weights that wrote its output, if it is waiting
    # The rest is set only if it is running.
    answer: Endpoint | None = None
    prefill: Endpoint | None = None  # until the first token
    prefilled: bool = False
    earlier_output: int = 0  # the tokens that its earlier attempts wrote
    adapter_version: str | None = None  # that of its last dispatch, whether or not it is running
    max_output_tokens: int | None = None  # that of its latest `Dispatch`, whether it runs or waits


class Prefilled(Message, frozen=True):
    """The prefill step of a split request is done, which frees its slot on the prefill replica."""

    request: int


class Progressed(Message, frozen=True):
    """A running request has got more tokens. The counts are its totals over all attempts."""

    request: int
    input_tokens: int
    output_tokens: int
    # With an attempt's first token: the seconds from the request's write to that token's read.
    engine_wait: float = math.inf


class AttemptFailed(Message, frozen=True):
    """A request's attempt has failed on this endpoint, and the request should be tried again."""

    request: int
    endpoint: str


class Paused(Message, frozen=True):
    """The front end has aborted a request's attempt, as a `Revoke` with `pause` asked it to."""

    request: int


class PauseDeclined(Message, frozen=True):
    """A request that was told to pause goes on running, since it could not be continued later."""

    request: int


class Finished(Message, frozen=True):
    """A waiting or running request is over: it was answered, it failed, or it was cancelled."""

    request: int
    # The input and output tokens that its tenant's limits count. None takes the last progress.
    billed: tuple[int, int] | None = None
    cached_tokens: int = 0  # a part of that input


# Events about the config, the replicas and the time, which come from the Router itself.


class Configured(Message, frozen=True):
    """The config now has these models. Of a model that is gone, only running requests go on."""

    pools: Mapping[str, PoolSettings]
    tenant_weights: Mapping[str, float]


class LimitsChanged(Message, frozen=True):
    """The tenants now have these limits. Past usage and running requests count against them."""

    limits: Mapping[str, TenantLimits]
    key_limits: Mapping[tuple[str, str], Limits] = {}  # by tenant and key


class DateSeen(Message, frozen=True):
    """The wall clock shows this Unix time, by which daily and monthly budgets renew."""

    unix_time: float


class SpendingSeen(Message, frozen=True):
    """The usage ledger has billed this much in the current UTC day or month."""

    period: Period
    spent: Iterable[Spent]
    # It has all that ended before this time of the core's. A budget that nothing has changed since
    # then takes the ledger's figure, even if that is lower than its own.
    complete_until: float = -math.inf


class UsedElsewhere(Message, frozen=True):
    """Another Router has reported this use of the limits, from its `FlowCore.take_limit_use`.

    Each report must come once. One with no uses frees all that the Router's requests held.
    """

    router: str
    uses: Sequence[LimitUse]


class HistorySeen(Message, frozen=True):
    """These requests have ended lately, under any Router. None of them is still open.

    The per-minute limits count them. So do tenants' fair shares, while the load is unknown.
    """

    requests: Sequence[PastRequest]
    seconds: float  # it has every request that ended this recently, and may have older ones


class ReplicasChanged(Message, frozen=True):
    """These are now the replicas of a model that take new requests."""

    model: str
    ready: Iterable[Endpoint]


class OutlookChanged(Message, frozen=True):
    """The fleet has news of whether a model's first replica is coming."""

    model: str
    outlook: Outlook


class ReplicaLost(Message, frozen=True):
    """A replica is dead or hung, though its connections may never close."""

    model: str
    endpoint: str


class MetricsSeen(Message, frozen=True):
    """A replica's metrics were read. A failed read counts too: the last may have gone stale."""

    model: str
    endpoint: str
    reading: Reading | None


class EngineReported(Message, frozen=True):
    """A replica's scheduler plugin has reported. With None, the plugin is absent or has stopped."""

    model: str
    endpoint: str
    report: EngineReport | None


class LoadUnknown(Message, frozen=True):
    """Gateways may have running requests that the core has not heard of, so dispatch must wait."""


class LoadKnown(Message, frozen=True):
    """Every gateway has reported its requests or has been given up on, so dispatch may go on."""


class TimerDue(Message, frozen=True):
    """The time that `FlowCore.next_timer` asked for has come."""


AttemptEvent = Prefilled | Progressed | AttemptFailed | Paused | PauseDeclined
Event = (
    Arrival
    | RecoveredRequest
    | AttemptEvent
    | Finished
    | Configured
    | LimitsChanged
    | DateSeen
    | SpendingSeen
    | UsedElsewhere
    | HistorySeen
    | ReplicasChanged
    | OutlookChanged
    | ReplicaLost
    | MetricsSeen
    | EngineReported
    | LoadUnknown
    | LoadKnown
    | TimerDue
)


# Commands, which the front end that holds the request must obey.


class Dispatch(Message, frozen=True):
    """Send the request to `answer`. If `prefill` is set, send the prefill step there first."""

    request: int
    answer: Reservation
    prefill: Reservation | None = None
    allowances: Allowances | None = None
    rank: Rank = UNRANKED  # for the engines' scheduler plugins
    adapter_version: str | None = None  # the engines' name for the request's adapter
    # The most that its tenant's budgets let it write, over all its attempts and choices. It is at
    # least a token for each choice. With None, the request's own `max_tokens` is bound enough.
    max_output_tokens: int | None = None


class Reject(Message, frozen=True):
    """End the request with an error. The core has already forgotten it."""

    request: int
    outcome: Outcome
    # Seconds until the queue ahead of a retry should have cleared, or a limit would let it in.
    retry_after: float = 1.0
    detail: str = ""
    allowances: Allowances | None = None
    rule: Rule | None = None


class Revoke(Message, frozen=True):
    """Abort the request's running attempt. Its room stays reserved until the front end replies.

    Without `pause` the replica is lost, and the reply is `AttemptFailed` or `Finished`. With
    `pause` a higher band needs the room, and the reply is `Paused`, `PauseDeclined` or `Finished`.
    """

    request: int
    attempt: int
    pause: bool = False


Command = Dispatch | Reject | Revoke
