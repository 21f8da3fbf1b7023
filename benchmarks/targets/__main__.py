"""Runs the scheduling benchmarks, and prints their figures beside the targets.

python -m benchmarks.targets TRACES [--plots FOLDER] [--only ROW ...]
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.targets import workloads
from benchmarks.targets.core_cost import core_cost
from benchmarks.targets.figures import Figure
from benchmarks.targets.setups import ALL
from serving.simulation import SimulationError

ROWS = {
    "flood": workloads.flood,
    "slow-flood": workloads.slow_flood,
    "burst": workloads.burst,
    "arena": workloads.arena,
    "weights": workloads.weights,
    "deadlines": workloads.deadlines,
    "prefixes": workloads.prefixes,
    "core": core_cost,
}
COLUMNS = [setup.name for setup in ALL]


def main(arguments: Sequence[str] | None = None) -> int:
    """Print a Markdown table, each line as soon as it is known. Return 1 if a target is missed."""
    options = _parser().parse_args(arguments)
    bench = workloads.Bench(options.traces, ALL, options.seed)
    figures = []
    _print_line(["Workload", "Measure", "Target", *COLUMNS])
    _print_line(["---"] * 3 + ["---:"] * len(COLUMNS))
    for row in options.only:
        for figure in ROWS[row](bench):
            _print_line(_cells(figure))
            figures.append(figure)
    if options.plots:
        from benchmarks.targets.plots import draw  # matplotlib is an extra

        draw(figures, options.plots)
    return 0 if all(figure.met for figure in figures) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets")
    parser.add_argument("traces", type=Path, help="the folder of traces; see docs/benchmarks.md")
    parser.add_argument("--plots", type=Path, help="a folder to draw into")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="rows to run")
    parser.add_argument("--seed", type=int, default=0, help="the seed for arrivals and lengths")
    return parser


def _cells(figure: Figure) -> list[str]:
    """Return a figure's line of the table, with the default config's value in bold."""
    default, *others = (
        figure.show(figure.values[c]) if c in figure.values else "" for c in COLUMNS
    )
    verdict = f"**{default}**" if figure.met else f"**{default}** (missed)"
    return [figure.workload, figure.measure, figure.target, verdict, *others]


def _print_line(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SimulationError as error:
        sys.exit(str(error))
