"""What each limited tenant has used, and each open request's claim on it.

A request takes what it may need when it arrives, so a burst cannot pass before the count moves. It
takes more if it outgrows that, and gives back the rest when it ends.
"""

import itertools
import math
from calendar import timegm
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from router.flow.config import Limits, TenantLimits, TokenWeights
from router.flow.events import Allowance, Allowances, Arrival, Outcome, Period, Reject, Rule, Spent

# MERGED quotas:
# MERGED The two kinds of allowance: one that comes back steadily, and one that comes back on a
# date.


MINUTE, DAY = 60.0, 86_400.0
SLACK = 1e-6  # of a request or a token, for rounding


class Rate:
    """What has been used drains away at the limit's pace. Whatever is over the limit is a debt."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._used = self._at = 0.0

    def used(self, now: float) -> float:
        if now != self._at:
            self._used = max(self._used - (now - self._at) * self.limit / MINUTE, 0.0)
            self._at = now
        return self._used

    def stake(self, amount: float) -> float:
        """One that wants more than a minute's worth takes that, and owes the rest as it goes."""
        return amount if amount < self.limit else self.limit

    def wait_for(self, amount: float, now: float) -> float:
        over = self.used(now) + self.stake(amount) - self.limit
        return over * MINUTE / self.limit if over > SLACK else 0.0

    def take(self, amount: float, now: float) -> None:
        self._used = self.used(now) + amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        """What has drained cannot come back as well, or a long wait would save up a burst."""
        undrained = max(self.limit * (1 - age / MINUTE), 0.0)
        self._used = max(self.used(now) - min(taken - owed, undrained), 0.0)

    def allowance(self, now: float) -> Allowance:
        used = self.used(now)
        remaining = max(math.floor(self.limit - used + SLACK), 0)
        return Allowance(int(self.limit), remaining, used * MINUTE / self.limit)


class Calendar:
    """Until it is set, the core's clock is taken to be Unix time."""

    def __init__(self) -> None:
        self.offset = 0.0

    def end_of(self, period: Period, now: float) -> float:
        """In Unix time."""
        unix_time = now + self.offset
        if period == "day":
            return (unix_time // DAY + 1) * DAY
        years = itertools.count(1970 + int(unix_time // (366 * DAY)))
        starts = (timegm((year, month, 1, 0, 0, 0)) for year in years for month in range(1, 13))
        return next(start for start in starts if start > unix_time)


class Budget:
    """A request counts in the period in which it ends, as it does in the usage ledger."""

    def __init__(self, limit: float, period: Period, calendar: Calendar) -> None:
        self.limit, self.period = limit, period
        self._calendar = calendar
        self._spent = self._open = 0.0  # by requests that have ended, and that have not
        self._ends = -math.inf

    def spent(self, now: float) -> float:
        if now + self._calendar.offset >= self._ends:
            self._spent, self._ends = 0.0, self._calendar.end_of(self.period, now)
        return self._spent

    def used(self, now: float) -> float:
        return self.spent(now) + self._open

    def seed(self, spent: float, now: float) -> None:
        """The ledger also has what was counted here while it was being read."""
        self._spent = max(self.spent(now), spent)

    def stake(self, amount: float) -> float:
        return amount

    def has_left(self, amount: float, now: float) -> bool:
        return self.spent(now) + (amount or 1) <= self.limit

    def renews_in(self, now: float) -> float:
        self.spent(now)
        return self._ends - now - self._calendar.offset

    def wait_for(self, amount: float, now: float) -> float:
        """Open requests may yet give back what they have not used, at any time."""
        if not self.has_left(amount, now):
            return self.renews_in(now)
        return 1.0 if self._spent + self._open + amount > self.limit else 0.0

    def take(self, amount: float, now: float) -> None:
        self._open += amount

    def settle(self, taken: float, owed: float, age: float, now: float) -> None:
        self._open -= taken
        self._spent = self.spent(now) + owed


Quota = Rate | Budget


# What is set aside for an answer with no limit of its own, until the tenant has had one.
FIRST_GUESS = 256.0
STEP = 0.1
LONGEST = 10**9  # output tokens that are believed, so that sums stay exact

REQUESTS, TOKENS = "requestsPerMinute", "tokensPerMinute"
PERIODS: dict[str, Period] = {"tokensPerDay": "day", "tokensPerMonth": "month"}


class Account:
    """A tenant's, or that of one of its objectives."""

    def __init__(self, tenant: str, objective: str | None) -> None:
        self.tenant, self.objective = tenant, objective
        self.concurrency = math.inf
        self.running = 0
        self.quotas: dict[str, Quota] = {}  # by the name of the limit
        self.usual_output = FIRST_GUESS

    def configure(self, limits: Limits, calendar: Calendar, now: float) -> None:
        written = limits.model_dump(exclude={"name", "objectives", "concurrency"})
        known, self.quotas, self.concurrency = self.quotas, {}, limits.concurrency
        for name, limit in written.items():
            if limit != "none":
                new = Budget(limit, PERIODS[name], calendar) if name in PERIODS else Rate(limit)
                quota = self.quotas[name] = known.get(name, new)
                quota.used(now)  # until now, it drained at the old pace
                quota.limit = limit

    def naming(self, name: str, limit: float) -> str:
        whose = f", objective {self.objective!r}," if self.objective else ""
        return f"Tenant {self.tenant!r}{whose} has a {name} limit of {limit:.0f}."


@dataclass(eq=False, slots=True)
class QuotaCharge:
    accounts: tuple[Account, ...]
    weights: TokenWeights
    # In weighted tokens. They differ by a guess at the answer's length, which refuses nobody.
    asked: float
    expected: float
    made_at: float = -math.inf  # of one that came in some other way, no rate gives anything back
    requests: list[Quota] = field(default_factory=list)
    tokens: dict[Quota, float] = field(default_factory=dict)  # with what it has taken of each

    @property
    def free_places(self) -> float:
        return min([each.concurrency - each.running for each in self.accounts], default=math.inf)

    def admit(self, request: int, now: float) -> Reject | None:
        """Takes its share of every quota, or of none."""
        if not (refusal := self._refusal(request, self.asked, now)):
            self.made_at = now
            self.take(now)
        return refusal

    def take(self, now: float, rates_paid: bool = False) -> None:
        """Its share of each quota that it has none of."""
        for account in self.accounts:
            for name, quota in account.quotas.items():
                if name == REQUESTS:
                    if not rates_paid:
                        self.requests.append(quota)
                        quota.take(1, now)
                elif quota not in self.tokens:
                    stake = self.tokens[quota] = quota.stake(self.expected)
                    if not (rates_paid and name == TOKENS):
                        quota.take(stake, now)

    def count_running(self, change: int) -> None:
        for account in self.accounts:
            account.running += change

    def grow(self, input_tokens: int, output_tokens: int, now: float) -> None:
        cost = round(self.weights.cost(input_tokens, output_tokens))
        for quota, taken in self.tokens.items():
            if cost > taken:
                quota.take(cost - taken, now)
                self.tokens[quota] = cost

    def settle(self, input_tokens: int, output_tokens: int, now: float) -> None:
        """A request that used no tokens does not count as a request either."""
        cost, age = round(self.weights.cost(input_tokens, output_tokens)), now - self.made_at
        for quota, taken in self.tokens.items():
            quota.settle(taken, cost, age, now)
        if not (input_tokens or output_tokens):
            for quota in self.requests:
                quota.settle(1, 0, age, now)

    def learn(self, output_tokens: float) -> None:
        """Quick to rise, since a guess that is too low lets a burst through."""
        for account in self.accounts:
            usual = account.usual_output
            account.usual_output = max(usual + STEP * (output_tokens - usual), output_tokens)

    def _refusal(self, request: int, need: float, now: float) -> Reject | None:
        """By the limit that has the longest wait."""
        longest, cause = 0.0, None
        for account in self.accounts:
            for name, quota in account.quotas.items():
                if (wait := quota.wait_for(1 if name == REQUESTS else need, now)) > longest:
                    longest, cause = wait, (account, name, quota)
        if not cause:
            return None
        spent = self.spent_budget(request, need, now)
        return spent or self._reject(request, Outcome.RATE_LIMITED, longest, *cause, need, now)

    def spent_budget(self, request: int, need: float, now: float) -> Reject | None:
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
        requests, tokens = self._tightest(REQUESTS, now), self._tightest(TOKENS, now)
        return Allowances(requests, tokens) if requests or tokens else None

    def _tightest(self, name: str, now: float) -> Allowance | None:
        least = None
        for account in self.accounts:
            if isinstance(rate := account.quotas.get(name), Rate):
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
        detail = account.naming(name, quota.limit)
        if name != REQUESTS:
            used = f"{quota.used(now):.0f} are used or set aside"
            detail += f" {used}, and the prompt and max_tokens come to {need:.0f}."
        rule = Rule("tenant-objective" if account.objective else "tenant", name, quota.limit)
        return Reject(request, outcome, wait, detail, self.allowances(now), rule)


class Accounts:
    """Only what the config limits has one."""

    def __init__(self) -> None:
        self.calendar = Calendar()
        self._accounts: dict[tuple[str, str | None], Account] = {}
        self._applying: dict[tuple[str, str | None], tuple[Account, ...]] = {}
        self.tenants: frozenset[str] = frozenset()

    def __iter__(self) -> Iterator[Account]:
        return iter(self._accounts.values())

    @property
    def budgets(self) -> list[tuple[Account, Budget]]:
        quotas = ((account, quota) for account in self for quota in account.quotas.values())
        return [(a, quota) for a, quota in quotas if isinstance(quota, Budget)]

    def configure(self, tenants: Mapping[str, TenantLimits], now: float) -> None:
        known, self._accounts = self._accounts, {}
        for tenant, whole in tenants.items():
            for objective, limits in [(None, whole), *((o.name, o) for o in whole.objectives)]:
                if limits.any:
                    account = known.get((tenant, objective)) or Account(tenant, objective)
                    account.configure(limits, self.calendar, now)
                    self._accounts[tenant, objective] = account
        self.tenants = frozenset(tenant for tenant, _ in self._accounts)
        self._applying = {}
        for key, account in self._accounts.items():
            self._applying[key] = (*self.of(account.tenant, None), account)

    def of(self, tenant: str, objective: str | None) -> tuple[Account, ...]:
        return self._applying.get((tenant, objective)) or self._applying.get((tenant, None), ())

    def charge_for(
        self, arrival: Arrival, input_tokens: int, weights: TokenWeights
    ) -> QuotaCharge | None:
        """It has taken nothing yet."""
        if not (accounts := self.of(arrival.tenant, arrival.objective)):
            return None
        known = arrival.max_output_tokens is not None
        each = (arrival.max_output_tokens or 0) if known else round(accounts[-1].usual_output)
        output = min(max(each * arrival.sequences, 0), LONGEST)
        expected = round(weights.cost(input_tokens, output))
        asked = expected if known else round(weights.cost(input_tokens, 0))
        return QuotaCharge(accounts, weights, asked, expected)

    def seed(
        self,
        period: Period,
        spent: Iterable[Spent],
        weights: Mapping[str, TokenWeights],
        now: float,
    ) -> None:
        totals = dict.fromkeys(self, 0.0)
        unweighted = TokenWeights()
        for each in spent:
            cost = weights.get(each.model, unweighted).cost(each.input_tokens, each.output_tokens)
            for account in self.of(each.tenant, each.objective):
                totals[account] += cost
        for account, budget in self.budgets:
            if budget.period == period:
                budget.seed(round(totals[account]), now)
