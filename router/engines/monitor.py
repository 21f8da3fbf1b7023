"""Every engine that the router knows, and which of them the core may use."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from policies import Reading
from router.clock import now
from router.config.routing import RoutedModel
from router.driver import CoreDriver
from router.engines.client import EngineClient, free_prefill
from router.engines.connection import Session
from router.flow.events import MetricsSeen, ReplicaLost, ReplicasChanged
from router.table import Backend, Table
from router.timings import Timings

# MERGED readings:
# MERGED Reads the few lines that matter out of vLLM's `/metrics`, which runs to 100 KB.


# Of one engine. Anything beyond these was garbled on its way.
MOST_WAITING = 2**20
CAPACITIES = range(16, 2**32)

_WAITING, _KV_USAGE = b"num_requests_waiting", b"kv_cache_usage_perc"
_WORK = (b"prompt_tokens_total", b"generation_tokens_total", _KV_USAGE)
_SAMPLE = re.compile(rb"\nvllm:(%b)(?:\{.*\}|(?=\s))[ \t]*(\S*)" % b"|".join((_WAITING, *_WORK)))
_DEFERRED = b'reason="deferred"'
_BY_REASON = re.compile(rb"\nvllm:num_requests_waiting_by_reason\{(.*)\}[ \t]*(\S*)")
_CACHE_INFO = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_NUMERIC_LABEL = re.compile(rb'\b(\w++)="(\d{1,18})"')


def parse_metrics(text: bytes, at: float) -> tuple[Reading | None, tuple[float, ...]]:
    """The reading, and figures that change for as long as the engine gets any work done.

    One impossible figure spoils the whole reading, and the gates go by the ledger.
    """
    text = b"\n" + text
    samples = defaultdict(list)  # a data-parallel server has a sample for each of its engines
    for name, value in _SAMPLE.findall(text):
        samples[name].append(_number(value))
    work = tuple(sum(n for n in samples[name] if 0 <= n < 2**63) for name in _WORK)
    waiting, usages = samples[_WAITING], samples[_KV_USAGE]
    deferred = [_number(n) for labels, n in _BY_REASON.findall(text) if _DEFERRED in labels]
    possible = all(0 <= n <= MOST_WAITING for n in waiting + deferred)
    possible &= all(0 <= n <= 1 for n in usages)
    if not (waiting and possible):
        return None, work
    # With a capacity and no usage, the cache would be taken for empty.
    cache = (sum(usages) / len(usages), _capacity(text)) if usages else (0.0, None)
    return Reading(at, round(sum(waiting)), *cache, round(min(sum(deferred), sum(waiting)))), work


def _number(written: bytes) -> float:
    with contextlib.suppress(ValueError):
        return float(written)
    return math.nan


def _capacity(text: bytes) -> int | None:
    engines = _CACHE_INFO.findall(text)
    each = [_kv_capacity(labels, len(engines)) for labels in engines]
    return sum(each) if each and all(tokens in CAPACITIES for tokens in each) else None


def _kv_capacity(labels: bytes, engines: int) -> int:
    """One engine's. vLLM gives each its own tokens, but the blocks of them all."""
    info = {name: int(value) for name, value in _NUMERIC_LABEL.findall(labels)}
    blocks = info.get(b"num_gpu_blocks", 0) * info.get(b"block_size", 0)
    return info.get(b"kv_cache_size_tokens", blocks // engines)


# MERGED watch:
# MERGED Keeps an eye on one engine: reads its metrics, notices a hang, and tries it again when out.


logger = logging.getLogger("sluice")

TRIAL_TIMEOUT = 10.0


class EngineMonitor:
    def __init__(
        self,
        engine: EngineClient,
        model: RoutedModel,
        driver: CoreDriver,
        on_change: Callable[[], None],
        timings: Timings,
    ) -> None:
        self._timings = timings
        self.engine = engine
        self.model = model
        self._driver = driver
        self._on_change = on_change
        self._key = engine.backend.model, engine.backend.endpoint.id
        self._read_at = -math.inf
        self._work: object = None
        self._silence = 0.0
        # Side by side, because an engine that is out may still hang with requests on it.
        self._tasks = [asyncio.create_task(self._repeat(s)) for s in (self._recover, self._observe)]

    @property
    def busy(self) -> bool:
        replica = self._driver.snapshots.replica(*self._key)
        return replica is not None and replica.busy

    def stop(self) -> None:
        while self._tasks:  # let go of each, since its traceback would hold us in a cycle
            self._tasks.pop().cancel()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception:
                logger.exception("Could not check on %s", self.engine.backend.endpoint.name)
                await asyncio.sleep(self._timings.idle_metrics_interval)

    async def _recover(self) -> None:
        health = self.engine.health
        if not health.reachable and await self.engine.is_up():
            health.reachable = True
            self._on_change()
        if health.reachable and health.ejected_for and now() >= health.trial_at:
            await self._try_again()
        await asyncio.sleep(self._timings.recovery_interval)

    async def _try_again(self) -> None:
        health = self.engine.health
        status = await self._trial(min(TRIAL_TIMEOUT, self.model.stall_timeout / 2))
        if status and status < 500:
            health.reinstate()
        else:
            health.eject(health.ejected_for or "", now())
        self._on_change()

    async def _observe(self) -> None:
        began = now()
        gate = self.model.flow_control.saturation_controller.policy
        await asyncio.sleep(min(gate.metrics_interval, self._timings.max_metrics_interval))
        due = (
            self.engine.health.reachable
            and now() >= self._read_at + self._timings.idle_metrics_interval
        )
        if not (self.busy or due):
            return
        if await self._work_has_moved():
            self._silence = 0.0
        elif self.busy:
            self._silence += now() - began
        if self._silence > self.model.stall_timeout / 2:
            await self._check_for_hang()

    async def _work_has_moved(self) -> bool:
        self._read_at = now()
        text = await self.engine.metrics()
        if text is None:
            self.engine.health.reachable = False
            self._on_change()
        reading, work = parse_metrics(text or b"", self._read_at)
        self._driver.handle(MetricsSeen(*self._key, reading))
        before, self._work = self._work, (work, self._updates())
        return self._work != before

    async def _check_for_hang(self) -> None:
        """Silence proves nothing, since an unstreamed answer is silent too. So ask for a token."""
        answered = await self._trial(self.model.stall_timeout / 2)
        if not answered and not await self._work_has_moved():
            self.engine.health.lose("it hangs", now())
            self._on_change()
            self._driver.handle(ReplicaLost(*self._key))
        self._silence = 0.0

    async def _trial(self, timeout: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self.engine.trial(), timeout)
        return None

    def _updates(self) -> int:
        replica = self._driver.snapshots.replica(*self._key)
        return replica.updates if replica else 0


class Engines:
    def __init__(self, driver: CoreDriver, timings: Timings) -> None:
        self._timings = timings
        self._driver = driver
        self._session = Session()
        self._watches: dict[str, EngineMonitor] = {}
        self._unlisted: set[str] = set()
        self._errands: set[asyncio.Task[None]] = set()

    def __getitem__(self, endpoint: str) -> EngineClient:
        return self._watches[endpoint].engine

    def get(self, endpoint: str) -> EngineClient | None:
        watch = self._watches.get(endpoint)
        return watch.engine if watch else None

    def __iter__(self) -> Iterator[EngineClient]:
        return (watch.engine for watch in self._watches.values())

    @property
    def busy(self) -> frozenset[str]:
        return frozenset(endpoint for endpoint, watch in self._watches.items() if watch.busy)

    @property
    def condemned(self) -> dict[str, str]:
        return {
            engine.backend.endpoint.id: engine.health.ejected_for or ""
            for engine in self
            if engine.health.condemned and (engine.health.lost or self._has_usable_peer(engine))
        }

    def update(self, table: Table) -> None:
        listed = {backend.endpoint.id: backend for backend in table.backends}
        for backend in listed.values():
            self._track(backend, table)
        self._unlisted = self._watches.keys() - listed.keys()
        gone = [self[endpoint] for endpoint in self._unlisted]
        for engine in gone:
            engine.backend = dataclasses.replace(engine.backend, draining=True)
        for model in table.config.models:
            self._publish(model)
        for engine in gone:
            if not engine.backend.external:
                engine.health.lose("it has stopped", now())
                self._driver.handle(ReplicaLost(engine.backend.model, engine.backend.endpoint.id))
        self.forget_unlisted()

    def forget_unlisted(self) -> None:
        """One that is still busy stays for now, as its attempts will look it up."""
        for endpoint in self._unlisted - self.busy:
            self._unlisted.remove(endpoint)
            self._watches.pop(endpoint).stop()

    def free_prefill(self, decode: EngineClient, params: object) -> None:
        """In the background, since the request may be over."""
        errand = asyncio.create_task(
            free_prefill(self, decode, params, self._timings.free_prefill_interval)
        )
        self._errands.add(errand)
        errand.add_done_callback(self._errands.discard)

    def failed(
        self, engine: EngineClient, fingerprint: int, tenant: str, unreachable: bool
    ) -> None:
        if unreachable:
            engine.health.reachable = False
        engine.health.failed(fingerprint, tenant)
        self._judge(engine)

    def blame(self, engine: EngineClient) -> None:
        engine.health.blame()
        self._judge(engine)

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.stop()
        for errand in self._errands:
            errand.cancel()
        await self._session.close()

    def _judge(self, engine: EngineClient) -> None:
        health = engine.health
        if health.failing and not health.ejected_for and self._has_usable_peer(engine):
            health.eject("it fails its requests", now())
        self._publish(engine.backend.model)

    def _track(self, backend: Backend, table: Table) -> None:
        model = table.config.models.get(backend.model)
        if watch := self._watches.get(backend.endpoint.id):
            watch.engine.backend, watch.model = backend, model or watch.model
        elif model:
            engine = EngineClient(backend, self._session, self._timings)
            publish = functools.partial(self._publish, backend.model)
            self._watches[backend.endpoint.id] = EngineMonitor(
                engine, model, self._driver, publish, self._timings
            )

    def _publish(self, model: str) -> None:
        if model not in self._driver.snapshots.model_names():
            return
        engines = self._serving(model)
        covered = {engine.backend.endpoint.stage for engine in engines if engine.health.usable}
        # Errors alone never take out the last one: an engine's error beats no engine at all.
        ready = [
            engine.backend.endpoint
            for engine in engines
            if engine.health.reachable and not engine.health.lost
            if engine.health.usable or engine.backend.endpoint.stage not in covered
        ]
        self._driver.handle(ReplicasChanged(model, ready))

    def _serving(self, model: str) -> list[EngineClient]:
        return [e for e in self if e.backend.model == model and not e.backend.draining]

    def _has_usable_peer(self, engine: EngineClient) -> bool:
        stage = engine.backend.endpoint.stage
        return any(
            peer is not engine and peer.health.usable and peer.backend.endpoint.stage == stage
            for peer in self._serving(engine.backend.model)
        )
