"""Steady load in which nothing repeats, with departures and rollouts. Does anything grow?"""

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
from benchmarks.endurance.asks import Ask
from benchmarks.endurance.cluster import ON_THE_HEAD
from benchmarks.endurance.load import Load, Result, in_any_form
from benchmarks.endurance.witness import read_attempts
from serving.fleet import keeper

RATE = 25.0
SAMPLES = 60
SAMPLES_A_ROLLOUT = 4
PARTS = 5


class Sample(NamedTuple):
    megabytes: float
    descriptors: float
    tasks: float


# What the last fifth may have over the one before. Open requests come and go.
SLACK = Sample(megabytes=3, descriptors=15, tasks=25)


@dataclass
class Soaked:
    minutes: float
    results: list[Result] = field(default_factory=list)
    samples: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    pids: dict[str, int] = field(default_factory=dict)
    rollouts: int = 0
    problems: list[str] = field(default_factory=list)


def draw(rng: random.Random, number: int) -> Ask:
    objective = rng.choice(["interactive", "batch"])
    prompt = rng.randbytes(rng.randrange(10, 2000)).hex()
    ask = Ask(f"tenant{number}", number, "chat", objective, prompt, rng.randrange(1, 14))
    return in_any_form(ask, rng, leaving=0.2)


async def soak(app: App, minutes: float, seed: int) -> Soaked:
    soaked, rng = Soaked(minutes), random.Random(seed)
    objectives = [{"name": "interactive", "priority": 10}, {"name": "batch", "priority": -10}]
    model = app.model("chat", 2, {"nodeLabels": ON_THE_HEAD})
    try:
        await app.start({"gateways": 1, "models": [model], "objectives": objectives})
        async with Load(app, draw, RATE, seed) as load:
            soaked.results, start = load.results, time.monotonic()
            for nth in range(1, SAMPLES + 1):
                await asyncio.sleep(start + nth * minutes * 60 / SAMPLES - time.monotonic())
                await _sample(app, soaked)
                if nth % SAMPLES_A_ROLLOUT == 0 and await app.is_healthy():
                    await faults.roll(app, rng)
                    soaked.rollouts += 1
        await until(app.is_idle, "the counts to be zero")
    except Stuck as error:
        soaked.problems.append(str(error))
    soaked.problems += audit.check_endings(soaked.results, [])
    soaked.problems += audit.check_attempts(soaked.results, read_attempts(app.records))
    for name, samples in soaked.samples.items():
        soaked.problems += (f"{name}: {growth}" for growth in check_level(samples))
    await app.cluster.delete(app.name)
    return soaked


def medians(samples: Sequence[Sample]) -> list[Sample]:
    """Of each fifth of the run."""
    size = len(samples) // PARTS
    parts = (samples[nth * size : (nth + 1) * size] for nth in range(PARTS))
    return [Sample(*map(statistics.median, zip(*part, strict=True))) for part in parts]


def check_level(samples: Sequence[Sample]) -> Iterator[str]:
    *_, before, last = medians(samples)
    for name, was, now, slack in zip(Sample._fields, before, last, SLACK, strict=True):
        if now > was + slack:
            yield f"{name} still grew, from {was:.0f} to {now:.0f}"


async def _sample(app: App, soaked: Soaked) -> None:
    samples = soaked.samples

    def count_tasks(_: object) -> int:  # nested, so that Ray sends its code
        return sum(isinstance(each, asyncio.Task) for each in gc.get_objects())

    for pid, actor in app.cluster.actors(app.name).items():
        if actor["Kind"] != "replica" and (process := app.cluster.process(pid)):
            if soaked.pids.setdefault(actor["Kind"], pid) != pid:
                raise Stuck(f"The soak's {actor['Kind']} has restarted, which would hide a leak.")
            namespace = keeper.NAMESPACE if actor["Kind"] == "keeper" else "serve"
            handle: Any = ray.get_actor(actor["Name"], namespace)
            tasks = await handle.__ray_call__.remote(count_tasks)
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                sample = Sample((memory.rss - memory.shared) / 1e6, process.num_fds(), tasks)
                samples[actor["Kind"]].append(sample)
    print("soak:", {kind: tuple(map(round, s[-1])) for kind, s in samples.items()}, file=sys.stderr)
