"""Faults, one after another, on an app under mixed load; then the audit."""

import asyncio
import itertools
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.endurance import audit
from benchmarks.endurance.app import App, Stuck, until
from benchmarks.endurance.asks import Ask, Ending, Json
from benchmarks.endurance.audit import Episode
from benchmarks.endurance.faults import Fault, faults_for
from benchmarks.endurance.load import Load, Result, in_any_form
from benchmarks.endurance.witness import Attempt, read_attempts

PLACES = 4  # on each engine of `code`. `chat` has the default gate
CAPPED = 3  # the concurrency of the tenant `capped`
METERED = 60  # the requests a minute of the tenant `metered`
TENANTS = {"search": 40, "flood": 40, "ads": 10, "capped": 6, "metered": 4}


@dataclass
class Findings:
    gateways: int
    results: list[Result] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    configs: int = 0
    billed: int = 0
    problems: list[str] = field(default_factory=list)


def args_for(app: App, gateways: int) -> Json:
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": PLACES}}
    code = {"flowControl": {"saturationController": gate}}
    return {
        "gateways": gateways,
        "models": [
            app.model("chat", 2, {"gpus": 1}, stallTimeout=6),
            app.model("code", 2, {"gpus": 1}, stallTimeout=6, **code),
        ],
        "objectives": [
            {"name": "interactive", "priority": 10, "ttft": "1s"},
            {"name": "standard"},
            {"name": "batch", "priority": -10, "ttl": "none"},
        ],
        "tenants": [
            {"name": "search", "weight": 2},
            {"name": "capped", "limits": {"concurrency": CAPPED}},
            {"name": "metered", "limits": {"requestsPerMinute": METERED}},
        ],
    }


def draw(rng: random.Random, number: int) -> Ask:
    (tenant,) = rng.choices(list(TENANTS), list(TENANTS.values()))
    objective = {"search": "interactive", "flood": "batch"}.get(tenant, "standard")
    model = "code" if rng.random() < 0.35 else "chat"
    prompt = f"{tenant} asks. " * rng.randrange(1, 200) + rng.randbytes(8).hex()
    tokens = 100 if rng.random() < 0.02 else rng.randrange(1, 14)
    return in_any_form(Ask(tenant, number, model, objective, prompt, tokens), rng, leaving=0.05)


class FaultRun:
    def __init__(self, app: App, gateways: int, seed: int, only: list[str]) -> None:
        self.findings = Findings(gateways)
        self._app, self._seed, self._random = app, seed, random.Random(seed)
        self._kinds = [f for f in faults_for(gateways) if not only or f.name in only]

    async def run(self, faults: int, requests: int, rate: float) -> Findings:
        app, found = self._app, self.findings
        try:
            await app.start(args_for(app, found.gateways))
            await self._inflict(faults, requests, rate)
            await until(app.is_idle, "the counts to be zero")
            await self._until_holding(self._needed())
            await self._audit()
            await self._fill()
            await app.cluster.delete(app.name)
            await self._until_holding(Counter())
        except Stuck as error:
            held = app.cluster.census(app.name)
            found.problems.append(f"{error}\n{held}\n{json.dumps(app.last_status, indent=1)}")
        found.problems += audit.check_endings(found.results, found.episodes)
        return found

    def _schedule(self) -> Iterator[Fault]:
        """Rounds that have each kind once before any comes again."""
        while True:
            for nth in range(max(fault.a_round for fault in self._kinds)):
                due = [fault for fault in self._kinds if fault.a_round > nth]
                yield from self._random.sample(due, len(due))

    async def _inflict(self, faults: int, requests: int, rate: float) -> None:
        found = self.findings
        async with Load(self._app, draw, rate, self._seed) as load:
            found.results = load.results
            applying = asyncio.create_task(self._keep_applying())
            try:
                for fault in self._schedule():
                    if len(found.episodes) >= faults and len(found.results) >= requests:
                        break
                    found.episodes.append(episode := await self._suffer(fault, load))
                    for problem in audit.check_endings(episode.failures(found.results), [episode]):
                        print(problem, file=sys.stderr)
                    failed = Counter(r.summary for r in episode.failures(found.results))
                    progress = f"{len(found.episodes)} faults, {len(found.results)} requests"
                    print(
                        f"{progress}: {fault.name}, {episode.recovery:.1f} s {dict(failed)}",
                        file=sys.stderr,
                    )
            finally:
                applying.cancel()

    async def _suffer(self, fault: Fault, load: Load) -> Episode:
        app, start = self._app, time.monotonic()
        doomed = await fault.harm(app, self._random)
        harmed = time.monotonic()

        async def recovered() -> bool:
            if not await app.is_healthy():
                return False
            actors = app.cluster.actors(app.name)
            serving = Counter(a["Kind"] for a in actors.values() if a["State"] == "ALIVE")
            listed = {*actors, *(replica["pid"] for replica in app.replicas)}
            return serving == self._actors() and not doomed & listed

        await until(recovered, f"recovery from '{fault.name}'")
        recovery = time.monotonic() - harmed
        await load.turn_over()
        await until(recovered, f"calm after '{fault.name}'")
        return Episode(fault, start, recovery, time.monotonic())

    async def _keep_applying(self) -> None:
        """Changes that restart nothing, at any moment of any fault."""
        rng = random.Random(self._seed)
        while True:
            await asyncio.sleep(rng.uniform(0, 4))
            self._app.args["objectives"][1]["priority"] = rng.randrange(-5, 10)
            self._app.args["tenants"][1]["weight"] = rng.uniform(0.5, 4)
            self.findings.configs += bool(await self._app.admin("PUT", "config", self._app.args))

    def _actors(self) -> Counter[str]:
        engines = sum(model["replicas"] for model in self._app.args["models"])
        return +Counter(
            Router=1, Fleet=1, keeper=1, Gateway=self.findings.gateways, replica=engines
        )

    def _needed(self) -> Counter[str]:
        actors = self._actors()
        return Counter({f"{kind} actors": count for kind, count in actors.items()}) + Counter(
            {
                "placement groups": actors["replica"],
                "replica processes": actors["replica"],
                "engine processes": 2 * actors["replica"],
                "Serve replica processes": 2 + actors["Gateway"],
            }
        )

    async def _until_holding(self, wanted: Counter[str]) -> None:
        async def holds() -> bool:
            return self._app.cluster.census(self._app.name) == wanted

        await until(holds, f"the app to hold just {dict(wanted)}")

    async def _audit(self) -> None:
        found = self.findings
        found.attempts = attempts = read_attempts(self._app.records)
        found.problems += audit.check_attempts(found.results, attempts)
        exempt = [episode for episode in found.episodes if episode.fault.may_pass_limits]
        attempts = [a for a in attempts if not any(e.covers(a.start) for e in exempt)]
        by_tenant = audit.peaks(attempts, lambda attempt: audit.tenant_of(attempt.request))
        found.problems += audit.check_limit(by_tenant, "capped", CAPPED)
        found.problems += audit.check_limit(audit.peaks(attempts, _engine), "code", PLACES)
        found.problems += self._check_rate()
        found.billed = (await self._app.admin("GET", "usage") or {})["total"]["requests"]
        if found.billed > len(found.results):
            found.problems.append(f"{found.billed} were billed, of {len(found.results)} sent")

    def _check_rate(self) -> Iterator[str]:
        """Only between restarts of the Router, since each begins with a full allowance."""
        found = self.findings
        sent = {r.name: r.start for r in found.results if audit.tenant_of(r.name) == "metered"}
        ran = sorted(sent[name] for name in sent.keys() & {a.request for a in found.attempts})
        restarts = [e for e in found.episodes if e.fault.may_restart_router]
        edges = [ran[0], *(at for e in restarts for at in (e.start, e.end)), ran[-1]] if ran else []
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            taken = sum(start <= at <= end for at in ran)
            if taken > METERED * (1 + (max(end - start, 0) + 5) / 60):
                yield f"metered ran {taken} requests in {end - start:.0f} s"

    async def _fill(self) -> None:
        """Every place of `code` and of `capped` can be had, and every engine of `chat` works."""
        app, numbers = self._app, itertools.count()
        for tenant, model, count in (
            ("full", "code", 2 * PLACES),
            ("capped", "chat", CAPPED),
            ("full", "chat", 30),
        ):
            since = time.monotonic()
            asks = [
                Ask(tenant, next(numbers), model, "interactive", f"{n} {since}", 150)
                for n in range(count)
            ]
            endings = Counter(ending for ending, _ in await asyncio.gather(*map(app.ask, asks)))
            ran = [attempt for attempt in read_attempts(app.records) if attempt.start >= since]
            engines, at_once = len(set(map(_engine, ran))), audit.peak(ran)
            unused = tenant == "full" and engines < len(
                app.last_status["models"][model]["replicas"]
            )
            if endings != {Ending.WHOLE: count} or at_once < count or unused:
                problem = f"of {count} on {model}, {at_once} ran at once, on {engines} engines"
                self.findings.problems.append(f"Afterwards, {problem}: {dict(endings)}")


def _engine(attempt: Attempt) -> str:
    return attempt.engine
