"""Writes the runs as Markdown: each figure's median and range, and the targets."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.relay.compare import Run
from benchmarks.relay.rows import ROWS
from benchmarks.relay.systems import ENGINE_IN_PROCESS

# Each figure's heading, and the factor that converts it to the heading's unit.
FIGURES = {
    "cpu_a_token": ("CPU a token, µs", 1e6),
    "cpu_a_request": ("CPU a request, µs", 1e6),
    "gross_cpu_a_token": ("Gross CPU a token, µs", 1e6),
    "gross_cpu_a_request": ("Gross CPU a request, µs", 1e6),
    "router_cpu_a_request": ("The Router process's own CPU a request, µs", 1e6),
    "cores": ("Idle CPU, % of a core", 100),
    "ttft_p50": ("Added TTFT, p50, ms", 1e3),
    "ttft_p99": ("Added TTFT, p99, ms", 1e3),
    "last_first_token": ("The longest wait for a first token, ms", 1e3),
    "gap_p50": ("Added token gap, p50, ms", 1e3),
    "gap_p99": ("Added token gap, p99, ms", 1e3),
    "requests_a_second": ("Requests a second", 1),
    "tokens_a_second": ("Tokens a second", 1),
    "memory": ("Memory, MB", 1e-6),
}


@dataclass(frozen=True)
class Target:
    """A limit on one of Sluice's figures under one load, relative to a peer's."""

    label: str
    row: str
    figure: str
    peer: str
    at_most: float  # as a multiple of the peer's figure


TARGETS = [
    *(
        Target("CPU a token", row, "cpu_a_token", peer, ratio)
        for peer, ratio in (("vllm-router", 1.5), ("ray-llm-fastest", 1))
        for row in ("tokens-32", "tokens-256")
    ),
    Target("CPU a request", "requests-32", "cpu_a_request", "vllm-router", 2.5),
    Target("CPU a request", "large-32", "cpu_a_request", "vllm-router", 1),
    Target("Token gap, p99", "mixed-256", "gap_p99", "direct", 1.5),
    Target("The last first token", "burst-2000", "last_first_token", "vllm-router", 2),
    Target("The last first token", "tokens-2000", "last_first_token", "vllm-router", 2),
]


@dataclass(frozen=True)
class Finding:
    """The outcome of one of the `checks`: a line to print, and whether its target is met."""

    text: str
    met: bool

    def __str__(self) -> str:
        return f"- {verdict(self.text, self.met)}"


class Report:
    """The tables for a set of runs."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._systems = list(dict.fromkeys(run.system for run in runs))

    def values(self, system: str, row: str, figure: str, added: bool = True) -> list[float]:
        """Return a figure's value in each round.

        With `added`, the engine's own part, as measured by the system `direct`, is taken off each
        delay, and off the CPU of a system that has the engine inside it.
        """
        found = [run.result.figures.get(figure) for run in self._runs_of(system, row)]
        has_engine_part = figure.startswith(("ttft", "gap")) or (
            "cpu_a_" in figure and system in ENGINE_IN_PROCESS
        )
        engine = 0.0
        if added and has_engine_part and system != "direct":
            if not (direct := self.values("direct", row, figure)):
                return []
            engine = statistics.median(direct)
        return [value - engine for value in found if value is not None]

    def ratio(self, system: str, target: Target) -> float | None:
        """Return a system's median over the target's peer's, or None if either was not run."""
        ours, theirs = (
            self.values(each, target.row, target.figure, added=target.peer != "direct")
            for each in (system, target.peer)
        )
        return statistics.median(ours) / statistics.median(theirs) if ours and theirs else None

    def markdown(self) -> str:
        tables = [self._figure_table(figure) for figure in FIGURES]
        tables += [self._fault_table(), self._target_table()]
        return "\n\n".join(filter(None, tables))

    def _runs_of(self, system: str, row: str) -> list[Run]:
        return [run for run in self._runs if (run.system, run.row) == (system, row)]

    def _faults(self, system: str, row: str) -> Counter[str]:
        return sum((Counter(run.result.faults) for run in self._runs_of(system, row)), Counter())

    def _figure_table(self, figure: str) -> str:
        heading, scale = FIGURES[figure]

        def cell(system: str, row: str) -> str:
            text = median_and_range([value * scale for value in self.values(system, row, figure)])
            return f"{text} †".strip() if self._faults(system, row) else text

        rows = [
            row for row in _ROW_ORDER if any(self.values(s, row, figure) for s in self._systems)
        ]
        lines = [[row, *(cell(system, row) for system in self._systems)] for row in rows]
        return table([heading, *self._systems], lines)

    def _fault_table(self) -> str:
        lines = [
            [f"{system}, {row}", ", ".join(f"{n:,} {fault}" for fault, n in faults.items())]
            for system in self._systems
            for row in _ROW_ORDER
            if (faults := self._faults(system, row))
        ]
        return table(["† Where", "Answers that failed, in all rounds"], lines)

    def _target_table(self) -> str:
        ours = [system for system in self._systems if system.startswith("sluice")]
        return table(["Target", "At most", *ours], list(self._target_lines(ours)))

    def _target_cell(self, system: str, target: Target) -> str:
        """Return a system's ratio to the peer. A failed answer makes it a miss too."""
        ratio = self.ratio(system, target)
        if ratio is None:
            return ""
        met = ratio <= target.at_most and not self._faults(system, target.row)
        return verdict(f"{ratio:.2f}x", met)

    def _target_lines(self, ours: list[str]) -> Iterator[list[str]]:
        for target in TARGETS:
            cells = [self._target_cell(system, target) for system in ours]
            if any(cells):
                yield [f"{target.label}, {target.row}", f"{target.at_most}x {target.peer}", *cells]


_ROW_ORDER = ["idle", *sorted(ROWS, key=lambda row: (row.split("-")[0], int(row.split("-")[1])))]


def verdict(text: str, met: bool) -> str:
    return text if met else f"{text} (missed)"


def median_and_range(values: Sequence[float]) -> str:
    """Format values as their median, plus or minus half of their range."""
    if not values:
        return ""
    median = statistics.median(values)
    digits = 0 if abs(median) >= 100 else 1 if abs(median) >= 10 else 2
    text = f"{median:,.{digits}f}"
    return f"{text} ±{(max(values) - min(values)) / 2:,.{digits}f}" if len(values) > 1 else text


def table(heading: Sequence[str], lines: Sequence[Iterable[str]]) -> str:
    """Return a Markdown table, or an empty string if there are no lines."""
    rule = ["---"] + ["---:"] * (len(heading) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in [heading, rule, *lines]) if lines else ""
