"""The connection between a gateway and a Router.

Each side first sends a password. After that it sends batches: a length, and then a MessagePack
list of messages. An empty batch is a heartbeat.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
from msgspec import Raw

from router.division import Division
from router.flow.events import Message
from router.timings import DEFAULT_TIMINGS, Timings

logger = logging.getLogger("sluice")

_LENGTH_BYTES = 4
_encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # the hook is for the array of hashes
_split_batch = msgspec.msgpack.Decoder(list[Raw]).decode


@dataclass(frozen=True)
class RouterAddress:
    """Where a Router listens, and the password of each side. Only Ray hands it out."""

    host: str
    port: int
    gateways_password: bytes = field(repr=False)
    routers_password: bytes = field(repr=False)
    division: Division  # the one that it goes by


class Wire(asyncio.Protocol):
    """One end of the connection. What is sent in one turn of the event loop makes one write."""

    def __init__(
        self,
        peers_password: bytes,
        decode: Callable[[Raw], Any],
        on_message: Callable[[Any], None],
        on_trusted: Callable[[], None] = lambda: None,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.trusted = False  # whether the peer has given its password
        self.missed_heartbeats = 0  # how many we have sent since the peer last sent anything
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._peers_password = peers_password
        self._decode = decode
        self._on_message = on_message
        self._on_trusted = on_trusted
        self._timings = timings
        self._inbox = bytearray()
        self._outbox: list[Raw] = []
        self._flush_due = False
        self._transport: asyncio.Transport | None = None

    @property
    def silent(self) -> bool:
        """Whether the peer has sent nothing for so long that it is taken to hang."""
        return self.missed_heartbeats >= self._timings.silent_heartbeats

    def send_password(self, password: bytes) -> None:
        if self._transport:
            self._transport.write(password)

    def send(self, message: Message) -> None:
        """Send a message in the event loop's next turn."""
        self._outbox.append(Raw(_encode(message)))
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def send_later(self, message: Message) -> None:
        """Send a message along with the next `send` or heartbeat, which saves a write."""
        self._outbox.append(Raw(_encode(message)))

    def heartbeat(self) -> None:
        """Send a batch even if it is empty, and drop a peer that has never given its password."""
        self.missed_heartbeats += 1
        self._flush()
        if self.silent and not self.trusted:
            self._abort()

    def close(self) -> None:
        self._flush()
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        if not (self.trusted or self._check_password()):
            return
        self.missed_heartbeats = 0
        while inbox:
            end = _LENGTH_BYTES + int.from_bytes(inbox[:_LENGTH_BYTES])
            if len(inbox) < end:
                return
            batch = _split_batch(inbox[_LENGTH_BYTES:end])
            del inbox[:end]
            for message in batch:
                try:
                    self._on_message(self._decode(message))
                except Exception:  # one request's error must not end the others on this connection
                    logger.exception("A message between a gateway and the Router failed")

    def _check_password(self) -> bool:
        """Return whether the right password has come. A wrong one ends the connection."""
        size = len(self._peers_password)
        if len(self._inbox) < size:
            return False
        self.trusted = secrets.compare_digest(self._inbox[:size], self._peers_password)
        del self._inbox[:size]
        if self.trusted:
            self._on_trusted()
        else:
            self._abort()
        return self.trusted

    def _flush(self) -> None:
        batch = _encode(self._outbox)
        self._outbox = []
        self._flush_due = False
        if self.trusted and self._transport and not self._transport.is_closing():
            self._transport.write(len(batch).to_bytes(_LENGTH_BYTES) + batch)

    def _abort(self) -> None:
        if self._transport:
            self._transport.abort()
