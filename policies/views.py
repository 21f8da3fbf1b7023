"""What a policy may look at. Times are seconds on the router's clock; `inf` means never."""

import math
from collections.abc import Reversible, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

Stage = Literal["whole", "prefill", "decode"]


class Request(Struct, frozen=True, gc=False):
    """A summary: neither the policies nor the flow core ever see a body."""

    id: int
    tenant: str
    priority: int = 0
    arrival: float = 0.0
    deadline: float = math.inf  # for the first token: the TTFT target, else the TTL
    input_tokens: int = 0  # an estimate, over all of its prompts
    max_output_tokens: int | None = None  # for each sequence
    sequences: int = 1
    body_bytes: int = 0
    streamed: bool = True  # if not, its first token is never seen
    sparse: bool = False  # it found nothing of its tenant's waiting in its band
    adapter: str | None = None
    prefix_hashes: Sequence[int] = ()  # chained, one for each leading full block of the prompt
    prefix_block_tokens: int = 0
    # When it continues an answer: the output so far, which `input_tokens` then includes and
    # `max_output_tokens` no longer does.
    resumed_at: int = 0


@dataclass(frozen=True, slots=True)
class Reading:
    """What an engine's `/metrics` said."""

    at: float  # when it was asked for, so it may not include anything sent later
    waiting: int
    kv_usage: float  # 0 to 1
    kv_capacity: int | None = None  # in tokens
    deferred: int = 0  # of the waiting, those held for an adapter, a grammar or a KV transfer


@dataclass(frozen=True, slots=True)
class Tokens:
    input: float = 0.0
    output: float = 0.0


@dataclass(frozen=True, slots=True)
class Load:
    """One role's replicas and traffic over the last `seconds`, which is about half a second.

    Sheddable requests are left out of `arrivals` to `running`, unless the config counts them.
    """

    seconds: float
    stage: Stage = "whole"
    current: int = 0  # the replicas that have been asked for, ready or not
    ready: int = 0
    starting: tuple[float, ...] = ()  # seconds until each that is on its way should be ready
    cold_start: float = 0.0  # from ordering a replica until it is ready, as measured
    arrivals: float = 0.0  # those that were refused too, but not for a tenant's own limit
    offered: Tokens = Tokens()  # by them; the output is an estimate
    queued: float = 0.0
    backlog: Tokens = Tokens()
    running: float = 0.0
    served: Tokens = Tokens()
    fullness: float = 0.0  # the mean saturation, and 1 while the next request finds no room
    engine_waiting: float = 0.0
    kv_usage: float = 0.0  # the mean, 0 to 1


class Flow(Protocol):
    """One tenant's requests in one priority band."""

    @property
    def tenant(self) -> str: ...

    @property
    def weight(self) -> float: ...

    @property
    def queued(self) -> int: ...

    @property
    def running(self) -> int: ...

    @property
    def head(self) -> Request:
        """The request that would go next. There is one only while `queued` is above 0."""

    @property
    def head_key(self) -> Any:
        """The ordering policy's sort key for `head`; it compares with other flows' keys."""


class Attempt(Protocol):
    """One request's reservation on one replica."""

    @property
    def request(self) -> Request: ...

    @property
    def replica(self) -> "Replica": ...

    @property
    def sent_at(self) -> float: ...

    @property
    def answering(self) -> bool:
        """Whether its first token has come. An unstreamed answer shows none until it ends."""

    @property
    def input_tokens(self) -> int: ...

    @property
    def output_tokens(self) -> int: ...

    @property
    def prefill_tokens(self) -> int:
        """Its input less what is probably cached, and 0 once its prefill is known to be done."""

    @property
    def watched(self) -> bool:
        """Whether the end of its prefill is seen: not if it is unstreamed, or done elsewhere."""

    @property
    def interrupted(self) -> bool:
        """Whether it ended early, for another attempt to take over."""


class Replica(Protocol):
    """One engine, by the router's own ledger, which moves at dispatch and so never lags."""

    @property
    def id(self) -> str:
        """A restarted replica keeps its name and gets a new id."""

    @property
    def name(self) -> str: ...

    @property
    def stage(self) -> Stage: ...

    @property
    def group(self) -> str:
        """A split request needs a prefill and a decode replica of one group."""

    @property
    def in_flight(self) -> int: ...

    @property
    def sequences(self) -> int:
        """Of the requests in flight: one with `n`, or with a list of prompts, has several."""

    @property
    def unanswered(self) -> int:
        """Attempts with no first token yet."""

    @property
    def prefill_tokens(self) -> int:
        """What the `watched` attempts have to prefill."""

    @property
    def unseen_tokens(self) -> int:
        """What the others have to prefill, until a reading shows that they have begun."""

    @property
    def tokens(self) -> int:
        """Input and output so far, over all attempts."""

    @property
    def attempts(self) -> Reversible[Attempt]:
        """Oldest first."""

    @property
    def max_sequences(self) -> int | None:
        """How many the engine runs at once, if Sluice launched it with `max-num-seqs`."""

    @property
    def reading(self) -> Reading | None: ...

    def cached_tokens(self, request: Request) -> int:
        """How much of the prompt is probably in its prefix cache, going by what it was sent."""


# MERGED pairs:
# MERGED Which replicas of a split pool can serve a request together.


Each = TypeVar("Each", bound=Replica)

_PARTNER = {"whole": "whole", "prefill": "decode", "decode": "prefill"}


def paired(replicas: Sequence[Each]) -> list[Each]:
    """Leaves out each prefill or decode replica whose group has none of the other kind."""
    present = {(replica.group, replica.stage) for replica in replicas}
    return [r for r in replicas if (r.group, _PARTNER[r.stage]) in present]
