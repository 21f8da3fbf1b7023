"""A gateway: a process that parses and relays requests, and leaves every decision to the Router.

    client -> gateway <---- prompts and answers ----> engine
                 ^------- summaries and decisions --> Router

A gateway keeps its requests when the Router dies or is replaced. One process can relay only so many
tokens a second, so more gateways spread that work over more cores. Nothing here needs Ray.
"""

import asyncio
import contextlib
import functools
import logging
import pickle
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from router.api import batches
from router.api.reader import read_admin_body
from router.api.server import HEALTH_PATHS, FrontApp, route_path
from router.clock import Clock, now, until
from router.config.admin_token import is_admin
from router.control.link import RouterLink, RouterLost
from router.control.messages import (
    Billed,
    OtherRouters,
    Resync,
    Revoked,
    Setup,
    SetupApplied,
    ToGateway,
)
from router.control.quarantine import Cleared, Suspected, TrialGranted
from router.control.remote import ROUTER_RESTARTING, RemoteControl
from router.control.wire import RouterAddress
from router.division import FIRST
from router.errors import ApiError
from router.flow.events import Dispatch, Outcome, Reject
from router.relay.frontend import FrontEnd
from router.request.memory import keep_returning_memory
from router.timings import DEFAULT_TIMINGS, Timings

logger = logging.getLogger("sluice")

_FORWARDED_SCOPE = ("type", "method", "path", "root_path", "query_string", "headers")


class Gateway:
    """A front end, and its connections to the Routers. `find_router` finds the first of them."""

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
        self._first = RouterLink(self._find_first, self._on_message, timings)
        self.control = RemoteControl(lambda each: self.front.deliver(each), self._first, timings)
        self.front: FrontEnd = FrontEnd(self.control, clock)
        self._find_router = find_router
        self._other_routers: dict[int, RouterAddress] = {}
        self._configured = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Connect to the Router, and return once it has sent the config."""
        self._first.start()
        self._tasks = [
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
        for link in self.control.links:
            link.close()
        await self.control.close_connections()

    @property
    def connected(self) -> bool:
        return all(link.connected for link in self.control.links)

    @property
    def given_up(self) -> bool:
        """Whether the first Router has been away for so long that requests no longer wait."""
        return self._is_given_up(self._first)

    async def forward(self, scope: Scope, body: bytes, send: Send, wait: float) -> None:
        """Have the first Router answer an HTTP request, piece by piece.

        Raise a 503 if none comes within `wait`, or if it goes with a change that it may have made.
        If it goes midway, the response is left unfinished.
        """
        carried = {key: scope[key] for key in _FORWARDED_SCOPE if key in scope}
        deadline = now() + wait
        while await until(lambda: self._first.connected, deadline):
            async with contextlib.aclosing(self._first.forward(carried, body)) as events:
                try:
                    start = await anext(events)
                except RouterLost:
                    if scope["method"] in ("GET", "HEAD"):
                        continue
                    break
                with contextlib.suppress(TimeoutError, RouterLost):
                    async with asyncio.timeout(self.front.config.bounds.send_timeout):
                        await send(start)
                        async for event in events:
                            await send(event)
                return
        raise _no_router()

    async def find_refusal(
        self, tenant: str, objective: str | None, tokens: float
    ) -> Reject | None:
        """Return how a tenant's limits would refuse a prompt now. With no Router, none would."""
        try:
            return await self._first.find_refusal(tenant, objective, tokens)
        except RouterLost:
            return None

    def _on_message(self, link: RouterLink, message: ToGateway | Billed) -> None:
        match message:
            case Dispatch():
                self.control.dispatch(message)
            case Reject():
                self.front.deliver(message)
            case Revoked():
                self.control.revoke(message.command, message.lost)
            case Suspected() | Cleared() | TrialGranted():
                self.front.suspects.hear(message)
            case Billed():
                self.control.on_billed(message.record)
            case Resync():
                self.control.resync(link, self.name)
                self.front.suspects.resync()
            case Setup():
                self._apply(link, message)
            case OtherRouters():
                self._other_routers = message.addresses

    def _apply(self, link: RouterLink, setup: Setup) -> None:
        if setup.settings:
            self.admin_token, config = pickle.loads(setup.settings)
            if not self._configured.is_set() or config != self.front.config:
                self.front.configure(config)
            self.control.configure(config)
            self._configured.set()
        self.control.set_backends(link, pickle.loads(setup.backends))
        assert link.wire
        link.wire.send(SetupApplied(setup.serial))

    async def _find_first(self) -> RouterAddress:
        """Find the first Router, and follow its division of the models."""
        address = await self._find_router()
        if address.division != self.control.division:
            old = self.control.links[FIRST + 1 :]
            if any(link.connected for link in old):  # or two Routers would decide for one model
                raise RouterLost("The Routers of the last deploy have not all gone.")
            self._other_routers = {}
            new = [
                RouterLink(functools.partial(self._find, index), self._on_message, self.timings)
                for index in range(FIRST + 1, address.division.routers)
            ]
            self.control.divide(address.division, new)
            for link in old:
                link.close()
            for link in new:
                link.start()
        return address

    async def _find(self, index: int) -> RouterAddress:
        return self._other_routers[index]

    def _is_given_up(self, link: RouterLink) -> bool:
        return link.missed_heartbeats > self.timings.router_wait_heartbeats

    async def _send_heartbeats(self) -> None:
        """At each heartbeat, also act on a Router that has woken or has stayed away too long."""
        while True:
            await asyncio.sleep(self.timings.heartbeat_interval)
            for link in self.control.links:
                link.heartbeat()
                self.control.send_unsent_arrivals(link)
                if self._is_given_up(link):
                    self.control.reject_waiting(link)


class GatewayApp(FrontApp):
    """A gateway's HTTP application. It serves `/v1` itself, and forwards the rest to the Router."""

    def __init__(self, gateway: Gateway, find_batches: batches.FindBatches | None = None) -> None:
        """With `find_batches`, it also serves `/v1/files` and `/v1/batches`."""
        super().__init__(gateway.front, gateway.find_refusal, self._forward)
        self._gateway = gateway
        if find_batches:
            wait = gateway.timings.admin_router_wait
            proxy = batches.BatchesProxy(gateway.front, find_batches, wait)
            self.own_routes.router.routes += [Route(path, proxy) for path in batches.PATHS]

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.own_routes(scope, receive, send)
            return
        try:
            if self._gateway.front.stopping and route_path(scope).startswith("/ready"):
                raise ApiError.from_reject(Reject(0, Outcome.SHUTTING_DOWN))
            is_health = route_path(scope) in HEALTH_PATHS
            wait = 0 if is_health else self._gateway.timings.admin_router_wait
            await self._gateway.forward(scope, await self._body(scope, receive), send, wait)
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
