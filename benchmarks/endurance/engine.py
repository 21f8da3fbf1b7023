"""The simulated engine, made to record its work and to misbehave when told to.

Run it as `python -m benchmarks.endurance.engine FOLDER HOST PORT`, or with only the folder to stand
in for a worker.
"""

import asyncio
import contextlib
import os
import random
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextvars import ContextVar
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from benchmarks.endurance.witness import Witness
from serving.simulated.__main__ import idle
from serving.simulated.engine import RealTimeEngine
from serving.simulated.options import Options
from serving.simulated.scheduler import Sequence
from serving.simulated.server import create_app

FAULT_PATH = "/fault"
LOOK_INTERVAL = 0.025
SPEED = 0.35  # 20 ms a token

_HALF_AN_EVENT = b'data: {"choices":[{"index":0,"delta":{"content":" c'
# The last bytes of a stream that is cut.
_CUTS = (
    b"%x\r\n%b" % (2 * len(_HALF_AN_EVENT), _HALF_AN_EVENT),  # inside an HTTP chunk
    b"%x\r\n%b\r\n0\r\n\r\n" % (len(_HALF_AN_EVENT), _HALF_AN_EVENT),  # mid-event, but valid HTTP
    b"0\r\n\r\n",  # valid HTTP, between two events
)
_NONSENSE = (b"NaN", b"+Inf", b"-7", b"1e308", b"", b"0x1f", b"\xff\xfe", b"9" * 400)

_socket: ContextVar[int] = ContextVar("socket")


class FaultyEngine(RealTimeEngine):
    """A simulated engine that tells a `Witness` of each request, and takes orders at `/fault`."""

    def __init__(self, options: Options, witness: Witness) -> None:
        super().__init__(options.limits, options.speed)
        self._witness = witness
        self._fault = "none"
        self._random = random.Random(0)
        self._requests: dict[int, web.Request] = {}

    async def generate(self, sequences: list[Sequence]) -> AsyncGenerator[int, None]:
        """Yield tokens, recording the request as finished before its last token can be sent."""
        left = sum(each.max_length - each.prompt_tokens for each in sequences)
        async with contextlib.aclosing(super().generate(sequences)) as tokens:
            async for index in tokens:
                left -= 1
                if left == 0:
                    self._witness.end(_socket.get(), finished=True)
                elif self._fault == "cut":
                    self._cut(self._requests[_socket.get()])
                yield index

    @web.middleware
    async def intercept(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Take an order for a fault, spoil `/metrics` if so ordered, or record a request."""
        if request.path == FAULT_PATH:
            self._fault = await request.text()
            return web.Response()
        if request.path == "/metrics":
            return await self._metrics(request, handler)
        # The router adds a suffix to a caller's id. The ids of its own probes have no dot.
        name = request.headers.get("x-request-id", "").rpartition("-")[0]
        if "." not in name or not request.transport:
            _socket.set(-1)
            self._requests[-1] = request
            return await handler(request)
        socket = request.transport.get_extra_info("socket").fileno()
        _socket.set(socket)
        self._requests[socket] = request
        self._witness.begin(socket, name)
        try:
            return await handler(request)
        finally:
            if self._requests[socket] is request:  # or a new connection has its number
                self._witness.end(socket, finished=False)

    async def keep_looking(self, _: web.Application) -> AsyncIterator[None]:
        async def look() -> None:
            while True:
                await asyncio.sleep(LOOK_INTERVAL)
                self._witness.look()

        task = asyncio.create_task(look())
        yield
        task.cancel()

    def _cut(self, request: web.Request) -> None:
        """Break off the request's connection, one time in ten."""
        if _socket.get() >= 0 and request.transport and self._random.random() < 0.1:
            self._witness.end(_socket.get(), finished=False)
            if request.writer.output_size:
                request.transport.write(self._random.choice(_CUTS))
            request.transport.close()
            raise asyncio.CancelledError

    async def _metrics(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        while self._fault == "metrics-hang":
            await asyncio.sleep(0.1)
        if self._fault == "metrics-fail":
            raise web.HTTPInternalServerError
        page = await handler(request)
        if self._fault == "metrics-garble":
            assert isinstance(page, web.Response) and isinstance(page.body, bytes)
            page.body = b"\n".join(map(self._garbled, page.body.splitlines()))
        return page

    def _garbled(self, line: bytes) -> bytes:
        nonsense = line.rpartition(b" ")[0] + b" " + self._random.choice(_NONSENSE)
        cut = line[: self._random.randrange(len(line) + 1)]
        return self._random.choice([line, nonsense, nonsense, cut, self._random.randbytes(20)])


def main(folder: str, host: str = "", port: str = "") -> None:
    replica = os.environ["SLUICE_REPLICA"]
    options = Options(served_model_name=replica.partition("-")[0], speed=SPEED)
    if not host:
        return idle(options)
    engine = FaultyEngine(options, Witness(Path(folder, f"{replica}.{os.getpid()}")))
    app = create_app(options, engine)
    app.middlewares.insert(0, engine.intercept)
    app.cleanup_ctx.append(engine.keep_looking)
    return web.run_app(app, host=host, port=int(port), shutdown_timeout=0.1, access_log=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
