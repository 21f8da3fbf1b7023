"""The replica actor: it starts one engine process, watches it, and follows the Fleet's orders."""

import asyncio
import contextlib
import errno
import functools
import os
import secrets
import socket
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn

import aiohttp
import msgspec
from yarl import URL

from serving.plugins import Launch
from serving.replica.adapters import Adapters, Wanted
from serving.replica.process import EngineProcess, PortBlock
from serving.replica.sleep import Order, Sleeper, SwapError, resident_bytes, used_shares

LINES_IN_FAILURE = 40  # of the engine's last output
HEALTH_INTERVAL = 2.0
HEALTH_TIMEOUT = 10.0
HEALTH_FAILURES = 3  # in a row, as for a Kubernetes probe
# How long `observe` waits when nothing changes. The first is how often a loading engine's last line
# is passed on.
OBSERVE_TIMEOUT_WHILE_STARTING = 5.0
OBSERVE_TIMEOUT = 60.0
ADAPTER_INTERVAL = 0.2
GPU_LOCK_INTERVAL = 0.2


@dataclass
class Observation:
    """What a replica actor reports about its engine."""

    phase: str = "starting"  # then `ready`, and in the end `failed` or `stopped`
    url: str | None = None
    pid: int | None = None
    message: str = ""  # while the engine starts, its last line; once it has failed, why
    adapters: dict[str, str] = field(default_factory=dict)  # the source of each that is loaded
    adapter_errors: dict[str, str] = field(default_factory=dict)  # by source
    adapter_versions: list[tuple[str, str]] = field(default_factory=list)  # as in `Endpoint`
    adapter_paths: dict[str, str] = field(default_factory=dict)  # by source
    key: str | None = field(default=None, repr=False)  # an entry's API key
    order_done: int = 0  # the last order to sleep or wake that has been carried out and checked
    gpu_kept: float | None = None  # the share of a GPU that it kept when it last slept, if known
    host_kept: int = 0  # and the bytes of RAM


class ReplicaActor:
    """The Ray actor that holds one engine process's GPUs and supervises it.

    It starts its engine only once: a restart is a new actor. Every method can be called again with
    no harm, since a new Fleet repeats what the last one may have done.

    An actor outlives an upgrade of Sluice, so its public methods take and return only built-in
    types. Do not rename a method, even a private one, or move a class that a signature names: a
    running keeper has stored this class as references to them all. For the same reason, a public
    method that is newer than a keeper is missing from its handles: use `ray_compat.call_by_name`.
    """

    def __init__(
        self, health_interval: float = HEALTH_INTERVAL, health_timeout: float = HEALTH_TIMEOUT
    ) -> None:
        self._health_interval = health_interval
        self._health_timeout = health_timeout
        self._observation = Observation()
        self._adapters = Adapters()
        self._launch = Launch()
        self._ports: PortBlock | None = None
        self._process: EngineProcess | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._gpu_lock: socket.socket | None = None
        self._sleeper = Sleeper()
        self._order = Order()
        self._ordered = asyncio.Event()

    async def claim_ports(self, preferred: int | None = None) -> int:
        """Reserve a block of ports, the preferred one if it is free, and return its first port."""
        self._ports = self._ports or PortBlock(preferred)
        return self._ports.base

    async def set_adapters(self, sources: dict[str, Any]) -> None:
        """Say which LoRA adapters the engine should have: the source of each, by name.

        An entry that has workers gets a list instead: the source, and then what each worker has.
        """
        self._adapters.wanted = {
            name: Wanted(given) if isinstance(given, str) else Wanted(given[0], tuple(given[1:]))
            for name, given in sources.items()
        }

    async def start(self, launch: dict[str, Any], host: str, entry_ports: int, entry: bool) -> None:
        """Start the engine on `host`, as an entry or as a worker, and return without waiting.

        `entry_ports` is the first port of the entry's block, which its workers need too.
        """
        if not self._supervisor and self._observation.phase == "starting":
            spec = msgspec.convert(launch, Launch)
            self._supervisor = asyncio.create_task(self._supervise(spec, host, entry_ports, entry))

    def take_order(self, number: int, sleep: bool) -> None:
        """Have the engine sleep or wake, unless a later order has come, as from a newer Fleet."""
        if number > self._order.number:
            self._order = Order(number, sleep)
            self._ordered.set()

    async def observe(self, known: dict[str, Any] | None) -> dict[str, Any]:
        """Return the `Observation` as a dict, once it differs from `known` or some time has passed.

        A new message alone does not end the wait, since a loading engine writes many lines.
        """
        starting = self._observation.phase == "starting"
        timeout = OBSERVE_TIMEOUT_WHILE_STARTING if starting else OBSERVE_TIMEOUT
        deadline = time.monotonic() + timeout
        while True:
            current: dict[str, Any] = msgspec.to_builtins(self._observation)
            changed = not known or current | {"message": ""} != known | {"message": ""}
            if changed or time.monotonic() > deadline:
                return current
            swapping = self._order.number > self._observation.order_done  # so a caller is waiting
            await asyncio.sleep(0.02 if swapping else 0.1)

    async def logs(self) -> list[str]:
        """Return the engine's last lines of output."""
        return list(self._process.lines) if self._process else []

    async def stop(self) -> None:
        """Stop the engine, and return when it has exited."""
        if self._supervisor:
            self._supervisor.cancel()
        if self._process:
            await self._process.stop()
        self._end_turn()
        self._observation.phase = "stopped"

    async def _supervise(self, launch: Launch, host: str, entry_ports: int, entry: bool) -> None:
        """Run the engine until it exits or stops answering, and then report why."""
        observation = self._observation
        self._launch = launch
        if entry:
            observation.key = secrets.token_hex(32)
        try:
            if launch.loads_alone:
                observation.message = "waiting for another engine on its GPU to load"
                self._gpu_lock = await _lock_gpu()
            if launch.engine_args.get("enable-sleep-mode"):
                gpus = str(launch.env.get("CUDA_VISIBLE_DEVICES", "")).split(",")
                gauge = functools.partial(used_shares, gpus)
                self._sleeper = await asyncio.to_thread(Sleeper, gauge)
            self._ports = self._ports or PortBlock()
            placeholders = {"host": host, **self._ports.placeholders(entry_ports)}
            self._process = process = EngineProcess(launch, placeholders, observation.key)
        except (OSError, LookupError, ValueError) as error:
            return self._fail(f"could not be started: {error}")
        observation.pid = process.pid
        self._adapters.start_fetches(launch)  # while the engine loads
        watchers = [process.wait()]
        if entry:
            url = URL.build(scheme="http", host=host, port=self._ports.base)
            watchers.append(self._serve(process, str(url)))
        else:  # a worker has no HTTP server, so it is ready while it runs
            self._end_turn()
            observation.phase = "ready"
            observation.message = ""
            watchers.append(self._keep_adapters(None))
        try:
            why = await _first_of(*watchers)
        finally:
            self._adapters.close()
        await process.stop(grace=0)
        return self._fail("\n".join([why, *list(process.lines)[-LINES_IN_FAILURE:]]))

    async def _serve(self, process: EngineProcess, url: str) -> str:
        """Mark the engine ready once it is healthy, then watch it. Return why it has failed."""
        observation = self._observation
        connector = aiohttp.TCPConnector(force_close=True)
        headers = {"authorization": f"Bearer {observation.key}"}
        async with aiohttp.ClientSession(url, connector=connector, headers=headers) as engine:
            while not await _is_healthy(engine, self._health_timeout):
                observation.message = process.lines[-1] if process.lines else ""
                await asyncio.sleep(0.1)
            self._end_turn()
            await self._converge_adapters(engine)
            while pending := self._adapters.pending:
                observation.message = f"fetching the adapter {min(pending)}"
                await asyncio.sleep(0.02)
                await self._converge_adapters(engine)
            observation.phase = "ready"
            observation.url = url
            observation.message = ""
            return await _first_of(self._watch_health(engine), self._follow_orders(engine, process))

    async def _watch_health(self, engine: aiohttp.ClientSession) -> str:
        failures = 0
        while failures < HEALTH_FAILURES:
            await asyncio.sleep(self._health_interval)
            healthy = await _is_healthy(engine, self._health_timeout)
            failures = 0 if healthy else failures + 1
        return f"failed {HEALTH_FAILURES} health checks in a row"

    async def _follow_orders(self, engine: aiohttp.ClientSession, process: EngineProcess) -> str:
        """Swap the engine in and out, and keep its adapters. Return why a swap has failed."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ADAPTER_INTERVAL):
                    await self._ordered.wait()
            self._ordered.clear()
            order = self._order
            if order.number > self._observation.order_done:
                try:
                    await self._carry_out(order, engine, process)
                except SwapError as error:
                    return f"failed to {'sleep' if order.sleep else 'wake'}: {error}"
            if self._sleeper.asleep:  # loading would write to memory that it has given up
                self._adapters.start_fetches(self._launch)
            else:
                await self._converge_adapters(engine)

    async def _carry_out(
        self, order: Order, engine: aiohttp.ClientSession, process: EngineProcess
    ) -> None:
        observation = self._observation
        if order.sleep:
            await self._sleeper.sleep(engine)
            observation.gpu_kept = self._sleeper.gpu_kept
            observation.host_kept = await asyncio.to_thread(resident_bytes, process.pid)
        else:
            await self._sleeper.wake(engine)
            if not await _is_healthy(engine, self._health_timeout):
                raise SwapError("it is not healthy")
        observation.order_done = order.number

    async def _keep_adapters(self, engine: aiohttp.ClientSession | None) -> NoReturn:
        while True:
            await asyncio.sleep(ADAPTER_INTERVAL)
            await self._converge_adapters(engine)

    async def _converge_adapters(self, engine: aiohttp.ClientSession | None) -> None:
        adapters, observation = self._adapters, self._observation
        await adapters.converge(self._launch, engine)
        observation.adapters = adapters.loaded
        observation.adapter_errors = adapters.errors
        observation.adapter_versions = adapters.versions
        observation.adapter_paths = adapters.paths

    def _end_turn(self) -> None:
        """Let the next engine on this GPU load."""
        if self._gpu_lock:
            self._gpu_lock.close()

    def _fail(self, why: str) -> None:
        self._end_turn()
        self._observation.phase = "failed"
        self._observation.message = why


async def _first_of(*watchers: Coroutine[None, None, str]) -> str:
    """Run the watchers until one returns, and return what it does."""
    tasks = [asyncio.create_task(watcher) for watcher in watchers]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()


async def _is_healthy(engine: aiohttp.ClientSession, timeout: float) -> bool:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with engine.get("/health", timeout=aiohttp.ClientTimeout(total=timeout)) as reply:
            return reply.status == 200
    return False


async def _lock_gpu() -> socket.socket:
    """Wait until no other engine is loading on this GPU, and return the lock that keeps them out.

    vLLM sizes its cache by how far the whole GPU's free memory falls while it loads. It would count
    a neighbour that loads beside it as its own weights, and then take too small a cache, or fail.

    The lock is a named socket, so it lasts until it is closed or this process ends. Linux only.
    """
    name = f"\0sluice-gpu-{os.environ.get('CUDA_VISIBLE_DEVICES', '')}"  # Ray sets the variable
    with contextlib.ExitStack() as close_on_error:
        lock = close_on_error.enter_context(socket.socket(socket.AF_UNIX))
        while not _try_to_bind(lock, name):
            await asyncio.sleep(GPU_LOCK_INTERVAL)
        close_on_error.pop_all()
        return lock


def _try_to_bind(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
