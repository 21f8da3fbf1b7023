"""Runs the same loads through Sluice and its peers: `python -m benchmarks.relay`."""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks.processes import prepare_to_run_servers
from benchmarks.relay import checks, peers
from benchmarks.relay.compare import Run, compare
from benchmarks.relay.report import TARGETS, Report
from benchmarks.relay.rows import ROWS
from benchmarks.relay.systems import ENVIRONMENTS, SYSTEMS


def main() -> None:
    options = _parser().parse_args()
    if options.targets:
        options.systems = ["sluice", *(target.peer for target in TARGETS)]
        options.rows = [target.row for target in TARGETS]
    for environment in {ENVIRONMENTS[name] for name in options.systems if name in ENVIRONMENTS}:
        peers.build(environment)
    if options.setup:
        return
    prepare_to_run_servers()
    systems = list(dict.fromkeys(["direct", *options.systems]))
    rows = [row for row in ROWS if row in options.rows]
    runs: list[Run] = []
    try:
        for run in compare(systems, rows, options.rounds, options.patience):
            runs.append(run)
    finally:
        print(Report(runs).markdown())
        if options.json:
            options.json.write_text(json.dumps(list(map(dataclasses.asdict, runs)), indent=1))
    if options.targets:  # on a fresh Sluice, which has no freed memory to use again
        print()
        checks.main(["--only", "open", "--requests", "5000"])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay")
    parser.add_argument("--setup", action="store_true", help="only install the peers")
    parser.add_argument("--targets", action="store_true", help="only what the targets need")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--patience", type=float, default=12, help="seconds a load may overrun")
    parser.add_argument("--json", type=Path, help="a file for every run, with CPU by process")
    return parser


if __name__ == "__main__":
    main()
