"""The router's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from router.config import RouterConfig
from router.flow.core import FlowCore
from router.relay.call import Call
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

    def paused(self, call: Call) -> None:
        self._pauses.labels(*self._flow(call)).inc()

    def resumed(self, call: Call) -> None:
        self._resumes.labels(*self._flow(call)).inc()

    def record(self, call: Call) -> None:
        flow = self._flow(call)
        self._requests.labels(*flow, call.outcome.value).inc()
        self._wait.labels(*flow).observe(call.queued_for)
        if call.first_byte_at is not None:
            self._input.labels(*flow).inc(max(call.input_tokens, 0))
            self._output.labels(*flow).inc(max(call.output_tokens, 0))
            if call.body.streamed:
                self._ttft.labels(*flow).observe(call.first_byte_at - call.arrived_at)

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

    def _flow(self, call: Call) -> tuple[str, ...]:
        return self._labels(call.arrival.model, call.arrival.tenant, call.arrival.priority)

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
