"""One connection between a gateway and the Router: a password each way, then batches."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
from msgspec import Raw
from starlette.types import ASGIApp, Scope, Send
from starlette.types import Message as AsgiMessage

from router.control.interface import Notice, RequestNews
from router.flow.events import Arrival, Dispatch, Message, RecoveredRequest, Reject, Revoke
from router.request.record import RequestRecord
from router.timings import DEFAULT_TIMINGS, Timings

# A gateway and the Router exchange the flow core's events and commands, the notices of `interface`,
# and the messages below. Neither bodies nor tokens are among them.
#
#     Router:   Setup, Resync                            Dispatch                 Kept
#     gateway:     Confirmed, Opened..., Present, Opened          Progressed..., Closed
#
# A gateway reports its open requests only in answer to a `Resync`. One comes on each new
# connection, and again after the Router has given up on a silent gateway.


class Opened(Message, frozen=True):
    """A request that the Router does not have yet, with a record to bill should the gateway die."""

    event: Arrival | RecoveredRequest
    record: RequestRecord


class Closed(Message, frozen=True):
    """A request has ended with this record."""

    record: RequestRecord


class Present(Message, frozen=True):
    """The gateway has reported every open request, in answer to a `Resync`."""

    pid: int


class Confirmed(Message, frozen=True):
    """The `Setup` with this serial is in force."""

    serial: int


class Question(Message, frozen=True):
    """An HTTP request for one of the Router's own routes."""

    id: int
    scope: dict[str, Any]
    body: bytes


class Setup(Message, frozen=True):
    serial: int
    # The admin token, the config and the backends. Pickled, since a config holds users' policies.
    contents: bytes


class Resync(Message, frozen=True):
    pass


class Revoked(Message, frozen=True):
    command: Revoke
    lost: list[str]  # those of the attempt's engines that have hung or stopped


class Kept(Message, frozen=True):
    """This many more records have been taken, and need not be offered to the next Router."""

    records: int


class Answer(Message, frozen=True):
    id: int
    events: list[dict[str, Any]]  # ASGI's


Up = Opened | RequestNews | Closed | Notice | Present | Confirmed | Question
Down = Setup | Resync | Dispatch | Reject | Revoked | Kept | Answer


logger = logging.getLogger("sluice")

HOST = "127.0.0.1"

_LENGTH_BYTES = 4
_encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # for the array of prefix hashes
_split = msgspec.msgpack.Decoder(list[Raw]).decode


@dataclass(frozen=True)
class RouterAddress:
    """The way to one Router. It is given out only through Ray."""

    port: int
    gateways_password: bytes = field(repr=False)
    routers_password: bytes = field(repr=False)


class Wire(asyncio.Protocol):
    """What is sent in one turn of the event loop goes out in one write."""

    def __init__(
        self,
        expected: bytes,
        decode: Callable[[Raw], Any],
        on_message: Callable[[Any], None],
        on_trusted: Callable[[], None] = lambda: None,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        self._timings = timings
        self.trusted = False
        # Counted in our own beats, so that a pause of this process is not blamed on the other.
        self.silent_beats = 0
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._expected, self._decode = expected, decode
        self._on_message, self._on_trusted = on_message, on_trusted
        self._inbox = bytearray()
        self._outbox: list[Raw] = []
        self._flush_due = False
        self._transport: asyncio.Transport | None = None

    @property
    def silent(self) -> bool:
        return self.silent_beats >= self._timings.silent_heartbeats

    def greet(self, password: bytes) -> None:
        if self._transport:
            self._transport.write(password)

    def send(self, message: Message) -> None:
        self._outbox.append(Raw(_encode(message)))
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def send_later(self, message: Message) -> None:
        """With the next message or beat."""
        self._outbox.append(Raw(_encode(message)))

    def beat(self) -> None:
        self.silent_beats += 1
        self._flush()
        if self.silent and not self.trusted:
            self.abort()

    def close(self) -> None:
        self._flush()
        if self._transport:
            self._transport.close()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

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
        self.silent_beats = 0
        while inbox:
            end = _LENGTH_BYTES + int.from_bytes(inbox[:_LENGTH_BYTES])
            if len(inbox) < end:
                return
            batch = _split(inbox[_LENGTH_BYTES:end])
            del inbox[:end]
            for message in batch:
                try:
                    self._on_message(self._decode(message))
                except Exception:  # as in one process, it must not take other requests with it
                    logger.exception("A message between a gateway and the Router failed")

    def _check_password(self) -> bool:
        if len(self._inbox) < (size := len(self._expected)):
            return False
        self.trusted = secrets.compare_digest(self._inbox[:size], self._expected)
        del self._inbox[:size]
        if self.trusted:
            self._on_trusted()
        else:
            self.abort()
        return self.trusted

    def _flush(self) -> None:
        batch, self._outbox, self._flush_due = _encode(self._outbox), [], False
        if self.trusted and self._transport and not self._transport.is_closing():
            self._transport.write(len(batch).to_bytes(_LENGTH_BYTES) + batch)


# MERGED tunnel:
# MERGED Carries a request for one of the Router's own routes there, and the answer back.


Event = dict[str, Any]
Ask = Callable[[dict[str, Any], bytes], Awaitable[list[Event]]]

_CARRIED = ("type", "method", "path", "root_path", "query_string", "headers")


async def forward(ask: Ask, scope: Scope, body: bytes, send: Send) -> None:
    for event in await ask({key: scope[key] for key in _CARRIED if key in scope}, body):
        await send(event)


async def answer(app: ASGIApp, question: Question) -> Answer:
    unread: list[AsgiMessage] = [{"type": "http.request", "body": question.body}]
    events: list[Event] = []

    async def receive() -> AsgiMessage:
        return unread.pop() if unread else await asyncio.Future()

    async def send(event: AsgiMessage) -> None:
        events.append(dict(event))

    try:
        await app(question.scope, receive, send)
    except Exception:  # it has answered 500 by now
        logger.exception("%s failed", question.scope["path"])
    return Answer(question.id, events)
