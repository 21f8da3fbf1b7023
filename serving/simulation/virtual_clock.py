"""The simulator's clock, which jumps from one scheduled call to the next."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class VirtualClock:
    """A `router.clock.Clock` in virtual time.

    Calls that are due at the same time run in the order they were set, so every run is the same.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    @property
    def unix_time(self) -> float:
        """The date. A run begins at midnight on the first of a month, as budgets do."""
        return self.now

    def call_at(self, time: float, action: Callable[[], None]) -> _Timer:
        """Schedule a call that can be cancelled."""
        timer = _Timer(action)
        self.at(time, timer)
        return timer

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        """Schedule a call that cannot be cancelled, which costs less."""
        heapq.heappush(self._calls, (max(time, self.now), next(self._order), action, arguments))

    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + delay, action, *arguments)

    def run_until(self, time: float) -> None:
        """Make every call that is due by `time`, and leave the clock there."""
        calls = self._calls
        while calls and calls[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(calls)
            action(*arguments)
        self.now = time


class _Timer:
    """A call that can be cancelled. It then stays in the clock's heap, and does nothing."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action

    def cancel(self) -> None:
        self._action = None

    def __call__(self) -> None:
        if self._action:
            self._action()
