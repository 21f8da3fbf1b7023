"""Reads the usage ledger as a trace: what callers asked for, whether or not they got it.

A client's retries are requests of their own, so a day with many rejections overstates demand.
"""

import contextlib
import random
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import msgspec
import xxhash

from policies.settings import suggest
from router.flow.events import Outcome
from router.usage import database
from router.usage.billing import Selection, UsageRow
from router.usage.database import LedgerError, day_of, reading
from router.usage.dates import DateRange
from serving.simulation.workload import Request, SimulationError, merge

_SQLITE_HEADER = b"SQLite format 3\0"
_FALLBACK_OUTPUT_TOKENS = 256  # for an unanswered request, where no request at all was completed
_TOKENS_PER_PREFIX_ID = 128

# The other requests were invalid or over their tenant's limits, so no fleet would serve them.
_REPLAYED_OUTCOMES = {
    *(Outcome.COMPLETED, Outcome.CANCELLED, Outcome.ENGINE_ERROR, Outcome.SATURATED, Outcome.SHED),
    *(Outcome.FLOW_LIMIT, Outcome.TTL_EXPIRED, Outcome.NO_ENDPOINTS, Outcome.PAUSE_EXPIRED),
    Outcome.SHUTTING_DOWN,
}


@dataclass(frozen=True)
class LedgerExcerpt:
    """The part of a ledger to replay: the requests that arrived in one period."""

    period: DateRange = field(default_factory=DateRange)
    model: str | None = None  # may be left out if the period has only one
    note: Callable[[str], None] = lambda text: None  # is told what was guessed or left out
    every_model: bool = False  # in place of `model`


WHOLE_LEDGER = LedgerExcerpt()


def is_ledger(path: Path) -> bool:
    """Return whether a trace is a SQLite file. A pipe is not read, as that would use it up."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def read_ledger(path: Path, excerpt: LedgerExcerpt) -> list[Request]:
    """Return the excerpt's requests in order of arrival, with the first at time 0."""
    start, end = excerpt.period.start.timestamp(), excerpt.period.end.timestamp()
    try:
        with reading(path) as db:
            rows = [_checked(row) for row in database.read_rows(db, start, end)]
            if not excerpt.every_model:
                rows = _of_one_model(rows, excerpt.model, path)
            dropped = _dropped_rows_remark(db, excerpt)
    except LedgerError as error:
        raise SimulationError(f"cannot read the ledger: {error}") from None
    except (msgspec.ValidationError, UnicodeDecodeError):
        raise SimulationError(f"cannot read the ledger: {path} is damaged") from None
    demand = [row for row in rows if row.outcome in _REPLAYED_OUTCOMES and not _is_free(row)]
    if not demand:
        raise SimulationError(f"{path} has no requests to replay{dropped}")
    unanswered = [row for row in demand if not _has_known_length(row)]
    models = ", ".join(sorted({row.model for row in demand}))
    excerpt.note(
        f"{path}: {len(demand):,} requests to {models}, {len(unanswered):,} of them "
        f"unanswered and given a likely length; {len(rows) - len(demand):,} invalid, free or over "
        f"a quota left out{dropped}"
    )
    lengths = _OutputLengths(demand)
    first_arrival = min(row.ended - row.duration for row in demand)
    return merge(
        _request(row, first_arrival, lengths.per_sequence(row), excerpt.every_model)
        for row in demand
    )


def _checked(row: UsageRow) -> UsageRow:
    """Check the types in a row. SQLite checks neither those nor its pages, so damage may pass."""
    return msgspec.convert(msgspec.structs.astuple(row), UsageRow, strict=False)


def _of_one_model(rows: list[UsageRow], model: str | None, path: Path) -> list[UsageRow]:
    models = Counter(row.model for row in rows)
    if model is None and len(models) > 1:
        raise SimulationError(
            f"{path} has several models; choose with --model: {', '.join(models)}"
        )
    if model is not None and models and model not in models:
        raise SimulationError(f"{path} has no requests to {model!r}; {suggest(model, models)}")
    return [row for row in rows if model in (None, row.model)]


def _dropped_rows_remark(db: sqlite3.Connection, excerpt: LedgerExcerpt) -> str:
    """Return the end of a message, if some requests of the period are left only in the totals."""
    period = excerpt.period
    kept_from = database.rows_dropped_before(db)
    if kept_from is None or kept_from <= period.start.timestamp():
        return ""
    last_day = min((period.end - timedelta(seconds=1)).date(), day_of(kept_from))
    if not database.read_totals(db, Selection(period.start.date(), last_day, model=excerpt.model)):
        return ""
    return f"; rows up to {day_of(kept_from)} have been rolled up (usage.keepDays, usage.maxRows)"


def _is_free(row: UsageRow) -> bool:
    """Return whether a request was served with no bill, as a call to the tokenizer is."""
    return row.outcome == Outcome.COMPLETED and not row.input_tokens


def _has_known_length(row: UsageRow) -> bool:
    """Return whether a request got all the output that it wanted.

    A caller that hung up in the middle of an answer wanted only that much of it.
    """
    cut_short = row.outcome == Outcome.CANCELLED and row.output_tokens > 0
    return cut_short or row.outcome == Outcome.COMPLETED


class _OutputLengths:
    """Gives each replayed request its output length.

    An unanswered request takes that of a completed one, of its own tenant if there is any. The
    draw has a fixed seed, so that a replay is always the same.
    """

    def __init__(self, rows: list[UsageRow]) -> None:
        self._random = random.Random(0)
        self._of_all: list[int] = []
        self._of_tenant: defaultdict[str, list[int]] = defaultdict(list)
        for row in rows:
            if row.outcome == Outcome.COMPLETED:
                length = row.output_tokens // _sequences(row)
                self._of_all.append(length)
                self._of_tenant[row.tenant].append(length)

    def per_sequence(self, row: UsageRow) -> int:
        """Return the output tokens of each of a request's sequences."""
        received = row.output_tokens // _sequences(row)
        if _has_known_length(row):
            return received
        lengths = self._of_tenant[row.tenant] or self._of_all or [_FALLBACK_OUTPUT_TOKENS]
        likely = self._random.choice(lengths)
        if row.max_tokens is not None:
            likely = min(likely, row.max_tokens)
        return max(received, likely)


def _request(
    row: UsageRow, first_arrival: float, output_per_sequence: int, with_model: bool
) -> Request:
    """Return the request that a row records.

    The tokens that were cached become a prefix that all the tenant's prompts share.
    """
    sequences = _sequences(row)
    prefix_length = row.cached_tokens // sequences // _TOKENS_PER_PREFIX_ID
    return Request(
        arrival=round(row.ended - row.duration - first_arrival, 6),
        input_tokens=max(sequences, row.input_tokens or row.prompt_tokens),
        output_tokens=max(1, output_per_sequence) * sequences,
        tenant=row.tenant,
        key=row.key,
        objective=row.objective or None,
        ttft=row.ttft_target,
        max_tokens=row.max_tokens or None,
        prefix_ids=(xxhash.xxh32_intdigest(row.tenant.encode()),) * prefix_length,
        tokens_per_id=_TOKENS_PER_PREFIX_ID,
        streamed=bool(row.streamed),
        resumable=bool(row.resumable),
        in_cluster=bool(row.in_cluster),
        sequences=sequences,
        model=row.model if with_model else None,
    )


def _sequences(row: UsageRow) -> int:
    return max(1, row.sequences)
