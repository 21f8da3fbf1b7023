"""What the ledger holds. The fields are the file's columns, and none is a prompt or a key."""

from datetime import UTC, date, datetime
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import astuple

OTHERS = "(others)"  # the tenant of totals that have lost their own name


class Row(Struct, array_like=True, gc=False):
    """One request that has ended. Times are seconds."""

    ended: float  # Unix time
    tenant: str
    model: str
    objective: str = ""
    outcome: str = "completed"
    # Billed. The cached tokens are among the input.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    redone_tokens: int = 0  # not billed
    wait: float = 0.0
    ttft: float | None = None
    duration: float = 0.0
    request_id: str = ""
    adapter: str | None = None
    # What was asked for, so that even a refused request can be replayed.
    prompt_tokens: int = 0
    max_tokens: int | None = None
    sequences: int = 1
    ttft_target: float | None = None
    streamed: bool = False
    resumable: bool = False
    in_cluster: bool = False


class Key(NamedTuple):
    day: str  # UTC, as 2026-03-01
    tenant: str
    model: str
    objective: str


class Totals(Struct, rename="camel", gc=False):
    requests: int = 0
    completed: int = 0
    cancelled: int = 0
    failed: int = 0
    refused: int = 0
    estimated: int = 0  # requests whose tokens are an estimate
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    redone_tokens: int = 0

    def count(self, row: Row) -> None:
        self.requests += 1
        if row.outcome == "completed":
            self.completed += 1
        elif row.outcome == "cancelled":
            self.cancelled += 1
        elif row.outcome.startswith("rejected"):
            self.refused += 1
        else:
            self.failed += 1
        self.estimated += row.estimated
        self.input_tokens += row.input_tokens
        self.cached_tokens += row.cached_tokens
        self.output_tokens += row.output_tokens
        self.redone_tokens += row.redone_tokens

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))


Line = tuple[Key, Totals]


def day_of(time: float) -> date:
    return datetime.fromtimestamp(time, UTC).date()
