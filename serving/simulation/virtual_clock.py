"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class _Timer:
    """A call that can be cancelled. It then stays in the clock's heap, and does nothing."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action

    def cancel(self) -> None:
        self._action = None

    def __call__(self) -> None:
        if self._action:
            self._action()


class VirtualClock:
    """Events at the same time run in the order they were set, so every run is the same."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    @property
    def unix_time(self) -> float:
        """A run begins at midnight on the first of a month, so its budgets begin whole."""
        return self.now

    def call_at(self, time: float, action: Callable[[], None]) -> _Timer:
        timer = _Timer(action)
        self.at(time, timer)
        return timer

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._order), action, arguments))

    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + delay, action, *arguments)

    def run_until(self, time: float) -> None:
        events = self._events
        while events and events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = time
