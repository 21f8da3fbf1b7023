"""The router's Prometheus metrics."""

import bisect
import itertools
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from router.config import RouterConfig
from router.flow.core import FlowCore
from router.flow.messages import Outcome
from router.record import Record
from router.scheduler import now

UNLISTED_VALUES = 100
FLOW = ("model", "tenant", "priority")
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COUNTERS = {
    "input_tokens": "Input tokens of answered requests.",
    "output_tokens": "Output tokens of answered requests.",
    "pauses": "Attempts aborted to make room for a higher band.",
    "resumes": "Streams continued after a pause or a failure.",
}
_HISTOGRAMS = {
    "queue_wait_seconds": "Time spent in the queue.",
    "ttft_seconds": "Time from arrival to a stream's first event.",
}


class BoundedLabel:
    """Listed values keep their name, as do the first `UNLISTED_VALUES` others."""

    def __init__(self) -> None:
        self.listed: Collection[str] = ()
        self._admitted: set[str] = set()

    def __call__(self, value: str) -> str:
        if value not in self.listed and len(self._admitted) < UNLISTED_VALUES:
            self._admitted.add(value)
        return value if value in self.listed or value in self._admitted else "other"


class _Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(_SECONDS, seconds)] += 1
        self.total += seconds


@dataclass(slots=True)
class _Totals:
    """One flow's. Plain numbers, since the library's lock and check at each step."""

    requests: dict[Outcome, int] = field(default_factory=lambda: defaultdict(int))
    input_tokens: int = 0
    output_tokens: int = 0
    pauses: int = 0
    resumes: int = 0
    queue_wait_seconds: _Histogram = field(default_factory=_Histogram)
    ttft_seconds: _Histogram = field(default_factory=_Histogram)


class Metrics(Collector):
    def __init__(self, core: FlowCore) -> None:
        self._core = core
        self._tenant, self._priority = BoundedLabel(), BoundedLabel()
        self._totals: defaultdict[tuple[str, ...], _Totals] = defaultdict(_Totals)
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def configure(self, config: RouterConfig) -> None:
        self._tenant.listed = {"default", *config.weights}

    def paused(self, record: Record) -> None:
        self._of(record).pauses += 1

    def resumed(self, record: Record) -> None:
        self._of(record).resumes += 1

    def record(self, record: Record) -> None:
        totals = self._of(record)
        totals.requests[record.outcome] += 1
        totals.queue_wait_seconds.observe(record.wait)
        if record.ttft is not None:
            totals.input_tokens += max(record.input_tokens, 0)
            totals.output_tokens += max(record.output_tokens, 0)
            if record.streamed:
                totals.ttft_seconds.observe(record.ttft)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield from self._histograms()
        yield from self._gauges()

    def _counters(self) -> Iterator[Metric]:
        labels = (*FLOW, "outcome")
        family = CounterMetricFamily("sluice_requests", "Requests that have ended.", labels=labels)
        for flow, totals in self._totals.items():
            for outcome, count in totals.requests.items():
                family.add_metric((*flow, outcome.value), count)
        yield family
        for name, meaning in _COUNTERS.items():
            family = CounterMetricFamily(f"sluice_{name}", meaning, labels=FLOW)
            for flow, totals in self._totals.items():
                family.add_metric(flow, getattr(totals, name))
            yield family

    def _histograms(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        for name, meaning in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"sluice_{name}", meaning, labels=FLOW)
            for flow, totals in self._totals.items():
                seen: _Histogram = getattr(totals, name)
                buckets = list(zip(bounds, itertools.accumulate(seen.counts), strict=True))
                family.add_metric(flow, buckets, seen.total)
            yield family

    def _gauges(self) -> Iterator[Metric]:
        """Read from the core at each scrape, so they cannot drift from it."""
        queued, size, running = (Tally[tuple[str, ...]]() for _ in range(3))
        for name, model in self._core.models.items():
            for band in model.queues.bands.values():
                # So that an idle band reads 0 in place of having no series.
                for tally in (queued, size, running):
                    tally[self._labels(name, "default", band.priority)] += 0
                for flow in band.flows.values():
                    labels = self._labels(name, flow.tenant, band.priority)
                    queued[labels] += flow.queued
                    size[labels] += flow.size["bytes"]
                    running[labels] += flow.running
        models = self._core.models.items()
        saturation = {(name,): model.pool.saturation(now()) for name, model in models}
        ready = {(name,): len(model.pool.ready) for name, model in models}
        yield _gauge("queue_size", "Requests waiting.", FLOW, queued)
        yield _gauge("queue_bytes", "Body bytes that count against maxBytes.", FLOW, size)
        yield _gauge("in_flight", "Requests running.", FLOW, running)
        yield _gauge("saturation", "Mean fullness of the ready replicas.", ["model"], saturation)
        yield _gauge("ready_replicas", "Replicas that take requests.", ["model"], ready)

    def _of(self, record: Record) -> _Totals:
        return self._totals[self._labels(record.model, record.tenant, record.priority)]

    def _labels(self, model: str, tenant: str, priority: int) -> tuple[str, ...]:
        return model, self._tenant(tenant), self._priority(str(priority))


def _gauge(
    name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"sluice_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
