"""The soak: a long steady load, to see whether any of Sluice's processes keeps growing.

No tenant or prompt repeats, some clients leave early, and the model is rolled again and again.
"""

import asyncio
import contextlib
import gc
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import ray

from benchmarks.endurance import audit, faults
from benchmarks.endurance.app import App, Stuck, until
from benchmarks.endurance.cluster import ON_THE_HEAD
from benchmarks.endurance.load import Load, Result, in_any_form
from benchmarks.endurance.verdicts import Request
from benchmarks.endurance.witness import read_attempts
from serving.fleet import keeper

RATE = 25.0
SAMPLES = 60
SAMPLES_PER_ROLLOUT = 4
PARTS = 5


class Sample(NamedTuple):
    """The private memory, open files and asyncio tasks of one process at one moment."""

    megabytes: float
    descriptors: float
    tasks: float


# How far the run's last fifth may exceed the one before, since open requests come and go.
ALLOWED_GROWTH = Sample(megabytes=3, descriptors=15, tasks=25)


@dataclass
class SoakResult:
    """What a soak recorded, and the problems that it found."""

    minutes: float
    results: list[Result] = field(default_factory=list)
    samples: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    pids: dict[str, int] = field(default_factory=dict)
    rollouts: int = 0
    problems: list[str] = field(default_factory=list)


def draw(rng: random.Random, number: int) -> Request:
    objective = rng.choice(["interactive", "batch"])
    prompt = rng.randbytes(rng.randrange(10, 2000)).hex()
    request = Request(f"tenant{number}", number, "chat", objective, prompt, rng.randrange(1, 14))
    return in_any_form(request, rng, leaving=0.2)


async def soak(app: App, minutes: float, seed: int) -> SoakResult:
    found = SoakResult(minutes)
    rng = random.Random(seed)
    objectives = [{"name": "interactive", "priority": 10}, {"name": "batch", "priority": -10}]
    model = {"name": "chat", "replicas": 2, "roles": [app.role({"nodeLabels": ON_THE_HEAD})]}
    try:
        await app.start({"models": [model], "objectives": objectives})
        async with Load(app, draw, RATE, seed) as load:
            found.results = load.results
            start = time.monotonic()
            for nth in range(1, SAMPLES + 1):
                await asyncio.sleep(start + nth * minutes * 60 / SAMPLES - time.monotonic())
                await _sample(app, found)
                if nth % SAMPLES_PER_ROLLOUT == 0 and await app.is_healthy():
                    await faults.roll(app, rng)
                    found.rollouts += 1
        await until(app.is_idle, "the counts to be zero")
    except Stuck as error:
        found.problems.append(str(error))
    found.problems += audit.check_endings(found.results, [])
    found.problems += audit.check_attempts(found.results, read_attempts(app.records))
    for name, samples in found.samples.items():
        found.problems += (f"{name}: {growth}" for growth in check_no_growth(samples))
    await app.cluster.delete(app.name)
    return found


def medians(samples: Sequence[Sample]) -> list[Sample]:
    """Return the median sample of each fifth of the run."""
    size = len(samples) // PARTS
    parts = (samples[nth * size : (nth + 1) * size] for nth in range(PARTS))
    return [Sample(*map(statistics.median, zip(*part, strict=True))) for part in parts]


def check_no_growth(samples: Sequence[Sample]) -> Iterator[str]:
    """Yield each measure that was still growing at the end of the run."""
    *_, before, last = medians(samples)
    for name, was, now, slack in zip(Sample._fields, before, last, ALLOWED_GROWTH, strict=True):
        if now > was + slack:
            yield f"{name} still grew, from {was:.0f} to {now:.0f}"


async def _sample(app: App, found: SoakResult) -> None:
    samples = found.samples

    def count_tasks(_: object) -> int:  # nested, so that Ray sends its code
        return sum(isinstance(each, asyncio.Task) for each in gc.get_objects())

    for pid, actor in app.cluster.actors(app.name).items():
        if actor["Kind"] != "replica" and (process := app.cluster.process(pid)):
            if found.pids.setdefault(actor["Kind"], pid) != pid:
                raise Stuck(f"The soak's {actor['Kind']} has restarted, which would hide a leak.")
            namespace = keeper.NAMESPACE if actor["Kind"] == "keeper" else "serve"
            handle: Any = ray.get_actor(actor["Name"], namespace)
            tasks = await handle.__ray_call__.remote(count_tasks)
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                sample = Sample((memory.rss - memory.shared) / 1e6, process.num_fds(), tasks)
                samples[actor["Kind"]].append(sample)
    print("soak:", {kind: tuple(map(round, s[-1])) for kind, s in samples.items()}, file=sys.stderr)
