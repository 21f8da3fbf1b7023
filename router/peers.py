"""The first Router's calls to the others, by which an app with several still looks like one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from router.division import FIRST

logger = logging.getLogger("sluice")

Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")

# Takes an async function and its later arguments, and runs it in another Router, which is its first
# argument. The function must be importable, and the arguments and the answer are pickled.
Peer = Callable[..., Awaitable[Any]]


class Peers:
    """The Routers after the first. One that does not answer is left out, and status says so."""

    def __init__(self, peers: Sequence[Peer], timeout: float) -> None:
        self._peers = dict(enumerate(peers, FIRST + 1))
        self._timeout = timeout
        self.silent: set[int] = set()  # those that did not answer their last call

    @property
    def indexes(self) -> list[int]:
        return list(self._peers)

    async def ask(
        self,
        index: int,
        question: Callable[[Any, *Arguments], Awaitable[Answer]],
        *arguments: *Arguments,
    ) -> Answer | None:
        """Run a function in one Router. Return None if it does not answer in time."""
        try:
            async with asyncio.timeout(self._timeout):
                answer: Answer = await self._peers[index](question, *arguments)
        except Exception as error:
            if index not in self.silent:
                logger.warning("Router %d does not answer: %r", index + 1, error)
            self.silent.add(index)
            return None
        self.silent.discard(index)
        return answer

    async def ask_all(
        self,
        question: Callable[[Any, *Arguments], Awaitable[Answer]],
        *arguments: *Arguments,
    ) -> dict[int, Answer]:
        """Run a function in each Router at once, and return the answers that come, by index."""
        calls = (self.ask(index, question, *arguments) for index in self._peers)
        answers = zip(self._peers, await asyncio.gather(*calls), strict=True)
        return {index: answer for index, answer in answers if answer is not None}
