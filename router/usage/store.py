"""Moves the backlog into the file, and keeps the file small and sound. For one thread at a time."""

import contextlib
import itertools
import logging
import math
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from router.usage import tables
from router.usage.backlog import Backlog
from router.usage.file import Corrupt, LedgerError, explained, open_for_writing
from router.usage.rows import Line, day_of
from router.usage.salvage import salvage, set_aside
from router.usage.settings import Retention
from router.usage.tables import BATCH, Selection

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
                    tables.add_listed(db, backlog.listed)
                self._listed = backlog.listed
            while backlog.rows or backlog.totals:
                self._write_batch(db)
            if self.retention and time.monotonic() >= self._upkeep_due:
                self._upkeep(db)

    def lines(self, selection: Selection) -> list[Line]:
        """A key may come twice: from the file, and from the backlog."""
        with self._file() as db:
            found = tables.lines(db, selection)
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
            tables.add_lines(db, backlog.lines(rows))
            tables.add_rows(db, rows)
            self._drop_rows(db)
        backlog.totals.clear()
        for _ in batch:
            backlog.rows.popleft()

    def _recall(self, db: sqlite3.Connection) -> None:
        """Reads what others have written. In a redeploy, two Routers may have the file open."""
        (version,) = db.execute("PRAGMA data_version").fetchone()
        if version != self._recalled_at:
            now = time.time()
            named = tables.unlisted_tenants(db, str(day_of(now)))
            self.backlog.recall(now, named, tables.latest(db))
            self._recalled_at = version

    def _drop_rows(self, db: sqlite3.Connection) -> None:
        if kept := self.retention:
            tables.drop_rows(db, time.time() - kept.keep_days * 86_400, kept.max_rows)

    def _upkeep(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA shrink_memory")  # so that damage on the disk is met, not read around
        changes = db.total_changes
        with db:
            tables.fold_names(db, MAX_UNLISTED_LINES)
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
