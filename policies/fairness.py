"""The built-in fairness policies, which choose the tenant that goes next within a band.

The default, `VirtualTokenCount`, follows Sheng et al., "Fairness in Serving Large Language Models"
(OSDI 2024). Each tenant has a counter of the service that it has had, divided by its weight, and
the tenant with the lowest counter goes next. When a tenant starts to queue, its counter is lifted
to the lowest among those already queued, so that idle time earns next to no credit.

There are two departures from the paper. A counter is lifted only to `IDLE_CREDIT` below the lowest,
or a light tenant would wait behind the first request of a flood that has no room. And to bound
memory, only the idle tenants with the highest counters are remembered. The others return as
newcomers, which would be lifted anyway.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from policies.heap import Heap
from policies.interfaces import FairnessPolicy
from policies.settings import Positive
from policies.views import Flow, Request

MAX_IDLE_TENANTS = 1024  # the most idle tenants whose counters are kept
IDLE_CREDIT = 8192.0  # in the cost of tokens


@dataclass(slots=True)
class ServiceCounter:
    """The cost of the tokens that one tenant has been served, divided by its weight."""

    service: float = 0.0


@dataclass(slots=True)
class ServiceCounters:
    """The state of `VirtualTokenCount`: the tenants' counters in one band, kept in order."""

    by_tenant: dict[str, ServiceCounter] = field(
        default_factory=lambda: defaultdict(ServiceCounter)
    )
    backlogged: Heap[str] = field(default_factory=Heap)  # tenants with a request queued
    idle: Heap[str] = field(default_factory=Heap)  # tenants with nothing queued or running
    last_emptied: ServiceCounter = field(default_factory=ServiceCounter)
    floor: float = 0.0  # a tenant that starts to queue is lifted to `IDLE_CREDIT` below this

    def raise_floor(self) -> None:
        """Raise the floor to the lowest queued tenant's service, or else to the last to queue.

        It never falls, or each of several newcomers would start `IDLE_CREDIT` below the one before.
        """
        lowest = self.by_tenant[self.backlogged.first()] if self.backlogged else self.last_emptied
        if lowest.service > self.floor:
            self.floor = lowest.service

    def charge(self, flow: Flow, cost: float) -> None:
        counter = self.by_tenant[flow.tenant]
        if cost < 0:
            # Others may have been lifted to the charge that is refunded, so it must earn no credit.
            lowest = min(counter.service, self.floor - IDLE_CREDIT / flow.weight)
            counter.service = max(counter.service + cost / flow.weight, lowest)
        else:
            counter.service += cost / flow.weight
        if flow.queued:
            self.reposition(flow)

    def reposition(self, flow: Flow) -> None:
        """Put a tenant in its place among the backlogged or the idle, after a change to it."""
        service = self.by_tenant[flow.tenant].service
        if flow.queued:
            head = flow.head
            self.backlogged.put(flow.tenant, service, head.arrival, head.id)
            return
        self.backlogged.discard(flow.tenant)
        if not flow.running:
            self.idle.put(flow.tenant, service)
            if len(self.idle) > MAX_IDLE_TENANTS:
                forgotten = self.idle.first()
                self.idle.discard(forgotten)
                del self.by_tenant[forgotten]


class VirtualTokenCount(FairnessPolicy):
    """Serves the tenant that has had the fewest tokens for its weight."""

    # The paper's prices: a token costs about twice as much to write as to read.
    cost_per_input_token: Positive = 1.0
    """What an input token counts for. It is charged at dispatch."""
    cost_per_output_token: Positive = 2.0
    """What an output token counts for. It is charged as the answer streams."""

    def new_state(self) -> ServiceCounters:
        return ServiceCounters()

    def select_queue(self, state: ServiceCounters, flows: Mapping[str, Flow]) -> Flow:
        return flows[state.backlogged.first()]

    def on_enqueued(self, state: ServiceCounters, flow: Flow, request: Request) -> None:
        starts_to_queue = flow.queued == 1
        if starts_to_queue:
            counter = state.by_tenant[flow.tenant]
            state.raise_floor()
            counter.service = max(counter.service, state.floor - IDLE_CREDIT / flow.weight)
            state.idle.discard(flow.tenant)
        if starts_to_queue or flow.head is request:
            state.reposition(flow)

    def on_dequeued(self, state: ServiceCounters, flow: Flow, request: Request) -> None:
        if not flow.queued:
            state.last_emptied = state.by_tenant[flow.tenant]
        state.reposition(flow)

    def on_dispatched(self, state: ServiceCounters, flow: Flow, request: Request) -> None:
        state.charge(flow, self.cost_per_input_token * request.input_tokens)

    def on_tokens(
        self, state: ServiceCounters, flow: Flow, input_tokens: int, output_tokens: int
    ) -> None:
        cost = self.cost_per_input_token * input_tokens + self.cost_per_output_token * output_tokens
        state.charge(flow, cost)

    def on_finished(self, state: ServiceCounters, flow: Flow, request: Request) -> None:
        if not flow.queued:
            state.reposition(flow)


# The tenants with a request queued, in the order of their turns. With each is the number of turns
# that its keys have taken early, which it must sit out.
Ring = OrderedDict[str, int]


class RoundRobin(FairnessPolicy):
    """Serves the tenants in turn, one request each, whatever its size or its tenant's weight."""

    def new_state(self) -> Ring:
        return OrderedDict()

    def select_queue(self, state: Ring, flows: Mapping[str, Flow]) -> Flow:
        return flows[next(iter(state))]

    def share(self, state: Ring, flow: Flow) -> float:
        return 1.0

    def on_enqueued(self, state: Ring, flow: Flow, request: Request) -> None:
        state.setdefault(flow.tenant, 0)

    def on_dequeued(self, state: Ring, flow: Flow, request: Request) -> None:
        if not flow.queued:
            del state[flow.tenant]

    def on_dispatched(self, state: Ring, flow: Flow, request: Request) -> None:
        if flow.queued and request.among_keys and flow.tenant != next(iter(state)):
            state[flow.tenant] += 1
        elif flow.queued:
            state.move_to_end(flow.tenant)
            while state[first := next(iter(state))]:
                state[first] -= 1
                state.move_to_end(first)


class GlobalStrict(FairnessPolicy):
    """Serves the whole band in the order of the ordering policy, so tenants are not isolated."""

    def new_state(self) -> Heap[str]:
        return Heap()

    def select_queue(self, state: Heap[str], flows: Mapping[str, Flow]) -> Flow:
        return flows[state.first()]

    def share(self, state: Heap[str], flow: Flow) -> float:
        return 0.0

    def on_enqueued(self, state: Heap[str], flow: Flow, request: Request) -> None:
        state.put(flow.tenant, flow.head_key)

    def on_dequeued(self, state: Heap[str], flow: Flow, request: Request) -> None:
        if flow.queued:
            state.put(flow.tenant, flow.head_key)
        else:
            state.discard(flow.tenant)
