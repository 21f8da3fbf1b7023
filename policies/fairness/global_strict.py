from collections.abc import Mapping

from policies.heap import Heap
from policies.interfaces import FairnessPolicy
from policies.views import Flow, Request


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
