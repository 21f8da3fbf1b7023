"""One priority's queues, one for each tenant, and the fairness policy's view of them."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from policies import Request
from policies.heap import Heap
from router.flow.drain import DepartureRate
from router.flow.settings import BandRules
from router.flow.ticket import Ticket

Measure = Literal["requests", "bytes"]
MEASURES: tuple[Measure, ...] = ("requests", "bytes")


def size_of(ticket: Ticket, measure: Measure) -> int:
    return 1 if measure == "requests" else ticket.request.body_bytes


class FlowQueue:
    __slots__ = (
        *("bounded", "drain", "first", "head", "last", "last_key", "queued"),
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
        self.drain: DepartureRate | None = None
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
            if ticket.bounded:
                band.count(ticket)
            if not ticket.held:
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

    def park(self, ticket: Ticket) -> None:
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
        if ticket.bounded:
            self.uncount(ticket)
            ticket.bounded = False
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
            flow.drain = flow.last = None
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
