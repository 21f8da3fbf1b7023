import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from serving.simulated.options import Options
from serving.simulated.server import SCHEDULER, create_app


class Served:
    """An engine in this process, and a client for it."""

    def __init__(self, url, session, runner):
        self.url = url
        self.session = session
        self.runner = runner
        self.scheduler = runner.app[SCHEDULER]

    async def post(self, path, **body):
        async with self.session.post(path, json=body) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.text())

    async def complete(self, prompt, **body):
        return await self.post("/v1/completions", prompt=prompt, **body)

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition(self.scheduler):
                await asyncio.sleep(0.005)


@pytest.fixture
async def serve():
    """A function that starts a fast engine with the given `Options`, and returns its `Served`."""
    async with AsyncExitStack() as stack:

        async def start(engine=None, **options):
            app = create_app(Options(**{"speed": 100, "api_key": None} | options), engine)
            runner = web.AppRunner(app)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            session = await stack.enter_async_context(aiohttp.ClientSession(url))
            return Served(url, session, runner)

        yield start
