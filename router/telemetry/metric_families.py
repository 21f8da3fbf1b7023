"""Builds Prometheus metric families from plain numbers, at the time of a scrape.

`prometheus_client`'s own metrics take a lock and check their labels at every update, which is too
slow for each request. So collectors count in plain dicts, keyed by tuples of label values.
"""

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

MAX_UNLISTED_VALUES = 100

Labels = tuple[str, ...]  # the names of a metric's labels, or one series' values for them


class BoundedLabel:
    """Limits the values of a label that callers choose, so that they cannot exhaust memory."""

    def __init__(self) -> None:
        self.listed: Collection[str] = ()  # the values that the config names
        self._unlisted: set[str] = set()

    def __call__(self, value: str) -> str:
        """Return the value if it is listed or among the first unlisted ones, and else "other"."""
        if value in self.listed or value in self._unlisted:
            return value
        if len(self._unlisted) >= MAX_UNLISTED_VALUES:
            return "other"
        self._unlisted.add(value)
        return value


class Histogram:
    """One series of a histogram: how many values fell in each bucket, and their sum."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is for values above every bound
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


def counter(name: str, meaning: str, labels: Labels, series: Mapping[Any, float]) -> Metric:
    """Return a counter. The keys of `series` are tuples with one value for each of the labels."""
    family = CounterMetricFamily(name, meaning, labels=labels)
    for label_values, count in series.items():
        family.add_metric(label_values, count)
    return family


def gauge(name: str, meaning: str, labels: Labels, series: Mapping[Any, float]) -> Metric:
    """Return a gauge, from the same arguments as `counter` takes."""
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for label_values, value in series.items():
        family.add_metric(label_values, value)
    return family


def histogram(name: str, meaning: str, labels: Labels, series: Mapping[Any, Histogram]) -> Metric:
    """Return a histogram, with the cumulative buckets that Prometheus expects."""
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for label_values, observed in series.items():
        bounds = [*(str(float(bound)) for bound in observed.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(observed.counts), strict=True))
        family.add_metric(label_values, buckets, observed.total)
    return family
