"""One tenant floods real vLLM while another in the same band sends a little.

    python -m benchmarks.live_flood [--flood chat]

Sends the same requests at the same times to vLLM on CPU, through a router in this process: first
with no gate and no scheduler plugin, then with the defaults. Each gets a new engine and router.
Throughput is counted while requests still arrive; the light tenant's last answers are waited for.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import psutil

from benchmarks.fixed_fleet import FixedFleet, running
from benchmarks.processes import free_port, started
from benchmarks.targets.setups import DEFAULT, NO_GATE, Setup
from router.api.handle import HandleApi
from serving.config.root import Config

ENGINE = """--served-model-name chat --host 127.0.0.1
    --enforce-eager --dtype float32 --max-model-len 2048""".split()  # noqa: SIM905
ENGINE_ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
}
LIGHT_LENGTHS = (48, 16)  # tokens in and out


@dataclass(frozen=True)
class Flood:
    """What the flooding tenant sends, and the engine that it is sized for."""

    lengths: tuple[int, int]  # the mean tokens in and out
    rate: float  # requests a second
    slots: int  # the engine's `max-num-seqs`


FLOODS = {
    "long-answers": Flood((48, 256), rate=0.5, slots=8),
    "chat": Flood((192, 32), rate=1.6, slots=128),  # a sixth of the Azure conversations' lengths
}
SETUPS = (NO_GATE, DEFAULT)


@dataclass(frozen=True)
class Request:
    """One request of the workload, with a prompt of token ids."""

    at: float  # seconds from the start
    tenant: str
    prompt: list[int]
    max_tokens: int


@dataclass
class Result:
    """What has been measured so far in one run."""

    light_ttfts: list[float] = field(default_factory=list)
    light_wholes: list[float] = field(default_factory=list)  # seconds to the last token
    input_tokens: int = 0  # of requests that have had a first token
    output_tokens: int = 0


def workload(options: argparse.Namespace) -> list[Request]:
    """Return both tenants' requests, evenly spaced, with seeded random lengths."""
    draw = random.Random(0)

    def tenant(
        name: str, rate: float, lengths: tuple[int, int], spread: float
    ) -> Iterator[Request]:
        for at in itertools.takewhile(
            lambda at: at < options.seconds, itertools.count(0, 1 / rate)
        ):
            read, written = (round(n * draw.uniform(1 - spread, 1 + spread)) for n in lengths)
            yield Request(at, name, draw.choices(range(100, 40_000), k=read), written)

    flood = FLOODS[options.flood]
    heavy = tenant("flood", options.flood_rate or flood.rate, flood.lengths, spread=0.75)
    return [*heavy, *tenant("light", options.light_rate, LIGHT_LENGTHS, spread=0)]


@contextlib.asynccontextmanager
async def routed(url: str, setup: Setup) -> AsyncIterator[HandleApi]:
    """Run a new router over the engine at `url`, and give its API once it is warm."""
    args = {"models": [{"name": "chat", "endpoints": [url]}], "flowControl": setup.flow_control}
    config = Config.model_validate(args)
    fleet = FixedFleet(config, [url], "chat", external=not setup.has_plugin)
    async with running(fleet) as (router, gateway):
        async with asyncio.timeout(600):
            while not router.snapshots.can_serve("chat", None):
                await asyncio.sleep(0.2)
        api = HandleApi()
        api.front = gateway.front
        await api.completions({"model": "chat", "prompt": "Hi", "max_tokens": 4}, tenant="warm-up")
        yield api


async def send(api: HandleApi, request: Request, result: Result) -> None:
    """Send a request at its time, and add its tokens and its TTFT to `result`."""
    await asyncio.sleep(request.at)
    body = {
        "model": "chat",
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "ignore_eos": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    sent = time.monotonic()
    written = 0
    async for chunk in await api.stream_completions(body, tenant=request.tenant):
        if not written:
            result.input_tokens += len(request.prompt)
            if request.tenant == "light":
                result.light_ttfts.append(time.monotonic() - sent)
        result.output_tokens += chunk["usage"]["completion_tokens"] - written
        written = chunk["usage"]["completion_tokens"]
    if request.tenant == "light":
        result.light_wholes.append(time.monotonic() - sent)


def engine_cpu_seconds() -> float:
    """Return the CPU time that the engine has used, which shows whether it was kept waiting."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


async def measure(api: HandleApi, requests: list[Request], seconds: float) -> str:
    """Run the workload, and return a line with the light tenant's TTFT and the throughput."""
    result = Result()
    tasks = [asyncio.create_task(send(api, request, result)) for request in requests]
    cpu_before = engine_cpu_seconds()
    await asyncio.sleep(seconds)
    cores = (engine_cpu_seconds() - cpu_before) / seconds
    read, written = result.input_tokens, result.output_tokens
    await asyncio.gather(*(t for t, r in zip(tasks, requests, strict=True) if r.tenant == "light"))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)  # the flood's TTL may have rejected some
    ttfts = result.light_ttfts
    return (
        f"light TTFT median {statistics.median(ttfts):.2f} s, max {max(ttfts):.2f} s "
        f"(of {len(ttfts)}), whole answer {statistics.fmean(result.light_wholes):.2f} s; "
        f"{(read + written) / seconds:.0f} tokens/s "
        f"({written / seconds:.1f} output); engine used {cores:.2f} cores, "
        f"load average {os.getloadavg()[0]:.1f}"
    )


@contextlib.contextmanager
def vllm_engine(options: argparse.Namespace, has_plugin: bool) -> Iterator[str]:
    """Run vLLM on CPU, and give its URL once it is healthy."""
    port = free_port()
    command = [sys.executable, "-m", "serving.replica.vllm_serve", options.model, *ENGINE]
    command += ["--port", port, "--max-num-batched-tokens", options.step_tokens]
    command += ["--max-num-seqs", FLOODS[options.flood].slots]
    command += ["--scheduler-plugin" if has_plugin else "--no-scheduler-plugin"]
    with started(command, port, ENGINE_ENV | os.environ) as server:
        server.wait_for("/health")
        yield server.url


async def run(url: str, setup: Setup, options: argparse.Namespace) -> str:
    async with routed(url, setup) as api:
        return await measure(api, workload(options), options.seconds)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--seconds", type=float, default=80, help="how long each config is run")
    flags.add_argument("--flood", choices=FLOODS, default="long-answers")
    flags.add_argument("--flood-rate", type=float, help="requests a second, if not the flood's own")
    flags.add_argument("--light-rate", type=float, default=0.25, help="requests a second")
    flags.add_argument("--step-tokens", type=int, default=512, help="max-num-batched-tokens")
    options = flags.parse_args()
    for setup in SETUPS:
        with vllm_engine(options, setup.has_plugin) as url:
            print(f"{setup.name:>8}: {asyncio.run(run(url, setup, options))}", flush=True)


if __name__ == "__main__":
    main()
