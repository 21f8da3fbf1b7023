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
from benchmarks.endurance.asks import Ask, Ending

MOST_OPEN = 200
ROUTES = {"chat/completions": 6, "completions": 2, "messages": 1, "responses": 1}

Draw = Callable[[random.Random, int], Ask]


@dataclass(frozen=True, slots=True)
class Result:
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
        """Its ending, with Sluice's code for the error or else how the error begins."""
        code = re.search(r"engine-error|rejected-[a-z-]+", self.detail)
        return f"{self.ending} {code[0] if code else self.detail[:24]}"


def in_any_form(ask: Ask, rng: random.Random, leaving: float) -> Ask:
    """Over any route, streamed or not, by HTTP or the handle. Some clients leave early."""
    (route,) = rng.choices(list(ROUTES), list(ROUTES.values()))
    openai = route.endswith("completions")
    return replace(
        ask,
        route=route,
        streamed=not openai or rng.random() < 0.7,
        resumable=not openai or rng.random() < 0.8,
        by_handle=openai and rng.random() < 0.1,
        leaves_after=rng.uniform(0.001, 0.25) if rng.random() < leaving else None,
    )


class Load:
    """On leaving, it waits for the requests that are open."""

    def __init__(self, app: App, draw: Draw, rate: float, seed: int) -> None:
        self.results: list[Result] = []
        self._app, self._draw, self._rate = app, draw, rate
        self._random = random.Random(seed)
        self._room = asyncio.Semaphore(MOST_OPEN)
        self._open: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._arrivals = asyncio.create_task(self._arrive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._arrivals.cancel()
        await asyncio.gather(*self._open)

    async def turn_over(self) -> None:
        """Waits for the requests that are open now."""
        await asyncio.gather(*self._open)

    async def _arrive(self) -> None:
        due = time.monotonic()
        for number in itertools.count():
            due = max(due, time.monotonic() - 1) + self._random.expovariate(self._rate)
            await asyncio.sleep(due - time.monotonic())
            await self._room.acquire()
            self._open.add(asyncio.create_task(self._send(self._draw(self._random, number))))

    async def _send(self, ask: Ask) -> None:
        start = time.monotonic()
        ending, detail = await self._app.ask(ask)
        self.results.append(Result(ask.name, start, time.monotonic(), ending, detail))
        self._open.discard(asyncio.current_task())
        self._room.release()
