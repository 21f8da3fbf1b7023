"""The process that owns an app's files and jobs. It joins this package's parts together.

    client -> gateway --HTTP--> routes -> store <- runner -> its own gateway -> Router and engines

It is a process apart so that no stream waits while it reads or writes gigabytes, and so that
gateways need no disk. Nothing here needs Ray, which `deployment` adds.
"""

import asyncio
import contextlib
import logging
import secrets
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from router.api.batches import PASSWORD_HEADER, BatchesAddress
from router.batches.routes import FORM_OVERHEAD, Routes
from router.batches.runner import Runner
from router.batches.store import Store, StoreError
from router.clock import Clock, LiveClock
from router.errors import ApiError
from router.gateway import Gateway

logger = logging.getLogger("sluice")

STEP_INTERVAL = 0.5  # seconds; a crash loses the results of about this long


class Batches:
    """Serves the routes and runs the jobs, once no other process has the store.

    Only tests pass `clock` or `interval`.
    """

    def __init__(
        self,
        gateway: Gateway,
        folder: Path,
        host: str = "127.0.0.1",
        *,
        clock: Clock | None = None,
        interval: float = STEP_INTERVAL,
    ) -> None:
        self._gateway = gateway
        self._store = Store(folder)
        self._host = host
        self._clock = clock or LiveClock()
        self._interval = interval
        self._password = secrets.token_hex(32)
        self._found: BatchesAddress | str = "The server of batches is starting."
        self._runner: Runner | None = None
        self._server: web.AppRunner | None = None
        self._opening: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Connect to the Router. In a deploy, the old process leaves only after this returns."""
        await self._gateway.start()
        self._opening = asyncio.create_task(self._open())

    async def address(self) -> BatchesAddress | str:
        """Return where gateways are to connect, or why they cannot yet."""
        return self._found

    async def stop(self, timeout: float, leeway: float) -> None:
        """Let running lines finish, and leave the store to the next process."""
        if self._opening:
            self._opening.cancel()
        if self._runner:
            await self._gateway.front.drain(timeout)
        self._found = "The server of batches is restarting."
        server, runner, self._server, self._runner = self._server, self._runner, None, None
        if server:
            await server.cleanup()
        if runner:
            await runner.stop(leeway)
        with contextlib.suppress(StoreError):
            await self._store.close()
        await self._gateway.close()

    async def _open(self) -> None:
        """Wait for the store. If it cannot be used, the rest of the app goes on without batches."""
        runner = Runner(self._gateway, self._store, self._clock, self._interval)
        while not self._runner:
            try:
                if await self._store.open():
                    await runner.start()
                    self._runner = runner
                    continue
            except StoreError as error:
                if str(error) != self._found:
                    logger.error("Batches are out of service. %s", error)
                self._found = str(error)
                await self._store.close()
            await asyncio.sleep(self._interval)
        app = web.Application(middlewares=[self._guard], client_max_size=FORM_OVERHEAD)
        app.add_routes(Routes(self._gateway.front, self._store, runner, self._clock).table())
        self._server = web.AppRunner(app, access_log=None, shutdown_timeout=self._interval)
        await self._server.setup()
        await web.TCPSite(self._server, self._host, 0).start()
        self._found = BatchesAddress(self._host, self._server.addresses[0][1], self._password)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answer only gateways, and give every error OpenAI's form."""
        given = request.headers.get(PASSWORD_HEADER, "").encode(errors="replace")
        if not secrets.compare_digest(given, self._password.encode()):
            raise web.HTTPForbidden
        try:
            return await handler(request)
        except ApiError as refusal:
            error = refusal
        except StoreError as failure:
            error = ApiError.of(507, "storage_unavailable", str(failure)).final()
        except web.HTTPException as unknown:
            message = f"There is no {request.method} {request.path[:200]!r}."
            error = ApiError.of(unknown.status, "unknown_route", message)
        return web.Response(body=error.body, status=error.status, headers=error.headers)
