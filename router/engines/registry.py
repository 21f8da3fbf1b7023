"""Every engine that the router knows, and which of them the core may use."""

import asyncio
import dataclasses
import functools
from collections.abc import Iterator

from router.engines.client import EngineClient
from router.engines.http import Session
from router.engines.prefills import free_prefill
from router.engines.watch import EngineMonitor
from router.scheduler import CoreDriver, now
from router.table import Backend, Table


class Engines:
    def __init__(self, scheduler: CoreDriver) -> None:
        self._scheduler = scheduler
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
                self._scheduler.replica_lost(engine.backend.model, engine.backend.endpoint.id)
        self.forget_unlisted()

    def forget_unlisted(self) -> None:
        """One that is still busy stays for now, as its attempts will look it up."""
        for endpoint in self._unlisted - self.busy:
            self._unlisted.remove(endpoint)
            self._watches.pop(endpoint).stop()

    def free_prefill(self, decode: EngineClient, params: object) -> None:
        """In the background, since the request may be over."""
        errand = asyncio.create_task(free_prefill(self, decode, params))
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
            engine = EngineClient(backend, self._session)
            publish = functools.partial(self._publish, backend.model)
            self._watches[backend.endpoint.id] = EngineMonitor(
                engine, model, self._scheduler, publish
            )

    def _publish(self, model: str) -> None:
        if model not in self._scheduler.core.models:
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
        self._scheduler.replicas_changed(model, ready)

    def _serving(self, model: str) -> list[EngineClient]:
        return [e for e in self if e.backend.model == model and not e.backend.draining]

    def _has_usable_peer(self, engine: EngineClient) -> bool:
        stage = engine.backend.endpoint.stage
        return any(
            peer is not engine and peer.health.usable and peer.backend.endpoint.stage == stage
            for peer in self._serving(engine.backend.model)
        )
