"""A gateway: the front end, and a connection to whichever Router is alive. It needs no Ray."""

import asyncio
import itertools
import logging
import pickle
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from router.api.inference import read_admin_body
from router.api.server import FrontApp, route_path
from router.clock import now, until
from router.config.admin_token import is_admin
from router.control import wire
from router.control import wire as m
from router.control.remote import RemoteControl
from router.control.wire import Event, RouterAddress, Wire
from router.errors import ApiError
from router.flow.events import Dispatch, Reject
from router.relay.frontend import FrontEnd
from router.timings import DEFAULT_TIMINGS, Timings

logger = logging.getLogger("sluice")

SEARCH_TIMEOUT = 5.0  # a call to a replica that has just died may never return

_decode = msgspec.msgpack.Decoder(m.Down).decode


class Gateway:
    admin_token: str

    def __init__(
        self,
        find_router: Callable[[], Awaitable[RouterAddress]],
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        self.timings = timings
        self.control = RemoteControl(lambda command: self.front.deliver(command), timings)
        # Far apart by chance, so that no two gateways need to agree on ids.
        self.front: FrontEnd = FrontEnd(self.control, first_id=secrets.randbits(62))
        self._find_router = find_router
        self._wire: Wire | None = None
        self._beats_alone = 0
        self._configured = asyncio.Event()
        self._questions: dict[int, asyncio.Future[list[Event]]] = {}
        self._question_ids = itertools.count()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._tasks = [asyncio.create_task(work()) for work in (self._stay_connected, self._beat)]
        await self._configured.wait()

    async def drain(self, timeout: float, leeway: float) -> None:
        """Stays until a Router has its records, since during a deploy there may be none yet."""
        deadline = now() + timeout + leeway
        await self.front.drain(timeout)
        if not await until(lambda: not self.control.unkept, deadline):
            logger.warning("No Router took the usage of %d requests.", self.control.unkept)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._wire:
            self._wire.close()
        await self.control.engines.close()

    @property
    def connected(self) -> bool:
        return bool(self._wire and self._wire.trusted and not self._wire.silent)

    @property
    def given_up(self) -> bool:
        silent = self._wire.silent_beats if self._wire else 0
        return silent + self._beats_alone > self.timings.router_wait_heartbeats

    async def ask(self, scope: dict[str, Any], body: bytes) -> list[Event]:
        if not (self._wire and self.connected):
            raise _no_router()
        self._wire.send(m.Question(question := next(self._question_ids), scope, body))
        try:
            return await self._questions.setdefault(question, asyncio.Future())
        finally:
            del self._questions[question]

    def _hear(self, news: m.Down) -> None:
        self._beats_alone = 0
        control = self.control
        assert self._wire
        match news:
            case Dispatch():
                control.dispatched(news)
            case Reject():
                self.front.deliver(news)
            case m.Revoked():
                control.revoked(news.command, news.lost)
            case m.Kept():
                control.kept(news.records)
            case m.Resync():
                control.resync(self._wire)
            case m.Setup():
                self._set_up(news.contents)
                self._wire.send(m.Confirmed(news.serial))
            case m.Answer():
                if (asked := self._questions.get(news.id)) and not asked.done():
                    asked.set_result(news.events)

    def _set_up(self, contents: bytes) -> None:
        self.admin_token, (config, backends) = pickle.loads(contents)
        if not self._configured.is_set() or config != self.front.config:
            self.front.configure(config)
        self.control.configure(config, backends)
        self._configured.set()

    async def _stay_connected(self) -> None:
        while True:
            try:
                await (await self._connect()).closed
                logger.warning("The Router has gone. Streams go on, and new requests wait.")
            except Exception as error:
                logger.debug("No Router yet: %r", error)
            self._wire = None
            self.control.disconnect()
            self._fail_questions()
            await asyncio.sleep(self.timings.reconnect_interval)

    async def _connect(self) -> Wire:
        async with asyncio.timeout(SEARCH_TIMEOUT):
            door = await self._find_router()
        self._wire = opened = Wire(door.routers_password, _decode, self._hear, timings=self.timings)
        await asyncio.get_running_loop().create_connection(lambda: opened, wire.HOST, door.port)
        opened.greet(door.gateways_password)
        return opened

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self.timings.heartbeat_interval)
            if self._wire:
                self._wire.beat()
            else:
                self._beats_alone += 1
            if self.connected:
                self.control.tell_untold()
            else:
                self._fail_questions()
            if self.given_up:
                self.control.refuse_waiting()

    def _fail_questions(self) -> None:
        for asked in self._questions.values():
            if not asked.done():
                asked.set_exception(_no_router())


def _no_router() -> ApiError:
    error = ApiError.of(503, "router_unavailable", "The Router is restarting.")
    error.headers["retry-after"] = "1"
    return error


# MERGED app:
# MERGED A gateway's HTTP application. It serves `/v1` itself, and passes the rest to the Router.


class GatewayApp(FrontApp):
    def __init__(self, gateway: Gateway, behind_serve: bool = True) -> None:
        super().__init__(gateway.front, self._pass_on, behind_serve)
        self._gateway = gateway

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.own_routes(scope, receive, send)
        gateway, bounds = self._gateway, self._gateway.front.config.bounds
        # Only an admin's body is of any use to the Router, so nobody else can load it with one.
        admin = is_admin(Headers(scope=scope).get("authorization", ""), gateway.admin_token)
        try:
            body = await read_admin_body(scope, receive, bounds) if admin else b""
            return await wire.forward(gateway.ask, scope, body, send)
        except ApiError as error:
            response = Response(error.body, error.status, error.headers)
        # A balancer must not take out a gateway that is keeping requests for the next Router.
        if route_path(scope) == "/health" and not gateway.given_up:
            response = JSONResponse({"status": "waiting-for-router"})
        return await response(scope, receive, send)
