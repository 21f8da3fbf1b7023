"""How the Router gets room for a request that is owed it: by headroom, and by preemption.

Headroom keeps lower bands under a ceiling, so that some room stays free. Preemption pauses running
requests: those of sheddable bands, which are below priority 0, and the streams of a tenant that is
far over its share. It works on any engine. One with a scheduler plugin also makes room by itself.

To find victims, the gate itself is asked what would fit with them left out of the replicas' load.
So preemption works with any gate that reads that load, and nobody is paused in vain.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from policies import Request
from router.flow.config import FlowControl
from router.flow.pool import Pool
from router.flow.queues import Queues
from router.flow.replica_load import ReplicaLoad
from router.flow.ticket import Ticket
from router.flow.waits import WaitCause

# A search for victims scans the running requests, so one that finds none is not repeated at once.
SEARCH_INTERVAL = 0.05
DIAGNOSIS_INTERVAL = 0.05  # likewise, for finding out what the replicas are short of
MIN_RECHECK = 0.001

HEADROOM_WINDOW = 30.0  # a band is in use for this many seconds after its last arrival
# A band's ceiling, by the number of higher bands in use. The second keeps one slot in eight free.
CEILINGS = (1.0, 0.85, 0.75)

Fits = Callable[[ReplicaLoad], bool]  # whether the blocked request would fit on a replica


class Preemptor:
    """Says how much room the next request may use, why it has none, and whom to pause for it."""

    def __init__(
        self, control: FlowControl, queues: Queues, pool: Pool, tickets: Mapping[int, Ticket]
    ) -> None:
        self.control = control
        self.headroom = Headroom()
        self.sheddable = Counter[int]()  # how many requests run in each band below 0
        self.pausing: set[Ticket] = set()  # told to pause, and not yet heard from
        self._bands = queues.bands
        self._pool = pool
        self._tickets = tickets
        self._next_search = -math.inf
        self._search_put_off = False
        self._obstacle: str = WaitCause.FULL
        self._diagnosed_at = -math.inf
        self._diagnosed_under = 1.0

    def ceiling(self, ticket: Ticket, now: float) -> float:
        """Return the saturation at which a replica stops taking requests of this one's band."""
        band = self._bands[ticket.request.priority]
        # A band that is owed its `minShare` goes first, so its ceiling would hold back every band.
        if band.owed:
            return 1.0
        # Headroom would keep a tenant that is owed service behind a flood.
        if ticket.request.owed:
            return band.rules.ceiling or 1.0
        return band.rules.ceiling or self.headroom.ceiling(band.priority, now)

    def obstacle(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> str:
        """Return the `WaitCause` for which none of these replicas took a request."""
        if now >= self._diagnosed_at + DIAGNOSIS_INTERVAL or ceiling != self._diagnosed_under:
            self._diagnosed_at = now
            self._diagnosed_under = ceiling
            fits = ceiling < 1 and self._pool.with_room(ticket, able, 1.0, now)
            self._obstacle = WaitCause.CEILING if fits else self._shortage(ticket, able, now)
        return self._obstacle

    def victims_for(self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float) -> list[Ticket]:
        """Return the running requests to pause so that this one fits, if there are any.

        None is chosen while earlier victims are still pausing, or their room would be counted
        twice.
        """
        self._search_put_off = False
        outranks = self.sheddable and ticket.request.priority > min(self.sheddable)
        if not (outranks or ticket.request.owed) or self.pausing or not self.control.preemption:
            return []
        if now < self._next_search:
            self._search_put_off = True
            return []
        victims = self._search(ticket, able, now)
        if not victims:
            self._next_search = now + SEARCH_INTERVAL
        return victims

    def recheck_at(self, able: Sequence[ReplicaLoad], now: float) -> float:
        """Return when to try the blocked request again, should no event come first."""
        wait = self._pool.recheck_after(able, now)
        due = now + (wait if wait > MIN_RECHECK else MIN_RECHECK)
        return min(due, self._next_search) if self._search_put_off else due

    def _search(self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float) -> list[Ticket]:
        ceiling = self.ceiling(ticket, now)

        def fits(replica: ReplicaLoad) -> bool:
            return replica in self._pool.with_room(
                ticket, _with_partners(replica, able), ceiling, now
            )

        return _fewest_victims(ticket.request, able, self._tickets, fits)

    def _shortage(self, ticket: Ticket, able: Sequence[ReplicaLoad], now: float) -> str:
        """Return `WaitCause.FULL`, with the resource that the most replicas have run out of."""
        each = (self._pool.pressures(replica, ticket.request, now).items() for replica in able)
        exhausted = Counter(name for pressures in each for name, level in pressures if level >= 1)
        return f"{WaitCause.FULL}:{exhausted.most_common(1)[0][0]}" if exhausted else WaitCause.FULL


class Headroom:
    """Keeps room free for higher bands, but only while they are in use."""

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}

    def saw(self, priority: int, now: float) -> None:
        """Note that a request of this priority has arrived."""
        if priority not in self._seen_at:
            self._seen_at = {
                band: at for band, at in self._seen_at.items() if now - at < HEADROOM_WINDOW
            }
        self._seen_at[priority] = now

    def ceiling(self, priority: int, now: float) -> float:
        if len(self._seen_at) == 1 and priority in self._seen_at:
            return CEILINGS[0]
        above = 0
        for band, at in self._seen_at.items():
            if band > priority and now - at < HEADROOM_WINDOW:
                above += 1
        return CEILINGS[min(above, len(CEILINGS) - 1)]


def _fewest_victims(
    request: Request, replicas: Iterable[ReplicaLoad], tickets: Mapping[int, Ticket], fits: Fits
) -> list[Ticket]:
    """Return the cheapest set of requests to pause on any one replica, or none if none will do.

    Victims come from the lowest bands that will do. They are the newest or the largest, whichever
    takes fewer, and then whichever has less work to redo.
    """
    plans = []
    for replica in replicas:
        newest = _pausable_for(request, replica, tickets)
        # The newest free slots and prefill at the least loss; the largest free the most memory.
        largest = sorted(newest, key=_tokens_held, reverse=True)
        for order in [newest] if _overflowing(replica) else [newest, largest]:
            lowest_band_first = sorted(order, key=lambda ticket: ticket.request.priority)
            enough = _enough(lowest_band_first, replica, fits)
            if not enough:
                break
            plans.append(enough if _overflowing(replica) else _trimmed(enough, replica, fits))
    return min(plans, key=_cost, default=[])


def _pausable_for(
    request: Request, replica: ReplicaLoad, tickets: Mapping[int, Ticket]
) -> list[Ticket]:
    """Return the requests on a replica that may be paused for this one, the newest first."""
    yielding = {id(holding) for holding in replica.yielding_to(request)}
    found = []
    for attempt in reversed(replica.attempts):
        if id(attempt.holding) in yielding or id(attempt.key_holding) in yielding:
            priority = attempt.request.priority
            # Within a band, only a stream is paused, since that throws none of its answer away.
            allowed = attempt.delivering if priority == request.priority else priority < 0
            if allowed and (ticket := tickets[attempt.request.id]).pausable:
                found.append(ticket)
    # A key that was owed service goes last, since it is not why its tenant must yield.
    return sorted(found, key=lambda ticket: ticket.request.among_keys)


def _overflowing(replica: ReplicaLoad) -> bool:
    """Return whether a replica has been sent more tokens than its KV cache holds.

    Its engine has then set its newest requests aside, and would give them any room that older ones
    left. So only pausing the newest helps.
    """
    reading = replica.reading
    return bool(reading and reading.kv_capacity and replica.tokens > reading.kv_capacity)


def _enough(candidates: Sequence[Ticket], replica: ReplicaLoad, fits: Fits) -> list[Ticket]:
    """Return the fewest leading candidates whose pause makes room, or none if all would not."""
    with contextlib.ExitStack() as restore:
        for count, ticket in enumerate(candidates, start=1):
            _leave_out(ticket, restore)
            if fits(replica):
                return list(candidates[:count])
    return []


def _trimmed(victims: list[Ticket], replica: ReplicaLoad, fits: Fits) -> list[Ticket]:
    """Return the last victim, which was needed, and as few of the others as will do with it."""
    with contextlib.ExitStack() as restore:
        last = victims[-1]
        _leave_out(last, restore)
        return [last] if fits(replica) else [*_enough(victims[:-1], replica, fits), last]


def _leave_out(ticket: Ticket, restore: contextlib.ExitStack) -> None:
    for attempt in ticket.attempts:
        restore.enter_context(attempt.replica.without(attempt))


def _tokens_held(ticket: Ticket) -> int:
    return ticket.input_tokens + ticket.output_tokens


def _cost(victims: list[Ticket]) -> tuple[int, int, int]:
    return max(t.request.priority for t in victims), len(victims), sum(map(_tokens_held, victims))


def _with_partners(replica: ReplicaLoad, able: Sequence[ReplicaLoad]) -> list[ReplicaLoad]:
    """Return a replica, and any that could do the other half of a split request."""
    if replica.stage == "whole":
        return [replica]
    group = [r for r in able if r.endpoint.group == replica.endpoint.group]
    return [replica, *(r for r in group if r.stage not in ("whole", replica.stage))]
