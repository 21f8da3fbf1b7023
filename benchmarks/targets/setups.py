"""The configs that are compared. Every workload runs with each of them, unchanged."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from router.relay.engine_call import REPORT_TOKENS
from serving.config.file import parse_args
from serving.config.root import Config
from serving.simulation import Request, Run, simulate

Json = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """A named choice of flow control: Sluice's default, or a baseline."""

    name: str
    flow_control: Json = field(default_factory=dict)
    sheds: bool = True  # if not, a request that misses its TTFT target is served anyway
    has_plugin: bool = True
    by_priority: bool = False  # the engines run vLLM's own priority scheduling
    # Policies that never look at an answer's progress need not hear of it, which saves much time.
    report_every: int = REPORT_TOKENS

    def run(
        self, replicas: int, workload: Iterable[Request], until: float = math.inf, **settings: Any
    ) -> Run:
        """Simulate a workload. The `settings` are those of `config`."""
        config = self.config(replicas, **settings)
        return simulate(config, workload, until=until, report_every=self.report_every)

    def config(self, replicas: int, engine_args: Json | None = None, **top_level: Any) -> Config:
        """Return the config of one model on simulated engines, with this flow control."""
        policy = {"scheduling-policy": "priority"} if self.by_priority else {}
        role: Json = {"name": "server", "engine": "simulated"}
        role["engineArgs"] = (engine_args or {}) | policy
        role["schedulerPlugin"] = self.has_plugin
        model = {"name": "chat", "replicas": replicas, "roles": [role]}
        args = {"models": [model], "flowControl": self.flow_control, **top_level}
        if not self.sheds:
            args["objectives"] = [each | {"onMiss": "serve"} for each in args.get("objectives", [])]
        return parse_args(args)


def _baseline(name: str, gate: Json, fairness: str, picker: str) -> Setup:
    """Return a setup with these policies, and no deadlines, headroom, preemption or shedding."""
    flow_control = {
        "saturationController": gate,
        "fairnessPolicy": _ref(fairness),
        "orderingPolicy": _ref("fcfs"),
        "replicaPicker": _ref(picker),
        "headroom": False,
        "preemption": False,
    }
    return Setup(name, flow_control, sheds=False, has_plugin=False, report_every=sys.maxsize)


def _concurrency_limited(limit: int) -> Setup:
    gate = _ref("concurrency-limit", maxConcurrency=limit)
    return _baseline(f"limit {limit}", gate, "round-robin", "round-robin")


def _ref(name: str, **parameters: Any) -> Json:
    return {"pluginRef": name, "parameters": parameters}


DEFAULT = Setup("Sluice")
NO_GATE = _baseline("no gate", _ref("none"), "global-strict", "fewest-in-flight")
EPP = _baseline(
    "EPP defaults",
    _ref(f"{__package__}.epp:UtilizationDetector"),
    "global-strict",
    f"{__package__}.epp:MaxScore",
)
FCFS = Setup(
    "FCFS",
    {"fairnessPolicy": _ref("global-strict"), "orderingPolicy": _ref("fcfs")},
    has_plugin=False,
)
PRIORITY = replace(NO_GATE, name="vLLM priority", by_priority=True)
NO_PLUGIN = replace(DEFAULT, has_plugin=False)  # Sluice as it runs on `endpoints`
LIMITS = tuple(map(_concurrency_limited, (32, 256)))
ALL = (DEFAULT, NO_GATE, EPP, PRIORITY, *LIMITS)
