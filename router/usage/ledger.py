"""The ledger as the router uses it: `record` costs an append, and a thread does the rest."""

import contextlib
import itertools
import logging
import math
import os
import sqlite3
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from copy import copy
from datetime import date
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.config.routing import Retention
from router.usage import database
from router.usage.database import (
    BATCH,
    OTHERS,
    Corrupt,
    LedgerError,
    Line,
    Selection,
    Totals,
    TotalsKey,
    UsageRow,
    day_of,
    explained,
    open_for_writing,
    salvage,
    set_aside,
)
from router.usage.report import group

# MERGED backlog:
# MERGED What has not reached the file yet. It stays small however long the file is out of use.


MAX_ROWS = 100_000
NAMES_A_DAY = 5000  # of unlisted tenants, since a caller can make up any number

_DAY = 86_400


class Backlog:
    """A row that must be dropped is first added to `totals`, so it is still billed."""

    def __init__(self) -> None:
        self.rows: deque[UsageRow] = deque()
        self.totals: defaultdict[TotalsKey, Totals] = defaultdict(Totals)
        self.dropped = 0
        self.listed: frozenset[str] = frozenset()
        self._days: dict[float, tuple[str, set[str]]] = {}  # the latest, with their names
        self._written: set[tuple[float, str]] = set()

    def add(self, row: UsageRow) -> None:
        self.rows.append(row)
        if len(self.rows) > MAX_ROWS:
            self.dropped += 1
            self._count(self.unwritten([self.rows.popleft()]), self.totals)

    def unwritten(self, rows: Iterable[UsageRow]) -> list[UsageRow]:
        """Gateways offer a new Router again the records that the old one had not yet confirmed."""
        return [row for row in rows if (row.ended, row.request_id) not in self._written]

    def lines(self, rows: Iterable[UsageRow]) -> list[Line]:
        """`totals`, with these rows added."""
        totals = defaultdict(Totals, {key: copy(sums) for key, sums in self.totals.items()})
        self._count(rows, totals)
        return list(totals.items())

    def recall(self, time: float, named: set[str], written: set[tuple[float, str]]) -> None:
        """What the file has already: that day's unlisted tenants, and its last rows."""
        self._day(time)[1].update(named)
        self._written = written

    def _count(self, rows: Iterable[UsageRow], totals: defaultdict[TotalsKey, Totals]) -> None:
        for row in rows:
            day, named = self._day(row.ended)
            totals[TotalsKey(day, self._name(row.tenant, named), row.model, row.objective)].count(
                row
            )

    def _day(self, time: float) -> tuple[str, set[str]]:
        if (number := time // _DAY) not in self._days:
            self._days = dict(list(self._days.items())[-1:])
            self._days[number] = str(day_of(number * _DAY)), set()
        return self._days[number]

    def _name(self, tenant: str, named: set[str]) -> str:
        """The first to come keep their names, so a name's totals are those of its whole day."""
        if tenant in self.listed:
            return tenant
        if len(named) < NAMES_A_DAY:
            named.add(tenant)
        return tenant if tenant in named else OTHERS


# MERGED store:
# MERGED Moves the backlog into the file, and keeps the file small and sound. For one thread at a
# time.


logger = logging.getLogger("sluice")

UPKEEP_INTERVAL = 60.0
MAX_UNLISTED_LINES = 100_000


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.backlog = Backlog()
        self.retention: Retention | None = None  # nothing is dropped before the config is known
        self.set_aside: list[Path] = []
        self._db: sqlite3.Connection | None = None
        self._opened: os.stat_result | None = None
        self._listed: frozenset[str] = frozenset()
        self._recalled_at: int | None = None  # SQLite's `data_version`
        self._upkeep_due = -math.inf

    def write(self) -> None:
        backlog = self.backlog
        with self._file() as db:
            if self._listed != backlog.listed:
                with db:
                    database.add_listed(db, backlog.listed)
                self._listed = backlog.listed
            while backlog.rows or backlog.totals:
                self._write_batch(db)
            if self.retention and time.monotonic() >= self._upkeep_due:
                self._upkeep(db)

    def lines(self, selection: Selection) -> list[Line]:
        """A key may come twice: from the file, and from the backlog."""
        with self._file() as db:
            found = database.lines(db, selection)
            self._recall(db)
        unwritten = self.backlog.lines(self.backlog.unwritten(self.backlog.rows))
        return found + [(key, totals) for key, totals in unwritten if key in selection]

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _write_batch(self, db: sqlite3.Connection) -> None:
        backlog = self.backlog
        batch = list(itertools.islice(backlog.rows, BATCH))
        with db:
            db.execute("BEGIN IMMEDIATE")  # so that no other Router writes between look and write
            self._recall(db)
            rows = backlog.unwritten(batch)
            database.add_lines(db, backlog.lines(rows))
            database.add_rows(db, rows)
            self._drop_rows(db)
        backlog.totals.clear()
        for _ in batch:
            backlog.rows.popleft()

    def _recall(self, db: sqlite3.Connection) -> None:
        """Reads what others have written. In a redeploy, two Routers may have the file open."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        if version != self._recalled_at:
            now = time.time()
            named = database.unlisted_tenants(db, str(day_of(now)))
            self.backlog.recall(now, named, database.latest(db))
            self._recalled_at = version

    def _drop_rows(self, db: sqlite3.Connection) -> None:
        if kept := self.retention:
            database.drop_rows(db, time.time() - kept.keep_days * 86_400, kept.max_rows)

    def _upkeep(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA shrink_memory")  # so that damage on the disk is met, not read around
        changes = db.total_changes
        with db:
            database.fold_names(db, MAX_UNLISTED_LINES)
            self._drop_rows(db)
        db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        if db.total_changes - changes < BATCH:  # or there is more to drop
            self._upkeep_due = time.monotonic() + UPKEEP_INTERVAL

    @contextlib.contextmanager
    def _file(self) -> Iterator[sqlite3.Connection]:
        try:
            with explained(self.path):
                yield self._connection()
        except Corrupt as error:
            with explained(self.path):
                self._start_anew(error)
            raise

    def _connection(self) -> sqlite3.Connection:
        """SQLite would go on writing to a file that has been deleted or replaced."""
        if self._db and self._opened and not _is_at(self._opened, self.path):
            self.close()
        if not self._db:
            self._db = open_for_writing(self.path)
            self._opened, self._listed, self._recalled_at = self.path.stat(), frozenset(), None
        return self._db

    def _start_anew(self, error: LedgerError) -> None:
        self.close()
        self.set_aside.append(aside := set_aside(self.path))
        totals, listed = salvage(aside)
        self.backlog.listed |= listed
        for key, saved in totals.items():
            self.backlog.totals[key] += saved
        logger.error(
            "The usage ledger is corrupt (%s). It is now %s, and a new one starts with the %d "
            "daily totals that could still be read.",
            *(error, aside.name, len(totals)),
        )


def _is_at(opened: os.stat_result, path: Path) -> bool:
    return path.exists() and os.path.samestat(opened, path.stat())


WRITE_INTERVAL = 0.4  # with the write itself, well within the second that a SIGKILL may lose
RETRY_INTERVAL = 1.0
CLOSE_WAIT = 5.0


class UsageLedger(Collector):
    """`flush`, `lines`, `spent_since` and `close` wait for the disk: keep them off the loop."""

    def __init__(self, path: Path) -> None:
        self.problem: str | None = None
        self._store = Store(path)
        self._inbox: deque[UsageRow] = deque()
        self._unbilled = 0
        self._config: tuple[Retention | None, frozenset[str]] = None, frozenset()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="usage-ledger", daemon=True)

    def configure(self, retention: Retention, listed: Iterable[str]) -> None:
        """The totals of a listed tenant never lose its name."""
        self._config = retention, frozenset({"default", *listed})

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(CLOSE_WAIT)

    def record(self, row: UsageRow) -> None:
        if len(self._inbox) < MAX_ROWS:
            self._inbox.append(row)
        else:  # only if the disk hangs, and the thread with it
            self._unbilled += 1
            self.problem = f"{self._store.path}: the disk does not answer"

    def flush(self) -> None:
        """A failure is reported, not raised, and what was not written waits for the next try."""
        with self._lock:
            self._take_inbox()
            try:
                self._write()
            except LedgerError as error:
                self._report(str(error))
            else:
                self._report(None)

    def lines(self, selection: Selection) -> list[Line]:
        """Of every request recorded so far, written or not. May raise `LedgerError`."""
        self.flush()
        with self._lock:
            try:
                return self._store.lines(selection)
            except Corrupt:
                return self._store.lines(selection)

    def spent_since(self, day: date) -> dict[tuple[str, ...], Totals]:
        """By tenant, objective ("" for none) and model, from the start of that UTC day."""
        return group(self.lines(Selection(since=day)), ("tenant", "objective", "model"))

    def status(self) -> dict[str, Any]:
        store = self._store
        return {
            "file": str(store.path),
            "problem": self.problem,
            "unwritten": len(self._inbox) + len(store.backlog.rows),
            "droppedRows": store.backlog.dropped,
            "lostRequests": self._unbilled,
            "corruptFiles": [str(path) for path in store.set_aside],
        }

    def collect(self) -> Iterator[Metric]:
        status, gauge, counter = self.status(), GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "failing", "1 while it cannot be written.", bool(self.problem)),
            (gauge, "unwritten", "Rows waiting in memory.", status["unwritten"]),
            (counter, "dropped_rows", "Requests kept only in the totals.", status["droppedRows"]),
            (counter, "lost_requests", "Requests not recorded at all.", status["lostRequests"]),
            (counter, "corrupt_files", "Files set aside.", len(status["corruptFiles"])),
        ):
            yield kind(f"sluice_usage_ledger_{name}", meaning, value=value)

    def _run(self) -> None:
        self._flush_whatever_happens()
        while not self._closing.wait(RETRY_INTERVAL if self.problem else WRITE_INTERVAL):
            self._flush_whatever_happens()
        self._flush_whatever_happens()
        with self._lock:
            self._store.close()
        if unwritten := self.status()["unwritten"]:
            logger.error("The usage ledger closed with %d requests unwritten.", unwritten)

    def _flush_whatever_happens(self) -> None:
        try:
            self.flush()
        except Exception as error:
            self._report(repr(error))

    def _take_inbox(self) -> None:
        backlog = self._store.backlog
        self._store.retention, listed = self._config
        backlog.listed |= listed
        for _ in range(len(self._inbox)):
            backlog.add(self._inbox.popleft())

    def _write(self) -> None:
        try:
            self._store.write()
        except Corrupt:  # it has been set aside, so this goes to a new file
            self._store.write()

    def _report(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            logger.error("The usage ledger cannot be written, and serving goes on: %s", problem)
        elif self.problem and not problem:
            logger.info("The usage ledger is being written again.")
        self.problem = problem
