"""Keeps an eye on one engine: reads its metrics, notices a hang, and tries it again when out."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable

from router.config import RoutedModel
from router.engines.client import EngineClient
from router.engines.readings import parse_metrics
from router.scheduler import CoreDriver, now

logger = logging.getLogger("sluice")

IDLE_INTERVAL = 1.0  # each reading costs vLLM about 20 ms
OUT_INTERVAL = 0.25
TRIAL_TIMEOUT = 10.0


class EngineMonitor:
    def __init__(
        self,
        engine: EngineClient,
        model: RoutedModel,
        scheduler: CoreDriver,
        on_change: Callable[[], None],
    ) -> None:
        self.engine = engine
        self.model = model
        self._scheduler = scheduler
        self._on_change = on_change
        self._key = engine.backend.model, engine.backend.endpoint.id
        self._read_at = -math.inf
        self._work: object = None
        self._silence = 0.0
        # Side by side, because an engine that is out may still hang with requests on it.
        self._tasks = [asyncio.create_task(self._repeat(s)) for s in (self._recover, self._observe)]

    @property
    def busy(self) -> bool:
        replica = self._scheduler.core.replica(*self._key)
        return replica is not None and replica.busy

    def stop(self) -> None:
        while self._tasks:  # let go of each, since its traceback would hold us in a cycle
            self._tasks.pop().cancel()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception:
                logger.exception("Could not check on %s", self.engine.backend.endpoint.name)
                await asyncio.sleep(IDLE_INTERVAL)

    async def _recover(self) -> None:
        health = self.engine.health
        if not health.reachable and await self.engine.is_up():
            health.reachable = True
            self._on_change()
        if health.reachable and health.ejected_for and now() >= health.trial_at:
            await self._try_again()
        await asyncio.sleep(OUT_INTERVAL)

    async def _try_again(self) -> None:
        health = self.engine.health
        status = await self._trial(min(TRIAL_TIMEOUT, self.model.stall_timeout / 2))
        if status and status < 500:
            health.reinstate()
        else:
            health.eject(health.ejected_for or "", now())
        self._on_change()

    async def _observe(self) -> None:
        began = now()
        await asyncio.sleep(self.model.flow_control.saturation_controller.policy.metrics_interval)
        due = self.engine.health.reachable and now() >= self._read_at + IDLE_INTERVAL
        if not (self.busy or due):
            return
        if await self._work_has_moved():
            self._silence = 0.0
        elif self.busy:
            self._silence += now() - began
        if self._silence > self.model.stall_timeout / 2:
            await self._check_for_hang()

    async def _work_has_moved(self) -> bool:
        self._read_at = now()
        text = await self.engine.metrics()
        if text is None:
            self.engine.health.reachable = False
            self._on_change()
        reading, work = parse_metrics(text or b"", self._read_at)
        self._scheduler.metrics_seen(*self._key, reading)
        before, self._work = self._work, (work, self._updates())
        return self._work != before

    async def _check_for_hang(self) -> None:
        """Silence proves nothing, since an unstreamed answer is silent too. So ask for a token."""
        answered = await self._trial(self.model.stall_timeout / 2)
        if not answered and not await self._work_has_moved():
            self.engine.health.lose("it hangs", now())
            self._on_change()
            self._scheduler.replica_lost(*self._key)
        self._silence = 0.0

    async def _trial(self, timeout: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self.engine.trial(), timeout)
        return None

    def _updates(self) -> int:
        replica = self._scheduler.core.replica(*self._key)
        return replica.updates if replica else 0
