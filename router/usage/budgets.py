"""Starts tenants' daily and monthly budgets from what the usage ledger has already billed."""

import asyncio
import logging
import time
from datetime import date

from router.driver import CoreDriver
from router.flow.events import Period, SpendingSeen, Spent
from router.usage.billing import Selection, sum_by
from router.usage.database import LedgerError, day_of
from router.usage.ledger import UsageLedger

logger = logging.getLogger("sluice")

READ_TIMEOUT = 10.0  # so that a disk that hangs does not stop serving


class BudgetLoader:
    """Tells the flow core what was spent before it began to count, or while it could not."""

    def __init__(self, driver: CoreDriver, ledger: UsageLedger | None) -> None:
        self._driver = driver
        self._ledger = ledger
        self._read_for: object = None
        self._reading: asyncio.Task[None] | None = None

    async def catch_up(self, gateway_resyncs: int) -> None:
        """Read the ledger if the budgets have changed, or a gateway has resynced, since last time.

        A gateway that resyncs may bring requests that ended while there was no Router.
        """
        self._driver.set_date()
        budgets = self._driver.snapshots.budget_identities()
        occasion = budgets, gateway_resyncs
        busy = self._reading and not self._reading.done()
        if self._ledger and budgets and occasion != self._read_for and not busy:
            self._reading = asyncio.create_task(self._read(self._ledger, occasion))
            await asyncio.wait([self._reading], timeout=READ_TIMEOUT)

    async def _read(self, ledger: UsageLedger, occasion: object) -> None:
        today = day_of(time.time())
        starts: dict[Period, date] = {"day": today, "month": today.replace(day=1)}
        for period, start in starts.items():
            try:
                daily = await asyncio.to_thread(ledger.daily_totals, Selection(since=start))
                totals = sum_by(daily, ("tenant", "objective", "model"))
            except LedgerError as error:
                logger.warning("Budgets do not yet count what was spent before: %s", error)
                return
            if day_of(time.time()) != today:
                return
            spent = [
                Spent(tenant, objective or None, model, each.input_tokens, each.output_tokens)
                for (tenant, objective, model), each in totals.items()
            ]
            self._driver.handle(SpendingSeen(period, spent))
        self._read_for = occasion
