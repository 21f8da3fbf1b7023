"""The LoRA adapters of one engine process, which follow the config while the engine runs.

Each version of an adapter has a name of its own in the engine, made from its content. So a change
touches no running answer and shares no prefix cache, and replicas agree on what a name means.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from serving.plugins import Launch
from serving.replica.adapter_copy import AdapterCopy, fetch

RETRY_INTERVAL = 30.0
OLD_VERSION_LIFETIME = 600.0  # for paused streams to resume on it
FETCHES_AT_ONCE = 4
LOAD_TIMEOUT = aiohttp.ClientTimeout(total=600)
METRICS_TIMEOUT = aiohttp.ClientTimeout(total=10)
IN_USE_METRIC = "vllm:lora_requests_info"


class Wanted(NamedTuple):
    """An adapter that the process should have."""

    source: str
    # For an entry, what each worker has: the path of its copy, an error, or "" if nothing yet.
    on_workers: tuple[str, ...] = ()


@dataclass(eq=False)
class _Version:
    """One version of an adapter, which is ready to be loaded or has been."""

    adapter: str
    source: str
    name: str  # the engine's
    copy: AdapterCopy | None
    unload_at: float = 0.0  # once it has been replaced or removed

    @property
    def path(self) -> str:
        return str(self.copy.path) if self.copy else self.source


class _Failure(NamedTuple):
    at: float
    error: str


class Adapters:
    """Fetches a process's adapters, and loads and unloads them by vLLM's routes.

    A worker has no routes. It only holds the files, which it reads when its entry loads them.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.wanted: dict[str, Wanted] = {}  # by adapter
        self._now = now
        self._current: dict[str, _Version] = {}  # by adapter
        self._old: list[_Version] = []  # still in the engine, the newest first
        # These two are by adapter and source.
        self._fetches: dict[tuple[str, str], asyncio.Task[_Version]] = {}
        self._failures: dict[tuple[str, str], _Failure] = {}
        self._turns = asyncio.Semaphore(FETCHES_AT_ONCE)

    @property
    def loaded(self) -> dict[str, str]:
        """The source of each adapter that new requests can use."""
        return {adapter: version.source for adapter, version in self._current.items()}

    @property
    def versions(self) -> list[tuple[str, str]]:
        """Each adapter with the engine's name for each of its versions, the newest first."""
        return [(each.adapter, each.name) for each in (*self._current.values(), *self._old)]

    @property
    def paths(self) -> dict[str, str]:
        """Where each loaded adapter is read from, by source."""
        return {version.source: version.path for version in self._current.values()}

    @property
    def errors(self) -> dict[str, str]:
        """The last error of each source that failed to load."""
        return {source: failure.error for (_, source), failure in self._failures.items()}

    @property
    def pending(self) -> list[str]:
        """The adapters that have neither loaded nor failed yet."""
        return [adapter for adapter, _ in self._missing() - self._failures.keys()]

    def start_fetches(self, launch: Launch) -> None:
        """Begin to fetch what is missing, and give up what is no longer wanted."""
        missing = self._missing()
        self._failures = {key: self._failures[key] for key in self._failures.keys() & missing}
        for key in self._fetches.keys() - missing:
            self._fetches.pop(key).cancel()
        for key in missing - self._fetches.keys():
            failure = self._failures.get(key)
            if not failure or self._now() >= failure.at + RETRY_INTERVAL:
                self._fetches[key] = asyncio.create_task(self._fetch(*key, launch))

    async def converge(self, launch: Launch, engine: aiohttp.ClientSession | None) -> None:
        """Load what has been fetched, and unload what is old. It never waits for a download."""
        self.start_fetches(launch)
        for adapter in self._current.keys() - self.wanted.keys():
            self._retire(adapter)
        for key, fetching in list(self._fetches.items()):
            wanted = self.wanted.get(key[0])
            if fetching.done() and wanted and wanted.source == key[1] and all(wanted.on_workers):
                del self._fetches[key]
                try:
                    await self._load(fetching.result(), wanted, engine)
                except Exception as error:  # one adapter must not stop the others
                    self._failures[key] = _Failure(self._now(), str(error))
        if engine:
            await self._unload_old(engine)

    def close(self) -> None:
        """End the downloads."""
        for fetching in self._fetches.values():
            fetching.cancel()

    def _missing(self) -> set[tuple[str, str]]:
        wanted = {(adapter, each.source) for adapter, each in self.wanted.items()}
        return wanted - self.loaded.items()

    async def _fetch(self, adapter: str, source: str, launch: Launch) -> _Version:
        async with self._turns:
            copy = await fetch(source, launch) if launch.reads_adapters else None
        digest = copy.digest if copy else hashlib.sha256(source.encode()).hexdigest()[:16]
        return _Version(adapter, source, f"{adapter}@{digest}", copy)

    async def _load(
        self, version: _Version, wanted: Wanted, engine: aiohttp.ClientSession | None
    ) -> None:
        """Make a version the one that new requests use. If that fails, the last one stays."""
        if others := set(wanted.on_workers) - {version.path}:
            raise ValueError(f"the entry has {version.path}, but a worker has: {min(others)}")
        if engine and (version.adapter, version.name) not in self.versions:
            body = {"lora_name": version.name, "lora_path": version.path}
            if error := await _post(engine, "load", body):
                await _post(engine, "unload", body)  # in case only the reply was lost
                raise ValueError(error)
        self._retire(version.adapter)
        self._old = [old for old in self._old if old.name != version.name]
        self._current[version.adapter] = version
        self._failures.pop((version.adapter, version.source), None)

    def _retire(self, adapter: str) -> None:
        if version := self._current.pop(adapter, None):
            version.unload_at = self._now() + OLD_VERSION_LIFETIME
            self._old.insert(0, version)

    async def _unload_old(self, engine: aiohttp.ClientSession) -> None:
        if due := [version for version in self._old if self._now() >= version.unload_at]:
            in_use = await _names_in_use(engine)
            for version in due:
                if in_use is None or version.name in in_use:
                    version.unload_at = self._now() + RETRY_INTERVAL
                else:
                    self._old.remove(version)
                    await _post(engine, "unload", {"lora_name": version.name})


async def _post(engine: aiohttp.ClientSession, verb: str, body: object) -> str | None:
    """Ask the engine to `load` or `unload` an adapter. Return the error, or None if it did."""
    path = f"/v1/{verb}_lora_adapter"
    try:
        async with engine.post(path, json=body, timeout=LOAD_TIMEOUT) as reply:
            return None if reply.ok else f"{reply.status} {(await reply.text())[:500]}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"  # its repr would show the engine's key


async def _names_in_use(engine: aiohttp.ClientSession) -> str | None:
    """Return a text that holds the adapters of the engine's requests, or None if it is silent.

    vLLM has a sample for each set of adapters that it has run, whose value is when it last did.
    """
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
        async with engine.get("/metrics", timeout=METRICS_TIMEOUT) as reply:
            lines = (await reply.text()).splitlines()
        page = "\n".join(line for line in lines if line.startswith(IN_USE_METRIC))
        samples = [
            each for family in text_string_to_metric_families(page) for each in family.samples
        ]
        latest = max(samples, key=lambda sample: sample.value, default=None)
        return ",".join(latest.labels.values()) if latest else ""
    return None
