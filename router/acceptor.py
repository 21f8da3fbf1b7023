"""Accepts connections as fast as they come, which uvloop's own server does not.

That takes one connection in each turn of the loop. A burst then waits for seconds behind running
streams, and Linux resets some of the connections that do not fit in its queue.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import deque
from collections.abc import Callable

BACKLOG = 65_535  # the kernel lowers this to its own limit
OPENED_AT_ONCE = 64  # connections in one turn of the loop, so that running streams get their turn
OUT_OF_FILES_PAUSE = 0.1

ProtocolFactory = Callable[[], asyncio.Protocol]


class Acceptor:
    """Accepts every waiting connection at once, and then opens some in each turn of the loop.

    The class has as much of `asyncio.Server` as uvicorn uses.
    """

    def __init__(
        self,
        factory: ProtocolFactory,
        sock: socket.socket,
        tls: ssl.SSLContext | None = None,
        out_of_files_pause: float = OUT_OF_FILES_PAUSE,
    ) -> None:
        self._factory = factory
        self._sock = sock
        self._tls = tls
        self._out_of_files_pause = out_of_files_pause
        self._loop = asyncio.get_running_loop()
        self._accepted: deque[socket.socket] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each connection inherits it
        sock.listen(BACKLOG)
        self._watch_socket()

    def close(self) -> None:
        """Accept no more connections. Those that have been accepted are still opened."""
        self._loop.remove_reader(self._sock.fileno())
        if self._pause:
            self._pause.cancel()

    async def wait_closed(self) -> None:
        while self._opening:
            await asyncio.wait(self._opening)

    def _watch_socket(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept_all)

    def _accept_all(self) -> None:
        is_opening = bool(self._accepted)
        try:
            while True:
                self._accepted.append(self._sock.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:  # out of files: the socket stays readable, so watching it would spin
            self._loop.remove_reader(self._sock.fileno())
            self._pause = self._loop.call_later(self._out_of_files_pause, self._watch_socket)
        if not is_opening:
            self._open_some()

    def _open_some(self) -> None:
        for _ in range(min(len(self._accepted), OPENED_AT_ONCE)):
            task = self._loop.create_task(self._open(self._accepted.popleft()))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
        if self._accepted:
            self._loop.call_soon(self._open_some)

    async def _open(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(self._factory, connection, ssl=self._tls)
