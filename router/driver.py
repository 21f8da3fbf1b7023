"""Runs the flow core on the event loop: gives it the time, keeps its timer, hands on commands."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from policies import Reading
from router.clock import now
from router.config.routing import RouterConfig
from router.flow.core import FlowCore
from router.flow.events import Arrival, Command, Endpoint, Outlook, RecoveredRequest
from router.flow.traffic import Traffic


class CoreDriver:
    def __init__(self, deliver: Callable[[Command], None]) -> None:
        self.core = FlowCore()
        self._deliver = deliver
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def configure(self, config: RouterConfig) -> None:
        pools = {name: model.pool_settings for name, model in config.models.items()}
        self._carry_out(self.core.configure(pools, config.weights, now()))
        self.core.date_seen(time.time(), now())
        self._carry_out(self.core.limits_changed(config.limits, now()))

    def replicas_changed(self, model: str, ready: Iterable[Endpoint]) -> None:
        self._carry_out(self.core.replicas_changed(model, ready, now()))

    def outlook_changed(self, model: str, outlook: Outlook) -> None:
        self._carry_out(self.core.outlook_changed(model, outlook, now()))

    def take_traffic(self, model: str) -> Traffic:
        return self.core.take_traffic(model, now())

    def replica_lost(self, model: str, endpoint: str) -> None:
        self._carry_out(self.core.replica_lost(model, endpoint, now()))

    def metrics_seen(self, model: str, endpoint: str, reading: Reading | None) -> None:
        self._carry_out(self.core.metrics_seen(model, endpoint, reading, now()))

    def arrive(self, arrival: Arrival) -> None:
        self._carry_out(self.core.arrive(arrival, now()))

    def adopt(self, survivor: RecoveredRequest) -> bool:
        """Whether the core now counts it as running."""
        attempt, commands = self.core.adopt(survivor, now())
        self._carry_out(commands)
        return attempt is not None

    def resume_dispatch(self) -> None:
        self._carry_out(self.core.resume_dispatch(now()))

    def prefilled(self, request: int) -> None:
        self._carry_out(self.core.prefilled(request, now()))

    def progress(self, request: int, input_tokens: int, output_tokens: int) -> None:
        if commands := self.core.progress(request, input_tokens, output_tokens, now()):
            self._carry_out(commands)

    def requeue(self, request: int, failed_on: str) -> None:
        self._carry_out(self.core.requeue(request, failed_on, now()))

    def paused(self, request: int) -> None:
        self._carry_out(self.core.paused(request, now()))

    def keep_running(self, request: int) -> None:
        self._carry_out(self.core.keep_running(request, now()))

    def finish(self, request: int, billed: tuple[int, int] | None = None) -> None:
        self._carry_out(self.core.finish(request, now(), billed))

    def _carry_out(self, commands: list[Command]) -> None:
        for command in commands:
            self._deliver(command)
        # A timer that fires early is harmless, so it is only ever brought forward.
        if (due := self.core.next_timer) < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = asyncio.get_running_loop().call_later(due - now(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_due = math.inf
        self._carry_out(self.core.timer_due(now()))
