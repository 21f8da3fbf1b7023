"""Seeded traffic: requests arrive at a steady rate, whatever becomes of the earlier ones."""

import asyncio
import itertools
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from benchmarks.endurance.app import App
from benchmarks.endurance.verdicts import Ending, Request

MAX_OPEN_REQUESTS = 200
ROUTES = {"chat/completions": 6, "completions": 2, "messages": 1, "responses": 1}

Draw = Callable[[random.Random, int], Request]


@dataclass(frozen=True, slots=True)
class Result:
    """How and when one request ended."""

    name: str
    start: float
    end: float
    ending: Ending
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.ending not in (Ending.WHOLE, Ending.LEFT, Ending.REFUSED)

    @property
    def summary(self) -> str:
        """The ending, with Sluice's code for the error or else the error's first words."""
        code = re.search(r"engine-error|rejected-[a-z-]+", self.detail)
        return f"{self.ending} {code[0] if code else self.detail[:24]}"


def in_any_form(request: Request, rng: random.Random, leaving: float) -> Request:
    """Return the request with a random route, streamed or not, by HTTP or by the handle.

    `leaving` is the share of clients that leave early.
    """
    (route,) = rng.choices(list(ROUTES), list(ROUTES.values()))
    openai = route.endswith("completions")
    return replace(
        request,
        route=route,
        streamed=not openai or rng.random() < 0.7,
        resumable=not openai or rng.random() < 0.8,
        by_handle=openai and rng.random() < 0.1,
        leaves_after=rng.uniform(0.001, 0.25) if rng.random() < leaving else None,
    )


class Load:
    """Sends requests during an `async with` block, and at its end waits for the open ones."""

    def __init__(self, app: App, draw: Draw, rate: float, seed: int) -> None:
        self.results: list[Result] = []
        self._app = app
        self._draw = draw
        self._rate = rate
        self._random = random.Random(seed)
        self._open_slots = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._open: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._arrivals = asyncio.create_task(self._arrive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._arrivals.cancel()
        await asyncio.gather(*self._open)

    async def wait_for_open_requests(self) -> None:
        """Wait for the requests that are open now, while new ones keep arriving."""
        await asyncio.gather(*self._open)

    async def begin(self, request: Request) -> None:
        """Send a request, without waiting for its answer."""
        await self._open_slots.acquire()
        self._open.add(asyncio.create_task(self._send(request)))

    async def _arrive(self) -> None:
        due = time.monotonic()
        for number in itertools.count():
            due = max(due, time.monotonic() - 1) + self._random.expovariate(self._rate)
            await asyncio.sleep(due - time.monotonic())
            await self.begin(self._draw(self._random, number))

    async def _send(self, request: Request) -> None:
        start = time.monotonic()
        ending, detail = await self._app.send(request)
        self.results.append(Result(request.name, start, time.monotonic(), ending, detail))
        self._open.discard(asyncio.current_task())
        self._open_slots.release()
