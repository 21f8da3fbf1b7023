"""Concurrency: which of a tenant's waiting requests the queues may see.

A tenant's requests for one model, priority and objective form a line. The queue is offered only as
many from its front as the tenant has places free. The rest are held: they take up room, but are in
no selection, are no demand, and make nobody pause. Every line is offered the same free places, so
that a full model does not keep the tenant from an idle one. But a line that has once been left with
none keeps one against the lines behind it, or a faster model would take each place as it came free.
"""

import bisect
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

from policies.heap import Heap
from router.flow.events import Outcome, Reject
from router.flow.quotas import Account
from router.flow.ticket import Ticket

if TYPE_CHECKING:
    from router.flow.model_queue import ModelQueue

_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Line:
    model: "ModelQueue"
    accounts: tuple[Account, ...] = ()
    tickets: list[Ticket] = field(default_factory=list)  # in the order of their queue
    offered: int = 0  # so many at the front are not held
    passed_over: bool = False

    @property
    def turn(self) -> tuple[int, float, int]:
        first = self.tickets[0].request
        return -first.priority, first.arrival, first.id

    def offer(self, count: int, now: float) -> bool:
        """Returns whether that changed anything."""
        count, before = min(count, len(self.tickets)), self.offered
        for ticket in self.tickets[count:before]:
            self.model.hold(ticket, now)
        for ticket in self.tickets[before:count]:
            self.model.offer(ticket, now)
        self.offered = count
        return count != before


class Lines:
    def __init__(self) -> None:
        self._lines: dict[str, dict[tuple[str, int, str | None], Line]] = {}  # by tenant
        self.unsettled: dict[str, None] = {}  # tenants whose lines or free places have changed

    def held(self, account: Account) -> int:
        lines = self._lines.get(account.tenant, {}).values()
        return sum(len(line.tickets) - line.offered for line in lines if account in line.accounts)

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._lines

    def join(self, model: "ModelQueue", ticket: Ticket, now: float) -> None:
        """The ticket comes held, unless it is its tenant's only one."""
        assert ticket.claim
        lines, key = self._lines.setdefault(ticket.arrival.tenant, {}), _key(ticket)
        if not (line := lines.get(key)):
            line = lines[key] = Line(model)
        line.accounts = ticket.claim.accounts
        place = bisect.bisect(line.tickets, ticket.rank, key=_rank)
        line.tickets.insert(place, ticket)
        ticket.lined_up = True
        if not ticket.held:
            line.offered += 1
        elif place < line.offered:
            line.offered += 1
            model.offer(ticket, now)
        self.unsettled[ticket.arrival.tenant] = None

    def leave(self, ticket: Ticket, to_run: bool = False) -> None:
        tenant, key = ticket.arrival.tenant, _key(ticket)
        line = self._lines[tenant][key]
        place = bisect.bisect_left(line.tickets, ticket.rank, key=_rank)
        if ticket not in line.tickets[place : place + 1]:  # a user's ordering is inconsistent
            place = line.tickets.index(ticket)
        del line.tickets[place]
        line.offered -= not ticket.held
        line.passed_over &= not to_run
        ticket.lined_up = False
        if not line.tickets:
            del self._lines[tenant][key]
            if not self._lines[tenant]:
                del self._lines[tenant]
        self.stir(tenant)

    def stir(self, tenant: str) -> None:
        if tenant in self._lines:
            self.unsettled[tenant] = None

    def stir_all(self) -> None:
        self.unsettled = dict.fromkeys(self._lines)

    def settle(self, now: float) -> list["ModelQueue"]:
        """Returns the models whose queues have changed."""
        changed = []
        while self.unsettled:
            lines = self._lines.get(self.unsettled.popitem()[0], {}).values()
            kept = defaultdict[Account, int](int)
            for line in sorted(lines, key=attrgetter("turn")):
                free = min(a.concurrency - a.running - kept[a] for a in line.accounts)
                if line.offer(max(int(free), 0), now):
                    changed.append(line.model)
                if not line.offered:
                    line.passed_over = True
                elif line.passed_over and line.model.pool.serving(None):
                    for account in line.accounts:
                        kept[account] += 1
        return changed


def _key(ticket: Ticket) -> tuple[str, int, str | None]:
    arrival = ticket.arrival
    return arrival.model, arrival.priority, arrival.objective


# MERGED deferred:
# MERGED Requests that wait for room in place of being refused, until their tenant's rates allow
# them.


SOONEST = 0.001


class Deferred:
    """In order of arrival, for each tenant and objective. They have taken no quota yet."""

    def __init__(self) -> None:
        self.due = math.inf  # never later than the first timer
        self._waiting: dict[str, dict[str | None, OrderedDict[Ticket, None]]] = {}
        self._timers: Heap[str] = Heap()

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._waiting

    def held(self, account: Account) -> int:
        queues = self._waiting.get(account.tenant, {}).items()
        return sum(len(queue) for name, queue in queues if account.objective in (None, name))

    def add(self, ticket: Ticket) -> None:
        tenant, objective = ticket.arrival.tenant, ticket.arrival.objective
        self._waiting.setdefault(tenant, {}).setdefault(objective, OrderedDict())[ticket] = None
        ticket.deferred = ticket.held = True
        self.wake(tenant)

    def remove(self, ticket: Ticket) -> None:
        queues, objective = self._waiting[ticket.arrival.tenant], ticket.arrival.objective
        del queues[objective][ticket]
        ticket.deferred = False
        if not queues[objective]:
            del queues[objective]
        if not queues:
            del self._waiting[ticket.arrival.tenant]
            self._timers.discard(ticket.arrival.tenant)
            self.due = -math.inf

    def wake(self, tenant: str) -> None:
        """Some of its quota may have come back early."""
        if tenant in self._waiting:
            self.due = -math.inf
            self._timers.put(tenant, self.due)

    def release(self, now: float) -> Iterator[tuple[Ticket, Reject | None]]:
        """Each whose wait is over: it has taken its share, unless a budget refuses it."""
        while self._timers and self._timers.first_key() <= now:
            self._timers.discard(tenant := self._timers.first())
            yield from self._release_next(tenant, now)
        self.due = self._timers.first_key() if self._timers else math.inf

    def _release_next(self, tenant: str, now: float) -> Iterator[tuple[Ticket, Reject | None]]:
        heads = [next(iter(queue)) for queue in self._waiting[tenant].values()]
        soonest = math.inf
        for ticket in sorted(heads, key=lambda t: (-t.request.priority, t.request.arrival)):
            assert ticket.claim
            refusal = ticket.claim.admit(ticket.arrival.id, now)
            if not refusal or refusal.outcome is not Outcome.RATE_LIMITED:
                self.remove(ticket)
                self.wake(tenant)
                yield ticket, refusal
                return
            soonest = min(soonest, refusal.retry_after)
        self._timers.put(tenant, now + max(soonest, SOONEST))
