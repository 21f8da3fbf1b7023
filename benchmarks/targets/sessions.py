"""Coding agents replay the WEKA trace in a closed loop, with more or less context than fits."""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure
from benchmarks.targets.setups import DEFAULT, EPP, NO_GATE, Setup
from serving.simulated.scheduler import SchedulerLimits
from serving.simulation import Request, Result, Run, percentile, poisson, read_trace, simulate
from serving.simulation.workload import cut_pauses

TRACE = "weka_claude_code.jsonl"
MAX_THINK = 10.0
WARM_UP = 300.0  # seconds that every figure leaves out
MEASURED = {2: 1800.0, 8: 900.0}  # seconds, by the number of replicas
LAST_ANSWERS = 300.0  # the run goes on this much longer, so that no long wait is cut short
BASELINES = (NO_GATE, EPP)
AGENTS = "agents"


def sessions(bench: Bench, replicas: int) -> Iterator[Figure]:
    """Agents keep half, twice and four times the pool's cache alive. Do they keep their hits?"""
    setups = bench.chosen(BASELINES, *BASELINES)
    for load in (0.5, 2, 4):
        measure = partial(measure_agents, bench.traces, bench.seed, replicas, load, False)
        turns, hits, median, p99, rejected, _ = bench.each(measure, setups)
        better = max(BASELINES, key=lambda setup: turns[setup.name]).name
        least, most_median, most_p99 = (1.7, 0.1, 2.0) if load > 1 else (0.97, 1.03, 1.03)
        name = f"Agents, {load:g}x the cache of {replicas}"
        yield Figure(name, "turns a second", "/s", turns, at_least=least * turns[better])
        yield Figure(name, "median TTFT", "s", median, at_most=most_median * median[better])
        yield Figure(name, "p99 TTFT", "s", p99, at_most=most_p99 * p99[better])
        yield Figure(
            name, "prefix hits", "%", hits, at_least=0 if load > 1 else 0.97 * hits[better]
        )
        yield Figure(name, "turns rejected", "", rejected, at_most=0)
    measure = partial(measure_agents, bench.traces, bench.seed, replicas, 2, True)
    turns, *_, light = bench.each(measure, bench.chosen(BASELINES))
    name = f"Agents, 2x the cache of {replicas}, and chat"
    yield Figure(name, "light p99 TTFT", "s", light, at_most=0.25)
    yield Figure(name, "turns a second", "/s", turns)


def measure_agents(
    traces: Path, seed: int, replicas: int, load: float, with_chat: bool, setup: Setup
) -> tuple[float, ...]:
    """Return turns a second, hits, the median and p99 TTFT, rejections, and chat's p99 TTFT."""
    trace = _trace(traces / TRACE)
    context = fmean(turn.input_tokens for turn in trace)
    at_once = round(load * replicas * SchedulerLimits().kv_tokens / context)
    end = WARM_UP + MEASURED[replicas]
    workload = _workload(trace, at_once, seed)
    if with_chat:
        workload += poisson(replicas / 2, end, [(300, 100)], seed=seed, tenant="light")
    if setup is not DEFAULT:  # a baseline would lose turns to its TTL, and seem quick
        setup = replace(setup, flow_control=setup.flow_control | {"defaultRequestTTL": "none"})
    run = simulate(
        setup.config(replicas),
        workload,
        sessions=at_once,
        until=end + LAST_ANSWERS,
        report_every=setup.report_every,
        stop=partial(_all_answered, end),
    )
    agents = [result for result in run.results if result.request.tenant == AGENTS]
    ended = [each for each in agents if each.completed and WARM_UP <= (each.ended_at or 0) < end]
    waits = _waits(run, AGENTS, end)
    return (
        len(ended) / MEASURED[replicas],
        sum(each.cached_tokens for each in ended)
        / sum(each.request.input_tokens for each in ended),
        percentile(waits, 50),
        percentile(waits, 99),
        sum(1 for each in agents if each.retry_after and each.request.arrival >= WARM_UP),
        percentile(_waits(run, "light", end), 99),
    )


def _workload(trace: list[Request], at_once: int, seed: int) -> list[Request]:
    """Return sessions drawn from the trace, none of which shares a prefix with another.

    Those that are going at the start begin at a random turn, as if they had been going all along.
    """
    draw = random.Random(seed)
    by_session = defaultdict(list)
    for turn in trace:
        by_session[turn.session].append(turn)
    going = [
        [turn for turn in by_session[first.session] if turn.arrival >= first.arrival]
        for first in draw.choices(trace, k=at_once)
    ]
    later = draw.choices(list(by_session.values()), k=max(10 * at_once, 100))
    return [
        replace(
            turn,
            arrival=number,
            tenant=AGENTS,
            session=str(number),
            prefix_ids=(number, *turn.prefix_ids[1:]),
        )
        for number, turns in enumerate(itertools.chain(going, later))
        for turn in turns
    ]


def _all_answered(end: float, now: float, results: list[Result]) -> bool:
    return now >= end and all(
        each.first_token_at or each.ended_at for each in results if each.request.arrival < end
    )


def _waits(run: Run, tenant: str, end: float) -> list[float]:
    """Return a tenant's TTFTs. A request with no answer counts with the time that it waited."""
    return [
        (each.first_token_at or each.ended_at or run.duration) - each.request.arrival
        for each in run.results
        if each.request.tenant == tenant and WARM_UP <= each.request.arrival < end
    ]


@functools.cache
def _trace(path: Path) -> list[Request]:
    return cut_pauses(read_trace(path), MAX_THINK)
