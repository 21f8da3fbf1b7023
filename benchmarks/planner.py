"""The CPU time of one planning pass, at 1,000 and at 10,000 replicas on nodes of 8 GPUs.

Run `python -m benchmarks.planner`. It exits with 1 if a pass misses its target.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from serving.config.file import parse_args
from serving.fleet.state import FleetState
from serving.plan.actions import Place, Ready, Start
from serving.plan.capacity import Spot
from serving.plan.planner import plan
from serving.plan.records import Node

SMALL, LARGE = 1_000, 10_000  # replicas
TARGET_MS = 50  # for a pass over the small fleet
TARGET_GROWTH = 12  # how many times longer the large fleet may take
NOW = 10_000.0
WIDE_LIMITS = {"maxUnavailable": "25%", "maxSurge": "25%"}


class Fleet:
    """One model with one GPU for each replica. At first its replicas are created but not placed."""

    def __init__(self, replicas: int, gpus: int, by_role: bool = False) -> None:
        self.replicas = replicas
        self.by_role = by_role
        self.nodes = {
            f"n{i}": Node(f"n{i}", "", 64, 8, 64, 8, {}) for i in range(math.ceil(gpus / 8))
        }
        self.state = FleetState("", {})
        self.configure("1").step()

    def configure(self, version: str, gpus: int = 1) -> "Fleet":
        role: dict[str, Any] = {"env": {"VERSION": version}, "resources": {"gpus": gpus}}
        model: dict[str, Any] = {"name": "m", "model": "m", "replicas": self.replicas}
        if self.by_role:
            role["replicas"] = 4
            model["replicas"] = self.replicas // 4
            model["rolloutStrategy"] = {"type": "RoleRollingUpdate"}
        else:
            model["rolloutStrategy"] = {"rollingUpdateConfiguration": WIDE_LIMITS}
        args = {"device": "gpu", "models": [model | {"roles": [role]}]}
        self.state.configure(args, parse_args(args), NOW)
        return self

    def bring_up(self) -> "Fleet":
        """Place and start every replica directly, as the planner would take hundreds of passes."""
        for position, (model_state, replica) in enumerate(self.state.all_replicas()):
            Place(model_state, replica, [Spot(f"n{position // 8}", 0)]).apply(NOW)
            assert replica.placement
            replica.placement.granted = True
            Start(model_state, replica, 0).apply(NOW)
            Ready(model_state, replica, 0).apply(NOW)
        return self.step()

    def step(self, passes: int = 1) -> "Fleet":
        for _ in range(passes):
            for action in plan(self.state.models, self.nodes, (), NOW):
                action.apply(NOW)
        return self

    def time_a_pass(self) -> float:
        """Return the milliseconds of one pass. Nothing is applied, so it can be timed again."""
        start = time.process_time()
        plan(self.state.models, self.nodes, (), NOW)
        return (time.process_time() - start) * 1000


CASES: dict[str, Callable[[int], Fleet]] = {
    "at rest": lambda n: Fleet(n, n).bring_up(),
    "cold, all waiting": lambda n: Fleet(n, n),
    "cold, no room": lambda n: Fleet(n, n).configure("1", gpus=16).step(2),
    "rollout, surging": lambda n: Fleet(n, 2 * n).bring_up().configure("2").step(4),
    "rollout, replacing": lambda n: Fleet(n, n).bring_up().configure("2"),
    "rollout, blocked": lambda n: Fleet(n, n).bring_up().configure("2", gpus=16),
    "rollout by role": lambda n: Fleet(n, n, by_role=True).bring_up().configure("2"),
}


def measure(build: Callable[[int], Fleet], repeats: int) -> tuple[float, float]:
    """Return the median milliseconds of a pass over the small fleet and over the large one.

    The sizes take turns, so that other load on the machine falls on both alike.
    """
    small, large = build(SMALL), build(LARGE)
    rounds = [
        (statistics.mean(small.time_a_pass() for _ in range(LARGE // SMALL)), large.time_a_pass())
        for _ in range(repeats)
    ]
    return statistics.median(s for s, _ in rounds), statistics.median(big for _, big in rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    missed = False
    print(f"{'':20}{SMALL:>10,}{LARGE:>12,}{'growth':>9}")
    for name, build in CASES.items():
        small, large = measure(build, repeats)
        miss = small >= TARGET_MS or large / small > TARGET_GROWTH
        note = "  MISSED" if miss else ""
        print(f"{name:20}{small:7.1f} ms{large:9.1f} ms{large / small:8.1f}x{note}")
        missed |= miss
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
