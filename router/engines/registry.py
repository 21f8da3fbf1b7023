"""Every engine that the router knows, and which of them the core may use."""

import dataclasses
import functools
from collections.abc import Iterator

from router.engines.client import EngineClient, open_session
from router.engines.watch import Watch
from router.scheduler import Scheduler, now
from router.table import Backend, Table


class Engines:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._session = open_session()
        self._watches: dict[str, Watch] = {}

    def __getitem__(self, endpoint: str) -> EngineClient:
        return self._watches[endpoint].engine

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
        gone = [watch for endpoint, watch in self._watches.items() if endpoint not in listed]
        for watch in gone:
            watch.engine.backend = dataclasses.replace(watch.engine.backend, draining=True)
        for model in table.config.models:
            self._publish(model)
        for watch in gone:
            self._retire(watch)

    def failed(self, engine: EngineClient, fingerprint: int, unreachable: bool) -> None:
        health = engine.health
        if unreachable:
            health.reachable = False
        if health.failed(fingerprint) and not health.ejected_for and self._has_usable_peer(engine):
            health.eject("it fails its requests", now())
        self._publish(engine.backend.model)

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.task.cancel()
        await self._session.close()

    def _track(self, backend: Backend, table: Table) -> None:
        model = table.config.models.get(backend.model)
        if watch := self._watches.get(backend.endpoint.id):
            watch.engine.backend, watch.model = backend, model or watch.model
        elif model:
            engine = EngineClient(backend, self._session)
            publish = functools.partial(self._publish, backend.model)
            self._watches[backend.endpoint.id] = Watch(engine, model, self._scheduler, publish)

    def _retire(self, watch: Watch) -> None:
        """One that is still busy stays until a later table, as its attempts will look it up."""
        backend = watch.engine.backend
        if not watch.busy:
            self._watches.pop(backend.endpoint.id).task.cancel()
        elif not backend.external:
            watch.engine.health.lost = True
            self._scheduler.replica_lost(backend.model, backend.endpoint.id)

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
