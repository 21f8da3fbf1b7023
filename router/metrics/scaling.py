"""The fleet's scaling decisions, as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.table import Scale

ROLE = ("model", "role")


class ScalingMetrics(Collector):
    def __init__(self) -> None:
        self.scales: tuple[Scale, ...] = ()

    def collect(self) -> Iterator[Metric]:
        desired = GaugeMetricFamily(
            "sluice_scaling_desired_replicas", "Replicas of a role, over all groups.", labels=ROLE
        )
        decisions = CounterMetricFamily(
            "sluice_scaling_decisions", "Changes to that number.", labels=(*ROLE, "reason")
        )
        figures = GaugeMetricFamily(
            "sluice_scaling_figure", "What the last change rested on.", labels=(*ROLE, "figure")
        )
        for scale in self.scales:
            role = scale.model, scale.role
            desired.add_metric(role, scale.desired)
            for reason, count in scale.decisions.items():
                decisions.add_metric((*role, reason), count)
            for name, value in scale.figures.items():
                figures.add_metric((*role, name), value)
        yield from (desired, decisions, figures)
