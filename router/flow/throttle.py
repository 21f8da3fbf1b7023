"""Keeps a tenant's requests out of the queues while its own limits do not allow them.

A throttled request cannot be dispatched, is no reason to add a replica, and preempts nobody. The
throttles only say which requests should move; `state_machine` moves them.
"""

import bisect
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter, methodcaller

from policies.heap import Heap
from router.flow.events import Outcome, Reject
from router.flow.quotas import Account, Claim
from router.flow.ticket import Ticket

SHORTEST_WAIT = 0.001

_LineKey = tuple[str, int, str | None, str | None]  # model, priority, objective and key
_Queues = dict[tuple[Account, ...], OrderedDict[Ticket, None]]
_sort_key = attrgetter("sort_key")


@dataclass(eq=False, slots=True)
class _Line:
    """One tenant's waiting requests for one model, priority, objective and key."""

    model: str
    accounts: tuple[Account, ...] = ()
    tickets: list[Ticket] = field(default_factory=list)  # in the order of their queue
    queued: int = 0  # this many at the front are queued, and the rest are throttled
    passed_over: bool = False  # it has been left with no place since one of its requests last ran
    reports_waited: int = 0  # how often other Routers have been told since then
    has_replica: bool = False

    @property
    def claim(self) -> Claim:
        return self.tickets[0].request.priority, self.reports_waited

    def turn(self, last_runs: dict[str | None, int]) -> tuple[int, int, float, int]:
        """Return its place: by priority, then by whose key has waited longest, then by age."""
        ticket = self.tickets[0]
        first = ticket.request
        return -first.priority, last_runs.get(ticket.arrival.key, -1), first.arrival, first.id


class ConcurrencyThrottle:
    """Lets as many of a tenant's requests into a queue as its `concurrency` has places free.

    A tenant has a line for each model, priority, objective and key. Every line may use the same
    free places, so that a full model does not keep the tenant from an idle one. But a line that has
    been passed over reserves one place, or a faster model would take each place as it came free.
    For the same reason, a Router leaves a place for each other Router that has waited longer.
    """

    def __init__(self) -> None:
        self.changed: dict[str, None] = {}  # the tenants that need a `rebalance`, in order
        self._lines: dict[str, dict[_LineKey, _Line]] = {}  # by tenant
        self._line_of: dict[Ticket, _Line] = {}
        # For each tenant that has lines, the number of each key's latest run.
        self._last_runs = defaultdict[str, dict[str | None, int]](dict)
        self._runs = itertools.count()

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._lines

    def tracks(self, ticket: Ticket) -> bool:
        return ticket in self._line_of

    def count(self, account: Account) -> int:
        """Return the number of an account's requests that are throttled here."""
        lines = self._lines.get(account.scope.tenant, {}).values()
        return sum(len(line.tickets) - line.queued for line in lines if account in line.accounts)

    def count_all(self) -> Counter[Account]:
        counts = Counter[Account]()
        for lines in self._lines.values():
            for line in lines.values():
                counts.update(dict.fromkeys(line.accounts, len(line.tickets) - line.queued))
        return counts

    def add(self, ticket: Ticket) -> bool:
        """Track a waiting ticket. Return True if it is throttled but sorts ahead of a queued one.

        The caller must then queue it. A ticket may come already queued only as its tenant's first.
        """
        assert ticket.charge
        lines = self._lines.setdefault(ticket.arrival.tenant, {})
        key = _line_key(ticket)
        line = lines.get(key) or lines.setdefault(key, _Line(ticket.arrival.model))
        line.accounts = ticket.charge.accounts
        index = bisect.bisect(line.tickets, ticket.sort_key, key=_sort_key)
        line.tickets.insert(index, ticket)
        self._line_of[ticket] = line
        self.changed[ticket.arrival.tenant] = None
        overtakes = ticket.throttled and index < line.queued
        if overtakes or not ticket.throttled:
            line.queued += 1
        return overtakes

    def discard(self, ticket: Ticket, to_run: bool = False) -> None:
        """Stop tracking a ticket, if it is tracked."""
        line = self._line_of.pop(ticket, None)
        if not line:
            return
        index = bisect.bisect_left(line.tickets, ticket.sort_key, key=_sort_key)
        if ticket not in line.tickets[index : index + 1]:  # a user's ordering is inconsistent
            index = line.tickets.index(ticket)
        del line.tickets[index]
        if not ticket.throttled:
            line.queued -= 1
        tenant = ticket.arrival.tenant
        if to_run:
            line.passed_over, line.reports_waited = False, 0
            self._last_runs[tenant][ticket.arrival.key] = next(self._runs)
        if not line.tickets:
            del self._lines[tenant][_line_key(ticket)]
            if not self._lines[tenant]:
                del self._lines[tenant]
                self._last_runs.pop(tenant, None)
        self.mark_changed(tenant)

    def take_claims(self) -> dict[Account, Claim]:
        """Return the greatest claim of a passed-over line on each account, for the next report."""
        claims: dict[Account, Claim] = {}
        for lines in self._lines.values():
            for line in lines.values():
                line.reports_waited += line.passed_over
                limited = [each for each in line.accounts if each.concurrency < math.inf]
                # A place that another Router leaves is no use while this one alone fills a limit.
                could_run = all(each.running_here < each.concurrency for each in limited)
                if line.passed_over and line.has_replica and could_run:
                    claims |= {
                        each: max(claims.get(each, line.claim), line.claim) for each in limited
                    }
        return claims

    def mark_changed(self, tenant: str) -> None:
        if tenant in self._lines:
            self.changed[tenant] = None

    def mark_all_changed(self) -> None:
        self.changed = dict.fromkeys(self._lines)

    def rebalance(self, has_replica: Callable[[str], bool]) -> Iterator[tuple[Ticket, bool]]:
        """Yield each ticket that must move, with True if it has gained a place and False if not."""
        while self.changed:
            tenant, _ = self.changed.popitem()
            reserved = defaultdict[Account, int](int)
            turn = methodcaller("turn", self._last_runs.get(tenant, {}))
            for line in sorted(self._lines.get(tenant, {}).values(), key=turn):
                line.has_replica = has_replica(line.model)
                free = min([a.places_for(line.claim) - reserved[a] for a in line.accounts])
                before = line.queued
                line.queued = min(max(int(free), 0), len(line.tickets))
                for ticket in line.tickets[line.queued : before]:
                    yield ticket, False
                for ticket in line.tickets[before : line.queued]:
                    yield ticket, True
                if not line.queued:
                    line.passed_over = True
                elif line.passed_over and line.has_replica:
                    for account in line.accounts:
                        reserved[account] += 1


class RateThrottle:
    """Holds requests that wait for room until their tenant's per-minute limits allow them.

    Any other request over such a limit is rejected at once. It also holds any request that waits
    for a grant of its tenant's budget. Those that are under the same limits go in order.
    """

    def __init__(self) -> None:
        self.due = math.inf  # when `ready` should next be called; never too late
        self._waiting: dict[str, _Queues] = {}  # by tenant
        self._queue_of: dict[Ticket, tuple[Account, ...]] = {}
        self._timers: Heap[str] = Heap()  # of tenants

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._waiting

    def count(self, account: Account) -> int:
        """Return the number of an account's requests that are throttled here."""
        queues = self._waiting.get(account.scope.tenant, {}).items()
        return sum(len(queue) for accounts, queue in queues if account in accounts)

    def count_all(self) -> Counter[Account]:
        counts = Counter[Account]()
        for queues in self._waiting.values():
            for accounts, queue in queues.items():
                counts.update(dict.fromkeys(accounts, len(queue)))
        return counts

    def add(self, ticket: Ticket) -> None:
        assert ticket.charge
        accounts = self._queue_of[ticket] = ticket.charge.accounts
        queues = self._waiting.setdefault(ticket.arrival.tenant, {})
        queues.setdefault(accounts, OrderedDict())[ticket] = None
        self.wake(ticket.arrival.tenant)

    def remove(self, ticket: Ticket) -> None:
        tenant = ticket.arrival.tenant
        accounts = self._queue_of.pop(ticket)
        queues = self._waiting[tenant]
        del queues[accounts][ticket]
        if not queues[accounts]:
            del queues[accounts]
        if not queues:
            del self._waiting[tenant]
            self._timers.discard(tenant)
            self.due = -math.inf

    def wake(self, tenant: str) -> None:
        """Check a tenant's requests again at once, since some of its quota may have come back."""
        if tenant in self._waiting:
            self.due = -math.inf
            self._timers.put(tenant, self.due)

    def ready(self, now: float) -> Iterator[tuple[Ticket, Reject | None]]:
        """Yield each ticket that has now taken its quota, or that a spent budget rejects.

        The caller must `remove` each one before it asks for the next.
        """
        while self._timers and self._timers.first_key() <= now:
            tenant = self._timers.first()
            self._timers.discard(tenant)
            if found := self._next_ready(tenant, now):
                self.wake(tenant)
                yield found
        self.due = self._timers.first_key() if self._timers else math.inf

    def _next_ready(self, tenant: str, now: float) -> tuple[Ticket, Reject | None] | None:
        """Return the tenant's first ticket whose wait is over, or else set the tenant's timer."""
        heads = [next(iter(queue)) for queue in self._waiting[tenant].values()]
        soonest = math.inf
        for ticket in sorted(heads, key=lambda t: (-t.request.priority, t.request.arrival)):
            assert ticket.charge
            rejection = ticket.charge.admit(now)
            if not rejection or rejection.outcome is not Outcome.RATE_LIMITED:
                return ticket, rejection
            soonest = min(soonest, rejection.retry_after)
        self._timers.put(tenant, now + max(soonest, SHORTEST_WAIT))
        return None


def _line_key(ticket: Ticket) -> _LineKey:
    arrival = ticket.arrival
    return arrival.model, arrival.priority, arrival.objective, arrival.key
