"""A batch job beside chat. It should take all that chat leaves, and chat should hardly notice."""

import math
import random
from collections.abc import Iterator
from functools import partial
from statistics import fmean, median

from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure
from benchmarks.targets.setups import DEFAULT, NO_GATE, Setup
from benchmarks.targets.workloads import capacity, p99_ttft
from serving.simulation import Request, SimulationError, poisson, simulate
from serving.simulation.workload import Lengths

REPLICAS = 4
CHAT_LOAD = 0.3  # of the pool's capacity
DURATION = 100.0
WARM_UP = 30.0  # the job runs alone until then, and throughput leaves that out
LINES = 40_000  # more than the pool can answer in the time
OBJECTIVES = [{"name": "batch", "priority": -1, "ttl": "none"}]  # the band that a job's lines get


def batch_beside_chat(bench: Bench) -> Iterator[Figure]:
    """Chat joins a pool that a job has filled. Is chat quick, and is the pool kept at its peak?"""
    draw = random.Random(bench.seed)
    chat = bench.lengths("azure_conv.csv")
    rate = CHAT_LOAD * REPLICAS * capacity(chat)
    users = poisson(rate, DURATION - WARM_UP, chat, start=WARM_UP, seed=bench.seed, tenant="chat")
    jobs = {
        "chat": chat,
        "code": bench.lengths("azure_code.csv"),
        "long answers": tuple(
            (draw.randint(100, 900), draw.randint(200, 1800)) for _ in range(999)
        ),
    }
    pending = {}
    for name, lengths in jobs.items():
        lines = [Request(0.0, *draw.choice(lengths), "batch", "batch") for _ in range(LINES)]
        peaks = {"chat": _peak(chat), "batch": _peak(lengths)}
        pending[name] = bench.each(partial(_measure, users, lines, peaks), bench.chosen([NO_GATE]))
    for name, (ttft, throughput, gap) in pending.items():
        yield Figure(f"Job beside chat, {name}", "chat's p99 TTFT", "s", ttft, at_most=0.25)
        yield Figure(f"Job beside chat, {name}", "throughput, of peak", "%", throughput, 0.95)
        yield Figure(f"Job beside chat, {name}", "chat's median gap between tokens", "ms", gap)


def _peak(lengths: tuple[Lengths, ...]) -> float:
    """Return the tokens a second that the ungated pool serves of these, when it never runs dry."""
    return REPLICAS * capacity(lengths) * fmean(map(sum, lengths))


def _measure(
    users: list[Request], lines: list[Request], peaks: dict[str, float], setup: Setup
) -> tuple[float, ...]:
    """Return chat's p99 TTFT, the sum of both tenants' shares of their peaks, and chat's pace."""
    config = setup.config(REPLICAS, objectives=OBJECTIVES)
    # It runs a little longer than chat does, so that chat's last requests get their first tokens.
    run = simulate(config, users, jobs=[lines], until=DURATION + 5, report_every=setup.report_every)
    if setup == DEFAULT and len(run.results) == len(users) + len(lines):
        raise SimulationError("the job ran out of lines")
    settled = [each for each in run.samples if WARM_UP < each.time <= DURATION]
    seconds_at_peak = sum(
        (each.input_tokens[tenant] + each.output_tokens[tenant]) / peak
        for each in settled
        for tenant, peak in peaks.items()
    )
    gaps = [
        ((each.latency or 0) - (each.ttft or 0)) / each.output_tokens
        for each in run.results
        if each.request.tenant == "chat" and each.completed
    ]
    gap = 1000 * median(gaps or [math.nan])
    return p99_ttft(run, "chat"), seconds_at_peak / (DURATION - WARM_UP), gap
