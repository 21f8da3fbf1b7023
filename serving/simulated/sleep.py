"""vLLM's sleep mode, for the simulated engine."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from serving.simulated.options import Options
from serving.simulated.scheduler import Scheduler


class SleepMode:
    """Serves the routes that put the engine to sleep and wake it.

    As in vLLM, a sleep aborts the running requests and empties the prefix cache, and a request that
    comes meanwhile waits, with no error.
    """

    def __init__(self, options: Options, scheduler: Scheduler) -> None:
        self._options = options
        self._scheduler = scheduler
        self._awake = asyncio.Event()
        self._awake.set()
        self._running: set[asyncio.Task[None]] = set()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/sleep", self.sleep),
            web.post("/wake_up", self.wake_up),
            web.get("/is_sleeping", self.is_sleeping),
        ]

    @web.middleware
    async def hold_requests(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST" or not request.path.startswith("/v1/"):
            return await handler(request)
        await self._awake.wait()
        self._running.add(request.task)
        try:
            return await handler(request)
        finally:
            self._running.discard(request.task)

    async def sleep(self, _: web.Request) -> web.Response:
        if self._awake.is_set():
            self._awake.clear()
            for request in self._running:
                request.cancel()
            await asyncio.sleep(self._options.sleep_seconds)
            self._scheduler.pool.forget_idle()
        return web.json_response({"status": "sleeping"})

    async def wake_up(self, _: web.Request) -> web.Response:
        if not self._awake.is_set():
            await asyncio.sleep(self._options.wake_seconds)
            self._awake.set()
        return web.json_response({"status": "awake"})

    async def is_sleeping(self, _: web.Request) -> web.Response:
        return web.json_response({"is_sleeping": not self._awake.is_set()})
