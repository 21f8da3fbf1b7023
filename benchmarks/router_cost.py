"""Measures the Router's CPU time behind gateways, its metrics and usage ledger included.

    python -m benchmarks.router_cost

The Router, the gateways' side of the protocol and the sockets are real. Requests only say that they
run, and engines only serve `/metrics` and reports. The Router has an event loop of its own, which
takes turns with the rest in virtual time, so that a busy machine still offers it the whole load.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import random
import sys
import tempfile
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from benchmarks.fixed_fleet import FixedFleet, open_to
from router.control.wire import RouterAddress
from router.engine_protocol import REPORT_INTERVAL, REPORTS_PATH, EngineReport
from router.flow.core import FlowCore
from router.flow.events import Arrival, Command, Dispatch, Event, Outcome, Progressed
from router.gateway import Gateway
from router.relay.engine_call import REPORT_SECONDS
from router.request.memory import collect_less
from router.request.prompt import BLOCK_TOKENS
from router.request.record import RequestRecord
from router.router import Router
from serving.config.root import Config

GATEWAYS = 2
TENANTS = 100
PROMPT_TOKENS = 1024
OUTPUT_TOKENS = 200
KV_TOKENS = 467_280
FIRST_TOKEN = 0.02  # seconds after the dispatch
WARM_UP = 2.0
TICK = 0.001  # what gateways say within one reaches the Router together

Result = TypeVar("Result")

# The lines that the Router reads, in a page as long as vLLM's.
METRICS = (
    'vllm:num_requests_waiting{engine="0"} 0.0\n'
    'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'
    f'vllm:cache_config_info{{kv_cache_size_tokens="{KV_TOKENS}"}} 1.0\n'
    + 'vllm:e2e_request_latency_seconds_bucket{engine="0",le="0.3",model_name="chat"} 0.0\n'
    * 1150
).encode()


@dataclass(frozen=True)
class Load:
    """The traffic and the pool of one row of the table."""

    engines: int
    rate: int  # requests a second, in all
    seconds: float  # from a request's first token to its last
    policies: str = "default"
    plugin: bool = False  # whether the engines run the scheduler plugin, as launched ones do


POLICIES = {
    "default": {},
    "plain": {
        "saturationController": {
            "pluginRef": "concurrency-limit",
            "parameters": {"maxConcurrency": 512},
        },
        "replicaPicker": {"pluginRef": "fewest-in-flight"},
    },
}
LOADS = (
    Load(8, 3000, 0.1),
    Load(8, 3000, 0.1, "plain"),
    Load(32, 640, 5),
    Load(50, 1000, 5, plugin=True),
    Load(64, 1280, 5),
    Load(64, 1280, 5, plugin=True),
    Load(64, 1280, 5, "plain"),
)


class VirtualTime:
    """The time that both event loops and the router's modules read. `World.run` advances it."""

    now = 0.0

    def read(self) -> float:
        return self.now


TIME = VirtualTime()


class Loop(asyncio.SelectorEventLoop):
    """An event loop in virtual time, which runs only when it is given a turn."""

    def time(self) -> float:
        return TIME.now

    def take_turn(self) -> None:
        """Go twice round the loop: once to read, and once to write what that set off."""
        self.call_soon(self.call_soon, self.stop)
        self.run_forever()


class World:
    """The Router's event loop, and another for the rest: the gateways and the engines."""

    def __init__(self) -> None:
        self.router = Loop()
        self.rest = Loop()
        self._spent_on_the_rest = 0.0

    @property
    def router_cpu(self) -> float:
        """The CPU seconds that the Router has used, its usage ledger's thread included."""
        return time.process_time() - self._spent_on_the_rest

    def run(self, loop: Loop, work: Coroutine[Any, Any, Result]) -> Result:
        """Run `work` on one loop to its end, giving both loops a turn at each tick."""
        task = loop.create_task(work)
        while not task.done():
            TIME.now += TICK
            began = time.thread_time()
            self.rest.take_turn()
            self._spent_on_the_rest += time.thread_time() - began
            self.router.take_turn()
        return task.result()

    def close(self) -> None:
        for loop in (self.router, self.rest):
            for task in asyncio.all_tasks(loop):
                task.cancel()
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()


class FakeFrontEnd:
    """Takes the place of a gateway's front end, and reports made-up requests to its `Control`."""

    def __init__(self, gateway: Gateway, load: Load, first_id: int) -> None:
        self._control = gateway.control
        self._load = load
        self._ids = itertools.count(first_id)
        self._draw = random.Random(first_id)
        self._records: dict[int, RequestRecord] = {}
        self._later = asyncio.get_running_loop().call_later
        vars(gateway.front)["deliver"] = self._deliver

    async def send(self) -> None:
        due = TIME.now
        while True:
            await asyncio.sleep(TICK)
            while due < TIME.now:
                due += self._draw.expovariate(self._load.rate / GATEWAYS)
                self._arrive(next(self._ids), f"tenant-{self._draw.randrange(TENANTS)}")

    def _arrive(self, request: int, tenant: str) -> None:
        hashes = tuple(self._draw.getrandbits(32) for _ in range(PROMPT_TOKENS // BLOCK_TOKENS))
        arrival = Arrival(
            request,
            "chat",
            tenant,
            input_tokens=PROMPT_TOKENS,
            max_output_tokens=OUTPUT_TOKENS,
            prefix_hashes=hashes,
            prefix_block_tokens=BLOCK_TOKENS,
        )
        self._records[request] = RequestRecord(
            request, f"{request:032x}", "chat", tenant, None, 0, True
        )
        self._control.open(arrival, self._records[request])

    def _deliver(self, command: Command) -> None:
        if isinstance(command, Dispatch):
            self._later(FIRST_TOKEN, self._write, command, 0.0)
        else:
            self._control.close(self._records.pop(command.request))

    def _write(self, dispatch: Dispatch, elapsed: float) -> None:
        """Report a stream's progress, and plan its next report or end it."""
        seconds = self._load.seconds
        progress = Progressed(
            dispatch.request, PROMPT_TOKENS, max(int(OUTPUT_TOKENS * elapsed / seconds), 1)
        )
        self._control.report(progress, self._records[dispatch.request])
        if step := min(REPORT_SECONDS, seconds - elapsed):
            self._later(step, self._write, dispatch, elapsed + step)
            return
        record = self._records.pop(dispatch.request)
        record.outcome = Outcome.COMPLETED
        record.ttft = FIRST_TOKEN
        record.duration = seconds
        record.input_tokens = PROMPT_TOKENS
        record.output_tokens = OUTPUT_TOKENS
        self._control.engine(dispatch.answer.endpoint).health.succeeded()
        self._control.close(record)


async def _stream_reports(request: web.BaseRequest) -> web.StreamResponse:
    response = web.StreamResponse()
    await response.prepare(request)
    report = msgspec.json.encode(EngineReport(0.25, KV_TOKENS, max_sequences=1024)) + b"\n"
    with contextlib.suppress(ConnectionError):
        while True:
            await response.write(report)
            await asyncio.sleep(REPORT_INTERVAL)
    return response


async def _start_engines(count: int) -> list[str]:
    async def engine(request: web.BaseRequest) -> web.StreamResponse:
        if request.path == REPORTS_PATH:
            return await _stream_reports(request)
        return web.Response(body=METRICS if request.path == "/metrics" else b"")

    listen = asyncio.get_running_loop().create_server
    servers = [await listen(web.Server(engine), "127.0.0.1", 0) for _ in range(count)]
    return [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]


async def _start_router(
    urls: list[str], load: Load, folder: Path, core: FlowCore
) -> tuple[Router, RouterAddress]:
    model = {"name": "chat", "endpoints": urls, "flowControl": POLICIES[load.policies]}
    config = Config.model_validate({"models": [model]})
    fleet = FixedFleet(config, urls, "chat", external=not load.plugin)
    router = Router(fleet, GATEWAYS, folder / "usage.sqlite", core=core)
    return router, await open_to(router, *map(str, range(GATEWAYS)))


async def _send(load: Load, address: RouterAddress) -> None:
    async def find_router() -> RouterAddress:
        return address

    gateways = [Gateway(str(n), find_router) for n in range(GATEWAYS)]
    for gateway in gateways:
        await gateway.start()
    await asyncio.gather(
        *(FakeFrontEnd(g, load, n << 60).send() for n, g in enumerate(gateways, 1))
    )


class TimedCore(FlowCore):
    """A flow core that adds up its CPU time while `timing`, which costs a few µs an event."""

    seconds = 0.0
    timing = False

    def handle(self, event: Event, now: float) -> list[Command]:
        if not self.timing:
            return super().handle(event, now)
        began = time.thread_time()
        commands = super().handle(event, now)
        self.seconds += time.thread_time() - began
        return commands


def _completed(router: Router) -> float:
    samples = (s for family in router.metrics.registry.collect() for s in family.samples)
    ended = (sample for sample in samples if sample.name == "sluice_requests_total")
    return sum(sample.value for sample in ended if sample.labels["outcome"] == "completed")


def _one_second(world: World, router: Router, core: TimedCore) -> tuple[float, float, float]:
    """Run for a second. Return the Router's and the core's CPU a request, and the requests done."""
    done_before = _completed(router)
    cpu_before = world.router_cpu
    core.seconds = 0.0
    world.run(world.rest, asyncio.sleep(1))
    cpu = world.router_cpu - cpu_before
    done = _completed(router) - done_before
    return cpu / done, core.seconds / done, done


def measure(load: Load, seconds: int, folder: Path) -> str:
    """Run one load, and return its row of the table."""
    timed = TimedCore(explains=True)
    with contextlib.closing(World()) as world:
        urls = world.run(world.rest, _start_engines(load.engines))
        router, address = world.run(world.router, _start_router(urls, load, folder, timed))
        sending = world.rest.create_task(_send(load, address))
        world.run(world.rest, asyncio.sleep(load.seconds + WARM_UP))
        # Take the cheapest second, since other work on the machine can only add.
        cpu, _, done = min(_one_second(world, router, timed) for _ in range(seconds))
        timed.timing = True
        _, core, _ = _one_second(world, router, timed)
        sending.cancel()
        world.run(world.router, router.close())
    engines = f"{load.engines}, with the plugin" if load.plugin else load.engines
    asked = f"{engines} | {load.policies} | {load.seconds:g} s | {done:,.0f}"
    return f"| {asked} | {cpu * 1e6:,.0f} µs | {core * 1e6:,.0f} µs | {cpu * done:.2f} |"


def _use_virtual_time() -> None:
    """Point `router.clock.now`, and each module's import of it, at the virtual time."""
    for name, module in sys.modules.items():
        if name.startswith("router.") and getattr(module, "now", None) is time.monotonic:
            vars(module)["now"] = TIME.read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="measured, for each load")
    parser.add_argument("--load", nargs=3, type=float, metavar=("ENGINES", "RATE", "SECONDS"))
    parser.add_argument("--plugin", action="store_true", help="that load's engines send reports")
    options = parser.parse_args()
    own = []
    if options.load:
        engines, rate, seconds = options.load
        own.append(Load(int(engines), int(rate), seconds, plugin=options.plugin))
    _use_virtual_time()
    collect_less()
    logging.getLogger("sluice").setLevel(logging.ERROR)
    print("| Engines | Policies | Stream | Requests/s | CPU each | In the flow core | Cores |")
    print("|---:|---|---:|---:|---:|---:|---:|")
    for load in own or LOADS:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(load, options.seconds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
