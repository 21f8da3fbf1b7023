"""How Serve scales the gateways: by the share of a core that each is using.

Serve's own measure, the number of open requests, says little here. A thousand requests that wait
cost a gateway nothing, and a hundred fast streams can fill it.
"""

import time
from collections.abc import Callable
from typing import Any

from router.clock import now

TARGET_LOAD = 0.6  # of one core; above it, gaps between tokens begin to show
_METRIC = "load"


class LoadMeter:
    """Measures how much of its time the calling thread, which runs the event loop, is working."""

    def __init__(
        self, cpu_time: Callable[[], float] = time.thread_time, clock: Callable[[], float] = now
    ) -> None:
        self._read: Callable[[], tuple[float, float]] = lambda: (cpu_time(), clock())
        self._last = self._read()

    def take(self) -> dict[str, float]:
        """Return the load since the last call, as Serve's custom metrics."""
        (cpu_before, before), (cpu, at) = self._last, self._read()
        self._last = cpu, at
        return {_METRIC: (cpu - cpu_before) / (at - before)}


def gateways_needed(context: Any) -> tuple[float, dict[str, Any]]:
    """Serve's autoscaling policy. Serve rounds the count up, and applies the bounds and delays."""
    loads = (context.aggregated_metrics or {}).get(_METRIC)
    if not loads:
        return context.target_num_replicas, {}
    return sum(loads.values()) / TARGET_LOAD, {}


def autoscaling_config(least: int, most: int) -> dict[str, Any]:
    """Return the `autoscaling_config` of the gateways' deployment."""
    return {
        "min_replicas": least,
        "max_replicas": most,
        "policy": {"policy_function": f"{__name__}:{gateways_needed.__name__}"},
        "metrics_interval_s": 2,
        "look_back_period_s": 10,
        "upscale_delay_s": 5,
        "downscale_delay_s": 300,
    }
