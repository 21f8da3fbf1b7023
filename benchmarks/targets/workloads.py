"""The workloads other than `floods`. Each public function runs one, and yields its figures."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure, relative
from benchmarks.targets.setups import EPP, FCFS, LIMITS, NO_GATE, Json, Setup
from serving.simulated.scheduler import SchedulerLimits
from serving.simulation import (
    Request,
    Run,
    evenly,
    percentile,
    poisson,
    read_trace,
    speed_up,
    summarise,
)
from serving.simulation.results import OUTPUT_WEIGHT
from serving.simulation.workload import Lengths

WARM_UP = 20.0  # seconds at the start of a run that throughput and shares leave out
GAP_WINDOW = 60  # seconds over which service is compared, as in the VTC paper
ARENA_PASSES = 16
BASELINES = (NO_GATE, EPP, *LIMITS)
SLOWER = 8  # how many times slower the engines of `slow_flood` are


def slow_flood(bench: Bench) -> Iterator[Figure]:
    """One tenant floods engines that are 8 times slower, with a quarter of the KV cache."""
    duration = 100 * SLOWER
    light = poisson(2 / SLOWER, duration, [(300, 100)], seed=bench.seed + 1, tenant="light")
    for trace in ("azure_conv", "azure_code"):
        lengths = bench.lengths(f"{trace}.csv")
        heavy = poisson(170 / SLOWER, duration, lengths, seed=bench.seed, tenant="heavy")
        measure = partial(_measure_slow_flood, [*heavy, *light], duration)
        ttft, throughput = bench.each(measure, bench.chosen(BASELINES, NO_GATE))
        name = f"Slow flood, {trace}"
        yield Figure(name, "light p99 TTFT", "s", ttft, at_most=2)
        yield Figure(name, "throughput", "%", relative(throughput, NO_GATE.name), at_least=0.95)


def _measure_slow_flood(workload: list[Request], until: float, setup: Setup) -> tuple[float, ...]:
    engine = {"speed": 1 / SLOWER, "num-gpu-blocks-override": SchedulerLimits.num_blocks // 4}
    run = setup.run(4, workload, until, engine_args=engine)
    return p99_ttft(run, "light"), run.tokens_per_second(WARM_UP * SLOWER)


def burst(bench: Bench) -> Iterator[Figure]:
    """Interactive users arrive at a pool full of batch work. Are they quick, and is none lost?"""
    draw = random.Random(bench.seed)
    chat = bench.lengths("azure_conv.csv")
    sizes = [(draw.randint(1000, 3000), draw.randint(1000, 2000)) for _ in range(1600)]
    batch = [Request(0.0, *size, tenant="batch", objective="batch") for size in sizes]
    rate = 0.3 * 4 * capacity(chat)
    users = poisson(rate, 20, chat, start=30, seed=bench.seed, tenant="users", objective="users")
    measure = partial(_measure_burst, batch, users)
    ttft, lost, alone = bench.each(measure, bench.chosen(BASELINES, NO_GATE))
    yield Figure("Burst over batch", "interactive p99 TTFT", "s", ttft, at_most=0.5)
    yield Figure("Burst over batch", "batch requests lost", "", lost, at_most=0)
    yield Figure("Batch alone", "throughput", "%", relative(alone, NO_GATE.name), at_least=0.95)


def _measure_burst(batch: list[Request], users: list[Request], setup: Setup) -> tuple[float, ...]:
    objectives = [
        {"name": "users", "priority": 10},
        {"name": "batch", "priority": -10, "ttl": "none"},
    ]
    run = setup.run(4, [*batch, *users], objectives=objectives)
    lost = sum(1 for r in run.results if r.request.tenant == "batch" and not r.completed)
    alone = setup.run(4, batch, objectives=objectives)
    return p99_ttft(run, "users"), lost, alone.tokens_per_second()


def arena(bench: Bench) -> Iterator[Figure]:
    """Real tenants offer twice the capacity. How evenly are they served, compared with FCFS?

    One pass of the trace would fit in an H100's batch all at once, so it is played several times.
    """
    trace = read_trace(bench.traces / "vtc_arena.csv")
    span = trace[-1].arrival
    looped = [replace(r, arrival=r.arrival + n * span) for n in range(ARENA_PASSES) for r in trace]
    workload = speed_up(looped, 2 * capacity(tuple(r.lengths for r in trace)) * span / len(trace))
    [gap] = bench.each(partial(_measure_arena, workload), bench.chosen(BASELINES, FCFS))
    gap = relative(gap, FCFS.name)
    yield Figure("vtc_arena, 2x overload", "service gap, of FCFS's", "x", gap, at_most=0.5)


def _measure_arena(workload: list[Request], setup: Setup) -> tuple[float, ...]:
    return (_service_gap(setup.run(1, workload, until=workload[-1].arrival)),)


def weights(bench: Bench) -> Iterator[Figure]:
    """Four tenants of different weights all flood. Do their shares follow the weights?"""
    chat = bench.lengths("azure_conv.csv")
    shares = {f"t{n}": n for n in (1, 2, 3, 4)}
    floods = (
        poisson(capacity(chat), 80, chat, seed=bench.seed + weight, tenant=name)
        for name, weight in shares.items()
    )
    measure = partial(_measure_weights, list(itertools.chain(*floods)), shares)
    [error] = bench.each(measure, bench.chosen(BASELINES))
    yield Figure("Weights 1:2:3:4", "worst error of a share", "%", error, at_most=0.03)


def _measure_weights(
    workload: list[Request], shares: dict[str, int], setup: Setup
) -> tuple[float, ...]:
    tenants = [{"name": name, "weight": weight} for name, weight in shares.items()]
    service = setup.run(1, workload, until=80, tenants=tenants).service(WARM_UP)
    fair_share = sum(service.values()) / sum(shares.values())
    return (max(abs(service[name] / (fair_share * weight) - 1) for name, weight in shares.items()),)


def deadlines(bench: Bench) -> Iterator[Figure]:
    """Requests with mixed TTFT targets offer twice the capacity. How many are on time?"""
    chat = bench.lengths("azure_conv.csv")
    targets = (0.5, 2, 10)
    duration = 70
    objectives = [{"name": f"{ttft}s", "ttft": ttft, "onMiss": "shed"} for ttft in targets]
    draw = random.Random(bench.seed)
    rate = 2 * capacity(chat)
    workload = [
        replace(request, tenant=draw.choice("abcd"), objective=f"{draw.choice(targets)}s")
        for request in poisson(2 * rate, duration, chat, seed=bench.seed)
    ]
    measure = partial(_measure_deadlines, workload, objectives, duration)
    met, met_tokens = bench.each(measure, bench.chosen(BASELINES))
    possible = rate * (duration - WARM_UP)
    requests = {name: count / possible for name, count in met.items()}
    tokens = {name: n / (possible * fmean(map(sum, chat))) for name, n in met_tokens.items()}
    yield Figure("Deadlines, 2x overload", "on time, of capacity", "%", requests, at_least=0.9)
    yield Figure("Deadlines, 2x overload", "the same in tokens", "%", tokens)


def _measure_deadlines(
    workload: list[Request], objectives: list[Json], duration: float, setup: Setup
) -> tuple[float, ...]:
    results = setup.run(2, workload, objectives=objectives).results
    met = [r for r in results if r.on_time and WARM_UP <= (r.dispatched_at or 0) < duration]
    return len(met), sum(sum(result.request.lengths) for result in met)


def prefixes(bench: Bench) -> Iterator[Figure]:
    """Prompts share prefixes across eight replicas. How often do they hit the cache?"""
    for name, hits in (("conversation", 0.16), ("synthetic", 0.36)):
        yield from _prefixes(bench, f"mooncake_{name}", hits)


def _prefixes(bench: Bench, trace: str, target: float) -> Iterator[Figure]:
    workload = speed_up(read_trace(bench.traces / f"{trace}.jsonl"), 2)
    hits, ttft = bench.each(partial(_measure_prefixes, workload), bench.chosen(BASELINES, NO_GATE))
    yield Figure(trace, "prefix hits", "%", hits, at_least=target)
    yield Figure(trace, "mean TTFT, of no gate's", "x", relative(ttft, NO_GATE.name), at_most=0.65)


def _measure_prefixes(workload: list[Request], setup: Setup) -> tuple[float, ...]:
    summary = summarise(setup.run(8, workload).results)
    return summary.cached_share, summary.ttft_mean


@functools.cache
def capacity(lengths: tuple[Lengths, ...]) -> float:
    """Return the requests a second that one ungated replica serves when it never runs dry."""
    drawn = random.Random(0).choices(lengths, k=12_000)
    run = NO_GATE.run(1, evenly(1000, 12, drawn), until=80)
    return run.tokens_per_second(WARM_UP) / fmean(map(sum, lengths))


def p99_ttft(run: Run, tenant: str) -> float:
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
