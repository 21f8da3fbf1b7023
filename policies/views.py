"""What a policy may look at. Times are seconds on the router's clock; `inf` means never."""

import math
from collections.abc import Reversible
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Request:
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
    adapter: str | None = None
    prefix_hashes: tuple[int, ...] = ()  # chained, one for each leading full block of the prompt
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


class Replica(Protocol):
    """One engine, by the router's own ledger, which moves at dispatch and so never lags."""

    @property
    def name(self) -> str: ...

    @property
    def in_flight(self) -> int: ...

    @property
    def unanswered(self) -> int:
        """Attempts with no first token yet."""

    @property
    def prefill_tokens(self) -> int:
        """The input of those attempts."""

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
