"""The ledger as the router uses it: `record` costs an append, and a thread does the rest."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.usage.backlog import MAX_ROWS
from router.usage.file import Corrupt, LedgerError
from router.usage.report import group
from router.usage.rows import Line, Totals, UsageRow
from router.usage.settings import Retention
from router.usage.store import Store
from router.usage.tables import Selection

logger = logging.getLogger("sluice")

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
