"""The file usage.db: how it is opened, and the SQL that reads and writes it.

The table `requests` has a row for each request, until retention drops it. `days` has the daily
totals, `key_days` has the part of them that each key used, and `gpu_days` has each model's GPU
time. Those are kept for good, as are the last use of each of the `keys`, and every tenant that the
config has ever `listed`. `receipts` has a copy of each recent row, whatever the retention. By it a
request that is reported twice is billed once, and a new Router learns what tenants have just used.

Several Routers may write to one file. Each only adds to what it finds, inside a transaction.

Many rows go in with one statement, and come out as one JSON text. That is because Python's sqlite3
gives up the GIL at each step, and beside a busy event loop may wait 5 ms each time to get it back.
"""

import contextlib
import fcntl
import math
import operator
import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, date, datetime
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple

from router.usage import formats
from router.usage.billing import (
    OTHERS,
    DailyTotals,
    Selection,
    Tariffs,
    Totals,
    TotalsKey,
    UsageRow,
    split_by_key,
    without_keys,
)
from router.usage.formats import VERSION

FILE_NAME = "usage.db"
LOCK_WAIT = 0.5  # seconds to wait for a file that another process has locked
BATCH_ROWS = 5000  # the most rows in one transaction, so that none takes long
SECONDS_PER_DAY = 86_400

_MAX_VALUES_PER_INSERT = 32_766  # SQLite's limit

RECEIPT_SECONDS = 900.0  # the least time for which a receipt is kept
# One is kept for longer if its gateway may yet return, or if its tokens may still be a debt under
# a `tokensPerMinute` as low as this.
_LONGEST_RECEIPT_SECONDS = 86_400.0
_LOW_TOKENS_PER_MINUTE = 1000

# With these, a commit survives a loss of power. The write-ahead log needs a local disk: it does not
# work over NFS. `receipts` is no part of the version: a file may lack it, and a release ignore it.
_WRITER_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA journal_size_limit = 8388608;
CREATE TABLE IF NOT EXISTS receipts (
    request INTEGER UNIQUE, expires REAL, row_id INTEGER, row TEXT
);
CREATE INDEX IF NOT EXISTS receipts_by_expiry ON receipts (expires);
"""

_REQUEST_FIELDS = [
    f for f in UsageRow.__struct_fields__ if f not in ("id", "priority", "provisional")
]
_REQUEST_COLUMNS = ", ".join(_REQUEST_FIELDS)
_request_values = operator.attrgetter(*_REQUEST_FIELDS)
_SUM_FIELDS = Totals.__struct_fields__
_SUMS = ", ".join(f"sum({column}) AS {column}" for column in _SUM_FIELDS)
_DAY_KEY = ("day", "tenant", "model", "objective")
_KEY_DAY_KEY = ("month", "tenant", "key", "model", "objective", "day")
_DAY_COLUMNS = ", ".join((*_DAY_KEY, *_SUM_FIELDS))
_KEY_DAY_COLUMNS = ", ".join((*TotalsKey._fields, *_SUM_FIELDS))
_ADD = ", ".join(f"{column} = {column} + excluded.{column}" for column in _SUM_FIELDS)
_ADD_TO_DAY = f"ON CONFLICT ({', '.join(_DAY_KEY)}) DO UPDATE SET {_ADD}"
_ADD_TO_KEY_DAY = f"ON CONFLICT ({', '.join(_KEY_DAY_KEY)}) DO UPDATE SET {_ADD}"
_IS_UNLISTED = f"tenant NOT IN listed AND tenant != '{OTHERS}'"


class GpuSpan(NamedTuple):
    """A model has held this many GPUs from `start` to `end`, in Unix time within one UTC day."""

    model: str
    gpus: float
    start: float
    end: float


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
def reading(path: Path, tariffs: Tariffs | None = None) -> Iterator[sqlite3.Connection]:
    """Open a ledger read-only. This is safe beside a running app, and after one that was killed.

    A file of format 1 is not changed, but is shown as it would be in format 2.
    """
    with as_ledger_errors(path):
        if stat.S_ISDIR(path.stat().st_mode):
            raise LedgerError(f"{path} is a folder; name the {FILE_NAME} of an app")
        with contextlib.closing(_connect_to_read(path)) as db:
            version = _version(db, path)
            if not version:
                raise LedgerError(f"{path} is empty")
            if version == 1:
                formats.show_as_format_2(db, tariffs or {})
            yield db


@contextlib.contextmanager
def reading_if_any(path: Path, tariffs: Tariffs) -> Iterator[sqlite3.Connection]:
    """Open a ledger read-only, or an empty one in memory if none could be created yet."""
    with as_ledger_errors(path):
        if path.exists() and path.stat().st_size:
            with reading(path, tariffs) as db:
                yield db
        else:
            with contextlib.closing(sqlite3.connect(":memory:")) as db:
                _upgrade(db, path, tariffs)
                yield db


def open_for_writing(path: Path, lock_wait: float, tariffs: Tariffs) -> sqlite3.Connection:
    """Open a ledger to write to it. Create it if there is none, and upgrade it if it is old."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _alone_in_folder(path), contextlib.ExitStack() as on_error:
        if not path.exists():
            path.touch(mode=0o600)
        # The format is checked read-only, since merely opening a file for writing may change it.
        # The exception is a start that was killed: only a writer can roll its journal back.
        mode = "rw" if Path(f"{path}-journal").exists() else "ro"
        with contextlib.closing(_connect(path, mode, lock_wait)) as db:
            version = _version(db, path)
        db = on_error.enter_context(contextlib.closing(_connect(path, "rw", lock_wait)))
        if not version:
            db.execute("PRAGMA auto_vacuum = FULL")
        if version < VERSION:
            _upgrade(db, path, tariffs)
        db.executescript(_WRITER_SETTINGS)
        on_error.pop_all()
    return db


@contextlib.contextmanager
def _alone_in_folder(path: Path) -> Iterator[None]:
    """Keep other Routers from creating, upgrading or renaming the file at the same time."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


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


def _version(db: sqlite3.Connection, path: Path) -> int:
    """Return the ledger's format, or 0 if it is empty. Raises for another program's or a newer."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != formats.APPLICATION_ID and (tables or application or version):
        raise LedgerError(f"{path} is a database, but not a usage ledger")
    if version > VERSION:
        raise LedgerError(
            f"{path} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade Sluice, or move the file away"
        )
    return version if tables else 0


def _upgrade(db: sqlite3.Connection, path: Path, tariffs: Tariffs) -> None:
    """Bring the file to the current format in one transaction, so that a kill changes nothing."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        formats.step_up(db, _version(db, path), tariffs)


# Writing


def data_version(db: sqlite3.Connection) -> int:
    """Return a number that changes whenever another connection has written."""
    return int(_value(db, "PRAGMA data_version"))


def in_turn(db: sqlite3.Connection, write: Callable[[sqlite3.Connection], None]) -> None:
    """Repeat a write that finds the file locked, for as long as others are getting theirs done."""
    while True:
        before = data_version(db)
        try:
            return write(db)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or data_version(db) == before:
                raise


def add_rows(db: sqlite3.Connection, rows: Sequence[UsageRow], now: float) -> None:
    """Insert rows and the receipts of those that have an id, and note their keys' use."""
    numbered = list(enumerate(rows, _value(db, "SELECT ifnull(max(id), 0) + 1 FROM requests")))
    values = [(row_id, *_request_values(row)) for row_id, row in numbered]
    _insert(db, f"requests (id, {_REQUEST_COLUMNS})", values)
    receipts = [
        (row.id, now + _receipt_seconds(row), row_id, msgspec.json.encode(row).decode())
        for row_id, row in numbered
        if row.id is not None
    ]
    _insert(db, "receipts", receipts)
    add_last_uses(db, [(row.tenant, row.key, row.ended) for row in rows if row.key])


def add_last_uses(db: sqlite3.Connection, uses: list[tuple[str, str, float]]) -> None:
    latest = (
        "ON CONFLICT (tenant, key) DO UPDATE SET last_used = max(last_used, excluded.last_used)"
    )
    _insert(db, "keys", uses, latest)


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
    """Delete up to two batches of them."""
    expired = "SELECT rowid FROM receipts WHERE expires < ? LIMIT ?"
    db.execute(f"DELETE FROM receipts WHERE rowid IN ({expired})", [now, 2 * BATCH_ROWS])


def add_totals(db: sqlite3.Connection, daily: list[DailyTotals]) -> None:
    """Add to the daily totals that the file has already."""
    whole = [(*line[: len(_DAY_KEY)], *astuple(totals)) for line, totals in without_keys(daily)]
    _insert(db, f"days ({_DAY_COLUMNS})", whole, _ADD_TO_DAY)
    keyed = [(line.month, *line, *astuple(totals)) for line, totals in daily if line.key]
    _insert(db, f"key_days (month, {_KEY_DAY_COLUMNS})", keyed, _ADD_TO_KEY_DAY)


def add_gpu_time(db: sqlite3.Connection, spans: Iterable[GpuSpan]) -> None:
    """Count the part of each span that comes after what is counted, whichever Router did that."""
    db.executemany(
        "INSERT INTO gpu_days VALUES (:day, :model, :gpus * (:end - :start), :end)"
        " ON CONFLICT (day, model) DO UPDATE SET until = :end,"
        " gpu_seconds = gpu_seconds + :gpus * (:end - max(:start, until)) WHERE until < :end",
        [span._asdict() | {"day": str(day_of(span.start))} for span in spans],
    )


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
    db.execute(
        f"INSERT INTO days ({_DAY_COLUMNS}) SELECT day, '{OTHERS}', model, objective, {_SUMS}"
        f" {merged} GROUP BY day, model, objective {_ADD_TO_DAY}",
        last_day,
    )
    db.execute(f"DELETE {merged}", last_day)


def _insert(
    db: sqlite3.Connection, into: str, rows: list[tuple[Any, ...]], on_conflict: str = ""
) -> None:
    """Insert rows in chunks of a power of two, so that only a few statements are ever compiled."""
    done = 0
    while left := len(rows) - done:
        size = 2 ** (min(left, _MAX_VALUES_PER_INSERT // len(rows[0])).bit_length() - 1)
        chunk = rows[done : done + size]
        marks = ",".join([f"({','.join('?' * len(chunk[0]))})"] * size)
        values = list(chain.from_iterable(chunk))
        db.execute(f"INSERT INTO {into} VALUES {marks} {on_conflict}", values)
        done += size


# Reading


def read_totals(db: sqlite3.Connection, selection: Selection) -> list[DailyTotals]:
    """Return lines that add up to the selected totals. Some may repeat a key, or be negative."""
    since, until = str(selection.since), str(selection.until)
    values = {"tenant": selection.tenant, "model": selection.model, "key": selection.key}
    chosen = " ".join(f"AND {name} = :{name}" for name in values if values[name] is not None)
    values |= {"since": since, "until": until, "daily": str(selection.keys_daily_from)}

    def lines(source: str, key: str = "key") -> list[DailyTotals]:
        columns = ", ".join((*_DAY_KEY, key, *_SUM_FIELDS))
        query = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        found = db.execute(query, values).fetchone()[0]
        return [_as_daily_totals(each) for each in msgspec.json.decode(found)]

    within = f"WHERE day BETWEEN :since AND :until {chosen}"
    keyed = f"key_days {within} AND month BETWEEN substr(:since, 1, 7) AND substr(:until, 1, 7)"
    if selection.key is not None:
        return lines(keyed)
    whole = lines(f"days {within}", key="''")
    if selection.keys_daily_from is None:
        return whole
    names = "tenant, key, model, objective"
    monthly = f"SELECT min(day) AS day, {names}, {_SUMS} FROM {keyed} AND day < :daily"
    by_key = lines(f"({monthly} GROUP BY month, {names})")
    if selection.keys_daily_from < date.max:
        by_key += lines(f"{keyed} AND day >= :daily")
    return split_by_key(whole, by_key)


def gpus_counted_until(db: sqlite3.Connection, since: float) -> dict[str, float]:
    """Return the time up to which each model's GPUs are counted, if that is after `since`."""
    query = "SELECT model, max(until) FROM gpu_days WHERE day >= ? AND until > ? GROUP BY model"
    return dict(db.execute(query, [str(day_of(since)), since]))


def read_last_uses(db: sqlite3.Connection, tenant: str | None) -> dict[tuple[str, str], float]:
    query = "SELECT json_group_array(json_array(tenant, key, last_used)) FROM keys"
    found = _value(db, f"{query} WHERE tenant = ifnull(?, tenant)", tenant)
    return {(tenant, key): at for tenant, key, at in msgspec.json.decode(found)}


def count_keyless(db: sqlite3.Connection, since: float) -> dict[str, int]:
    """Return how many requests each tenant has sent over HTTP with no key since a Unix time."""
    found = _value(
        db,
        "SELECT json_group_object(tenant, sent) FROM (SELECT tenant, count(*) AS sent FROM requests"
        " WHERE ended >= ? AND key IS NULL AND NOT in_cluster GROUP BY tenant)",
        since,
    )
    return msgspec.json.decode(found, type=dict[str, int])


def read_rows(db: sqlite3.Connection, start: float, end: float) -> Iterator[UsageRow]:
    """Return the requests that arrived from `start` up to `end`, in Unix time.

    They are fetched one at a time, which is too slow beside the Router's event loop.
    """
    query = f"SELECT {_REQUEST_COLUMNS} FROM requests WHERE ended - duration >= ?"
    rows = db.execute(f"{query} AND ended - duration < ?", (start, end))
    return (UsageRow(**dict(zip(_REQUEST_FIELDS, row, strict=True))) for row in rows)


def unlisted_tenants(db: sqlite3.Connection, day: str) -> set[str]:
    """Return the unlisted tenants that have totals under their own names on that day."""
    query = f"SELECT json_group_array(tenant) FROM days WHERE day = ? AND {_IS_UNLISTED}"
    return set(msgspec.json.decode(_value(db, query, day)))


def read_receipts(db: sqlite3.Connection, of: Iterable[UsageRow]) -> dict[int, UsageRow]:
    """Return, by id, the rows that have been billed for the same requests as these."""
    ids = msgspec.json.encode([row.id for row in of]).decode()
    return _receipts(db, "WHERE request IN (SELECT value FROM json_each(?))", ids)


def read_latest_receipts(db: sqlite3.Connection, most: int) -> dict[int, UsageRow]:
    return _receipts(db, "ORDER BY rowid DESC LIMIT ?", most)


def _receipts(db: sqlite3.Connection, choice: str, parameter: object) -> dict[int, UsageRow]:
    if not _value(db, "SELECT count(*) FROM sqlite_master WHERE name = 'receipts'"):
        return {}
    query = "SELECT '{' || ifnull(group_concat('\"' || request || '\":' || row), '') || '}'"
    found = _value(db, f"{query} FROM (SELECT request, row FROM receipts {choice})", parameter)
    try:
        return msgspec.json.decode(found, type=dict[int, UsageRow])
    except msgspec.DecodeError as error:
        raise CorruptLedger(f"a receipt is damaged: {error}") from error


def without_billed_lines(
    db: sqlite3.Connection, rows: list[UsageRow], now: float
) -> list[UsageRow]:
    """Leave out the lines of batches that have a row, and are too old to be sure of a receipt.

    A runner that was dead for that long sends its last few again, so this scan is rare.
    """
    late = [row.request_id for row in rows if row.batch and row.ended < now - RECEIPT_SECONDS]
    if not late:
        return rows
    found = _value(
        db,
        "SELECT json_group_array(request_id) FROM requests"
        " WHERE batch IS NOT NULL AND request_id IN (SELECT value FROM json_each(?))",
        msgspec.json.encode(late).decode(),
    )
    billed = set(msgspec.json.decode(found))
    return [row for row in rows if not (row.batch and row.request_id in billed)]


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


def identity_of(path: Path) -> tuple[int, int] | None:
    """Return what tells the file that is at a path from any that takes its place."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino


def set_aside(path: Path, corrupt: tuple[int, int] | None) -> Path | None:
    """Rename a corrupt ledger, with SQLite's side files, and return its new path.

    Returns None if the file with that identity has gone: another Router has set it aside.
    """
    aside = Path(f"{path}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
    with _alone_in_folder(path):
        if identity_of(path) != corrupt:
            return None
        for suffix in ("-wal", "-shm", "-journal", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


class Salvage(NamedTuple):
    """All that is kept for good, as far as it can still be read from a corrupt file."""

    totals: list[DailyTotals]
    listed: set[str]
    last_uses: list[tuple[str, str, float]]
    gpu_spans: list[GpuSpan]


def salvage(path: Path, tariffs: Tariffs) -> Salvage:
    def sound(query: str, key: tuple[str, ...], *types: type) -> list[Any]:
        rows = _scan_from_both_ends(path, query, key)
        return list(dict.fromkeys(row for row in rows if tuple(map(type, row)) == types))

    line = (*[str] * len(TotalsKey._fields), *[int] * len(_SUM_FIELDS))
    of_format_1 = ", ".join((*_DAY_KEY, "''", *_SUM_FIELDS[:-2]))
    days = sound(f"SELECT {of_format_1}, weighted_tokens, cost_nanos FROM days", _DAY_KEY, *line)
    old = f"SELECT {of_format_1}, {formats.weighted_sql('days', tariffs)}, 0 FROM days"
    whole = dict(map(_as_daily_totals, days or sound(old, _DAY_KEY, *line)))
    key_days = sound(f"SELECT {_KEY_DAY_COLUMNS} FROM key_days", _KEY_DAY_KEY, *line)
    keyed = list(map(_as_daily_totals, key_days))
    whole = dict(without_keys(keyed)) | whole  # its keys' lines stand in for a day that is lost
    gpu_spans = []
    gpu_days = sound(
        "SELECT model, gpu_seconds, until FROM gpu_days", ("day", "model"), str, float, float
    )
    for model, seconds, until in gpu_days:
        length = until % SECONDS_PER_DAY or SECONDS_PER_DAY
        gpu_spans.append(GpuSpan(model, seconds / length, until - length, until))
    return Salvage(
        split_by_key(list(whole.items()), keyed),
        {name for (name,) in sound("SELECT tenant FROM listed", ("tenant",), str)},
        sound("SELECT * FROM keys", ("tenant", "key"), str, str, float),
        gpu_spans,
    )


def _scan_from_both_ends(path: Path, query: str, key: tuple[str, ...]) -> Iterator[Any]:
    """Yield a query's rows in rising and then in falling order of `key`.

    A scan stops at the first bad page, so the two together lose only what lies between bad pages.
    """
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{column} {direction}" for column in key)
        with contextlib.suppress(sqlite3.Error), contextlib.closing(_connect(path, "ro")) as db:
            db.execute("PRAGMA writable_schema = ON")  # or a truncated file is refused whole
            yield from db.execute(f"{query} ORDER BY {order}")
