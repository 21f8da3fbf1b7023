"""The Router's side of all its gateways: who is there, and whether the load is known."""

import asyncio
import logging
import os
import pickle
import secrets
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import msgspec
from starlette.types import ASGIApp

from router.clock import now, until
from router.config.routing import RouterConfig
from router.control import wire
from router.control import wire as m
from router.control import wire as tunnel
from router.control.interface import Notice, RequestNews
from router.control.local import LocalControl
from router.control.wire import RouterAddress, Wire
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Command,
    Dispatch,
    Finished,
    LoadKnown,
    LoadUnknown,
    Outcome,
    Paused,
    Progressed,
    RecoveredRequest,
    Reject,
)
from router.request.record import RequestRecord
from router.table import Backend
from router.timings import Timings

# MERGED link:
# MERGED One gateway, as the Router knows it: its connection, and the requests that it has open.


# A gateway keeps a record until the usage ledger has had time to write it. The ledger knows one
# that it is offered twice.
WRITE_BEATS = 3


@dataclass(slots=True)
class _Open:
    record: RequestRecord
    arrived_at: float
    waiting_since: float | None
    endpoints: tuple[str, ...] = ()  # of its latest attempt
    charged: tuple[int, int] = (0, 0)  # input and output, when its gateway was given up on

    def last_known(self) -> RequestRecord:
        if self.waiting_since is not None:
            self.record.wait += now() - self.waiting_since
        return self.record


class GatewayLink:
    def __init__(self, wire: Wire, control: LocalControl, owners: dict[int, "GatewayLink"]) -> None:
        self.wire = wire
        self.pid = 0  # until it has reported
        self.present = False  # whether the core holds its requests
        self.silent = False  # it was given up on, and has not answered since
        self.confirmed = 0
        self.requests: dict[int, _Open] = {}
        self._control, self._owners = control, owners
        self._early: dict[int, Arrival] | None = {}  # new requests, until the core can judge them
        self._unseen: set[int] = set()  # running on a model that is gone, so not in the core
        self._records_taken = 0
        self._unwritten = deque([0] * WRITE_BEATS)
        self.handlers: dict[type, Callable[..., None]] = {
            m.Opened: self._opened,
            m.Closed: self._closed,
            **dict.fromkeys(get_args(RequestNews), self._reported),
            **dict.fromkeys(get_args(Notice), control.notify),
        }

    @property
    def busy(self) -> set[str]:
        """Endpoints that it uses and the core does not know of."""
        return {each for request in self._unseen for each in self.requests[request].endpoints}

    def deliver(self, command: Command) -> None:
        request = self.requests[command.request]
        if isinstance(command, Dispatch):
            answer, prefill = command.answer.endpoint, command.prefill
            request.endpoints = (answer, prefill.endpoint) if prefill else (answer,)
            request.last_known()
            request.waiting_since = None
            self.wire.send(command)
        elif isinstance(command, Reject):
            self.wire.send(command)
        else:
            engines = filter(None, map(self._control.engines.get, request.endpoints))
            lost = [engine.backend.endpoint.id for engine in engines if engine.health.lost]
            self.wire.send(m.Revoked(command, lost))

    def admit(self) -> None:
        """Lets its new requests into the core, from now on."""
        early, self._early = self._early or {}, None
        for arrival in early.values():
            self._control.open(arrival, self.requests[arrival.id].record)

    def acknowledge(self) -> None:
        """On each beat, the records that were taken `WRITE_BEATS` ago."""
        self._unwritten.append(self._records_taken)
        self._records_taken = 0
        if written := self._unwritten.popleft():
            self.wire.send_later(m.Kept(written))

    def free_places(self) -> None:
        """The waiting go first, or they would be given the places of the running."""
        self.present, self._early = False, self._early or {}
        for request in self.requests:
            self._owners.pop(request, None)
        for request in sorted(self.requests, key=lambda r: self.requests[r].waiting_since is None):
            if known := self._control.driver.snapshots.request(request):
                self._charge(self.requests[request], known.input_tokens, known.output_tokens)

    def close_requests(self) -> None:
        self.free_places()
        for request in self.requests.values():
            self._control.close(request.last_known())

    def _charge(self, request: _Open, input_tokens: int, output_tokens: int) -> None:
        """Frees its place. It may be taken back, and its tenant's limits count each token once."""
        read, written = request.charged
        request.charged = max(input_tokens, read), max(output_tokens, written)
        owed = request.charged[0] - read, request.charged[1] - written
        self._control.driver.handle(Finished(request.record.id, owed))

    def _opened(self, news: m.Opened) -> None:
        self._owners[news.record.id] = self
        if isinstance(news.event, Arrival):
            self._arrived(news.event, news.record)
        else:
            self._recovered(news.event, news.record)

    def _arrived(self, arrival: Arrival, record: RequestRecord) -> None:
        at = now()
        self.requests[arrival.id] = _Open(record, at, at)
        if self._early is None:
            self._control.open(arrival, record)
        else:
            self._early[arrival.id] = arrival

    def _recovered(self, recovered: RecoveredRequest, record: RequestRecord) -> None:
        request = record.id
        if request in (self._early or ()):
            return  # it came while the gateway was given up on, and is still to be judged
        known = self.requests.get(request)
        self.requests[request] = _reopened(recovered, record)
        if known:
            self.requests[request].charged = known.charged
        self._control.driver.handle(recovered)
        if recovered.answer and not self._control.driver.snapshots.request(request):
            self._unseen.add(request)

    def _reported(self, news: RequestNews) -> None:
        request = self.requests[news.request]
        record = request.record
        if isinstance(news, Progressed):
            record.input_tokens = news.input_tokens
            record.output_tokens = news.output_tokens
            if record.ttft is None:
                record.ttft = now() - request.arrived_at
        elif isinstance(news, AttemptFailed | Paused):
            self._back_in_queue(news.request)
        self._control.report(news, record)

    def _back_in_queue(self, request: int) -> None:
        self.requests[request].waiting_since = now()
        if request in self._unseen:
            self._unseen.remove(request)
            self.deliver(Reject(request, Outcome.NO_ENDPOINTS))

    def _closed(self, news: m.Closed) -> None:
        """Also of a request that ended while there was no Router."""
        request = news.record.id
        self._records_taken += 1
        self._owners.pop(request, None)
        known = self.requests.pop(request, None)
        self._unseen.discard(request)
        if self._early:
            self._early.pop(request, None)
        if known and any(known.charged):
            self._charge(known, news.record.input_tokens, news.record.output_tokens)
        self._control.close(news.record)


def _reopened(survivor: RecoveredRequest, record: RequestRecord) -> _Open:
    endpoints = tuple(each.id for each in (survivor.answer, survivor.prefill) if each)
    record.input_tokens, record.output_tokens = survivor.input_tokens or 0, survivor.output_tokens
    if record.ttft is None and survivor.output_tokens:
        record.ttft = survivor.age
    return _Open(record, now() - survivor.age, None if endpoints else now(), endpoints)


logger = logging.getLogger("sluice")


_decode = msgspec.msgpack.Decoder(m.Up).decode


class Hub:
    """With no gateway expected, it does nothing."""

    def __init__(self, control: LocalControl, expected: int, timings: Timings) -> None:
        self._timings = timings
        self.expected = expected
        self.load_known = not expected
        self.reports = 0  # each may have brought requests that ended unseen by the core
        self.links: set[GatewayLink] = set()
        self._control = control
        self._owners: dict[int, GatewayLink] = {}
        self._wires: set[Wire] = set()
        self._serial = 0
        self._offered: tuple[RouterConfig, dict[str, Backend]] | None = None
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        if expected:
            control.driver.handle(LoadUnknown())

    async def open(self, routes: ASGIApp, admin_token: str) -> RouterAddress:
        self._routes, self._admin_token = routes, admin_token
        self._server = await asyncio.get_running_loop().create_server(self._accept, wire.HOST, 0)
        port = self._server.sockets[0].getsockname()[1]
        self._door = RouterAddress(port, secrets.token_bytes(32), secrets.token_bytes(32))
        self._spawn(self._beat())
        self._spawn(self._bound_the_wait())
        return self._door

    async def outlast(self, timeout: float) -> None:
        """Returns once every gateway has left. For when no other Router will hear from them."""
        await until(lambda: not self.links, now() + timeout)

    def close(self) -> None:
        """The gateways' requests go on, so none is recorded as ended."""
        for task in self._tasks:
            task.cancel()
        if self._server:
            self._server.close()
        self.links.clear()
        for each in self._wires:
            each.close()

    @property
    def busy(self) -> set[str]:
        return {endpoint for link in self.links for endpoint in link.busy}

    @property
    def open_records(self) -> list[RequestRecord]:
        return [request.record for link in self.links for request in link.requests.values()]

    def describe(self) -> dict[str, Any]:
        connected = [
            {"pid": link.pid, "silent": link.silent, "requests": len(link.requests)}
            for link in sorted(self.links, key=lambda link: link.pid)
            if link.pid
        ]
        return {
            "expected": self.expected,
            "connected": connected,
            "loadKnown": self.load_known,
            "routerPid": os.getpid(),
        }

    def count_present(self) -> int:
        return sum(link.present for link in self.links)

    def deliver(self, command: Command) -> bool:
        """Whether the request is a gateway's."""
        if link := self._owners.get(command.request):
            link.deliver(command)
        return link is not None

    def offer(self, config: RouterConfig, backends: Iterable[Backend]) -> None:
        """Before the core hears of a backend, so that no `Dispatch` can overtake it."""
        offered = config, {backend.endpoint.id: backend for backend in backends}
        if self.expected and offered != self._offered:
            self._offered = offered
            self._serial += 1
            self._send_setup(self.links)

    async def in_force(self) -> None:
        """Returns once each gateway has the last offer, or has been given up on."""
        serial = self._serial
        while not self.load_known or any(
            link.confirmed < serial and not link.silent for link in self.links
        ):
            self._changed.clear()
            await self._changed.wait()

    def _accept(self) -> Wire:
        handlers: dict[type, Callable[..., None]] = {}
        accepted = Wire(
            self._door.gateways_password,
            _decode,
            on_message=lambda news: handlers[type(news)](news),
            on_trusted=lambda: handlers.update(self._welcome(accepted)),
            timings=self._timings,
        )
        self._wires.add(accepted)
        accepted.closed.add_done_callback(lambda _: self._wires.discard(accepted))
        return accepted

    def _welcome(self, accepted: Wire) -> dict[type, Callable[..., None]]:
        self.links.add(link := GatewayLink(accepted, self._control, self._owners))
        accepted.closed.add_done_callback(lambda _: self._lose(link))
        accepted.greet(self._door.routers_password)
        self._send_setup([link])
        accepted.send(m.Resync())
        return link.handlers | {
            m.Present: lambda news: self._present(link, news.pid),
            m.Confirmed: lambda news: self._confirmed(link, news.serial),
            m.Question: lambda question: self._spawn(self._answer(link, question)),
        }

    def _send_setup(self, links: Iterable[GatewayLink]) -> None:
        for link in links:
            link.wire.send(m.Setup(self._serial, pickle.dumps((self._admin_token, self._offered))))

    def _present(self, link: GatewayLink, pid: int) -> None:
        link.pid, link.present, link.silent = pid, True, False
        self.reports += 1
        if self.load_known:
            link.admit()
        elif self.count_present() >= self.expected:
            self._stop_waiting()

    def _confirmed(self, link: GatewayLink, serial: int) -> None:
        link.confirmed = serial
        self._changed.set()

    async def _answer(self, link: GatewayLink, question: m.Question) -> None:
        link.wire.send(await tunnel.answer(self._routes, question))

    def _lose(self, link: GatewayLink) -> None:
        if link in self.links:
            self.links.remove(link)
            if link.requests:
                logger.warning("Gateway %s ended with %d requests.", link.pid, len(link.requests))
            link.close_requests()
            self._changed.set()

    def _give_up_on(self, link: GatewayLink) -> None:
        """Its records wait, since it may yet come back and finish its requests."""
        logger.warning("Gateway %s is silent. Its places are freed.", link.pid)
        link.silent = True
        link.free_places()
        link.wire.send(m.Resync())
        self._changed.set()

    def _stop_waiting(self) -> None:
        self.load_known = True
        self._control.driver.handle(LoadKnown())
        for link in self.links:
            if link.present:
                link.admit()
        self._changed.set()

    async def _bound_the_wait(self) -> None:
        await asyncio.sleep(self._timings.gateway_wait)
        if not self.load_known:
            logger.warning("Only %d of %d gateways reported.", self.count_present(), self.expected)
            self._stop_waiting()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._timings.heartbeat_interval)
            for link in self.links:
                link.acknowledge()
                if link.wire.silent and not link.silent:
                    self._give_up_on(link)
            for each in self._wires:
                each.beat()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
