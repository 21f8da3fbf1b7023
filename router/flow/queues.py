"""One model's bands: which request is next, and which must go when the queues are full."""

import bisect
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from policies import Request
from policies.faults import Faults
from policies.heap import Heap
from router.flow.config import BandRules, PoolSettings, QueueCapacity
from router.flow.events import Rule
from router.flow.ticket import Ticket

# MERGED drain:
# MERGED How fast one flow's queue has been moving since it was last empty.


WINDOW = 30.0
# Departures granted on trust, so that a young backlog is never judged slow.
ASSUMED_DEPARTURES = 3


class DepartureRate:
    """It is measured, not derived, so it holds for any fairness policy and any bands above."""

    __slots__ = ("_served", "_since")

    def __init__(self, now: float) -> None:
        self._since, self._served = now, 0.0

    def served(self, now: float) -> None:
        if (elapsed := now - self._since) > WINDOW:
            self._since, self._served = now - WINDOW / 2, self._served * WINDOW / 2 / elapsed
        self._served += 1

    def seconds_for(self, requests: int, now: float) -> float:
        return requests * (now - self._since) / (self._served + ASSUMED_DEPARTURES)


# MERGED band:
# MERGED One priority's queues, one for each tenant, and the fairness policy's view of them.


Measure = Literal["requests", "bytes"]
MEASURES: tuple[Measure, ...] = ("requests", "bytes")


def size_of(ticket: Ticket, measure: Measure) -> int:
    return 1 if measure == "requests" else ticket.request.body_bytes


class FlowQueue:
    __slots__ = (
        *("bounded", "departures", "first", "head", "last", "last_key", "queued"),
        *("ranked", "rest", "running", "size", "tenant", "weight"),
    )

    # While any is queued: the ticket that would go next, and its request.
    first: Ticket
    head: Request

    def __init__(self, tenant: str, weight: float) -> None:
        self.tenant = tenant
        self.weight = weight
        self.queued = self.running = 0
        self.rest: Heap[Ticket] = Heap()  # those behind the first
        # Oldest first. A plain dict would scan past its deleted entries to find the newest.
        self.bounded: OrderedDict[Ticket, None] = OrderedDict()
        self.size: dict[Measure, int] = {"requests": 0, "bytes": 0}
        self.departures: DepartureRate | None = None
        self.ranked = False  # by its length, at any time
        # The request that sorts after all that have joined since the queue was empty.
        self.last: Ticket | None = None
        self.last_key: Any = None

    def __contains__(self, ticket: Ticket) -> bool:
        return self.queued > 0 and (ticket is self.first or ticket in self.rest)

    @property
    def head_key(self) -> Any:
        return self.first.rank

    @property
    def newest(self) -> Ticket:
        return next(reversed(self.bounded))


class Band:
    def __init__(self, priority: int, rules: BandRules, weights: Mapping[str, float]) -> None:
        self.priority = priority
        self.rules = rules
        self.flows: dict[str, FlowQueue] = {}
        self.backlogged: dict[str, FlowQueue] = {}
        self.size = dict.fromkeys(MEASURES, 0)  # of what counts against the bounds
        self.credit = 0.0  # tokens short of its `minShare`
        self._weights = weights
        self._state = rules.fairness.new_state()
        # Ranked only when a bound is hit, so that the usual path pays nothing for it.
        self._longest: dict[Measure, Heap[FlowQueue]] = {measure: Heap() for measure in MEASURES}
        self._unranked: set[FlowQueue] = set()

    @property
    def owed(self) -> bool:
        return self.credit > 0

    def reconfigured(
        self, rules: BandRules, weights: Mapping[str, float], tickets: Iterable[Ticket]
    ) -> "Band":
        """This band under new settings. New policies meet its requests as if they just arrived."""
        if (rules.fairness, rules.ordering) == (self.rules.fairness, self.rules.ordering):
            self.rules, self._weights, self.credit = rules, weights, 0.0
            for flow in self.flows.values():
                flow.weight = weights.get(flow.tenant, 1.0)
            return self
        band = Band(self.priority, rules, weights)
        for ticket in tickets:
            if ticket.takes_capacity:
                band.count(ticket)
            if not ticket.throttled:
                band.enqueue(ticket)
            if ticket.attempts:
                band.start(ticket)
        return band

    def next(self) -> Ticket:
        chosen = self.rules.fairness.select_queue(self._state, self.backlogged)
        return self.backlogged[chosen.tenant].first

    def enqueue(self, ticket: Ticket) -> FlowQueue:
        request = ticket.request
        flow = self.flows.get(request.tenant) or self._open(request.tenant)
        self.backlogged[flow.tenant] = flow
        key = ticket.rank = self.rules.ordering.sort_key(request), request.arrival, request.id
        if not flow.queued:
            flow.first, flow.head = ticket, request
        elif key < flow.first.rank:
            flow.rest.put(flow.first, *flow.first.rank)
            flow.first, flow.head = ticket, request
        else:
            flow.rest.put(ticket, *key)
        if not flow.queued or flow.last_key < key:
            flow.last, flow.last_key = ticket, key
        flow.queued += 1
        self.rules.fairness.on_enqueued(self._state, flow, request)
        return flow

    def set_aside(self, ticket: Ticket) -> None:
        """Out of the queue, but it still takes up room, so it still counts against the bounds."""
        request = ticket.request
        if (flow := self.flows.get(request.tenant)) and ticket in flow:
            self._dequeue(flow, ticket)
            self._drop_if_idle(flow)
        ticket.rank = self.rules.ordering.sort_key(request), request.arrival, request.id

    def remove(self, ticket: Ticket) -> None:
        if flow := self.flows.get(ticket.request.tenant):
            self.uncount(ticket)
            if ticket in flow:
                self._dequeue(flow, ticket)
            self._drop_if_idle(flow)

    def start(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        flow.running += 1
        if ticket.takes_capacity:
            self.uncount(ticket)
            ticket.takes_capacity = False
        self._dequeue(flow, ticket)
        self.rules.fairness.on_dispatched(self._state, flow, ticket.request)

    def charge(self, ticket: Ticket, input_tokens: int, output_tokens: int) -> None:
        flow = self.flows[ticket.request.tenant]
        self.rules.fairness.on_tokens(self._state, flow, input_tokens, output_tokens)

    def stop(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        flow.running -= 1
        self.rules.fairness.on_finished(self._state, flow, ticket.request)
        self._drop_if_idle(flow)

    def count(self, ticket: Ticket) -> FlowQueue:
        flow = self.flows.get(ticket.request.tenant) or self._open(ticket.request.tenant)
        flow.bounded[ticket] = None
        self._resize(flow, ticket, +1)
        return flow

    def uncount(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        if ticket in flow.bounded:
            del flow.bounded[ticket]
            self._resize(flow, ticket, -1)

    def newest_of_longest(self, measure: Measure) -> Ticket:
        """Between equally long queues, the later arrival."""
        while self._unranked:
            flow = self._unranked.pop()
            flow.ranked = True
            for by, longest in self._longest.items():
                if flow.bounded:
                    newest = flow.newest.request
                    longest.put(flow, -flow.size[by], -newest.arrival, -newest.id)
                else:
                    longest.discard(flow)
        return self._longest[measure].first().newest

    def _open(self, tenant: str) -> FlowQueue:
        flow = self.flows[tenant] = FlowQueue(tenant, self._weights.get(tenant, 1.0))
        return flow

    def _dequeue(self, flow: FlowQueue, ticket: Ticket) -> None:
        flow.queued -= 1
        if not flow.queued:
            del self.backlogged[flow.tenant]
            flow.departures = flow.last = None
            del flow.first, flow.head
        elif ticket is flow.first:
            flow.first = flow.rest.first()
            flow.head = flow.first.request
            flow.rest.discard(flow.first)
        else:
            flow.rest.discard(ticket)
        self.rules.fairness.on_dequeued(self._state, flow, ticket.request)

    def _resize(self, flow: FlowQueue, ticket: Ticket, sign: int) -> None:
        size, own, whole = sign * ticket.request.body_bytes, flow.size, self.size
        own["requests"] += sign
        own["bytes"] += size
        whole["requests"] += sign
        whole["bytes"] += size
        self._unranked.add(flow)

    def _drop_if_idle(self, flow: FlowQueue) -> None:
        if not (flow.queued or flow.running or flow.bounded):
            del self.flows[flow.tenant]
            self._unranked.discard(flow)
            if flow.ranked:
                for longest in self._longest.values():
                    longest.discard(flow)


_KEYS = {"requests": "maxRequests", "bytes": "maxBytes"}


class Queues:
    def __init__(
        self, settings: PoolSettings, weights: Mapping[str, float], faults: Faults
    ) -> None:
        self._faults = faults
        self.bands: dict[int, Band] = {}
        self._backlogged: list[int] = []  # priorities, in rising order
        self._guaranteed: dict[int, Band] = {}  # those that are backlogged and have a `minShare`
        self.configure(settings, weights, ())

    def configure(
        self, settings: PoolSettings, weights: Mapping[str, float], tickets: Iterable[Ticket]
    ) -> None:
        self._control, self._weights = settings.flow_control, weights
        listed = {band.priority for band in self._control.priority_bands}
        self._named = {0, *listed, *settings.priorities}
        self._guaranteed.clear()
        by_priority = defaultdict(list)
        for ticket in tickets:
            by_priority[ticket.request.priority].append(ticket)
        for priority in self._named | self.bands.keys():
            rules = self._control.rules_for(priority, self._faults)
            band = self.band(priority).reconfigured(rules, weights, by_priority[priority])
            self.bands[priority] = band
            self._refile(band)

    def band(self, priority: int) -> Band:
        if not (band := self.bands.get(priority)):
            rules = self._control.rules_for(priority, self._faults)
            band = self.bands[priority] = Band(priority, rules, self._weights)
        return band

    def flow(self, ticket: Ticket) -> FlowQueue | None:
        band = self.bands.get(ticket.request.priority)
        return band.flows.get(ticket.request.tenant) if band else None

    def next(self) -> Ticket | None:
        """While the highest band has anything queued the others wait, unless they are owed."""
        if self._guaranteed and (owed := [p for p, band in self._guaranteed.items() if band.owed]):
            return self.bands[max(owed)].next()
        return self.bands[self._backlogged[-1]].next() if self._backlogged else None

    def enqueue(self, ticket: Ticket, now: float) -> None:
        band = self.band(ticket.request.priority)
        flow = band.enqueue(ticket)
        if not flow.departures:
            flow.departures = DepartureRate(now)
        if flow.queued == 1 == len(band.backlogged):
            self._refile(band)

    def set_aside(self, ticket: Ticket) -> None:
        band = self.band(ticket.request.priority)
        band.set_aside(ticket)
        self._refile(band)

    def remove(self, ticket: Ticket) -> None:
        band = self.band(ticket.request.priority)
        band.remove(ticket)
        self._refile(band)

    def start(self, ticket: Ticket, now: float) -> None:
        band = self.bands[ticket.request.priority]
        if drain := band.flows[ticket.request.tenant].departures:
            drain.served(now)
        if band.credit < 0:
            band.credit = 0.0  # room that nobody above it wanted is no debt
        if self._guaranteed:
            self._share_out(band, ticket.request.input_tokens)
        band.start(ticket)
        if not band.backlogged:
            self._refile(band)

    def charge(self, ticket: Ticket, input_tokens: int, output_tokens: int) -> None:
        band = self.bands[ticket.request.priority]
        band.charge(ticket, input_tokens, output_tokens)
        if self._guaranteed:
            self._share_out(band, input_tokens + output_tokens)

    def stop(self, ticket: Ticket) -> None:
        band = self.bands[ticket.request.priority]
        band.stop(ticket)
        if not band.flows and band.priority not in self._named:
            self._refile(band)

    def count(self, newcomer: Ticket) -> bool:
        """Against the bounds, from now on. Returns whether its own flow is within its bound."""
        band, newcomer.takes_capacity = self.band(newcomer.request.priority), True
        bound, size = band.rules.flow_capacity, band.count(newcomer).size
        if bound.holds(size):
            return True
        measure = "requests" if size["requests"] > bound.requests else "bytes"
        newcomer.exceeded = Rule("band", f"{_KEYS[measure]}PerFlow", getattr(bound, measure))
        return False

    def make_room(self, newcomer: Ticket) -> list[Ticket]:
        """Who must be removed now that `newcomer` is queued: others, or else itself alone."""
        band = self.bands[newcomer.request.priority]
        if band.rules.capacity.holds(band.size) and self._within_shared_bound():
            return []
        shared = QueueCapacity(self._control.max_requests, self._control.max_bytes)
        victims: list[Ticket] = []
        for bands, bound in (([band], band.rules.capacity), (list(self.bands.values()), shared)):
            for measure in MEASURES:
                limit, before = getattr(bound, measure), len(victims)
                _shed(bands, measure, limit, newcomer, victims)
                for victim in victims[before:]:
                    victim.exceeded = Rule(
                        "model" if bound is shared else "band", _KEYS[measure], limit
                    )
        if newcomer not in victims:
            return victims
        # It does not get in after all, so nobody need make way for it.
        for ticket in reversed(victims):
            self.bands[ticket.request.priority].count(ticket)
        return [newcomer]

    def _within_shared_bound(self) -> bool:
        requests, size = self._control.max_requests, self._control.max_bytes
        for band in self.bands.values():
            requests -= band.size["requests"]
            size -= band.size["bytes"]
        return requests >= 0 and size >= 0

    def _share_out(self, served: Band, tokens: int) -> None:
        """A waiting band earns its `minShare` of every token served, and pays for its own."""
        for band in self._guaranteed.values():
            band.credit += tokens * (band.rules.min_share - (band is served))

    def _refile(self, band: Band) -> None:
        place = bisect.bisect_left(self._backlogged, band.priority)
        filed = band.priority in self._backlogged[place : place + 1]
        if not band.backlogged:
            del self._backlogged[place : place + filed]
            self._guaranteed.pop(band.priority, None)
            band.credit = min(band.credit, 0.0)
        else:
            if not filed:
                self._backlogged.insert(place, band.priority)
            if band.rules.min_share:
                self._guaranteed[band.priority] = band
        if not band.flows and band.priority not in self._named:
            del self.bands[band.priority]


def _shed(
    bands: list[Band], measure: Measure, limit: float, newcomer: Ticket, victims: list[Ticket]
) -> None:
    """Adds to `victims`. They only stop counting, so one that is spared has not lost its turn."""
    # No more in all than the newcomer's own size: a limit lowered live evicts nobody by itself.
    growth = size_of(newcomer, measure) - sum(size_of(victim, measure) for victim in victims)
    excess = min(sum(band.size[measure] for band in bands) - limit, growth)
    while excess > 0 and newcomer not in victims[-1:]:
        # What waits on its tenant's own limit must displace nobody, whatever its priority.
        newest = {band.newest_of_longest(measure): band for band in bands if band.size[measure]}
        victims.append(victim := min(newest, key=lambda t: (not t.throttled, t.request.priority)))
        newest[victim].uncount(victim)
        excess -= size_of(victim, measure)
