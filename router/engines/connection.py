"""A small HTTP/1.1 client for talking to engines. Every token passes through it.

It is used in place of aiohttp because it takes clearly less CPU, for a token and for a request.
docs/benchmarks.md has the figures, and `python -m benchmarks.http_client` measures them.

httptools does the parsing. A reader can take a body in a callback (`Response.on_piece`), so that no
task has to wake for a token. The callbacks run together, once every socket that is ready has been
read: with no system calls between them, they take a third less time.
"""

import asyncio
import functools
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Self, cast

import httptools
from yarl import URL

from router.clock import now

CONNECT_TIMEOUT = 10.0
KEEP_ALIVE = 2.0  # under vLLM's 5 s, so that vLLM never closes a connection under a request
MAX_UNREAD_BYTES = 2**16  # beyond this the socket is not read, so a slow reader slows the engine
PIECES_IN_A_TURN = 2048  # that callbacks are given before the loop runs its timers and tasks
JOINED_APART_BYTES = 2**21  # a larger body is put together off the event loop
MAX_READ_BYTES = 2**26  # of an answer to one of the router's own requests, such as a probe


class HttpError(Exception):
    """The connection failed, or what came over it was not HTTP."""


class NoConnection(HttpError):
    """No connection could be opened, so the engine never saw the request."""


class TooLong(HttpError):
    """An answer is longer than its reader allows."""


class HeadersTooLong(TooLong):
    """An answer's headers are over `MAX_UNREAD_BYTES`."""


class Session:
    """Sends requests, and keeps idle connections for reuse.

    The number of connections has no cap, because all waiting belongs in the router's queues.
    """

    def __init__(
        self, connect_timeout: float = CONNECT_TIMEOUT, keep_alive: float = KEEP_ALIVE
    ) -> None:
        self.keep_alive = keep_alive  # seconds for which an idle connection stays open
        self._arrived: dict[Response, None] = {}  # those with a piece for their callback
        self._connect_timeout = connect_timeout
        self._idle: defaultdict[str, dict[Connection, None]] = defaultdict(dict)  # by base URL
        self._closed = False

    async def request(
        self, method: str, base_url: str, path: str, headers: Mapping[str, str], body: bytes = b""
    ) -> "Response":
        """Send a request, and return the response once its headers have come. Use it in `with`."""
        origin = _parse_origin(base_url)
        head = _request_head(method, origin, path, headers, len(body))
        connection = self._take_idle(base_url) or await self._connect(base_url, origin)
        response = connection.send(head, body)
        del body  # a large prompt need not be held twice for as long as its prefill takes
        try:
            while not response.status:
                await response.more()
        except BaseException:
            connection.close()
            raise
        return response

    async def close(self) -> None:
        """Close the idle connections now, and each of the others when its response ends."""
        self._closed = True
        for connection in [each for idle in self._idle.values() for each in idle]:
            connection.close()

    def add_idle(self, connection: "Connection") -> None:
        if self._closed:
            connection.close()
        else:
            self._idle[connection.base_url][connection] = None

    def remove_idle(self, connection: "Connection") -> None:
        idle = self._idle[connection.base_url]
        idle.pop(connection, None)
        if not idle:
            del self._idle[connection.base_url]

    def call_back_soon(self, response: "Response") -> None:
        """Have a response's callback given what has come, in one piece, in the loop's next turn."""
        if not self._arrived:
            asyncio.get_running_loop().call_soon(self._call_back)
        self._arrived[response] = None

    def _call_back(self) -> None:
        """Run the callbacks. An overloaded gateway must still send heartbeats, so some may wait."""
        arrived, self._arrived = list(self._arrived), {}
        for response in arrived[PIECES_IN_A_TURN:]:
            self.call_back_soon(response)
        for response in arrived[:PIECES_IN_A_TURN]:
            response.call_back()

    def _take_idle(self, base_url: str) -> "Connection | None":
        idle = self._idle.get(base_url)
        while idle:
            connection, _ = idle.popitem()
            if not connection.transport.is_closing():
                return connection
        return None

    async def _connect(self, base_url: str, origin: "_Origin") -> "Connection":
        connect = asyncio.get_running_loop().create_connection
        factory = functools.partial(Connection, self, base_url)
        tls = _tls_context() if origin.secure else None
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, connection = await connect(factory, origin.host, origin.port, ssl=tls)
                return connection
        except OSError as error:
            why = str(error) or type(error).__name__
            raise NoConnection(f"cannot connect to {origin.host}:{origin.port}: {why}") from error


class Response:
    """An engine's response, whose body may still be arriving.

    Leaving its `with` block before the end closes the connection, which makes the engine abort
    the request.
    """

    def __init__(self, connection: "Connection") -> None:
        self.status = 0  # until the headers have come
        self.headers: dict[str, str] = {}
        self.complete = False  # whether the whole body has come
        self.reusable = False  # whether the connection can carry another request
        self.pieces: list[bytes] = []  # of the body, come and not yet taken
        self.unread = 0  # bytes received since the last `take`
        self.sent_at = now()
        self.received_at = self.sent_at  # of the last piece that woke the reader
        # While the reader awaits `more`, this callback is given each piece of the body that comes.
        # It returns True if it has dealt with the piece, or False to wake the reader.
        self.on_piece: Callable[[bytes], bool] | None = None
        self.on_body = self.pieces.append  # called by the parser
        self.parser = httptools.HttpResponseParser(self)
        self.waiter: asyncio.Future[None] | None = None  # of the reader, while it awaits `more`
        self._connection = connection
        self._loop = connection.loop
        self._error: HttpError | None = None
        self._skipping_rest = False

    # For the reader.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.on_piece = None
        if self.complete or self._skipping_rest:
            self._connection.release()
        else:
            self._connection.close()

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def take(self) -> bytes:
        """Return the part of the body that has come since the last call."""
        data = b"".join(self.pieces)
        self.pieces.clear()
        if self.unread > MAX_UNREAD_BYTES and not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()
        self.unread = 0
        return data

    def more(self) -> asyncio.Future[None]:
        """Return a future that is done when more has come, or the connection has ended.

        Raises HttpError if it has ended already. Do not call this once the response is complete.
        """
        if self._error:
            raise self._error
        self.waiter = self._loop.create_future()
        return self.waiter

    async def read(self, limit: float = MAX_READ_BYTES) -> bytes:
        """Return the whole body, or raise TooLong if it is over `limit` bytes."""
        parts = [self.take()]
        size = len(parts[0])
        while size <= limit:
            if self.complete:
                if size > JOINED_APART_BYTES:  # a join this large lets go of the GIL
                    return await asyncio.to_thread(b"".join, parts)
                return b"".join(parts)
            await self.more()
            parts.append(self.take())
            size += len(parts[-1])
        parts.clear()  # the traceback would keep them
        raise TooLong(f"the answer is over {limit} bytes")

    async def lines(self, limit: int) -> AsyncIterator[bytes]:
        """Yield the body's whole lines as they come. Raise TooLong at one of over `limit` bytes."""
        rest = b""
        while True:
            *lines, rest = (rest + self.take()).split(b"\n")
            if max(map(len, (*lines, rest))) > limit:
                raise TooLong(f"a line is over {limit} bytes")
            for line in lines:
                yield line
            if not self.pieces:
                if self.complete:
                    return
                await self.more()

    def skip_rest(self) -> None:
        """Let the connection discard the rest of the body and be reused, and not be closed.

        This is for a reader that has the whole answer, when only HTTP's own ending is to come.
        """
        self._skipping_rest = True

    # For the parser.

    def on_message_begin(self) -> None:
        if self.complete:
            raise HttpError("a second response")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # otherwise it is a trailer
            self.headers[name.decode("latin-1").lower()] = value.decode(errors="replace")

    def on_headers_complete(self) -> None:
        status = self.parser.get_status_code()
        if not 100 <= status < 600:
            raise HttpError("no such status")
        if status >= 200:  # a 1xx only announces the real response
            self.status = status

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
        self.reusable = self.complete and self.parser.should_keep_alive()

    # For the connection.

    def call_back(self) -> None:
        """Give `on_piece` what has come, unless the reader has been woken and will take it."""
        on_piece, waiter = self.on_piece, self.waiter
        if on_piece and waiter and not waiter.done():
            try:
                if not on_piece(self.take()):
                    self.wake_reader()
            except Exception as error:  # it is the reader's, as the connection is not at fault
                waiter.set_exception(error)

    def wake_reader(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def cut_off(self, error: HttpError, cleanly: bool = False) -> None:
        """Record that nothing more will come, which is an error unless the body is complete.

        A body of no stated length is completed by a clean close of its connection.
        """
        sized = "content-length" in self.headers or "transfer-encoding" in self.headers
        if cleanly and self.status and not sized:
            self.complete = True
        self._error = self._error or error
        self.reusable = False
        self.wake_reader()


class Connection(asyncio.Protocol):
    """One socket to an engine, which carries one request at a time."""

    transport: asyncio.Transport

    def __init__(self, session: Session, base_url: str) -> None:
        self.base_url = base_url
        self.loop = asyncio.get_running_loop()
        self._session = session
        self._response: Response | None = None
        self._idle_timer: asyncio.TimerHandle | None = None  # set while it has no reader

    def send(self, head: bytes, body: bytes) -> Response:
        self._cancel_idle_timer()
        response = self._response = Response(self)
        if self.transport.is_closing():
            response.cut_off(HttpError("the connection was closed"))
        else:
            self.transport.writelines((head, body) if body else (head,))
        return response

    def release(self) -> None:
        """Give the connection back to the session, as soon as its response has ended."""
        if self._response and not self.transport.is_closing():
            self._idle_timer = self.loop.call_later(self._session.keep_alive, self.close)
            self._reuse_if_complete(self._response)

    def close(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        response = self._response
        if not response:  # nothing was asked
            self.close()
            return
        try:
            response.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            response.cut_off(HttpError("the answer was not HTTP"))
            self.close()
            return
        response.unread += len(data)
        if response.on_piece and not response.complete and response.unread <= MAX_UNREAD_BYTES:
            self._session.call_back_soon(response)
            return
        response.received_at = now()
        response.wake_reader()
        if self._idle_timer:  # the reader has skipped the rest
            self._reuse_if_complete(response)
        elif response.unread > MAX_UNREAD_BYTES and response.status:
            self.transport.pause_reading()
        elif response.unread > MAX_UNREAD_BYTES:
            response.cut_off(HeadersTooLong("its headers are too long"))
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._cancel_idle_timer()
        self._session.remove_idle(self)
        if self._response:
            why = str(error or "the connection was closed")
            self._response.cut_off(HttpError(why), cleanly=not error)
            self._detach(self._response)

    def _reuse_if_complete(self, response: Response) -> None:
        response.take()
        if response.reusable and not self.transport.get_write_buffer_size():
            self._detach(response)
            self._session.add_idle(self)
        elif response.complete:
            self.close()

    def _detach(self, response: Response) -> None:
        del response.parser  # the two refer to each other, which would leave work for the collector
        self._response = None

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None


@dataclass(frozen=True)
class _Origin:
    """The parts of an engine's base URL."""

    host: str
    port: int
    secure: bool
    path_prefix: str
    host_header: str


@functools.lru_cache(maxsize=4096)
def _parse_origin(base_url: str) -> _Origin:
    url = URL(base_url)
    return _Origin(
        host=url.raw_host or "",
        port=url.port or 0,
        secure=url.scheme == "https",
        path_prefix=url.raw_path.rstrip("/"),
        host_header=url.host_port_subcomponent or "",
    )


_tls_context = functools.cache(ssl.create_default_context)


def _request_head(
    method: str, origin: _Origin, path: str, headers: Mapping[str, str], body_size: int
) -> bytes:
    lines = [f"{method} {origin.path_prefix}{path} HTTP/1.1", f"host: {origin.host_header}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    if method == "POST":
        lines.append(f"content-length: {body_size}")
    if not "".join(lines).isprintable():
        raise HttpError("a header has a control character")
    return "\r\n".join([*lines, "\r\n"]).encode()
