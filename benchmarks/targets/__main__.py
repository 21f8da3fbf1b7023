"""Runs the scheduling benchmarks, and prints their figures beside the targets.

python -m benchmarks.targets TRACES [--plots FOLDER] [--only ROW ...] [--floods FLOOD ...]
    [--setups SETUP ...] [--seed N] [--jobs N]
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.targets import batches, floods, keys, sessions, workloads
from benchmarks.targets.bench import Bench
from benchmarks.targets.core_cost import core_cost
from benchmarks.targets.figures import Figure
from benchmarks.targets.setups import ALL
from serving.simulated.options import positive_integer
from serving.simulation import SimulationError

ROWS: dict[str, Callable[[Bench], Iterable[Figure]]] = {
    "flood": floods.floods,
    "no-plugin": floods.without_plugin,
    "no-light-tenant": floods.no_light_tenant,
    "keys": keys.colleagues,
    "slow-flood": workloads.slow_flood,
    "burst": workloads.burst,
    "batch": batches.batch_beside_chat,
    "arena": workloads.arena,
    "weights": workloads.weights,
    "deadlines": workloads.deadlines,
    "prefixes": workloads.prefixes,
    "agents-2": partial(sessions.sessions, replicas=2),
    "agents-8": partial(sessions.sessions, replicas=8),
    "core": core_cost,
}
SETUPS = {setup.name.lower().replace(" ", "-"): setup for setup in ALL}
COLUMNS = [setup.name for setup in ALL]


def main(arguments: Sequence[str] | None = None) -> int:
    """Print a Markdown table, each line as soon as it is known. Return 1 if a target is missed."""
    options = _parser().parse_args(arguments)
    setups = [SETUPS[name] for name in options.setups]
    workers = ProcessPoolExecutor(options.jobs) if options.jobs > 1 else None
    bench = Bench(options.traces, setups, options.seed, options.floods, workers)
    figures = []
    _print_line(["Workload", "Measure", "Target", *COLUMNS])
    _print_line(["---"] * 3 + ["---:"] * len(COLUMNS))
    try:
        for row in options.only:
            for figure in ROWS[row](bench):
                _print_line(_cells(figure))
                figures.append(figure)
    finally:
        if workers:
            workers.shutdown(cancel_futures=True)
    if options.plots:
        from benchmarks.targets.plots import draw  # matplotlib is an extra

        draw(figures, options.plots)
    return 0 if all(figure.met for figure in figures) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets")
    parser.add_argument("traces", type=Path, help="the folder of traces; see docs/benchmarks.md")
    parser.add_argument("--plots", type=Path, help="a folder to draw into")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="rows to run")
    parser.add_argument(
        "--floods", nargs="+", choices=floods.FLOODS, default=(), help="floods to run in those rows"
    )
    parser.add_argument(
        "--setups",
        nargs="+",
        choices=SETUPS,
        default=list(SETUPS),
        help="columns to fill; Sluice always runs, and so does what a figure is relative to",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="draws the arrivals and lengths, and scales the synthetic floods' sizes and rates by "
        f"up to {floods.VARIATION} times either way",
    )
    parser.add_argument("--jobs", type=positive_integer, default=1, help="runs to make at once")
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
