"""The loads that each system is put under. Each is one row of the report's tables."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.relay.load import LARGE, SMALL, Exchange, connected, send
from benchmarks.relay.meter import Meter, Usage

ENDLESS_TOKENS = 4096  # no paced stream gets this far before it is stopped


@dataclass
class Result:
    """What one load measured."""

    figures: dict[str, float] = field(default_factory=dict)  # in seconds, bytes, or a second
    faults: dict[str, int] = field(default_factory=dict)  # failed answers, by what went wrong
    by_process: dict[str, float] = field(default_factory=dict)  # CPU above idle, a token or request


@dataclass(frozen=True)
class SystemUnderTest:
    """A running system: its port, its meter, and what it uses when idle."""

    port: int
    meter: Meter
    patience: float  # seconds beyond a load's own length, after which what is left has failed
    idle: Usage = field(default_factory=lambda: Usage(1, {}))
    shared_bytes: int = 0  # what the sum of its processes' memory counts more than once

    def memory(self) -> int:
        return self.meter.memory().total() - self.shared_bytes


@dataclass(frozen=True)
class PacedStreams:
    """A load of `count` streams that each get a token every `step_ms`.

    It is measured for `seconds` once all are open, so that the figures are the cost of tokens
    alone.
    """

    count: int
    step_ms: int
    seconds: float
    large_prompts_a_second: int = 0
    opened_a_second: float = 500

    async def run(self, system: SystemUnderTest) -> Result:
        pace = str(self.step_ms)
        ramp = self.count / self.opened_a_second
        streams = [Exchange(ENDLESS_TOKENS, pace, until_stopped=True) for _ in range(self.count)]
        large = [
            Exchange(prompt_bytes=LARGE)
            for _ in range(round(self.seconds * self.large_prompts_a_second))
        ]
        began = time.perf_counter()
        opening = asyncio.create_task(send_evenly(system.port, streams, ramp))
        result = Result()
        window = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ramp + system.patience):
                await until(lambda: all(stream.parts for stream in streams))
            async with asyncio.timeout(self.seconds + system.patience):
                await asyncio.sleep(2 * self.step_ms / 1000)
                before = system.meter.read()
                arriving = send_evenly(system.port, large, self.seconds)
                await asyncio.gather(arriving, asyncio.sleep(self.seconds))
                window = before, system.meter.read()
                result.figures["memory"] = system.memory()
                await send(system.port, Exchange(pace=f"{pace} stop"))
                await opening
        await cancel(opening)
        result.faults = faults(streams + large)
        times = [stream.token_times() for stream in streams]
        result.figures |= _percentiles("ttft", _ttfts(streams, times))
        if all(times):  # each is timed from when it was due, so that a slow connect counts too
            waits = (each[0] - began - n / self.opened_a_second for n, each in enumerate(times))
            result.figures["last_first_token"] = max(waits)
        if window:
            self._add_window(result, times, *window, system.idle)
        return result

    def _add_window(
        self, result: Result, times: list[list[float]], start: Usage, end: Usage, idle: Usage
    ) -> None:
        """Add the figures for the tokens that came between two readings of the meter."""
        gaps = gaps_within(times, start.seconds, end.seconds)
        result.figures |= _percentiles("gap", gaps)
        result.figures["tokens_a_second"] = len(gaps) / (end - start).seconds
        if gaps and not self.large_prompts_a_second:
            _add_cpu(result, "token", len(gaps), end - start, idle)


@dataclass(frozen=True)
class ClosedLoop:
    """A load of unpaced answers, in which each client asks again as soon as it is answered."""

    clients: int
    seconds: float
    prompt_bytes: int = SMALL
    tokens: int = 1
    messages: int = 1

    async def run(self, system: SystemUnderTest) -> Result:
        exchanges: list[Exchange] = []
        memory = [system.memory()]
        sampling = asyncio.create_task(_sample_memory(system, memory))
        before = system.meter.read()
        end_at = before.seconds + self.seconds
        clients = [self._client(system.port, exchanges, end_at) for _ in range(self.clients)]
        await run_with_timeout(self.seconds + system.patience, clients)
        used = system.meter.read() - before
        await cancel(sampling)
        result = Result({"memory": max(memory)}, faults(exchanges))
        whole = len(exchanges) - sum(result.faults.values())
        if self.tokens > 1:
            result.figures["tokens_a_second"] = whole * self.tokens / used.seconds
            return result
        result.figures["requests_a_second"] = whole / used.seconds
        times = [exchange.token_times() for exchange in exchanges]
        result.figures |= _percentiles("ttft", _ttfts(exchanges, times))
        if not result.faults:  # or work on the unfinished would be charged to the others
            _add_cpu(result, "request", whole, used, system.idle)
        return result

    def _exchange(self) -> Exchange:
        return Exchange(self.tokens, prompt_bytes=self.prompt_bytes, messages=self.messages)

    async def _client(self, port: int, exchanges: list[Exchange], end_at: float) -> None:
        exchange = self._exchange()
        exchanges.append(exchange)
        with contextlib.suppress(OSError):
            async with connected(port) as connection:
                while connection.is_open:
                    await connection.carry(exchange)
                    if time.perf_counter() > end_at or not exchange.ended:
                        return
                    exchange = self._exchange()
                    exchanges.append(exchange)


# 256 streams at 20 ms and 2,000 at 160 ms are both about what one H100 writes. The loads that may
# swamp a system come last, so that its backlog spoils no other.
ROWS: dict[str, PacedStreams | ClosedLoop] = {
    "requests-1": ClosedLoop(1, 1.5),
    "tokens-1": PacedStreams(1, 20, 2),
    "tokens-32": PacedStreams(32, 20, 4),
    "requests-32": ClosedLoop(32, 2),
    "large-1": ClosedLoop(1, 1, LARGE),
    "large-32": ClosedLoop(32, 1, LARGE),
    "turns-32": ClosedLoop(32, 1, LARGE, messages=200),
    "tokens-256": PacedStreams(256, 20, 3),
    "mixed-256": PacedStreams(256, 20, 3, large_prompts_a_second=5),
    "requests-256": ClosedLoop(256, 1),
    "unpaced-256": ClosedLoop(256, 1, tokens=200),
    "large-256": ClosedLoop(256, 0, LARGE),
    "tokens-2000": PacedStreams(2000, 160, 2),
    "burst-2000": PacedStreams(2000, 160, 1, opened_a_second=math.inf),
    "requests-2000": ClosedLoop(2000, 0),
    "large-2000": ClosedLoop(2000, 0, LARGE),
}


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def gaps_within(times: Iterable[list[float]], start: float, end: float) -> list[float]:
    """Return the time since the token before, for each token that came from `start` to `end`."""
    return [b - a for each in times for a, b in itertools.pairwise(each) if start < b <= end]


def faults(exchanges: Iterable[Exchange]) -> dict[str, int]:
    """Count the failed exchanges by what went wrong."""
    return dict(Counter(filter(None, map(Exchange.fault, exchanges))))


async def send_evenly(port: int, exchanges: Sequence[Exchange], seconds: float) -> None:
    """Send the exchanges evenly spaced over `seconds`, and wait for all of their answers."""
    count = len(exchanges)
    await asyncio.gather(*(send(port, e, seconds * n / count) for n, e in enumerate(exchanges)))


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


async def run_with_timeout(seconds: float, jobs: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run the jobs together, and cancel any that are left after `seconds`."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*jobs), seconds)


async def cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def _sample_memory(system: SystemUnderTest, sizes: list[int]) -> None:
    while True:
        await asyncio.sleep(0.5)
        sizes.append(system.memory())


def _ttfts(exchanges: list[Exchange], times: list[list[float]]) -> list[float]:
    return [each[0] - e.sent_at for e, each in zip(exchanges, times, strict=True) if each]


def _percentiles(name: str, values: list[float]) -> dict[str, float]:
    return {f"{name}_p{p}": percentile(values, p / 100) for p in (50, 99) if values}


def _add_cpu(result: Result, unit: str, count: int, used: Usage, idle: Usage) -> None:
    """Add the CPU figures for each `unit`, a token or a request, of which there were `count`."""
    added = used.above(idle)
    result.by_process = {name: cpu / count for name, cpu in added.cpu.items()}
    result.figures[f"cpu_a_{unit}"] = sum(added.without_housekeeping().cpu.values()) / count
    result.figures[f"gross_cpu_a_{unit}"] = sum(used.cpu.values()) / count
    routers = [cpu for name, cpu in result.by_process.items() if name.endswith(":Router")]
    if routers:
        result.figures[f"router_cpu_a_{unit}"] = sum(routers)
