"""The usage ledger as the Router uses it. A request is billed by `UsageLedger.record`.

Serving never waits for the disk, and never stops for it. A row takes three steps:

1. `UsageLedger.record` appends it to an inbox, on the event loop.
2. The ledger's thread moves it to the `_Backlog`, where it stays while the file cannot be written.
3. The `_Store` writes it, and adds it to its day's totals, in one transaction.

Its gateway keeps a request's record until `UsageLedger.stored` covers it, and sends it again to a
new Router until then. The file's receipts say whether it has been billed already.
"""

import contextlib
import itertools
import logging
import math
import sqlite3
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Raw
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.config.routing import Retention
from router.flow.config import DEFAULT_TARIFF, Tariff
from router.usage import database
from router.usage.billing import (
    OTHERS,
    Correction,
    DailyTotals,
    Selection,
    Tariffs,
    Totals,
    TotalsKey,
    UsageRow,
    reconcile,
    without_keys,
)
from router.usage.database import (
    BATCH_ROWS,
    LOCK_WAIT,
    RECEIPT_SECONDS,
    SECONDS_PER_DAY,
    CorruptLedger,
    LedgerError,
    StaleConnection,
    day_of,
)
from router.usage.gpu_time import GpuMeter
from router.usage.report import UsageQuery

logger = logging.getLogger("sluice")

WRITE_INTERVAL = 0.4  # with the write itself, well within the second that a power cut may lose
RETRY_INTERVAL = 1.0
UPKEEP_INTERVAL = 60.0
CLOSE_WAIT = 5.0

_T = TypeVar("_T")


@dataclass(frozen=True)
class LedgerCaps:
    """The caps that keep the ledger small, in memory and on disk.

    An unlisted tenant is one that the config has never named. Where there are no keys, callers can
    make up any number of them, so those beyond the caps are billed together as `OTHERS`.
    """

    waiting_rows: int = 100_000  # in the inbox, and again in the backlog
    unlisted_tenants_per_day: int = 5000
    unlisted_totals: int = 100_000  # lines of the `days` table, over all days
    recent_rows: int = 50_000  # that a new Router reads before it dispatches


DEFAULT_CAPS = LedgerCaps()


class Extract(NamedTuple):
    """What the ledger has billed at one moment, whether it is written or not."""

    totals: list[DailyTotals]  # a key may come more than once
    recent: dict[int, UsageRow]  # by id
    recent_seconds: float = RECEIPT_SECONDS  # `recent` has every row that ended this lately


class UsageLedger(Collector):
    """Bills requests into usage.db from a thread of its own, and answers queries for totals.

    `flush`, `close` and the queries wait for the disk, so keep them off the event loop.
    `clock` gives Unix time.
    """

    def __init__(
        self,
        path: Path,
        *,
        clock: Callable[[], float] = time.time,
        lock_wait: float = LOCK_WAIT,
        upkeep_interval: float = UPKEEP_INTERVAL,
        caps: LedgerCaps = DEFAULT_CAPS,
    ) -> None:
        self.problem: str | None = None  # why the file is not being written
        self.recorded = 0  # the rows that it has taken
        self.stored = 0  # how many of the first of those would outlast a power cut
        self._store = _Store(path, clock, lock_wait, upkeep_interval, caps)
        self._inbox: deque[UsageRow] = deque()
        self._inbox_capacity = caps.waiting_rows
        self._lost_requests = 0
        self._taken_from_inbox = 0
        self._copies: dict[object, list[UsageRow]] = {}
        # One value, so that the thread never sees half of a new config.
        self._config: tuple[Retention | None, frozenset[str], Tariffs] = None, frozenset(), {}
        self._store_lock = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="usage-ledger", daemon=True)

    def record(self, row: UsageRow) -> None:
        """Price a request that has ended, and leave it for the thread to write."""
        row.price(self._config[2].get(row.model, DEFAULT_TARIFF))
        if len(self._inbox) < self._inbox_capacity:
            self._inbox.append(row)
            self.recorded += 1
            for rows in self._copies.values():
                rows.append(row)
        else:  # only if the disk hangs, and the thread with it
            self._lost_requests += 1
            self.problem = f"{self._store.path}: the disk does not answer"

    @contextlib.contextmanager
    def copying(self) -> Iterator[list[UsageRow]]:
        """Give a list that gets each row that is recorded inside the block."""
        key = object()
        self._copies[key] = []
        try:
            yield self._copies[key]
        finally:
            del self._copies[key]

    def configure(
        self, retention: Retention, listed: Iterable[str], tariffs: Tariffs | None = None
    ) -> None:
        """Set how long rows are kept, the tenants that always keep their names, and the prices.

        Call it before `start`, since an upgrade of the file weighs its old totals by `tariffs`. A
        model that has left the config keeps its last tariff, for the requests that it finishes.
        """
        self._config = (
            retention,
            frozenset({"default", *listed}),
            {**self._config[2], **(tariffs or {})},
        )

    def hold_gpus(self, gpus: Mapping[str, float]) -> None:
        """Count each model as holding this many GPUs from now on."""
        self._store.gpu_meter.hold(gpus)

    @property
    def is_whole(self) -> bool:
        """Whether it has all that was billed since it started, so that its totals are the truth."""
        return not (self.problem or self._lost_requests or self._store.was_replaced)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Have the thread write once more and close the file. Waits for up to `CLOSE_WAIT`."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(CLOSE_WAIT)
        else:
            self._close_file()

    def flush(self) -> None:
        """Write every recorded row now. A failure is kept in `problem`, and the rows wait."""
        with self._store_lock:
            self._take_inbox()
            self._store.gpu_meter.read(at_once=self._closing.is_set())
            try:
                self._write()
            except LedgerError as error:
                self._set_problem(str(error))
            else:
                self._set_problem(None)
            if not (self._store.backlog.rows or self._store.backlog.totals):
                self.stored = self._taken_from_inbox

    def daily_totals(self, selection: Selection) -> list[DailyTotals]:
        """Return the selected totals of every recorded request, whether it is written or not.

        Like each query, it raises `LedgerError` if the file cannot be read.
        """
        return self.extract(selection, with_recent=False).totals

    def extract(self, selection: Selection, with_recent: bool) -> Extract:
        """Return what `daily_totals` does and, if asked, the latest rows."""
        return self._read(lambda db: self._store.extract(db, selection, with_recent))

    def report(self, query: UsageQuery) -> dict[str, Raw]:
        """Answer a query for usage, on a connection of its own, so that writing goes on."""

        def answer(db: sqlite3.Connection) -> dict[str, Raw]:
            with db:
                with self._store_lock:
                    unwritten = self._store.begin_to_read(db)
                return query.report(db, unwritten.totals)

        self.flush()
        try:
            with database.reading_if_any(self._store.path, self._store.tariffs) as db:
                return answer(db)
        except CorruptLedger:  # the store sets the file aside, and keeps what can be saved
            return self._read(answer)

    def last_uses(self, tenant: str | None = None) -> dict[tuple[str, str], float]:
        """Return the Unix time at which each key's latest request ended, by tenant and key."""
        return self._read(lambda db: database.read_last_uses(db, tenant))

    def keyless_callers(self, since: float) -> dict[str, int]:
        """Return how many requests each tenant has sent with no key since a Unix time."""
        return self._read(lambda db: database.count_keyless(db, since))

    def _read(self, query: Callable[[sqlite3.Connection], _T]) -> _T:
        self.flush()
        with self._store_lock:
            return self._store.read(query)

    def status(self) -> dict[str, Any]:
        """Return the `usage` section of `/admin/status`."""
        store = self._store
        return {
            "file": str(store.path),
            "problem": self.problem,
            "unwritten": len(self._inbox) + len(store.backlog.rows),
            "droppedRows": store.backlog.dropped_rows,
            "lostRequests": self._lost_requests,
            "corruptFiles": [str(path) for path in store.corrupt_files],
        }

    def collect(self) -> Iterator[Metric]:
        """Yield the ledger's Prometheus metrics."""
        status = self.status()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "failing", "1 while it cannot be written.", bool(self.problem)),
            (gauge, "unwritten", "Rows waiting in memory.", status["unwritten"]),
            (counter, "dropped_rows", "Requests kept only in the totals.", status["droppedRows"]),
            (counter, "lost_requests", "Requests not recorded at all.", status["lostRequests"]),
            (counter, "corrupt_files", "Files set aside.", len(status["corruptFiles"])),
        ):
            yield kind(f"sluice_usage_ledger_{name}", meaning, value=value)

    def _run(self) -> None:
        self._flush_without_raising()
        while not self._closing.wait(RETRY_INTERVAL if self.problem else WRITE_INTERVAL):
            self._flush_without_raising()
        self._flush_without_raising()
        self._close_file()
        if unwritten := self.status()["unwritten"]:
            logger.error("The usage ledger closed with %d requests unwritten.", unwritten)

    def _flush_without_raising(self) -> None:
        try:
            self.flush()
        except Exception as error:
            self._set_problem(repr(error))

    def _close_file(self) -> None:
        with self._store_lock:
            self._store.close()

    def _take_inbox(self) -> None:
        """Hand the latest config and the recorded rows over to the store."""
        backlog = self._store.backlog
        self._store.retention, listed, self._store.tariffs = self._config
        backlog.listed |= listed
        for _ in range(len(self._inbox)):
            backlog.add(self._inbox.popleft())
            self._taken_from_inbox += 1

    def _write(self) -> None:
        try:
            self._store.write()
        except CorruptLedger:  # the file has been set aside, so this writes to a new one
            self._store.write()

    def _set_problem(self, problem: str | None) -> None:
        """Keep why the file cannot be written, and log it if that has changed."""
        if problem and problem != self.problem:
            logger.error("The usage ledger cannot be written, and serving goes on: %s", problem)
        elif self.problem and not problem:
            logger.info("The usage ledger is being written again.")
        self.problem = problem


def joined_status(each: list[dict[str, Any]]) -> dict[str, Any]:
    """Join the `UsageLedger.status` of several Routers, which share one file."""
    counts = ("unwritten", "droppedRows", "lostRequests")
    return each[0] | {
        "problem": next((own["problem"] for own in each if own["problem"]), None),
        **{name: sum(own[name] for own in each) for name in counts},
        "corruptFiles": [path for own in each for path in own["corruptFiles"]],
    }


class _Backlog:
    """The usage that has not reached the file yet. It stays small however long an outage lasts.

    Past its cap, the oldest row is dropped. That row is first added to `totals`, so that it is
    still billed.
    """

    def __init__(self, caps: LedgerCaps) -> None:
        self.rows: deque[UsageRow] = deque()
        # Of requests that have no row: those dropped here, and those salvaged from a corrupt file.
        self.totals: defaultdict[TotalsKey, Totals] = defaultdict(Totals)
        self.last_uses: list[tuple[str, str, float]] = []  # salvaged too
        self.dropped_rows = 0
        self.listed: frozenset[str] = frozenset()
        self._caps = caps
        self._recent_days: dict[float, tuple[str, set[str]]] = {}  # by days since 1970

    def add(self, row: UsageRow) -> None:
        self.rows.append(row)
        if len(self.rows) > self._caps.waiting_rows:
            self.dropped_rows += 1
            self._add_up([self.rows.popleft()], self.totals)

    def totals_with(self, correction: Correction) -> list[DailyTotals]:
        """Return a copy of `totals` with this correction made. Some may be negative."""
        totals = defaultdict(Totals, {key: copy(sums) for key, sums in self.totals.items()})
        self._add_up(correction.added, totals)
        taken_back = defaultdict[TotalsKey, Totals](Totals)
        self._add_up(correction.replaced, taken_back)
        for key, sums in taken_back.items():
            totals[key] -= sums
        return list(totals.items())

    def note_unlisted(self, now: float, unlisted_today: set[str]) -> None:
        """Take note of the unlisted tenants that the file has billed by name today."""
        _, named = self._day_at(now)
        named.update(unlisted_today)

    def _add_up(self, rows: Iterable[UsageRow], totals: defaultdict[TotalsKey, Totals]) -> None:
        for row in rows:
            day, named = self._day_at(row.ended)
            tenant = self._billed_name(row.tenant, named)
            totals[TotalsKey(day, tenant, row.model, row.objective, row.key or "")].add_request(row)

    def _day_at(self, unix_time: float) -> tuple[str, set[str]]:
        """Return a moment's UTC day, and the unlisted tenants billed by name on that day.

        Only two days are remembered, which covers the rows that come on both sides of midnight.
        """
        number = unix_time // SECONDS_PER_DAY
        if number not in self._recent_days:
            self._recent_days = dict(list(self._recent_days.items())[-1:])
            self._recent_days[number] = str(day_of(number * SECONDS_PER_DAY)), set()
        return self._recent_days[number]

    def _billed_name(self, tenant: str, named: set[str]) -> str:
        """Return the name that a tenant is billed under: its own, or `OTHERS` past the day's cap.

        The first to come keep their names, so that a name's totals always cover its whole day.
        """
        if tenant in self.listed:
            return tenant
        if len(named) < self._caps.unlisted_tenants_per_day:
            named.add(tenant)
        return tenant if tenant in named else OTHERS


class _Store:
    """Moves the backlog into the file, and keeps the file small and sound. Not thread-safe."""

    def __init__(
        self,
        path: Path,
        clock: Callable[[], float],
        lock_wait: float,
        upkeep_interval: float,
        caps: LedgerCaps,
    ) -> None:
        self.path = path
        self.backlog = _Backlog(caps)
        self.retention: Retention | None = None  # nothing is dropped before the config is known
        self.tariffs: Tariffs = {}
        self.gpu_meter = GpuMeter(clock)
        self.corrupt_files: list[Path] = []
        self.was_replaced = False  # the file that it first opened has gone
        self._clock = clock
        self._lock_wait = lock_wait
        self._upkeep_interval = upkeep_interval
        self._caps = caps
        self._db: sqlite3.Connection | None = None
        self._opened_file: tuple[int, int] | None = None
        self._listed_in_file: frozenset[str] = frozenset()
        self._seen_data_version: int | None = None
        self._upkeep_due = -math.inf
        self._started = clock()

    def write(self) -> None:
        """Write the whole backlog, and then do the upkeep if it is due."""
        with self._file() as db:
            database.in_turn(db, self._write_all)

    def _write_all(self, db: sqlite3.Connection) -> None:
        backlog = self.backlog
        if self._listed_in_file != backlog.listed:
            with db:
                database.add_listed(db, backlog.listed)
            self._listed_in_file = backlog.listed
        while backlog.rows or backlog.totals:
            self._write_batch(db)
        self.gpu_meter.write(db)
        if self.retention and time.monotonic() >= self._upkeep_due:
            self._upkeep(db)

    def read(self, query: Callable[[sqlite3.Connection], _T]) -> _T:
        """Run a query on the file, even if that cannot be written."""
        try:
            with self._file() as db:
                return query(db)
        except LedgerError:  # a corrupt file has been set aside, and its totals are in the backlog
            with database.reading_if_any(self.path, self.tariffs) as db:
                return query(db)

    def begin_to_read(self, db: sqlite3.Connection) -> Extract:
        """Fix the moment that a connection reads at, and return what the backlog adds to that."""
        db.execute("BEGIN")
        billed = self._weighed(database.read_receipts(db, self.backlog.rows))
        self._note_unlisted(db)
        correction = reconcile(self.backlog.rows, billed)
        added = {row.id: row for row in correction.added if row.id is not None}
        return Extract(self.backlog.totals_with(correction), billed | added)

    def extract(self, db: sqlite3.Connection, selection: Selection, with_recent: bool) -> Extract:
        """Return what the file and the backlog hold together."""
        with db:
            unwritten = self.begin_to_read(db)
            totals = database.read_totals(db, selection)
            latest = database.read_latest_receipts(db, self._caps.recent_rows if with_recent else 0)
        totals += [each for each in unwritten.totals if each[0] in selection]
        if not with_recent:
            return Extract(totals, {})
        recent = self._weighed(latest) | unwritten.recent
        if len(latest) < self._caps.recent_rows:
            return Extract(totals, recent)
        # Rows are billed nearly in the order of their ends, so the earliest few do not count.
        since = sorted(row.ended for row in latest.values())[len(latest) // 100]
        return Extract(totals, recent, min(self._clock() - since, RECEIPT_SECONDS))

    def _weighed(self, receipts: dict[int, UsageRow]) -> dict[int, UsageRow]:
        for row in receipts.values():
            if row.weighted_tokens is None:  # it is of format 1, which had no prices
                row.price(Tariff(self.tariffs.get(row.model, DEFAULT_TARIFF).weights))
        return receipts

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _write_batch(self, db: sqlite3.Connection) -> None:
        """Write the oldest rows, with their totals. They leave the backlog only once committed."""
        backlog = self.backlog
        batch = list(itertools.islice(backlog.rows, BATCH_ROWS))
        with db:
            db.execute("BEGIN IMMEDIATE")  # so that no other Router writes after we have looked
            self._catch_up_with_file(db)
            new = database.without_billed_lines(db, batch, self._clock())
            correction = reconcile(new, self._weighed(database.read_receipts(db, new)))
            database.add_totals(db, backlog.totals_with(correction))
            database.remove_rows(db, correction.replaced)
            database.add_rows(db, correction.added, self._clock())
            database.add_last_uses(db, backlog.last_uses)
            self._drop_old_rows(db)
        backlog.totals.clear()
        backlog.last_uses.clear()
        for _ in batch:
            backlog.rows.popleft()

    def _catch_up_with_file(self, db: sqlite3.Connection) -> None:
        """Tell the backlog what other Routers have written."""
        if (version := database.data_version(db)) != self._seen_data_version:
            self._note_unlisted(db)
            self._seen_data_version = version

    def _note_unlisted(self, db: sqlite3.Connection) -> None:
        now = self._clock()
        self.backlog.note_unlisted(now, database.unlisted_tenants(db, str(day_of(now))))

    def _drop_old_rows(self, db: sqlite3.Connection) -> None:
        if self.retention:
            ended_before = self._clock() - self.retention.keep_days * SECONDS_PER_DAY
            database.drop_old_rows(db, ended_before, self.retention.max_rows)
        # However long there was no Router, gateways get time to send their records again.
        if self._clock() - self._started > RECEIPT_SECONDS:
            database.drop_expired_receipts(db, self._clock())

    def _upkeep(self, db: sqlite3.Connection) -> None:
        """Shrink the file to its caps and its retention, and checkpoint the write-ahead log."""
        db.execute("PRAGMA shrink_memory")  # or cached pages would hide damage on the disk
        changes_before = db.total_changes
        with db:
            database.merge_unlisted_totals(db, self._caps.unlisted_totals)
            self._drop_old_rows(db)
        db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        more_to_drop = db.total_changes - changes_before >= BATCH_ROWS
        if not more_to_drop:
            self._upkeep_due = time.monotonic() + self._upkeep_interval

    @contextlib.contextmanager
    def _file(self) -> Iterator[sqlite3.Connection]:
        """Give the open file. One that proves corrupt is set aside before the error is raised."""
        try:
            with database.as_ledger_errors(self.path):
                yield self._connection()
        except CorruptLedger as error:
            with database.as_ledger_errors(self.path):
                self._set_aside(error)
            raise
        except StaleConnection:
            self.close()
            raise

    def _connection(self) -> sqlite3.Connection:
        """Return a connection to the file that is at `path` now.

        Left alone, SQLite would go on writing to a file that has been deleted or replaced.
        """
        found = database.identity_of(self.path)
        if found != self._opened_file:
            self.was_replaced |= self._opened_file is not None
            self._opened_file = found
            self.close()
        if not self._db:
            self._db = database.open_for_writing(self.path, self._lock_wait, self.tariffs)
            self._opened_file = found or database.identity_of(self.path)
            self._listed_in_file = frozenset()
            self._seen_data_version = None
        return self._db

    def _set_aside(self, error: CorruptLedger) -> None:
        """Rename the corrupt file, and put what can be read of it in the backlog for the next."""
        self.close()
        self.was_replaced = True
        aside = database.set_aside(self.path, self._opened_file)
        if not aside:
            return
        self.corrupt_files.append(aside)
        saved = database.salvage(aside, self.tariffs)
        self.backlog.listed |= saved.listed
        self.backlog.last_uses += saved.last_uses
        self.gpu_meter.unwritten[:0] = saved.gpu_spans
        for key, totals in saved.totals:
            self.backlog.totals[key] += totals
        logger.error(
            "The usage ledger is corrupt (%s). It is now %s, and a new one starts with the %d "
            "daily totals that could still be read.",
            *(error, aside.name, len(without_keys(saved.totals))),
        )
