"""The usage ledger as a trace: what callers asked for, whether or not they got it."""

import contextlib
import random
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import msgspec
import xxhash

from policies.settings import suggest
from router.flow.events import Outcome
from router.usage import database
from router.usage.database import LedgerError, UsageRow, day_of, reading
from router.usage.dates import DateRange
from serving.simulation.workload import Request, SimulationError, merge

_MAGIC = b"SQLite format 3\0"
_UNKNOWN_OUTPUT = 256  # where no request at all was completed
_PREFIX_TOKENS = 128

# Other requests were at fault themselves, or over their tenant's quota: no fleet would serve them.
_DEMAND = {
    *(Outcome.COMPLETED, Outcome.CANCELLED, Outcome.ENGINE_ERROR, Outcome.SATURATED, Outcome.SHED),
    *(Outcome.FLOW_LIMIT, Outcome.TTL_EXPIRED, Outcome.NO_ENDPOINTS, Outcome.PAUSE_EXPIRED),
    Outcome.SHUTTING_DOWN,
}


@dataclass(frozen=True)
class Excerpt:
    """The part of a ledger to replay. With no model, it must hold only one."""

    period: DateRange = field(default_factory=DateRange)
    model: str | None = None
    note: Callable[[str], None] = lambda text: None


WHOLE = Excerpt()


def is_ledger(path: Path) -> bool:
    """A pipe is not looked into, since that would use up its start."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_ledger(path: Path, excerpt: Excerpt) -> list[Request]:
    start, end = excerpt.period.start.timestamp(), excerpt.period.end.timestamp()
    try:
        with reading(path) as db:
            rows = _of_one_model([*map(_sound, database.rows(db, start, end))], excerpt.model, path)
            gone = _rolled_up(db, excerpt)
    except LedgerError as error:
        raise SimulationError(f"cannot read the ledger: {error}") from None
    except (msgspec.ValidationError, UnicodeDecodeError):
        raise SimulationError(f"cannot read the ledger: {path} is damaged") from None
    demand = [row for row in rows if row.outcome in _DEMAND and not _is_free(row)]
    if not demand:
        raise SimulationError(f"{path} has no requests to replay{gone and '; '}{gone}")
    guessed = sum(not _has_its_length(row) for row in demand)
    excerpt.note(
        f"{path}: {len(demand):,} requests to {demand[0].model}, {guessed:,} of them unanswered "
        f"and given a likely length; {len(rows) - len(demand):,} invalid, free or over a quota "
        f"left out{gone and '; '}{gone}"
    )
    lengths, first = _Lengths(demand), min(row.ended - row.duration for row in demand)
    return merge(each for row in demand for each in _requests(row, first, lengths.output(row)))


def _sound(row: UsageRow) -> UsageRow:
    """SQLite checks neither its pages nor the types in a row."""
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


def _rolled_up(db: sqlite3.Connection, excerpt: Excerpt) -> str:
    """Says so if the period reaches back to requests that are left only in the totals."""
    period, kept_from = excerpt.period, database.rolled_up_before(db)
    if kept_from is None or kept_from <= period.start.timestamp():
        return ""
    last = min((period.end - timedelta(seconds=1)).date(), day_of(kept_from))
    if not database.lines(db, database.Selection(period.start.date(), last, model=excerpt.model)):
        return ""
    return f"rows up to {day_of(kept_from)} have been rolled up (usage.keepDays, usage.maxRows)"


def _is_free(row: UsageRow) -> bool:
    """Such as a call to the tokenizer."""
    return row.outcome == Outcome.COMPLETED and not row.input_tokens


def _has_its_length(row: UsageRow) -> bool:
    """A caller that hung up on an answer wanted only that much of it."""
    cut_short = row.outcome == Outcome.CANCELLED and row.output_tokens > 0
    return cut_short or row.outcome == Outcome.COMPLETED


class _Lengths:
    """An unanswered request takes the length of a completed one, of its own tenant if it can."""

    def __init__(self, rows: list[UsageRow]) -> None:
        self._draw = random.Random(0)
        self._seen: defaultdict[str | None, list[int]] = defaultdict(list)
        for row in rows:
            if row.outcome == Outcome.COMPLETED:
                for tenant in (row.tenant, None):
                    self._seen[tenant].append(row.output_tokens // _sequences(row))

    def output(self, row: UsageRow) -> int:
        """Of each sequence."""
        given = row.output_tokens // _sequences(row)
        if _has_its_length(row):
            return given
        likely = self._draw.choice(self._seen[row.tenant] or self._seen[None] or [_UNKNOWN_OUTPUT])
        return max(given, likely if row.max_tokens is None else min(likely, row.max_tokens))


def _requests(row: UsageRow, first: float, output_tokens: int) -> Iterator[Request]:
    """One for each sequence. What was cached is a prefix that the tenant's prompts share."""
    sequences, blocks = _sequences(row), row.cached_tokens // _sequences(row) // _PREFIX_TOKENS
    request = Request(
        arrival=round(row.ended - row.duration - first, 6),
        input_tokens=max(1, (row.input_tokens or row.prompt_tokens) // sequences),
        output_tokens=max(1, output_tokens),
        tenant=row.tenant,
        objective=row.objective or None,
        ttft=row.ttft_target,
        max_tokens=row.max_tokens or None,
        prefix_ids=(xxhash.xxh32_intdigest(row.tenant.encode()),) * blocks,
        tokens_per_id=_PREFIX_TOKENS,
        streamed=bool(row.streamed),
        resumable=bool(row.resumable),
        in_cluster=bool(row.in_cluster),
    )
    yield from [request] * sequences


def _sequences(row: UsageRow) -> int:
    return max(1, row.sequences)
