"""Supervises one engine process, once: a restart is a new actor.

Every method can be called again with no harm, since a new Fleet repeats what the last one may
have done. Only built-in types cross, since an actor outlives an upgrade of the Fleet.
"""

import asyncio
import contextlib
import errno
import os
import secrets
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from serving.plugins import Launch
from serving.replica.process import EngineProcess, PortBlock

# MERGED adapters:
# MERGED Loads and unloads a running engine's LoRA adapters, by vLLM's routes.


RETRY_AFTER = 30.0
LOAD_TIMEOUT = aiohttp.ClientTimeout(total=600)  # it may have to be downloaded


class Adapters:
    def __init__(self) -> None:
        self.wanted: dict[str, str] = {}  # name: source
        self.loaded: dict[str, str] = {}
        self._tried: set[str] = set()  # the engine may have these, even after an error
        self._failed: dict[tuple[str, str], tuple[float, str]] = {}  # when, and why

    @property
    def errors(self) -> dict[str, str]:
        return {source: why for (_, source), (_, why) in self._failed.items()}

    async def converge(self, engine: aiohttp.ClientSession) -> None:
        for name in self.loaded.keys() - self.wanted.keys():
            del self.loaded[name]
            if not await _post(engine, "unload", {"lora_name": name}):
                self._tried.discard(name)
        self._failed = {key: why for key, why in self._failed.items() if key in self.wanted.items()}
        for name, source in list(self.wanted.items()):
            failed = self._failed.get((name, source))
            due = not failed or time.time() > failed[0] + RETRY_AFTER
            if due and self.loaded.get(name) != source:
                await self._load(engine, name, source)

    async def _load(self, engine: aiohttp.ClientSession, name: str, source: str) -> None:
        # In place, a name whose source changes is never missing. But see `mends.py` for its cost.
        body = {"lora_name": name, "lora_path": source, "load_inplace": name in self._tried}
        self._tried.add(name)
        if error := await _post(engine, "load", body):
            self._failed[name, source] = time.time(), error
        else:
            self._failed.pop((name, source), None)
            self.loaded[name] = source


async def _post(engine: aiohttp.ClientSession, verb: str, body: object) -> str | None:
    try:
        async with engine.post(
            f"/v1/{verb}_lora_adapter", json=body, timeout=LOAD_TIMEOUT
        ) as reply:
            return None if reply.ok else f"{reply.status} {(await reply.text())[:500]}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"  # its repr would show the engine's key


# MERGED turns:
# MERGED Lets the engines that share a GPU load one at a time.
# MERGED
# MERGED vLLM sizes its cache by how far the whole GPU's free memory falls while it loads. It would
# count a
# MERGED neighbour that loads beside it as its own weights, and then take too small a cache, or
# fail.


RETRY_INTERVAL = 0.2


async def wait_for_turn() -> socket.socket:
    """The turn lasts until the socket is closed, or this process ends. Linux only."""
    name = f"\0sluice-gpu-{os.environ.get('CUDA_VISIBLE_DEVICES', '')}"  # Ray sets it
    with contextlib.ExitStack() as unless_it_comes:
        turn = unless_it_comes.enter_context(socket.socket(socket.AF_UNIX))
        while not _bound(turn, name):
            await asyncio.sleep(RETRY_INTERVAL)
        unless_it_comes.pop_all()
        return turn


def _bound(turn: socket.socket, name: str) -> bool:
    try:
        turn.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


LOOPBACK = "127.0.0.1"
LAST_LINES = 40
HEALTH_INTERVAL = 2.0
HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)
HEALTH_FAILURES = 3  # in a row, as for a Kubernetes probe


@dataclass
class Observation:
    phase: str = "starting"  # then ready; at last failed or stopped
    url: str | None = None
    pid: int | None = None
    message: str = ""  # while it starts, its last line; once it has failed, why
    adapters: dict[str, str] = field(default_factory=dict)
    adapter_errors: dict[str, str] = field(default_factory=dict)
    key: str | None = field(default=None, repr=False)  # of an entry that listens beyond loopback


class ReplicaActor:
    def __init__(self) -> None:
        self._seen = Observation()
        self._adapters = Adapters()
        self._ports: PortBlock | None = None
        self._process: EngineProcess | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._turn: socket.socket | None = None

    async def claim_ports(self, preferred: int | None = None) -> int:
        self._ports = self._ports or PortBlock(preferred)
        return self._ports.base

    async def set_adapters(self, sources: dict[str, str]) -> None:
        self._adapters.wanted = sources

    async def start(self, launch: dict[str, Any], host: str, entry_ports: int, entry: bool) -> None:
        if not self._supervisor and self._seen.phase == "starting":
            spec = msgspec.convert(launch, Launch)
            self._supervisor = asyncio.create_task(self._supervise(spec, host, entry_ports, entry))

    async def observe(self, known: dict[str, Any] | None) -> dict[str, Any]:
        """Waits for news. The last line of a loading engine counts as news only now and then."""
        deadline = time.monotonic() + (5 if self._seen.phase == "starting" else 60)
        while True:
            seen: dict[str, Any] = msgspec.to_builtins(self._seen)
            changed = not known or seen | {"message": ""} != known | {"message": ""}
            if changed or time.monotonic() > deadline:
                return seen
            await asyncio.sleep(0.1)

    async def logs(self) -> list[str]:
        return list(self._process.lines) if self._process else []

    async def stop(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        if self._process:
            await self._process.stop()
        self._end_turn()
        self._seen.phase = "stopped"

    async def _supervise(self, launch: Launch, host: str, entry_ports: int, entry: bool) -> None:
        if entry and host != LOOPBACK:
            self._seen.key = secrets.token_hex(32)
        try:
            if launch.loads_alone:
                self._seen.message = "waiting for another engine on its GPU to load"
                self._turn = await wait_for_turn()
            self._ports = self._ports or PortBlock()
            placeholders = {"host": host, **self._ports.placeholders(entry_ports)}
            self._process = process = EngineProcess(launch, placeholders, self._seen.key)
        except (OSError, LookupError, ValueError) as error:
            return self._fail(f"could not be started: {error}")
        self._seen.pid = process.pid
        ends = [asyncio.create_task(process.wait())]
        if entry:
            url = URL.build(scheme="http", host=host, port=self._ports.base)
            ends.append(asyncio.create_task(self._serve(process, str(url))))
        else:
            self._end_turn()
            self._seen.phase, self._seen.message = "ready", ""
        try:
            why = await next(asyncio.as_completed(ends))
        finally:
            for end in ends:
                end.cancel()
        await process.stop(grace=0)
        return self._fail("\n".join([why, *list(process.lines)[-LAST_LINES:]]))

    async def _serve(self, process: EngineProcess, url: str) -> str:
        """Returns only when the engine has gone bad."""
        connector = aiohttp.TCPConnector(force_close=True)
        headers = {"authorization": f"Bearer {self._seen.key}"} if self._seen.key else {}
        async with aiohttp.ClientSession(url, connector=connector, headers=headers) as engine:
            while not await _is_healthy(engine):
                self._seen.message = process.lines[-1] if process.lines else ""
                await asyncio.sleep(0.1)
            self._end_turn()
            await self._converge_adapters(engine)
            self._seen.phase, self._seen.url, self._seen.message = "ready", url, ""
            loading = asyncio.create_task(self._keep_adapters(engine))
            try:
                failures = 0
                while failures < HEALTH_FAILURES:
                    await asyncio.sleep(HEALTH_INTERVAL)
                    failures = 0 if await _is_healthy(engine) else failures + 1
            finally:
                loading.cancel()
        return f"failed {HEALTH_FAILURES} health checks in a row"

    async def _keep_adapters(self, engine: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(0.2)
            await self._converge_adapters(engine)

    async def _converge_adapters(self, engine: aiohttp.ClientSession) -> None:
        await self._adapters.converge(engine)
        self._seen.adapters = dict(self._adapters.loaded)
        self._seen.adapter_errors = self._adapters.errors

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.close()

    def _fail(self, why: str) -> None:
        self._end_turn()
        self._seen.phase, self._seen.message = "failed", why


async def _is_healthy(engine: aiohttp.ClientSession) -> bool:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with engine.get("/health", timeout=HEALTH_TIMEOUT) as reply:
            return reply.status == 200
    return False
