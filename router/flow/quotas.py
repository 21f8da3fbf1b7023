"""What each tenant with limits has used of them, and what its open requests have set aside.

A tenant has an `Account`, and so has each of its objectives, models and keys that has limits. An
account has a quota for each limit on requests, tokens or money: a `Rate`, which comes back
steadily, or a `Budget`, which comes back on a date. Each request has a `QuotaCharge` on the
accounts that apply to it.

A request takes what it may need of each rate when it arrives, so a burst cannot pass before the
count moves. It takes more if it outgrows that, and gives back the rest when it ends.

A budget is never to be overrun. So before a request starts, it is granted a part of each budget
that no other request holds, and its answer ends where that grant does.

Every Router has all the accounts. Each tells the others what its requests have taken and hold, so
they can pass a limit together only by what they admit between two such reports.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from pydantic.alias_generators import to_snake

from router.flow.budgets import Budget, Calendar, Grant
from router.flow.config import (
    COST,
    DEFAULT_TARIFF,
    TOKENS,
    Charge,
    Limits,
    Tariff,
    TenantLimits,
    format_money,
    to_nanos,
)
from router.flow.events import (
    Allowance,
    Allowances,
    Arrival,
    HistorySeen,
    LimitUse,
    Outcome,
    PastRequest,
    Period,
    Reject,
    Rule,
    Scope,
    SpendingSeen,
    UsedElsewhere,
)
from router.flow.rates import ROUNDING, Rate, RateUse

# The part of a per-minute allowance that the lines of batches leave, or their tenant's other
# requests would all be refused. A job still gets the whole rate.
KEPT_FROM_JOBS = 0.5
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
BUDGETS: dict[str, tuple[Period, int]] = {
    "tokensPerDay": ("day", TOKENS),
    "tokensPerMonth": ("month", TOKENS),
    "costPerDay": ("day", COST),
    "costPerMonth": ("month", COST),
}

_QUOTAS = (REQUEST_RATE, TOKEN_RATE, *BUDGETS)
_quota_limits = attrgetter(*map(to_snake, _QUOTAS))

Quota = Rate | Budget
Claim = tuple[int, int]  # on a place under `concurrency`, as in `LimitUse`; the greatest goes first


class Accounts:
    """All the accounts. A scope has one only if the config limits it."""

    def __init__(self) -> None:
        self.calendar = Calendar()
        self.tariffs: dict[str, Tariff] = {}  # by model
        self.tenants: frozenset[str] = frozenset()  # those that have any account
        self.budgets: list[Budget] = []  # a new list whenever they change
        self.in_use: set[Account] = set()  # those with anything to tell other Routers
        self._accounts: dict[tuple[str | None, ...], Account] = {}  # by scope
        self._elsewhere: dict[str, list[Account]] = {}  # those in each other Router's last report

    def __iter__(self) -> Iterator[Account]:
        return iter(self._accounts.values())

    def configure(
        self,
        tenants: Mapping[str, TenantLimits],
        keys: Mapping[tuple[str, str], Limits],
        now: float,
    ) -> None:
        """Apply new limits. An account that remains keeps its usage."""
        known = self._accounts
        self._accounts = {}
        for scope, limits in _by_scope(tenants, keys):
            account = known.get(scope) or Account(scope)
            account.configure(limits, self.calendar, now)
            if account.quotas or account.concurrency < math.inf:
                self._accounts[scope] = account
        self.tenants = frozenset([account.scope.tenant for account in self])
        self.in_use.intersection_update(self)
        budgets = [budget for account in self for budget in account.budgets.values()]
        if budgets != self.budgets:
            self.budgets = budgets

    def of(
        self, tenant: str, objective: str | None, model: str | None, key: str | None
    ) -> tuple[Account, ...]:
        """Return the accounts that apply to a request, beginning with its tenant's own."""
        get = self._accounts.get
        found = (
            get((tenant, None, None, None)),
            get((tenant, None, model, None)) if model else None,
            get((tenant, None, None, key)) if key else None,
            get((tenant, objective, None, None)) if objective else None,
        )
        return tuple(filter(None, found))

    def applying_to(self, request: Arrival | PastRequest) -> tuple[Account, ...]:
        return self.of(request.tenant, request.objective, request.model, request.key)

    def tariff(self, model: str) -> Tariff:
        return self.tariffs.get(model, DEFAULT_TARIFF)

    def charge_for(self, arrival: Arrival, input_tokens: int) -> QuotaCharge | None:
        """Return a charge that has taken nothing yet, or None if no limit applies."""
        accounts = self.applying_to(arrival)
        if not accounts:
            return None
        known = arrival.max_output_tokens is not None
        each = (arrival.max_output_tokens or 0) if known else round(accounts[-1].usual_output)
        output = min(max(each * arrival.sequences, 0), MAX_OUTPUT_TOKENS)
        weights = self.tariff(arrival.model).weights
        expected = round(weights.cost(input_tokens, output))
        asked = expected if known else round(weights.cost(input_tokens, 0))
        return QuotaCharge(self, accounts, arrival, input_tokens, output, asked, expected)

    def seed(self, seen: SpendingSeen, now: float) -> None:
        """Bring the budgets of one period to what the usage ledger has billed."""
        totals = defaultdict[Account, list[int]](lambda: [0, 0])
        for scope, tokens, cost in seen.spent:
            for account in self.of(*scope):
                total = totals[account]
                total[TOKENS] += tokens
                total[COST] += cost
        for account in self:
            for budget in account.budgets.values():
                if budget.period == seen.period:
                    budget.seed(totals[account][budget.unit], seen.complete_until, now)

    def take_use(self, claims: Mapping[Account, Claim], held: Counter[Account]) -> list[LimitUse]:
        """Return what this Router's requests hold now, and have taken since the last call."""
        accounts = self.in_use.union(claims, held)
        uses = {each: each.take_use(claims.get(each), held[each]) for each in accounts}
        self.in_use = {account for account, use in uses.items() if use.running or use.granted}
        return list(uses.values())

    def count_elsewhere(self, report: UsedElsewhere, now: float) -> set[str]:
        """Count another Router's use, and return the tenants whose accounts that has changed."""
        before = self._elsewhere.pop(report.router, [])
        uses = {
            self._accounts[use.scope]: use for use in report.uses if use.scope in self._accounts
        }
        changed = {*before, *uses}
        for account in changed:
            account.count_elsewhere(report.router, uses.get(account), now)
        if uses:
            self._elsewhere[report.router] = list(uses)
        return {account.scope.tenant for account in changed}

    def seed_rates(
        self, history: HistorySeen, admitted: Iterable[tuple[QuotaCharge, float]], now: float
    ) -> None:
        """Bring the rates up to what ended requests, and open ones at these times, took."""
        uses = defaultdict[Rate, list[RateUse]](list)
        for past in history.requests:
            at = now - (past.started if past.waits_for_room else past.arrived)
            fit_by = now - past.started  # one that waited for a Router was admitted only then
            for account in self.applying_to(past):
                if isinstance(rate := account.quotas.get(REQUEST_RATE), Rate):
                    uses[rate].append((at, 1, fit_by))
                if isinstance(rate := account.quotas.get(TOKEN_RATE), Rate):
                    prompt, answer = _weighted_parts(past, self.tariff(past.model))
                    uses[rate] += (at, prompt, fit_by), (now - past.ended, answer, math.inf)
        for charge, admitted_at in admitted:
            for rate, amount in charge.readmit(admitted_at):
                uses[rate].append((charge.admitted_at, amount, math.inf))
        for rate, own in uses.items():
            rate.seed(own, now - history.seconds, now)


def _by_scope(
    tenants: Mapping[str, TenantLimits], keys: Mapping[tuple[str, str], Limits]
) -> Iterator[tuple[Scope, Limits]]:
    for tenant, limits in tenants.items():
        yield Scope(tenant), limits
        yield from ((Scope(tenant, objective=each.name), each) for each in limits.objectives)
        yield from ((Scope(tenant, model=each.name), each) for each in limits.models)
    yield from ((Scope(tenant, key=key), limits) for (tenant, key), limits in keys.items())


def _weighted_parts(past: PastRequest, tariff: Tariff) -> tuple[float, float]:
    """Divide what a request was billed between its prompt and its answer, by today's weights."""
    prompt = tariff.weights.cost(past.input_tokens, 0)
    whole = tariff.weights.cost(past.input_tokens, past.output_tokens)
    billed = whole if past.weighted_tokens is None else past.weighted_tokens
    prompt = prompt * billed / whole if whole else billed
    return prompt, billed - prompt


@dataclass(eq=False, slots=True)
class Account:
    """The limits and usage of one scope."""

    scope: Scope
    concurrency: float = math.inf
    running: int = 0  # at all Routers
    quotas: dict[str, Quota] = field(default_factory=dict)  # by the name of the limit
    budgets: dict[str, Budget] = field(default_factory=dict)  # some of those
    usual_output: float = FIRST_OUTPUT_GUESS
    claims_elsewhere: dict[str, Claim] = field(default_factory=dict)  # by Router
    _elsewhere: dict[str, LimitUse] = field(default_factory=dict)  # each Router's last report
    _values: tuple[float, ...] = ()  # of `_QUOTAS`, as last configured

    @property
    def running_here(self) -> int:
        return self.running - sum([use.running for use in self._elsewhere.values()])

    @property
    def held_elsewhere(self) -> int:
        return sum([use.held for use in self._elsewhere.values()])

    def places_for(self, claim: Claim) -> float:
        """Return the free places, less one for each other Router that has a greater claim."""
        ahead = sum([other > claim for other in self.claims_elsewhere.values()])
        return self.concurrency - self.running - ahead

    def configure(self, limits: Limits, calendar: Calendar, now: float) -> None:
        """Apply new limits. A quota that remains keeps its usage."""
        self.concurrency = limits.concurrency
        if (values := _quota_limits(limits)) == self._values:
            return
        known = self.quotas
        self.quotas, self._values = {}, values
        for name, limit in zip(_QUOTAS, values, strict=True):
            if limit < math.inf:
                if quota := known.get(name):
                    quota.used(now)  # until now, it drained at the old pace
                else:
                    quota = Budget(*BUDGETS[name], calendar) if name in BUDGETS else Rate(limit)
                quota.limit = to_nanos(limit) if is_money(quota) else limit
                self.quotas[name] = quota
        self.budgets = {name: q for name, q in self.quotas.items() if isinstance(q, Budget)}

    def take_use(self, claim: Claim | None, held: int) -> LimitUse:
        taken = {name: quota.unreported for name, quota in self.quotas.items() if quota.unreported}
        for quota in self.quotas.values():
            quota.unreported = 0
        granted = {name: (b.granted, b.grants) for name, b in self.budgets.items() if b.grants}
        return LimitUse(self.scope, self.running_here, taken, granted, claim, held)

    def count_elsewhere(self, router: str, use: LimitUse | None, now: float) -> None:
        """Replace what another Router's requests hold, and add what they have taken."""
        if last := self._elsewhere.pop(router, None):
            self.running -= last.running
        self.claims_elsewhere.pop(router, None)
        for budget in self.budgets.values():
            budget.granted_elsewhere.pop(router, None)
        if not use:
            return
        self._elsewhere[router] = use
        self.running += use.running
        if use.claim:
            self.claims_elsewhere[router] = use.claim
        for name in use.taken.keys() & self.quotas:
            self.quotas[name].add(use.taken[name], now)
        for name in use.granted.keys() & self.budgets:
            self.budgets[name].granted_elsewhere[router] = use.granted[name]

    def describe_limit(self, name: str) -> tuple[str, Rule]:
        """Return a sentence on one of its limits, and the setting that it is."""
        tenant, objective, model, key = self.scope
        quota = self.quotas[name]
        limit = _format(quota.limit, quota)
        rule = Rule("tenant", name, limit if is_money(quota) else quota.limit)
        whose = ""
        if objective:
            whose, rule = f", objective {objective!r},", rule._replace(scope="tenant-objective")
        elif model:
            whose, rule = f", model {model!r},", rule._replace(scope="tenant-model")
        elif key:
            whose, rule = f", key {key!r},", rule._replace(scope="key")
        return f"Tenant {tenant!r}{whose} has a {name} limit of {limit}.", rule


def is_money(quota: Quota) -> bool:
    return isinstance(quota, Budget) and quota.unit == COST


def _format(amount: float, quota: Quota) -> str:
    return format_money(amount) if is_money(quota) else f"{amount:.0f}"


@dataclass(eq=False, slots=True)
class QuotaCharge:
    """What one open request has taken from the quotas of its accounts."""

    book: Accounts
    accounts: tuple[Account, ...]
    arrival: Arrival
    input_tokens: int  # an estimate
    output_tokens: int  # all that it asks for, or else a guess
    # In weighted tokens. A rate judges a request by `asked`, and takes `expected`. They differ by a
    # guess at the answer's length, for which nobody should be rejected.
    asked: float
    expected: float
    # When `admit` accepted it. If that never happened, the rate limits refund nothing.
    admitted_at: float = -math.inf
    requests: list[Quota] = field(default_factory=list)  # the quotas that it took a request from
    tokens: dict[Quota, float] = field(default_factory=dict)  # what it took of the others
    budgets: list[Budget] = field(default_factory=list)  # those of its accounts, once it has taken
    grant: Grant | None = None  # from its first start to its end, if it has any budget
    wants_grant: bool = False  # its turn came while other requests held the budget

    @property
    def tariff(self) -> Tariff:
        """Its model's tariff now. Like its bill, a request goes by the one in force at its end."""
        return self.book.tariff(self.arrival.model)

    @property
    def sequences(self) -> int:
        return min(self.arrival.sequences or 1, MAX_OUTPUT_TOKENS)

    @property
    def least(self) -> Charge:
        """What a budget judges it by: its prompt, and a first token for each choice."""
        first_tokens = 0 if self.arrival.max_output_tokens == 0 else self.sequences
        return self.tariff.charge(self.input_tokens, first_tokens)

    @property
    def free_places(self) -> float:
        """How many more requests may run under the tightest `concurrency` of its accounts."""
        return min([each.concurrency - each.running for each in self.accounts], default=math.inf)

    @property
    def has_rival_elsewhere(self) -> bool:
        """Whether a request at another Router waits for one of those places."""
        return any(each.claims_elsewhere for each in self.accounts)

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
        tariff = self.tariff
        budgets = [(each, *each.free(now)) for each in self.budgets if each.binds(tariff)]
        asked = tariff.charge(self.input_tokens, self.output_tokens)
        has_max = self.arrival.max_output_tokens is not None
        if has_max and all(asked[budget.unit] <= free for budget, free, _ in budgets):
            return Grant(asked, None)
        least = self.least
        room = whole = math.inf  # the tokens for each choice in what is free, and in what is left
        others = 0
        for budget, free, grants in budgets:
            if free < least[budget.unit]:
                return None
            others = max(others, grants)
            per_input, per_output = tariff.per_token[budget.unit]
            if step := per_output * self.sequences:
                prompt = per_input * self.input_tokens
                room = min(room, (free - prompt) / step)
                whole = min(whole, (budget.left(now) - prompt) / step)
        if room == math.inf:
            return Grant(least, None)
        ample = max(AMPLE_OUTPUT, AMPLE_TIMES_USUAL * self.accounts[-1].usual_output)
        if room < min(ample, whole / 2):
            return None
        if not has_max:
            share = max(room / BURST, LONG_OUTPUT / (others + 1))
            room = min(room, max(min(share, room / (others + 2)), ample))
        most = max(int(min(room + ROUNDING, MAX_OUTPUT_TOKENS)), 1) * self.sequences
        return Grant(tariff.charge(self.input_tokens, most), most)

    def hold(self, grant: Grant) -> None:
        """Keep a grant from other requests until this one ends."""
        self.grant = grant
        self.wants_grant = False
        self.book.in_use.update(self.accounts)
        for budget in self.budgets:
            budget.hold(grant, +1)

    def hold_as_before(self, max_output_tokens: int | None) -> None:
        """Hold a grant for a request that started under an earlier Router, or with no budget."""
        output = self.output_tokens if max_output_tokens is None else max_output_tokens
        self.hold(Grant(self.tariff.charge(self.input_tokens, output), max_output_tokens))

    def take(self, now: float, rates_paid: bool = False) -> None:
        """Take the request's share of each quota that it has not yet taken from, full or not.

        With `rates_paid` it was admitted earlier, so the per-minute limits are not charged again.
        """
        self.book.in_use.update(self.accounts)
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
                            quota.hold(self.grant, +1)
                    elif not rates_paid:
                        quota.take(share, now)

    def follow_new_limits(self) -> None:
        """Put the request under today's accounts. A budget that has gone no longer binds it."""
        accounts = self.accounts = self.book.applying_to(self.arrival)
        remaining = [quota for account in accounts for quota in account.quotas.values()]
        self.budgets = [budget for budget in self.budgets if budget in remaining]

    def count_running(self, change: int) -> None:
        self.book.in_use.update(self.accounts)
        for account in self.accounts:
            account.running += change

    def grow(self, input_tokens: int, output_tokens: int, now: float) -> None:
        """Take more from each quota whose share the request has outgrown."""
        charge = self.tariff.charge(input_tokens, output_tokens)
        for quota, taken in self.tokens.items():
            if (owed := charge[quota.unit]) > taken:
                quota.take(owed - taken, now)
                self.tokens[quota] = owed

    def settle(self, input_tokens: int, output_tokens: int, cached_tokens: int, now: float) -> None:
        """Replace what was taken by what was used. With no tokens, it is no request either."""
        charge = self.tariff.charge(input_tokens, output_tokens, cached_tokens)
        age = now - self.admitted_at
        self.book.in_use.update(self.accounts)
        for quota, taken in self.tokens.items():
            quota.settle(taken, charge[quota.unit], age, now)
        if self.grant:
            for budget in self.budgets:
                budget.hold(self.grant, -1)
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
                    if self._is_spent(quota, now):
                        return self.spent_budget(now)
                    continue
                amount = 1 if name == REQUEST_RATE else self.asked
                if self.arrival.job_left:
                    amount += quota.limit * KEPT_FROM_JOBS
                if (wait := quota.wait_for(amount, now)) > longest:
                    longest = wait
                    cause = (account, name, quota)
        return self._reject(Outcome.RATE_LIMITED, longest, *cause, now) if cause else None

    def spent_budget(self, now: float) -> Reject | None:
        """Return a rejection if any budget allows no answer at all, naming the last to renew."""
        spent = [
            (budget.renews_in(now), account, name, budget)
            for account in self.accounts
            for name, budget in account.budgets.items()
            if self._is_spent(budget, now)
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

    def _is_spent(self, budget: Budget, now: float) -> bool:
        return budget.left(now) < (self.least[budget.unit] or 1) and budget.binds(self.tariff)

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
        detail, rule = account.describe_limit(name)
        if isinstance(quota, Budget):
            used, least = _format(quota.spent(now), quota), _format(self.least[quota.unit], quota)
            detail += f" {used} are used, and the prompt and a first token come to {least}."
        elif name == TOKEN_RATE:
            used = f"{quota.used(now):.0f} are used or set aside"
            detail += f" {used}, and the prompt and max_tokens come to {self.asked:.0f}."
        return Reject(self.arrival.id, outcome, wait, detail, self.allowances(now), rule)
