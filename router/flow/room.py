"""For the request whose turn it is: what room it may use, why it has none, and how to get it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from router.flow.headroom import Headroom
from router.flow.ledger import ReplicaLoad
from router.flow.pool import Pool
from router.flow.preemption import fewest_victims
from router.flow.queues import Queues
from router.flow.settings import FlowControl
from router.flow.ticket import Ticket
from router.flow.waits import Cause

# A search for victims scans the running requests, so one that finds none is not repeated at once.
SEARCH_EVERY = 0.05
DIAGNOSE_EVERY = 0.05  # likewise, for what the replicas are short of
MIN_RECHECK = 0.001


class Preemptor:
    def __init__(
        self, control: FlowControl, queues: Queues, pool: Pool, tickets: Mapping[int, Ticket]
    ) -> None:
        self.control = control
        self.headroom = Headroom()
        self.sheddable = Counter[int]()  # running requests, by priority
        self.pausing: set[Ticket] = set()  # told to pause, and not yet heard from
        self._bands, self._pool, self._tickets = queues.bands, pool, tickets
        self._next_search, self._search_put_off = -math.inf, False
        self._obstacle: str = Cause.FULL
        self._diagnosed_at, self._diagnosed_under = -math.inf, 1.0

    def ceiling(self, ticket: Ticket, now: float) -> float:
        band = self._bands[ticket.request.priority]
        # A band that is owed goes first, so a ceiling that held it back would hold back all.
        if band.owed:
            return 1.0
        return band.rules.ceiling or self.headroom.ceiling(band.priority, now)

    def obstacle(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> str:
        """Why none of these replicas took it."""
        if now >= self._diagnosed_at + DIAGNOSE_EVERY or ceiling != self._diagnosed_under:
            self._diagnosed_at, self._diagnosed_under = now, ceiling
            fits = ceiling < 1 and self._pool.with_room(ticket, able, 1.0, now)
            self._obstacle = Cause.CEILING if fits else self._shortage(ticket, able, now)
        return self._obstacle

    def victims_for(self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float) -> list[Ticket]:
        """One set at a time: until those have stopped, their room would be counted twice."""
        self._search_put_off = False
        outranks = self.sheddable and ticket.request.priority > min(self.sheddable)
        if not outranks or self.pausing or not self.control.preemption:
            return []
        if now < self._next_search:
            self._search_put_off = True
            return []
        if not (victims := self._search(ticket, able, now)):
            self._next_search = now + SEARCH_EVERY
        return victims

    def recheck_at(self, able: Sequence[ReplicaLoad], now: float) -> float:
        """When time alone may make room."""
        wait = self._pool.recheck_after(able, now)
        due = now + (wait if wait > MIN_RECHECK else MIN_RECHECK)
        return min(due, self._next_search) if self._search_put_off else due

    def _search(self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float) -> list[Ticket]:
        ceiling = self.ceiling(ticket, now)

        def fits(replica: ReplicaLoad) -> bool:
            return replica in self._pool.with_room(ticket, _team(replica, able), ceiling, now)

        return fewest_victims(ticket.request.priority, able, self._tickets, fits)

    def _shortage(self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float) -> str:
        """Names the resource that the most replicas have run out of."""
        each = (self._pool.pressures(replica, ticket.request, now).items() for replica in able)
        spent = Counter(name for pressures in each for name, level in pressures if level >= 1)
        return f"{Cause.FULL}:{spent.most_common(1)[0][0]}" if spent else Cause.FULL


def _team(replica: ReplicaLoad, able: Sequence[ReplicaLoad]) -> list[ReplicaLoad]:
    """The replica, and any that could do the other half of a split request."""
    if replica.stage == "whole":
        return [replica]
    group = [r for r in able if r.endpoint.group == replica.endpoint.group]
    return [replica, *(r for r in group if r.stage not in ("whole", replica.stage))]
