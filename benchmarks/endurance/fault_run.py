"""The fault run: one fault after another on an app under mixed load, and then an audit."""

import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.endurance import audit
from benchmarks.endurance.app import App, Stuck, until
from benchmarks.endurance.audit import Episode
from benchmarks.endurance.faults import FAULTS, Fault
from benchmarks.endurance.jobs import TENANT as JOBS_TENANT
from benchmarks.endurance.jobs import Jobs
from benchmarks.endurance.load import Load, Result
from benchmarks.endurance.verdicts import Ending, Request
from benchmarks.endurance.witness import Attempt, read_attempts
from benchmarks.endurance.workload import (
    CAPPED_CONCURRENCY,
    ENGINE_CONCURRENCY,
    METERED_PER_MINUTE,
    actors_for,
    args_for,
    census_for,
    draw,
    long_answer,
)
from router.usage import database
from serving.config.root import DEFAULT_STATE_DIR


@dataclass
class Findings:
    """What a fault run recorded, and the problems that it found."""

    gateways: int
    routers: int
    results: list[Result] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    configs: int = 0  # applied during the faults
    billed: int = 0  # requests in the ledger
    jobs: str = ""  # what came of the batches
    problems: list[str] = field(default_factory=list)


class FaultRun:
    """One app's fault run, from its deploy to its deletion."""

    faults = FAULTS
    runs_jobs = True

    def __init__(
        self, app: App, gateways: int, seed: int, only: list[str], routers: int = 1
    ) -> None:
        self.findings = Findings(gateways, routers)
        self._app = app
        self._seed = seed
        self._jobs = Jobs(app, seed)
        self._random = random.Random(seed)
        self._kinds = [f for f in self.faults if not only or f.name in only]
        if app.cluster.data_path != "haproxy":
            self._kinds = [fault for fault in self._kinds if fault.name != "kill HAProxy"]

    async def run(self, faults: int, requests: int, rate: float) -> Findings:
        """Run at least this many faults and requests, at `rate` requests a second, and audit."""
        app, found = self._app, self.findings
        try:
            await self._start()
            async with self._jobs if self.runs_jobs else contextlib.nullcontext():
                await self._run_faults(faults, requests, rate)
            await until(app.is_idle, "the counts to be zero")
            await self._check_afterwards()
            await app.cluster.delete(app.name)
            await self._until_census_is(Counter())
        except Stuck as error:
            held = app.cluster.census(app.name)
            found.problems.append(f"{error}\n{held}\n{json.dumps(app.last_status, indent=1)}")
        found.problems += audit.check_endings(found.results, found.episodes)
        return found

    def draw(self, rng: random.Random, number: int) -> Request:
        return draw(rng, number)

    async def _start(self) -> None:
        await self._app.start(args_for(self._app, self.findings.gateways, self.findings.routers))

    async def _check_afterwards(self) -> None:
        app = self._app
        await self._until_census_is(census_for(app.args))
        await self._audit()
        await self._check_capacity("search", "code", 2 * ENGINE_CONCURRENCY, engines=2)
        await self._check_capacity("search", "chat", 30, engines=app.args["models"][0]["replicas"])
        await self._check_capacity("capped", "chat", CAPPED_CONCURRENCY)

    def _schedule(self) -> Iterator[Fault]:
        """Yield faults for ever, in shuffled rounds that have each kind before any comes again."""
        while True:
            for nth in range(max(fault.per_round for fault in self._kinds)):
                due = [fault for fault in self._kinds if fault.per_round > nth]
                yield from self._random.sample(due, len(due))

    async def _run_faults(self, faults: int, requests: int, rate: float) -> None:
        found = self.findings
        async with Load(self._app, self.draw, rate, self._seed) as load:
            found.results = load.results
            applying = asyncio.create_task(self._keep_applying())
            try:
                for fault in self._schedule():
                    if len(found.episodes) >= faults and len(found.results) >= requests:
                        break
                    episode = await self._run_episode(fault, load)
                    found.episodes.append(episode)
                    self._print_progress(episode)
            finally:
                applying.cancel()

    def _print_progress(self, episode: Episode) -> None:
        found = self.findings
        failures = episode.failures(found.results)
        progress = f"{len(found.episodes)} faults, {len(found.results)} requests"
        kinds = dict(Counter(result.summary for result in failures))
        line = f"{progress}: {episode.fault.name}, {episode.recovery:.1f} s {kinds}"
        print(line, *audit.check_endings(failures, [episode]), sep="\n", file=sys.stderr)

    async def _run_episode(self, fault: Fault, load: Load) -> Episode:
        """Cause one fault, and wait until the app has recovered and open requests have ended."""
        app = self._app
        if fault.needs_long_answer:
            await load.begin(long_answer(len(self.findings.episodes)))
        start = time.monotonic()
        must_be_gone = await fault.harm(app, self._random)
        harmed = time.monotonic()

        async def recovered() -> bool:
            if not await app.is_healthy():
                return False
            actors = app.cluster.actors(app.name)
            serving = Counter(a["Kind"] for a in actors.values() if a["State"] == "ALIVE")
            listed = {*actors, *(replica["pid"] for replica in app.replicas)}
            return serving == actors_for(app.args, len(app.replicas)) and not must_be_gone & listed

        await until(recovered, f"recovery from '{fault.name}'")
        recovery = time.monotonic() - harmed
        await load.wait_for_open_requests()
        await until(recovered, f"calm after '{fault.name}'")
        return Episode(fault, start, recovery, time.monotonic())

    async def _keep_applying(self) -> None:
        """Apply config changes that restart nothing, at random moments during the faults."""
        rng = random.Random(self._seed)
        while True:
            await asyncio.sleep(rng.uniform(0, 4))
            self._app.args["objectives"][1]["priority"] = rng.randrange(-5, 10)
            self._app.args["tenants"][1]["weight"] = rng.uniform(0.5, 4)
            self.findings.configs += bool(await self._app.admin("PUT", "config", self._app.args))

    async def _until_census_is(self, wanted: Counter[str]) -> None:
        async def holds() -> bool:
            return self._app.cluster.census(self._app.name) == wanted

        await until(holds, f"the app to hold just {dict(wanted)}")

    async def _audit(self) -> None:
        found, problems = self.findings, self.findings.problems
        found.attempts = read_attempts(self._app.records)
        problems += audit.check_attempts(found.results, found.attempts)
        by_tenant = audit.peaks(found.attempts, lambda attempt: attempt.tenant)
        # With several Routers, this is the margin that the manual states.
        problems += audit.check_limit(by_tenant, "capped", CAPPED_CONCURRENCY * found.routers)
        by_engine = audit.peaks(found.attempts, lambda attempt: attempt.engine)
        problems += audit.check_limit(by_engine, "code", ENGINE_CONCURRENCY)

        metered = (attempt for attempt in found.attempts if attempt.tenant == "metered")
        first_ran = {a.request: a.start for a in sorted(metered, key=lambda a: -a.start)}
        spans = [(r.start, first_ran[r.name]) for r in found.results if r.name in first_ran]
        problems += audit.check_rate(spans, METERED_PER_MINUTE)
        await self._check_bills()

    async def _check_bills(self) -> None:
        found = self.findings
        await self._app.admin("GET", "usage")  # which first writes what the ledger has in memory
        with database.reading(database.ledger_path(DEFAULT_STATE_DIR, self._app.name)) as db:
            rows = list(database.read_rows(db, 0, time.time()))
        found.billed = len(rows)
        billed = [row.request_id for row in rows if row.tenant != JOBS_TENANT]
        found.problems += audit.check_bills(found.results, billed, found.episodes)
        if self.runs_jobs:
            found.jobs = self._jobs.summary
            found.problems += self._jobs.check(row for row in rows if row.tenant == JOBS_TENANT)

    async def _check_capacity(self, tenant: str, model: str, count: int, engines: int = 1) -> None:
        """Check that `count` requests can still run at once, on at least this many engines."""
        since = time.monotonic()
        requests = [
            Request(tenant, n, model, "interactive", f"{n} {since}", 150) for n in range(count)
        ]
        endings = Counter(
            ending for ending, _ in await asyncio.gather(*map(self._app.send, requests))
        )
        ran = [attempt for attempt in read_attempts(self._app.records) if attempt.start >= since]
        used = len({attempt.engine for attempt in ran})
        at_once = audit.peak(ran)
        if endings != {Ending.WHOLE: count} or at_once < count or used < engines:
            problem = f"of {count} on {model}, {at_once} ran at once, on {used} engines"
            self.findings.problems.append(f"Afterwards, {problem}: {dict(endings)}")
