"""The CPU time that the router's own HTTP client takes, beside aiohttp's.

Run `python -m benchmarks.http_client`, which takes about a minute and a half. The clients take
turns in one process, on uvloop as in Serve, against the paced engine in another process. Each does
no more with an answer than count its events, so a figure is the client's own cost, system calls
included.
"""

import argparse
import asyncio
import functools
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec
import uvloop
from yarl import URL

from benchmarks.processes import free_port, prepare_to_run_servers, started
from router.engines.connection import Session

STREAM_PATH = "/v1/chat/completions"
SMALL_PATH = "/v1/models"  # the paced engine's one short, unstreamed answer
HEADERS = {"content-type": "application/json", "x-request-id": "benchmark"}
STEP_MS = 20
TOKENS_PER_STREAM = 150
EVENTS_BESIDE_TOKENS = 3  # the role, the total usage and `[DONE]`
CALLERS = 32
REQUESTS_PER_CALLER = 200


class EventCounter:
    """Stands where the relay would, and counts the events that it is given."""

    def __init__(self) -> None:
        self.events = 0

    def feed(self, data: bytes) -> bool:
        self.events += data.count(b"\n\n")
        return True


class SluiceClient:
    """The router's client, used as `router.relay.engine_call` uses it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._session = Session()

    async def stream(self, body: bytes, counter: EventCounter) -> None:
        with await self._session.request("POST", self._url, STREAM_PATH, HEADERS, body) as response:
            response.on_piece = counter.feed
            counter.feed(response.take())
            while not response.complete:
                await response.more()
                counter.feed(response.take())

    async def fetch(self, body: bytes) -> bytes:
        with await self._session.request("POST", self._url, SMALL_PATH, HEADERS, body) as response:
            return await response.read()

    async def close(self) -> None:
        await self._session.close()


class AiohttpClient:
    """aiohttp, with everything switched off that the router would not need."""

    def __init__(self, url: str) -> None:
        self._stream_url = URL(url + STREAM_PATH)
        self._small_url = URL(url + SMALL_PATH)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
        )
        self._post = functools.partial(self._session.post, headers=HEADERS, allow_redirects=False)

    async def stream(self, body: bytes, counter: EventCounter) -> None:
        async with self._post(self._stream_url, data=body) as response:
            read = response.content.readany
            while data := await read():
                counter.feed(data)

    async def fetch(self, body: bytes) -> bytes:
        async with self._post(self._small_url, data=body) as response:
            return await response.read()

    async def close(self) -> None:
        await self._session.close()


Client = SluiceClient | AiohttpClient
Workload = Callable[[Client], Awaitable[float]]  # gives the CPU seconds of one token or request


def chat_body(tokens: int) -> bytes:
    return msgspec.json.encode(
        {
            "model": "chat",
            "messages": [{"role": "user", "content": "Hello"}],
            "user": str(STEP_MS),
            "max_tokens": tokens,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "return_token_ids": True,
        }
    )


async def cpu_per_token(streams: int, client: Client) -> float:
    async def run(tokens: int) -> None:
        body, counter = chat_body(tokens), EventCounter()
        await asyncio.gather(*(client.stream(body, counter) for _ in range(streams)))
        assert counter.events == streams * (tokens + EVENTS_BESIDE_TOKENS)

    await run(2)  # opens the connections
    return await cpu_time(run(TOKENS_PER_STREAM)) / (streams * TOKENS_PER_STREAM)


async def cpu_per_request(client: Client) -> float:
    body = chat_body(1)

    async def call(times: int) -> None:
        for _ in range(times):
            assert await client.fetch(body)

    async def run(times: int) -> None:
        await asyncio.gather(*(call(times) for _ in range(CALLERS)))

    await run(2)  # opens the connections
    return await cpu_time(run(REQUESTS_PER_CALLER)) / (CALLERS * REQUESTS_PER_CALLER)


async def cpu_time(work: Awaitable[None]) -> float:
    start = time.process_time()
    await work
    return time.process_time() - start


WORKLOADS: dict[str, Workload] = {
    "A token, 32 streams": functools.partial(cpu_per_token, 32),
    "A token, 256 streams": functools.partial(cpu_per_token, 256),
    "A small unstreamed request": cpu_per_request,
}


async def compare(url: str, workload: Workload, rounds: int) -> str:
    """Return a table row's figures. The client that goes first changes with each round."""
    micros: dict[type[Client], list[float]] = {SluiceClient: [], AiohttpClient: []}
    order = list(micros)
    for _ in range(rounds):
        for kind in order:
            client = kind(url)
            micros[kind].append(await workload(client) * 1e6)
            await client.close()
        order.reverse()
    ours, theirs = micros.values()
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    return " | ".join(map(median_and_range, (ours, theirs, ratios)))


def median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    prepare_to_run_servers()
    port = free_port()
    with started([sys.executable, "-m", "benchmarks.relay.engine", port], port) as engine:
        engine.wait_for("/health")
        print(f"CPU microseconds, as the median and range of {rounds} rounds.\n")
        print(f"| | Sluice | aiohttp {aiohttp.__version__} | Ratio |\n|---|---|---|---|")
        for name, workload in WORKLOADS.items():
            print(f"| {name} | {uvloop.run(compare(engine.url, workload, rounds))} |", flush=True)


if __name__ == "__main__":
    main()
