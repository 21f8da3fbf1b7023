"""What surrounds the core's limits: the ledger behind the budgets, status and metrics."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from datetime import date
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from router.flow.core import FlowCore
from router.flow.limits.accounts import Account
from router.flow.limits.quotas import Budget, Period
from router.flow.messages import Spent
from router.scheduler import now
from router.usage.file import LedgerError
from router.usage.ledger import UsageLedger
from router.usage.rows import day_of

logger = logging.getLogger("sluice")

READ_WAIT = 10.0  # a disk that hangs does not stop serving

Json = dict[str, Any]


class LimitReport(Collector):
    def __init__(self, core: FlowCore, ledger: UsageLedger | None) -> None:
        self._core, self._ledger = core, ledger
        self._read_for: object = None
        self._reading: asyncio.Task[None] | None = None

    async def catch_up(self, gateway_reports: int) -> None:
        """Reads the ledger for a new budget, and again whenever a gateway has told of an outage."""
        self._core.date_seen(time.time(), now())
        budgets = [budget for _, budget in self._core.accounts.budgets]
        occasion, busy = (budgets, gateway_reports), self._reading and not self._reading.done()
        if self._ledger and budgets and occasion != self._read_for and not busy:
            self._reading = asyncio.create_task(self._read(self._ledger, occasion))
            await asyncio.wait([self._reading], timeout=READ_WAIT)

    def describe(self) -> dict[str, Json]:
        tenants: dict[str, Json] = {}
        for account in self._core.accounts:
            entry = tenants.setdefault(account.tenant, {})
            if account.objective:
                entry = entry.setdefault("objectives", {}).setdefault(account.objective, {})
            entry.update(held=self._core.held(account), **_uses(account))
        return tenants

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["tenant", "objective", "limit"]
        limit = GaugeMetricFamily("sluice_limit", "A tenant's own limit.", labels=labels)
        used = GaugeMetricFamily("sluice_limit_used", "How much of it is in use.", labels=labels)
        held = GaugeMetricFamily("sluice_held", "Requests that wait on it.", labels=labels[:2])
        for account in self._core.accounts:
            whose = [account.tenant, account.objective or ""]
            held.add_metric(whose, self._core.held(account))
            for name, use in _uses(account).items():
                limit.add_metric([*whose, name], use["limit"])
                used.add_metric([*whose, name], use["used"])
        yield from (limit, used, held)

    async def _read(self, ledger: UsageLedger, occasion: object) -> None:
        today = day_of(time.time())
        starts: dict[Period, date] = {"day": today, "month": today.replace(day=1)}
        for period, start in starts.items():
            try:
                totals = await asyncio.to_thread(ledger.spent_since, start)
            except LedgerError as error:
                logger.warning("Budgets do not yet count what was spent before: %s", error)
                return
            if day_of(time.time()) != today:
                return
            spent = [
                Spent(tenant, objective or None, model, each.input_tokens, each.output_tokens)
                for (tenant, objective, model), each in totals.items()
            ]
            self._core.spending_seen(period, spent, now())
        self._read_for = occasion


def _uses(account: Account) -> dict[str, Json]:
    uses: dict[str, Json] = {}
    if account.concurrency < math.inf:
        uses["concurrency"] = {"limit": account.concurrency, "used": account.running}
    for name, quota in account.quotas.items():
        uses[name] = {"limit": quota.limit, "used": round(quota.used(now()))}
        if isinstance(quota, Budget):
            uses[name]["renewsIn"] = math.ceil(quota.renews_in(now()))
    return uses
