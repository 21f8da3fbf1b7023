"""One client's HTTP/1.1 connection, and the ASGI calls by which each of its requests is answered.

It is used in place of uvicorn's, which bounds neither the size of a request's head nor the time for
which a client may stall, and which takes more CPU and memory. httptools does the parsing.
"""

import asyncio
import contextlib
from http import HTTPStatus
from typing import Protocol, cast
from urllib.parse import unquote

import httptools
from starlette.types import Message, Scope

from router.clock import now
from router.config.bounds import Bounds
from router.errors import ApiError
from router.request.caller import REQUEST_ID_HEADER, normalise_id

MAX_HEADERS = 1024
MAX_BEING_REFUSED = (
    100  # connections past the server's limit that are told so; more are just closed
)
MAX_UNREAD_BYTES = 2**16  # of a body; beyond this the socket is not read until the app takes them
# A connection is not reused past this age in seconds, so that a new gateway gets its share.
MAX_AGE = 60.0
# Many clients read a refusal only once they have sent all. At this pace they are not idle.
MIN_DISCARDED_PER_SECOND = 2**16

WRITE_NOW = "sluice.write_now"  # the key of `Exchange.write_now` in a request's scope

_HEAD_FRAMING_BYTES = 2**13  # the colons and line ends, which `maxHeaderBytes` does not count
_REQUEST_ID = REQUEST_ID_HEADER.encode()
_ASGI = {"version": "3.0", "spec_version": "2.3"}
_DISCONNECT = {"type": "http.disconnect"}
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_LAST_CHUNK = b"0\r\n\r\n"


class Server(Protocol):
    """What a connection needs of the server that accepted it."""

    connections: set["Connection"]
    retiring: bool  # whether each response is to be its connection's last
    date: bytes
    max_connections: float

    @property
    def bounds(self) -> Bounds: ...

    def answer(self, exchange: "Exchange") -> None: ...


class Exchange:
    """One request and its response. `receive` and `send` are ASGI's."""

    __slots__ = (
        "_chunked",
        "_connection",
        "_expects_continue",
        "_has_body",
        "_head",
        "_pieces",
        "_reader",
        "_request_id",
        "all_read",
        "all_received",
        "ended",
        "keep_alive",
        "scope",
        "started",
        "unread",
    )

    def __init__(self, connection: "Connection", scope: Scope, keep_alive: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.all_received = False  # whether the whole body has come
        self.all_read = False  # whether the app has taken it too
        self.unread = 0
        self.started = False
        self.ended = False  # whether the response is over, or the client has gone
        self._connection = connection
        self._pieces: list[bytes] = []
        self._reader: asyncio.Future[Message] | None = None
        self._head = b""  # of the response, which goes out in one write with the first of its body
        self._chunked = False
        self._has_body = scope["method"] != "HEAD"
        scope[WRITE_NOW] = self.write_now
        headers = dict(scope["headers"])
        self._expects_continue = headers.get(b"expect", b"").lower() == b"100-continue"
        self._request_id = headers.get(_REQUEST_ID, b"")
        if not self._request_id:
            self._request_id = normalise_id(None).encode()
            scope["headers"].append((_REQUEST_ID, self._request_id))

    def receive(self) -> asyncio.Future[Message]:
        """Return the next message as a future, so that a wait for a disconnect takes no task."""
        if self._expects_continue and not (self.started or self.ended):
            self._expects_continue = False
            self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._reader = reader = self._connection.loop.create_future()
        self.wake_reader()
        return reader

    async def send(self, message: Message) -> None:
        """Send a part of the response. This may wait for a slow client first, but never after."""
        connection = self._connection
        if connection.writable:
            await connection.writable.wait()
        if self.ended:
            return
        if not self.started:
            self._start(message["status"], message.get("headers", ()))
            return
        data = message.get("body", b"") if self._has_body else b""
        if self._chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if self._head:
            data, self._head = self._head + data, b""
        if message.get("more_body"):
            connection.write(data)
        else:
            connection.write(data + _LAST_CHUNK if self._chunked else data)
            connection.finish(self)

    def write_now(self, data: bytes) -> bool:
        """Send more of a stream, if it is under way and its client keeps up. Return whether so."""
        connection = self._connection
        transport = connection.transport
        if not (self._chunked and data) or self._head or self.ended:
            return False
        if connection.writable or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    async def fail(self, error: ApiError) -> None:
        """Answer with an error. If a response has begun, cut it short, which its client can see."""
        if not self.started:
            headers = error.headers | {"content-length": str(len(error.body))}
            self._start(error.status, [(k.encode(), v.encode()) for k, v in headers.items()])
            await self.send({"body": error.body})
        elif not self.ended:
            self.keep_alive = False
            self._connection.finish(self)

    def add_piece(self, piece: bytes) -> None:
        if not self.ended:  # a refused body is discarded, so that its client can still read why
            self._pieces.append(piece)
            self.unread += len(piece)

    def end(self) -> None:
        self.ended = True
        self.scope.pop(WRITE_NOW, None)  # or the two would refer to each other
        self._pieces.clear()
        self.unread = 0
        self.wake_reader()

    def wake_reader(self) -> None:
        """Give a waiting `receive` its message, if there is one."""
        reader = self._reader
        if not reader or reader.done():
            return
        if self.ended:
            reader.set_result(_DISCONNECT)
        elif self._pieces or (self.all_received and not self.all_read):
            body = b"".join(self._pieces)
            self._pieces.clear()
            self.unread = 0
            self.all_read = self.all_received
            self._reader = None
            reader.set_result(
                {"type": "http.request", "body": body, "more_body": not self.all_read}
            )
            self._connection.adjust_reading()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        connection = self._connection
        named = dict(headers)
        lines = [b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b""))]
        lines += [b"%b: %b" % (name, value) for name, value in headers if name != b"connection"]
        lines += [b"date: " + connection.server.date, b"x-request-id: %b" % self._request_id]
        has_body = self._has_body and status not in (204, 304)
        is_unsized = has_body and b"content-length" not in named
        # An older client reads until the connection closes.
        if chunked := is_unsized and self.scope["http_version"] == "1.1":
            lines.append(b"transfer-encoding: chunked")
        # A client that was not told to continue may or may not send its body.
        unsure = self._expects_continue and not self.all_received
        if unsure or named.get(b"connection") == b"close" or not connection.is_reusable:
            self.keep_alive = False
        if not self.keep_alive:
            lines.append(b"connection: close")
        head = b"\r\n".join([*lines, b"\r\n"])
        if not head.count(b"\n") == head.count(b"\r") == len(lines) + 1:
            raise ValueError("a header of the response has a line break")
        self._head, self._has_body, self._chunked = head, has_body, chunked
        self.started = True


class _HeadTooLarge(Exception):
    """A request has too many headers."""


class Connection(asyncio.Protocol):
    """Parses a client's requests, and has the server answer them one at a time."""

    __slots__ = (
        "_closing",
        "_exchanges",
        "_headers",
        "_idle_since",
        "_incoming",
        "_opened_at",
        "_parser",
        "_paused",
        "_unparsed",
        "_unsent",
        "_url",
        "loop",
        "server",
        "transport",
        "writable",
    )

    def __init__(self, server: Server) -> None:
        self.server = server
        self.loop = asyncio.get_running_loop()
        self.writable: asyncio.Event | None = None  # while the client is behind
        self._parser = self._new_parser()
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._unparsed = 0  # bytes that have come since the last head or piece of a body
        self._incoming: Exchange | None = None  # the request whose body is coming
        self._exchanges: list[Exchange] = []  # the first is being answered, and the rest wait
        self._paused = False
        self._closing = False  # whether it has sent its last response
        self._unsent = 0  # at the last `close_if_idle`
        self._opened_at = self._idle_since = now()

    # For the server and its exchanges.

    @property
    def is_reusable(self) -> bool:
        return not self.server.retiring and now() < self._opened_at + MAX_AGE

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def finish(self, exchange: Exchange) -> None:
        """End an exchange, and go on to the next request or close."""
        exchange.end()
        self._idle_since = now()
        if not exchange.keep_alive:
            self._close(gently=not exchange.all_received)
            return
        self._exchanges.remove(exchange)
        if self._exchanges:
            self.server.answer(self._exchanges[0])
        self.adjust_reading()

    def adjust_reading(self) -> None:
        """Read the socket unless a body or a further request is waiting to be taken."""
        incoming = self._incoming
        pause = len(self._exchanges) > 1 or bool(incoming and incoming.unread > MAX_UNREAD_BYTES)
        if pause != self._paused and not self.transport.is_closing():
            self._paused = pause
            (self.transport.pause_reading if pause else self.transport.resume_reading)()

    def close_if_idle(self, timeout: float) -> None:
        """Close if no request has come for `timeout`, or if the client has long read nothing."""
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent:
            self._unsent, self._idle_since = unsent, now()
            return
        if unsent:  # twice, so that a stream's own timeout comes first and can say why
            timeout = 2 * self.server.bounds.send_timeout
        if (unsent or not self._exchanges) and now() >= self._idle_since + timeout:
            self.abort()

    def abort(self) -> None:
        self.transport.abort()

    # For the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(self)
        excess = len(self.server.connections) - self.server.max_connections
        if excess > MAX_BEING_REFUSED:
            self.abort()
        elif excess > 0:
            message = "The gateway has as many connections as its open-file limit allows."
            self._refuse(ApiError.of(503, "too_many_connections", message))

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self._end_exchanges()
        self.resume_writing()
        del self._parser  # the two refer to each other, which would leave work for the collector

    def pause_writing(self) -> None:
        self.writable = asyncio.Event()

    def resume_writing(self) -> None:
        writable, self.writable = self.writable, None
        if writable:
            writable.set()

    def data_received(self, data: bytes) -> None:
        if self._closing or (self._incoming and self._incoming.ended):
            self._idle_since = min(now(), self._idle_since + len(data) / MIN_DISCARDED_PER_SECOND)
        if self._closing:
            return
        self._unparsed += len(data)
        bounds = self.server.bounds
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, _HeadTooLarge):
                message = f"The request has over {MAX_HEADERS:,} headers."
                self._refuse(ApiError.of(431, "headers_too_large", message))
            else:
                self._refuse(ApiError.bad_request("The request is not valid HTTP/1.1."))
        else:
            if self._unparsed > bounds.max_header_bytes + _HEAD_FRAMING_BYTES:
                self._refuse(bounds.error_for("maxHeaderBytes"))
        if self._exchanges:
            self._exchanges[0].wake_reader()
        self.adjust_reading()

    # For the parser.

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self._headers) >= MAX_HEADERS:
            raise _HeadTooLarge
        if not self._incoming:  # otherwise it is a trailer
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        url = httptools.parse_url(self._url)
        version = parser.get_http_version()
        scope = {
            "type": "http",
            "asgi": _ASGI,
            "http_version": version,
            "method": parser.get_method().decode(),
            "path": unquote((url.path or b"/").decode()),
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        self._url, self._headers, self._unparsed = b"", [], 0
        self._incoming = Exchange(self, scope, version == "1.1" and parser.should_keep_alive())
        self._exchanges.append(self._incoming)
        if len(self._exchanges) == 1:
            self.server.answer(self._incoming)

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        if self._incoming:
            self._incoming.add_piece(piece)

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.all_received = True
            self._incoming = None

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # What follows a connection's last request is dropped, and does not spoil that request.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _parse(self, data: bytes) -> None:
        """Feed the parser, and ignore an offer to change protocol, such as Java's client makes.

        The parser stops at such a request's body, so a new one is given it without the offer.
        """
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url)]
            lines += [b"%b: %b" % pair for pair in self._headers if pair[0] != b"upgrade"]
            self._url, self._headers = b"", []
            self._parser = self._new_parser()
            self._parser.feed_data(b"\r\n".join([*lines, b"", data[upgrade.args[0] :]]))

    def _refuse(self, error: ApiError) -> None:
        """Close a connection that cannot be parsed further, and say why if no answer has begun."""
        if not any(exchange.started for exchange in self._exchanges):
            self.write(
                b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b"
                % (error.status, _PHRASES[error.status], len(error.body), error.body)
            )
        self._close(gently=True)

    def _close(self, gently: bool) -> None:
        """Close once all is sent. Do it gently if the client may still be sending.

        What it sends is then discarded until it closes too, since a reset could lose the response.
        """
        self._closing = True
        self._end_exchanges()
        if self.transport.is_closing():
            return
        if not gently:
            self.transport.close()
        elif self.transport.can_write_eof():
            with contextlib.suppress(OSError):
                self.transport.write_eof()
        self.adjust_reading()

    def _end_exchanges(self) -> None:
        for exchange in self._exchanges:
            exchange.end()
        self._exchanges.clear()
        self._incoming = None
