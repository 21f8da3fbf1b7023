"""A gateway's connection to one Router, and then to each Router that takes that one's place."""

import asyncio
import itertools
import logging
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import msgspec

from router.control.messages import (
    AsgiEvent,
    Billed,
    Closed,
    ForwardedRequest,
    ForwardedResponse,
    LimitAnswer,
    LimitQuery,
    RecordsStored,
    ToGateway,
)
from router.control.wire import RouterAddress, Wire
from router.flow.events import Message, Reject
from router.table import Backend
from router.timings import Timings

logger = logging.getLogger("sluice")

FIND_ROUTER_TIMEOUT = 5.0  # a call to a replica that has just died may never return
MAX_UNSTORED_RECORDS = 1_000_000  # past this, the oldest is not kept for a later Router

_decode = msgspec.msgpack.Decoder(ToGateway).decode


class RouterLost(Exception):
    """The Router is gone or silent, so a call to it has no answer."""


class RouterLink:
    """Keeps a connection open, makes calls over it, and keeps records until they are stored.

    `on_message` gets the Router's messages, and each `Billed` that the ledger has stored.
    """

    def __init__(
        self,
        find_router: Callable[[], Awaitable[RouterAddress]],
        on_message: Callable[["RouterLink", ToGateway | Billed], None],
        timings: Timings,
    ) -> None:
        self.wire: Wire | None = None
        self.in_sync: Wire | None = None  # the same, once its Router knows of our requests
        self.backends: dict[str, Backend] = {}  # of this Router's models
        self.unstored: deque[Closed | Billed] = deque()  # until a Router acknowledges them
        # By model, the arrivals that no Router has been sent.
        self.unsent_requests = Counter[str]()
        self.unsent_bytes = Counter[str]()
        self._find_router = find_router
        self._on_message = on_message
        self._timings = timings
        self._unconnected_heartbeats = 0  # since a Router last sent a message
        self._dropped_unstored = 0  # of those that this connection's Router has yet to acknowledge
        self._answers: dict[int, asyncio.Queue[Any]] = {}  # by call
        self._call_ids = itertools.count()
        self._connecting: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._connecting = asyncio.create_task(self._stay_connected())

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self.wire:
            self.wire.close()

    @property
    def connected(self) -> bool:
        return bool(self.wire and self.wire.trusted and not self.wire.silent)

    @property
    def missed_heartbeats(self) -> int:
        """For how many heartbeats no Router has been heard."""
        return self._unconnected_heartbeats + (self.wire.missed_heartbeats if self.wire else 0)

    def heartbeat(self) -> None:
        if self.wire:
            self.wire.heartbeat()
        else:
            self._unconnected_heartbeats += 1
        if not self.connected:
            self._fail_calls()

    def send(self, message: Message) -> None:
        """Send a message, unless there is no Router that knows of our requests."""
        if self.in_sync:
            self.in_sync.send(message)

    def send_until_stored(self, message: Closed | Billed) -> None:
        """Send the record of a request that has ended, to every Router until one has stored it."""
        self.unstored.append(message)
        if len(self.unstored) > MAX_UNSTORED_RECORDS:
            self.unstored.popleft()
            self._dropped_unstored += 1
        self.send(message)

    def begin_resync(self) -> None:
        """Start to send on this connection. If it is new, send the unstored records first."""
        if self.in_sync is not self.wire:
            self.in_sync = self.wire
            self._dropped_unstored = 0
            for message in self.unstored:
                self.send(message)

    async def forward(self, scope: dict[str, Any], body: bytes) -> AsyncGenerator[AsgiEvent]:
        """Yield the Router's response to an HTTP request, piece by piece. Raises `RouterLost`."""
        call = self._call(lambda call: ForwardedRequest(call, scope, body))
        try:
            while event := (await self._answer(call)).event:
                yield event
        finally:
            del self._answers[call]

    async def find_refusal(
        self, tenant: str, objective: str | None, tokens: float
    ) -> Reject | None:
        """Return how a tenant's limits would refuse a prompt now. Raises `RouterLost`."""
        call = self._call(lambda call: LimitQuery(call, tenant, objective, tokens))
        try:
            answer: LimitAnswer = await self._answer(call)
            return answer.reject
        finally:
            del self._answers[call]

    def _call(self, message: Callable[[int], Message]) -> int:
        if not (self.wire and self.connected):
            raise RouterLost
        call = next(self._call_ids)
        self.wire.send(message(call))
        self._answers[call] = asyncio.Queue()
        return call

    async def _answer(self, call: int) -> Any:
        if answer := await self._answers[call].get():
            return answer
        raise RouterLost

    def _fail_calls(self) -> None:
        for answers in self._answers.values():
            answers.put_nowait(None)

    def _receive(self, message: ToGateway) -> None:
        self._unconnected_heartbeats = 0
        if type(message) is RecordsStored:
            self._forget_records(message.count)
        elif type(message) is ForwardedResponse or type(message) is LimitAnswer:
            if answers := self._answers.get(message.id):
                answers.put_nowait(message)
        else:
            self._on_message(self, message)

    def _forget_records(self, count: int) -> None:
        dropped = min(count, self._dropped_unstored)
        self._dropped_unstored -= dropped
        for _ in range(count - dropped):
            if isinstance(stored := self.unstored.popleft(), Billed):
                self._on_message(self, stored)

    async def _stay_connected(self) -> None:
        while True:
            try:
                wire = await self._connect()
                await wire.closed
                logger.warning("The Router has gone. Streams go on, and new requests wait.")
            except Exception as error:
                logger.debug("No Router yet: %r", error)
            self.wire = self.in_sync = None
            self._fail_calls()
            await asyncio.sleep(self._timings.reconnect_interval)

    async def _connect(self) -> Wire:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(FIND_ROUTER_TIMEOUT):
            address = await self._find_router()
            wire = Wire(address.routers_password, _decode, self._receive, timings=self._timings)
            await loop.create_connection(lambda: wire, address.host, address.port)
        self.wire = wire
        wire.send_password(address.gateways_password)
        return wire
