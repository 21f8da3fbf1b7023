"""The configs that are compared. Every workload runs with each of them, unchanged."""

from dataclasses import dataclass, field
from typing import Any

from serving.config.file import parse_args
from serving.config.root import Config

Json = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """A named choice of flow control: Sluice's default, or a baseline."""

    name: str
    flow_control: Json = field(default_factory=dict)
    sheds: bool = True  # if not, a request that misses its TTFT target is served anyway
    has_plugin: bool = True

    def config(self, replicas: int, engine_args: Json | None = None, **top_level: Any) -> Config:
        """Return the config of one model on simulated engines, with this flow control."""
        role: Json = {"name": "server", "engine": "simulated", "engineArgs": engine_args or {}}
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
    return Setup(name, flow_control, sheds=False, has_plugin=False)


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
ALL = (DEFAULT, NO_GATE, EPP, *map(_concurrency_limited, (16, 32, 100, 256)))
