"""Prints how many GPUs many models need, and what a busy model loses beside them.

Run `python -m benchmarks.sharing TRACES [--only PART ...] [--gpus N ...]`.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.sharing import loads
from serving.config.file import parse_args
from serving.simulation import (
    Request,
    Result,
    Run,
    by_model,
    evenly,
    merge,
    poisson,
    simulate,
    summarise,
)

TARGET_TTFT = 10.0
TARGET_SHARE = 0.99
TARGET_SLOWDOWN = 1.1
REPORT_EVERY = 64  # tokens; it only makes the simulator quicker

# Each load, the most GPUs that its target allows, and the pools to try.
LOADS = {
    "arena-slow": (loads.slow_arena, 4, (3, 4)),
    "arena": (loads.arena, 16, (12, 16)),
    "servegen": (loads.servegen, None, (8, 16)),
}
OBJECTIVES = [{"name": "chat", "priority": 10}, {"name": "batch", "priority": -1}]
CHAT_LENGTHS = [(400, 100), (1000, 200), (1600, 300)]

Keys = dict[str, Any]

ON_DEMAND: Keys = {"minReplicas": 0, "maxReplicas": 4}
SLEEPING: Keys = {"sleep": True, "autoscaling": ON_DEMAND}
ONE_SLEEPER: Keys = SLEEPING | {"replicas": 1}


def main() -> int:
    """Print Markdown tables, each line as soon as it is known. Return 1 if a target is missed."""
    options = _parser().parse_args()
    met = []
    if chosen := [name for name in LOADS if name in options.only]:
        print("| Load | Models | GPUs | In 10 s | Second half | TTFT p99 | Cold starts | Wakes |")
        print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
        met += [_compare_pools(name, options.traces, options.gpus) for name in chosen]
    if "neighbours" in options.only:
        print("\n| The busy model | Beside it | Its TTFT p99 | Alone | Its requests done |")
        print("| --- | --- | ---: | ---: | ---: |")
        met += [_beside_sleepers(options.traces), _beside_sheddable_work()]
    return 0 if all(met) else 1


def _compare_pools(name: str, traces: Path, pools: Sequence[int] | None) -> bool:
    """Print a load's rows. Return whether sleepers met its target, counting every request."""
    make, most, usual_pools = LOADS[name]
    requests = make(traces)
    names = sorted(by_model(map(Result, requests)))
    to_zero = {"replicas": 1, "autoscaling": ON_DEMAND}
    trials: list[tuple[str, Keys, int]] = [
        ("A GPU each", {}, len(names)),
        ("Scale to zero", to_zero, len(names)),
        ("Scale to zero", to_zero, most or usual_pools[-1]),
    ]
    for gpus in pools or usual_pools:
        trials += [("Sleep", SLEEPING, gpus), ("Sleep, replicas: 1", ONE_SLEEPER, gpus)]
    met = most is None
    for label, keys, gpus in trials:
        run = _run([_model(each, keys) for each in names], requests, gpus)
        share = _share_in_time(run.results)
        late = _share_in_time(run.results[len(requests) // 2 :])
        p99 = summarise(run.results).ttft_p99
        figures = f"{share:.2%} | {late:.2%} | {p99:.2f} s | {run.cold_starts} | {run.wakes}"
        print(f"| {name} | {label} | {gpus} | {figures} |", flush=True)
        met = met or (keys is SLEEPING and share >= TARGET_SHARE and gpus <= (most or 0))
    return met


def _beside_sleepers(traces: Path) -> bool:
    """Run a model with a minimum beside the Arena's models, on far too few GPUs for them."""
    others = loads.arena(traces)
    chat = _model("chat", {"autoscaling": {"minReplicas": 1, "maxReplicas": 4}})
    busy = poisson(8, 600, CHAT_LENGTHS, model="chat")
    sleepers = [_model(name, SLEEPING) for name in by_model(map(Result, others))]
    alone = _run([chat], busy, 5)
    beside = _run([chat, *sleepers], merge(busy, others), 5)
    return _print_slowdown("minReplicas: 1, of 5 GPUs", "The Arena, asleep", beside, alone)


def _beside_sheddable_work() -> bool:
    """Run a model that needs all of four slow GPUs, beside sheddable work for three cold ones."""
    cold = ("x", "y", "z")
    busy = poisson(15, 600, CHAT_LENGTHS, model="chat", objective="chat")
    batch = [evenly(0.2, 590, CHAT_LENGTHS, start=10, model=n, objective="batch") for n in cold]
    plain = {"autoscaling": ON_DEMAND}
    asleep = plain | {"sleep": True, "replicas": 0}
    alone = _run([_model("chat", plain | {"replicas": 4}, speed=0.25)], busy, 4)
    met = []
    for label, own, others in (
        ("Sheddable work", plain, plain),
        ("Sheddable work for sleepers", plain, asleep),
        ("The same, and it sleeps too", asleep, asleep),
    ):
        models = [_model("chat", own | {"replicas": 4}, speed=0.25)]
        beside = _run(models + [_model(name, others) for name in cold], merge(busy, *batch), 4)
        met.append(_print_slowdown("Autoscaled, on all 4 GPUs", label, beside, alone))
    return all(met)


def _print_slowdown(busy: str, others: str, beside: Run, alone: Run) -> bool:
    shared, own = (summarise(by_model(run.results)["chat"]) for run in (beside, alone))
    done = shared.completed / shared.requests
    figures = f"{shared.ttft_p99:.3f} s | {own.ttft_p99:.3f} s | {done:.2%}"
    print(f"| {busy} | {others} | {figures} |", flush=True)
    return shared.ttft_p99 <= TARGET_SLOWDOWN * own.ttft_p99 and shared.completed >= own.completed


def _model(name: str, keys: Keys, speed: float = 1) -> Keys:
    # These loads share no prefixes and fill no engine, so leaving both out only saves time.
    engine_args = {"speed": speed, "enable-prefix-caching": False}
    role = {"engine": "simulated", "schedulerPlugin": False, "engineArgs": engine_args}
    return {"name": name, "roles": [role], **keys}


def _run(models: list[Keys], requests: Iterable[Request], gpus: int) -> Run:
    config = parse_args({"models": models, "objectives": OBJECTIVES})
    return simulate(config, requests, gpus=gpus, report_every=REPORT_EVERY)


def _share_in_time(results: Sequence[Result]) -> float:
    return sum(each.completed and (each.ttft or 0) <= TARGET_TTFT for each in results) / len(
        results
    )


def _parser() -> argparse.ArgumentParser:
    parts = [*LOADS, "neighbours"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing")
    parser.add_argument("traces", type=Path, help="the folder of traces; see docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts")
    parser.add_argument("--gpus", nargs="+", type=int, help="the pools to try sleepers on")
    return parser


if __name__ == "__main__":
    sys.exit(main())
