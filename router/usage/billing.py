"""What a request is billed, and how requests add up to a day's totals.

A request is billed its prompt once, and the output that its caller got, however often it was
paused or retried. The relay counts those tokens into the `RequestRecord`, and `UsageRow.of` makes
the bill from that. The fields here are what usage.db keeps. None holds a prompt or a secret.

A row is priced once, when it is recorded. From then on its cost and its weighted tokens are whole
numbers that are only ever added up, so no later price changes them and no sum is rounded.
"""

import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import astuple

from router.flow.config import MAX_AMOUNT, Tariff
from router.request.record import RequestRecord

OTHERS = "(others)"  # stands for the unlisted tenants that are too many to keep by name

Tariffs = Mapping[str, Tariff]  # by model


class UsageRow(Struct, array_like=True, gc=False):
    """The bill of one request that has ended: a row of the `requests` table. Times are seconds."""

    ended: float  # Unix time
    tenant: str
    model: str
    objective: str = ""
    outcome: str = "completed"
    # What is billed. The cached tokens are a part of the input tokens.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    redone_tokens: int = 0  # computed again after a pause or a failure, and not billed
    wait: float = 0.0
    ttft: float | None = None
    duration: float = 0.0
    request_id: str = ""
    adapter: str | None = None
    # What was asked for, so that even a rejected request can be replayed.
    prompt_tokens: int = 0
    max_tokens: int | None = None
    sequences: int = 1
    ttft_target: float | None = None
    streamed: bool = False
    resumable: bool = False
    in_cluster: bool = False
    # These three are kept only in the row's receipt, which is an array: add new fields at the end.
    id: int | None = None  # the `Arrival`'s, by which a request that comes twice is billed once
    priority: int = 0
    provisional: bool = False  # its gateway was taken for dead, and may yet send the true record
    key: str | None = None  # its name
    batch: str | None = None
    asked_for: str | None = None  # the name that was sent; `model` is the one that served
    weighted_tokens: int | None = None  # None until it is priced
    cost_nanos: int = 0

    @classmethod
    def of(cls, record: RequestRecord) -> Self:
        """Bill a request from its record.

        A record that was never closed is from a gateway that died. It has only the counts that the
        Router last heard, so they are marked as an estimate.
        """
        never_closed = record.duration is None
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
            estimated=record.estimated or (never_closed and record.input_tokens > 0),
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
            id=record.id,
            priority=record.priority,
            provisional=never_closed,
            key=record.key,
            batch=record.batch,
            asked_for=record.asked_for or None,
        )

    def price(self, tariff: Tariff) -> None:
        tokens = self.input_tokens, self.output_tokens, self.cached_tokens
        weighted, cost = tariff.charge(*tokens)
        # An endpoint may report any count, and SQLite refuses an integer of over 64 bits.
        self.weighted_tokens, self.cost_nanos = min(weighted, MAX_AMOUNT), min(cost, MAX_AMOUNT)

    def supersedes(self, earlier: Self) -> bool:
        """Return whether this row should be billed in place of another of the same request."""
        return earlier.provisional and (not self.provisional or self.ended > earlier.ended)


def reconcile(rows: Iterable[UsageRow], billed: Mapping[int, UsageRow]) -> "Correction":
    """Return what these rows change, given those of their requests that are `billed` already."""
    without_id = []
    new: dict[int, UsageRow] = {}
    for row in rows:
        if row.id is None:
            without_id.append(row)
        elif not (earlier := new.get(row.id) or billed.get(row.id)) or row.supersedes(earlier):
            new[row.id] = row
    return Correction([*without_id, *new.values()], [billed[each] for each in new.keys() & billed])


class Correction(NamedTuple):
    """The rows to add to the ledger, and the provisional ones that they replace."""

    added: list[UsageRow]
    replaced: list[UsageRow]


class TotalsKey(NamedTuple):
    """What totals are kept for: one key's use of one model and objective on one day."""

    day: str  # UTC, as 2026-03-01
    tenant: str
    model: str
    objective: str
    key: str = ""  # also empty where keys are not told apart

    @property
    def month(self) -> str:
        return self.day[:7]


class Totals(Struct, rename="camel", gc=False):
    """The sums over some requests: how they ended, and what they were billed."""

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
    weighted_tokens: int = 0
    cost_nanos: int = 0

    def add_request(self, row: UsageRow) -> None:
        self.requests += 1
        if row.outcome == "completed":
            self.completed += 1
        elif row.outcome == "cancelled":
            self.cancelled += 1
        elif row.outcome.startswith("rejected") and row.ttft is None:
            self.refused += 1
        else:  # this includes a request that was rejected after its answer had begun
            self.failed += 1
        if row.estimated:
            self.estimated += 1
        self.input_tokens += row.input_tokens
        self.cached_tokens += row.cached_tokens
        self.output_tokens += row.output_tokens
        self.redone_tokens += row.redone_tokens
        self.weighted_tokens += row.weighted_tokens or 0
        self.cost_nanos += row.cost_nanos

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(operator.sub, astuple(self), astuple(other)))


DailyTotals = tuple[TotalsKey, Totals]


@dataclass(frozen=True)
class Selection:
    """A filter for daily totals. The days are UTC, and the first and last are both included."""

    since: date = date.min
    until: date = date.max
    tenant: str | None = None
    model: str | None = None
    key: str | None = None
    # If set, keys are told apart. Before this day, a key's totals for a whole month may be given
    # under one of its days, since there can be very many keys.
    keys_daily_from: date | None = None

    def __contains__(self, line: TotalsKey) -> bool:
        return (
            str(self.since) <= line.day <= str(self.until)
            and self.tenant in (None, line.tenant)
            and self.model in (None, line.model)
            and self.key in (None, line.key)
        )


def sum_by(daily: Iterable[DailyTotals], by: Sequence[str]) -> dict[tuple[str, ...], Totals]:
    """Add up daily totals that agree in the attributes named in `by`, in sorted order.

    A group that comes to nothing is left out.
    """
    groups = defaultdict(list)
    for key, totals in daily:
        groups[tuple([getattr(key, name) for name in by])].append(astuple(totals))
    sums = ((key, Totals(*map(sum, zip(*groups[key], strict=True)))) for key in sorted(groups))
    return {key: totals for key, totals in sums if totals != _NOTHING}


def without_keys(daily: Iterable[DailyTotals]) -> list[DailyTotals]:
    """Add up the totals of each tenant's keys."""
    sums = sum_by(daily, ("day", "tenant", "model", "objective"))
    return [(TotalsKey(*names), totals) for names, totals in sums.items()]


def split_by_key(whole: list[DailyTotals], keyed: list[DailyTotals]) -> list[DailyTotals]:
    """Return lines that add up to `whole`, with the `keyed` part of it under the keys' names."""
    return [*whole, *keyed, *((key, _NOTHING - totals) for key, totals in without_keys(keyed))]


_NOTHING = Totals()
