"""An HTTP/1.1 client that does only what talking to an engine takes. Every token passes through it.

The parser is httptools'. What one read brings is handed on in one piece. If it can be dealt with
there and then, no task wakes for it.
"""

import asyncio
import functools
import ssl
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self, cast

import httptools
from yarl import URL

CONNECT_TIMEOUT = 10.0
KEEP_ALIVE = 2.0  # under vLLM's 5 s, so that it never closes a connection under a request
UNREAD_LIMIT = 2**16  # bytes; beyond this, a slow reader holds the engine's socket back
READ_LIMIT = 2**26  # bytes, of an answer to one of our own questions


class HttpError(Exception):
    """The connection failed, or what came over it was not HTTP."""


class NoConnection(HttpError):
    pass


class TooLong(HttpError):
    pass


@dataclass(frozen=True)
class _Origin:
    host: str
    port: int
    secure: bool
    prefix: str
    authority: str


@functools.lru_cache(maxsize=4096)
def _origin(base_url: str) -> _Origin:
    url = URL(base_url)
    host, port, authority = url.raw_host or "", url.port or 0, url.host_port_subcomponent or ""
    return _Origin(host, port, url.scheme == "https", url.raw_path.rstrip("/"), authority)


class Session:
    """No cap on connections: all waiting belongs in our queues."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, dict[_Connection, None]] = defaultdict(dict)
        self._closed = False

    async def request(
        self, method: str, base_url: str, path: str, headers: Mapping[str, str], body: bytes = b""
    ) -> "Response":
        """Returns once the headers have come. Use the response in a `with`."""
        origin = _origin(base_url)
        head = _head(method, origin, path, headers, len(body))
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
        self._closed = True
        for connection in [each for idle in self._idle.values() for each in idle]:
            connection.close()

    def keep(self, connection: "_Connection") -> None:
        if self._closed:
            connection.close()
        else:
            self._idle[connection.base_url][connection] = None

    def forget(self, connection: "_Connection") -> None:
        idle = self._idle[connection.base_url]
        idle.pop(connection, None)
        if not idle:
            del self._idle[connection.base_url]

    def _take_idle(self, base_url: str) -> "_Connection | None":
        idle = self._idle.get(base_url)
        while idle:
            if not (connection := idle.popitem()[0]).transport.is_closing():
                return connection
        return None

    async def _connect(self, base_url: str, origin: _Origin) -> "_Connection":
        connect = asyncio.get_running_loop().create_connection
        tls = _tls() if origin.secure else None
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                factory = functools.partial(_Connection, self, base_url)
                return (await connect(factory, origin.host, origin.port, ssl=tls))[1]
        except OSError as error:
            why = str(error) or type(error).__name__
            raise NoConnection(f"cannot connect to {origin.host}:{origin.port}: {why}") from error


_tls = functools.cache(ssl.create_default_context)


def _head(method: str, origin: _Origin, path: str, headers: Mapping[str, str], size: int) -> bytes:
    lines = [f"{method} {origin.prefix}{path} HTTP/1.1", f"host: {origin.authority}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    if method == "POST":
        lines.append(f"content-length: {size}")
    if not "".join(lines).isprintable():
        raise HttpError("a header has a control character")
    return "\r\n".join([*lines, "\r\n"]).encode()


class Response:
    """Leaving its `with` early closes the connection, which is what makes an engine abort."""

    def __init__(self, connection: "_Connection") -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.complete = False
        self.reusable = False
        self.error: HttpError | None = None
        self.unread = 0
        self.waiter: asyncio.Future[None] | None = None
        # While the reader waits, it is given what comes, and says whether the reader may sleep on.
        self.stand_in: Callable[[bytes], bool] | None = None
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.parser = httptools.HttpResponseParser(self)
        self._connection = connection
        self._loop = connection.loop
        self._unwanted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stand_in = None
        if self.complete or self._unwanted:
            self._connection.release()
        else:
            self._connection.close()

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def skip_rest(self) -> None:
        """The answer is whole, so the connection may see its end by itself, and be used again."""
        self._unwanted = True

    def take(self) -> bytes:
        """All that has come since the last time."""
        data = b"".join(self.pieces)
        self.pieces.clear()
        if self.unread > UNREAD_LIMIT and not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()
        self.unread = 0
        return data

    def more(self) -> asyncio.Future[None]:
        """Done when something has happened. Not for a response that is complete."""
        if self.error:
            raise self.error
        self.waiter = self._loop.create_future()
        return self.waiter

    async def read(self, limit: float = READ_LIMIT) -> bytes:
        parts, size = [self.take()], 0
        while (size := size + len(parts[-1])) <= limit:
            if self.complete:
                return b"".join(parts)
            await self.more()
            parts.append(self.take())
        parts.clear()  # the traceback would keep them
        raise TooLong(f"the answer is over {limit} bytes")

    def on_message_begin(self) -> None:
        if self.complete:
            raise HttpError("a second response")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or it is a trailer
            self.headers[name.decode("latin-1").lower()] = value.decode(errors="replace")

    def on_headers_complete(self) -> None:
        if not 100 <= (status := self.parser.get_status_code()) < 600:
            raise HttpError("no such status")
        if status >= 200:  # the others only announce one
            self.status = status

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
        self.reusable = self.complete and self.parser.should_keep_alive()

    def dealt_with(self) -> bool:
        waiter, pieces = self.waiter, self.pieces
        if not (self.stand_in and waiter) or waiter.done() or self.complete:
            return False
        data = b"".join(pieces)
        pieces.clear()
        try:
            return self.stand_in(data)
        except Exception as error:  # the reader's, not the connection's
            waiter.set_exception(error)
            return False

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def cut(self, why: str, cleanly: bool = False) -> None:
        """A body of no stated length ends with its connection."""
        sized = "content-length" in self.headers or "transfer-encoding" in self.headers
        self.complete |= cleanly and bool(self.status) and not sized
        self.error, self.reusable = self.error or HttpError(why), False
        self.wake()


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, session: Session, base_url: str) -> None:
        self.base_url = base_url
        self.loop = asyncio.get_running_loop()
        self._session = session
        self._response: Response | None = None
        self._expiry: asyncio.TimerHandle | None = None  # set while nobody uses it

    def send(self, head: bytes, body: bytes) -> Response:
        self._cancel_expiry()
        response = self._response = Response(self)
        if self.transport.is_closing():
            response.cut("the connection was closed")
        else:
            self.transport.writelines((head, body) if body else (head,))
        return response

    def release(self) -> None:
        if self._response and not self.transport.is_closing():
            self._expiry = self.loop.call_later(KEEP_ALIVE, self.close)
            self._keep_if_complete(self._response)

    def close(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not (response := self._response):
            return self.close()
        try:
            response.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            response.cut("the answer was not HTTP")
            return self.close()
        if response.dealt_with():
            return None
        response.wake()
        response.unread += len(data)
        if self._expiry:
            self._keep_if_complete(response)
        elif response.unread > UNREAD_LIMIT and response.status:
            self.transport.pause_reading()
        elif response.unread > UNREAD_LIMIT:
            response.cut("its headers are too long")
            self.close()
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self._cancel_expiry()
        self._session.forget(self)
        if self._response:
            self._response.cut(str(error or "the connection was closed"), cleanly=not error)
            self._let_go(self._response)

    def _keep_if_complete(self, response: Response) -> None:
        response.take()
        if response.reusable and not self.transport.get_write_buffer_size():
            self._let_go(response)
            self._session.keep(self)
        elif response.complete:
            self.close()

    def _let_go(self, response: Response) -> None:
        """It and its parser refer to each other, which would leave work for the collector."""
        del response.parser
        self._response = None

    def _cancel_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
