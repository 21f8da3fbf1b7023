"""python -m benchmarks.scaling TRACES [--plots FOLDER] [--only LOAD ...] [--speed FACTOR]"""

import argparse
import sys
from pathlib import Path

from benchmarks.scaling import workloads
from benchmarks.scaling.contest import SHARE, Contest, Entry
from serving.simulation import SimulationError
from serving.simulation.workload import assign

MOST_COST = 1.35  # times hindsight's

LOADS = {
    "azure_conv": (workloads.azure, "azure_conv.csv"),
    "azure_code": (workloads.azure, "azure_code.csv"),
    "day": (workloads.day, "azure_conv.csv"),
}
POLICIES = {
    "Hindsight": Contest.with_hindsight,
    "Sluice": Contest.sluice,
    "Sluice, from zero": Contest.sluice_from_zero,
    "Fixed": Contest.fixed,
    "Ray Serve's policy": Contest.ray_serve,
    "Queue length": Contest.queue_length,
}


def main() -> int:
    """Prints a Markdown table, each line as soon as it is known. 1 means a missed target."""
    options, met = _parser().parse_args(), True
    print("| Load | Policy | Setting | On time | Replica-seconds | Against hindsight | Changes |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
    for load in options.only:
        make, trace = LOADS[load]
        requests = make(options.traces / trace, options.speed, options.seed)
        contest = Contest(assign(requests, objective="interactive"), options.speed)
        entries: dict[str, Entry] = {}
        for name, enter in POLICIES.items():
            entry = entries[name] = enter(contest)
            cost = entry.run.replica_seconds / entries["Hindsight"].run.replica_seconds
            print(f"| {load} | {name} | {_cells(entry, cost)} |", flush=True)
            met &= name != "Sluice" or (entry.on_time >= SHARE and cost <= MOST_COST)
        if options.plots:
            from serving.simulation.plots import draw_one, replicas_against_load  # an extra

            runs = {name: entry.run for name, entry in entries.items() if not entry.since}
            draw_one(replicas_against_load, runs, options.plots / f"scaling-{load}.png")
    return 0 if met else 1


def _cells(entry: Entry, cost: float) -> str:
    run = entry.run
    figures = f"{entry.on_time:.2%} | {run.replica_seconds:,.0f} | {cost:.2f}"
    return f"{entry.setting} | {figures} | {len(run.decisions or ())}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling")
    parser.add_argument("traces", type=Path, help="the folder of traces; see docs/benchmarks.md")
    parser.add_argument("--plots", type=Path, help="a folder to draw into")
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS), help="these loads")
    parser.add_argument("--speed", type=float, default=0.25, help="of each engine; 1 is an H100")
    parser.add_argument("--seed", type=int, default=0, help="for arrivals and lengths")
    return parser


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SimulationError as error:
        sys.exit(str(error))
