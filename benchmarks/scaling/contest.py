"""Runs each way of sizing a fleet on one load, and searches the baselines' settings."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.scaling import hindsight
from benchmarks.scaling.workloads import FULL_USE, PEAK_REPLICAS, busy_engines
from serving.config.file import parse_args
from serving.simulation.results import Result, Run
from serving.simulation.simulator import COLD_START, simulate
from serving.simulation.workload import Request

TTFT, SHARE = 2.0, 0.99
MOST_REPLICAS = 32
REPORT_EVERY = 32  # tokens

Json = dict[str, Any]
Setting = tuple[str, Json]  # its name, and the model's keys


@dataclass(frozen=True)
class Entry:
    setting: str
    run: Run
    since: float = 0.0  # requests before this do not count

    @property
    def on_time(self) -> float:
        counted = [result for result in self.run.results if result.request.arrival >= self.since]
        return sum(result.on_time for result in counted) / len(counted)

    @property
    def rank(self) -> tuple[float, float]:
        """The least is best: it meets the target, and then it is cheap."""
        return -min(self.on_time, SHARE), self.run.replica_seconds


class _Lost:
    """Says when a run has missed too many to meet the target, whatever follows."""

    def __init__(self) -> None:
        self._judged = self._missed = 0

    def __call__(self, now: float, results: list[Result]) -> bool:
        while self._judged < len(results) and results[self._judged].request.arrival < now - TTFT:
            self._missed += (results[self._judged].ttft or math.inf) > TTFT
            self._judged += 1
        return self._missed > (1 - SHARE) * len(results)


class Contest:
    def __init__(self, requests: list[Request], speed: float) -> None:
        self._requests, self._speed = requests, speed
        self._work = busy_engines(requests, speed, hindsight.PERIOD)
        # Every policy starts warm, with what the first cold start will need.
        opening = self._work[: round(COLD_START / hindsight.PERIOD) + 1]
        self._first = max(hindsight.needs(opening, FULL_USE))

    def with_hindsight(self) -> Entry:
        return self._first_to_meet(map(self._schedule, (x / 100 for x in range(100, 0, -2))))

    def sluice(self) -> Entry:
        return self._run(("default", self._scaled({})))

    def sluice_from_zero(self) -> Entry:
        entry = self._run(("default", self._scaled({}) | {"replicas": 0}))
        return Entry(entry.setting, entry.run, since=self._requests[0].arrival + COLD_START + 1)

    def fixed(self) -> Entry:
        counts = range(PEAK_REPLICAS - 1, MOST_REPLICAS)
        return self._first_to_meet((f"{count} replicas", {"replicas": count}) for count in counts)

    def ray_serve(self) -> Entry:
        """With Serve's own delays, and with those that suit this load better."""
        targets = [round(256 / 2 ** (step / 2), 1) for step in range(17)]
        return self._best("ongoing", targets, delays=[(30, 600), (0, 300)])

    def queue_length(self) -> Entry:
        """It adds replicas only once requests wait, so its best may still miss the target."""
        return self._best("queued", [16, 4, 1, 0.25], delays=[(0, 600), (0, 300)])

    def _best(self, metric: str, values: list[float], delays: list[tuple[int, int]]) -> Entry:
        entries = (self._first_to_meet(self._targets(metric, values, *each)) for each in delays)
        return min(entries, key=lambda entry: entry.rank)

    def _first_to_meet(self, cheapest_first: Iterable[Setting]) -> Entry:
        *settings, last = cheapest_first
        tries = (self._run(setting, give_up=True) for setting in settings)
        return next((entry for entry in tries if entry.on_time >= SHARE), None) or self._run(last)

    def _schedule(self, use: float) -> Setting:
        needs = hindsight.needs(self._work, use)
        policy = {"pluginRef": f"{hindsight.__name__}:Schedule", "parameters": {"needs": needs}}
        return f"{use:.0%} use", self._scaled({"scalingPolicy": policy, "scaleDownDelay": 0})

    def _targets(self, metric: str, values: list[float], up: int, down: int) -> Iterator[Setting]:
        for value in values:
            metrics = [{"name": metric, "targetValue": value}]
            parameters = {"metrics": metrics, "tolerancePercent": 0, "scaleUpDelay": up}
            policy = {"pluginRef": "target-metric", "parameters": parameters}
            scaling = self._scaled({"scalingPolicy": policy, "scaleDownDelay": down})
            yield f"{value:g} {metric}, up {up} s, down {down} s", scaling

    def _scaled(self, keys: Json) -> Json:
        limits = {"minReplicas": 0, "maxReplicas": MOST_REPLICAS}
        return {"replicas": self._first, "autoscaling": limits | keys}

    def _run(self, setting: Setting, give_up: bool = False) -> Entry:
        # These loads share no prefixes, and the simulator is quicker without the cache.
        engine_args = {"speed": self._speed, "enable-prefix-caching": False}
        role = {"engine": "simulated", "engineArgs": engine_args}
        model = {"name": "chat", "roles": [role], **setting[1]}
        objective = {"name": "interactive", "priority": 10, "ttft": TTFT}
        config = parse_args({"models": [model], "objectives": [objective]})
        stop = _Lost() if give_up else None
        run = simulate(config, self._requests, report_every=REPORT_EVERY, stop=stop)
        return Entry(setting[0], run)
