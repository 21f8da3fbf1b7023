"""A timeout that each sign of life puts off, for the price of one assignment."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from router.scheduler import now


class Silence:
    __slots__ = ("_limit", "_timer", "since")

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.since = math.inf  # while nothing is being waited for

    @contextlib.asynccontextmanager
    async def bounded(self) -> AsyncIterator[None]:
        """Raises TimeoutError."""
        self.since = now()
        async with asyncio.timeout(None) as timeout:
            self._look(timeout)
            try:
                yield
            finally:
                self._timer.cancel()

    def _look(self, timeout: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        if (left := self._limit - max(now() - self.since, 0)) > 0:
            self._timer: asyncio.TimerHandle = loop.call_later(left, self._look, timeout)
        else:
            timeout.reschedule(loop.time())
