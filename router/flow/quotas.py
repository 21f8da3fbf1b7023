"""What each tenant with limits has used of them, and what its open requests have set aside.

A tenant has an `Account`, and so has each of its objectives that has limits. An account has a quota
for each limit on requests or tokens: a `Rate`, which comes back steadily, or a `Budget`, which
comes back on a date. Each request has a `QuotaCharge` on the accounts that apply to it.

A request takes what it may need when it arrives, so a burst cannot pass before the count moves. It
takes more if it outgrows that, and gives back the rest when it ends.
"""

from __future__ import annotations

import itertools
import math
from calendar import timegm
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from router.flow.config import Limits, TenantLimits, TokenWeights
from router.flow.events import Allowance, Allowances, Arrival, Outcome, Period, Reject, Rule, Spent

MINUTE = 60.0
DAY = 86_400.0
ROUNDING = 1e-6  # of a request or a token

# The tokens set aside for an answer with no `max_tokens`, until the tenant has had such an answer.
FIRST_OUTPUT_GUESS = 256.0
OUTPUT_GUESS_STEP = 0.1  # the weight of the latest answer in that guess
MAX_OUTPUT_TOKENS = 10**9  # a larger `max_tokens` counts as this, so that sums stay exact

REQUEST_RATE = "requestsPerMinute"
TOKEN_RATE = "tokensPerMinute"
BUDGET_PERIODS: dict[str, Period] = {"tokensPerDay": "day", "tokensPerMonth": "month"}


class Accounts:
    """All the accounts. A tenant or an objective has one only if the config limits it."""

    def __init__(self) -> None:
        self.calendar = Calendar()
        self._accounts: dict[tuple[str, str | None], Account] = {}
        self._applying: dict[tuple[str, str | None], tuple[Account, ...]] = {}
        self.tenants: frozenset[str] = frozenset()  # those that have any account

    def __iter__(self) -> Iterator[Account]:
        return iter(self._accounts.values())

    @property
    def budgets(self) -> list[tuple[Account, Budget]]:
        quotas = ((account, quota) for account in self for quota in account.quotas.values())
        return [(a, quota) for a, quota in quotas if isinstance(quota, Budget)]

    def configure(self, tenants: Mapping[str, TenantLimits], now: float) -> None:
        """Apply new limits. An account that remains keeps its usage."""
        known = self._accounts
        self._accounts = {}
        for tenant, tenant_limits in tenants.items():
            for objective, limits in [
                (None, tenant_limits),
                *((o.name, o) for o in tenant_limits.objectives),
            ]:
                if limits.any:
                    account = known.get((tenant, objective)) or Account(tenant, objective)
                    account.configure(limits, self.calendar, now)
                    self._accounts[tenant, objective] = account
        self.tenants = frozenset(tenant for tenant, _ in self._accounts)
        self._applying = {}
        for key, account in self._accounts.items():
            self._applying[key] = (*self.of(account.tenant, None), account)

    def of(self, tenant: str, objective: str | None) -> tuple[Account, ...]:
        """Return the accounts that apply to a request: its tenant's, and then its objective's."""
        return self._applying.get((tenant, objective)) or self._applying.get((tenant, None), ())

    def charge_for(
        self, arrival: Arrival, input_tokens: int, token_weights: TokenWeights
    ) -> QuotaCharge | None:
        """Return a charge that has taken nothing yet, or None if no limit applies."""
        accounts = self.of(arrival.tenant, arrival.objective)
        if not accounts:
            return None
        known = arrival.max_output_tokens is not None
        each = (arrival.max_output_tokens or 0) if known else round(accounts[-1].usual_output)
        output = min(max(each * arrival.sequences, 0), MAX_OUTPUT_TOKENS)
        expected = round(token_weights.cost(input_tokens, output))
        asked = expected if known else round(token_weights.cost(input_tokens, 0))
        return QuotaCharge(accounts, token_weights, asked, expected)

    def seed(
        self,
        period: Period,
        spent: Iterable[Spent],
        token_weights: Mapping[str, TokenWeights],
        now: float,
    ) -> None:
        """Bring the budgets of this period up to what the usage ledger has billed."""
        totals = dict.fromkeys(self, 0.0)
        unweighted = TokenWeights()
        for each in spent:
            cost = token_weights.get(each.model, unweighted).cost(
                each.input_tokens, each.output_tokens
            )
            for account in self.of(each.tenant, each.objective):
                totals[account] += cost
        for account, budget in self.budgets:
            if budget.period == period:
                budget.seed(round(totals[account]), now)


class Account:
    """The limits and usage of one tenant, or of one of its objectives."""

    def __init__(self, tenant: str, objective: str | None) -> None:
        self.tenant = tenant
        self.objective = objective
        self.concurrency = math.inf
        self.running = 0
        self.quotas: dict[str, Quota] = {}  # by the name of the limit
        self.usual_output = FIRST_OUTPUT_GUESS

    def configure(self, limits: Limits, calendar: Calendar, now: float) -> None:
        """Apply new limits. A quota that remains keeps its usage."""
        written = limits.model_dump(exclude={"name", "objectives", "concurrency"})
        known = self.quotas
        self.quotas = {}
        self.concurrency = limits.concurrency
        for name, limit in written.items():
            if limit != "none":
                new = (
                    Budget(limit, BUDGET_PERIODS[name], calendar)
                    if name in BUDGET_PERIODS
                    else Rate(limit)
                )
                quota = self.quotas[name] = known.get(name, new)
                quota.used(now)  # until now, it drained at the old pace
                quota.limit = limit

    def describe_limit(self, name: str, limit: float) -> str:
        whose = f", objective {self.objective!r}," if self.objective else ""
        return f"Tenant {self.tenant!r}{whose} has a {name} limit of {limit:.0f}."


@dataclass(eq=False, slots=True)
class QuotaCharge:
    """What one open request has taken from the quotas of its accounts."""

    accounts: tuple[Account, ...]
    token_weights: TokenWeights
    # In weighted tokens. A request is judged by `asked`, and takes `expected`. They differ by a
    # guess at the answer's length, for which nobody should be rejected.
    asked: float
    expected: float
    # When `admit` accepted it. If that never happened, the rate limits refund nothing.
    admitted_at: float = -math.inf
    requests: list[Quota] = field(default_factory=list)  # the quotas that it took a request from
    tokens: dict[Quota, float] = field(default_factory=dict)  # the tokens taken, by quota

    @property
    def free_places(self) -> float:
        """How many more requests may run under the tightest `concurrency` of its accounts."""
        return min([each.concurrency - each.running for each in self.accounts], default=math.inf)

    def admit(self, request: int, now: float) -> Reject | None:
        """Take the request's share of every quota, or take nothing and return its rejection."""
        rejection = self._rejection(request, self.asked, now)
        if not rejection:
            self.admitted_at = now
            self.take(now)
        return rejection

    def take(self, now: float, rates_paid: bool = False) -> None:
        """Take the request's share of each quota that it has not yet taken from, full or not.

        With `rates_paid` it was admitted earlier, so the per-minute limits are not charged again.
        """
        for account in self.accounts:
            for name, quota in account.quotas.items():
                if name == REQUEST_RATE:
                    if not rates_paid:
                        self.requests.append(quota)
                        quota.take(1, now)
                elif quota not in self.tokens:
                    share = self.tokens[quota] = quota.share_of(self.expected)
                    if not (rates_paid and name == TOKEN_RATE):
                        quota.take(share, now)

    def count_running(self, change: int) -> None:
        for account in self.accounts:
            account.running += change

    def grow(self, input_tokens: int, output_tokens: int, now: float) -> None:
        """Take more from each quota whose share the request has outgrown."""
        cost = round(self.token_weights.cost(input_tokens, output_tokens))
        for quota, taken in self.tokens.items():
            if cost > taken:
                quota.take(cost - taken, now)
                self.tokens[quota] = cost

    def settle(self, input_tokens: int, output_tokens: int, now: float) -> None:
        """Replace what was taken by what was used. With no tokens, it is no request either."""
        cost = round(self.token_weights.cost(input_tokens, output_tokens))
        age = now - self.admitted_at
        for quota, taken in self.tokens.items():
            quota.settle(taken, cost, age, now)
        if not (input_tokens or output_tokens):
            for quota in self.requests:
                quota.settle(1, 0, age, now)

    def learn(self, output_tokens: float) -> None:
        """Update the guess at an answer's length. It rises at once, lest a burst get through."""
        for account in self.accounts:
            usual = account.usual_output
            account.usual_output = max(
                usual + OUTPUT_GUESS_STEP * (output_tokens - usual), output_tokens
            )

    def _rejection(self, request: int, need: float, now: float) -> Reject | None:
        """Return a rejection if any quota is short: by a spent budget, or by the longest wait."""
        longest = 0.0
        cause = None
        for account in self.accounts:
            for name, quota in account.quotas.items():
                wait = quota.wait_for(1 if name == REQUEST_RATE else need, now)
                if wait > longest:
                    longest = wait
                    cause = (account, name, quota)
        if not cause:
            return None
        spent = self.spent_budget(request, need, now)
        return spent or self._reject(request, Outcome.RATE_LIMITED, longest, *cause, need, now)

    def spent_budget(self, request: int, need: float, now: float) -> Reject | None:
        """Return a rejection if any budget lacks `need` tokens, naming the last to renew."""
        spent = [
            (quota.renews_in(now), account, name, quota)
            for account in self.accounts
            for name, quota in account.quotas.items()
            if isinstance(quota, Budget) and not quota.has_left(need, now)
        ]
        if not spent:
            return None
        last = max(spent, key=lambda each: each[0])
        return self._reject(request, Outcome.BUDGET_SPENT, *last, need, now)

    def allowances(self, now: float) -> Allowances | None:
        """Return what is left of the tightest per-minute limits, if there are any."""
        requests = self._tightest(REQUEST_RATE, now)
        tokens = self._tightest(TOKEN_RATE, now)
        return Allowances(requests, tokens) if requests or tokens else None

    def _tightest(self, name: str, now: float) -> Allowance | None:
        least = None
        for account in self.accounts:
            rate = account.quotas.get(name)
            if isinstance(rate, Rate):
                allowance = rate.allowance(now)
                least = least if least and least.remaining < allowance.remaining else allowance
        return least

    def _reject(
        self,
        request: int,
        outcome: Outcome,
        wait: float,
        account: Account,
        name: str,
        quota: Quota,
        need: float,
        now: float,
    ) -> Reject:
        detail = account.describe_limit(name, quota.limit)
        if name != REQUEST_RATE:
            used = f"{quota.used(now):.0f} are used or set aside"
            detail += f" {used}, and the prompt and max_tokens come to {need:.0f}."
        rule = Rule("tenant-objective" if account.objective else "tenant", name, quota.limit)
        return Reject(request, outcome, wait, detail, self.allowances(now), rule)


class Rate:
    """A per-minute limit, whose usage drains away at the limit's pace. Any excess is a debt."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._used = self._at = 0.0

    def used(self, now: float) -> float:
        if now != self._at:
            self._used = max(self._used - (now - self._at) * self.limit / MINUTE, 0.0)
            self._at = now
        return self._used

    def share_of(self, amount: float) -> float:
        """Return how much to take at first: at most a minute's worth. The rest is owed later."""
        return amount if amount < self.limit else self.limit

    def wait_for(self, amount: float, now: float) -> float:
        """Return the seconds until there is room for `amount`."""
        over = self.used(now) + self.share_of(amount) - self.limit
        return over * MINUTE / self.limit if over > ROUNDING else 0.0

    def take(self, amount: float, now: float) -> None:
        self._used = self.used(now) + amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        """Give back what a request took `age` seconds ago, less what it turned out to owe.

        What has drained meanwhile is not given back too, or a long wait would save up a burst.
        """
        undrained = max(self.limit * (1 - age / MINUTE), 0.0)
        self._used = max(self.used(now) - min(taken - owed, undrained), 0.0)

    def allowance(self, now: float) -> Allowance:
        used = self.used(now)
        remaining = max(math.floor(self.limit - used + ROUNDING), 0)
        return Allowance(int(self.limit), remaining, used * MINUTE / self.limit)


class Budget:
    """A limit on the tokens of each UTC day or month.

    A request counts in the period in which it ends, as it does in the usage ledger.
    """

    def __init__(self, limit: float, period: Period, calendar: Calendar) -> None:
        self.limit = limit
        self.period = period
        self._calendar = calendar
        self._spent = 0.0  # by requests that have ended
        self._open = 0.0  # set aside for requests that have not
        self._renews_at = -math.inf

    def spent(self, now: float) -> float:
        """Return what ended requests have used in this period, starting a new one if it is due."""
        if now + self._calendar.offset >= self._renews_at:
            self._spent = 0.0
            self._renews_at = self._calendar.end_of(self.period, now)
        return self._spent

    def used(self, now: float) -> float:
        return self.spent(now) + self._open

    def seed(self, spent: float, now: float) -> None:
        """Raise the spending to the ledger's figure. The two are not added, since they overlap."""
        self._spent = max(self.spent(now), spent)

    def share_of(self, amount: float) -> float:
        return amount

    def has_left(self, amount: float, now: float) -> bool:
        return self.spent(now) + (amount or 1) <= self.limit

    def renews_in(self, now: float) -> float:
        self.spent(now)
        return self._renews_at - now - self._calendar.offset

    def wait_for(self, amount: float, now: float) -> float:
        """Return the seconds after which to ask for `amount` again, or 0 if there is room now.

        If only open requests are in the way the wait is short, since they may give some back.
        """
        if not self.has_left(amount, now):
            return self.renews_in(now)
        return 1.0 if self._spent + self._open + amount > self.limit else 0.0

    def take(self, amount: float, now: float) -> None:
        self._open += amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        self._open -= taken
        self._spent = self.spent(now) + owed


class Calendar:
    """Finds the ends of days and months. Until it is set, the core's time counts as Unix time."""

    def __init__(self) -> None:
        self.offset = 0.0  # Unix time less the core's time

    def end_of(self, period: Period, now: float) -> float:
        """Return the Unix time at which the current UTC day or month ends."""
        unix_time = now + self.offset
        if period == "day":
            return (unix_time // DAY + 1) * DAY
        years = itertools.count(1970 + int(unix_time // (366 * DAY)))
        starts = (timegm((year, month, 1, 0, 0, 0)) for year in years for month in range(1, 13))
        return next(start for start in starts if start > unix_time)


Quota = Rate | Budget
