"""Measures how long each model holds GPUs, for the usage ledger."""

import sqlite3
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from router.usage import database
from router.usage.database import SECONDS_PER_DAY, GpuSpan

INTERVAL = 10.0  # between readings, while nothing changes
# Engines outlive a Router. So if there was none for no longer than this, they count as having run.
LONGEST_GAP = 120.0
MAX_UNWRITTEN = 100_000  # spans


class GpuMeter:
    """Turns the GPUs that models hold into spans of time, and writes those.

    `hold` is for the event loop, and the rest for the ledger's thread.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.unwritten: list[GpuSpan] = []
        self._clock = clock
        self._latest: Mapping[str, float] = {}
        self._changes = deque[tuple[float, Mapping[str, float]]](maxlen=MAX_UNWRITTEN)
        self._gpus: Mapping[str, float] = {}  # what has been held since `_read_at`
        self._read_at = 0.0
        self._first: tuple[float, Mapping[str, float]] | None = None  # until the gap is closed
        self._begun = False

    def hold(self, gpus: Mapping[str, float]) -> None:
        if not self._begun:
            self._begun, self._first = True, (self._clock(), gpus)
        if gpus != self._latest:
            self._latest = gpus
            self._changes.append((self._clock(), gpus))

    def read(self, at_once: bool) -> None:
        """Turn the time up to each change into spans, and the time since then if it is due."""
        now = self._clock()
        while self._changes:
            self._read_until(*self._changes.popleft())
        if at_once or now - self._read_at >= INTERVAL:
            self._read_until(now, self._gpus)
        del self.unwritten[:-MAX_UNWRITTEN]

    def write(self, db: sqlite3.Connection) -> None:
        if not self.unwritten:
            return
        with db:
            db.execute("BEGIN IMMEDIATE")
            database.add_gpu_time(db, [*self._gap(db), *self.unwritten])
        self.unwritten.clear()
        self._first = None

    def _read_until(self, at: float, gpus: Mapping[str, float]) -> None:
        for model, held in self._gpus.items():
            self.unwritten += _by_day(model, held, self._read_at, at)
        self._gpus, self._read_at = gpus, at

    def _gap(self, db: sqlite3.Connection) -> Iterator[GpuSpan]:
        """Yield the spans between the last Router's last reading and this one's first."""
        if self._first:
            at, gpus = self._first
            for model, until in database.gpus_counted_until(db, at - LONGEST_GAP).items():
                yield from _by_day(model, gpus.get(model, 0), until, at)


def _by_day(model: str, gpus: float, start: float, end: float) -> Iterator[GpuSpan]:
    while gpus and start < end:
        midnight = (start // SECONDS_PER_DAY + 1) * SECONDS_PER_DAY
        yield GpuSpan(model, gpus, start, min(end, midnight))
        start = midnight
