"""Checks that the simulator agrees with a live run of the same workload.

    python -m benchmarks.agreement   # about two minutes

The live side is the real router under uvicorn, with no Ray, over simulated engines in processes of
their own. Both sides share the model of an engine's step, so this checks everything around that
model, and not the model itself.
"""

import asyncio
import contextlib
import json
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import aiohttp
import uvicorn

from benchmarks.fixed_fleet import FixedFleet, running
from benchmarks.processes import free_port, started
from router.flow.events import Outcome
from router.gateway import GatewayApp
from serving.config.file import parse_args
from serving.engine_args import as_flags
from serving.simulated.protocol import TOKEN_BYTES
from serving.simulation import Request, Result, by_tenant, merge, poisson, simulate, summarise

MARGIN = 0.15  # how far a simulated figure may be from the live one
REPLICAS = 2
ENGINE_ARGS = {"speed": 0.125, "num-gpu-blocks-override": 7300}  # slow, so that two cores keep up
ROLE = {"engine": "simulated", "engineArgs": ENGINE_ARGS}
CONFIG = parse_args({"models": [{"name": "chat", "replicas": REPLICAS, "roles": [ROLE]}]})
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def workload() -> list[Request]:
    """Return a flood of about twice what the pool can take, and a light tenant's requests."""
    flood = poisson(14, 30, [(400, 120), (1000, 80), (2000, 40)], start=5, tenant="flood")
    light = poisson(2, 60, [(300, 40)], seed=1, tenant="light")
    # Over HTTP, `max_tokens` is the only way to tell a simulated engine how much to write.
    return [replace(each, max_tokens=each.output_tokens) for each in merge(flood, light)]


@contextlib.contextmanager
def simulated_engine() -> Iterator[str]:
    """Run a simulated engine in its own process, and give its URL."""
    port = free_port()
    command = [sys.executable, "-m", "serving.simulated", f"--port={port}", *as_flags(ENGINE_ARGS)]
    with started(command, port) as server:
        server.wait_for("/health")
        yield server.url


@contextlib.asynccontextmanager
async def live_router(engines: list[str]) -> AsyncIterator[str]:
    """Run the real router over these engines, and give its URL once it is ready."""
    async with running(FixedFleet(CONFIG, engines, "simulated")) as (router, gateway):
        settings = uvicorn.Config(
            GatewayApp(gateway), lifespan="off", log_level="warning", ws="none"
        )
        server = uvicorn.Server(settings)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server_task = asyncio.create_task(server.serve([listener]))
            try:
                async with asyncio.timeout(60):
                    while not (server.started and router.snapshots.can_serve("chat", None)):
                        await asyncio.sleep(0.1)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                await server_task


async def send(http: aiohttp.ClientSession, url: str, request: Request, start: float) -> Result:
    """Send a request at its arrival time, and return its result in the simulator's terms."""
    # Each prompt begins differently, so that none hits the prefix cache.
    prompt = f"{request.arrival} ".ljust(request.input_tokens * TOKEN_BYTES, "x")
    body = {"model": "chat", "prompt": prompt, "max_tokens": request.max_tokens, **STREAMED}
    headers = {"x-sluice-tenant": request.tenant}
    result = Result(request)
    await asyncio.sleep(start + request.arrival - time.monotonic())
    async with http.post(f"{url}/v1/completions", json=body, headers=headers) as response:
        if response.status != 200:
            result.outcome = Outcome((await response.json())["error"]["code"])
        else:
            result.first_token_at = time.monotonic() - start  # the status line waits for it
            *_, usage, done = (await response.read()).strip().split(b"\n\n")
            if done == b"data: [DONE]":
                counts = json.loads(usage.removeprefix(b"data: "))["usage"]
                result.outcome = Outcome.COMPLETED
                result.output_tokens = counts["completion_tokens"]
    result.ended_at = time.monotonic() - start
    return result


async def run_live(requests: list[Request]) -> list[Result]:
    async with contextlib.AsyncExitStack() as stack:
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        http = await stack.enter_async_context(session)
        engines = [stack.enter_context(simulated_engine()) for _ in range(REPLICAS)]
        url = await stack.enter_async_context(live_router(engines))
        start = time.monotonic()
        return await asyncio.gather(*(send(http, url, request, start) for request in requests))


def figures(results: list[Result]) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each figure on which the two sides are compared."""
    total = summarise(results)
    duration = max(result.ended_at or 0 for result in results)
    yield "completed", total.completed
    yield "tokens a second", (total.input_tokens + total.output_tokens) / duration
    for tenant, own in by_tenant(results).items():
        summary = summarise(own)
        yield f"{tenant}: mean TTFT, s", summary.ttft_mean
        yield f"{tenant}: p99 TTFT, s", summary.ttft_p99
        yield f"{tenant}: mean end to end, s", summary.latency_mean


def main() -> None:
    requests = workload()
    simulated = dict(figures(simulate(CONFIG, requests).results))
    print(f"Sending {len(requests)} requests in real time...", file=sys.stderr)
    live = dict(figures(asyncio.run(run_live(requests))))
    errors = {name: simulated[name] / live[name] - 1 for name in live}
    print(f"{'':28}{'simulated':>10}{'live':>10}{'difference':>12}")
    for name, error in errors.items():
        print(f"{name:28}{simulated[name]:10.4g}{live[name]:10.4g}{error:+12.1%}")
    if beyond := [name for name, error in errors.items() if not abs(error) <= MARGIN]:
        sys.exit(f"Not within {MARGIN:.0%}: {'; '.join(beyond)}")
    print(f"All within {MARGIN:.0%}.")


if __name__ == "__main__":
    main()
