"""The router's Prometheus metrics."""

import functools
from collections import Counter as Tally
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from router.config import RouterConfig
from router.flow.core import FlowCore
from router.record import Record
from router.scheduler import now

UNLISTED_VALUES = 100
FLOW = ("model", "tenant", "priority")
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class BoundedLabel:
    """Listed values keep their name, as do the first `UNLISTED_VALUES` others."""

    def __init__(self) -> None:
        self.listed: Collection[str] = ()
        self._admitted: set[str] = set()

    def __call__(self, value: str) -> str:
        if value not in self.listed and len(self._admitted) < UNLISTED_VALUES:
            self._admitted.add(value)
        return value if value in self.listed or value in self._admitted else "other"


class Metrics(Collector):
    def __init__(self, core: FlowCore) -> None:
        self._core = core
        self._tenant, self._priority = BoundedLabel(), BoundedLabel()
        # `labels` checks and locks on each call, and costs more than the counting.
        self._series = functools.cache(lambda metric, labels: metric.labels(*labels))
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._requests = self._counter("requests", "Requests that have ended.", "outcome")
        self._input = self._counter("input_tokens", "Input tokens of answered requests.")
        self._output = self._counter("output_tokens", "Output tokens of answered requests.")
        self._pauses = self._counter("pauses", "Attempts aborted to make room for a higher band.")
        self._resumes = self._counter("resumes", "Streams continued after a pause or a failure.")
        self._wait = self._histogram("queue_wait_seconds", "Time spent in the queue.")
        self._ttft = self._histogram("ttft_seconds", "Time from arrival to a stream's first event.")

    def configure(self, config: RouterConfig) -> None:
        self._tenant.listed = {"default", *config.weights}

    def paused(self, record: Record) -> None:
        self._series(self._pauses, self._flow(record)).inc()

    def resumed(self, record: Record) -> None:
        self._series(self._resumes, self._flow(record)).inc()

    def record(self, record: Record) -> None:
        flow, series = self._flow(record), self._series
        series(self._requests, (*flow, record.outcome.value)).inc()
        series(self._wait, flow).observe(record.wait)
        if record.ttft is not None:
            series(self._input, flow).inc(max(record.input_tokens, 0))
            series(self._output, flow).inc(max(record.output_tokens, 0))
            if record.streamed:
                series(self._ttft, flow).observe(record.ttft)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Gauges are read from the core at each scrape, so they cannot drift from it."""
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

    def _flow(self, record: Record) -> tuple[str, ...]:
        return self._labels(record.model, record.tenant, record.priority)

    def _labels(self, model: str, tenant: str, priority: int) -> tuple[str, ...]:
        return model, self._tenant(tenant), self._priority(str(priority))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"sluice_{name}", meaning, (*FLOW, *labels), registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"sluice_{name}", meaning, FLOW, registry=self.registry, buckets=_SECONDS)


def _gauge(
    name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"sluice_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
