"""The step model, run in real time."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial

from serving.simulated.scheduler import Scheduler, SchedulerLimits
from serving.simulated.sequence import Sequence
from serving.simulated.timing import FRONT_END_MS

# Timers fire late, so the following steps make up for it; but a long stall must not end in a burst.
MAX_CATCH_UP_SECONDS = 0.05


class RealTimeEngine:
    def __init__(self, limits: SchedulerLimits, speed: float) -> None:
        self.scheduler = Scheduler(limits)
        self._seconds_per_ms = 0.001 / speed
        self._listeners: dict[Sequence, Callable[[], None]] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            await self._run_until_idle()
            self._changed.clear()

    async def generate(self, sequences: list[Sequence]) -> AsyncGenerator[int, None]:
        """For each token, the index of its sequence. Closing this early aborts them all."""
        await asyncio.sleep(FRONT_END_MS * self._seconds_per_ms)
        tokens: asyncio.Queue[int] = asyncio.Queue()
        for index, sequence in enumerate(sequences):
            self.scheduler.add(sequence)
            self._listeners[sequence] = partial(tokens.put_nowait, index)
        self._changed.set()
        try:
            for _ in range(sum(each.max_length - each.prompt_tokens for each in sequences)):
                yield await tokens.get()
        except BaseException:
            for sequence in sequences:
                self.abort(sequence)
            raise
        finally:
            for sequence in sequences:
                del self._listeners[sequence]

    def abort(self, sequence: Sequence) -> None:
        self.scheduler.abort(sequence)
        self._changed.set()

    async def _run_until_idle(self) -> None:
        now = asyncio.get_running_loop().time
        due = now()
        while step := self.scheduler.begin_step():
            due = max(due, now() - MAX_CATCH_UP_SECONDS) + step.ms * self._seconds_per_ms
            await asyncio.sleep(due - now())
            for sequence in self.scheduler.end_step(step):
                self._listeners[sequence]()
