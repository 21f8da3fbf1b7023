"""Measures what keys, limits and the usage ledger add to the router's CPU for a request.

    python -m benchmarks.tenancy_cost

Each set-up is a router in a process of its own, behind uvicorn, over one instant engine. They
take turns at short rounds of one load. A process's CPU is that of all its threads, and a round is
charged up to the start of its next, so the ledger's last write counts. Ray is left out: its CPU
would be added to both sides, and make the share smaller. A second router with everything off shows
the noise. The exit status is 1 if all three together add over 10%.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvicorn
import uvloop
from aiohttp import web

from benchmarks.fixed_fleet import FixedFleet, running
from router.config.keys import hash_of
from router.gateway import GatewayApp
from serving.config.root import Config

MAX_ADDED_SHARE = 0.10
ADMIN_TOKEN = "benchmark"
TENANTS = [f"team-{number}" for number in range(8)]
SETUPS = {
    "All off": (),
    "All off, again": (),
    "All three": ("keys", "limits", "ledger"),
}
PARTS = {"Keys": ("keys",), "Limits": ("limits",), "Ledger": ("ledger",)}
# These features cost the same for any request, so short requests show them at their worst.
LOADS = {
    "Unstreamed": {"max_tokens": 1},
    "Streamed, 32 tokens": {"max_tokens": 32, "stream": True},
}
# A fixed gate, since the default one learns, and each router would come to do different work.
GATE = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 16}}
# Every kind of limit, each too high to be reached.
LIMITS = {"concurrency": 1000, "requestsPerMinute": "1M", "tokensPerMinute": "1G"}
LIMITS |= {"tokensPerDay": "1T", "tokensPerMonth": "1T"}

Headers = dict[str, str]


@dataclass(frozen=True)
class Child:
    """An engine or a router in a process of its own, which reports its CPU time when asked."""

    url: str
    pipe: Connection

    def cpu_seconds(self) -> float:
        self.pipe.send(None)
        return float(self.pipe.recv())


def config(features: tuple[str, ...], engine: str) -> Config:
    """Return a config with keys and limits for every tenant, if `features` names them."""
    tenants: list[dict[str, Any]] = [{"name": name} for name in TENANTS]
    for tenant in tenants:
        if "keys" in features:
            tenant |= {"keys": [hash_of(key_of(tenant["name"]).encode())]}
            tenant |= {"objectives": ["interactive"], "models": ["chat"]}
        if "limits" in features:
            tenant["limits"] = LIMITS
    models = [{"name": "chat", "endpoints": [engine]}]
    objectives = [{"name": "interactive", "priority": 10}]
    args = {"models": models, "objectives": objectives, "tenants": tenants}
    return Config.model_validate(args | {"flowControl": {"saturationController": GATE}})


def key_of(tenant: str) -> str:
    return f"sk-sluice-{tenant:0>48}"


def run_engine(listener: socket.socket) -> None:
    """Serve an engine that answers at once, so that only the routers are busy."""

    def answer(choice: dict[str, Any], tokens: int, limit: int) -> bytes:
        choice |= {"index": 0, "finish_reason": "length" if tokens == limit else None}
        usage = {"prompt_tokens": 100, "completion_tokens": tokens}
        return msgspec.json.encode({"model": "chat", "choices": [choice], "usage": usage})

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        limit = body["max_tokens"]
        if not body.get("stream"):
            whole = answer({"message": {"content": "Hi"}}, limit, limit)
            return web.Response(body=whole, content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for count in range(1, limit + 1):
            choice = {"delta": {"content": "Hi"}, "token_ids": [count]}
            prompt = {"prompt_token_ids": [*range(100)]} if count == 1 else {}
            await response.write(b"data: %b\n\n" % answer(choice | prompt, count, limit))
            await asyncio.sleep(0)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def healthy(request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/{route:.*}", complete), web.get("/health", healthy)])
    web.run_app(app, sock=listener, print=None, access_log=None)


def run_router(listener: socket.socket, settings: Config, engine: str, ledger: Path | None) -> None:
    async def serve() -> None:
        fleet = FixedFleet(settings, [engine], "chat")
        async with running(fleet, ledger, ADMIN_TOKEN) as (_, gateway):
            quiet: dict[str, Any] = {"lifespan": "off", "log_level": "error"}
            server = uvicorn.Config(GatewayApp(gateway), timeout_keep_alive=600, **quiet)
            await uvicorn.Server(server).serve([listener])

    uvloop.run(serve())


def _child_main(run: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    """Call `run`, while a thread answers the parent's questions about CPU time."""

    def report_cpu() -> None:
        with contextlib.suppress(EOFError):
            while True:
                pipe.recv()
                pipe.send(time.process_time())
        os._exit(1)  # the benchmark was killed

    threading.Thread(target=report_cpu, daemon=True).start()
    run(*arguments)


@contextlib.contextmanager
def started(run: Callable[..., None], *arguments: Any) -> Iterator[Child]:
    """Call `run(listener, *arguments)` in a new process, for as long as the block lasts."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = spawn.Process(target=_child_main, args=(run, theirs, listener, *arguments))
        process.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield Child(url, ours)
    finally:
        process.kill()
        process.join()


def headers_of(tenant: str) -> Headers:
    """Return the same headers for every set-up, since OpenAI's clients always send a key."""
    key = {"authorization": f"Bearer {key_of(tenant)}"}
    return key | {"x-sluice-tenant": tenant, "x-sluice-objective": "interactive"}


async def send(
    http: aiohttp.ClientSession,
    url: str,
    fields: dict[str, Any],
    callers: Iterator[Headers],
    options: argparse.Namespace,
) -> None:
    """Send one round of requests to a router, each from the next caller."""
    message = {"role": "user", "content": "Tell me about sluices, and what they are for. " * 8}
    body = {"model": "chat", "messages": [message]} | fields
    turns = itertools.islice(callers, options.requests)

    async def client() -> None:
        for headers in turns:
            async with http.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
                reply.raise_for_status()
                await reply.read()

    await asyncio.gather(*(client() for _ in range(options.clients)))


async def measure_rounds(
    routers: dict[str, Child],
    callers: Mapping[str, Iterator[Headers]],
    fields: dict[str, Any],
    options: argparse.Namespace,
) -> dict[str, list[float]]:
    """Return each router's CPU seconds for a request, in each round after one to warm up."""
    readings: dict[str, list[float]] = {name: [] for name in routers}
    async with aiohttp.ClientSession() as http:
        for number in range(options.rounds + 1):
            for name in random.Random(number).sample(list(routers), len(routers)):
                readings[name].append(routers[name].cpu_seconds())
                await send(http, routers[name].url, fields, callers[name], options)
    await asyncio.sleep(1)
    return {
        name: [
            (after - before) / options.requests
            for before, after in itertools.pairwise([*seen[1:], routers[name].cpu_seconds()])
        ]
        for name, seen in readings.items()
    }


async def check_features_were_on(url: str, requests: int) -> None:
    """Raise unless the router recorded every request, demands a key and applies limits."""
    async with aiohttp.ClientSession(url) as http:
        admin, key = (
            {"authorization": f"Bearer {each}"} for each in (ADMIN_TOKEN, key_of(TENANTS[0]))
        )
        async with http.get("/admin/usage", headers=admin) as reply:
            recorded = (await reply.json())["total"]["completed"]
        body = {"model": "chat", "prompt": "Hello", "max_tokens": 1}
        async with http.post("/v1/completions", json=body) as reply:
            rejected = reply.status == 401
        async with http.post("/v1/completions", json=body, headers=key) as reply:
            limited = "x-ratelimit-limit-requests" in reply.headers
    if (recorded, rejected, limited) != (requests, True, True):
        raise RuntimeError(f"Not everything was on: {recorded=}, {rejected=}, {limited=}")


async def print_costs(
    routers: dict[str, Child], callers: Mapping[str, Iterator[Headers]], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Print each router's cost beside the first's. Return the share that it adds to each load."""
    shares: dict[str, list[float]] = {name: [] for name in routers}
    print("| Request | Set-up | CPU, µs | Added | Standard error |\n|---|---|---:|---:|---:|")
    for load, fields in LOADS.items():
        costs = await measure_rounds(routers, callers, fields, options)
        first = next(iter(costs.values()))
        for name, each in costs.items():
            added = [(a - b) / statistics.fmean(first) for a, b in zip(each, first, strict=True)]
            shares[name].append(share := statistics.fmean(added))
            error = statistics.stdev(added) / len(added) ** 0.5
            cpu = statistics.fmean(each) * 1e6
            print(f"| {load} | {name} | {cpu:.0f} | {share:+.1%} | {error:.1%} |", flush=True)
    return shares


async def compare(routers: dict[str, Child], options: argparse.Namespace) -> bool:
    """Print the table of costs, and return whether the target is met."""
    callers = {name: itertools.cycle(map(headers_of, TENANTS)) for name in routers}
    shares = await print_costs(routers, callers, options)
    sent = len(LOADS) * (options.rounds + 1) * options.requests
    await check_features_were_on(routers["All three"].url, sent)
    return max(shares["All three"]) <= MAX_ADDED_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--requests", type=int, default=320, help="requests in each round")
    parser.add_argument("--clients", type=int, default=16, help="above 16, requests queue")
    parser.add_argument("--parts", action="store_true", help="also each of the three alone")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        engine = stack.enter_context(started(run_engine)).url
        routers = {}
        for name, features in (SETUPS | (PARTS if options.parts else {})).items():
            ledger = Path(folder, name) if "ledger" in features else None
            router = started(run_router, config(features, engine), engine, ledger)
            routers[name] = stack.enter_context(router)
        met = asyncio.run(compare(routers, options))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
