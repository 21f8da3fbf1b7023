"""A gateway's clients for the engines. The Router does all the watching and judging."""

import contextlib
from collections.abc import Callable, Iterator

from router.engines.client import EngineClient
from router.engines.health import Health
from router.engines.http import Session
from router.gateway import messages as m
from router.table import Backend


class _ReportedHealth(Health):
    def __init__(self, endpoint: str, tell: Callable[[m.Message], None]) -> None:
        super().__init__(reachable=True)
        self._success, self._tell = m.Succeeded(endpoint), tell

    def succeeded(self) -> None:
        self._tell(self._success)


class RemoteEngines:
    def __init__(self, tell: Callable[[m.Message], None]) -> None:
        self._tell = tell
        self._session = Session()
        self._clients: dict[str, EngineClient] = {}

    def __contains__(self, endpoint: str) -> bool:
        return endpoint in self._clients

    def __getitem__(self, endpoint: str) -> EngineClient:
        return self._clients[endpoint]

    def __iter__(self) -> Iterator[EngineClient]:
        return iter(self._clients.values())

    def for_attempt(self, endpoint: str) -> EngineClient:
        """A gateway makes no probes, so this is when it learns of a new key."""
        engine = self._clients[endpoint]
        # One that cannot be read shows in the Router's probes, which take the engine out.
        with contextlib.suppress(OSError, LookupError, ValueError):
            engine.read_key()
        return engine

    def update(self, backends: dict[str, Backend]) -> None:
        known = self._clients
        self._clients = {key: known.get(key) or self._client(backends[key]) for key in backends}
        for key, engine in self._clients.items():
            engine.backend = backends[key]

    async def close(self) -> None:
        await self._session.close()

    def _client(self, backend: Backend) -> EngineClient:
        engine = EngineClient(backend, self._session)
        engine.health = _ReportedHealth(backend.endpoint.id, self._tell)
        return engine
