"""A gateway's own HTTP server, which stands in for Serve's proxy where Serve runs none.

It keeps to Serve's `http_options` and the app's `route_prefix`, and answers the proxy's own routes.
"""

import asyncio
import contextlib
import logging
import math
import resource
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import formatdate

from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Scope

from router.acceptor import Acceptor
from router.api.connection import Connection, Exchange
from router.clock import until
from router.config.bounds import Bounds
from router.errors import ApiError

logger = logging.getLogger("sluice")

OWN_FILES = 400  # that a gateway may need besides its requests' sockets
SWEEP_INTERVAL = 1.0  # seconds between two searches for idle connections

_TIMEOUT_HEADER = b"x-request-timeout-seconds"  # Serve's, which replaces `request_timeout_s`


@dataclass(frozen=True, slots=True)
class Mount:
    """Where and how an app is served. Apart from `app`, these are Serve's settings."""

    app: str = "sluice"
    route_prefix: Callable[[], str | None] = lambda: "/"  # Serve can change it under a replica
    root_path: str = ""
    keep_alive_timeout: float = 90.0
    request_timeout: float | None = None
    tls: ssl.SSLContext | None = None


class Listener:
    """Serves an ASGI app on a listening socket, from which other processes may accept too."""

    def __init__(
        self,
        app: ASGIApp,
        sock: socket.socket,
        bounds: Callable[[], Bounds],
        mount: Mount,
        sweep_interval: float = SWEEP_INTERVAL,
    ) -> None:
        self.connections: set[Connection] = set()
        self.retiring = False
        self.date = b""
        # Each may need a second file for its engine, which would be blamed if there were none.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.max_connections = math.inf if files < 0 else max(files - OWN_FILES, files // 2) // 2
        self._app = app
        self._bounds = bounds
        self._mount = mount
        self._idle_timeout = mount.keep_alive_timeout
        self._sweep_interval = sweep_interval
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[Exchange, asyncio.Task[None]] = {}
        self._acceptor = Acceptor(lambda: Connection(self), sock, mount.tls)
        self._sweep()

    @property
    def bounds(self) -> Bounds:
        return self._bounds()

    def answer(self, exchange: Exchange) -> None:
        self._tasks[exchange] = self._loop.create_task(self._answer(exchange))

    def stop_accepting(self) -> None:
        """Leave new connections to others, and make each response its connection's last."""
        if not self.retiring:
            self.retiring = True
            self._acceptor.close()

    async def retire(self, grace: float, give_up: Callable[[], bool] = lambda: False) -> None:
        """Stop accepting, and wait until every connection has closed.

        Each closes after its next response, or once it has been idle for `grace`. To close an idle
        one at once would lose a request that is on its way. After `give_up`, none is waited for
        unless it has a request.
        """
        self.stop_accepting()
        self._idle_timeout = min(grace, self._idle_timeout)
        await self._acceptor.wait_closed()
        await until(lambda: not self.connections or give_up(), math.inf)
        self._idle_timeout = 0
        for connection in list(self.connections):
            connection.close_if_idle(0)
        await until(lambda: not self.connections, math.inf)
        await self.close()

    async def close(self) -> None:
        """Break every connection, and wait for the requests to notice."""
        self.stop_accepting()
        await self._acceptor.wait_closed()
        self._sweeping.cancel()
        for connection in list(self.connections):
            connection.abort()
        await until(lambda: not (self.connections or self._tasks), math.inf)

    async def _answer(self, exchange: Exchange) -> None:
        scope = exchange.scope
        try:
            app = self._route(scope)
            if timeout := self._timeout_of(scope):
                await self._answer_in_time(app, exchange, timeout)
            else:
                await app(scope, exchange.receive, exchange.send)
        except Exception:
            logger.exception("A request for %r failed", scope["path"][:200])
        finally:
            del self._tasks[exchange]
        if not exchange.ended:
            await exchange.fail(ApiError.of(500, "internal_error", "The gateway has failed."))

    async def _answer_in_time(self, app: ASGIApp, exchange: Exchange, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await app(exchange.scope, exchange.receive, exchange.send)
        except TimeoutError:
            message = f"The request timed out after {timeout:g} s."
            await exchange.fail(ApiError.of(408, "request_timeout", message))

    def _route(self, scope: Scope) -> ASGIApp:
        """Return what answers a request, and tell it where it is mounted."""
        mount = self._mount
        path, prefix = scope["path"], mount.route_prefix()
        if path == "/-/healthz":
            return PlainTextResponse("success")
        if path == "/-/routes":
            return JSONResponse({prefix: mount.app} if prefix else {})
        if prefix is None or not f"{path}/".startswith(f"{prefix.rstrip('/')}/"):
            message = f"There is no {path[:200]}. /-/routes gives the app's route_prefix."
            error = ApiError.of(404, "unknown_route", message)
            return Response(error.body, error.status, error.headers)
        scope["scheme"] = "https" if mount.tls else "http"
        scope["path"] = mount.root_path + path
        scope["root_path"] = mount.root_path + prefix.rstrip("/")
        return self._app

    def _timeout_of(self, scope: Scope) -> float | None:
        if asked := dict(scope["headers"]).get(_TIMEOUT_HEADER):
            with contextlib.suppress(ValueError):
                return float(asked) if 0 < float(asked) < math.inf else None
        return self._mount.request_timeout

    def _sweep(self) -> None:
        self.date = formatdate(usegmt=True).encode()
        for connection in list(self.connections):
            connection.close_if_idle(self._idle_timeout)
        self._sweeping = self._loop.call_later(self._sweep_interval, self._sweep)
