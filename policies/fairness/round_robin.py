from collections import OrderedDict
from collections.abc import Mapping

from policies.interfaces import FairnessPolicy
from policies.views import Flow, Request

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
