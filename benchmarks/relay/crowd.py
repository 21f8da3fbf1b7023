"""Checks that Sluice can hold thousands of requests open at once, queued or running."""

import asyncio
import resource
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from benchmarks.processes import Server
from benchmarks.relay.load import LARGE, SMALL, Exchange, send
from benchmarks.relay.meter import HOUSEKEEPING, Meter
from benchmarks.relay.report import Finding
from benchmarks.relay.rows import (
    ENDLESS_TOKENS,
    cancel,
    faults,
    run_with_timeout,
    send_evenly,
    until,
)
from router.api.listener import OWN_FILES
from router.request.memory import TRIM_INTERVAL

MAX_OVERHEAD_BYTES = 20_000  # what a queued request may cost beyond its body
LARGE_REQUESTS = 1000
ARRIVAL_RATE = 5000  # a second: faster than one process takes them in
TIMEOUT_SECONDS = 120.0
_SLOW_PACE = "5000"  # the pace of streams that stay open until they are stopped


def gated_model(name: str, engine: Server) -> dict[str, Any]:
    """Return the config of a model that runs one request at a time, so that the rest queue."""
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 1}}
    return {"name": name, "endpoints": [engine.url], "flowControl": {"saturationController": gate}}


class Crowd:
    """Opens `count` requests at once, and reports how many Sluice holds and then serves."""

    def __init__(self, sluice: Server, engine: Server, count: int, gateways: int) -> None:
        self._sluice = sluice
        self._engine = engine
        self._count = count
        self._meter = Meter(sluice.process)
        self._gateways = gateways
        self._files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._sending: list[asyncio.Task[None]] = []

    async def findings(self) -> AsyncIterator[Finding]:
        async for finding in self._hold_queued():
            yield finding
        yield await self._hold_running()

    async def _hold_queued(self) -> AsyncIterator[Finding]:
        """Queue the requests behind one that does not end, measure their memory, and serve them.

        Large and small ones are measured in one queue, so that neither reuses the other's memory.
        """
        # What the first large body and the first scrape take is not a cost of each request.
        await send(self._sluice.port, Exchange(prompt_bytes=LARGE))
        await asyncio.to_thread(self._queued)
        await asyncio.sleep(2 * TRIM_INTERVAL)  # or the queue would reuse what they have freed
        blocker = Exchange(ENDLESS_TOKENS, _SLOW_PACE, model="gated", until_stopped=True)
        self._send([blocker], 1)
        await run_with_timeout(TIMEOUT_SECONDS, [until(lambda: blocker.parts)])
        exchanges: list[Exchange] = []
        held, large = 0, LARGE_REQUESTS
        for size, count, rate in (LARGE, large, 25), (SMALL, self._count - large, ARRIVAL_RATE):
            before = self._meter.memory()
            held_before = held
            more = [Exchange(prompt_bytes=size, model="gated") for _ in range(count)]
            exchanges += more
            self._send(more, rate)
            held = await _highest_reading(self._queued, len(exchanges))
            if held > held_before:
                yield _memory_finding(size, self._meter.memory() - before, held - held_before)
        yield await self._release("Queued", held, exchanges)

    async def _hold_running(self) -> Finding:
        """Open as many slow streams as the limit on files allows, and then end them."""
        count = min(
            self._count, self._gateways * (self._files - OWN_FILES) // 2
        )  # two sockets each
        streams = [Exchange(ENDLESS_TOKENS, _SLOW_PACE, until_stopped=True) for _ in range(count)]
        self._send(streams, ARRIVAL_RATE)
        held = await _highest_reading(
            lambda: sum(1 for s in streams if s.parts and not s.ended), count
        )
        return await self._release("Running", held, streams)

    def _send(self, exchanges: list[Exchange], rate: float) -> None:
        sending = send_evenly(self._sluice.port, exchanges, len(exchanges) / rate)
        self._sending.append(asyncio.create_task(sending))

    async def _release(self, label: str, held: int, exchanges: Sequence[Exchange]) -> Finding:
        """Stop the slow streams, wait for every answer, and report how many were whole."""
        await send(self._engine.port, Exchange(pace=f"{_SLOW_PACE} stop"))
        await asyncio.wait(self._sending, timeout=TIMEOUT_SECONDS)
        while self._sending:
            await cancel(self._sending.pop())
        failed = faults(exchanges)
        text = (
            f"{label}: of {len(exchanges):,} sent, Sluice held {held:,} at once and served "
            f"{len(exchanges) - sum(failed.values()):,} whole {failed or ''}"
        ).strip()
        if held < self._count:
            text += f"; a process here may open {self._files:,} files"
        return Finding(text, held >= self._count and not failed)

    def _queued(self) -> int:
        """Return the length of the queue."""
        with urllib.request.urlopen(f"{self._sluice.url}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        ours = (line for line in lines if line.startswith("sluice_queue_size") and "gated" in line)
        return round(sum(float(line.split()[-1]) for line in ours))


async def _highest_reading(read: Callable[[], int], goal: int) -> int:
    """Call `read` each second until it reaches `goal` or stalls for 10 s. Return its highest."""
    best = 0
    since = time.monotonic()
    while best < goal and time.monotonic() < since + 10:
        await asyncio.sleep(1)
        reading = await asyncio.to_thread(read)
        if reading > best:
            best = reading
            since = time.monotonic()
    return best


def _memory_finding(body: int, growth: Mapping[str, int], count: int) -> Finding:
    """Report what one queued request costs, from each process's growth for `count` of them."""
    each = {
        name: size / count for name, size in growth.items() if not name.startswith(HOUSEKEEPING)
    }
    beyond = sum(each.values()) - body
    parts = ", ".join(f"{name} {size / 1e3:.1f}" for name, size in each.items() if size > 500)
    text = (
        f"A queued request of {body // 1000} KB costs {beyond / 1e3:.1f} KB beyond its body "
        f"(with the body: {parts})"
    )
    return Finding(text, beyond <= MAX_OVERHEAD_BYTES)
