"""Writes the results of the fault run and of the soak as Markdown tables."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.endurance.fault_run import Findings
from benchmarks.endurance.load import Result
from benchmarks.endurance.soak import Sample, SoakResult, medians
from benchmarks.endurance.verdicts import Ending


def fault_table(runs: Sequence[Findings]) -> Iterator[str]:
    for run in runs:
        counts = f"{len(run.episodes)} faults, {run.configs} configs applied meanwhile"
        yield f"With {run.gateways} gateways and {run.routers} Routers: {counts}."
        yield f"{_endings(run.results)}."
        if run.jobs:
            yield f"Beside them, {run.jobs}."
        yield f"{len(run.attempts):,} attempts on engines, {run.billed:,} requests in the ledger.\n"
    yield "| Fault | Times | Median recovery | Longest | Errors | Broken connections |"
    yield "|---|---:|---:|---:|---:|---:|"
    times: dict[str, list[float]] = defaultdict(list)
    endings: dict[str, Counter[Ending]] = defaultdict(Counter)
    for run in runs:
        failures = [result for result in run.results if result.failed]
        for episode in run.episodes:
            name = episode.fault.name[0].upper() + episode.fault.name[1:]
            times[name].append(episode.recovery)
            endings[name].update(result.ending for result in episode.failures(failures))
    for name, taken in sorted(times.items()):
        recovery = f"{statistics.median(taken):.1f} s | {max(taken):.1f} s"
        lost = f"{endings[name][Ending.ERROR]} | {endings[name][Ending.BROKEN]}"
        yield f"| {name} | {len(taken)} | {recovery} | {lost} |"


def soak_table(soak: SoakResult) -> Iterator[str]:
    counts = f"{soak.minutes:g} minutes, {soak.rollouts} rollouts"
    yield f"\nSoak: {counts}; {_endings(soak.results)}.\n"
    yield f"| Process | {' | '.join(map(str.capitalize, Sample._fields))} |"
    yield "|---|---|---|---|"
    for name, samples in sorted(soak.samples.items()):
        columns = zip(*medians(samples), strict=True)
        cells = (", ".join(f"{value:.0f}" for value in column) for column in columns)
        yield f"| {name} | {' | '.join(cells)} |"


def _endings(results: Iterable[Result]) -> str:
    endings = Counter(result.ending for result in results)
    each = ", ".join(f"{endings[ending]:,} {ending}" for ending in Ending)
    return f"{endings.total():,} requests: {each}"
