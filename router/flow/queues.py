"""One model's queues: which request is next, and which must leave when they are full.

`Queues` has a `Band` for each priority, and a band has a `FlowQueue` for each tenant. The highest
band goes first. Within it the fairness policy chooses a flow, and the ordering policy sorts that
flow's requests.

A flow that has met a second API key gets an inner `Band`, with a flow for each key, which chooses
the request that takes the tenant's next turn. The fairness policy sees only tenants, so keys take
turns under any policy, and many keys win a tenant nothing.

Being queued and being counted against the capacity are separate. A throttled or parked request
counts but is not queued, and one that waits for room is queued but does not count.
"""

from __future__ import annotations

import bisect
import copy
import dataclasses
import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, Literal

from policies import Request
from policies.fairness import IDLE_CREDIT, VirtualTokenCount
from policies.faults import Faults
from policies.heap import Heap
from router.flow.config import BandRules, PoolSettings, QueueCapacity
from router.flow.events import Arrival, PastRequest, Rule
from router.flow.ticket import Ticket

Measure = Literal["requests", "bytes"]
MEASURES: tuple[Measure, ...] = ("requests", "bytes")
_CONFIG_KEYS = {"requests": "maxRequests", "bytes": "maxBytes"}
PER_FLOW = "PerFlow"  # ends the config key of a flow's own capacity

DEPARTURE_WINDOW = 30.0  # seconds; older departures count for less and less
# Added to the departures that were seen, so that a young backlog is never judged slow.
ASSUMED_DEPARTURES = 3
MAX_REPLAYED = 5000  # of one model's latest requests, when a new Router restores fair shares

_BETWEEN_KEYS = VirtualTokenCount()
_NameOf = Callable[[Ticket], str]  # gives the name of a request's flow
_tenant_of: _NameOf = attrgetter("request.tenant")
_key_of: _NameOf = attrgetter("request.key")


class Queues:
    """All the priority bands of one model."""

    def __init__(
        self, settings: PoolSettings, tenant_weights: Mapping[str, float], faults: Faults
    ) -> None:
        self._faults = faults
        self.bands: dict[int, Band] = {}
        self._backlogged: list[int] = []  # priorities, in rising order
        self._guaranteed: dict[int, Band] = {}  # those that are backlogged and have a `minShare`
        self.configure(settings, tenant_weights, ())

    def configure(
        self, settings: PoolSettings, tenant_weights: Mapping[str, float], tickets: Iterable[Ticket]
    ) -> None:
        """Apply new settings to every band, keeping these open requests."""
        self._control = settings.flow_control
        self._tenant_weights = tenant_weights
        listed = {band.priority for band in self._control.priority_bands}
        # Any other band is dropped once it is empty.
        self._permanent = {0, *listed, *settings.priorities}
        self._guaranteed.clear()
        by_priority = defaultdict(list)
        for ticket in tickets:
            by_priority[ticket.request.priority].append(ticket)
        for priority in self._permanent | self.bands.keys():
            rules = self._control.rules_for(priority, self._faults)
            band = self.band(priority).reconfigured(rules, tenant_weights, by_priority[priority])
            self.bands[priority] = band
            self._reindex(band)

    def replay(self, past: Iterable[PastRequest], tickets: Iterable[Ticket], now: float) -> None:
        """Build the bands anew, as if they had seen these ended and open requests from the start.

        Totals would not do: a policy may forgive what a tenant used while nobody else was waiting.
        """
        bands = {p: Band(p, band.rules, self._tenant_weights) for p, band in self.bands.items()}
        steps: list[_Step] = []
        for number, each in enumerate(heapq.nsmallest(MAX_REPLAYED, past, attrgetter("ended"))):
            if band := bands.get(each.priority):
                steps += _steps_of_ended(band, each, -1 - number, now)
        for ticket in tickets:
            steps += _steps_of_open(bands[ticket.request.priority], ticket, now)
        for _, step in sorted(steps, key=itemgetter(0)):
            step()
        self.bands.update(bands)
        for band in bands.values():
            self._reindex(band)

    def band(self, priority: int) -> Band:
        """Return the band of a priority, creating it if need be."""
        band = self.bands.get(priority)
        if not band:
            rules = self._control.rules_for(priority, self._faults)
            band = self.bands[priority] = Band(priority, rules, self._tenant_weights)
        return band

    def weight_of(self, tenant: str) -> float:
        return self._tenant_weights.get(tenant, 1.0)

    def flow(self, ticket: Ticket) -> FlowQueue | None:
        """Return the flow of a request's key, or of its tenant if that has no other key here."""
        band = self.bands.get(ticket.request.priority)
        flow = band.flows.get(ticket.request.tenant) if band else None
        return flow.keys.flows.get(ticket.request.key) if flow and flow.keys else flow

    def next(self) -> Ticket | None:
        """Return the request whose turn it is.

        It comes from the highest band with anything queued, unless a band is owed its `minShare`.
        """
        if self._guaranteed:
            owed = [priority for priority, band in self._guaranteed.items() if band.owed]
            if owed:
                return self.bands[max(owed)].next()
        return self.bands[self._backlogged[-1]].next() if self._backlogged else None

    def enqueue(self, ticket: Ticket, now: float) -> None:
        band = self.band(ticket.request.priority)
        flow = band.enqueue(ticket, now)
        if flow.queued == 1 == len(band.backlogged):  # the band had nothing queued
            self._reindex(band)

    def set_aside(self, ticket: Ticket) -> None:
        """Take a request out of its queue, but go on counting it against the capacity."""
        band = self.band(ticket.request.priority)
        band.set_aside(ticket)
        self._reindex(band)

    def remove(self, ticket: Ticket) -> None:
        """Forget a waiting request."""
        band = self.band(ticket.request.priority)
        band.remove(ticket)
        self._reindex(band)

    def start(self, ticket: Ticket, now: float) -> None:
        """Take a request out of its queue, and count it as running."""
        band = self.bands[ticket.request.priority]
        if band.credit < 0:
            band.credit = 0.0  # a band owes nothing for using room that no higher band wanted
        if self._guaranteed:
            self._credit_min_shares(band, ticket.request.input_tokens)
        band.start(ticket, now)
        if not band.backlogged:
            self._reindex(band)

    def charge(self, ticket: Ticket, input_tokens: int, output_tokens: int) -> None:
        """Count tokens as service to a request's tenant and band. A refund is negative."""
        band = self.bands[ticket.request.priority]
        band.charge(ticket, input_tokens, output_tokens)
        if self._guaranteed:
            self._credit_min_shares(band, input_tokens + output_tokens)

    def stop(self, ticket: Ticket) -> None:
        """Stop counting a request as running."""
        band = self.bands[ticket.request.priority]
        band.stop(ticket)
        if not band.flows and band.priority not in self._permanent:
            self._reindex(band)

    def count(self, newcomer: Ticket) -> None:
        """Count a request against the capacity."""
        newcomer.takes_capacity = True
        self.band(newcomer.request.priority).count(newcomer)

    def make_room(self, newcomer: Ticket) -> list[Ticket]:
        """Return what to reject now that `newcomer` counts: other requests, or itself alone."""
        band = self.bands[newcomer.request.priority]
        flow = band.flow_of(newcomer)
        rules = band.rules
        if (
            rules.flow_capacity.holds(flow.size)
            and rules.capacity.holds(band.size)
            and self._within_shared_capacity()
        ):
            return []
        shared = QueueCapacity(self._control.max_requests, self._control.max_bytes)
        victims: list[Ticket] = []
        self._displace_for(newcomer, [flow], rules.flow_capacity, "band", victims, PER_FLOW)
        self._displace_for(newcomer, [band], rules.capacity, "band", victims)
        self._displace_for(newcomer, list(self.bands.values()), shared, "model", victims)
        if newcomer not in victims:
            return victims
        # It does not get in after all, so nobody need make way for it.
        for ticket in reversed(victims):
            self.bands[ticket.request.priority].count(ticket)
        return [newcomer]

    def _displace_for(
        self,
        newcomer: Ticket,
        holders: Sequence[Band | FlowQueue],
        capacity: QueueCapacity,
        scope: Literal["band", "model"],
        victims: list[Ticket],
        suffix: str = "",
    ) -> None:
        """Add to `victims` until the holders are within a capacity, or the newcomer is a victim.

        A victim only stops counting and stays queued, so one that is spared has not lost its turn.
        """
        for measure in MEASURES:
            limit = getattr(capacity, measure)
            # Free no more than the newcomer's size, so a lowered capacity evicts nobody by itself.
            growth = _size_of(newcomer, measure) - sum(_size_of(each, measure) for each in victims)
            excess = min(sum(each.size[measure] for each in holders) - limit, growth)
            while excess > 0 and newcomer not in victims[-1:]:
                newest = [each.newest_of_longest(measure) for each in holders if each.size[measure]]
                # A throttled request goes first, whatever its priority: it may displace nobody.
                victim = min(newest, key=lambda each: (not each.throttled, each.request.priority))
                victim.exceeded = Rule(scope, _CONFIG_KEYS[measure] + suffix, limit)
                victims.append(victim)
                self.bands[victim.request.priority].uncount(victim)
                excess -= _size_of(victim, measure)

    def _within_shared_capacity(self) -> bool:
        requests = self._control.max_requests
        size = self._control.max_bytes
        for band in self.bands.values():
            requests -= band.size["requests"]
            size -= band.size["bytes"]
        return requests >= 0 and size >= 0

    def _credit_min_shares(self, served: Band, tokens: int) -> None:
        """Credit each waiting band its `minShare` of these tokens, and debit the one served."""
        for band in self._guaranteed.values():
            paid = 1 if band is served else 0
            band.credit += tokens * (band.rules.min_share - paid)

    def _reindex(self, band: Band) -> None:
        """Record whether a band has anything queued, and drop it if it is no longer needed."""
        place = bisect.bisect_left(self._backlogged, band.priority)
        indexed = band.priority in self._backlogged[place : place + 1]
        if not band.backlogged:
            if indexed:
                del self._backlogged[place]
            self._guaranteed.pop(band.priority, None)
            band.credit = min(band.credit, 0.0)
        else:
            if not indexed:
                self._backlogged.insert(place, band.priority)
            if band.rules.min_share:
                self._guaranteed[band.priority] = band
        if not band.flows and band.priority not in self._permanent:
            del self.bands[band.priority]


class Band:
    """One priority's flows, and its fairness policy's state, which it tells of every change.

    A flow's `head` changes only as a request joins or leaves its queue, so a policy may cache it.
    """

    def __init__(
        self,
        priority: int,
        rules: BandRules,
        tenant_weights: Mapping[str, float],
        name_of: _NameOf = _tenant_of,
    ) -> None:
        self._name_of = name_of
        self.priority = priority
        self.rules = rules
        self.flows: dict[str, FlowQueue] = {}
        self.backlogged: dict[str, FlowQueue] = {}
        self.size = dict.fromkeys(MEASURES, 0)  # of what counts against the capacity
        self.credit = 0.0  # the tokens by which it is short of its `minShare`
        self._tenant_weights = tenant_weights
        self._fairness_state = rules.fairness.new_state()
        # The tenant of the latest arrival, its time, and the time of the latest from any other.
        self._last_tenant = ""
        self._last_at = self._other_at = -math.inf
        # Brought up to date only when a capacity is exceeded, so the usual path pays nothing.
        self._longest: dict[Measure, Heap[FlowQueue]] = {measure: Heap() for measure in MEASURES}
        self._resized: set[FlowQueue] = set()  # since `_longest` was brought up to date

    @property
    def queued(self) -> int:
        return sum(flow.queued for flow in self.backlogged.values())

    @property
    def owed(self) -> bool:
        """Whether it has had less than its `minShare`, and so goes before higher bands."""
        return self.credit > 0

    def reconfigured(
        self, rules: BandRules, tenant_weights: Mapping[str, float], tickets: Iterable[Ticket]
    ) -> Band:
        """Return this band under new rules, or a new band if its policies have changed.

        New policies meet the open requests as if those had just arrived.
        """
        if (rules.fairness, rules.ordering) == (self.rules.fairness, self.rules.ordering):
            self.rules = rules
            self._tenant_weights = tenant_weights
            self.credit = 0.0
            for flow in self.flows.values():
                flow.weight = tenant_weights.get(flow.tenant, 1.0)
            return self
        band = Band(self.priority, rules, tenant_weights)
        for ticket in tickets:
            if ticket.takes_capacity:
                band.count(ticket)
            if not ticket.throttled:
                band.enqueue(ticket)
            if ticket.attempts:
                band.start(ticket)
        return band

    def next(self) -> Ticket:
        """Return the next request of the flow that the fairness policy chooses."""
        chosen = self.rules.fairness.select_queue(self._fairness_state, self.backlogged)
        return self.backlogged[chosen.tenant].next

    def saw(self, tenant: str, now: float) -> None:
        """Note that a tenant's request has arrived."""
        if tenant != self._last_tenant:
            self._last_tenant = tenant
            self._other_at = self._last_at
        self._last_at = now

    def used_by_others(self, ticket: Ticket, since: float) -> bool:
        """Return whether another tenant has requests here, or has sent one since a given time."""
        sent_at = self._other_at if ticket.arrival.tenant == self._last_tenant else self._last_at
        own = self.flow_of(ticket)
        others = (flow for flow in self.flows.values() if flow is not own)
        return sent_at > since or any(flow.queued or flow.running for flow in others)

    def flow_of(self, ticket: Ticket) -> FlowQueue:
        return self.flows[self._name_of(ticket)]

    def share_of(self, ticket: Ticket) -> float:
        """Return the fair share that the fairness policy gives a queued request's flow."""
        return self.rules.fairness.share(self._fairness_state, self.flow_of(ticket))

    def enqueue(self, ticket: Ticket, now: float | None = None) -> FlowQueue:
        """Queue a request. Without `now` it is a past one, which tells nothing of the pace."""
        request = ticket.request
        ticket.sort_key = self.rules.ordering.sort_key(request), request.arrival, request.id
        return self._enqueue(ticket, now)

    def set_aside(self, ticket: Ticket) -> None:
        """Dequeue a request if it is queued, and give it its sort key, which the throttle needs."""
        self._withdraw(ticket)
        request = ticket.request
        ticket.sort_key = self.rules.ordering.sort_key(request), request.arrival, request.id

    def remove(self, ticket: Ticket) -> None:
        self.uncount(ticket)
        self._withdraw(ticket)

    def start(self, ticket: Ticket, now: float | None = None) -> None:
        flow = self.flows[self._name_of(ticket)]
        flow.running += 1
        if flow.departures and now is not None:
            flow.departures.record(now)
        if ticket.takes_capacity:
            self.uncount(ticket)
            ticket.takes_capacity = False
        if flow.keys:
            flow.keys.start(ticket, now)
            flow.give_first_place_to(ticket)
        self._dequeue(flow, ticket)
        self.rules.fairness.on_dispatched(self._fairness_state, flow, ticket.request)

    def charge(self, ticket: Ticket, input_tokens: int, output_tokens: int) -> None:
        flow = self.flows[self._name_of(ticket)]
        if flow.keys:
            flow.keys.charge(ticket, input_tokens, output_tokens)
        self.rules.fairness.on_tokens(self._fairness_state, flow, input_tokens, output_tokens)

    def stop(self, ticket: Ticket) -> None:
        flow = self.flows[self._name_of(ticket)]
        flow.running -= 1
        if flow.keys:
            flow.keys.stop(ticket)
        self.rules.fairness.on_finished(self._fairness_state, flow, ticket.request)
        self._drop_if_idle(flow)

    def count(self, ticket: Ticket) -> None:
        """Count a request against the capacity."""
        flow = self._flow_for(ticket)
        flow.counted[ticket] = None
        self._resize(flow, ticket, +1)
        if flow.keys:
            flow.keys.count(ticket)

    def uncount(self, ticket: Ticket) -> None:
        flow = self.flows.get(self._name_of(ticket))
        if flow and ticket in flow.counted:
            del flow.counted[ticket]
            self._resize(flow, ticket, -1)
            if flow.keys:
                flow.keys.uncount(ticket)

    def newest_of_longest(self, measure: Measure) -> Ticket:
        """Return the request that the longest flow gives up. Of equal flows, the later one wins."""
        while self._resized:
            flow = self._resized.pop()
            flow.in_longest = True
            for by, longest in self._longest.items():
                if flow.counted:
                    newest = flow.newest.request
                    longest.put(flow, -flow.size[by], -newest.arrival, -newest.id)
                else:
                    longest.discard(flow)
        return self._longest[measure].first().newest_of_longest(measure)

    def _flow_for(self, ticket: Ticket) -> FlowQueue:
        """Return the flow that a request joins, opening it or dividing it by key if need be."""
        name = self._name_of(ticket)
        key = ticket.request.key
        flow = self.flows.get(name)
        if not flow:
            flow = self.flows[name] = FlowQueue(name, self._tenant_weights.get(name, 1.0), key)
        elif key != flow.api_key and not flow.keys:
            rules = dataclasses.replace(self.rules, fairness=_BETWEEN_KEYS)
            flow.keys = Band(self.priority, rules, {}, _key_of)
            flow.keys._take_over(flow)
        return flow

    def _take_over(self, whole: FlowQueue) -> None:
        """Begin with all the requests of a flow that has had only one key."""
        key = whole.api_key
        flow = self.flows[key] = FlowQueue(key, 1.0, key)
        flow.running = whole.running
        flow.departures = copy.copy(whole.departures)
        if flow.running:  # what it was served was not counted, but a newcomer has had less
            self.rules.fairness.on_tokens(self._fairness_state, flow, int(IDLE_CREDIT), 0)
        for ticket in whole.counted:
            self.count(ticket)
        for ticket in (whole.first, *whole.rest) if whole.queued else ():
            self._enqueue(ticket, None)

    def _enqueue(self, ticket: Ticket, now: float | None) -> FlowQueue:
        flow = self.backlogged[self._name_of(ticket)] = self._flow_for(ticket)
        if not flow.departures and now is not None:
            flow.departures = DepartureRate(now)
        flow.add(ticket)
        if not flow.keys:
            goes_next = flow.first is ticket
        else:
            own = flow.keys._enqueue(ticket, now)
            has_turn = flow.keys.next() is ticket or flow.next.request.key == own.tenant
            goes_next = has_turn and own.first is ticket
        if goes_next:
            flow.next = ticket
            flow.head = ticket.request
        self.rules.fairness.on_enqueued(self._fairness_state, flow, ticket.request)
        return flow

    def _withdraw(self, ticket: Ticket) -> None:
        if flow := self.flows.get(self._name_of(ticket)):
            if flow.keys:
                flow.keys._withdraw(ticket)
            if ticket in flow:
                self._dequeue(flow, ticket)
            self._drop_if_idle(flow)

    def _dequeue(self, flow: FlowQueue, ticket: Ticket) -> None:
        flow.discard(ticket)
        if flow.queued:
            flow.next = flow.keys.next() if flow.keys else flow.first
            flow.head = flow.next.request
        else:
            del self.backlogged[flow.tenant], flow.next, flow.head
        self.rules.fairness.on_dequeued(self._fairness_state, flow, ticket.request)

    def _resize(self, flow: FlowQueue, ticket: Ticket, sign: int) -> None:
        body_bytes = sign * ticket.request.body_bytes
        flow.size["requests"] += sign
        flow.size["bytes"] += body_bytes
        self.size["requests"] += sign
        self.size["bytes"] += body_bytes
        self._resized.add(flow)

    def _drop_if_idle(self, flow: FlowQueue) -> None:
        if not (flow.queued or flow.running or flow.counted):
            del self.flows[flow.tenant]
            self._resized.discard(flow)
            if flow.in_longest:
                for longest in self._longest.values():
                    longest.discard(flow)


class FlowQueue:
    """One tenant's requests in one band, or one key's. Policies see it as a `policies.Flow`."""

    __slots__ = (
        "api_key",
        "counted",
        "departures",
        "first",
        "head",
        "head_key",
        "in_longest",
        "keys",
        "last",
        "last_key",
        "next",
        "queued",
        "rest",
        "running",
        "size",
        "tenant",
        "weight",
    )

    # While any is queued: the ticket in the first place, and the sort key of that place.
    first: Ticket
    head_key: Any
    # The ticket that would go next, and its request. It is the first, unless keys take turns.
    next: Ticket
    head: Request

    def __init__(self, tenant: str, weight: float, api_key: str) -> None:
        self.tenant = tenant
        self.weight = weight
        self.api_key = api_key  # of the request that opened it
        self.keys: Band | None = None  # a flow for each key, once it has met a second
        self.queued = self.running = 0
        self.rest: Heap[Ticket] = Heap()  # those behind the first
        # Those that count against the capacity, oldest first. A plain dict would scan past its
        # deleted entries to find the newest.
        self.counted: OrderedDict[Ticket, None] = OrderedDict()
        self.size: dict[Measure, int] = {"requests": 0, "bytes": 0}
        self.departures: DepartureRate | None = None
        self.in_longest = False  # whether it has ever been in its band's heaps of longest flows
        # The request that sorts after all that have joined since the queue was empty.
        self.last: Ticket | None = None
        self.last_key: Any = None

    def __contains__(self, ticket: Ticket) -> bool:
        return self.queued > 0 and (ticket is self.first or ticket in self.rest)

    @property
    def newest(self) -> Ticket:
        """The last to arrive of the requests that count against the capacity."""
        return next(reversed(self.counted))

    def newest_of_longest(self, measure: Measure) -> Ticket:
        """Return the request to reject for room: the newest of the key that has the most."""
        return self.keys.newest_of_longest(measure) if self.keys else self.newest

    def add(self, ticket: Ticket) -> None:
        key = ticket.sort_key
        if self.queued and not key < self.head_key:
            self.rest.put(ticket, *key)
        else:
            if self.queued:
                self.rest.put(self.first, *self.head_key)
            self.first = ticket
            self.head_key = key
        if not self.queued or self.last_key < key:
            self.last = ticket
            self.last_key = key
        self.queued += 1

    def discard(self, ticket: Ticket) -> None:
        self.queued -= 1
        if not self.queued:
            self.departures = self.last = None
            del self.first, self.head_key
            return
        if ticket is self.first:
            ticket = self.first = self.rest.first()
            self.head_key = self.rest.key_of(ticket)
        self.rest.discard(ticket)

    def give_first_place_to(self, ticket: Ticket) -> None:
        """Have a request change places with the first, so that no place is used for two turns."""
        if ticket is not self.first:
            self.rest.put(self.first, *self.rest.key_of(ticket))
            self.rest.discard(ticket)
            self.first = ticket


class DepartureRate:
    """How fast one flow's queue has been moving since it was last empty.

    The rate is measured, so it holds for any fairness policy and any load in higher bands.
    """

    __slots__ = ("_departures", "_since")

    def __init__(self, now: float) -> None:
        self._since = now
        self._departures = 0.0

    def record(self, now: float) -> None:
        elapsed = now - self._since
        if elapsed > DEPARTURE_WINDOW:  # keep the rate, but as if measured over half a window
            self._since = now - DEPARTURE_WINDOW / 2
            self._departures = self._departures * DEPARTURE_WINDOW / 2 / elapsed
        self._departures += 1

    def seconds_for(self, requests: int, now: float) -> float:
        """Return how long this many requests should take to leave the queue."""
        return requests * (now - self._since) / (self._departures + ASSUMED_DEPARTURES)


_Step = tuple[float, Callable[[], object]]  # a change to a band, and its time


def _steps_of_ended(band: Band, past: PastRequest, request: int, now: float) -> list[_Step]:
    arrival = Arrival(request, past.model, past.tenant, past.priority, key=past.key)
    arrived = now - past.arrived
    started = max(now - past.started, arrived)
    ended = max(now - past.ended, started)
    ticket = Ticket.issue(arrival, past.tenant, past.input_tokens, band.rules.ttl, False, arrived)
    return [
        (arrived, partial(band.enqueue, ticket)),
        (started, partial(band.start, ticket)),
        (ended, partial(band.charge, ticket, 0, past.output_tokens)),
        (ended, partial(band.stop, ticket)),
    ]


def _steps_of_open(band: Band, ticket: Ticket, now: float) -> list[_Step]:
    """Return the steps that bring a band to where an open request is. None may be parked."""
    request = ticket.request
    steps: list[_Step] = []
    if ticket.takes_capacity:
        steps.append((request.arrival, partial(band.count, ticket)))
    if not ticket.throttled:
        steps.append((request.arrival, partial(band.enqueue, ticket)))
    if ticket.attempts:  # when it started is not known
        steps.append((request.arrival, partial(band.start, ticket)))
        correction = ticket.input_tokens - request.input_tokens
        steps.append((now, partial(band.charge, ticket, correction, ticket.output_tokens)))
    return steps


def _size_of(ticket: Ticket, measure: Measure) -> int:
    return 1 if measure == "requests" else ticket.request.body_bytes
