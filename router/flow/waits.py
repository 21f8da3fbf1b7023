"""What each request has waited on, at a cost that does not grow with the queue.

At any moment one request is at the front of a model's queues, and something keeps it from going.
Every other queued request waits on whose turn it is, which depends only on its band and its flow.
So each band and flow has running totals of seconds. A request marks them when it joins, and
takes the difference when it leaves. One that comes and goes in the same instant never joins.
"""

from collections import defaultdict
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from router.flow.ticket import Ticket

Seconds = dict[str, float]


class Cause:
    """Plain strings, since an enum's members are slow to look up."""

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


_STOP_ALL = {Cause.COLD_START, Cause.NO_REPLICA, Cause.LOAD_UNKNOWN}
_ROUNDING = 1e-7


class _Band(Struct, gc=False):
    members: int = 0
    # Seconds for which the front was in a higher band, a lower one, and this one.
    higher: float = 0.0
    lower: float = 0.0
    own: float = 0.0


class _Flow(Struct, gc=False):
    members: int = 0
    own: float = 0.0


class _Mark(Struct, gc=False):
    """The totals when a request joined."""

    band: _Band
    flow: _Flow
    higher: float
    lower: float
    own_band: float
    own_flow: float
    stopped: Seconds
    in_front: float = 0.0  # since then


class Waits:
    def __init__(self) -> None:
        self._at = 0.0
        self._front: Ticket | None = None
        self._obstacle = Cause.NO_REPLICA
        self._joining: dict[Ticket, None] = {}  # at this instant
        self._queued: dict[Ticket, _Mark] = {}
        self._aside: dict[Ticket, tuple[str, float]] = {}  # why, and since when
        self._stopped: Seconds = {}  # replaced, never changed, so that a mark need not copy it
        self._bands = defaultdict[int, _Band](_Band)
        self._flows = defaultdict[tuple[int, str], _Flow](_Flow)

    def enqueue(self, ticket: "Ticket", now: float) -> None:
        if self._queued or self._joining or self._aside:
            self._advance(now)
            if ticket in self._queued or ticket in self._aside:
                self._leave(ticket, now)
        self._at, self._joining[ticket] = now, None

    def set_aside(self, ticket: "Ticket", cause: str, now: float) -> None:
        self._advance(now)
        self._leave(ticket, now)
        self._aside[ticket] = cause, now

    def end(self, ticket: "Ticket", now: float) -> None:
        """Its wait is over, and is written in its leg."""
        if now > self._at:
            self._advance(now)
        self._leave(ticket, now)
        if ticket is self._front:
            self._front = None

    def blocked(self, front: "Ticket", obstacle: str, now: float) -> None:
        if now > self._at and (front is not self._front or obstacle != self._obstacle):
            self._advance(now)
        self._front, self._obstacle = front, obstacle

    def catch_up(self, ticket: "Ticket", now: float) -> None:
        """Writes in its leg the wait so far."""
        if ticket in self._aside:
            self.set_aside(ticket, self._aside[ticket][0], now)
        elif ticket in self._queued or ticket in self._joining:
            self.enqueue(ticket, now)

    def _advance(self, now: float) -> None:
        if (seconds := now - self._at) <= 0:
            return
        self._at, front, obstacle = now, self._front, self._obstacle
        while self._joining:
            self._join(self._joining.popitem()[0])
        if obstacle in _STOP_ALL:
            self._stopped = self._stopped | {obstacle: self._stopped.get(obstacle, 0.0) + seconds}
        elif front and (mark := self._queued.get(front)):
            turn, waited = front.request.priority, front.spans[-1].waited
            for priority, band in self._bands.items():
                if priority < turn:
                    band.higher += seconds
                elif priority > turn:
                    band.lower += seconds
            mark.band.own += seconds
            mark.flow.own += seconds
            mark.in_front += seconds
            waited[obstacle] = waited.get(obstacle, 0.0) + seconds

    def _join(self, ticket: "Ticket") -> None:
        request = ticket.request
        band, flow = self._bands[request.priority], self._flows[request.priority, request.tenant]
        band.members += 1
        flow.members += 1
        self._queued[ticket] = _Mark(
            band, flow, band.higher, band.lower, band.own, flow.own, self._stopped
        )

    def _leave(self, ticket: "Ticket", now: float) -> None:
        if ticket in self._joining:
            del self._joining[ticket]
        elif ticket in self._aside:
            cause, since = self._aside.pop(ticket)
            _add(ticket.spans[-1].waited, cause, now - since)
        elif mark := self._queued.pop(ticket, None):
            self._add_since(mark, ticket.spans[-1].waited)
            mark.band.members -= 1
            mark.flow.members -= 1
            if not mark.flow.members:
                del self._flows[ticket.request.priority, ticket.request.tenant]
            if not mark.band.members:
                del self._bands[ticket.request.priority]

    def _add_since(self, mark: _Mark, waited: Seconds) -> None:
        band, own_flow = mark.band, mark.flow.own - mark.own_flow
        if band.higher != mark.higher or band.lower != mark.lower:
            _add(waited, Cause.HIGHER_BAND, band.higher - mark.higher)
            _add(waited, Cause.MIN_SHARE, band.lower - mark.lower)
        _add(waited, Cause.OTHER_TENANTS, band.own - mark.own_band - own_flow)
        _add(waited, Cause.OWN_REQUESTS, own_flow - mark.in_front)
        if mark.stopped is not self._stopped:
            for cause, total in self._stopped.items():
                _add(waited, cause, total - mark.stopped.get(cause, 0.0))


def _add(waited: Seconds, cause: str, seconds: float) -> None:
    if seconds > _ROUNDING:
        waited[cause] = waited.get(cause, 0.0) + seconds
