"""What goes out to one client: its answer at whatever pace it reads, and keep-alives meanwhile.

An engine writes on whether or not anyone reads. So the relay never waits for a client, but keeps
what it has not taken, and the request's place is free as soon as the engine is done. Only a backlog
that is over its bounds makes the relay wait, and not for long.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from router.clock import Clock, Timer
from router.config.bounds import Bounds
from router.errors import ApiError
from router.flow.events import Outcome
from router.request.agents import Agent
from router.request.body import Route

KEEP_ALIVE_INTERVAL = 15.0  # balancers commonly cut a connection after 30 or 60 silent seconds
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which every reader of server-sent events skips
ANTHROPIC_KEEP_ALIVE = b'event: ping\ndata: {"type": "ping"}\n\n'
CODEX_KEEP_ALIVE = b'event: keepalive\ndata: {"type": "keepalive"}\n\n'
STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds events back until its buffer is full
}
PIECE_BYTES = 2**16  # of a backlog, in one write; the server copies a write into its own buffer


def keep_alive_for(route: Route, agent: Agent | None) -> bytes:
    """Return what shows a stream's client that it is alive, and is no part of the answer.

    Codex counts only events. OpenAI's own clients must not get one before `response.created`.
    """
    if route is Route.MESSAGES:
        return ANTHROPIC_KEEP_ALIVE
    return CODEX_KEEP_ALIVE if route is Route.RESPONSES and agent is Agent.CODEX else KEEP_ALIVE


class Sink(Protocol):
    """Where an answer goes: an HTTP response, or a handle's caller.

    A method may wait for a slow reader before it sends, but never after. So one that is cancelled
    has sent nothing.

    A sink may also have `write_now(events) -> bool`, a cheaper `write` that may decline.
    """

    async def start(self, headers: dict[str, str]) -> None: ...

    async def write(self, events: bytes) -> None: ...


@dataclass(slots=True)
class Backlogs:
    """The bytes that one gateway keeps for clients that have not read them, and their bounds."""

    size: int = 0
    by_tenant: dict[str, int] = field(default_factory=dict)  # only those that have any
    max_size: int = 256 * 2**20
    max_size_each: int = 32 * 2**20  # about 130,000 tokens of a chat
    patience: float = 5.0  # the seconds in all for which a full backlog may hold up its engine

    def count(self, tenant: str, change: int) -> None:
        self.size += change
        if own := self.by_tenant.pop(tenant, 0) + change:
            self.by_tenant[tenant] = own

    def are_full_for(self, tenant: str) -> bool:
        """Return whether a tenant may keep no more.

        Past `max_size`, one that is within an equal share goes on, up to twice that in all.
        """
        if self.size <= self.max_size:
            return False
        over_share = self.by_tenant.get(tenant, 0) * len(self.by_tenant) > self.max_size
        return over_share or self.size > 2 * self.max_size


class Outbox:
    """Sends one answer to its sink, in order, and without making the writer wait."""

    __slots__ = (
        "_all",
        "_bounds",
        "_head",
        "_patience",
        "_pieces",
        "_sender",
        "_sink",
        "_size",
        "_tenant",
        "_timer",
        "_write_now",
        "active_at",
        "opened",
    )

    def __init__(self, sink: Sink, bounds: Bounds, backlogs: Backlogs, tenant: str) -> None:
        self.opened = False  # once it is, an error can no longer be the response's status
        self.active_at = 0.0  # about when a stream last had bytes; the relay keeps it current
        self._sink = sink
        self._write_now: Callable[[bytes], bool] = getattr(sink, "write_now", None) or _decline
        self._bounds = bounds
        self._all = backlogs
        self._tenant = tenant
        self._patience = backlogs.patience
        self._head: dict[str, str] | None = None  # the headers, while they wait for the client
        self._pieces: list[bytearray] = []  # each of whole events, so that an error can follow
        self._size = 0
        self._sender: asyncio.Task[None] | None = None  # while the client is behind, or is lost
        self._timer: Timer | None = None

    def keep_alive(self, clock: Clock, sign: bytes) -> None:
        """From now on, send a stream's client `sign` whenever it would hear nothing for long."""
        now = clock.now
        if not self._timer:
            self.active_at = now
        elif now >= self.active_at + KEEP_ALIVE_INTERVAL:
            self.active_at = now
            self.open(STREAM_HEADERS)
            self.put(sign)
        due = self.active_at + KEEP_ALIVE_INTERVAL
        self._timer = clock.call_at(due, lambda: self.keep_alive(clock, sign))

    def open(self, headers: dict[str, str]) -> None:
        """Send the status 200 and these headers, unless some have gone out already."""
        if not self.opened:
            self.opened = True
            if not _done_at_once(self._sink.start(headers)):
                self._head = headers
                self._sender = asyncio.create_task(self._catch_up())

    def put(self, events: bytes) -> bool:
        """Send or keep some whole events. Return False if `wait_for_room` must come next."""
        if not self._sender and (
            self._write_now(events) or _done_at_once(self._sink.write(events))
        ):
            return True
        self._sender = self._sender or asyncio.create_task(self._catch_up())
        if self._sender.done():
            return False
        if self._pieces and len(self._pieces[-1]) < PIECE_BYTES:
            self._pieces[-1] += events
        else:
            self._pieces.append(bytearray(events))
        self._count(len(events))
        return not self._is_full

    async def wait_for_room(self) -> None:
        """Wait while the backlog is over its bounds. Raise `ApiError` if the client is too slow."""
        loop = asyncio.get_running_loop()
        while (sender := self._sender) and not sender.done() and self._is_full:
            if self._patience <= 0:
                self._discard()
                message = "The client has fallen too far behind its stream."
                raise ApiError.of(408, Outcome.CANCELLED.value, message)
            since = loop.time()
            await asyncio.wait([sender], timeout=min(self._patience, 0.01))
            self._patience -= loop.time() - since
        if sender and sender.done():
            sender.result()

    async def drain(self) -> None:
        """Wait until the client has taken all. Raise `ApiError` if it stops reading."""
        if self._timer:
            self._timer.cancel()
        if self._sender:
            await self._sender

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._discard()

    @property
    def _is_full(self) -> bool:
        return self._size > self._all.max_size_each or self._all.are_full_for(self._tenant)

    async def _catch_up(self) -> None:
        """Send the backlog as the client takes it. If that fails, `_sender` stays to say so."""
        try:
            if self._head is not None:
                await self._in_time(self._sink.start(self._head))
            while self._pieces:
                piece = bytes(self._pieces.pop(0))
                await self._in_time(self._sink.write(piece))
                self._count(-len(piece))
        except Exception:
            self._pieces.clear()
            self._count(-self._size)
            raise
        self._sender = None

    async def _in_time(self, sending: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._bounds.send_timeout):
                await sending
        except TimeoutError:
            raise self._bounds.error_for("sendTimeout") from None

    def _discard(self) -> None:
        sender, self._sender = self._sender, None
        if sender and not sender.cancel() and not sender.cancelled():
            sender.exception()  # so that asyncio does not log it as never retrieved
        self._pieces.clear()
        self._count(-self._size)

    def _count(self, change: int) -> None:
        self._size += change
        self._all.count(self._tenant, change)


def _decline(events: bytes) -> bool:
    return False


def _done_at_once(send: Coroutine[Any, Any, None]) -> bool:
    """Run a sink's method if it needs no wait, and return whether it ran.

    A sink waits only before it sends, so a call that would wait can be dropped and repeated later.
    """
    for _ in send.__await__():
        send.close()
        return False
    return True
