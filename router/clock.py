"""The clock that the router reads."""

import asyncio
import time
from collections.abc import Callable

now = time.monotonic


POLL_INTERVAL = 0.05


async def until(condition: Callable[[], bool], deadline: float) -> bool:
    """Whether it came true in time. It polls, so it is for shutdown and not for requests."""
    while not condition() and now() < deadline:
        await asyncio.sleep(POLL_INTERVAL)
    return condition()
