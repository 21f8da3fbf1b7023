"""Takes one job from its creation to its end, or from wherever the last runner left it.

    validating -> in_progress -> finalizing -> completed, or expired, or failed
         `------------`--------> cancelling -> cancelled

The stored `Job` is the truth, and each step ends by storing a new one. Results wait in memory for
the next step. A line whose result is lost with the process is simply run again.
"""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from router.batches.bills import Bills
from router.batches.line import OpenLine
from router.batches.plan import DamagedInput, LineReader, Rules
from router.batches.records import Job, Output, Plan, Problem, Status, Stop
from router.batches.results import Result
from router.batches.store import Store, StoreError
from router.batches.window import Flow, Window
from router.clock import Clock
from router.errors import ApiError
from router.flow.events import JobLeft
from router.jobs import JobSummary
from router.relay.frontend import FrontEnd
from router.request.body import Body, Route
from router.request.caller import Caller

logger = logging.getLogger("sluice")

# With this much in results that are not yet stored, a job sends no more lines until they are.
MAX_UNSAVED_LINES = 2000
MAX_UNSAVED_BYTES = 4 * 2**20
MAX_UNCONFIRMED_BILLS = 50_000
PACE_SECONDS = 120  # a job's pace is taken over this long

CANCELLED = Stop(Status.CANCELLED, Problem("batch_cancelled", "The batch was cancelled."))
EXPIRED = Stop(Status.EXPIRED, Problem("batch_expired", "The batch's completion window has ended."))
_KEY_GONE = Problem("invalid_api_key", "The key that made the batch has expired or been revoked.")


@dataclass(frozen=True)
class Shared:
    """What all the jobs of a runner work with."""

    front: FrontEnd
    store: Store
    bills: Bills
    window: Window
    clock: Clock
    interval: float  # the seconds between steps
    make_plan: Callable[[str, Path, Path, Rules], Awaitable[Plan]]  # in its tenant's turn


class JobRun:
    """A job that has not ended, and its open lines."""

    def __init__(self, job: Job, shared: Shared) -> None:
        self.job = job
        self.paused: str | None = None
        self._shared = shared
        self._storing = asyncio.Lock()
        self._wake = asyncio.Event()
        self._reader: LineReader | None = None
        self._flow: Flow | None = None
        # Each line is in one of these by its place in the plan, is yet to be taken, or is stored.
        self._taken = job.taken
        self._again = deque(job.unfinished)
        self._open: dict[int, OpenLine] = {}
        self._unsaved: dict[int, Result] = {}
        self._unsaved_bytes = 0
        self._progress = deque[tuple[float, int]]()  # the lines that were left at recent times
        self.task = asyncio.create_task(self._run())

    async def cancel(self) -> None:
        await self._stop(CANCELLED)
        self._wake.set()

    async def close(self) -> None:
        """Store the results so far, and leave the rest to the next runner."""
        async with self._storing:
            self.task.cancel()
        await asyncio.wait([self.task])
        await self._abort_lines()
        with contextlib.suppress(StoreError):
            await self._save()

    @property
    def summary(self) -> JobSummary:
        job = self.job
        left = self.seconds_left
        late = left is not None and self._shared.clock.unix_time + left > job.expires_at
        return replace(job.summary, seconds_left=left, paused=self.paused, late=late)

    @property
    def seconds_left(self) -> float | None:
        """How long the job would take to end at its recent pace, if it has one."""
        if not self._progress or self.paused:
            return None
        (since, before), (until, left) = self._progress[0], self._progress[-1]
        return round(left * (until - since) / (before - left), 1) if before > left else None

    # The steps.

    async def _run(self) -> None:
        try:
            while self.job.ended_at is None:
                try:
                    await self._step()
                except StoreError as error:
                    self._pause(str(error))
                    await asyncio.sleep(self._shared.interval)
                except Exception:
                    logger.exception("A step of %s failed", self.job.id)
                    self._pause("The server has had an internal error, and will try again.")
                    await asyncio.sleep(20 * self._shared.interval)
        finally:
            self._leave_flow()
            if self._reader:
                self._reader.close()

    async def _step(self) -> None:
        if stop := self._reason_to_stop():
            await self._stop(stop)
        job = self.job
        try:
            if not (job.plan.lines or job.plan.problems or job.stop):
                await self._validate()
            elif not job.lines_left:
                await self._end()
            elif job.stop:
                await self._give_up_lines(job.stop.problem)
            else:
                await self._run_lines()
        except DamagedInput as error:  # the lines that are left cannot even be named
            await self._abort_lines()
            await self._save()
            await self._stop(Stop(Status.FAILED, Problem("input_damaged", str(error))))
            await self._end()

    async def _validate(self) -> None:
        job, shared = self.job, self._shared
        bounds = shared.front.config.bounds
        shared.store.check_room()
        self._pause(None)
        rules = Rules(job.endpoint, bounds.max_batch_lines, bounds.max_body_bytes)
        paths = shared.store.path(job.input_file_id), shared.store.path(job.id)
        plan = await shared.make_plan(job.owner.tenant, *paths, rules)
        if plan.lines and (refusal := self._refusal(plan.model)):
            plan = Plan([refusal], model=plan.model)
        async with self._storing:
            if not self.job.stop:
                job = replace(self.job, plan=plan)
                job = job.moved_to(Status.IN_PROGRESS, self._now) if plan.lines else job
                await shared.store.save(job)
                self.job = job

    async def _run_lines(self) -> None:
        await self._save()
        self._check_room()
        self._pause(None)
        self._note_progress()
        if self.job.lines_left and not self.job.stop:
            self._open_reader()
            if not self._flow:
                self._flow = self._shared.window.join(*self._flow_name, self)
            self._wake.clear()
            if self._again:  # so that a line that could not be read raises here
                self._open_reader().read(self._again[0])
            self._flow.fill()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), self._shared.interval)

    async def _give_up_lines(self, problem: Problem) -> None:
        """Give some more of the lines that have no result this problem for one."""
        self._leave_flow()
        for line in await self._abort_lines():
            self._again.remove(line.place)
            self._add_result(line.place, line.result(problem))
        await self._save()
        self._shared.store.check_room(to_end_a_job=True)
        self._pause(None)
        read = 0
        while self._has_unsent and not self._must_save and read < MAX_UNSAVED_BYTES:
            line = self._take_line()
            read += line.size
            self._add_result(line.place, line.result(problem))

    async def _save(self) -> None:
        """Store the results that have come, with their bills, and only then have them billed."""
        async with self._storing:
            if not (results := dict(self._unsaved)):
                return
            answers = [each.text for each in results.values() if each.answered]
            errors = [each.text for each in results.values() if not each.answered]
            records = [each.record for each in results.values() if each.record]
            job = replace(
                self.job,
                answers=_longer(self.job.answers, answers),
                errors=_longer(self.job.errors, errors),
                usage=sum([each.usage for each in results.values()], self.job.usage),
                taken=self._taken,
                unfinished=[*self._open, *self._again],
            )
            texts = b"".join(answers), b"".join(errors)
            group = await self._shared.store.save_results(job, *texts, records)
            self.job = job
            for place in results:
                self._unsaved_bytes -= len(self._unsaved.pop(place).text)
            if group:
                self._shared.bills.send(group, records)

    async def _stop(self, stop: Stop) -> None:
        async with self._storing:
            if not self.job.stop and self.job.ended_at is None:
                status = Status.CANCELLING if stop is CANCELLED else Status.FINALIZING
                job = replace(self.job, stop=stop).moved_to(status, self._now)
                await self._shared.store.save(job)
                self.job = job

    async def _end(self) -> None:
        async with self._storing:
            job = self.job
            if job.stop:
                job = job.moved_to(job.stop.ending, self._now)
            elif job.plan.problems:
                job = job.moved_to(Status.FAILED, self._now)
            else:
                job = job.moved_to(Status.FINALIZING, self._now)
                job = job.moved_to(Status.COMPLETED, self._now)
            await self._shared.store.end(job)
            self.job = job
        self.paused = None

    # What may stop or pause it.

    def _reason_to_stop(self) -> Stop | None:
        job = self.job
        if job.stop or job.plan.problems or (job.plan.lines and not job.lines_left):
            return None
        if self._now >= job.expires_at:
            return EXPIRED
        refusal = self._refusal(job.plan.model) if job.plan.lines else None
        return Stop(Status.FAILED, refusal) if refusal else None

    def _refusal(self, model: str) -> Problem | None:
        """Return why the job's owner could not now send any request to this model, if so."""
        front = self._shared.front
        body = Body(Route.COMPLETIONS, msgspec.json.encode({"model": model, "prompt": ""}))
        caller = self._caller(self.job.id)
        if self._now >= front.config.access.expiries.get(caller.key_hash, math.inf):
            return _KEY_GONE
        try:
            front.rights.authorise(body, caller)
            front.catalog.targets(body.model)
        except ApiError as error:
            return _KEY_GONE if error.status == 401 else Problem(error.reason, error.message)
        return None

    def _check_room(self) -> None:
        shared = self._shared
        shared.store.check_room()
        bounds = shared.front.config.bounds
        if shared.store.used[self.job.owner.tenant] > bounds.max_stored_bytes:
            raise StoreError(f"{bounds.error_for('maxStoredBytes').message} Delete some.")
        if len(shared.bills) > MAX_UNCONFIRMED_BILLS:
            raise StoreError("The server's usage ledger is not being written.")

    def _pause(self, why: str | None) -> None:
        if why and why != self.paused:
            logger.warning("%s is paused. %s", self.job.id, why)
            self._progress.clear()
        self.paused = why

    def _note_progress(self) -> None:
        now, left = self._shared.clock.now, self.job.lines_left
        progress = self._progress
        if len(progress) == 1 and progress[0][1] == left:  # a cold start is no part of its pace
            progress.clear()
        progress.append((now, left))
        while len(progress) > 2 and progress[1][0] < now - PACE_SECONDS and progress[1][1] > left:
            progress.popleft()
        if len(progress) > 2 and progress[-2][1] == progress[-3][1] == left:
            del progress[-2]

    # The lines. The first three are what its flow sees.

    @property
    def open_lines(self) -> int:
        return len(self._open)

    @property
    def has_line(self) -> bool:
        held = self.paused or self.job.stop or self._must_save or self._shared.front.stopping
        return self._has_unsent and not held

    def send_line(self) -> None:
        assert self._flow
        try:
            line = self._take_line()
        except StoreError as error:
            self._pause(str(error))
            return
        self._open[line.place] = line
        line.start(self._shared.front, self._flow, self._shared.interval, self._on_line_ended)

    def _on_line_ended(self, line: OpenLine, result: Result | None) -> None:
        del self._open[line.place]
        if result:
            self._add_result(line.place, result)
        else:
            self._again.append(line.place)
        if self._must_save or not (self._open or self._has_unsent):
            self._wake.set()

    def _take_line(self) -> OpenLine:
        if not self._again:
            self._again.append(self._taken)
            self._taken += 1
        entry, line = self._open_reader().read(self._again[0])
        job = self.job
        caller = self._caller(f"{job.id}-{entry.number}")
        return OpenLine(self._again.popleft(), Route(job.endpoint), line, entry.size, caller)

    def _add_result(self, place: int, result: Result) -> None:
        self._unsaved[place] = result
        self._unsaved_bytes += len(result.text)

    async def _abort_lines(self) -> list[OpenLine]:
        """End every open line, and return those that were left without a result."""
        lines = list(self._open.values())
        await asyncio.gather(*(line.abort() for line in lines))
        return [line for line in lines if line.place not in self._unsaved]

    def _caller(self, request_id: str) -> Caller:
        job = self.job
        left = job.lines_left - len(self._unsaved)
        return Caller(
            request_id,
            job.owner.tenant,
            key_hash=job.owner.key_hash,
            key=job.owner.key,
            batch=job.id,
            job_left=JobLeft(job.id, left, job.expires_at - self._now),
        )

    def _open_reader(self) -> LineReader:
        if not self._reader:
            job, path = self.job, self._shared.store.path
            self._reader = LineReader(path(job.input_file_id), path(job.id), job.plan.encoding)
        return self._reader

    def _leave_flow(self) -> None:
        if self._flow:
            self._shared.window.leave(*self._flow_name, self)
            self._flow = None

    @property
    def _flow_name(self) -> tuple[str, str]:
        return self.job.owner.tenant, self.job.plan.model

    @property
    def _has_unsent(self) -> bool:
        return bool(self._again) or self._taken < self.job.plan.lines

    @property
    def _must_save(self) -> bool:
        return len(self._unsaved) >= MAX_UNSAVED_LINES or self._unsaved_bytes >= MAX_UNSAVED_BYTES

    @property
    def _now(self) -> float:
        return self._shared.clock.unix_time


def _longer(output: Output, lines: list[bytes]) -> Output:
    return Output(output.file_id, output.lines + len(lines), output.size + sum(map(len, lines)))
