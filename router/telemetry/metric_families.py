"""Builds Prometheus metric families from plain numbers, at the time of a scrape.

`prometheus_client`'s own metrics take a lock and check their labels at every update, which is too
slow for each request. So collectors count in plain dicts, keyed by tuples of label values.

A family's samples are made one by one as they are read, and can be read only once.
"""

import functools
import itertools
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from prometheus_client.core import Metric, Sample

MAX_UNLISTED_VALUES = 100

Labels = tuple[str, ...]  # the names of a metric's labels, or one series' values for them
Value = TypeVar("Value")
# Each series' label values and its value. Pairs suit what is too much to work out at once.
Series = Mapping[Any, Value] | Iterable[tuple[Labels, Value]]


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

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is for values above every bound
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


def counter(name: str, meaning: str, labels: Labels, series: Series[float]) -> Metric:
    """Return a counter. The keys of `series` are tuples with one value for each of the labels."""
    samples = (Sample(f"{name}_total", *each) for each in _labelled(labels, series))
    return _family(name, meaning, "counter", samples)


def gauge(name: str, meaning: str, labels: Labels, series: Series[float]) -> Metric:
    """Return a gauge, from the same arguments as `counter` takes."""
    samples = (Sample(name, *each) for each in _labelled(labels, series))
    return _family(name, meaning, "gauge", samples)


def histogram(name: str, meaning: str, labels: Labels, series: Series[Histogram]) -> Metric:
    """Return a histogram, with the cumulative buckets that Prometheus expects."""

    def samples() -> Iterator[Sample]:
        for named, observed in _labelled(labels, series):
            # Both are read in one step, so that the series agrees with itself.
            counts, total = list(itertools.accumulate(observed.counts)), observed.total
            for bound, count in zip(_bucket_names(observed.bounds), counts, strict=True):
                yield Sample(f"{name}_bucket", named | {"le": bound}, count)
            yield Sample(f"{name}_count", named, counts[-1])
            yield Sample(f"{name}_sum", named, total)

    return _family(name, meaning, "histogram", samples())


@functools.cache
def _bucket_names(bounds: tuple[float, ...]) -> list[str]:
    return [*(str(float(bound)) for bound in bounds), "+Inf"]


def _labelled(labels: Labels, series: Series[Value]) -> Iterator[tuple[dict[str, str], Value]]:
    # A dict is copied, since requests go on ending while it is read.
    for values, value in dict(series).items() if isinstance(series, Mapping) else series:
        yield dict(zip(labels, values, strict=True)), value


def _family(name: str, meaning: str, kind: str, samples: Iterator[Sample]) -> Metric:
    family = Metric(name, meaning, kind)
    family.samples = cast(list[Sample], samples)
    return family
