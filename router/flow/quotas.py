"""What each tenant with limits has used of them, and what its open requests have set aside.

A tenant has an `Account`, and so has each of its objectives that has limits. An account has a quota
for each limit on requests or tokens: a `Rate`, which comes back steadily, or a `Budget`, which
comes back on a date. Each request has a `QuotaCharge` on the accounts that apply to it.

A request takes what it may need of each rate when it arrives, so a burst cannot pass before the
count moves. It takes more if it outgrows that, and gives back the rest when it ends.

A budget is never to be overrun. So before a request starts, it is granted a part of each budget
that no other request holds, and its answer ends where that grant does.
"""

from __future__ import annotations

import itertools
import math
from calendar import timegm
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from router.flow.config import Limits, TenantLimits, TokenWeights
from router.flow.events import (
    Allowance,
    Allowances,
    Arrival,
    HistorySeen,
    Outcome,
    Period,
    Reject,
    Rule,
    Spent,
)

MINUTE = 60.0
DAY = 86_400.0
ROUNDING = 1e-6  # of a request or a token

# The tokens set aside for an answer with no `max_tokens`, until the tenant has had such an answer.
FIRST_OUTPUT_GUESS = 256.0
OUTPUT_GUESS_STEP = 0.1  # the weight of the latest answer in that guess
MAX_OUTPUT_TOKENS = 10**9  # a larger `max_tokens` counts as this, so that sums stay exact
# A grant is ample if it allows each choice this many tokens, and this many times the usual answer.
AMPLE_OUTPUT = 8192
AMPLE_TIMES_USUAL = 4
# With no `max_tokens`, a request leaves room for a burst of this many others. But the first few
# get more, up to a very long answer for one that is alone.
BURST = 128
LONG_OUTPUT = 131_072
BUDGET_RECHECK = 1.0  # how often a request that waits for a grant looks whether a budget renewed

REQUEST_RATE = "requestsPerMinute"
TOKEN_RATE = "tokensPerMinute"
BUDGET_PERIODS: dict[str, Period] = {"tokensPerDay": "day", "tokensPerMonth": "month"}

_Use = tuple[float, float, bool]  # of a rate: when, how much, and whether it had to fit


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

    def get(self, tenant: str, objective: str | None) -> Account | None:
        return self._accounts.get((tenant, objective))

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
        first = (
            0 if arrival.max_output_tokens == 0 else min(arrival.sequences or 1, MAX_OUTPUT_TOKENS)
        )
        least = round(token_weights.cost(input_tokens, first))
        return QuotaCharge(accounts, token_weights, arrival, input_tokens, asked, expected, least)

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

    def seed_rates(
        self,
        history: HistorySeen,
        admitted: Iterable[tuple[QuotaCharge, float]],
        token_weights: Mapping[str, TokenWeights],
        now: float,
    ) -> None:
        """Bring the rates up to what ended requests, and open ones at these times, took."""
        uses = defaultdict[Rate, list[_Use]](list)
        unweighted = TokenWeights()
        for past in history.requests:
            at = now - (past.started if past.waits_for_room else past.arrived)
            for account in self.of(past.tenant, past.objective):
                if isinstance(rate := account.quotas.get(REQUEST_RATE), Rate):
                    uses[rate].append((at, 1, True))
                if isinstance(rate := account.quotas.get(TOKEN_RATE), Rate):
                    weights = token_weights.get(past.model, unweighted)
                    uses[rate].append((at, weights.cost(past.input_tokens, 0), True))
                    uses[rate].append(
                        (now - past.ended, weights.cost(0, past.output_tokens), False)
                    )
        for charge, admitted_at in admitted:
            for rate, amount in charge.readmit(admitted_at):
                uses[rate].append((charge.admitted_at, amount, False))
        for rate, own in uses.items():
            rate.seed(own, now - history.seconds, now)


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
        written = limits.model_dump(exclude={"name", "objectives", "models", "concurrency"})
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


class Grant(Struct, frozen=True, gc=False):
    """The part of its budgets that one request may use, and no other."""

    tokens: float  # weighted
    max_output_tokens: int | None  # None if all that it asks for is covered


@dataclass(eq=False, slots=True)
class QuotaCharge:
    """What one open request has taken from the quotas of its accounts."""

    accounts: tuple[Account, ...]
    token_weights: TokenWeights
    arrival: Arrival
    input_tokens: int  # an estimate
    # In weighted tokens. A rate judges a request by `asked`, and takes `expected`. They differ by a
    # guess at the answer's length, for which nobody should be rejected.
    asked: float
    expected: float
    least: float  # what a budget judges it by: its prompt, and a first token for each choice
    # When `admit` accepted it. If that never happened, the rate limits refund nothing.
    admitted_at: float = -math.inf
    requests: list[Quota] = field(default_factory=list)  # the quotas that it took a request from
    tokens: dict[Quota, float] = field(default_factory=dict)  # the tokens taken, by quota
    budgets: list[Budget] = field(default_factory=list)  # those of its accounts, once it has taken
    grant: Grant | None = None  # from its first start to its end, if it has any budget
    wants_grant: bool = False  # its turn came while other requests held the budget

    @property
    def free_places(self) -> float:
        """How many more requests may run under the tightest `concurrency` of its accounts."""
        return min([each.concurrency - each.running for each in self.accounts], default=math.inf)

    def admit(self, now: float) -> Reject | None:
        """Take the request's share of every quota, or take nothing and return its rejection.

        One that `wants_grant` has taken those already, and now takes its grant in the same way.
        """
        if self.wants_grant:
            if grant := self.offer(now):
                self.hold(grant)
                return None
            waits = Reject(self.arrival.id, Outcome.RATE_LIMITED, BUDGET_RECHECK)
            return self.spent_budget(now) or waits
        rejection = self.rejection(now)
        if not rejection:
            self.admitted_at = now
            self.take(now)
        return rejection

    def readmit(self, admitted_at: float) -> Iterator[tuple[Rate, float]]:
        """Yield what the request has taken of each rate. It may be from an earlier Router."""
        recovered = self.admitted_at == -math.inf
        if recovered:
            self.admitted_at = admitted_at
        for account in self.accounts:
            if isinstance(rate := account.quotas.get(REQUEST_RATE), Rate):
                if recovered:
                    self.requests.append(rate)
                yield rate, 1
            if isinstance(rate := account.quotas.get(TOKEN_RATE), Rate):
                yield rate, self.tokens[rate]

    def offer(self, now: float) -> Grant | None:
        """Return the grant that the request could have now, or None if it should not start.

        It gets all that it asks for if that is free. Otherwise it waits for other requests to end,
        unless what is free is ample or is at least half of what is left. With no `max_tokens`, it
        leaves most of what is free for others, but never takes less than is ample.
        """
        free = left = math.inf
        others = 0
        for budget in self.budgets:
            remaining = budget.left(now)
            left = min(left, remaining)
            free = min(free, remaining - budget.granted)
            others = max(others, budget.grants)
        if self.arrival.max_output_tokens is not None and self.asked <= free:
            return Grant(self.asked, None)
        if free < self.least:
            return None
        sequences = min(self.arrival.sequences or 1, MAX_OUTPUT_TOKENS)
        prompt = self.token_weights.input * self.input_tokens
        step = self.token_weights.output * sequences  # of one more token for each choice
        if not step or free == math.inf:
            return Grant(prompt, None)
        room = (free - prompt) / step
        ample = max(AMPLE_OUTPUT, AMPLE_TIMES_USUAL * self.accounts[-1].usual_output)
        if room < min(ample, (left - prompt) / step / 2):
            return None
        if self.arrival.max_output_tokens is None:
            share = max(room / BURST, LONG_OUTPUT / (others + 1))
            room = min(room, max(min(share, room / (others + 2)), ample))
        each = max(int(min(room + ROUNDING, MAX_OUTPUT_TOKENS)), 1)
        return Grant(round(prompt + each * step), each * sequences)

    def hold(self, grant: Grant) -> None:
        """Keep a grant from other requests until this one ends."""
        self.grant = grant
        self.wants_grant = False
        for budget in self.budgets:
            budget.hold(grant.tokens, +1)

    def hold_as_before(self, max_output_tokens: int | None) -> None:
        """Hold a grant for a request that started under an earlier Router, or with no budget."""
        if max_output_tokens is None:
            self.hold(Grant(self.expected, None))
        else:
            cost = self.token_weights.cost(self.input_tokens, max_output_tokens)
            self.hold(Grant(round(cost), max_output_tokens))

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
                    if isinstance(quota, Budget):
                        self.budgets.append(quota)
                        if self.grant:
                            quota.hold(self.grant.tokens, +1)
                    elif not rates_paid:
                        quota.take(share, now)

    def move_to(self, accounts: tuple[Account, ...]) -> None:
        """Put the request under new accounts. A budget that has gone no longer holds it back."""
        self.accounts = accounts
        remaining = [quota for account in accounts for quota in account.quotas.values()]
        self.budgets = [budget for budget in self.budgets if budget in remaining]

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
        if self.grant:
            for budget in self.budgets:
                budget.hold(self.grant.tokens, -1)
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

    def rejection(self, now: float) -> Reject | None:
        """Return a rejection if any quota is short: by a spent budget, or by the longest wait."""
        longest = 0.0
        cause = None
        for account in self.accounts:
            for name, quota in account.quotas.items():
                if isinstance(quota, Budget):
                    if not quota.has_left(self.least, now):
                        return self.spent_budget(now)
                elif (
                    wait := quota.wait_for(1 if name == REQUEST_RATE else self.asked, now)
                ) > longest:
                    longest = wait
                    cause = (account, name, quota)
        return self._reject(Outcome.RATE_LIMITED, longest, *cause, now) if cause else None

    def spent_budget(self, now: float) -> Reject | None:
        """Return a rejection if any budget allows no answer at all, naming the last to renew."""
        spent = [
            (quota.renews_in(now), account, name, quota)
            for account in self.accounts
            for name, quota in account.quotas.items()
            if isinstance(quota, Budget) and not quota.has_left(self.least, now)
        ]
        if not spent:
            return None
        last = max(spent, key=lambda each: each[0])
        return self._reject(Outcome.BUDGET_SPENT, *last, now)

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
        self, outcome: Outcome, wait: float, account: Account, name: str, quota: Quota, now: float
    ) -> Reject:
        detail = account.describe_limit(name, quota.limit)
        if isinstance(quota, Budget):
            used = f"{quota.spent(now):.0f} are used"
            detail += f" {used}, and the prompt and a first token come to {self.least:.0f}."
        elif name == TOKEN_RATE:
            used = f"{quota.used(now):.0f} are used or set aside"
            detail += f" {used}, and the prompt and max_tokens come to {self.asked:.0f}."
        rule = Rule("tenant-objective" if account.objective else "tenant", name, quota.limit)
        return Reject(self.arrival.id, outcome, wait, detail, self.allowances(now), rule)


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

    def seed(self, uses: list[_Use], complete_since: float, now: float) -> None:
        """Raise the usage to what these uses leave. The two are not added, since they overlap.

        A tenant that is always at its limit takes no more than drains away, which from a full
        allowance would leave it full. So where the uses begin, none is taken to have been left.
        """
        replay = Rate(self.limit)
        start = (complete_since, 0.0, False)
        uses = sorted([*uses, start], key=lambda use: (use[0], not use[2]))
        replay._at = uses[0][0]
        for use in uses:
            at, amount, had_to_fit = use
            used = replay.used(at)
            if use is start:
                used = max(used, self.limit)
            elif had_to_fit:  # whatever the limit then was, it left room for this
                used = min(used, self.limit - self.share_of(amount))
            replay._used = used + amount
        self._used = max(self.used(now), replay.used(now))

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
        self._open = 0.0  # by requests that have not
        self.granted = 0.0  # to those, including what they have used
        self.grants = 0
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
        """Return how much to take at first, which is nothing: a grant sets tokens aside."""
        return 0.0

    def left(self, now: float) -> float:
        return self.limit - self.spent(now)

    def has_left(self, amount: float, now: float) -> bool:
        return self.spent(now) + (amount or 1) <= self.limit

    def hold(self, tokens: float, change: int) -> None:
        """Count one grant of these tokens more, or one fewer."""
        self.grants += change
        self.granted = self.granted + change * tokens if self.grants else 0.0

    def renews_in(self, now: float) -> float:
        self.spent(now)
        return self._renews_at - now - self._calendar.offset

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
