"""A gateway's open requests, each of which it reports to its model's Router.

It remembers enough of each request to report it to a new Router. So when a Router dies, streams go
on, and waiting requests keep their order.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from router.clock import now
from router.config.routing import RouterConfig
from router.control.interface import EngineSucceeded, JobsSeen, Notice, RequestUpdate
from router.control.link import RouterLink
from router.control.messages import Billed, Closed, Opened, Resynced
from router.control.quarantine import TrialEnded, TrialWanted
from router.division import FIRST, Division
from router.engines.client import UNREADABLE_KEY, EngineClient
from router.engines.connection import Session
from router.engines.health import Health
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Command,
    Dispatch,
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

ROUTER_RESTARTING = "The Router is restarting."


@dataclass(slots=True)
class _TrackedRequest:
    """What a gateway remembers of an open request, in order to report it to a new Router."""

    arrival: Arrival
    record: RequestRecord
    arrived_at: float
    link: RouterLink  # to its model's Router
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

    def __init__(
        self, deliver: Callable[[Command], None], first: RouterLink, timings: Timings
    ) -> None:
        self.on_billed: Callable[[RequestRecord], None] = lambda record: None  # see `bill`
        self.division = Division()
        self.links = [first]  # by the Router's index
        self._deliver = deliver
        self._progress_interval = timings.gateway_progress_interval
        self._session = Session()
        self._engines: dict[str, EngineClient] = {}
        self._requests: dict[int, _TrackedRequest] = {}

    @property
    def unstored_records(self) -> int:
        """How many ended requests the usage ledger may not have yet."""
        return sum(len(link.unstored) for link in self.links)

    # The `Control` that the front end calls.

    def open(self, arrival: Arrival, record: RequestRecord) -> None:
        """Send a new request to the Router. With none, hold as many as its model's queue would."""
        link = self._link_of(arrival.model)
        request = self._requests[arrival.id] = _TrackedRequest(arrival, record, now(), link)
        if link.in_sync and not link.in_sync.silent:
            self._send_arrival(request)
            return
        _count_unsent(request, +1)
        if self._too_many_unsent(link, arrival.model) and not arrival.waits_for_room:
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
        request.link.send(update)

    def close(self, record: RequestRecord) -> None:
        request = self._requests.pop(record.id)
        self._send_progress(request)
        if not request.sent:
            _count_unsent(request, -1)
        request.link.send_until_stored(Closed(record))

    def bill(self, record: RequestRecord) -> None:
        """Have a batch's line billed, and call `on_billed` once the ledger has stored it."""
        self._link_of(record.model).send_until_stored(Billed(record))

    def notify(self, notice: Notice) -> None:
        """Send a notice to the Routers that it concerns. The first has what concerns no model."""
        links = self.links[: FIRST + 1]
        if engine := self._engines.get(getattr(notice, "endpoint", "")):
            links = [self._link_of(engine.backend.model)]
        elif isinstance(notice, TrialWanted | TrialEnded) and notice.request in self._requests:
            links = [self._requests[notice.request].link]
        elif isinstance(notice, JobsSeen):
            links = self.links
        for link in links:
            link.send(notice)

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

    def configure(self, config: RouterConfig) -> None:
        self._config = config

    def set_backends(self, link: RouterLink, backends: dict[str, Backend]) -> None:
        """Take the backends of one Router's models, in place of those that it last sent."""
        link.backends = backends
        self._engines = {
            endpoint: self._client_for(backend)
            for each in self.links
            for endpoint, backend in each.backends.items()
        }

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

    def resync(self, link: RouterLink, name: str) -> None:
        """Report every open request of a Router's models."""
        link.begin_resync()
        # The running go first, so that a Router that no longer waits for us does not overfill.
        for request in sorted(self._requests_of(link), key=lambda request: not request.answer):
            if request.sent:
                self._send_recovered(request)
            else:
                self._send_arrival(request)
        _clear_unsent_counts(link)
        link.send(Resynced(name, os.getpid()))

    # The Routers' comings and goings.

    def divide(self, division: Division, others: list[RouterLink]) -> None:
        """Give each request to its Router in a new division. No Router may be connected."""
        first, *gone = self.links
        self.division, self.links = division, [first, *others]
        for link in gone:
            first.unstored += link.unstored  # any Router can bill them
        _clear_unsent_counts(first)
        for request in self._requests.values():
            request.link = self._link_of(request.arrival.model)
            if not request.sent:
                _count_unsent(request, +1)
        backends = {endpoint: engine.backend for endpoint, engine in self._engines.items()}
        for link in self.links:
            link.backends = {k: v for k, v in backends.items() if self._link_of(v.model) is link}

    def send_unsent_arrivals(self, link: RouterLink) -> None:
        """Send what arrived while a Router hung. One that wakes asks for no `Resync`."""
        if link.in_sync and link.connected and link.unsent_requests:
            for request in self._requests_of(link):
                if not request.sent:
                    self._send_arrival(request)
            _clear_unsent_counts(link)

    def reject_waiting(self, link: RouterLink) -> None:
        """Reject a link's requests that are not running, since no Router has come for them."""
        for request in self._requests_of(link):
            if not request.answer:
                detail = "The Router has not come back."
                self._deliver(Reject(request.arrival.id, Outcome.NO_ENDPOINTS, detail=detail))

    async def close_connections(self) -> None:
        """Close the connections to the engines."""
        await self._session.close()

    def _link_of(self, model: str) -> RouterLink:
        return self.links[self.division.router_of(model)]

    def _requests_of(self, link: RouterLink) -> list[_TrackedRequest]:
        return [request for request in self._requests.values() if request.link is link]

    def _client_for(self, backend: Backend) -> EngineClient:
        engine = self._engines.get(backend.endpoint.id)
        if not engine:
            engine = EngineClient(backend, self._session)
            engine.health = _ReportedHealth(engine.id, self.notify)
        engine.backend = backend
        return engine

    def _send_arrival(self, request: _TrackedRequest) -> None:
        request.sent = True
        request.link.send(Opened(request.arrival, request.record))

    def _send_recovered(self, request: _TrackedRequest) -> None:
        request.progress_unsent = False
        request.link.send(Opened(request.recovered(), request.record))
        # An engine that stopped while there was no Router may never close its connections.
        if stopped := [engine.id for engine in request.engines if self._has_stopped(engine)]:
            self.revoke(Revoke(request.arrival.id, request.attempt), stopped)

    def _has_stopped(self, engine: EngineClient) -> bool:
        return not engine.backend.external and engine.id not in self._engines

    def _too_many_unsent(self, link: RouterLink, name: str) -> bool:
        """Return whether more waits here for the next Router than this model's queue may hold."""
        model = self._config.models.get(name)
        return model is not None and (
            link.unsent_requests[name] > model.flow_control.max_requests
            or link.unsent_bytes[name] > model.flow_control.max_bytes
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
        wire = request.link.in_sync
        if wire and request.progress and request.progress_unsent:
            # An attempt's first token makes room for others. Later ones can wait for a batch.
            is_first = request.progress_due < 0
            send = wire.send if is_first else wire.send_later
            send(request.progress)
            request.progress_unsent = False


def _count_unsent(request: _TrackedRequest, change: int) -> None:
    request.link.unsent_requests[request.arrival.model] += change
    request.link.unsent_bytes[request.arrival.model] += change * request.arrival.body_bytes


def _clear_unsent_counts(link: RouterLink) -> None:
    link.unsent_requests.clear()
    link.unsent_bytes.clear()


class _ReportedHealth(Health):
    """An engine's `Health` in a gateway. It passes successes to the Router, which judges."""

    def __init__(self, endpoint: str, send: Callable[[Notice], None]) -> None:
        super().__init__(reachable=True)
        self._success = EngineSucceeded(endpoint)
        self._send = send

    def succeeded(self) -> None:
        self._send(self._success)
