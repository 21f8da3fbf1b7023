"""What each request has waited on, at a cost that does not grow with the queue.

At any moment one request is at the front of a model's queues, and something keeps it from going.
Every other queued request waits on whose turn it is, which depends only on its band and its flow.
So each band and flow has a running total of seconds by cause. A request subtracts them when it
joins, and adds them when it leaves. One that comes and goes in the same instant never joins.
"""

import enum
from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from router.flow.ticket import Ticket

Seconds = dict[str, float]


class Cause(enum.StrEnum):
    # Whose turn it was.
    HIGHER_BAND = "higher-band"
    MIN_SHARE = "min-share"
    OTHER_TENANTS = "other-tenants"
    OWN_REQUESTS = "own-requests"
    # What kept it at the front. FULL may be followed by a colon and a resource.
    FULL = "full-replicas"
    CEILING = "ceiling"
    # What stopped all the queues.
    COLD_START = "cold-start"
    NO_REPLICA = "no-replica"
    LOAD_UNKNOWN = "load-unknown"
    # What kept it out of them.
    CONCURRENCY = "tenant-concurrency"
    RATE = "tenant-rate"
    NO_SUITABLE_REPLICA = "no-suitable-replica"


QUEUED = ""
_STOP_ALL = {Cause.COLD_START, Cause.NO_REPLICA, Cause.LOAD_UNKNOWN}
_ROUNDING = 1e-7


class _Total:
    __slots__ = ("members", "seconds")

    def __init__(self) -> None:
        self.members = 0
        self.seconds: Seconds = defaultdict(float)


class Waits:
    def __init__(self) -> None:
        self._at = 0.0
        self._front: Ticket | None = None
        self._obstacle: str = Cause.NO_REPLICA
        self._moved: dict[Ticket, str] = {}  # where each has gone, at this instant
        self._joined: dict[Ticket, str] = {}
        self._bands = defaultdict[int, _Total](_Total)
        self._flows = defaultdict[tuple[int, str], _Total](_Total)

    def move(self, ticket: "Ticket", place: str, now: float) -> None:
        """It is now `QUEUED`, or kept out of the queues by a cause."""
        if self._moved or self._joined:
            self._advance(now)
            self._leave(ticket)
        self._at, self._moved[ticket] = now, place

    def end(self, ticket: "Ticket", now: float) -> None:
        """Its wait is over, and is written in its leg."""
        if now > self._at:
            self._advance(now)
        if self._moved.pop(ticket, None) is None:
            self._leave(ticket)
        if ticket is self._front:
            self._front = None

    def blocked(self, front: "Ticket", obstacle: str, now: float) -> None:
        self._advance(now)
        self._front, self._obstacle = front, obstacle

    def catch_up(self, ticket: "Ticket", now: float) -> None:
        """Writes in its leg the wait so far."""
        self._advance(now)
        if (place := self._joined.get(ticket)) is not None:
            self.move(ticket, place, now)

    def _advance(self, now: float) -> None:
        if now <= self._at:
            return
        for ticket, place in self._moved.items():
            self._joined[ticket] = place
            self._count(ticket, place, +1)
        self._moved.clear()
        self._credit(now - self._at)
        self._at = now

    def _credit(self, seconds: float) -> None:
        """The front's flow, and then the front itself, correct what their band is credited with."""
        front = self._front
        if self._obstacle in _STOP_ALL:
            for band in self._bands.values():
                band.seconds[self._obstacle] += seconds
        elif front and self._joined.get(front) == QUEUED:
            turn = front.request.priority
            for priority, band in self._bands.items():
                other = Cause.HIGHER_BAND if priority < turn else Cause.MIN_SHARE
                band.seconds[Cause.OTHER_TENANTS if priority == turn else other] += seconds
            flow = self._flows[turn, front.request.tenant].seconds
            _shift(flow, Cause.OTHER_TENANTS, Cause.OWN_REQUESTS, seconds)
            _shift(front.legs[-1].waited, Cause.OWN_REQUESTS, self._obstacle, seconds)

    def _leave(self, ticket: "Ticket") -> None:
        if (place := self._joined.pop(ticket, None)) is not None:
            self._count(ticket, place, -1)
            leg = ticket.legs[-1]
            leg.waited = {cause: s for cause, s in leg.waited.items() if s > _ROUNDING}

    def _count(self, ticket: "Ticket", place: str, change: int) -> None:
        waited, priority = ticket.legs[-1].waited, ticket.request.priority
        if place != QUEUED:
            waited[place] = waited.get(place, 0.0) - change * self._at
            return
        flow = priority, ticket.request.tenant
        for total in (self._bands[priority], self._flows[flow]):
            total.members += change
            for cause, seconds in total.seconds.items():
                waited[cause] = waited.get(cause, 0.0) - change * seconds
        if not self._flows[flow].members:
            del self._flows[flow]
        if not self._bands[priority].members:
            del self._bands[priority]


def _shift(totals: Seconds, source: str, target: str, seconds: float) -> None:
    totals[source] = totals.get(source, 0.0) - seconds
    totals[target] = totals.get(target, 0.0) + seconds
