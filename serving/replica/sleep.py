"""Puts an engine to sleep and wakes it, by vLLM's routes, and checks that each really happened.

vLLM can answer a sleep with 200 and keep its memory, and it wakes without looking whether there is
room. So the GPUs' memory is read around each step, wherever `nvidia-smi` can read it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import aiohttp
import psutil

from serving.replica.nvidia_smi import DriverError, list_gpus

ROOM_TIMEOUT = 30.0  # for the driver to take back the memory of a neighbour that was killed
ROOM_INTERVAL = 0.2
MOST_KEPT = 0.5  # of the memory that it had; an engine that keeps more has not slept
LEAST_SEEN = 0.02  # of a GPU; an engine that seems to have less is not on the GPUs that were read
_NO_TIMEOUT = aiohttp.ClientTimeout()  # the planner limits how long a swap may take

# Returns the share of its memory that is in use on each of an engine's GPUs, or [] if unknown.
Gauge = Callable[[], list[float]]


class Order(NamedTuple):
    """The Fleet's order to an engine. A higher number replaces a lower one."""

    number: int = 0
    sleep: bool = False


class SwapError(Exception):
    """An engine did not sleep or wake as it was told. It may hold any part of its GPUs."""


class Sleeper:
    """Swaps one engine out of its GPUs and back. Build it before the engine starts."""

    def __init__(self, gauge: Gauge = list, room_timeout: float = ROOM_TIMEOUT) -> None:
        self.asleep = False
        self._gauge = gauge
        self._room_timeout = room_timeout
        # These have a share for each GPU. No neighbour's memory grows while this engine is awake.
        self._neighbours = gauge()
        self._kept: list[float] = []  # while asleep
        self._freed: list[float] = []  # by the last sleep

    @property
    def gpu_kept(self) -> float | None:
        """The largest share of a GPU that the engine keeps asleep, if that has been measured."""
        return max(self._kept, default=None)

    async def sleep(self, engine: aiohttp.ClientSession) -> None:
        """Move the weights to host memory, and drop the KV cache. Raises `SwapError`."""
        self.asleep = True
        before = await asyncio.to_thread(self._gauge)
        # It has been drained. What is left has outlasted `drainTimeout`, and will be resumed.
        await _tell(engine, "/sleep?level=1&mode=abort", asleep=True)
        after = await asyncio.to_thread(self._gauge)
        had = _less(before, self._neighbours)
        kept = _less(after, self._neighbours)
        self._freed = []
        if not kept or min(had, default=0) < LEAST_SEEN:
            return
        for awake, asleep in zip(had, kept, strict=True):
            if asleep > MOST_KEPT * awake:
                raise SwapError(f"it kept {asleep:.0%} of a GPU's memory, of {awake:.0%} before")
        self._freed = _less(before, after)
        # A neighbour that has ended meanwhile makes it seem to keep less than it does.
        self._kept = list(map(max, kept, self._kept or kept))

    async def wake(self, engine: aiohttp.ClientSession) -> None:
        """Wait until there is room for the engine, and bring it back. Raises `SwapError`."""
        try:
            async with asyncio.timeout(self._room_timeout):
                used = await self._until_there_is_room()
        except TimeoutError:
            raise SwapError("another process holds the GPU memory that it needs") from None
        self._neighbours = _less(used, self._kept)
        await _tell(engine, "/wake_up", asleep=False)
        self.asleep = False

    async def _until_there_is_room(self) -> list[float]:
        while True:
            used = await asyncio.to_thread(self._gauge)
            if all(share + needed <= 1 for share, needed in zip(used, self._freed, strict=False)):
                return used
            await asyncio.sleep(ROOM_INTERVAL)


def used_shares(indexes: Collection[str]) -> list[float]:
    """Return how full each of these NVIDIA GPUs is, or [] unless the driver says so for all."""
    try:
        gpus = [gpu for gpu in list_gpus() if gpu.index in indexes]
    except DriverError:
        return []
    shares = [gpu.used / gpu.memory for gpu in gpus if gpu.memory and gpu.used is not None]
    return shares if len(shares) == len(indexes) else []


def resident_bytes(pid: int) -> int:
    """Return the RAM of a process and its descendants. What they share is counted for each."""
    total = 0
    with contextlib.suppress(psutil.Error):
        engine = psutil.Process(pid)
        for process in (engine, *engine.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


async def _tell(engine: aiohttp.ClientSession, path: str, asleep: bool) -> None:
    """Post to one of the engine's routes, and then check that it is asleep, or that it is not."""
    try:
        async with engine.post(path, timeout=_NO_TIMEOUT) as reply:
            if not reply.ok:
                raise SwapError(f"it answered {reply.status} {(await reply.text())[:500]}")
        async with engine.get("/is_sleeping") as reply:
            said = await reply.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise SwapError(f"{type(error).__name__}: {error}") from None  # its repr shows the key
    if not isinstance(said, dict) or said.get("is_sleeping") is not asleep:
        raise SwapError(f"it answered 200, but is still {'awake' if asleep else 'asleep'}")


def _less(shares: list[float], others: list[float]) -> list[float]:
    return [max(share - other, 0) for share, other in zip(shares, others, strict=False)]
