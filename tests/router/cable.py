"""Stands between a gateway and the Router, so that a test can listen in, stall it or cut it."""

import asyncio
import contextlib
import dataclasses


class Cable:
    """A TCP proxy for one gateway's connections to the Router."""

    def __init__(self):
        self.plugged_in = True
        self.up = asyncio.Event()  # set while bytes flow to the Router
        self.down = asyncio.Event()  # set while bytes flow to the gateway
        self.to_router = bytearray()  # all that the gateway has sent
        self.connections = 0
        self.lookups = 0  # that found a Router
        self._server = None
        self._writers = []
        self._tasks = []
        self.thaw()

    async def to(self, address):
        """Return an address that leads through this cable to the Router at `address`."""
        if not self.plugged_in:
            raise ConnectionError("No Router can be found.")
        self.lookups += 1
        self._port = address.port
        self._server = self._server or await asyncio.start_server(self._join, "127.0.0.1", 0)
        return dataclasses.replace(address, port=self._server.sockets[0].getsockname()[1])

    def freeze(self):
        self.up.clear()
        self.down.clear()

    def thaw(self):
        self.up.set()
        self.down.set()

    def cut(self):
        """Break the connection, losing what is on its way, and allow none until `plugged_in`."""
        self.plugged_in = False
        for task in self._tasks:
            task.cancel()
        for writer in self._writers:
            writer.close()
        self.thaw()

    async def close(self):
        self.cut()
        if self._server:
            self._server.close()
        for writer in self._writers:  # or a reset that one has met is logged as never retrieved
            writer.transport.abort()
            with contextlib.suppress(OSError):
                await writer.wait_closed()

    async def _join(self, from_gateway, to_gateway):
        self.connections += 1
        self._writers.append(to_gateway)
        try:
            from_router, to_router = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:
            return to_gateway.close()
        self._writers.append(to_router)
        self._tasks += [
            asyncio.create_task(_pump(from_gateway, to_router, self.up, self.to_router)),
            asyncio.create_task(_pump(from_router, to_gateway, self.down, bytearray())),
        ]
        return None


async def _pump(reader, writer, flows, seen):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            await flows.wait()
            seen += data
            writer.write(data)
