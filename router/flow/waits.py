"""Records what each request has waited for, at a cost that does not grow with the queue.

At any moment one request is at the front of a model's queues, and some obstacle keeps it from
going. Why any other queued request waits depends only on whether the front is in its flow, in its
band, or in another band. So each band and flow keeps running totals of those seconds. A request
marks the totals when it joins, and takes the difference when it leaves. One that comes and goes in
the same instant never joins.
"""

from collections import defaultdict

from msgspec import Struct

from router.flow.ticket import Ticket

Seconds = dict[str, float]  # by cause


class WaitCause:
    """The reasons for which a request waits. They are plain strings, as an enum is slow to read."""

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
    ASLEEP = "asleep"
    WAKING = "waking"
    NO_REPLICA = "no-replica"
    LOAD_UNKNOWN = "load-unknown"
    # What kept it out of them.
    CONCURRENCY = "tenant-concurrency"
    RATE = "tenant-rate"
    NO_SUITABLE_REPLICA = "no-suitable-replica"
    SESSION_TURN = "session-turn"


_STOPS_ALL_QUEUES = {
    WaitCause.COLD_START,
    WaitCause.ASLEEP,
    WaitCause.WAKING,
    WaitCause.NO_REPLICA,
    WaitCause.LOAD_UNKNOWN,
}
_ROUNDING = 1e-7  # a wait of fewer seconds is only an error of rounding


class _BandTotals(Struct, gc=False):
    """The running totals of one band, kept while it has queued requests."""

    members: int = 0
    # Seconds for which the front was in a higher band, a lower one, and this one.
    higher: float = 0.0
    lower: float = 0.0
    own: float = 0.0


class _FlowTotals(Struct, gc=False):
    """The running total of one flow, kept while it has queued requests."""

    members: int = 0
    own: float = 0.0  # seconds for which the front was in this flow


class _Mark(Struct, gc=False):
    """The running totals as they stood when a request joined the queue."""

    band: _BandTotals
    flow: _FlowTotals
    higher: float
    lower: float
    own_band: float
    own_flow: float
    stopped: Seconds
    in_front: float = 0.0  # the seconds that it has itself been at the front since


class Waits:
    """Times the waits of one model's requests, and writes them by cause in each `WaitSpan`."""

    def __init__(self) -> None:
        self._counted_until = 0.0
        self._front: Ticket | None = None
        self._obstacle = WaitCause.NO_REPLICA
        self._joining: dict[Ticket, None] = {}  # queued at this instant, so with no mark yet
        self._queued: dict[Ticket, _Mark] = {}
        self._aside: dict[Ticket, tuple[str, float]] = {}  # why, and since when
        # How long all queues have been stopped. It is replaced, never changed, so that a mark need
        # not copy it.
        self._stopped: Seconds = {}
        self._bands = defaultdict[int, _BandTotals](_BandTotals)
        self._flows = defaultdict[tuple[int, str], _FlowTotals](_FlowTotals)

    def enqueue(self, ticket: Ticket, now: float) -> None:
        """Begin to time a request's wait in the queue."""
        if self._queued or self._joining or self._aside:
            self._count_until(now)
            if ticket in self._queued or ticket in self._aside:
                self._leave(ticket, now)
        self._counted_until = now
        self._joining[ticket] = None

    def set_aside(self, ticket: Ticket, cause: str, now: float) -> None:
        """Begin to time a request's wait outside the queue, which has this one cause."""
        self._count_until(now)
        self._leave(ticket, now)
        self._aside[ticket] = cause, now

    def end(self, ticket: Ticket, now: float) -> None:
        """Stop timing a request, and write its wait in its span."""
        if now > self._counted_until:
            self._count_until(now)
        self._leave(ticket, now)
        ticket.spans[-1].sent_at = now
        if ticket is self._front:
            self._front = None

    def blocked(self, front: Ticket, obstacle: str, now: float) -> None:
        """Note which request is now at the front, and what keeps it from going."""
        if now > self._counted_until and (front is not self._front or obstacle != self._obstacle):
            self._count_until(now)
        self._front = front
        self._obstacle = obstacle

    def catch_up(self, ticket: Ticket, now: float) -> None:
        """Write a request's wait so far in its span, and go on timing it."""
        if ticket in self._aside:
            self.set_aside(ticket, self._aside[ticket][0], now)
        elif ticket in self._queued or ticket in self._joining:
            self.enqueue(ticket, now)

    def _count_until(self, now: float) -> None:
        """Add the time since the last change to the running totals."""
        seconds = now - self._counted_until
        if seconds <= 0:
            return
        self._counted_until = now
        front = self._front
        obstacle = self._obstacle
        while self._joining:
            self._join(self._joining.popitem()[0])
        if obstacle in _STOPS_ALL_QUEUES:
            self._stopped = self._stopped | {obstacle: self._stopped.get(obstacle, 0.0) + seconds}
        elif front and (mark := self._queued.get(front)):
            front_priority = front.request.priority
            waited = front.spans[-1].waited
            for priority, band in self._bands.items():
                if priority < front_priority:
                    band.higher += seconds
                elif priority > front_priority:
                    band.lower += seconds
            mark.band.own += seconds
            mark.flow.own += seconds
            mark.in_front += seconds
            waited[obstacle] = waited.get(obstacle, 0.0) + seconds

    def _join(self, ticket: Ticket) -> None:
        request = ticket.request
        band = self._bands[request.priority]
        flow = self._flows[request.priority, request.tenant]
        band.members += 1
        flow.members += 1
        self._queued[ticket] = _Mark(
            band, flow, band.higher, band.lower, band.own, flow.own, self._stopped
        )

    def _leave(self, ticket: Ticket, now: float) -> None:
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
        """Add to `waited` how much the totals have grown since a mark."""
        band = mark.band
        own_flow = mark.flow.own - mark.own_flow
        if band.higher != mark.higher or band.lower != mark.lower:
            _add(waited, WaitCause.HIGHER_BAND, band.higher - mark.higher)
            _add(waited, WaitCause.MIN_SHARE, band.lower - mark.lower)
        _add(waited, WaitCause.OTHER_TENANTS, band.own - mark.own_band - own_flow)
        _add(waited, WaitCause.OWN_REQUESTS, own_flow - mark.in_front)
        if mark.stopped is not self._stopped:
            for cause, total in self._stopped.items():
                _add(waited, cause, total - mark.stopped.get(cause, 0.0))


def _add(waited: Seconds, cause: str, seconds: float) -> None:
    if seconds > _ROUNDING:
        waited[cause] = waited.get(cause, 0.0) + seconds
