"""Measures whether anything grows when every request names a tenant that has never been seen.

    python -m benchmarks.tenant_churn

Requests go into the router's HTTP app, with no socket, and out to an engine that answers at once.
The usage ledger is on. The baseline is the same run with one tenant.
Each run has a process of its own.
"""

import argparse
import asyncio
import contextlib
import gc
import multiprocessing
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil
from aiohttp import web
from starlette.types import Message

from benchmarks.fixed_fleet import FixedFleet, running
from router.gateway import Gateway, GatewayApp
from router.router import Router
from router.usage.database import ledger_path
from serving.config.root import Config

CLIENTS = 32
PLACES = 8  # fewer than the clients, so that requests queue and fairness has a choice
BODY = b'{"model": "chat", "prompt": "Hello", "max_tokens": 1}'
ANSWER = {
    "choices": [{"index": 0, "text": "Hi", "finish_reason": "length"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1},
}


@dataclass(frozen=True)
class Sample:
    """The size of the Router's process after this many requests."""

    requests: int
    resident_bytes: int
    objects: int
    metrics_lines: int
    dispatch_seconds: float  # CPU in the core, a request, since the last sample


class Stopwatch:
    """Adds up the CPU time spent in the methods that it is attached to."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def attach(self, target: object, method: str) -> None:
        function: Callable[..., Any] = getattr(target, method)

        def timed(*arguments: Any, **named: Any) -> Any:
            began = time.thread_time()
            result = function(*arguments, **named)
            self.seconds += time.thread_time() - began
            return result

        setattr(target, method, timed)


async def call(app: GatewayApp, method: str, path: str, tenant: str = "default") -> bytes:
    """Make one request of the ASGI app, and return the response's body."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": BODY})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": method, "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"x-sluice-tenant", tenant.encode())]}, incoming.get, send)
    body = b"".join(message.get("body", b"") for message in sent)
    if sent[0]["status"] != 200:
        raise RuntimeError(body.decode())
    return body


@contextlib.asynccontextmanager
async def instant_engine() -> AsyncIterator[str]:
    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        return web.json_response(ANSWER)

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def running_router() -> AsyncIterator[tuple[Router, Gateway]]:
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": PLACES}}
    async with instant_engine() as url:
        with tempfile.TemporaryDirectory() as state_dir:
            model = {"name": "chat", "endpoints": [url]}
            args = {"models": [model], "flowControl": {"saturationController": gate}}
            fleet = FixedFleet(Config.model_validate(args), [url], "chat")
            async with running(fleet, ledger_path(state_dir, "churn")) as both:
                yield both


async def measure(churn: bool, requests: int, samples: int) -> list[Sample]:
    """Send the requests, each from a new tenant if `churn`, and sample at even steps."""

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            await call(app, "POST", "/v1/completions", f"tenant-{number if churn else 0}")

    taken = []
    step = requests // samples
    core = Stopwatch()
    async with running_router() as (router, gateway):
        app = GatewayApp(gateway)
        core.attach(router.driver, "handle")
        router.history.close()  # what it holds depends on the time since its last sample
        for done in range(step, requests + 1, step):
            core.seconds = 0.0
            numbers = iter(range(done - step, done))
            await asyncio.gather(*(client(numbers) for _ in range(CLIENTS)))
            assert router.usage
            await asyncio.to_thread(router.usage.flush)
            lines = (await call(app, "GET", "/metrics")).count(b"\n")
            router.history.sample(router.clock.now)
            gc.collect()
            resident = psutil.Process().memory_info().rss
            taken.append(Sample(done, resident, len(gc.get_objects()), lines, core.seconds / step))
    return taken


def run(churn: bool, requests: int) -> list[Sample]:
    return asyncio.run(measure(churn, requests, samples=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    requests = parser.parse_args().requests
    print("| Tenants | Requests | Resident MiB | Objects | /metrics lines | Dispatch, µs |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, churn in ("One", False), ("Each new", True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for each in process.submit(run, churn, requests).result():
                print(
                    f"| {name} | {each.requests:,} | {each.resident_bytes / 2**20:.1f} "
                    f"| {each.objects:,} | {each.metrics_lines:,} "
                    f"| {each.dispatch_seconds * 1e6:.0f} |"
                )


if __name__ == "__main__":
    main()
