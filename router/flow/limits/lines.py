"""Concurrency: which of a tenant's waiting requests the queues may see.

A tenant's requests for one model, priority and objective form a line. The queue is offered only as
many from its front as the tenant has places free. The rest are held: they take up room, but are in
no selection, are no demand, and make nobody pause. Every line is offered the same free places, so
that a full model does not keep the tenant from an idle one. But a line that has once been left with
none keeps one against the lines behind it, or a faster model would take each place as it came free.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

from router.flow.limits.accounts import Account
from router.flow.ticket import Ticket

if TYPE_CHECKING:
    from router.flow.model import ModelQueue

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
