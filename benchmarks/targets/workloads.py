"""The simulated workloads. Each public function runs one with every setup, and yields figures."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from benchmarks.targets.figures import Figure, relative
from benchmarks.targets.setups import FCFS, NO_GATE, Setup
from serving.simulated.scheduler import SchedulerLimits
from serving.simulation import (
    Request,
    Run,
    evenly,
    percentile,
    poisson,
    read_trace,
    simulate,
    speed_up,
    summarise,
)
from serving.simulation.results import OUTPUT_WEIGHT
from serving.simulation.workload import Lengths

WARM_UP = 20.0  # seconds at the start of a run that throughput and shares leave out
GAP_WINDOW = 60  # seconds over which service is compared, as in the VTC paper
ARENA_PASSES = 16


@dataclass(frozen=True)
class Bench:
    """What every workload needs: the folder of traces, the setups to compare, and a seed."""

    traces: Path
    setups: Sequence[Setup]
    seed: int = 0

    def lengths(self, trace: str) -> tuple[Lengths, ...]:
        """Return the input and output lengths of each request in a trace."""
        return tuple(request.lengths for request in read_trace(self.traces / trace))

    def each(
        self, measure: Callable[[Setup], tuple[float, ...]], *more: Setup
    ) -> list[dict[str, float]]:
        """Call `measure` with every setup, and return a dict by setup for each of its numbers."""
        results = {setup.name: measure(setup) for setup in (*self.setups, *more)}
        return [
            dict(zip(results, each, strict=True)) for each in zip(*results.values(), strict=True)
        ]


def flood(bench: Bench) -> Iterator[Figure]:
    """One tenant floods four H100s. Is a light tenant still quick, and is throughput kept?"""
    for trace in ("azure_conv", "azure_code"):
        yield from _flood(bench, trace, f"Flood, {trace}", slower=1, kv_share=1, target=0.25)


def slow_flood(bench: Bench) -> Iterator[Figure]:
    """The same flood on engines that are 8 times slower, with a quarter of the KV cache."""
    for trace in ("azure_conv", "azure_code"):
        yield from _flood(bench, trace, f"Slow flood, {trace}", slower=8, kv_share=0.25, target=2)


def burst(bench: Bench) -> Iterator[Figure]:
    """Interactive users arrive at a pool full of batch work. Are they quick, and is none lost?"""
    draw = random.Random(bench.seed)
    chat = bench.lengths("azure_conv.csv")
    sizes = [(draw.randint(1000, 3000), draw.randint(1000, 2000)) for _ in range(1600)]
    batch = [Request(0.0, *size, tenant="batch", objective="batch") for size in sizes]
    rate = 0.3 * 4 * _capacity(chat)
    users = poisson(rate, 20, chat, start=30, seed=bench.seed, tenant="users", objective="users")
    objectives = [
        {"name": "users", "priority": 10},
        {"name": "batch", "priority": -10, "ttl": "none"},
    ]

    def measure(setup: Setup) -> tuple[float, ...]:
        config = setup.config(4, objectives=objectives)
        run = simulate(config, [*batch, *users])
        lost = sum(1 for r in run.results if r.request.tenant == "batch" and not r.completed)
        return _p99_ttft(run, "users"), lost, simulate(config, batch).tokens_per_second()

    ttft, lost, alone = bench.each(measure)
    yield Figure("Burst over batch", "interactive p99 TTFT", "s", ttft, at_most=0.5)
    yield Figure("Burst over batch", "batch requests lost", "", lost, at_most=0)
    yield Figure("Batch alone", "throughput", "%", relative(alone, NO_GATE.name), at_least=0.95)


def arena(bench: Bench) -> Iterator[Figure]:
    """Real tenants offer twice the capacity. How evenly are they served, compared with FCFS?

    One pass of the trace would fit in an H100's batch all at once, so it is played several times.
    """
    trace = read_trace(bench.traces / "vtc_arena.csv")
    span = trace[-1].arrival
    looped = [replace(r, arrival=r.arrival + n * span) for n in range(ARENA_PASSES) for r in trace]
    workload = speed_up(looped, 2 * _capacity(tuple(r.lengths for r in trace)) * span / len(trace))

    def measure(setup: Setup) -> tuple[float, ...]:
        return (_service_gap(simulate(setup.config(1), workload, until=workload[-1].arrival)),)

    [gap] = bench.each(measure, FCFS)
    gap = relative(gap, FCFS.name)
    yield Figure("vtc_arena, 2x overload", "service gap, of FCFS's", "x", gap, at_most=0.5)


def weights(bench: Bench) -> Iterator[Figure]:
    """Four tenants of different weights all flood. Do their shares follow the weights?"""
    chat = bench.lengths("azure_conv.csv")
    shares = {f"t{n}": n for n in (1, 2, 3, 4)}
    tenants = [{"name": name, "weight": weight} for name, weight in shares.items()]
    floods = (
        poisson(_capacity(chat), 80, chat, seed=bench.seed + weight, tenant=name)
        for name, weight in shares.items()
    )
    workload = list(itertools.chain(*floods))

    def measure(setup: Setup) -> tuple[float, ...]:
        service = simulate(setup.config(1, tenants=tenants), workload, until=80).service(WARM_UP)
        fair_share = sum(service.values()) / sum(shares.values())
        return (
            max(abs(service[name] / (fair_share * weight) - 1) for name, weight in shares.items()),
        )

    [error] = bench.each(measure)
    yield Figure("Weights 1:2:3:4", "worst error of a share", "%", error, at_most=0.03)


def deadlines(bench: Bench) -> Iterator[Figure]:
    """Requests with mixed TTFT targets offer twice the capacity. How many are on time?"""
    chat = bench.lengths("azure_conv.csv")
    targets = (0.5, 2, 10)
    duration = 70
    objectives = [{"name": f"{ttft}s", "ttft": ttft, "onMiss": "shed"} for ttft in targets]
    draw = random.Random(bench.seed)
    capacity = 2 * _capacity(chat)
    workload = [
        replace(request, tenant=draw.choice("abcd"), objective=f"{draw.choice(targets)}s")
        for request in poisson(2 * capacity, duration, chat, seed=bench.seed)
    ]

    def measure(setup: Setup) -> tuple[float, ...]:
        results = simulate(setup.config(2, objectives=objectives), workload).results
        met = [r for r in results if r.on_time and WARM_UP <= (r.dispatched_at or 0) < duration]
        possible = capacity * (duration - WARM_UP)
        tokens = sum(sum(result.request.lengths) for result in met)
        return len(met) / possible, tokens / (possible * fmean(map(sum, chat)))

    requests, tokens = bench.each(measure)
    yield Figure("Deadlines, 2x overload", "on time, of capacity", "%", requests, at_least=0.9)
    yield Figure("Deadlines, 2x overload", "the same in tokens", "%", tokens)


def prefixes(bench: Bench) -> Iterator[Figure]:
    """Prompts share prefixes across eight replicas. How often do they hit the cache?"""
    for name, hits in (("conversation", 0.13), ("synthetic", 0.25)):
        yield from _prefixes(bench, f"mooncake_{name}", hits)


def _flood(
    bench: Bench, trace: str, name: str, slower: int, kv_share: float, target: float
) -> Iterator[Figure]:
    duration = 100 * slower
    lengths = bench.lengths(f"{trace}.csv")
    engine = {
        "speed": 1 / slower,
        "num-gpu-blocks-override": int(SchedulerLimits.num_blocks * kv_share),
    }
    heavy = poisson(170 / slower, duration, lengths, seed=bench.seed, tenant="heavy")
    light = poisson(2 / slower, duration, [(300, 100)], seed=bench.seed + 1, tenant="light")

    def measure(setup: Setup) -> tuple[float, ...]:
        run = simulate(setup.config(4, engine), [*heavy, *light], until=duration)
        return _p99_ttft(run, "light"), run.tokens_per_second(WARM_UP * slower)

    ttft, throughput = bench.each(measure)
    yield Figure(name, "light p99 TTFT", "s", ttft, at_most=target)
    yield Figure(name, "throughput", "%", relative(throughput, NO_GATE.name), at_least=0.95)


def _prefixes(bench: Bench, trace: str, target: float) -> Iterator[Figure]:
    workload = speed_up(read_trace(bench.traces / f"{trace}.jsonl"), 2)

    def measure(setup: Setup) -> tuple[float, ...]:
        summary = summarise(simulate(setup.config(8), workload).results)
        return summary.cached_share, summary.ttft_mean

    hits, ttft = bench.each(measure)
    yield Figure(trace, "prefix hits", "%", hits, at_least=target)
    yield Figure(trace, "mean TTFT, of no gate's", "x", relative(ttft, NO_GATE.name), at_most=0.65)


@functools.cache
def _capacity(lengths: tuple[Lengths, ...]) -> float:
    """Return the requests a second that one ungated replica serves when it never runs dry."""
    drawn = random.Random(0).choices(lengths, k=12_000)
    run = simulate(NO_GATE.config(1), evenly(1000, 12, drawn), until=80)
    return run.tokens_per_second(WARM_UP) / fmean(map(sum, lengths))


def _p99_ttft(run: Run, tenant: str) -> float:
    """Return a tenant's p99 TTFT. A request with no answer counts with the time that it waited."""
    own = (result for result in run.results if result.request.tenant == tenant)
    waits = ((r.first_token_at or r.ended_at or run.duration) - r.request.arrival for r in own)
    return percentile(waits, 99)


def _service_gap(run: Run) -> float:
    """Return the VTC paper's service difference, in the window where it is largest.

    It is the sum of how far each tenant that wanted more was behind the best served one.
    """
    gaps = []
    for start in range(0, int(run.duration - GAP_WINDOW) + 1, 5):
        service = run.service(start, start + GAP_WINDOW)
        demand = Counter[str]()
        for request in (result.request for result in run.results):
            if start <= request.arrival < start + GAP_WINDOW:
                demand[request.tenant] += (
                    request.input_tokens + OUTPUT_WEIGHT * request.output_tokens
                )
        most = max(service.values())
        gaps.append(sum(min(most - got, abs(demand[name] - got)) for name, got in service.items()))
    return max(gaps)
