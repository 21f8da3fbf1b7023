"""`Control` from another process. It remembers enough to tell a new Router of every request."""

import contextlib
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec

from router.clock import now
from router.config.routing import RouterConfig
from router.control import wire as m
from router.control.wire import Wire
from router.engines.client import EngineClient, Health
from router.engines.connection import Session
from router.flow.events import Arrival, Command, Dispatch, Outcome, RecoveredRequest, Reject, Revoke
from router.request.record import EarlyRejection, RequestRecord
from router.table import Backend

# MERGED engines:
# MERGED A gateway's clients for the engines. The Router does all the watching and judging.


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


# Between a stream's first token and its end, the Router hears of it this often.
PROGRESS_INTERVAL = 1.0
MAX_UNDELIVERED_RECORDS = 1_000_000

_AWAY = "The Router is restarting."


@dataclass(slots=True)
class _Open:
    arrival: Arrival
    record: RequestRecord
    arrived_at: float
    told: bool = False  # some Router has heard of it
    paused: bool = False
    weights: str | None = None
    tokens: tuple[int, int] | None = None  # input and output, once an engine has counted them
    untold_tokens: bool = False
    progress_due: float = -math.inf
    # While it runs:
    attempt: int = 0
    answer: EngineClient | None = None
    prefill: EngineClient | None = None
    prefilled: bool = False
    carried: int = 0

    @property
    def output_tokens(self) -> int:
        return self.tokens[1] if self.tokens else 0

    @property
    def engines(self) -> list[EngineClient]:
        return [engine for engine in (self.answer, self.prefill) if engine]

    def survivor(self) -> RecoveredRequest:
        """Its TTL starts again, since the wait for a Router was no wait for room."""
        return RecoveredRequest(
            self.arrival,
            age=now() - self.arrived_at,
            paused=self.paused,
            input_tokens=self.tokens[0] if self.tokens else None,
            output_tokens=self.output_tokens,
            weights=self.weights,
            answer=self.answer.backend.endpoint if self.answer else None,
            prefill=self.prefill.backend.endpoint if self.prefill else None,
            prefilled=self.prefilled,
            carried=self.carried,
        )


class RemoteControl:
    def __init__(self, deliver: Callable[[Command], None]) -> None:
        self.engines = RemoteEngines(self._tell)
        self._deliver = deliver
        self._wire: Wire | None = None  # to a Router that knows of our requests
        self._open: dict[int, _Open] = {}
        self._unkept: deque[RequestRecord] = deque()
        self._untold_requests, self._untold_bytes = Counter[str](), Counter[str]()

    # What the front end says.

    def arrive(self, arrival: Arrival, record: RequestRecord) -> None:
        request = self._open[arrival.id] = _Open(arrival, record, now())
        if self._wire and not self._wire.silent:
            request.told = True
            self._wire.send(m.Arrived(arrival, record))
        elif self._count_untold(arrival, +1) and not arrival.waits_for_room:
            self._deliver(Reject(arrival.id, Outcome.SATURATED, detail=_AWAY))

    def prefilled(self, request: int) -> None:
        self._open[request].prefilled = True
        self._tell(m.Prefilled(request))

    def progress(self, request: int, input_tokens: int, output_tokens: int) -> None:
        running = self._open[request]
        running.tokens, running.untold_tokens = (input_tokens, output_tokens), True
        if (at := now()) >= running.progress_due:
            self._tell_progress(running)
            running.progress_due, running.prefill = at + PROGRESS_INTERVAL, None

    def requeue(self, request: int, failed_on: str) -> None:
        self._stop(running := self._open[request])
        running.paused |= running.output_tokens > 0
        self._tell(m.Requeued(request, failed_on))

    def paused(self, record: RequestRecord) -> None:
        self._stop(running := self._open[record.id])
        running.paused = True
        self._tell(m.Paused(record.id))

    def resumed(self, record: RequestRecord) -> None:
        self._tell(m.Resumed(record.id))

    def keep_running(self, request: int) -> None:
        self._tell(m.KeptRunning(request))

    def finish(self, record: RequestRecord) -> None:
        self._tell_progress(request := self._open.pop(record.id))
        if not request.told:
            self._count_untold(request.arrival, -1)
        if self._wire or len(self._unkept) < MAX_UNDELIVERED_RECORDS:
            self._unkept.append(record)
        self._tell(m.Ended(record))

    def turned_away(self, request: EarlyRejection) -> None:
        self._tell(m.Refused(request))

    def backends(self) -> Iterable[Backend]:
        return (engine.backend for engine in self.engines)

    def engine(self, endpoint: str) -> EngineClient:
        return self.engines.for_attempt(endpoint)

    def failed(
        self, engine: EngineClient, fingerprint: int, tenant: str, unreachable: bool
    ) -> None:
        self._tell(m.Failed(engine.backend.endpoint.id, fingerprint, tenant, unreachable))

    def blame(self, engine: EngineClient) -> None:
        self._tell(m.Blamed(engine.backend.endpoint.id))

    def free_prefill(self, decode: EngineClient, params: object) -> None:
        self._tell(m.Untaken(decode.backend.endpoint.id, msgspec.json.encode(params)))

    # What the Router says, and its comings and goings.

    def configure(self, config: RouterConfig, backends: dict[str, Backend]) -> None:
        self._config = config
        self.engines.update(backends)

    def dispatched(self, command: Dispatch) -> None:
        if request := self._open.get(command.request):
            request.attempt, request.carried = command.answer.attempt, request.output_tokens
            request.answer = self.engines[command.answer.endpoint]
            request.prefill = self.engines[command.prefill.endpoint] if command.prefill else None
            self._deliver(command)

    def revoked(self, command: Revoke, lost: list[str]) -> None:
        """A new Router numbers attempts in its own way, but can only mean the latest."""
        if (request := self._open.get(command.request)) and request.answer:
            for engine in request.engines:
                engine.health.lost = engine.backend.endpoint.id in lost
            self._deliver(replace(command, attempt=request.attempt))

    def kept(self, records: int) -> None:
        for _ in range(records):
            self._unkept.popleft()

    @property
    def unkept(self) -> int:
        """Ended requests that the usage ledger may not have."""
        return len(self._unkept)

    def report(self, wire: Wire) -> None:
        if wire is not self._wire:
            for record in self._unkept:
                wire.send(m.Ended(record))
        self._wire = wire
        # The running first, so that a Router that no longer waits for us does not overfill.
        for request in sorted(self._open.values(), key=lambda request: not request.answer):
            self._introduce(request, wire)
        self._untold_requests.clear()
        self._untold_bytes.clear()
        wire.send(m.Present(os.getpid()))

    def tell_untold(self) -> None:
        """For a Router that hung and has woken, which calls no roll."""
        if self._wire and not self._wire.silent and self._untold_requests:
            for request in self._open.values():
                if not request.told:
                    self._introduce(request, self._wire)
            self._untold_requests.clear()
            self._untold_bytes.clear()

    def disconnect(self) -> None:
        self._wire = None

    def refuse_waiting(self) -> None:
        for request in self._open.values():
            if not request.answer:
                detail = "The Router has not come back."
                self._deliver(Reject(request.arrival.id, Outcome.NO_ENDPOINTS, detail=detail))

    def _introduce(self, request: _Open, wire: Wire) -> None:
        if not request.told:
            request.told = True
            return wire.send(m.Arrived(request.arrival, request.record))
        request.untold_tokens = False
        wire.send(m.Survived(request.survivor(), request.record))
        backends = (engine.backend for engine in request.engines)
        # One that stopped while there was no Router may never close its connections.
        if gone := [b.endpoint.id for b in backends if self._has_stopped(b)]:
            self.revoked(Revoke(request.arrival.id, request.attempt), gone)
        return None

    def _has_stopped(self, backend: Backend) -> bool:
        return not backend.external and backend.endpoint.id not in self.engines

    def _count_untold(self, arrival: Arrival, sign: int) -> bool:
        """Whether more is now held for the next Router than the model's queue may take."""
        self._untold_requests[name := arrival.model] += sign
        self._untold_bytes[name] += sign * arrival.body_bytes
        model = self._config.models.get(name)
        return model is not None and (
            self._untold_requests[name] > model.flow_control.max_requests
            or self._untold_bytes[name] > model.flow_control.max_bytes
        )

    def _stop(self, request: _Open) -> None:
        self._tell_progress(request)
        if request.answer and request.output_tokens:
            request.weights = request.answer.backend.endpoint.weights
        request.answer = request.prefill = None
        request.prefilled, request.progress_due = False, -math.inf

    def _tell_progress(self, request: _Open) -> None:
        """An attempt's first token makes room at once. The rest can wait for company."""
        if self._wire and request.tokens and request.untold_tokens:
            send = self._wire.send if request.progress_due < 0 else self._wire.send_later
            send(m.Progressed(request.arrival.id, *request.tokens))
            request.untold_tokens = False

    def _tell(self, message: m.Message) -> None:
        if self._wire:
            self._wire.send(message)
