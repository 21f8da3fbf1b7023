"""The usage ledger as the Router uses it. A request is billed by `UsageLedger.record`.

Serving never waits for the disk, and never stops for it. A row takes three steps:

1. `UsageLedger.record` appends it to an inbox, on the event loop.
2. The ledger's thread moves it to the `_Backlog`, where it stays while the file cannot be written.
3. The `_Store` writes it, and adds it to its day's totals, in one transaction.
"""

import contextlib
import itertools
import logging
import math
import os
import sqlite3
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.config.routing import Retention
from router.usage import database
from router.usage.billing import OTHERS, DailyTotals, Selection, Totals, TotalsKey, UsageRow, sum_by
from router.usage.database import BATCH_ROWS, LOCK_WAIT, CorruptLedger, LedgerError, day_of

logger = logging.getLogger("sluice")

WRITE_INTERVAL = 0.4  # with the write itself, well within the second that a SIGKILL may lose
RETRY_INTERVAL = 1.0
UPKEEP_INTERVAL = 60.0  # upkeep ends in a checkpoint, so this is what a loss of power may lose
CLOSE_WAIT = 5.0

_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class LedgerCaps:
    """The caps that keep the ledger small, in memory and on disk.

    An unlisted tenant is one that the config has never named. Where there are no keys, callers can
    make up any number of them, so those beyond the caps are billed together as `OTHERS`.
    """

    waiting_rows: int = 100_000  # in the inbox, and again in the backlog
    unlisted_tenants_per_day: int = 5000
    unlisted_totals: int = 100_000  # lines of the `days` table, over all days


DEFAULT_CAPS = LedgerCaps()


class UsageLedger(Collector):
    """Bills requests into usage.db from a thread of its own, and answers queries for totals.

    `flush`, `daily_totals`, `spent_since` and `close` wait for the disk, so keep them off the
    event loop. `clock` gives Unix time.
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
        self._store = _Store(path, clock, lock_wait, upkeep_interval, caps)
        self._inbox: deque[UsageRow] = deque()
        self._inbox_capacity = caps.waiting_rows
        self._lost_requests = 0
        # One value, so that the thread never sees half of a new config.
        self._config: tuple[Retention | None, frozenset[str]] = None, frozenset()
        self._store_lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="usage-ledger", daemon=True)

    def record(self, row: UsageRow) -> None:
        """Bill a request that has ended. This costs one append, and the thread does the rest."""
        if len(self._inbox) < self._inbox_capacity:
            self._inbox.append(row)
        else:  # only if the disk hangs, and the thread with it
            self._lost_requests += 1
            self.problem = f"{self._store.path}: the disk does not answer"

    def configure(self, retention: Retention, listed: Iterable[str]) -> None:
        """Set how long rows are kept, and list the tenants whose totals always keep their names."""
        self._config = retention, frozenset({"default", *listed})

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
            try:
                self._write()
            except LedgerError as error:
                self._set_problem(str(error))
            else:
                self._set_problem(None)

    def daily_totals(self, selection: Selection) -> list[DailyTotals]:
        """Return the selected totals of every recorded request, whether it is written or not.

        Raises `LedgerError` if the file cannot be read.
        """
        self.flush()
        with self._store_lock:
            try:
                return self._store.read_totals(selection)
            except CorruptLedger:  # the file has been set aside, so this reads a new one
                return self._store.read_totals(selection)

    def spent_since(self, day: date) -> dict[tuple[str, ...], Totals]:
        """Return the totals from that UTC day on, by tenant, objective ("" for none) and model."""
        return sum_by(self.daily_totals(Selection(since=day)), ("tenant", "objective", "model"))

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
        self._store.retention, listed = self._config
        backlog.listed |= listed
        for _ in range(len(self._inbox)):
            backlog.add(self._inbox.popleft())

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


class _Backlog:
    """The usage that has not reached the file yet. It stays small however long an outage lasts.

    Past its cap, the oldest row is dropped. That row is first added to `totals`, so that it is
    still billed.
    """

    def __init__(self, caps: LedgerCaps) -> None:
        self.rows: deque[UsageRow] = deque()
        # Of requests that have no row: those dropped here, and those salvaged from a corrupt file.
        self.totals: defaultdict[TotalsKey, Totals] = defaultdict(Totals)
        self.dropped_rows = 0
        self.listed: frozenset[str] = frozenset()
        self._caps = caps
        self._recent_days: dict[float, tuple[str, set[str]]] = {}  # by days since 1970
        self._already_written: set[tuple[float, str]] = set()

    def add(self, row: UsageRow) -> None:
        self.rows.append(row)
        if len(self.rows) > self._caps.waiting_rows:
            self.dropped_rows += 1
            oldest = self.rows.popleft()
            self._add_up(self.without_duplicates([oldest]), self.totals)

    def without_duplicates(self, rows: Iterable[UsageRow]) -> list[UsageRow]:
        """Return the rows that are not among the file's latest, so that none is billed twice.

        A gateway offers a new Router every record that the old Router had not confirmed, though
        the old one may have written it.
        """
        return [row for row in rows if (row.ended, row.request_id) not in self._already_written]

    def totals_with(self, rows: Iterable[UsageRow]) -> list[DailyTotals]:
        """Return a copy of `totals` with these rows added."""
        totals = defaultdict(Totals, {key: copy(sums) for key, sums in self.totals.items()})
        self._add_up(rows, totals)
        return list(totals.items())

    def note_file_contents(
        self, now: float, unlisted_today: set[str], latest_requests: set[tuple[float, str]]
    ) -> None:
        """Take note of what the file has already: today's unlisted tenants, and its last rows."""
        _, named = self._day_at(now)
        named.update(unlisted_today)
        self._already_written = latest_requests

    def _add_up(self, rows: Iterable[UsageRow], totals: defaultdict[TotalsKey, Totals]) -> None:
        for row in rows:
            day, named = self._day_at(row.ended)
            tenant = self._billed_name(row.tenant, named)
            totals[TotalsKey(day, tenant, row.model, row.objective)].add_request(row)

    def _day_at(self, unix_time: float) -> tuple[str, set[str]]:
        """Return a moment's UTC day, and the unlisted tenants billed by name on that day.

        Only two days are remembered, which covers the rows that come on both sides of midnight.
        """
        number = unix_time // _SECONDS_PER_DAY
        if number not in self._recent_days:
            self._recent_days = dict(list(self._recent_days.items())[-1:])
            self._recent_days[number] = str(day_of(number * _SECONDS_PER_DAY)), set()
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
        self.corrupt_files: list[Path] = []
        self._clock = clock
        self._lock_wait = lock_wait
        self._upkeep_interval = upkeep_interval
        self._caps = caps
        self._db: sqlite3.Connection | None = None
        self._opened_file: os.stat_result | None = None
        self._listed_in_file: frozenset[str] = frozenset()
        self._seen_data_version: int | None = None  # SQLite changes it when someone else writes
        self._upkeep_due = -math.inf

    def write(self) -> None:
        """Write the whole backlog, and then do the upkeep if it is due."""
        backlog = self.backlog
        with self._file() as db:
            if self._listed_in_file != backlog.listed:
                with db:
                    database.add_listed(db, backlog.listed)
                self._listed_in_file = backlog.listed
            while backlog.rows or backlog.totals:
                self._write_batch(db)
            if self.retention and time.monotonic() >= self._upkeep_due:
                self._upkeep(db)

    def read_totals(self, selection: Selection) -> list[DailyTotals]:
        """Return the selected totals of the file and of the backlog. A key may come from both."""
        backlog = self.backlog
        with self._file() as db:
            written = database.read_totals(db, selection)
            self._catch_up_with_file(db)
        unwritten = backlog.totals_with(backlog.without_duplicates(backlog.rows))
        return written + [(key, totals) for key, totals in unwritten if key in selection]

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
            rows = backlog.without_duplicates(batch)
            database.add_totals(db, backlog.totals_with(rows))
            database.add_rows(db, rows)
            self._drop_old_rows(db)
        backlog.totals.clear()
        for _ in batch:
            backlog.rows.popleft()

    def _catch_up_with_file(self, db: sqlite3.Connection) -> None:
        """Tell the backlog what others have written. In a redeploy, two Routers share the file."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        if version != self._seen_data_version:
            now = self._clock()
            unlisted_today = database.unlisted_tenants(db, str(day_of(now)))
            self.backlog.note_file_contents(now, unlisted_today, database.latest_requests(db))
            self._seen_data_version = version

    def _drop_old_rows(self, db: sqlite3.Connection) -> None:
        if self.retention:
            ended_before = self._clock() - self.retention.keep_days * _SECONDS_PER_DAY
            database.drop_old_rows(db, ended_before, self.retention.max_rows)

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

    def _connection(self) -> sqlite3.Connection:
        """Return a connection to the file that is at `path` now.

        Left alone, SQLite would go on writing to a file that has been deleted or replaced.
        """
        if self._db and self._opened_file and not _is_at(self._opened_file, self.path):
            self.close()
        if not self._db:
            self._db = database.open_for_writing(self.path, self._lock_wait)
            self._opened_file = self.path.stat()
            self._listed_in_file = frozenset()
            self._seen_data_version = None
        return self._db

    def _set_aside(self, error: CorruptLedger) -> None:
        """Rename the corrupt file, and put what can be read of it in the backlog for the next."""
        self.close()
        aside = database.set_aside(self.path)
        self.corrupt_files.append(aside)
        totals, listed = database.salvage(aside)
        self.backlog.listed |= listed
        for key, saved in totals.items():
            self.backlog.totals[key] += saved
        logger.error(
            "The usage ledger is corrupt (%s). It is now %s, and a new one starts with the %d "
            "daily totals that could still be read.",
            *(error, aside.name, len(totals)),
        )


def _is_at(file: os.stat_result, path: Path) -> bool:
    return path.exists() and os.path.samestat(file, path.stat())
