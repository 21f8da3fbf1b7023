"""Metrics kept as plain numbers, since the library's own lock and check at each step."""

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

UNLISTED_VALUES = 100

Labels = tuple[str, ...]


class BoundedLabel:
    """Listed values keep their name, as do the first `UNLISTED_VALUES` others."""

    def __init__(self) -> None:
        self.listed: Collection[str] = ()
        self._admitted: set[str] = set()

    def __call__(self, value: str) -> str:
        if value not in self.listed and len(self._admitted) < UNLISTED_VALUES:
            self._admitted.add(value)
        return value if value in self.listed or value in self._admitted else "other"


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


def counter(name: str, meaning: str, labels: Labels, values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(name, meaning, labels=labels), values)


def gauge(name: str, meaning: str, labels: Labels, values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(name, meaning, labels=labels), values)


def histogram(name: str, meaning: str, labels: Labels, values: Mapping[Any, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for key, seen in values.items():
        bounds = [*(str(float(bound)) for bound in seen.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(seen.counts), strict=True))
        family.add_metric(key, buckets, seen.total)
    return family


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for key, value in values.items():
        family.add_metric(key, value)
    return family
