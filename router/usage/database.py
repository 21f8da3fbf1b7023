"""The file usage.db: its format, how it is opened, and the SQL that reads and writes it.

The table `requests` has a row for each request, until retention drops it. `days` has the daily
totals, which are kept for good. `listed` has every tenant that the config has ever listed.
`receipts` has a copy of each recent row, whatever the retention. By it a request that is reported
twice is billed once, and a new Router learns what tenants have just used.

Many rows go in with one statement, and come out as one JSON text. That is because Python's sqlite3
gives up the GIL at each step, and beside a busy event loop may wait 5 ms each time to get it back.
"""

import contextlib
import math
import sqlite3
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple

from router.usage.billing import OTHERS, DailyTotals, Selection, Totals, TotalsKey, UsageRow

FILE_NAME = "usage.db"
VERSION = 1
LOCK_WAIT = 0.5  # seconds to wait for a file that another process has locked
BATCH_ROWS = 5000  # the most rows in one transaction, so that none takes long

_APPLICATION_ID = int.from_bytes(b"SLUI")
_MAX_ROWS_PER_INSERT = 256

RECEIPT_SECONDS = 900.0  # the least time for which a receipt is kept
# One is kept for longer if its gateway may yet return, or if its tokens may still be a debt under
# a `tokensPerMinute` as low as this.
_LONGEST_RECEIPT_SECONDS = 86_400.0
_LOW_TOKENS_PER_MINUTE = 1000

# Users keep these files. Any change to these tables needs a new VERSION, and a step up to it.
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
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""

# With these, a commit survives a loss of power. The write-ahead log needs a local disk: it does not
# work over NFS. `receipts` is no part of the version: a file may lack it, and a release ignore it.
_WRITER_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA journal_size_limit = 8388608;
CREATE TABLE IF NOT EXISTS receipts (
    request INTEGER PRIMARY KEY, expires REAL, row_id INTEGER, row TEXT
);
"""

_COLUMN_COUNT = UsageRow.__struct_fields__.index("id")
_REQUEST_COLUMNS = ", ".join(UsageRow.__struct_fields__[:_COLUMN_COUNT])
_SUM_FIELDS = Totals.__struct_fields__
_DAY_COLUMNS = ", ".join((*TotalsKey._fields, *_SUM_FIELDS))
_DAY_COLUMN_TYPES = [str] * len(TotalsKey._fields) + [int] * len(_SUM_FIELDS)
_ADD_ON_CONFLICT = "ON CONFLICT (day, tenant, model, objective) DO UPDATE SET " + ", ".join(
    f"{column} = {column} + excluded.{column}" for column in _SUM_FIELDS
)
_IS_UNLISTED = f"tenant NOT IN listed AND tenant != '{OTHERS}'"


class LedgerError(Exception):
    """The ledger's file cannot be used. The message says why."""


class CorruptLedger(LedgerError):
    """The ledger's file is damaged, or is no database at all."""


class StaleConnection(LedgerError):
    """The file is read-only or failing. A connection may stay so after the file has recovered."""


_ERROR_KINDS = {
    sqlite3.SQLITE_CORRUPT: CorruptLedger,
    sqlite3.SQLITE_NOTADB: CorruptLedger,
    sqlite3.SQLITE_READONLY: StaleConnection,
    sqlite3.SQLITE_CANTOPEN: StaleConnection,
    sqlite3.SQLITE_IOERR: StaleConnection,
}


def ledger_path(state_dir: str, app: str) -> Path:
    return Path(state_dir).expanduser() / app / FILE_NAME


def day_of(unix_time: float) -> date:
    """Return the UTC day of a moment. A request is billed to the day on which it ends."""
    return datetime.fromtimestamp(unix_time, UTC).date()


# Opening the file


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a ledger read-only. This is safe beside a running app, and after one that was killed."""
    with as_ledger_errors(path):
        if stat.S_ISDIR(path.stat().st_mode):
            raise LedgerError(f"{path} is a folder; name the {FILE_NAME} of an app")
        with contextlib.closing(_connect_to_read(path)) as db:
            if not _has_tables(db, path):
                raise LedgerError(f"{path} is empty")
            yield db


@contextlib.contextmanager
def reading_if_any(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a ledger read-only, or an empty one in memory if none could be created yet."""
    with as_ledger_errors(path):
        if path.exists() and path.stat().st_size:
            with reading(path) as db:
                yield db
        else:
            with contextlib.closing(sqlite3.connect(":memory:")) as db:
                db.executescript(_SCHEMA)
                yield db


def open_for_writing(path: Path, lock_wait: float) -> sqlite3.Connection:
    """Open a ledger to write to it, and create it if there is none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    # The format is checked read-only, since merely opening a file for writing may change it. The
    # exception is a first start that was killed: only a writer can roll its journal back.
    mode = "rw" if Path(f"{path}-journal").exists() else "ro"
    with contextlib.closing(_connect(path, mode, lock_wait)) as db:
        script = _WRITER_SETTINGS if _has_tables(db, path) else _SCHEMA + _WRITER_SETTINGS
    with contextlib.ExitStack() as on_error:
        db = on_error.enter_context(contextlib.closing(_connect(path, "rw", lock_wait)))
        db.executescript(script)
        on_error.pop_all()
    return db


@contextlib.contextmanager
def as_ledger_errors(path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and of the system into a `LedgerError` that names the file."""
    try:
        yield
    except sqlite3.Error as error:
        kind = _ERROR_KINDS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, LedgerError)
        raise kind(f"{path}: {error}") from error
    except OSError as error:
        raise LedgerError(f"{path}: {error.strerror}") from error


def _connect(path: Path, mode: str, lock_wait: float = LOCK_WAIT) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(address, timeout=lock_wait, uri=True, check_same_thread=False)


def _connect_to_read(path: Path) -> sqlite3.Connection:
    """Connect read-only, even in a folder that is full or read-only.

    SQLite cannot make its side files there. They are not needed if the log holds nothing.
    """
    db = _connect(path, "ro")
    try:
        db.execute("PRAGMA user_version")
    except sqlite3.Error:
        db.close()
        log = Path(f"{path}-wal")
        if Path(f"{path}-journal").exists() or (log.exists() and log.stat().st_size):
            raise
        return _connect(path, "ro&immutable=1")
    return db


def _has_tables(db: sqlite3.Connection, path: Path) -> bool:
    """Return whether the ledger is set up. Raises for another program's or a newer file."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID and (tables or application or version):
        raise LedgerError(f"{path} is a database, but not a usage ledger")
    if version > VERSION:
        raise LedgerError(
            f"{path} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade Sluice, or move the file away"
        )
    return bool(tables)


# Writing


def add_rows(db: sqlite3.Connection, rows: Sequence[UsageRow], now: float) -> None:
    """Insert rows, and the receipts of those that have an id."""
    numbered = list(enumerate(rows, _value(db, "SELECT ifnull(max(id), 0) + 1 FROM requests")))
    values = [(row_id, *astuple(row)[:_COLUMN_COUNT]) for row_id, row in numbered]
    _insert(db, f"requests (id, {_REQUEST_COLUMNS})", values)
    receipts = [
        (row.id, now + _receipt_seconds(row), row_id, msgspec.json.encode(row).decode())
        for row_id, row in numbered
        if row.id is not None
    ]
    _insert(db, "receipts", receipts)


def _receipt_seconds(row: UsageRow) -> float:
    if row.provisional:
        return _LONGEST_RECEIPT_SECONDS
    debt = 60 * (row.input_tokens + row.output_tokens) / _LOW_TOKENS_PER_MINUTE
    return min(max(debt, RECEIPT_SECONDS), _LONGEST_RECEIPT_SECONDS)


def remove_rows(db: sqlite3.Connection, rows: Iterable[UsageRow]) -> None:
    """Delete rows and their receipts. Retention may have dropped one, and its id been reused."""
    receipt = "FROM receipts WHERE request = ?"
    for row in rows:
        query = f"DELETE FROM requests WHERE ended = ? AND id = (SELECT row_id {receipt})"
        db.execute(query, [row.ended, row.id])
        db.execute(f"DELETE {receipt}", [row.id])


def drop_expired_receipts(db: sqlite3.Connection, now: float) -> None:
    db.execute("DELETE FROM receipts WHERE expires < ?", [now])


def add_totals(db: sqlite3.Connection, daily: Iterable[DailyTotals]) -> None:
    """Add to the daily totals that the file has already."""
    values = [(*key, *astuple(totals)) for key, totals in daily]
    _insert(db, f"days ({_DAY_COLUMNS})", values, _ADD_ON_CONFLICT)


def add_listed(db: sqlite3.Connection, tenants: Iterable[str]) -> None:
    """Mark tenants as listed for good, so that one that leaves the config can still be billed."""
    _insert(db, "listed", [(tenant,) for tenant in tenants], "ON CONFLICT DO NOTHING")


def drop_old_rows(db: sqlite3.Connection, ended_before: float, max_rows: float) -> None:
    """Delete the oldest requests, if they are too old or too many, up to two batches at a time.

    The totals do not change, since a request is added to them when it is first written.
    """
    first_id = _value(db, "SELECT min(id) FROM requests")
    if first_id is None:
        return
    last_id = _value(db, "SELECT max(id) FROM requests")
    stop_id = first_id + 2 * BATCH_ROWS
    query = "SELECT min(id) FROM requests WHERE id < ? AND ended >= ?"
    first_recent_id = _value(db, query, stop_id, ended_before) or math.inf
    first_kept_id = max(first_recent_id, last_id + 1 - max_rows)
    if first_kept_id > first_id:
        db.execute("DELETE FROM requests WHERE id < ?", [min(first_kept_id, stop_id)])


def merge_unlisted_totals(db: sqlite3.Connection, keep: int) -> None:
    """Merge unlisted tenants' totals into `OTHERS`, oldest day first, until at most `keep` stay."""
    query = f"SELECT day FROM days WHERE {_IS_UNLISTED} ORDER BY day DESC LIMIT 1 OFFSET ?"
    last_day = db.execute(query, [keep]).fetchone()
    if not last_day:
        return
    merged = f"FROM days WHERE day <= ? AND {_IS_UNLISTED}"
    sums = ", ".join(f"sum({column})" for column in _SUM_FIELDS)
    db.execute(
        f"INSERT INTO days ({_DAY_COLUMNS}) SELECT day, '{OTHERS}', model, objective, {sums}"
        f" {merged} GROUP BY day, model, objective {_ADD_ON_CONFLICT}",
        last_day,
    )
    db.execute(f"DELETE {merged}", last_day)


def _insert(
    db: sqlite3.Connection, into: str, rows: list[tuple[Any, ...]], on_conflict: str = ""
) -> None:
    """Insert rows in chunks of a power of two, so that only a few statements are ever compiled."""
    done = 0
    while left := len(rows) - done:
        size = min(_MAX_ROWS_PER_INSERT, 2 ** (left.bit_length() - 1))
        chunk = rows[done : done + size]
        marks = ",".join([f"({','.join('?' * len(chunk[0]))})"] * size)
        values = list(chain.from_iterable(chunk))
        db.execute(f"INSERT INTO {into} VALUES {marks} {on_conflict}", values)
        done += size


# Reading


def read_totals(db: sqlite3.Connection, selection: Selection) -> list[DailyTotals]:
    found = _value(
        db,
        f"SELECT json_group_array(json_array({_DAY_COLUMNS})) FROM days"
        " WHERE day BETWEEN ? AND ? AND tenant = ifnull(?, tenant) AND model = ifnull(?, model)",
        *(str(selection.since), str(selection.until), selection.tenant, selection.model),
    )
    return [_as_daily_totals(values) for values in msgspec.json.decode(found)]


def read_rows(db: sqlite3.Connection, start: float, end: float) -> Iterator[UsageRow]:
    """Return the requests that arrived from `start` up to `end`, in Unix time.

    They are fetched one at a time, which is too slow beside the Router's event loop.
    """
    query = f"SELECT {_REQUEST_COLUMNS} FROM requests WHERE ended - duration >= ?"
    return (UsageRow(*row) for row in db.execute(f"{query} AND ended - duration < ?", (start, end)))


def unlisted_tenants(db: sqlite3.Connection, day: str) -> set[str]:
    """Return the unlisted tenants that have totals under their own names on that day."""
    query = f"SELECT json_group_array(tenant) FROM days WHERE day = ? AND {_IS_UNLISTED}"
    return set(msgspec.json.decode(_value(db, query, day)))


def read_receipts(
    db: sqlite3.Connection, of: Iterable[UsageRow] | None = None
) -> dict[int, UsageRow]:
    """Return the rows that have receipts, by id: all, or those of the same requests as `of`."""
    if not _value(db, "SELECT count(*) FROM sqlite_master WHERE name = 'receipts'"):
        return {}
    query = "SELECT '{' || ifnull(group_concat('\"' || request || '\":' || row), '') || '}'"
    if of is None:
        found = _value(db, f"{query} FROM receipts")
    else:
        ids = msgspec.json.encode([row.id for row in of]).decode()
        chosen = "request IN (SELECT value FROM json_each(?))"
        found = _value(db, f"{query} FROM receipts WHERE {chosen}", ids)
    try:
        return msgspec.json.decode(found, type=dict[int, UsageRow])
    except msgspec.DecodeError as error:
        raise CorruptLedger(f"a receipt is damaged: {error}") from error


def rows_dropped_before(db: sqlite3.Connection) -> float | None:
    """Return the time before which requests are only in the totals, or None if none was dropped."""
    query = "SELECT (SELECT total(requests) FROM days) > (SELECT count(*) FROM requests)"
    if not _value(db, query):
        return None
    oldest = db.execute("SELECT ended FROM requests ORDER BY id LIMIT 1").fetchone()
    return float(oldest[0]) if oldest else time.time()


def _value(db: sqlite3.Connection, query: str, *parameters: object) -> Any:
    """Run a query that gives a single value, and return that."""
    return db.execute(query, parameters).fetchone()[0]


def _as_daily_totals(values: Sequence[Any]) -> DailyTotals:
    key_length = len(TotalsKey._fields)
    return TotalsKey(*values[:key_length]), Totals(*values[key_length:])


# Recovering from a corrupt file


def set_aside(path: Path) -> Path:
    """Rename a corrupt ledger, with SQLite's side files, and return its new path."""
    aside = Path(f"{path}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
    for suffix in ("-wal", "-shm", "-journal", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


def salvage(path: Path) -> tuple[dict[TotalsKey, Totals], set[str]]:
    """Return the daily totals and the listed tenants that can still be read from a corrupt file."""
    days = _scan_from_both_ends(path, f"SELECT {_DAY_COLUMNS} FROM days", TotalsKey._fields)
    sound = (values for values in days if list(map(type, values)) == _DAY_COLUMN_TYPES)
    totals = dict(map(_as_daily_totals, sound))
    listed = _scan_from_both_ends(path, "SELECT tenant FROM listed", ("tenant",))
    return totals, {name for (name,) in listed if isinstance(name, str)}


def _scan_from_both_ends(path: Path, query: str, key: tuple[str, ...]) -> Iterator[Any]:
    """Yield a query's rows in rising and then in falling order of `key`.

    A scan stops at the first bad page, so the two together lose only what lies between bad pages.
    """
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{column} {direction}" for column in key)
        with contextlib.suppress(sqlite3.Error), contextlib.closing(_connect(path, "ro")) as db:
            db.execute("PRAGMA writable_schema = ON")  # or a truncated file is refused whole
            yield from db.execute(f"{query} ORDER BY {order}")
