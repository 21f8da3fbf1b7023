"""Runs every job of an app, through a gateway of its own."""

import asyncio
import contextlib
from collections import deque
from pathlib import Path
from weakref import WeakValueDictionary

from router.batches.bills import Bills
from router.batches.plan import Rules, make_plan
from router.batches.records import Job, Plan
from router.batches.run import JobRun, Shared
from router.batches.store import Store, StoreError
from router.batches.window import Window
from router.clock import Clock
from router.control.interface import JobsSeen
from router.gateway import Gateway
from router.jobs import JobSummary

MAX_VALIDATIONS = 2  # at once; a tenant has one at a time
ENDED_JOBS_SHOWN = 5
STEPS_PER_REPORT = 2
STEPS_PER_SWEEP = 120


class Runner:
    """The jobs that have not ended, and the upkeep of the store, which must be open."""

    def __init__(self, gateway: Gateway, store: Store, clock: Clock, interval: float) -> None:
        self.runs: dict[str, JobRun] = {}
        self._gateway = gateway
        self._bills = Bills(store, gateway.control.bill)
        gateway.control.on_billed = self._bills.confirm
        self._shared = Shared(
            gateway.front, store, self._bills, Window(), clock, interval, self._make_plan
        )
        self._ended = deque[JobSummary](maxlen=ENDED_JOBS_SHOWN)
        self._validations = asyncio.Semaphore(MAX_VALIDATIONS)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()  # by tenant, while it validates

    async def start(self) -> None:
        """Go on with whatever the last runner left."""
        jobs = await self._shared.store.unfinished_jobs()
        await self._bills.send_stored()
        for job in jobs:
            self.add(job)
        self._upkeep = asyncio.create_task(self._keep_up())

    def add(self, job: Job) -> None:
        """Run a job that has been stored."""
        run = self.runs[job.id] = JobRun(job, self._shared)
        run.task.add_done_callback(lambda _: self._forget(run))

    async def stop(self, leeway: float) -> None:
        """Store the results so far, and wait up to `leeway` for the ledger to confirm them."""
        await asyncio.gather(*(run.close() for run in self.runs.values()))
        await self._gateway.drain(0, leeway)
        self._upkeep.cancel()
        with contextlib.suppress(StoreError):
            await self._bills.forget_confirmed()

    def _forget(self, run: JobRun) -> None:
        del self.runs[run.job.id]
        if run.job.ended_at is not None:
            self._ended.append(run.job.summary)

    async def _make_plan(self, tenant: str, source: Path, index: Path, rules: Rules) -> Plan:
        async with self._turns.setdefault(tenant, asyncio.Lock()), self._validations:
            return await make_plan(source, index, rules)

    async def _keep_up(self) -> None:
        shared = self._shared
        step = 0
        while True:
            if not step % STEPS_PER_REPORT:
                jobs = [*self._ended, *(run.summary for run in self.runs.values())]
                self._gateway.control.notify(JobsSeen(jobs))
            with contextlib.suppress(StoreError):  # a job that it holds up says so
                if not step % STEPS_PER_SWEEP:
                    await shared.store.delete_expired(shared.clock.unix_time)
            with contextlib.suppress(StoreError):
                await self._bills.forget_confirmed()
            step += 1
            await asyncio.sleep(shared.interval)
