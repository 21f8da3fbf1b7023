from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from policies.guards.guard import PolicyGuard, States, nonsense
from policies.views import Flow, Request


class GuardedFairness(PolicyGuard):
    def select_queue(self, states: States, flows: Mapping[str, Flow]) -> Flow:
        def offered(answer: Any) -> Flow:
            if (flow := flows.get(getattr(answer, "tenant", ""))) and flow is answer:
                return flow
            raise nonsense(answer, "one of the flows that it was offered")

        chosen = self._ask("select_queue", offered, states, MappingProxyType(flows))
        return chosen or self._stand_in.select_queue(states.spare, flows)

    def on_enqueued(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_enqueued", states, flow, request)

    def on_dequeued(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_dequeued", states, flow, request)

    def on_dispatched(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_dispatched", states, flow, request)

    def on_tokens(self, states: States, flow: Flow, input_tokens: int, output_tokens: int) -> None:
        self._tell("on_tokens", states, flow, input_tokens, output_tokens)

    def on_finished(self, states: States, flow: Flow, request: Request) -> None:
        self._tell("on_finished", states, flow, request)
