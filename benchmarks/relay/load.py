"""The load generator's HTTP client.

To save CPU while a load runs, it only notes which bytes came when. They are checked afterwards.
"""

import asyncio
import contextlib
import functools
import itertools
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import cast

import httptools

from benchmarks.relay.answers import DONE, text_of

# The sizes of prompts, in bytes.
SMALL = 1_000
LARGE = 400_000

_REQUEST = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n%b"
)
_OPENING = (
    b'{"model":"%b","stream":true,"max_tokens":%d,"user":"%b",'
    b'"messages":[{"role":"user","content":"%016x'
)
_CONTENT = re.compile(rb'"content": ?"( [^"]*)"')
_SERIAL = itertools.count(time.time_ns())


@functools.cache
def _rest_of_body(size: int, messages: int) -> bytes:
    """Return the end of a request's body: `size` bytes of prose, with a real prompt's escapes."""
    line = b'The \\"quick\\" brown fox jumps over the lazy dog, and then runs on to the river.\\n'
    each = size // messages
    texts = [(line * (each // len(line))).ljust(each)] * messages
    return b'"},{"role":"user","content":"'.join(texts) + b'"}]}'


@dataclass(slots=True)
class Exchange:
    """One streamed chat request, and the answer that it got."""

    max_tokens: int = 1
    pace: str = "0"  # see answers.py
    prompt_bytes: int = SMALL
    model: str = "chat"
    until_stopped: bool = False  # it is ended by another request, so its length is not known
    messages: int = 1  # among which the prompt is divided
    # The rest is filled in as the answer comes: each part of the body, and when it came.
    sent_at: float = 0.0
    status: int = 0
    ended: bool = False
    times: list[float] = field(default_factory=list)
    parts: list[bytes] = field(default_factory=list)

    def request(self) -> tuple[bytes, bytes]:
        """Return the request's bytes, in two parts.

        No two prompts begin alike, so a prefix cache saves no router any work.
        """
        fields = self.model.encode(), self.max_tokens, self.pace.encode(), next(_SERIAL)
        opening = _OPENING % fields
        rest = _rest_of_body(self.prompt_bytes, self.messages)
        return _REQUEST % (len(opening) + len(rest), opening), rest

    def fault(self) -> str | None:
        """Return what went wrong, or None if every token came in order and the stream ended."""
        if self.status not in (0, 200):
            return f"status {self.status}"
        if not self.ended:
            return "unfinished"
        body = b"".join(self.parts)
        words = _CONTENT.findall(body)
        tokens = len(words) if self.until_stopped else self.max_tokens
        return None if body.endswith(DONE) and b"".join(words) == text_of(tokens) else "not whole"

    def token_times(self) -> list[float]:
        """Return the time at which each token's event was complete."""
        times = []
        pending = b""
        for at, part in zip(self.times, self.parts, strict=True):
            events, _, pending = (pending + part).rpartition(b"\n\n")
            times += [at] * len(_CONTENT.findall(events))
        return times


class Connection(asyncio.Protocol):
    """An HTTP connection that carries one exchange at a time."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._exchange = Exchange()
        self._over = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    async def carry(self, exchange: Exchange) -> None:
        """Send an exchange's request, and wait until its answer or the connection ends."""
        self._exchange = exchange
        self._over.clear()
        request = exchange.request()
        exchange.sent_at = time.perf_counter()
        self._transport.writelines(request)
        await self._over.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._over.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self._exchange.status = self._parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self._exchange.times.append(time.perf_counter())
        self._exchange.parts.append(part)

    def on_message_complete(self) -> None:
        self._exchange.ended = True
        self._over.set()


@contextlib.asynccontextmanager
async def connected(port: int) -> AsyncIterator[Connection]:
    loop = asyncio.get_running_loop()
    transport, connection = await loop.create_connection(Connection, "127.0.0.1", port)
    try:
        yield connection
    finally:
        transport.abort()


async def send(port: int, exchange: Exchange, delay: float = 0) -> Exchange:
    """Carry an exchange on a connection of its own. A failure shows in its `fault`."""
    await asyncio.sleep(delay)
    with contextlib.suppress(OSError):
        async with connected(port) as connection:
            if connection.is_open:
                await connection.carry(exchange)
    return exchange
