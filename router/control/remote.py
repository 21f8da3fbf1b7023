"""A gateway's side of the link to the Router.

It remembers enough of each request to report it to a new Router. So when a Router dies, streams go
on, and waiting requests keep their order.
"""

import contextlib
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from router.clock import now
from router.config.routing import RouterConfig
from router.control.interface import EngineSucceeded, Notice, RequestUpdate
from router.control.messages import Closed, Opened, Resynced
from router.control.wire import Wire
from router.engines.client import UNREADABLE_KEY, EngineClient
from router.engines.connection import Session
from router.engines.health import Health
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

MAX_UNSTORED_RECORDS = 1_000_000  # past this, the oldest is not kept for a later Router
ROUTER_RESTARTING = "The Router is restarting."


@dataclass(slots=True)
class _TrackedRequest:
    """What a gateway remembers of an open request, in order to report it to a new Router."""

    arrival: Arrival
    record: RequestRecord
    arrived_at: float
    sent: bool = False  # whether any Router has been sent its arrival
    was_paused: bool = False
    weights_id: str | None = None  # the weights that wrote its output so far
    dispatch: Dispatch | None = None  # the latest
    progress: Progressed | None = None  # the latest
    progress_unsent: bool = False
    progress_due: float = -math.inf  # when to send the next; an attempt's first is due at once
    # The rest describes its running attempt.
    answer: EngineClient | None = None
    prefill: EngineClient | None = None  # until the first token
    prefilled: bool = False
    earlier_output: int = 0  # the tokens that its earlier attempts wrote

    @property
    def attempt(self) -> int:
        return self.dispatch.answer.attempt if self.dispatch else 0

    @property
    def output_tokens(self) -> int:
        return self.progress.output_tokens if self.progress else 0

    @property
    def engines(self) -> list[EngineClient]:
        return [engine for engine in (self.answer, self.prefill) if engine]

    def recovered(self) -> RecoveredRequest:
        """Return the event by which a Router takes the request over.

        Its TTL then starts again, since waiting for a Router was not waiting for room.
        """
        return RecoveredRequest(
            self.arrival,
            age=now() - self.arrived_at,
            was_paused=self.was_paused,
            input_tokens=self.progress.input_tokens if self.progress else None,
            output_tokens=self.output_tokens,
            weights_id=self.weights_id,
            answer=self.answer.backend.endpoint if self.answer else None,
            prefill=self.prefill.backend.endpoint if self.prefill else None,
            prefilled=self.prefilled,
            earlier_output=self.earlier_output,
            adapter_version=self.dispatch.adapter_version if self.dispatch else None,
            max_output_tokens=self.dispatch.max_output_tokens if self.dispatch else None,
        )


class RemoteControl:
    """The `Control` in a gateway. It sends the front end's reports to whichever Router is alive."""

    def __init__(self, deliver: Callable[[Command], None], timings: Timings) -> None:
        self._deliver = deliver
        self._progress_interval = timings.gateway_progress_interval
        self._session = Session()
        self._engines: dict[str, EngineClient] = {}
        self._wire: Wire | None = None  # to a Router that knows of our requests
        self._requests: dict[int, _TrackedRequest] = {}
        self._unstored: deque[RequestRecord] = deque()  # until a Router acknowledges them
        self._dropped_unstored = 0  # of those that this connection's Router has yet to acknowledge
        # By model, the arrivals that no Router has been sent.
        self._unsent_requests = Counter[str]()
        self._unsent_bytes = Counter[str]()

    @property
    def unstored_records(self) -> int:
        """How many ended requests the usage ledger may not have yet."""
        return len(self._unstored)

    # The `Control` that the front end calls.

    def open(self, arrival: Arrival, record: RequestRecord) -> None:
        """Send a new request to the Router. With none, hold as many as its model's queue would."""
        request = self._requests[arrival.id] = _TrackedRequest(arrival, record, now())
        if self._wire and not self._wire.silent:
            request.sent = True
            self._wire.send(Opened(arrival, record))
            return
        self._count_unsent(arrival, +1)
        if self._too_many_unsent(arrival.model) and not arrival.waits_for_room:
            self._deliver(Reject(arrival.id, Outcome.SATURATED, detail=ROUTER_RESTARTING))

    def report(self, update: RequestUpdate, record: RequestRecord) -> None:
        request = self._requests[update.request]
        match update:
            case Progressed():
                self._note_progress(request, update)
                return
            case Prefilled():
                request.prefilled = True
            case AttemptFailed():
                self._end_attempt(request)
                if request.output_tokens > 0:
                    request.was_paused = True
            case Paused():
                self._end_attempt(request)
                request.was_paused = True
        self._send(update)

    def close(self, record: RequestRecord) -> None:
        request = self._requests.pop(record.id)
        self._send_progress(request)
        if not request.sent:
            self._count_unsent(request.arrival, -1)
        self._unstored.append(record)
        if len(self._unstored) > MAX_UNSTORED_RECORDS:
            self._unstored.popleft()
            self._dropped_unstored += 1
        self._send(Closed(record))

    def notify(self, notice: Notice) -> None:
        self._send(notice)

    def backends(self) -> Iterable[Backend]:
        return (engine.backend for engine in self._engines.values())

    def engine(self, endpoint: str) -> EngineClient:
        """Return an endpoint's client, its key read afresh: a gateway has no probes to do it."""
        engine = self._engines[endpoint]
        # A key that cannot be read also fails the Router's probes, which take the engine out.
        with contextlib.suppress(*UNREADABLE_KEY):
            engine.read_key()
        return engine

    # What the Router sends.

    def configure(self, config: RouterConfig, backends: dict[str, Backend]) -> None:
        self._config = config
        known = self._engines
        self._engines = {}
        for endpoint, backend in backends.items():
            engine = self._engines[endpoint] = known.get(endpoint) or self._new_client(backend)
            engine.backend = backend

    def dispatch(self, command: Dispatch) -> None:
        """Note where a request is to run, and pass the command to the front end."""
        if request := self._requests.get(command.request):
            request.dispatch = command
            request.earlier_output = request.output_tokens
            request.answer = self._engines[command.answer.endpoint]
            request.prefill = self._engines[command.prefill.endpoint] if command.prefill else None
            self._deliver(command)

    def revoke(self, command: Revoke, lost: list[str]) -> None:
        """Have the front end abort a request's attempt. `lost` are the endpoints to blame."""
        request = self._requests.get(command.request)
        if request and request.answer:
            for engine in request.engines:
                engine.health.lost = engine.id in lost
            # A new Router numbers attempts in its own way, but can only mean the latest.
            self._deliver(replace(command, attempt=request.attempt))

    def forget_records(self, count: int) -> None:
        """Drop the oldest records, which the Router has stored."""
        dropped = min(count, self._dropped_unstored)
        self._dropped_unstored -= dropped
        for _ in range(count - dropped):
            self._unstored.popleft()

    def resync(self, wire: Wire, name: str) -> None:
        """Report every open request. A new connection is also sent the unstored records."""
        if wire is not self._wire:
            self._dropped_unstored = 0
            for record in self._unstored:
                wire.send(Closed(record))
        self._wire = wire
        # The running go first, so that a Router that no longer waits for us does not overfill.
        for request in sorted(self._requests.values(), key=lambda request: not request.answer):
            if request.sent:
                self._send_recovered(request, wire)
            else:
                self._send_arrival(request, wire)
        self._clear_unsent_counts()
        wire.send(Resynced(name, os.getpid()))

    # The Router's comings and goings.

    def send_unsent_arrivals(self) -> None:
        """Send what arrived while the Router hung. One that wakes asks for no `Resync`."""
        if self._wire and not self._wire.silent and self._unsent_requests:
            for request in self._requests.values():
                if not request.sent:
                    self._send_arrival(request, self._wire)
            self._clear_unsent_counts()

    def disconnect(self) -> None:
        self._wire = None

    def reject_waiting(self) -> None:
        """Reject every request that is not running, since no Router has come to dispatch it."""
        for request in self._requests.values():
            if not request.answer:
                detail = "The Router has not come back."
                self._deliver(Reject(request.arrival.id, Outcome.NO_ENDPOINTS, detail=detail))

    async def close_connections(self) -> None:
        """Close the connections to the engines."""
        await self._session.close()

    def _new_client(self, backend: Backend) -> EngineClient:
        engine = EngineClient(backend, self._session)
        engine.health = _ReportedHealth(engine.id, self._send)
        return engine

    def _send_arrival(self, request: _TrackedRequest, wire: Wire) -> None:
        request.sent = True
        wire.send(Opened(request.arrival, request.record))

    def _send_recovered(self, request: _TrackedRequest, wire: Wire) -> None:
        request.progress_unsent = False
        wire.send(Opened(request.recovered(), request.record))
        # An engine that stopped while there was no Router may never close its connections.
        if stopped := [engine.id for engine in request.engines if self._has_stopped(engine)]:
            self.revoke(Revoke(request.arrival.id, request.attempt), stopped)

    def _has_stopped(self, engine: EngineClient) -> bool:
        return not engine.backend.external and engine.id not in self._engines

    def _count_unsent(self, arrival: Arrival, change: int) -> None:
        self._unsent_requests[arrival.model] += change
        self._unsent_bytes[arrival.model] += change * arrival.body_bytes

    def _clear_unsent_counts(self) -> None:
        self._unsent_requests.clear()
        self._unsent_bytes.clear()

    def _too_many_unsent(self, name: str) -> bool:
        """Return whether more waits here for the next Router than this model's queue may hold."""
        model = self._config.models.get(name)
        return model is not None and (
            self._unsent_requests[name] > model.flow_control.max_requests
            or self._unsent_bytes[name] > model.flow_control.max_bytes
        )

    def _end_attempt(self, request: _TrackedRequest) -> None:
        self._send_progress(request)
        if request.answer and request.output_tokens:
            request.weights_id = request.answer.backend.endpoint.weights_id
        request.answer = request.prefill = None
        request.prefilled = False
        request.progress_due = -math.inf

    def _note_progress(self, request: _TrackedRequest, progress: Progressed) -> None:
        """Remember a request's latest token counts, and send them if they are due."""
        request.progress = progress
        request.progress_unsent = True
        at = now()
        if at >= request.progress_due:
            self._send_progress(request)
            request.progress_due = at + self._progress_interval
            request.prefill = None

    def _send_progress(self, request: _TrackedRequest) -> None:
        if self._wire and request.progress and request.progress_unsent:
            # An attempt's first token makes room for others. Later ones can wait for a batch.
            is_first = request.progress_due < 0
            send = self._wire.send if is_first else self._wire.send_later
            send(request.progress)
            request.progress_unsent = False

    def _send(self, message: Message) -> None:
        if self._wire:
            self._wire.send(message)


class _ReportedHealth(Health):
    """An engine's `Health` in a gateway. It passes successes to the Router, which judges."""

    def __init__(self, endpoint: str, send: Callable[[Message], None]) -> None:
        super().__init__(reachable=True)
        self._success = EngineSucceeded(endpoint)
        self._send = send

    def succeeded(self) -> None:
        self._send(self._success)
