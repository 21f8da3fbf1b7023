"""The ledger's file: its format, and how it is opened."""

import contextlib
import math
import sqlite3
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from router.request.record import RequestRecord

FILE_NAME = "usage.db"
VERSION = 1
APPLICATION = int.from_bytes(b"SLUI")
LOCK_WAIT = 0.5

# Users keep these files. Any change needs a new VERSION, and a step up to it from this one.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS requests (
    id INTEGER PRIMARY KEY, ended REAL, tenant TEXT, model TEXT, objective TEXT, outcome TEXT,
    input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated INTEGER,
    redone_tokens INTEGER, wait REAL, ttft REAL, duration REAL, request_id TEXT, adapter TEXT,
    prompt_tokens INTEGER, max_tokens INTEGER, sequences INTEGER, ttft_target REAL,
    streamed INTEGER, resumable INTEGER, in_cluster INTEGER
);
CREATE TABLE IF NOT EXISTS days (
    day TEXT, tenant TEXT, model TEXT, objective TEXT,
    requests INTEGER, completed INTEGER, cancelled INTEGER, failed INTEGER, refused INTEGER,
    estimated INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    redone_tokens INTEGER,
    PRIMARY KEY (day, tenant, model, objective)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS listed (tenant TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""

# A commit then outlives the process at once, and the machine from the next checkpoint.
_WRITING = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = 8388608;
"""


class LedgerError(Exception):
    """The file cannot be used, for the reason given."""


class Corrupt(LedgerError):
    pass


def ledger_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / FILE_NAME


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorname", "")
        corrupt = code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        raise (Corrupt if corrupt else LedgerError)(f"{path}: {error}") from error
    except OSError as error:
        raise LedgerError(f"{path}: {error.strerror}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Safe beside a running app, and after one that was killed."""
    with explained(path):
        if stat.S_ISDIR(path.stat().st_mode):
            raise LedgerError(f"{path} is a folder; name the {FILE_NAME} of an app")
        with contextlib.closing(connect(path, "ro")) as db:
            if not _has_tables(db, path):
                raise LedgerError(f"{path} is empty")
            yield db


def open_for_writing(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    # A file that is not ours to write is never opened for it, as even that may change it. But
    # only a writer can undo the journal of a first start that was killed.
    interrupted = Path(f"{path}-journal").exists()
    with contextlib.closing(connect(path, "rw" if interrupted else "ro")) as db:
        script = _WRITING if _has_tables(db, path) else _SCHEMA + _WRITING
    with contextlib.ExitStack() as on_error:
        db = on_error.enter_context(contextlib.closing(connect(path, "rw")))
        db.executescript(script)
        on_error.pop_all()
    return db


def connect(path: Path, mode: str) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(address, timeout=LOCK_WAIT, uri=True, check_same_thread=False)


def _has_tables(db: sqlite3.Connection, path: Path) -> bool:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION and (tables or application or version):
        raise LedgerError(f"{path} is a database, but not a usage ledger")
    if version > VERSION:
        raise LedgerError(
            f"{path} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade Sluice, or move the file away"
        )
    return bool(tables)


# MERGED rows:
# MERGED What the ledger holds. The fields are the file's columns, and none is a prompt or a key.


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


# MERGED tables:
# MERGED Every read and write of the tables.
# MERGED
# MERGED Many rows go in with one statement, and come out as one JSON text. Python's sqlite3 gives
# up the GIL
# MERGED at each step, and beside a busy event loop it may wait 5 ms each time to get it back.


BATCH = 5000  # the most rows in one transaction, so that none takes long

_LONGEST_RUN = 256
_ROW = UsageRow.__struct_fields__
_SUMS = Totals.__struct_fields__
_LINE = (*TotalsKey._fields, *_SUMS)
_ADDING = "ON CONFLICT (day, tenant, model, objective) DO UPDATE SET " + ", ".join(
    f"{column} = {column} + excluded.{column}" for column in _SUMS
)
_UNLISTED = f"tenant NOT IN listed AND tenant != '{OTHERS}'"


@dataclass(frozen=True)
class Selection:
    """The days are UTC, and both are included."""

    since: date = date.min
    until: date = date.max
    tenant: str | None = None
    model: str | None = None

    def __contains__(self, key: TotalsKey) -> bool:
        within = str(self.since) <= key.day <= str(self.until)
        return within and self.tenant in (None, key.tenant) and self.model in (None, key.model)


def add_rows(db: sqlite3.Connection, rows: Sequence[UsageRow]) -> None:
    _insert(db, f"requests ({', '.join(_ROW)})", [astuple(row) for row in rows])


def add_lines(db: sqlite3.Connection, lines: Iterable[Line]) -> None:
    values = [(*key, *astuple(totals)) for key, totals in lines]
    _insert(db, f"days ({', '.join(_LINE)})", values, _ADDING)


def add_listed(db: sqlite3.Connection, tenants: Iterable[str]) -> None:
    """For good, so that a tenant that leaves the config can still be billed."""
    _insert(db, "listed", [(tenant,) for tenant in tenants], "ON CONFLICT DO NOTHING")


def lines(db: sqlite3.Connection, selection: Selection) -> list[Line]:
    found = _one(
        db,
        f"SELECT json_group_array(json_array({', '.join(_LINE)})) FROM days"
        " WHERE day BETWEEN ? AND ? AND tenant = ifnull(?, tenant) AND model = ifnull(?, model)",
        *(str(selection.since), str(selection.until), selection.tenant, selection.model),
    )
    return [as_line(values) for values in msgspec.json.decode(found)]


def as_line(values: Sequence[Any]) -> Line:
    return TotalsKey(*values[: len(TotalsKey._fields)]), Totals(*values[len(TotalsKey._fields) :])


def unlisted_tenants(db: sqlite3.Connection, day: str) -> set[str]:
    query = f"SELECT json_group_array(tenant) FROM days WHERE day = ? AND {_UNLISTED}"
    return set(msgspec.json.decode(_one(db, query, day)))


def latest(db: sqlite3.Connection) -> set[tuple[float, str]]:
    """The end and the id of the last requests. Not through JSON, which would round the times."""
    query = "SELECT ended, request_id FROM requests WHERE request_id != '' AND id > ?"
    return set(db.execute(query, [_one(db, "SELECT ifnull(max(id), 0) FROM requests") - BATCH]))


def rows(db: sqlite3.Connection, start: float, end: float) -> Iterator[UsageRow]:
    """Those that arrived from `start` up to `end`. One at a time, so not for the router."""
    query = f"SELECT {', '.join(_ROW)} FROM requests WHERE ended - duration >= ?"
    return (UsageRow(*row) for row in db.execute(f"{query} AND ended - duration < ?", (start, end)))


def rolled_up_before(db: sqlite3.Connection) -> float | None:
    """When the oldest row ended, if there were requests before it."""
    if not _one(db, "SELECT (SELECT total(requests) FROM days) > (SELECT count(*) FROM requests)"):
        return None
    oldest = db.execute("SELECT ended FROM requests ORDER BY id LIMIT 1").fetchone()
    return float(oldest[0]) if oldest else time.time()


def drop_rows(db: sqlite3.Connection, before: float, keep: float) -> None:
    """The oldest, up to a batch. They have been in their days' totals from the start."""
    if (first := _one(db, "SELECT min(id) FROM requests")) is None:
        return
    last, limit = _one(db, "SELECT max(id) FROM requests"), first + 2 * BATCH
    query = "SELECT min(id) FROM requests WHERE id < ? AND ended >= ?"
    kept_from = max(_one(db, query, limit, before) or math.inf, last + 1 - keep)
    if kept_from > first:
        db.execute("DELETE FROM requests WHERE id < ?", [min(kept_from, limit)])


def fold_names(db: sqlite3.Connection, keep: int) -> None:
    """Gives unlisted tenants' totals to OTHERS, in the oldest days, until few enough are left."""
    query = f"SELECT day FROM days WHERE {_UNLISTED} ORDER BY day DESC LIMIT 1 OFFSET ?"
    if not (newest := db.execute(query, [keep]).fetchone()):
        return
    folded = f"FROM days WHERE day <= ? AND {_UNLISTED}"
    sums = ", ".join(f"sum({column})" for column in _SUMS)
    db.execute(
        f"INSERT INTO days ({', '.join(_LINE)}) SELECT day, '{OTHERS}', model, objective, {sums}"
        f" {folded} GROUP BY day, model, objective {_ADDING}",
        newest,
    )
    db.execute(f"DELETE {folded}", newest)


def _one(db: sqlite3.Connection, query: str, *parameters: object) -> Any:
    return db.execute(query, parameters).fetchone()[0]


def _insert(db: sqlite3.Connection, into: str, rows: list[tuple[Any, ...]], then: str = "") -> None:
    """In runs of a power of two, so that only a few statements are ever compiled."""
    done = 0
    while left := len(rows) - done:
        run = rows[done : done + min(_LONGEST_RUN, 2 ** (left.bit_length() - 1))]
        marks = ",".join([f"({','.join('?' * len(run[0]))})"] * len(run))
        db.execute(f"INSERT INTO {into} VALUES {marks} {then}", [*chain.from_iterable(run)])
        done += len(run)


# MERGED salvage:
# MERGED Sets a corrupt file aside, and reads what it can of its totals.


_COLUMNS = ", ".join((*TotalsKey._fields, *Totals.__struct_fields__))
_TYPES = [str] * len(TotalsKey._fields) + [int] * len(Totals.__struct_fields__)


def set_aside(path: Path) -> Path:
    aside = Path(f"{path}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
    for suffix in ("-wal", "-shm", "-journal", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


def salvage(path: Path) -> tuple[dict[TotalsKey, Totals], set[str]]:
    """The totals, and the tenants that were listed."""
    found = _from_both_ends(path, f"SELECT {_COLUMNS} FROM days", TotalsKey._fields)
    totals = dict(as_line(row) for row in found if list(map(type, row)) == _TYPES)
    listed = _from_both_ends(path, "SELECT tenant FROM listed", ("tenant",))
    return totals, {name for (name,) in listed if isinstance(name, str)}


def _from_both_ends(path: Path, query: str, key: tuple[str, ...]) -> Iterator[Any]:
    """A scan stops at the first bad page, so one from each end loses only what lies between."""
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{column} {direction}" for column in key)
        with contextlib.suppress(sqlite3.Error), contextlib.closing(connect(path, "ro")) as db:
            db.execute("PRAGMA writable_schema = ON")  # or a truncated file is refused whole
            yield from db.execute(f"{query} ORDER BY {order}")
