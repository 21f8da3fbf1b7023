"""The Router's side of its gateways: their connections, and the requests that each has open.

The Router keeps every queue and makes every decision, so fairness and limits hold over all
gateways together. The hub also deals with a process that fails:

- A gateway dies. Its requests' room is freed, and they are recorded as cancelled.
- A gateway falls silent. Their room is freed, but they stay open. If it wakes they count again,
  so a limit may be exceeded until they end.
- This Router is new. It dispatches nothing until every live gateway has reported what runs, what
  waits and what ended meanwhile, or until it has waited long enough. A gateway talks to one Router
  at a time, so in a deploy the new Router also begins only when the old one has let go.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import secrets
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import msgspec
from msgspec.structs import replace
from starlette.types import ASGIApp
from starlette.types import Message as AsgiMessage

from router.clock import now, until
from router.config.routing import RouterConfig
from router.control.interface import Notice, RequestUpdate
from router.control.local import LocalControl
from router.control.messages import (
    Billed,
    Closed,
    ForwardedRequest,
    ForwardedResponse,
    LimitAnswer,
    LimitQuery,
    Opened,
    OtherRouters,
    RecordsStored,
    Resync,
    Resynced,
    Revoked,
    Setup,
    SetupApplied,
    ToGateway,
    ToRouter,
)
from router.control.quarantine import Bulletin
from router.control.wire import RouterAddress, Wire
from router.division import Division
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
from router.jobs import RUNNER_PREFIX
from router.request.record import RequestRecord
from router.table import Backend
from router.timings import Timings
from router.usage.carryover import Carryover

logger = logging.getLogger("sluice")

MAX_ABANDONED = 100_000  # requests of lost gateways that are remembered, in case one returns

Handlers = dict[type, Callable[..., None]]  # by the type of the message
Charged = OrderedDict[int, tuple[int, int]]  # by request, as in `_MirroredRequest`
Roster = Callable[[], Awaitable[set[str]]]  # returns the names of the gateways that are alive

_decode = msgspec.msgpack.Decoder(ToRouter).decode


class Hub:
    """Accepts the gateways' connections, and keeps them set up."""

    def __init__(
        self,
        control: LocalControl,
        carryover: Carryover,
        expected: int,
        division: Division,
        timings: Timings,
    ) -> None:
        self.expected = expected
        self.load_known = False  # until the gateways have reported
        self.links: set[GatewayLink] = set()
        self._control = control
        self._carryover = carryover
        self._division = division
        self._timings = timings
        self._owners: dict[int, GatewayLink] = {}  # by request
        self._abandoned: Charged = OrderedDict()
        self._wires: set[Wire] = set()  # also those that have not yet given the password
        self._config: RouterConfig | None = None
        self._backends: dict[str, Backend] = {}
        self._others = OtherRouters({})
        self._setup_serial = 0
        self._changed = asyncio.Event()  # wakes `until_applied`
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        control.driver.handle(LoadUnknown())

    async def open(
        self, routes: ASGIApp, admin_token: str, roster: Roster, host: str = "127.0.0.1"
    ) -> RouterAddress:
        """Start listening for gateways. `routes` answers the HTTP requests that they forward."""
        self._routes = routes
        self._admin_token = admin_token
        self._server = await asyncio.get_running_loop().create_server(self._accept, host, 0)
        port = self._server.sockets[0].getsockname()[1]
        passwords = secrets.token_bytes(32), secrets.token_bytes(32)
        self.address = RouterAddress(host, port, *passwords, self._division)
        self._spawn(self._send_heartbeats())
        self._spawn(self._wait_for_gateways(roster))
        return self.address

    async def outlast(self, timeout: float) -> None:
        """Wait until every gateway has left. This is for when no later Router will bill them."""
        await until(lambda: not self.links, now() + timeout)

    def close(self) -> None:
        """Drop every connection. The gateways' requests go on, so none is recorded as ended."""
        for task in self._tasks:
            task.cancel()
        if self._server:
            self._server.close()
        self.links.clear()
        for wire in self._wires:
            wire.close()

    @property
    def busy(self) -> set[str]:
        """The endpoints that gateways are using without the flow core's knowledge."""
        return {endpoint for link in self.links for endpoint in link.busy}

    @property
    def open_records(self) -> list[RequestRecord]:
        return [request.record for link in self.links for request in link.requests.values()]

    def describe(self, elsewhere: Iterable[dict[str, int]] = ()) -> dict[str, Any]:
        """Return the `gateways` part of `/admin/status`, with their requests at other Routers."""
        more = sum(map(Counter, elsewhere), Counter[str]())
        connected = [
            {
                "pid": link.pid,
                "silent": link.given_up,
                "requests": len(link.requests) + more[link.name],
            }
            for link in sorted(self.links, key=lambda link: link.pid)
            if link.pid and link.takes_requests
        ]
        return {
            "expected": self.expected,
            "connected": connected,
            "loadKnown": self.load_known,
            "routerPid": os.getpid(),
        }

    def count_in_sync(self) -> int:
        """Return how many gateways have reported their requests and are still heard from."""
        return len([link for link in self.links if link.in_sync and link.takes_requests])

    def deliver(self, command: Command) -> None:
        """Send a command to the gateway that has its request, if any has."""
        if link := self._owners.get(command.request):
            link.deliver(command)

    def announce(self, bulletin: Bulletin) -> None:
        """Tell every gateway some news of the requests that may crash engines."""
        self._send_to_all(bulletin)

    def configure(self, config: RouterConfig | None, backends: Iterable[Backend]) -> None:
        """Send the gateways the backends, and the first Router's config, if either has changed.

        Call this before the core hears of a new backend, so that no `Dispatch` can overtake it.
        """
        by_endpoint = {backend.endpoint.id: backend for backend in backends}
        config_is_new = config != self._config
        if config_is_new or by_endpoint != self._backends:
            self._config, self._backends = config, by_endpoint
            self._setup_serial += 1
            if self.links:
                self._send_to_all(self._setup(config_is_new))

    def introduce(self, index: int, address: RouterAddress) -> None:
        """Tell the gateways where another Router listens, if that is news."""
        if address != self._others.addresses.get(index):
            self._others = OtherRouters(self._others.addresses | {index: address})
            self._send_to_all(self._others)

    async def until_applied(self) -> None:
        """Wait until each gateway has applied the last `configure`, or has been given up on."""
        serial = self._setup_serial
        while not self.load_known or any(
            link.applied_serial < serial and not link.given_up for link in self.links
        ):
            self._changed.clear()
            await self._changed.wait()

    def _accept(self) -> Wire:
        handlers: Handlers = {}
        wire = Wire(
            self.address.gateways_password,
            _decode,
            on_message=lambda message: handlers[type(message)](message),
            on_trusted=lambda: handlers.update(self._add_link(wire)),
            timings=self._timings,
        )
        self._wires.add(wire)
        wire.closed.add_done_callback(lambda _: self._wires.discard(wire))
        return wire

    def _add_link(self, wire: Wire) -> Handlers:
        """Set up a gateway that has given its password, and return its messages' handlers."""
        link = GatewayLink(wire, self._control, self._owners, self._abandoned)
        self.links.add(link)
        wire.closed.add_done_callback(lambda _: self._remove_link(link))
        wire.send_password(self.address.routers_password)
        wire.send(self._setup(with_config=True))
        if self._others.addresses:
            wire.send(self._others)
        for bulletin in self._control.quarantine.bulletins:
            wire.send(bulletin)
        wire.send(Resync())
        return link.handlers | {
            Resynced: lambda message: self._on_resynced(link, message),
            SetupApplied: lambda message: self._on_setup_applied(link, message.serial),
            ForwardedRequest: lambda request: self._spawn(_respond(self._routes, request, wire)),
            LimitQuery: lambda query: wire.send(self._answer(query)),
        }

    def _remove_link(self, link: "GatewayLink") -> None:
        if link in self.links:
            self.links.remove(link)
            if link.requests:
                logger.warning("Gateway %s ended with %d requests.", link.pid, len(link.requests))
            link.close_requests()
            self._changed.set()

    def _setup(self, with_config: bool) -> Setup:
        settings = (self._admin_token, self._config) if with_config and self._config else None
        pickled = pickle.dumps(settings) if settings else None
        return Setup(self._setup_serial, pickle.dumps(self._backends), pickled)

    def _send_to_all(self, message: ToGateway) -> None:
        for link in self.links:
            link.wire.send(message)

    def _on_resynced(self, link: "GatewayLink", message: Resynced) -> None:
        link.name = message.name
        link.pid = message.pid
        link.in_sync = True
        link.given_up = False
        if self.load_known:
            self._spawn(self._admit_latecomer(link))
        self._changed.set()

    async def _admit_latecomer(self, link: "GatewayLink") -> None:
        await self._carryover.restore()  # it may have brought requests that ended unheard of
        if link.in_sync:
            link.admit_arrivals()

    def _on_setup_applied(self, link: "GatewayLink", serial: int) -> None:
        link.applied_serial = serial
        self._changed.set()

    def _answer(self, query: LimitQuery) -> LimitAnswer:
        driver = self._control.driver
        at = driver.clock.now
        reject = driver.snapshots.refusal(query.tenant, query.objective, query.tokens, at)
        return LimitAnswer(query.id, reject)

    def _give_up_on(self, link: "GatewayLink") -> None:
        """Free a silent gateway's room. Its records stay open, since it may wake and finish."""
        logger.warning("Gateway %s is silent. Its places are freed.", link.pid)
        link.given_up = True
        link.free_room()
        link.wire.send(Resync())
        self._changed.set()

    def _start_dispatching(self) -> None:
        self.load_known = True
        self._control.driver.handle(LoadKnown())
        for link in self.links:
            if link.in_sync:
                link.admit_arrivals()
        self._changed.set()

    async def _wait_for_gateways(self, roster: Roster) -> None:
        """Start dispatching once every live gateway has reported, or the wait has run out."""
        try:
            async with asyncio.timeout(self._timings.gateway_wait):
                while not await self._all_have_reported(roster):
                    self._changed.clear()
                    with contextlib.suppress(TimeoutError):  # look again, since one may have died
                        await asyncio.wait_for(
                            self._changed.wait(), self._timings.heartbeat_interval
                        )
        except TimeoutError:
            logger.warning(
                "Not every gateway has reported. Going on with %d.", self.count_in_sync()
            )
        await self._carryover.restore()
        self._start_dispatching()

    async def _all_have_reported(self, roster: Roster) -> bool:
        try:
            alive = await roster()
        except Exception as error:
            logger.warning("Could not list the gateways: %r", error)
            return False
        return alive <= {link.name for link in self.links if link.in_sync}

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._timings.heartbeat_interval)
            for link in self.links:
                link.acknowledge_records()
                if link.wire.silent and not link.given_up:
                    self._give_up_on(link)
            for wire in self._wires:
                wire.heartbeat()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


@dataclass(slots=True)
class _MirroredRequest:
    """What the Router knows of a gateway's open request: enough to bill it if the gateway dies."""

    record: RequestRecord
    arrived_at: float
    waiting_since: float | None  # None while it runs
    endpoints: tuple[str, ...] = ()  # of its latest attempt
    # The input and output tokens that its tenant's limits counted when its room was freed.
    charged: tuple[int, int] = (0, 0)

    def end_wait(self) -> None:
        """Add the wait that it is in, if any, to its record."""
        if self.waiting_since is not None:
            self.record.wait += now() - self.waiting_since
            self.waiting_since = None


class GatewayLink:
    """One gateway as the Router knows it: its connection, and the requests that it has open."""

    def __init__(
        self,
        wire: Wire,
        control: LocalControl,
        owners: dict[int, "GatewayLink"],
        abandoned: Charged,
    ) -> None:
        self.wire = wire
        self.name = ""  # this and the pid come with its first `Resynced`
        self.pid = 0
        self.in_sync = False  # whether the core has its requests
        self.given_up = False  # it fell silent, and has not resynced since
        self.applied_serial = 0  # of the last `Setup` that it has applied
        self.requests: dict[int, _MirroredRequest] = {}
        self.handlers: Handlers = {
            Opened: self._on_opened,
            Closed: self._on_closed,
            Billed: lambda message: self._unacknowledged.append(control.bill(message.record)),
            **dict.fromkeys(get_args(RequestUpdate), self._on_update),
            Progressed: self._on_progressed,
            **dict.fromkeys(get_args(Notice), control.notify),
        }
        self._control = control
        self._owners = owners
        self._abandoned = abandoned
        # New requests wait here until the core knows the load, by which it admits or rejects them.
        self._admitting = False
        self._pending_arrivals: dict[int, Arrival] = {}
        self._outside_core: set[int] = set()  # running on a model that is no longer configured
        self._unacknowledged: deque[int] = deque()  # each record's number in the usage ledger

    @property
    def takes_requests(self) -> bool:
        """Whether it is one of the config's `gateways`, and not the runner of batches."""
        return not self.name.startswith(RUNNER_PREFIX)

    @property
    def busy(self) -> set[str]:
        """The endpoints that this gateway is using without the flow core's knowledge."""
        return {each for request in self._outside_core for each in self.requests[request].endpoints}

    def deliver(self, command: Command) -> None:
        request = self.requests[command.request]
        if isinstance(command, Dispatch):
            answer = command.answer.endpoint
            request.endpoints = (answer, command.prefill.endpoint) if command.prefill else (answer,)
            request.end_wait()
            self.wire.send(command)
        elif isinstance(command, Reject):
            self.wire.send(command)
        else:
            engines = filter(None, map(self._control.engines.get, request.endpoints))
            self.wire.send(Revoked(command, [each.id for each in engines if each.health.lost]))

    def admit_arrivals(self) -> None:
        """Give the core the new requests that have waited, and each later one as it comes."""
        self._admitting = True
        pending, self._pending_arrivals = self._pending_arrivals, {}
        for arrival in pending.values():
            self._control.driver.handle(arrival)

    def acknowledge_records(self) -> None:
        """Tell the gateway of the records that have reached the disk since it was last told."""
        count = 0
        while self._unacknowledged and self._control.is_stored(self._unacknowledged[0]):
            self._unacknowledged.popleft()
            count += 1
        if count:
            self.wire.send_later(RecordsStored(count))

    def free_room(self) -> None:
        """Take this gateway's requests out of the core, but keep their records open."""
        self.in_sync = False
        self._admitting = False
        for request_id in self.requests:
            self._owners.pop(request_id, None)
        # End the waiting requests first, or the core would dispatch them into the freed room.
        for request in sorted(self.requests.values(), key=lambda each: each.waiting_since is None):
            if in_core := self._control.driver.snapshots.request(request.record.id):
                self._finish_in_core(request, in_core.input_tokens, in_core.output_tokens)

    def close_requests(self) -> None:
        """End every request of a gateway that has died, with the tokens last heard of."""
        self.free_room()
        for request in self.requests.values():
            request.end_wait()
            self._control.close(request.record)
            self._abandoned[request.record.id] = request.charged
        while len(self._abandoned) > MAX_ABANDONED:
            self._abandoned.popitem(last=False)

    def _finish_in_core(
        self, request: _MirroredRequest, input_tokens: int, output_tokens: int
    ) -> None:
        """Free a request's room, and charge its tenant's limits for the tokens not yet charged.

        This can happen to one request many times, if its gateway keeps falling silent and waking.
        """
        old_input, old_output = request.charged
        new_input = max(input_tokens - old_input, 0)
        new_output = max(output_tokens - old_output, 0)
        request.charged = old_input + new_input, old_output + new_output
        self._control.driver.handle(Finished(request.record.id, (new_input, new_output)))

    def _on_opened(self, message: Opened) -> None:
        self._owners[message.record.id] = self
        if isinstance(message.event, Arrival):
            # As a list, the hashes of a long prompt would take ten times the memory.
            hashes = array("I", message.event.prefix_hashes)
            self._on_arrival(replace(message.event, prefix_hashes=hashes), message.record)
        else:
            self._on_recovered(message.event, message.record)

    def _on_arrival(self, arrival: Arrival, record: RequestRecord) -> None:
        at = now()
        self.requests[arrival.id] = _MirroredRequest(record, arrived_at=at, waiting_since=at)
        if self._admitting:
            self._control.driver.handle(arrival)
        else:
            self._pending_arrivals[arrival.id] = arrival

    def _on_recovered(self, recovered: RecoveredRequest, record: RequestRecord) -> None:
        if record.id in self._pending_arrivals:
            return  # it came while the gateway was given up on, and has yet to be admitted
        request = _mirror(recovered, record)
        earlier = self.requests.get(record.id)
        request.charged = earlier.charged if earlier else self._abandoned.pop(record.id, (0, 0))
        self.requests[record.id] = request
        self._control.driver.handle(recovered)
        if recovered.answer and not self._control.driver.snapshots.request(record.id):
            self._outside_core.add(record.id)

    def _on_progressed(self, progress: Progressed) -> None:
        request = self.requests[progress.request]
        record = request.record
        record.input_tokens = progress.input_tokens
        record.output_tokens = progress.output_tokens
        if record.ttft is None:
            record.ttft = now() - request.arrived_at
        self._control.driver.handle(progress)

    def _on_update(self, update: RequestUpdate) -> None:
        request = self.requests[update.request]
        if isinstance(update, AttemptFailed | Paused):
            request.waiting_since = now()
            if update.request in self._outside_core:  # its model has no queue to go back to
                self._outside_core.remove(update.request)
                self.deliver(Reject(update.request, Outcome.NO_ENDPOINTS))
        self._control.report(update, request.record)

    def _on_closed(self, message: Closed) -> None:
        """End a request, which is unknown here if it ended while there was no Router."""
        record = message.record
        self._owners.pop(record.id, None)
        self._outside_core.discard(record.id)
        self._pending_arrivals.pop(record.id, None)
        request = self.requests.pop(record.id, None)
        if request and any(request.charged):
            self._finish_in_core(request, record.input_tokens, record.output_tokens)
        self._unacknowledged.append(self._control.close(record))


def _mirror(recovered: RecoveredRequest, record: RequestRecord) -> _MirroredRequest:
    """Return the Router's copy of a request that a gateway already had, its record up to date."""
    record.input_tokens = recovered.input_tokens or 0
    record.output_tokens = recovered.output_tokens
    if record.ttft is None and recovered.output_tokens:
        record.ttft = recovered.age
    endpoints = tuple(each.id for each in (recovered.answer, recovered.prefill) if each)
    waiting_since = None if endpoints else now()
    return _MirroredRequest(record, now() - recovered.age, waiting_since, endpoints)


async def _respond(routes: ASGIApp, request: ForwardedRequest, wire: Wire) -> None:
    """Run a forwarded HTTP request through the Router's routes, and send the response back."""
    unread: list[AsgiMessage] = [{"type": "http.request", "body": request.body}]

    async def receive() -> AsgiMessage:
        return unread.pop() if unread else await asyncio.Future()

    async def send(event: AsgiMessage) -> None:
        wire.send(ForwardedResponse(request.id, dict(event)))

    try:
        await routes(request.scope, receive, send)
    except Exception:  # the routes have answered 500 by now
        logger.exception("%s failed", request.scope["path"])
    wire.send(ForwardedResponse(request.id, None))
