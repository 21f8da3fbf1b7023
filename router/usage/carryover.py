"""Tells the flow core what tenants used before it began to count, or while it could not.

The ledger's totals give the daily and monthly budgets. Its recent rows give the per-minute limits
and the fair shares, together with the open requests that the core has itself.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import date

from router.driver import CoreDriver
from router.flow.events import HistorySeen, PastRequest, Period, SpendingSeen, Spent
from router.usage.billing import Selection, UsageRow, reconcile, sum_by
from router.usage.database import RECEIPT_SECONDS, LedgerError, day_of
from router.usage.ledger import Extract, UsageLedger

logger = logging.getLogger("sluice")

READ_TIMEOUT = 10.0  # so that a disk that hangs does not stop serving


class Carryover:
    """Reads the ledger for the flow core. A read that fails is repeated by the next `catch_up`."""

    def __init__(self, driver: CoreDriver, ledger: UsageLedger | None) -> None:
        self._driver = driver
        self._ledger = ledger
        self._budgets_read: Sequence[object] = []
        self._history_due = False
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

    def _is_due(self) -> bool:
        budgets = self._driver.snapshots.budget_identities()
        return self._history_due or (bool(budgets) and budgets != self._budgets_read)

    async def _read_for_a_while(self) -> None:
        if self._ledger:
            read = asyncio.create_task(self._read(self._ledger))
            self._reads.add(read)
            read.add_done_callback(self._reads.discard)
            await asyncio.wait([read], timeout=READ_TIMEOUT)

    async def _read(self, ledger: UsageLedger) -> None:
        async with self._one_at_a_time:
            while self._is_due():
                with_history, self._history_due = self._history_due, False
                try:
                    await self._read_once(ledger, with_history)
                except LedgerError as error:
                    self._history_due |= with_history
                    if str(error) != self._problem:
                        logger.warning("Limits do not yet count what was used before: %s", error)
                    self._problem = str(error)
                    return

    async def _read_once(self, ledger: UsageLedger, with_history: bool) -> None:
        budgets = self._driver.snapshots.budget_identities()
        today = day_of(time.time())
        starts: dict[Period, date] = {"day": today, "month": today.replace(day=1)}
        with ledger.copying() as meanwhile:
            selection = Selection(since=starts["month"])
            extract = await asyncio.to_thread(ledger.extract, selection, with_history)
        # A request that ended during the read is no longer in the core, and may not be in that.
        missed = reconcile(meanwhile, extract.recent).added if with_history else []
        missed = [row for row in missed if row.id not in extract.recent]
        self._driver.set_date()
        if day_of(time.time()) == today:
            for period, start in starts.items():
                self._driver.handle(SpendingSeen(period, _spent_since(start, extract, missed)))
            self._budgets_read = budgets
        if with_history:
            past = self._as_past([*extract.recent.values(), *missed])
            self._driver.handle(HistorySeen(list(past), RECEIPT_SECONDS))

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
                    waits_for_room=row.in_cluster,
                )


def _spent_since(start: date, extract: Extract, missed: Iterable[UsageRow]) -> list[Spent]:
    daily = (each for each in extract.totals if each[0].day >= str(start))
    totals = sum_by(daily, ("tenant", "objective", "model"))
    spent = [
        Spent(tenant, objective or None, model, each.input_tokens, each.output_tokens)
        for (tenant, objective, model), each in totals.items()
    ]
    return spent + [
        Spent(row.tenant, row.objective or None, row.model, row.input_tokens, row.output_tokens)
        for row in missed
        if day_of(row.ended) >= start
    ]
