"""Runs the flow core on a clock. The live Router and the simulator share this driver."""

import math
from collections.abc import Callable

from router.clock import Clock, Timer
from router.config.routing import RouterConfig
from router.flow.core import FlowCore
from router.flow.events import (
    Command,
    Configured,
    DateSeen,
    Event,
    LimitsChanged,
    Progressed,
    TimerDue,
)
from router.flow.traffic import Traffic


class CoreDriver:
    """Gives the flow core each event with the time, delivers its commands, and keeps its timer.

    `deliver` must not send another event before it returns, or that event's commands would
    overtake the rest of this one's.
    """

    def __init__(self, core: FlowCore, clock: Clock, deliver: Callable[[Command], None]) -> None:
        self.clock = clock
        self.snapshots = core.snapshots
        self.take_wait_spans = core.take_wait_spans
        self.take_limit_use = core.take_limit_use
        self._core = core
        self._deliver = deliver
        self._timer: Timer | None = None
        self._timer_due = math.inf

    @property
    def timer_set(self) -> bool:
        return self._timer_due < math.inf

    def handle(self, event: Event) -> None:
        commands = self._core.handle(event, self.clock.now)
        for command in commands:
            self._deliver(command)
        # Progress is by far the commonest event. If it moved nothing, the next one sets the timer.
        if commands or type(event) is not Progressed:
            self._set_timer()

    def configure(self, config: RouterConfig) -> None:
        pools = {name: model.pool_settings for name, model in config.models.items()}
        self.handle(Configured(pools, config.tenant_weights))
        self.set_date()
        self.handle(LimitsChanged(config.limits, config.key_limits))

    def set_date(self) -> None:
        """Tell the core the wall clock's time, which may have been stepped since it last heard."""
        self.handle(DateSeen(self.clock.unix_time))

    def take_traffic(self, model: str) -> Traffic:
        """Return a model's traffic since the last call, for the autoscaler."""
        return self._core.take_traffic(model, self.clock.now)

    def _set_timer(self) -> None:
        """Bring the timer forward if need be. One that fires early is harmless, so is left."""
        due = self._core.next_timer
        if due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = self.clock.call_at(due, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_due = math.inf
        self.handle(TimerDue())
