"""Thousands of requests open at once, queued and running: through HAProxy, and around it."""

import asyncio
import resource
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import psutil

from benchmarks.processes import Server
from benchmarks.relay.load import LARGE, SMALL, Exchange, send
from benchmarks.relay.meter import Meter
from benchmarks.relay.report import Finding
from benchmarks.relay.rows import LONGEST, at_most, cancel, faults, spread, until

BEYOND_BODY = 20_000  # bytes that a queued request may cost
LARGE_REQUESTS = 250
ARRIVALS = 5000  # a second: faster than one process takes them in
OWN_FILES = 200  # that a relay has open for other things
PATIENCE = 120.0
_HELD = "5000"  # the pace of streams that stay open until they are stopped
_REPLICA_PORTS = range(30000, 31000)


def gated_model(name: str, engine: Server) -> dict[str, Any]:
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 1}}
    return {"name": name, "endpoints": [engine.url], "flowControl": {"saturationController": gate}}


class Crowd:
    def __init__(self, sluice: Server, engine: Server, count: int) -> None:
        self._sluice, self._engine, self._count = sluice, engine, count
        self._meter = Meter(sluice.process)
        self._own_ports = [
            listener.laddr.port
            for process, name in self._meter.names.items()
            if name.startswith("ServeReplica:sluice:")
            for listener in process.net_connections()
            if listener.status == psutil.CONN_LISTEN and listener.laddr.port in _REPLICA_PORTS
        ]
        self._files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._sending: list[asyncio.Task[None]] = []

    async def findings(self) -> AsyncIterator[Finding]:
        async for finding in self._queue("HAProxy", [self._sluice.port], LARGE_REQUESTS):
            yield finding
        yield await self._run("HAProxy", [self._sluice.port])
        if self._count > self._most_through(1):
            path = f"the ingress's own ports ({len(self._own_ports)})"
            async for finding in self._queue(path, self._own_ports):
                yield finding
            if len(self._own_ports) > 1:
                yield await self._run(path, self._own_ports)

    def _most_through(self, processes: int) -> int:
        """Whatever relays a request holds two sockets for it."""
        return processes * (self._files - OWN_FILES) // 2

    async def _queue(self, path: str, ports: list[int], large: int = 0) -> AsyncIterator[Finding]:
        """Large and small are weighed in one queue, so that neither reuses the other's memory."""
        blocker = Exchange(LONGEST, _HELD, model="gated", until_stopped=True)
        self._send(ports, [blocker], 1)
        await at_most(PATIENCE, [until(lambda: blocker.parts)])
        exchanges: list[Exchange] = []
        held = 0
        for size, count, rate in (LARGE, large, 25), (SMALL, self._count - large, ARRIVALS):
            before, held_before = self._meter.memory(), held
            more = [Exchange(prompt_bytes=size, model="gated") for _ in range(count)]
            exchanges += more
            self._send(ports, more, rate)
            held = await _climb(self._queued, len(exchanges))
            if large and held > held_before:
                yield _weight(size, self._meter.memory() - before, held - held_before)
        yield await self._release(f"Queued, through {path}", held, exchanges)

    async def _run(self, path: str, ports: list[int]) -> Finding:
        count = min(self._count, self._most_through(len(ports)))
        streams = [Exchange(LONGEST, _HELD, until_stopped=True) for _ in range(count)]
        self._send(ports, streams, ARRIVALS)
        held = await _climb(lambda: sum(bool(s.parts) and not s.ended for s in streams), count)
        return await self._release(f"Running, through {path}", held, streams)

    def _send(self, ports: list[int], exchanges: list[Exchange], rate: float) -> None:
        for n, port in enumerate(ports):
            share = spread(port, exchanges[n :: len(ports)], len(exchanges) / rate)
            self._sending.append(asyncio.create_task(share))

    async def _release(self, label: str, held: int, exchanges: Sequence[Exchange]) -> Finding:
        await send(self._engine.port, Exchange(pace=f"{_HELD} stop"))
        await asyncio.wait(self._sending, timeout=PATIENCE)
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
        """Not asked through HAProxy, which may be full."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self._own_ports[0]}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        ours = (line for line in lines if line.startswith("sluice_queue_size") and "gated" in line)
        return round(sum(float(line.split()[-1]) for line in ours))


async def _climb(read: Callable[[], int], goal: int) -> int:
    """The highest reading, once that is the goal or has stood for ten seconds."""
    best, since = 0, time.monotonic()
    while best < goal and time.monotonic() < since + 10:
        await asyncio.sleep(1)
        if (reading := await asyncio.to_thread(read)) > best:
            best, since = reading, time.monotonic()
    return best


def _weight(body: int, growth: Mapping[str, int], count: int) -> Finding:
    each = {name: size / count for name, size in growth.items()}
    beyond = sum(each.values()) - body
    parts = ", ".join(f"{name} {size / 1e3:.1f}" for name, size in each.items() if size > 500)
    text = (
        f"A queued request of {body // 1000} KB costs {beyond / 1e3:.1f} KB beyond its body "
        f"(with the body: {parts})"
    )
    return Finding(text, beyond <= BEYOND_BODY)
