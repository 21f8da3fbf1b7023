"""One priority's queues, one for each tenant, and the fairness policy's view of them."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from policies import Request
from policies.heap import Heap
from router.flow.drain import Drain
from router.flow.settings import BandRules
from router.flow.ticket import Ticket

Measure = Literal["requests", "bytes"]
MEASURES: tuple[Measure, ...] = ("requests", "bytes")


def size_of(ticket: Ticket, measure: Measure) -> int:
    return 1 if measure == "requests" else ticket.request.body_bytes


class Flow:
    __slots__ = (
        *("bounded", "drain", "last", "last_key", "queue", "queued"),
        *("running", "size", "tenant", "weight"),
    )

    def __init__(self, tenant: str, weight: float) -> None:
        self.tenant = tenant
        self.weight = weight
        self.queued = self.running = 0
        self.queue: Heap[Ticket] = Heap()
        # Oldest first. A plain dict would scan past its deleted entries to find the newest.
        self.bounded: OrderedDict[Ticket, None] = OrderedDict()
        self.size = dict.fromkeys(MEASURES, 0)
        self.drain: Drain | None = None
        # The request that sorts after all that have joined since the queue was empty.
        self.last: Ticket | None = None
        self.last_key: Any = None

    @property
    def head(self) -> Request:
        return self.queue.first().request

    @property
    def head_key(self) -> Any:
        return self.queue.first_key()

    @property
    def newest(self) -> Ticket:
        return next(reversed(self.bounded))


class Band:
    def __init__(self, priority: int, rules: BandRules, weights: Mapping[str, float]) -> None:
        self.priority = priority
        self.rules = rules
        self.flows: dict[str, Flow] = {}
        self.backlogged: dict[str, Flow] = {}
        self.size = dict.fromkeys(MEASURES, 0)  # of what counts against the bounds
        self.credit = 0.0  # tokens short of its `minShare`
        self._weights = weights
        self._state = rules.fairness.new_state()
        # Ranked only when a bound is hit, so that the usual path pays nothing for it.
        self._longest: dict[Measure, Heap[Flow]] = {measure: Heap() for measure in MEASURES}
        self._unranked: set[Flow] = set()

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
            if not ticket.held:
                band.enqueue(ticket)
            if ticket.attempts:
                band.start(ticket)
        return band

    def next(self) -> Ticket:
        chosen = self.rules.fairness.select_queue(self._state, self.backlogged)
        return self.backlogged[chosen.tenant].queue.first()

    def admit(self, ticket: Ticket) -> Flow:
        """It takes up room from now on, whether it is in the queue or not."""
        request = ticket.request
        if not (flow := self.flows.get(request.tenant)):
            weight = self._weights.get(request.tenant, 1.0)
            flow = self.flows[request.tenant] = Flow(request.tenant, weight)
        ticket.rank = self.rules.ordering.sort_key(request), request.arrival, request.id
        self.count(ticket)
        return flow

    def enqueue(self, ticket: Ticket) -> Flow:
        flow, request, key = self.admit(ticket), ticket.request, ticket.rank
        self.backlogged[flow.tenant] = flow
        if not flow.last or flow.last_key < key:
            flow.last, flow.last_key = ticket, key
        flow.queue.put(ticket, key)
        flow.queued += 1
        self.rules.fairness.on_enqueued(self._state, flow, request)
        return flow

    def park(self, ticket: Ticket) -> None:
        """Out of the queue, but it still takes up room, so it still counts against the bounds."""
        flow = self.admit(ticket)
        if ticket in flow.queue:
            self._dequeue(flow, ticket)
        self._drop_if_idle(flow)

    def remove(self, ticket: Ticket) -> None:
        if flow := self.flows.get(ticket.request.tenant):
            self.uncount(ticket)
            if ticket in flow.queue:
                self._dequeue(flow, ticket)
            self._drop_if_idle(flow)

    def start(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        flow.running += 1
        self.uncount(ticket)
        self._dequeue(flow, ticket)
        ticket.bounded = False
        self.rules.fairness.on_dispatched(self._state, flow, ticket.request)

    def charge(self, ticket: Ticket, input_tokens: int, output_tokens: int) -> None:
        flow = self.flows[ticket.request.tenant]
        self.rules.fairness.on_tokens(self._state, flow, input_tokens, output_tokens)

    def stop(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        flow.running -= 1
        self.rules.fairness.on_finished(self._state, flow, ticket.request)
        self._drop_if_idle(flow)

    def count(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        if ticket.bounded and ticket not in flow.bounded:
            flow.bounded[ticket] = None
            self._resize(flow, ticket, +1)

    def uncount(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.request.tenant]
        if ticket in flow.bounded:
            del flow.bounded[ticket]
            self._resize(flow, ticket, -1)

    def newest_of_longest(self, measure: Measure) -> Ticket:
        """Between equally long queues, the later arrival."""
        while self._unranked:
            flow = self._unranked.pop()
            for by, longest in self._longest.items():
                if flow.bounded:
                    newest = flow.newest.request
                    longest.put(flow, (-flow.size[by], -newest.arrival, -newest.id))
                else:
                    longest.discard(flow)
        return self._longest[measure].first().newest

    def _dequeue(self, flow: Flow, ticket: Ticket) -> None:
        flow.queue.discard(ticket)
        flow.queued -= 1
        if not flow.queued:
            del self.backlogged[flow.tenant]
            flow.drain = flow.last = None
        self.rules.fairness.on_dequeued(self._state, flow, ticket.request)

    def _resize(self, flow: Flow, ticket: Ticket, sign: int) -> None:
        size = sign * ticket.request.body_bytes
        flow.size["requests"] += sign
        flow.size["bytes"] += size
        self.size["requests"] += sign
        self.size["bytes"] += size
        self._unranked.add(flow)

    def _drop_if_idle(self, flow: Flow) -> None:
        if not (flow.queued or flow.running or flow.bounded):
            del self.flows[flow.tenant]
            self._unranked.discard(flow)
            for longest in self._longest.values():
                longest.discard(flow)
