"""`Control` from another process. It remembers enough to tell a new Router of every request."""

import contextlib
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from router.clock import now
from router.config.routing import RouterConfig
from router.control import wire as m
from router.control.interface import EngineSucceeded, Notice, RequestNews
from router.control.wire import Wire
from router.engines.client import EngineClient, Health
from router.engines.connection import Session
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Command,
    Dispatch,
    Message,
    Outcome,
    Paused,
    Prefilled,
    Progressed,
    RecoveredRequest,
    Reject,
    Revoke,
)
from router.request.record import RequestRecord
from router.table import Backend
from router.timings import Timings

# MERGED engines:
# MERGED A gateway's clients for the engines. The Router does all the watching and judging.


class _ReportedHealth(Health):
    def __init__(self, endpoint: str, tell: Callable[[Message], None]) -> None:
        super().__init__(reachable=True)
        self._success, self._tell = EngineSucceeded(endpoint), tell

    def succeeded(self) -> None:
        self._tell(self._success)


class RemoteEngines:
    def __init__(self, tell: Callable[[Message], None]) -> None:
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
    progress: Progressed | None = None  # the latest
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
        return self.progress.output_tokens if self.progress else 0

    @property
    def engines(self) -> list[EngineClient]:
        return [engine for engine in (self.answer, self.prefill) if engine]

    def survivor(self) -> RecoveredRequest:
        """Its TTL starts again, since the wait for a Router was no wait for room."""
        return RecoveredRequest(
            self.arrival,
            age=now() - self.arrived_at,
            was_paused=self.paused,
            input_tokens=self.progress.input_tokens if self.progress else None,
            output_tokens=self.output_tokens,
            weights_id=self.weights,
            answer=self.answer.backend.endpoint if self.answer else None,
            prefill=self.prefill.backend.endpoint if self.prefill else None,
            prefilled=self.prefilled,
            earlier_output=self.carried,
        )


class RemoteControl:
    def __init__(self, deliver: Callable[[Command], None], timings: Timings) -> None:
        self._timings = timings
        self.engines = RemoteEngines(self._tell)
        self._deliver = deliver
        self._wire: Wire | None = None  # to a Router that knows of our requests
        self._open: dict[int, _Open] = {}
        self._unkept: deque[RequestRecord] = deque()
        self._untold_requests, self._untold_bytes = Counter[str](), Counter[str]()

    # What the front end says.

    def open(self, arrival: Arrival, record: RequestRecord) -> None:
        request = self._open[arrival.id] = _Open(arrival, record, now())
        if self._wire and not self._wire.silent:
            request.told = True
            self._wire.send(m.Opened(arrival, record))
        elif self._count_untold(arrival, +1) and not arrival.waits_for_room:
            self._deliver(Reject(arrival.id, Outcome.SATURATED, detail=_AWAY))

    def report(self, news: RequestNews, record: RequestRecord) -> None:
        request = self._open[news.request]
        match news:
            case Progressed():
                self._note_progress(request, news)
                return
            case Prefilled():
                request.prefilled = True
            case AttemptFailed():
                self._stop(request)
                request.paused |= request.output_tokens > 0
            case Paused():
                self._stop(request)
                request.paused = True
        self._tell(news)

    def close(self, record: RequestRecord) -> None:
        self._tell_progress(request := self._open.pop(record.id))
        if not request.told:
            self._count_untold(request.arrival, -1)
        if self._wire or len(self._unkept) < MAX_UNDELIVERED_RECORDS:
            self._unkept.append(record)
        self._tell(m.Closed(record))

    def notify(self, notice: Notice) -> None:
        self._tell(notice)

    def backends(self) -> Iterable[Backend]:
        return (engine.backend for engine in self.engines)

    def engine(self, endpoint: str) -> EngineClient:
        return self.engines.for_attempt(endpoint)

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

    def resync(self, wire: Wire) -> None:
        if wire is not self._wire:
            for record in self._unkept:
                wire.send(m.Closed(record))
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
            return wire.send(m.Opened(request.arrival, request.record))
        request.untold_tokens = False
        wire.send(m.Opened(request.survivor(), request.record))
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

    def _note_progress(self, request: _Open, progress: Progressed) -> None:
        request.progress = progress
        request.untold_tokens = True
        if (at := now()) >= request.progress_due:
            self._tell_progress(request)
            request.progress_due = at + self._timings.gateway_progress_interval
            request.prefill = None

    def _tell_progress(self, request: _Open) -> None:
        """An attempt's first token makes room at once. The rest can wait for company."""
        if self._wire and request.progress and request.untold_tokens:
            send = self._wire.send if request.progress_due < 0 else self._wire.send_later
            send(request.progress)
            request.untold_tokens = False

    def _tell(self, message: Message) -> None:
        if self._wire:
            self._wire.send(message)
