"""The floods. Whatever it is that overloads four H100s, a light tenant should hardly notice."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure, relative
from benchmarks.targets.setups import (
    DEFAULT,
    EPP,
    LIMITS,
    NO_GATE,
    NO_PLUGIN,
    PRIORITY,
    Json,
    Setup,
)
from serving.simulated.scheduler import SchedulerLimits, step_ms
from serving.simulation import Request, Run, SimulationError, assign, percentile, poisson
from serving.simulation.workload import Lengths

REPLICAS = 4
LIGHT_RATE = 2.0  # requests a second
LIGHT_LENGTHS = (300, 100)  # the means
LIGHT_STOPS_EARLY = 15.0  # seconds, so that its last requests can finish
# A seed scales each synthetic flood's mean input, mean output, list length and load, each by its
# own factor between the inverse of this and this.
VARIATION = 1.25
EQUAL_TENANTS = 200

TTFT = "light p99 TTFT"
WHOLE_ANSWER = "light whole answer, of alone"
THROUGHPUT = "throughput"


class Sender:
    """Draws one flood's requests for one seed. All are the tenant `heavy`'s."""

    def __init__(self, bench: Bench, name: str, duration: float) -> None:
        self._bench = bench
        self._duration = duration
        self._draw = random.Random(f"{name} {bench.seed}")

    def trace(self, name: str, rate: float, **fields: Any) -> list[Request]:
        """Return requests whose lengths are drawn from a trace."""
        return self._poisson(rate, self._bench.lengths(f"{name}.csv"), **fields)

    def synthetic(self, means: Lengths, rate: float, **fields: Any) -> list[Request]:
        """Return requests of about these mean lengths.

        A prompt is within half of its mean. Answers have a long tail, as real ones do.
        """
        prompt, output = (mean * self._factor() for mean in means)
        rate *= self._factor() * sum(means) / (prompt + output)
        draw = self._draw
        return [
            replace(
                request,
                input_tokens=math.ceil(prompt * draw.uniform(0.5, 1.5)),
                output_tokens=math.ceil(min(draw.gammavariate(2, output / 2), 5 * output)),
            )
            for request in self._poisson(rate, (means,), **fields)
        ]

    def lists(self, prompts: int, means: Lengths, rate: float) -> list[Request]:
        """Return lists of about this many prompts, each of about these mean lengths."""
        factor = self._factor()
        lists = []
        for each in self.synthetic(means, rate / factor):
            count = math.ceil(prompts * factor * self._draw.uniform(0.2, 1.8))
            prompt, output = (count * length for length in each.lengths)
            lists.append(replace(each, input_tokens=prompt, output_tokens=output, sequences=count))
        return lists

    def spread(self, requests: list[Request], tenants: int) -> list[Request]:
        """Return the requests, each given to one of this many tenants at random."""
        return [replace(each, tenant=f"heavy-{self._draw.randrange(tenants)}") for each in requests]

    def light(self) -> list[Request]:
        """Return the light tenant's requests, whose lengths are within half of their means."""
        draw = self._draw
        prompt, output = LIGHT_LENGTHS
        lengths = [
            (round(prompt * draw.uniform(0.5, 1.5)), round(output * draw.uniform(0.5, 1.5)))
            for _ in range(1000)
        ]
        duration = self._duration - LIGHT_STOPS_EARLY
        return poisson(LIGHT_RATE, duration, lengths, seed=draw.getrandbits(32), tenant="light")

    def _poisson(self, rate: float, lengths: tuple[Lengths, ...], **fields: Any) -> list[Request]:
        seed = self._draw.getrandbits(32)
        return poisson(rate, self._duration, lengths, seed=seed, tenant="heavy", **fields)

    def _factor(self) -> float:
        return math.pow(VARIATION, self._draw.uniform(-1, 1))


@dataclass(frozen=True)
class Flood:
    """One kind of overload, and how long it must run to settle."""

    requests: Callable[[Sender], list[Request]]
    duration: float = 100.0
    warm_up: float = 20.0  # seconds that throughput leaves out; the light tenant's figures do not
    engine_args: Json = field(default_factory=dict)
    more_setups: tuple[Setup, ...] = ()


def _several_kinds(send: Sender) -> list[Request]:
    """Return every kind at once, from three tenants.

    Each sends the same mix. Otherwise fairness would change the mix that is served, and so what a
    token costs, and throughputs could not be compared.
    """
    kinds = [
        *send.trace("azure_conv", 25),
        *send.trace("azure_code", 25, streamed=False),
        *send.trace("servegen_reasoning", 8, resumable=False),
        *send.synthetic((45_000, 300), 0.7),
        *send.lists(100, (200, 100), 0.5),
    ]
    return send.spread(kinds, 3)


FLOODS = {
    "chat": Flood(lambda send: send.trace("azure_conv", 170), more_setups=LIMITS),
    "code": Flood(lambda send: send.trace("azure_code", 170), more_setups=LIMITS),
    "reasoning": Flood(lambda send: send.trace("servegen_reasoning", 40), 200, 80),
    "long-reasoning": Flood(lambda send: send.synthetic((500, 6000), 12), 500, 200),
    "documents": Flood(lambda send: send.synthetic((45_000, 300), 4), 150, 30),
    "unstreamed": Flood(lambda send: send.trace("azure_conv", 170, streamed=False)),
    "prompt-lists": Flood(lambda send: send.lists(500, (200, 100), 3), 70),
    "few-slots": Flood(
        lambda send: send.synthetic((500, 2000), 8, resumable=False),
        duration=120,
        warm_up=30,
        engine_args={"max-num-seqs": 8},
    ),
    "small-cache": Flood(
        lambda send: send.synthetic((2000, 1000), 30),
        engine_args={"num-gpu-blocks-override": 4000},
    ),
    "several-kinds": Flood(_several_kinds, 150, 50),
}


@dataclass(frozen=True)
class Trial:
    """One flood as a seed has drawn it, which a worker can run with any setup."""

    name: str
    heavy: list[Request]
    light: list[Request]

    @classmethod
    def draw(cls, bench: Bench, name: str) -> "Trial":
        send = Sender(bench, name, FLOODS[name].duration)
        return cls(name, FLOODS[name].requests(send), send.light())

    def measure_light(self, setup: Setup) -> tuple[float, ...]:
        """Return the light tenant's p99 TTFT and mean whole answer, and the pool's throughput.

        A light request that is not answered, even one rejected at once, waits to the run's end.
        """
        run = self.run(setup)
        end = FLOODS[self.name].duration
        own = [result for result in run.results if result.request.tenant == "light"]
        ttfts = [(r.first_token_at or end) - r.request.arrival for r in own]
        wholes = [((r.completed and r.ended_at) or end) - r.request.arrival for r in own]
        return percentile(ttfts, 99), fmean(wholes), self._throughput(run)

    def measure_waste(self, setup: Setup) -> tuple[float, ...]:
        """Return the throughput, and the share of tokens that were computed twice."""
        run = self.run(setup)
        return self._throughput(run), run.recomputed_share

    def _throughput(self, run: Run) -> float:
        return run.tokens_per_second(FLOODS[self.name].warm_up)

    def run(self, setup: Setup) -> Run:
        flood = FLOODS[self.name]
        # The best case for priority scheduling is that somebody has marked the light tenant.
        objectives = [{"name": "urgent", "priority": 1}] if setup.by_priority else []
        light = assign(self.light, objective="urgent") if objectives else self.light
        run = setup.run(
            REPLICAS,
            [*self.heavy, *light],
            flood.duration,
            engine_args=flood.engine_args,
            objectives=objectives,
        )
        if self.heavy and setup == NO_GATE:
            settled = [sample for sample in run.samples if sample.time > flood.warm_up]
            if not all(sample.engine_waiting for sample in settled):
                raise SimulationError(f"the flood {self.name} does not keep the pool overloaded")
        return run


def floods(bench: Bench) -> Iterator[Figure]:
    """Is the light tenant still quick under each flood, and is throughput kept?"""
    pending = {}
    for trial in trials(bench):
        setups = bench.chosen((NO_GATE, EPP, PRIORITY, *FLOODS[trial.name].more_setups), NO_GATE)
        pending[f"Flood, {trial.name}"] = (
            bench.each(trial.measure_light, setups),
            bench.each(replace(trial, heavy=[]).measure_light, [NO_GATE]),
        )
    throughputs = []
    for name, ((ttft, whole, throughput), (_, alone, _)) in pending.items():
        slowdown = {setup: seconds / alone[NO_GATE.name] for setup, seconds in whole.items()}
        throughputs.append(relative(throughput, NO_GATE.name))
        yield Figure(name, TTFT, "s", ttft, at_most=0.25)
        yield Figure(name, WHOLE_ANSWER, "x", slowdown, at_most=4)
        yield Figure(name, THROUGHPUT, "%", throughputs[-1], at_least=0.9)
    in_all = [setup for setup in throughputs[0] if all(setup in each for each in throughputs)]
    mean = {setup: fmean(each[setup] for each in throughputs) for setup in in_all}
    yield Figure(f"Mean of {len(throughputs)} floods", THROUGHPUT, "%", mean, at_least=0.95)


def without_plugin(bench: Bench) -> Iterator[Figure]:
    """On engines with no plugin, as `endpoints` are, can the Router alone keep the light quick?

    It can only pause a flood that it can resume, and must wait out a prefill that has begun.
    """
    resumable = [each for each in trials(bench) if all(r.can_continue for r in each.heavy)]
    pending = [bench.each(trial.measure_light, [NO_PLUGIN]) for trial in resumable]
    for trial, (ttft, _, _) in zip(resumable, pending, strict=True):
        prefill = _prefill_seconds(max(request.input_tokens for request in trial.heavy))
        yield Figure(f"No plugin, {trial.name}", TTFT, "s", ttft, at_most=max(2, prefill))


def no_light_tenant(bench: Bench) -> Iterator[Figure]:
    """Where nobody is owed anything, does fairness cost nothing? No gate ignores the tenants."""
    pending = {}
    for trial in trials(bench, usual=("chat", "reasoning", "documents")):
        one = replace(trial, heavy=assign(trial.heavy, tenant="heavy"), light=[])
        many = replace(one, heavy=Sender(bench, "equal", 0).spread(one.heavy, EQUAL_TENANTS))
        pending[trial.name] = (
            bench.each(one.measure_waste, [NO_GATE]),
            bench.each(one.measure_waste, [DEFAULT]),
            bench.each(many.measure_waste, [DEFAULT]),
        )
    for flood, ((ungated, ungated_twice), *results) in pending.items():
        cases = ("One tenant alone", f"{EQUAL_TENANTS} equal tenants")
        for case, (throughput, twice) in zip(cases, results, strict=True):
            name = f"{case}, {flood}"
            kept = relative(throughput | ungated, NO_GATE.name)
            yield Figure(name, THROUGHPUT, "%", kept, at_least=0.98)
            yield Figure(name, "tokens computed twice", "%", twice | ungated_twice, at_most=0.05)


def trials(bench: Bench, usual: tuple[str, ...] = tuple(FLOODS)) -> list[Trial]:
    return [Trial.draw(bench, name) for name in bench.floods or usual]


def _prefill_seconds(tokens: int) -> float:
    """Return how long an idle engine takes over a prompt."""
    steps = math.ceil(tokens / SchedulerLimits.max_num_batched_tokens)
    return steps * step_ms(tokens // steps, 0, tokens**2 / 2 / steps) / 1000
