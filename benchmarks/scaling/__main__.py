"""Compares autoscaling policies on each load, and prints a table.

Run `python -m benchmarks.scaling TRACES [--plots FOLDER] [--only LOAD ...] [--policies NAME ...]`.
"""

import argparse
import math
import sys
from pathlib import Path

from benchmarks.scaling import workloads
from benchmarks.scaling.contenders import TARGET_SHARE, Contenders, Trial
from serving.simulation import SimulationError
from serving.simulation.workload import assign

TARGET_COST = 1.35  # replica-seconds, as a multiple of hindsight's
BURSTY_TRACE = "azure_code.csv"  # its bursts give no warning, so its target is a fixed fleet's cost

LOADS = {
    "azure_conv": (workloads.azure, "azure_conv.csv"),
    "azure_code": (workloads.azure, "azure_code.csv"),
    "code_backward": (workloads.backward, "azure_code.csv"),
    "code_swapped": (workloads.swapped, "azure_code.csv"),
    "day": (workloads.day, "azure_conv.csv"),
}
POLICIES = {
    "Hindsight": Contenders.with_hindsight,
    "Sluice": Contenders.sluice,
    "Sluice, from zero": Contenders.sluice_from_zero,
    "Sluice, no reserve": Contenders.sluice_with_no_reserve,
    "Fixed": Contenders.fixed,
    "Ray Serve's policy": Contenders.ray_serve,
    "Queue length": Contenders.queue_length,
}


def main() -> int:
    """Print a Markdown table, each line as soon as it is known. Return 1 if a target is missed."""
    options = _parser().parse_args()
    met = True
    print("| Load | Policy | Setting | On time | Replica-seconds | Against hindsight | Changes |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
    for load in options.only:
        make, trace = LOADS[load]
        requests = make(options.traces / trace, options.speed, options.seed)
        contenders = Contenders(assign(requests, objective="interactive"), options.speed)
        trials: dict[str, Trial] = {}
        for name in filter(options.policies.__contains__, POLICIES):
            trial = trials[name] = POLICIES[name](contenders)
            print(f"| {load} | {name} | {_cells(trial, trials.get('Hindsight'))} |", flush=True)
        met = met and _meets_target(trials, trace)
        if options.plots:
            # Imported here because it needs an optional extra.
            from serving.simulation.plots import draw_one, replicas_against_load

            runs = {name: trial.run for name, trial in trials.items() if not trial.since}
            draw_one(replicas_against_load, runs, options.plots / f"scaling-{load}.png")
    return 0 if met else 1


def _meets_target(trials: dict[str, Trial], trace: str) -> bool:
    """Return whether the default policy met its target, as far as the policies that ran show."""
    name, factor = ("Fixed", 1.0) if trace == BURSTY_TRACE else ("Hindsight", TARGET_COST)
    own, baseline = trials.get("Sluice"), trials.get(name)
    allowed = factor * baseline.run.replica_seconds if baseline else math.inf
    return not own or (own.on_time >= TARGET_SHARE and own.run.replica_seconds <= allowed)


def _cells(trial: Trial, hindsight: Trial | None) -> str:
    run = trial.run
    cost = f"{run.replica_seconds / hindsight.run.replica_seconds:.2f}" if hindsight else ""
    figures = f"{trial.on_time:.2%} | {run.replica_seconds:,.0f} | {cost}"
    return f"{trial.setting} | {figures} | {len(run.decisions or ())}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling")
    parser.add_argument("traces", type=Path, help="the folder of traces; see docs/benchmarks.md")
    parser.add_argument("--plots", type=Path, help="a folder to draw into")
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS), help="these loads")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--speed", type=float, default=0.25, help="of each engine; 1 is an H100")
    parser.add_argument("--seed", type=int, default=0, help="for arrivals and lengths")
    return parser


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SimulationError as error:
        sys.exit(str(error))
