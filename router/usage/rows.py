"""What the ledger holds. The fields are the file's columns, and none is a prompt or a key."""

import time
from datetime import UTC, date, datetime
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import astuple

from router.record import RequestRecord

OTHERS = "(others)"  # the tenant of totals that have lost their own name


class UsageRow(Struct, array_like=True, gc=False):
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

    @classmethod
    def of(cls, record: RequestRecord) -> Self:
        """One that was never closed has only the counts last heard from a gateway that died."""
        duration = time.time() - record.arrived if record.duration is None else record.duration
        return cls(
            ended=record.arrived + duration,
            tenant=record.tenant,
            model=record.model,
            objective=record.objective or "",
            outcome=record.outcome.value,
            input_tokens=record.input_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=record.output_tokens,
            estimated=record.estimated or (record.duration is None and record.input_tokens > 0),
            redone_tokens=record.redone_tokens,
            wait=record.wait,
            ttft=record.ttft,
            duration=duration,
            request_id=record.request_id,
            adapter=record.adapter,
            prompt_tokens=record.prompt_tokens,
            max_tokens=record.max_tokens,
            sequences=record.sequences,
            ttft_target=record.ttft_target,
            streamed=record.streamed,
            resumable=record.resumable,
            in_cluster=record.in_cluster,
        )


class TotalsKey(NamedTuple):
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

    def count(self, row: UsageRow) -> None:
        self.requests += 1
        if row.outcome == "completed":
            self.completed += 1
        elif row.outcome == "cancelled":
            self.cancelled += 1
        elif row.outcome.startswith("rejected") and row.ttft is None:
            self.refused += 1
        else:  # also one that was paused for good in the middle of its answer
            self.failed += 1
        self.estimated += row.estimated
        self.input_tokens += row.input_tokens
        self.cached_tokens += row.cached_tokens
        self.output_tokens += row.output_tokens
        self.redone_tokens += row.redone_tokens

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))


Line = tuple[TotalsKey, Totals]


def day_of(moment: float) -> date:
    return datetime.fromtimestamp(moment, UTC).date()
