import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from policies.interfaces import ScalingPolicy
from policies.scaling.window import Window
from policies.settings import Positive, Settings
from policies.units import Duration
from policies.views import Load

MetricName = Literal[
    "ongoing", "queued", "running", "engine-waiting", "kv-usage", "saturation", "request-rate"
]

# Each is a total over the role's replicas.
_TOTALS: dict[MetricName, Callable[[Load], float]] = {
    "ongoing": lambda load: load.queued + load.running,
    "queued": lambda load: load.queued,
    "running": lambda load: load.running,
    "engine-waiting": lambda load: load.engine_waiting,
    "kv-usage": lambda load: load.kv_usage * load.ready,
    "saturation": lambda load: load.fullness * load.ready,
    "request-rate": lambda load: load.arrivals / load.seconds,
}


class Metric(Settings):
    name: MetricName
    """`ongoing` is `queued` and `running`. `request-rate` is a second. `kv-usage` and `saturation`
    are 0 to 1."""
    target_value: Positive
    """For each replica."""


@dataclass(slots=True)
class Seen:
    means: dict[MetricName, Window] = field(default_factory=dict)
    short_since: float = math.inf


class TargetMetric(ScalingPolicy):
    """As many replicas as bring each metric down to its target, as Kthena and Ray Serve scale."""

    metrics: Annotated[list[Metric], Field(min_length=1)]
    """The one that needs the most replicas wins."""
    tolerance_percent: Annotated[float, Field(strict=True, ge=0, le=100)] = 10
    """No change while the metric is this close to its target."""
    look_back: Annotated[Duration, Field(le=1800)] = 30.0
    """The metric is a mean over this time."""
    scale_up_delay: Duration = 0.0
    """How long it must stay above."""

    def new_state(self) -> Seen:
        return Seen({metric.name: Window(self.look_back) for metric in self.metrics})

    def desired(self, state: Seen, load: Load, now: float) -> float:
        for name, mean in state.means.items():
            mean.add(load.seconds, _TOTALS[name](load) * load.seconds)
        needed = max(state.means[m.name].rate / m.target_value for m in self.metrics)
        if abs(needed - load.current) <= load.current * self.tolerance_percent / 100:
            needed = load.current
        state.short_since = min(state.short_since, now) if needed > load.current else math.inf
        return (
            needed if now - state.short_since >= self.scale_up_delay else min(needed, load.current)
        )

    def figures(self, state: Seen) -> dict[str, float]:
        return {name: mean.rate for name, mean in state.means.items()}
