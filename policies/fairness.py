"""Which flow of a band goes next."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from policies.heap import Heap
from policies.interfaces import FairnessPolicy
from policies.settings import Positive
from policies.views import Flow, Request

# MERGED virtual_token_count:
# MERGED Fair shares of tokens, after Sheng et al., "Fairness in Serving Large Language Models"
# (2024).
# MERGED
# MERGED Each tenant has a counter of the service it has had, divided by its weight, and the least
# goes next.
# MERGED A tenant that joins the backlog is lifted to the least counter there, so idle time earns no
# credit.
# MERGED
# MERGED One departure from the paper, to bound memory: the counters of idle tenants are kept only
# for the
# MERGED `REMEMBERED` that are furthest ahead. The others return as newcomers, which are lifted
# anyway.


REMEMBERED = 1024


@dataclass(slots=True)
class Counter:
    service: float = 0.0


@dataclass(slots=True)
class Counters:
    by_tenant: dict[str, Counter] = field(default_factory=dict)
    backlogged: Heap[str] = field(default_factory=Heap)
    idle: Heap[str] = field(default_factory=Heap)
    last_emptied: Counter = field(default_factory=Counter)

    @property
    def floor(self) -> float:
        least = self.by_tenant[self.backlogged.first()] if self.backlogged else self.last_emptied
        return least.service

    def charge(self, flow: Flow, cost: float) -> None:
        self.by_tenant[flow.tenant].service += cost / flow.weight
        if flow.queued:
            self.file(flow)

    def file(self, flow: Flow) -> None:
        service = self.by_tenant[flow.tenant].service
        if flow.queued:
            head = flow.head
            self.backlogged.put(flow.tenant, service, head.arrival, head.id)
            return
        self.backlogged.discard(flow.tenant)
        if not flow.running:
            self.idle.put(flow.tenant, service)
            if len(self.idle) > REMEMBERED:
                forgotten = self.idle.first()
                self.idle.discard(forgotten)
                del self.by_tenant[forgotten]


class VirtualTokenCount(FairnessPolicy):
    # The paper's prices: a token costs about twice as much to write as to read.
    cost_per_input_token: Positive = 1.0
    """Charged at dispatch."""
    cost_per_output_token: Positive = 2.0
    """Charged as it streams."""

    def new_state(self) -> Counters:
        return Counters()

    def select_queue(self, state: Counters, flows: Mapping[str, Flow]) -> Flow:
        return flows[state.backlogged.first()]

    def on_enqueued(self, state: Counters, flow: Flow, request: Request) -> None:
        if flow.queued == 1:
            counter = state.by_tenant[flow.tenant] = state.by_tenant.get(flow.tenant) or Counter()
            counter.service = max(counter.service, state.floor)
            state.idle.discard(flow.tenant)
        if flow.queued == 1 or flow.head is request:
            state.file(flow)

    def on_dequeued(self, state: Counters, flow: Flow, request: Request) -> None:
        if not flow.queued:
            state.last_emptied = state.by_tenant[flow.tenant]
        state.file(flow)

    def on_dispatched(self, state: Counters, flow: Flow, request: Request) -> None:
        state.charge(flow, self.cost_per_input_token * request.input_tokens)

    def on_tokens(self, state: Counters, flow: Flow, input_tokens: int, output_tokens: int) -> None:
        cost = self.cost_per_input_token * input_tokens + self.cost_per_output_token * output_tokens
        state.charge(flow, cost)

    def on_finished(self, state: Counters, flow: Flow, request: Request) -> None:
        if not flow.queued:
            state.file(flow)


Ring = OrderedDict[str, None]


class RoundRobin(FairnessPolicy):
    """One request a turn, whatever its size or its tenant's weight."""

    def new_state(self) -> Ring:
        return OrderedDict()

    def select_queue(self, state: Ring, flows: Mapping[str, Flow]) -> Flow:
        return flows[next(iter(state))]

    def on_enqueued(self, state: Ring, flow: Flow, request: Request) -> None:
        state.setdefault(flow.tenant)

    def on_dequeued(self, state: Ring, flow: Flow, request: Request) -> None:
        if not flow.queued:
            del state[flow.tenant]

    def on_dispatched(self, state: Ring, flow: Flow, request: Request) -> None:
        if flow.queued:
            state.move_to_end(flow.tenant)


class GlobalStrict(FairnessPolicy):
    """One order over the whole band, whoever sent what. It does not isolate tenants."""

    def new_state(self) -> Heap[str]:
        return Heap()

    def select_queue(self, state: Heap[str], flows: Mapping[str, Flow]) -> Flow:
        return flows[state.first()]

    def on_enqueued(self, state: Heap[str], flow: Flow, request: Request) -> None:
        state.put(flow.tenant, flow.head_key)

    def on_dequeued(self, state: Heap[str], flow: Flow, request: Request) -> None:
        if flow.queued:
            state.put(flow.tenant, flow.head_key)
        else:
            state.discard(flow.tenant)
