"""Tells the flow core what tenants used before it began to count, or while it could not.

The ledger's totals give the daily and monthly budgets. Its recent rows give the per-minute limits
and the fair shares, together with the open requests that the core has itself.

The core counts each request that it ends. But the bill may differ, as when a gateway dies or
another Router's report is lost. So the budgets are counted again from the ledger now and then.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import date

from router.driver import CoreDriver
from router.flow.events import HistorySeen, PastRequest, Period, Scope, SpendingSeen, Spent
from router.usage.billing import DailyTotals, Selection, UsageRow, reconcile, sum_by
from router.usage.database import LedgerError, day_of
from router.usage.ledger import Extract, UsageLedger

logger = logging.getLogger("sluice")

READ_TIMEOUT = 10.0  # so that a disk that hangs does not stop serving
RECOUNT_INTERVAL = 10.0
RECOUNT_SHARE = 0.01  # of the time, at most, goes to recounts
BILLING_LAG = 3.0  # by then, a request that has ended at any Router is in the ledger


class Carryover:
    """Reads the ledger for the flow core. A read that fails is repeated by the next `catch_up`."""

    def __init__(self, driver: CoreDriver, ledger: UsageLedger | None) -> None:
        self._driver = driver
        self._ledger = ledger
        self._budgets_read: Sequence[object] = []
        self._history_due = False
        self._recount_at = math.inf
        self._recount: asyncio.Task[None] | None = None
        self._problem: str | None = None
        self._one_at_a_time = asyncio.Lock()
        self._reads: set[asyncio.Task[None]] = set()

    async def restore(self) -> None:
        """Count all that the ledger has. Call it once a gateway has reported, before it admits."""
        self._history_due = True
        await self._read_for_a_while()

    async def catch_up(self) -> None:
        """Follow the wall clock, and count the past spending of any budget that is new."""
        self._driver.set_date()
        if not self._reads and self._is_due():
            await self._read_for_a_while()
        if self._driver.clock.now >= self._recount_at:
            self._recount_at = math.inf  # until the read sets it, so that none piles up
            self._recount = asyncio.create_task(self._read(recount=True))

    def _is_due(self) -> bool:
        budgets = self._driver.snapshots.budget_identities()
        return self._history_due or (bool(budgets) and budgets != self._budgets_read)

    async def _read_for_a_while(self) -> None:
        if self._ledger:
            read = asyncio.create_task(self._read(recount=False))
            self._reads.add(read)
            read.add_done_callback(self._reads.discard)
            await asyncio.wait([read], timeout=READ_TIMEOUT)

    async def _read(self, recount: bool) -> None:
        async with self._one_at_a_time:
            while self._ledger and (recount or self._is_due()):
                with_history, self._history_due, recount = self._history_due, False, False
                began = time.monotonic()
                try:
                    await self._read_once(self._ledger, with_history)
                except LedgerError as error:
                    self._history_due |= with_history
                    if str(error) != self._problem:
                        logger.warning("Limits do not yet count what was used before: %s", error)
                    self._problem = str(error)
                    return
                finally:
                    self._plan_recount(took=time.monotonic() - began)

    def _plan_recount(self, took: float) -> None:
        wait = max(RECOUNT_INTERVAL, min(took, READ_TIMEOUT) / RECOUNT_SHARE)
        has_budgets = self._driver.snapshots.budget_identities()
        self._recount_at = self._driver.clock.now + wait if has_budgets else math.inf

    async def _read_once(self, ledger: UsageLedger, with_history: bool) -> None:
        budgets = self._driver.snapshots.budget_identities()
        began = self._driver.clock.now
        today = day_of(time.time())
        starts: dict[Period, date] = {"day": today, "month": today.replace(day=1)}
        by_key = self._driver.snapshots.has_key_budgets()
        selection = Selection(since=starts["month"], keys_daily_from=today if by_key else None)

        def read() -> tuple[Extract, dict[Period, list[Spent]]]:
            found = ledger.extract(selection, with_history)
            return found, {period: _spent_since(starts[period], found.totals) for period in starts}

        with ledger.copying() as meanwhile:
            extract, spent = await asyncio.to_thread(read)
        complete_until = began - BILLING_LAG if ledger.is_whole else -math.inf
        # A request that ended during the read is no longer in the core, and may not be in that.
        missed = reconcile(meanwhile, extract.recent).added if with_history else []
        missed = [row for row in missed if row.id not in extract.recent]
        self._driver.set_date()
        if day_of(time.time()) == today:
            for period, start in starts.items():
                spent[period] += [_spent_by(row) for row in missed if day_of(row.ended) >= start]
                self._driver.handle(SpendingSeen(period, spent[period], complete_until))
            self._budgets_read = budgets
        if with_history:
            past = self._as_past([*extract.recent.values(), *missed])
            self._driver.handle(HistorySeen(list(past), extract.recent_seconds))

    def _as_past(self, rows: Iterable[UsageRow]) -> Iterator[PastRequest]:
        now = time.time()
        for row in rows:
            returned = row.provisional and self._driver.snapshots.request(row.id or 0)
            if (row.input_tokens or row.output_tokens) and not returned:
                ended = max(now - row.ended, 0.0)
                arrived = ended + row.duration
                yield PastRequest(
                    *(row.tenant, row.objective or None, row.model, row.priority),
                    *(row.input_tokens, row.output_tokens),
                    arrived=arrived,
                    started=max(arrived - row.wait, ended),
                    ended=ended,
                    waits_for_room=row.in_cluster or bool(row.batch),
                    key=row.key,
                    weighted_tokens=row.weighted_tokens,
                )


def _spent_since(start: date, daily: Iterable[DailyTotals]) -> list[Spent]:
    first = str(start)
    totals = sum_by((each for each in daily if each[0].day >= first), Scope._fields)
    return [Spent(Scope(*names), s.weighted_tokens, s.cost_nanos) for names, s in totals.items()]


def _spent_by(row: UsageRow) -> Spent:
    scope = Scope(row.tenant, row.objective, row.model, row.key)
    return Spent(scope, row.weighted_tokens or 0, row.cost_nanos)
