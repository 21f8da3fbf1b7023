"""For the request whose turn it is: what room it may use, why it has none, and how to get it."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from router.flow.config import FlowControl
from router.flow.pool import Pool
from router.flow.queues import Queues
from router.flow.replica_load import ReplicaLoad
from router.flow.ticket import Ticket
from router.flow.waits import Cause

# MERGED preemption:
# MERGED Which running requests to pause, so that a blocked one of a higher band can go.
# MERGED
# MERGED The gate itself is asked what would fit, over a ledger with the victims left out for the
# moment. So
# MERGED this works with any gate that reads the ledger, and nobody is paused in vain.


Fits = Callable[[ReplicaLoad], bool]


def fewest_victims(
    priority: int, replicas: Iterable[ReplicaLoad], tickets: Mapping[int, Ticket], fits: Fits
) -> list[Ticket]:
    """From the lowest bands that will do; then the fewest; then those with the least to redo."""
    plans = []
    for replica in replicas:
        running = (tickets[attempt.request.id] for attempt in reversed(replica.attempts))
        newest = [t for t in running if t.request.priority < min(priority, 0) and t.pausable]
        # The newest free slots and prefill at the least loss; the largest free the most memory.
        largest = sorted(newest, key=_held, reverse=True)
        for order in [newest] if _overflowing(replica) else [newest, largest]:
            in_turn = sorted(order, key=lambda ticket: ticket.request.priority)
            if not (enough := _enough(in_turn, replica, fits)):
                break
            plans.append(enough if _overflowing(replica) else _trimmed(enough, replica, fits))
    return min(plans, key=_cost, default=[])


def _overflowing(replica: ReplicaLoad) -> bool:
    """The engine has set its newest aside, and would give them any room that the others left."""
    reading = replica.reading
    return bool(reading and reading.kv_capacity and replica.tokens > reading.kv_capacity)


def _enough(candidates: Sequence[Ticket], replica: ReplicaLoad, fits: Fits) -> list[Ticket]:
    with contextlib.ExitStack() as restore:
        for count, ticket in enumerate(candidates, start=1):
            _leave_out(ticket, restore)
            if fits(replica):
                return list(candidates[:count])
    return []


def _trimmed(victims: list[Ticket], replica: ReplicaLoad, fits: Fits) -> list[Ticket]:
    """The last was needed, and with it fewer of the others may do."""
    with contextlib.ExitStack() as restore:
        _leave_out(last := victims[-1], restore)
        return [last] if fits(replica) else [*_enough(victims[:-1], replica, fits), last]


def _leave_out(ticket: Ticket, restore: contextlib.ExitStack) -> None:
    for attempt in ticket.attempts:
        restore.enter_context(attempt.replica.without(attempt))


def _held(ticket: Ticket) -> int:
    return ticket.input_tokens + ticket.output_tokens


def _cost(victims: list[Ticket]) -> tuple[int, int, int]:
    return max(t.request.priority for t in victims), len(victims), sum(map(_held, victims))


# MERGED headroom:
# MERGED Room kept free for higher bands, but only while they are in use.


LATELY = 30.0
# By the number of higher bands seen lately. The second still keeps one slot free out of eight.
CEILINGS = (1.0, 0.85, 0.75)


class Headroom:
    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}

    def saw(self, priority: int, now: float) -> None:
        if priority not in self._seen_at:
            self._seen_at = {band: at for band, at in self._seen_at.items() if now - at < LATELY}
        self._seen_at[priority] = now

    def ceiling(self, priority: int, now: float) -> float:
        if len(self._seen_at) == 1 and priority in self._seen_at:
            return CEILINGS[0]
        above = 0
        for band, at in self._seen_at.items():
            above += band > priority and now - at < LATELY
        return CEILINGS[min(above, len(CEILINGS) - 1)]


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
