"""A gateway: a process that parses and relays requests, and leaves every decision to the Router.

    client -> gateway <---- prompts and answers ----> engine
                 ^------- summaries and decisions --> Router

A gateway keeps its requests when the Router dies or is replaced. One process can relay only so many
tokens a second, so more gateways spread that work over more cores. Nothing here needs Ray.
"""

import asyncio
import contextlib
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable

import msgspec
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from router.api.reader import read_admin_body
from router.api.server import HEALTH_PATHS, FrontApp, route_path
from router.clock import Clock, now, until
from router.config.admin_token import is_admin
from router.control.messages import (
    AsgiEvent,
    ForwardedRequest,
    ForwardedResponse,
    LimitAnswer,
    LimitQuery,
    RecordsStored,
    Resync,
    Revoked,
    Setup,
    SetupApplied,
    ToGateway,
)
from router.control.quarantine import Cleared, Suspected, TrialGranted
from router.control.remote import ROUTER_RESTARTING, RemoteControl
from router.control.wire import HOST, RouterAddress, Wire
from router.errors import ApiError
from router.flow.events import Dispatch, Outcome, Reject
from router.relay.frontend import FrontEnd
from router.request.memory import keep_returning_memory
from router.timings import DEFAULT_TIMINGS, Timings

logger = logging.getLogger("sluice")

FIND_ROUTER_TIMEOUT = 5.0  # a call to a replica that has just died may never return

_FORWARDED_SCOPE = ("type", "method", "path", "root_path", "query_string", "headers")
_decode = msgspec.msgpack.Decoder(ToGateway).decode


class Gateway:
    """A front end, and its connection to whichever Router is alive."""

    admin_token: str  # comes with the first `Setup`

    def __init__(
        self,
        name: str,
        find_router: Callable[[], Awaitable[RouterAddress]],
        timings: Timings = DEFAULT_TIMINGS,
        clock: Clock | None = None,
    ) -> None:
        self.name = name
        self.timings = timings
        self.control = RemoteControl(lambda command: self.front.deliver(command), timings)
        self.front: FrontEnd = FrontEnd(self.control, clock)
        self._find_router = find_router
        self._wire: Wire | None = None
        self._unconnected_heartbeats = 0  # since a Router last sent a message
        self._configured = asyncio.Event()
        self._forwarded: dict[int, asyncio.Queue[AsgiEvent | ApiError | None]] = {}
        self._queries: dict[int, asyncio.Future[Reject | None]] = {}
        self._call_ids = itertools.count()  # for both of those
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Connect to the Router, and return once it has sent the config."""
        self._tasks = [
            asyncio.create_task(self._stay_connected()),
            asyncio.create_task(self._send_heartbeats()),
            asyncio.create_task(keep_returning_memory()),
        ]
        await self._configured.wait()

    async def drain(self, timeout: float, leeway: float) -> None:
        """End every request, and wait for a Router to store their usage.

        During a deploy there may be no Router for a while.
        """
        deadline = now() + timeout + leeway
        await self.front.drain(timeout)
        control = self.control
        if not await until(lambda: not control.unstored_records, deadline):
            logger.warning("No Router took the usage of %d requests.", control.unstored_records)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._wire:
            self._wire.close()
        await self.control.close_connections()

    @property
    def connected(self) -> bool:
        return bool(self._wire and self._wire.trusted and not self._wire.silent)

    @property
    def given_up(self) -> bool:
        """Whether there has been no Router for so long that requests should no longer wait."""
        missed = self._wire.missed_heartbeats if self._wire else 0
        return missed + self._unconnected_heartbeats > self.timings.router_wait_heartbeats

    async def forward(self, scope: Scope, body: bytes, send: Send) -> None:
        """Have the Router answer an HTTP request, piece by piece.

        Raise a 503 if there is no Router. If it goes midway, the response is left unfinished.
        """
        if not (self._wire and self.connected):
            raise _no_router()
        call = next(self._call_ids)
        carried = {key: scope[key] for key in _FORWARDED_SCOPE if key in scope}
        self._wire.send(ForwardedRequest(call, carried, body))
        events = self._forwarded[call] = asyncio.Queue()
        try:
            event = await events.get()
            if isinstance(event, ApiError):
                raise event
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.front.config.bounds.send_timeout):
                    while isinstance(event, dict):
                        await send(event)
                        event = await events.get()
        finally:
            del self._forwarded[call]

    async def find_refusal(
        self, tenant: str, objective: str | None, tokens: float
    ) -> Reject | None:
        """Return how a tenant's limits would refuse a prompt now. With no Router, none would."""
        if not (self._wire and self.connected):
            return None
        call = next(self._call_ids)
        self._wire.send(LimitQuery(call, tenant, objective, tokens))
        answer = self._queries[call] = asyncio.Future()
        try:
            return await answer
        finally:
            del self._queries[call]

    def _on_message(self, message: ToGateway) -> None:
        self._unconnected_heartbeats = 0
        assert self._wire
        match message:
            case Dispatch():
                self.control.dispatch(message)
            case Reject():
                self.front.deliver(message)
            case Revoked():
                self.control.revoke(message.command, message.lost)
            case Suspected() | Cleared() | TrialGranted():
                self.front.suspects.hear(message)
            case RecordsStored():
                self.control.forget_records(message.count)
            case Resync():
                self.control.resync(self._wire, self.name)
                self.front.suspects.resync()
            case Setup():
                self._apply(message)
                self._wire.send(SetupApplied(message.serial))
            case ForwardedResponse():
                if events := self._forwarded.get(message.id):
                    events.put_nowait(message.event)
            case LimitAnswer():
                answer = self._queries.get(message.id)
                if answer and not answer.done():
                    answer.set_result(message.reject)

    def _apply(self, setup: Setup) -> None:
        self.admin_token, (config, backends) = pickle.loads(setup.contents)
        if not self._configured.is_set() or config != self.front.config:
            self.front.configure(config)
        self.control.configure(config, backends)
        self._configured.set()

    async def _stay_connected(self) -> None:
        while True:
            try:
                wire = await self._connect()
                await wire.closed
                logger.warning("The Router has gone. Streams go on, and new requests wait.")
            except Exception as error:
                logger.debug("No Router yet: %r", error)
            self._wire = None
            self.control.disconnect()
            self._fail_calls()
            await asyncio.sleep(self.timings.reconnect_interval)

    async def _connect(self) -> Wire:
        async with asyncio.timeout(FIND_ROUTER_TIMEOUT):
            address = await self._find_router()
        wire = Wire(address.routers_password, _decode, self._on_message, timings=self.timings)
        self._wire = wire
        await asyncio.get_running_loop().create_connection(lambda: wire, HOST, address.port)
        wire.send_password(address.gateways_password)
        return wire

    async def _send_heartbeats(self) -> None:
        """At each heartbeat, also act on a Router that has hung, woken or stayed away too long."""
        while True:
            await asyncio.sleep(self.timings.heartbeat_interval)
            if self._wire:
                self._wire.heartbeat()
            else:
                self._unconnected_heartbeats += 1
            if self.connected:
                self.control.send_unsent_arrivals()
            else:
                self._fail_calls()
            if self.given_up:
                self.control.reject_waiting()

    def _fail_calls(self) -> None:
        for events in self._forwarded.values():
            events.put_nowait(_no_router())
        for answer in self._queries.values():
            if not answer.done():
                answer.set_result(None)


class GatewayApp(FrontApp):
    """A gateway's HTTP application. It serves `/v1` itself, and forwards the rest to the Router."""

    def __init__(self, gateway: Gateway, behind_serve: bool = True) -> None:
        super().__init__(gateway.front, gateway.find_refusal, self._forward, behind_serve)
        self._gateway = gateway

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.own_routes(scope, receive, send)
            return
        try:
            if self._gateway.front.stopping and route_path(scope).startswith("/ready"):
                raise ApiError.from_reject(Reject(0, Outcome.SHUTTING_DOWN))
            await self._gateway.forward(scope, await self._body(scope, receive), send)
        except ApiError as error:
            await self._error_response(scope, error)(scope, receive, send)

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        """Read the body only of an admin, so that nobody else can load the Router with one."""
        authorization = Headers(scope=scope).get("authorization", "")
        if not is_admin(authorization, self._gateway.admin_token):
            return b""
        return await read_admin_body(scope, receive, self._gateway.front.config.bounds)

    def _error_response(self, scope: Scope, error: ApiError) -> Response:
        # A balancer must not take out a gateway that is holding requests for the next Router.
        if route_path(scope) in HEALTH_PATHS and not self._gateway.given_up:
            return JSONResponse({"status": "waiting-for-router"})
        return Response(error.body, error.status, error.headers)


def _no_router() -> ApiError:
    error = ApiError.of(503, "router_unavailable", ROUTER_RESTARTING)
    error.headers["retry-after"] = "1"
    return error
