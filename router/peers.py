"""The first Router's dealings with the others, by which an app with several acts as one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar, TypeVarTuple

from msgspec.structs import replace

from router.control.hub import Hub
from router.control.wire import RouterAddress
from router.division import FIRST, Division, Seat
from router.driver import CoreDriver
from router.flow.events import LimitUse, UsedElsewhere
from router.timings import Timings

logger = logging.getLogger("sluice")

Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")

# Takes an async function and its later arguments, and runs it in another Router, which is its first
# argument. The function must be importable, and the arguments and the answer are pickled.
Peer = Callable[..., Awaitable[Any]]


class Member(Protocol):
    """The parts of a Router that its dealings with the others need."""

    seat: Seat
    peers: "Peers"
    driver: CoreDriver
    gateways: Hub
    timings: Timings


class Peers:
    """The Routers after the first. One that does not answer is left out until it does again.

    In those Routers themselves it has no `peers`, and only takes the first one's news.
    """

    def __init__(self, router: Member, peers: Sequence[Peer]) -> None:
        self.silent: set[int] = set()  # the indexes of those that did not answer their last call
        self._router = router
        self._heard = asyncio.Event()  # from the first Router
        self._peers = dict(enumerate(peers, FIRST + 1))
        self._news_for: dict[int, list[UsedElsewhere]] = {index: [] for index in self._peers}

    async def ask_all(
        self, question: Callable[[Any, *Arguments], Awaitable[Answer]], *arguments: *Arguments
    ) -> list[Answer]:
        """Run a function in each Router at once, and return the answers that come."""
        heard = (index for index in self._peers if index not in self.silent)
        answers = await asyncio.gather(*(self._ask(each, question, *arguments) for each in heard))
        return [answer for answer in answers if answer is not None]

    async def keep_in_touch(self) -> None:
        """Keep each Router told of what tenants use at the others, and the gateways of all."""
        if self._router.seat.index != FIRST:
            await self._forget_old_news()
        if not self._peers:
            return
        async with asyncio.TaskGroup() as trades:
            for index in self._peers:
                trades.create_task(self._keep_trading(index))
            while True:
                self._pass_on(UsedElsewhere(str(FIRST), self._router.driver.take_limit_use()))
                await asyncio.sleep(self._router.timings.peer_interval)

    def hear(self, news: list[UsedElsewhere]) -> None:
        for use in news:
            self._router.driver.handle(use)
        self._heard.set()

    async def _forget_old_news(self) -> None:
        """While the first Router is away, free the places and grants that it last told of."""
        while True:
            try:
                await asyncio.wait_for(self._heard.wait(), self._router.timings.peer_timeout)
            except TimeoutError:
                for index in range(self._router.seat.division.routers):
                    self._router.driver.handle(UsedElsewhere(str(index), []))
            self._heard.clear()

    async def _keep_trading(self, index: int) -> None:
        first = self._router
        was_in_touch = False
        while True:
            # What a silent Router misses is not kept, since it recounts budgets from the ledger.
            news, self._news_for[index] = self._news_for[index], []
            address, uses = await self._ask(index, _trade, first.seat.division, news) or (None, [])
            if address:
                first.gateways.introduce(index, address)
            if not was_in_touch:  # the ledger has what it took meanwhile, which would count twice
                uses = [replace(use, taken={}) for use in uses]
            was_in_touch = bool(address)
            first.driver.handle(theirs := UsedElsewhere(str(index), uses))
            self._pass_on(theirs)
            await asyncio.sleep(first.timings.peer_interval)

    def _pass_on(self, use: UsedElsewhere) -> None:
        for index, news in self._news_for.items():
            if str(index) != use.router:
                news.append(use)

    async def _ask(
        self,
        index: int,
        question: Callable[[Any, *Arguments], Awaitable[Answer]],
        *arguments: *Arguments,
    ) -> Answer | None:
        try:
            async with asyncio.timeout(self._router.timings.peer_timeout):
                answer: Answer = await self._peers[index](question, *arguments)
        except Exception as error:
            if index not in self.silent:
                logger.warning("Router %d does not answer: %r", index + 1, error)
            self.silent.add(index)
            return None
        self.silent.discard(index)
        return answer


async def _trade(
    router: Member, division: Division, news: list[UsedElsewhere]
) -> tuple[RouterAddress, list[LimitUse]] | None:
    """Take the others' use of the limits, and give this Router's, with where it listens."""
    if division != router.seat.division:  # the first Router is of another deploy
        return None
    router.peers.hear(news)
    return router.gateways.address, router.driver.take_limit_use()
