"""The ways of sizing a fleet that are compared. Each baseline gets its best setting."""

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

# The target: a first token within this many seconds, for this share of requests.
TARGET_TTFT = 2.0
TARGET_SHARE = 0.99
MAX_REPLICAS = 32
REPORT_EVERY = 32  # tokens

Json = dict[str, Any]
Setting = tuple[str, Json]  # its name, and the model's keys


@dataclass(frozen=True)
class Trial:
    """One simulated run of a policy, and the name of the setting that it ran with."""

    setting: str
    run: Run
    since: float = 0.0  # requests before this do not count

    @property
    def on_time(self) -> float:
        """The share of the counted requests whose first token came in time."""
        counted = [result for result in self.run.results if result.request.arrival >= self.since]
        return sum(1 for result in counted if result.on_time) / len(counted)

    @property
    def rank(self) -> tuple[float, float]:
        """A sort key, best first: by how near it comes to the target, and then by cost."""
        return -min(self.on_time, TARGET_SHARE), self.run.replica_seconds


class _CannotMeetTarget:
    """Stops a simulation once it has missed too many requests to meet the target."""

    def __init__(self) -> None:
        self._judged = self._missed = 0

    def __call__(self, now: float, results: list[Result]) -> bool:
        while (
            self._judged < len(results)
            and results[self._judged].request.arrival < now - TARGET_TTFT
        ):
            if (results[self._judged].ttft or math.inf) > TARGET_TTFT:
                self._missed += 1
            self._judged += 1
        return self._missed > (1 - TARGET_SHARE) * len(results)


class Contenders:
    """Runs each policy on one load. Each public method is one line of the table."""

    def __init__(self, requests: list[Request], speed: float) -> None:
        self._requests = requests
        self._speed = speed
        self._work = busy_engines(requests, speed, hindsight.PERIOD)
        # Every policy starts warm, with what the first cold start will need.
        opening = self._work[: round(COLD_START / hindsight.PERIOD) + 1]
        self._first_count = max(hindsight.needs(opening, FULL_USE))

    def with_hindsight(self) -> Trial:
        """Run a schedule made knowing the load, at the highest use that meets the target."""
        return self._first_to_meet(map(self._schedule, (x / 100 for x in range(100, 0, -2))))

    def sluice(self) -> Trial:
        """Run the default policy."""
        return self._run(("default", self._scaled({})))

    def sluice_from_zero(self) -> Trial:
        """Run the default policy from no replicas, leaving out the first cold start."""
        trial = self._run(("default", self._scaled({}) | {"replicas": 0}))
        return Trial(trial.setting, trial.run, since=self._requests[0].arrival + COLD_START + 1)

    def sluice_with_no_reserve(self) -> Trial:
        """Run the default policy with its usual delay written out, which stops it keeping more."""
        return self._run(("scaleDownDelay: 5m", self._scaled({"scaleDownDelay": "5m"})))

    def fixed(self) -> Trial:
        """Run the smallest fixed fleet that meets the target."""
        counts = range(PEAK_REPLICAS - 1, MAX_REPLICAS)
        return self._first_to_meet((f"{count} replicas", {"replicas": count}) for count in counts)

    def ray_serve(self) -> Trial:
        """Scale on ongoing requests, with Serve's delays and with ones that suit these loads."""
        targets = [round(256 / 2 ** (step / 2), 1) for step in range(17)]
        return self._best("ongoing", targets, delays=[(30, 600), (0, 300)])

    def queue_length(self) -> Trial:
        """Scale on queued requests. It acts only once they wait, so its best may still miss."""
        return self._best("queued", [16, 4, 1, 0.25], delays=[(0, 600), (0, 300)])

    def _best(self, metric: str, values: list[float], delays: list[tuple[int, int]]) -> Trial:
        """Return the best trial of `target-metric` over these target values and delays."""
        trials = (self._first_to_meet(self._targets(metric, values, *each)) for each in delays)
        return min(trials, key=lambda trial: trial.rank)

    def _first_to_meet(self, cheapest_first: Iterable[Setting]) -> Trial:
        """Return the first trial that meets the target, or else the last."""
        *settings, last = cheapest_first
        tries = (self._run(setting, give_up=True) for setting in settings)
        return next((trial for trial in tries if trial.on_time >= TARGET_SHARE), None) or self._run(
            last
        )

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
        """Return a model's keys for these autoscaling settings."""
        limits = {"minReplicas": 0, "maxReplicas": MAX_REPLICAS}
        return {"replicas": self._first_count, "autoscaling": limits | keys}

    def _run(self, setting: Setting, give_up: bool = False) -> Trial:
        name, keys = setting
        # These loads share no prefixes, and the simulator is quicker without the cache.
        engine_args = {"speed": self._speed, "enable-prefix-caching": False}
        role = {"engine": "simulated", "engineArgs": engine_args}
        model = {"name": "chat", "roles": [role], **keys}
        objective = {"name": "interactive", "priority": 10, "ttft": TARGET_TTFT}
        config = parse_args({"models": [model], "objectives": [objective]})
        stop = _CannotMeetTarget() if give_up else None
        run = simulate(config, self._requests, report_every=REPORT_EVERY, stop=stop)
        return Trial(name, run)
