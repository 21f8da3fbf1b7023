"""The loads, and the figures that each gives."""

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

ARRIVALS = 500  # a second, while paced streams open
LONGEST = 4096  # tokens; no paced stream gets this far before it is stopped


@dataclass
class Result:
    figures: dict[str, float] = field(default_factory=dict)  # in seconds, bytes and rates
    faults: dict[str, int] = field(default_factory=dict)
    by_process: dict[str, float] = field(default_factory=dict)  # CPU above idle


@dataclass(frozen=True)
class Subject:
    port: int
    meter: Meter
    patience: float  # seconds beyond a load's own length, after which what is left has failed
    idle: Usage = field(default_factory=lambda: Usage(1, {}))
    shared_bytes: int = 0  # that the sum of its resident sets counts more than once

    def memory(self) -> int:
        return self.meter.memory().total() - self.shared_bytes


@dataclass(frozen=True)
class Streams:
    """Paced streams. Once all are open, a window holds nothing but tokens."""

    count: int
    step_ms: int
    seconds: float
    large_prompts_a_second: int = 0

    async def run(self, subject: Subject) -> Result:
        pace, ramp = str(self.step_ms), self.count / ARRIVALS
        streams = [Exchange(LONGEST, pace, until_stopped=True) for _ in range(self.count)]
        large = [
            Exchange(prompt_bytes=LARGE)
            for _ in range(round(self.seconds * self.large_prompts_a_second))
        ]
        opening = asyncio.create_task(spread(subject.port, streams, ramp))
        result, window = Result(), None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ramp + subject.patience):
                await until(lambda: all(stream.parts for stream in streams))
            async with asyncio.timeout(self.seconds + subject.patience):
                await asyncio.sleep(2 * self.step_ms / 1000)
                before = subject.meter.read()
                arriving = spread(subject.port, large, self.seconds)
                await asyncio.gather(arriving, asyncio.sleep(self.seconds))
                window = before, subject.meter.read()
                result.figures["memory"] = subject.memory()
                await send(subject.port, Exchange(pace=f"{pace} stop"))
                await opening
        await cancel(opening)
        result.faults = faults(streams + large)
        times = [stream.token_times() for stream in streams]
        result.figures |= _percentiles("ttft", _ttfts(streams, times))
        if window:
            self._add_window(result, times, *window, subject.idle)
        return result

    def _add_window(
        self, result: Result, times: list[list[float]], start: Usage, end: Usage, idle: Usage
    ) -> None:
        gaps = gaps_within(times, start.seconds, end.seconds)
        result.figures |= _percentiles("gap", gaps)
        result.figures["tokens_a_second"] = len(gaps) / (end - start).seconds
        if gaps and not self.large_prompts_a_second:
            _add_cpu(result, "token", len(gaps), end - start, idle)


@dataclass(frozen=True)
class Loop:
    """Unpaced answers. Each client sends its next request as soon as it has had the last."""

    clients: int
    seconds: float
    prompt_bytes: int = SMALL
    tokens: int = 1

    async def run(self, subject: Subject) -> Result:
        exchanges: list[Exchange] = []
        memory = [subject.memory()]
        sampling = asyncio.create_task(_sample(subject, memory))
        before = subject.meter.read()
        until_then = before.seconds + self.seconds
        clients = [self._client(subject.port, exchanges, until_then) for _ in range(self.clients)]
        await at_most(self.seconds + subject.patience, clients)
        used = subject.meter.read() - before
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
            _add_cpu(result, "request", whole, used, subject.idle)
        return result

    async def _client(self, port: int, exchanges: list[Exchange], until_then: float) -> None:
        exchanges.append(exchange := Exchange(self.tokens, prompt_bytes=self.prompt_bytes))
        with contextlib.suppress(OSError):
            async with connected(port) as connection:
                while connection.is_open:
                    await connection.carry(exchange)
                    if time.perf_counter() > until_then or not exchange.ended:
                        return
                    exchange = Exchange(self.tokens, prompt_bytes=self.prompt_bytes)
                    exchanges.append(exchange)


# 256 streams at 20 ms and 2,000 at 160 ms are both about what one H100 writes. The loads that may
# swamp a system come last, so that its backlog spoils no other.
ROWS: dict[str, Streams | Loop] = {
    "requests-1": Loop(1, 1.5),
    "tokens-1": Streams(1, 20, 2),
    "tokens-32": Streams(32, 20, 4),
    "requests-32": Loop(32, 2),
    "large-1": Loop(1, 1, LARGE),
    "large-32": Loop(32, 1, LARGE),
    "tokens-256": Streams(256, 20, 3),
    "mixed-256": Streams(256, 20, 3, large_prompts_a_second=5),
    "requests-256": Loop(256, 1),
    "unpaced-256": Loop(256, 1, tokens=200),
    "large-256": Loop(256, 0, LARGE),
    "tokens-2000": Streams(2000, 160, 2),
    "requests-2000": Loop(2000, 0),
    "large-2000": Loop(2000, 0, LARGE),
}


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def gaps_within(times: Iterable[list[float]], start: float, end: float) -> list[float]:
    """One for each token that came in the window."""
    return [b - a for each in times for a, b in itertools.pairwise(each) if start < b <= end]


def faults(exchanges: Iterable[Exchange]) -> dict[str, int]:
    return dict(Counter(filter(None, map(Exchange.fault, exchanges))))


async def spread(port: int, exchanges: Sequence[Exchange], seconds: float) -> None:
    count = len(exchanges)
    await asyncio.gather(*(send(port, e, seconds * n / count) for n, e in enumerate(exchanges)))


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


async def at_most(seconds: float, jobs: Iterable[Coroutine[Any, Any, Any]]) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*jobs), seconds)


async def cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def _sample(subject: Subject, sizes: list[int]) -> None:
    while True:
        await asyncio.sleep(0.5)
        sizes.append(subject.memory())


def _ttfts(exchanges: list[Exchange], times: list[list[float]]) -> list[float]:
    return [each[0] - e.sent_at for e, each in zip(exchanges, times, strict=True) if each]


def _percentiles(name: str, values: list[float]) -> dict[str, float]:
    return {f"{name}_p{p}": percentile(values, p / 100) for p in (50, 99) if values}


def _add_cpu(result: Result, unit: str, count: int, used: Usage, idle: Usage) -> None:
    added = used.above(idle)
    result.by_process = {name: cpu / count for name, cpu in added.cpu.items()}
    result.figures[f"cpu_a_{unit}"] = sum(added.without_housekeeping().cpu.values()) / count
    result.figures[f"gross_cpu_a_{unit}"] = sum(used.cpu.values()) / count
    routers = [cpu for name, cpu in result.by_process.items() if name.endswith(":Router")]
    if routers:
        result.figures[f"router_cpu_a_{unit}"] = sum(routers)
