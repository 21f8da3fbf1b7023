"""The live clock, and the interface that lets the simulator's virtual clock stand in for it."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol

now = time.monotonic

POLL_INTERVAL = 0.05


class Timer(Protocol):
    """A call that a clock will make later."""

    def cancel(self) -> None: ...


class Clock(Protocol):
    """A source of time and timers. The Router has a live one, and the simulator a virtual one."""

    @property
    def now(self) -> float:
        """Seconds since some fixed moment. It never goes back."""

    @property
    def unix_time(self) -> float: ...

    def call_at(self, when: float, action: Callable[[], None], /) -> Timer: ...


class LiveClock:
    """The machine's clock, with timers on the running event loop."""

    @property
    def now(self) -> float:
        return now()

    @property
    def unix_time(self) -> float:
        return time.time()

    def call_at(self, when: float, action: Callable[[], None]) -> Timer:
        # The loop's own clock need not be `now`: uvloop's counts whole milliseconds. It would
        # run a shorter timer at once, and a caller that set it again would spin until it was due.
        milliseconds = math.ceil(max(when - now(), 0) * 1000)
        return asyncio.get_running_loop().call_later(milliseconds / 1000, action)


async def until(condition: Callable[[], bool], deadline: float) -> bool:
    """Wait for a condition, and return whether it came in time. It polls, so is for shutdown."""
    while not condition() and now() < deadline:
        await asyncio.sleep(POLL_INTERVAL)
    return condition()
