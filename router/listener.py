"""Keeps a burst of new connections from overflowing the kernel's queue.

uvloop accepts one connection for each turn of the loop, and Serve fixes the backlog at 2,048. Linux
resets some of the connections that do not fit. So all are accepted at once, and wait here instead.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

BACKLOG = 65_535  # the kernel lowers this to its own limit
AT_A_TIME = 8  # connections opened in one turn, so that running streams get theirs
OUT_OF_FILES_PAUSE = 0.1

NewProtocol = Callable[[], asyncio.Protocol]


class Listener:
    """As much of `asyncio.Server` as uvicorn uses."""

    def __init__(self, new: NewProtocol, sock: socket.socket) -> None:
        self._new, self._sock = new, sock
        self._loop = asyncio.get_running_loop()
        self._accepted: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._pause: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        sock.listen(BACKLOG)
        self._openers = [asyncio.create_task(self._open()) for _ in range(AT_A_TIME)]
        self._watch()

    def close(self) -> None:
        self._loop.remove_reader(self._sock)
        if self._pause:
            self._pause.cancel()
        for opener in self._openers:
            opener.cancel()
        while not self._accepted.empty():
            self._accepted.get_nowait().close()

    async def wait_closed(self) -> None:
        await asyncio.wait(self._openers)

    def _watch(self) -> None:
        self._loop.add_reader(self._sock, self._accept_all)

    def _accept_all(self) -> None:
        try:
            while True:
                self._accepted.put_nowait(self._sock.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:
            self._loop.remove_reader(self._sock)
            self._pause = self._loop.call_later(OUT_OF_FILES_PAUSE, self._watch)

    async def _open(self) -> None:
        while True:
            connection = await self._accepted.get()
            with contextlib.suppress(OSError):
                await self._loop.connect_accepted_socket(self._new, connection)


def accept_eagerly() -> None:
    """For the server that Serve is about to start on this loop. Serve has no hook for that."""
    loop = asyncio.get_running_loop()
    usual = loop.create_server

    async def create_server(new: NewProtocol, *address: Any, **options: Any) -> object:
        # A slow TLS handshake would hold up the connections behind it.
        if options.get("sock") and not options.get("ssl"):
            return Listener(new, options["sock"])
        return await usual(new, *address, **options)

    loop.create_server = create_server  # type: ignore[assignment]
