"""The metrics of requests and queues, and the registry that holds all the others too."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.config import RouterConfig
from router.flow.core import FlowCore
from router.flow.messages import WaitSpan
from router.metrics.epp import EppMetrics
from router.metrics.families import BoundedLabel, Histogram, Labels, counter, gauge, histogram
from router.record import Rejection, RequestRecord
from router.scheduler import now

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


@dataclass(slots=True)
class _Totals:
    """One flow's."""

    requests: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # by outcome
    waited: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by cause
    input_tokens: int = 0
    output_tokens: int = 0
    pauses: int = 0
    resumes: int = 0
    queue_wait_seconds: Histogram = field(default_factory=lambda: Histogram(_SECONDS))
    ttft_seconds: Histogram = field(default_factory=lambda: Histogram(_SECONDS))


class Metrics(Collector):
    def __init__(self, core: FlowCore, open_records: Callable[[], Iterable[RequestRecord]]) -> None:
        self._core = core
        self._tenant, self._priority = BoundedLabel(), BoundedLabel()
        self._totals: defaultdict[Labels, _Totals] = defaultdict(_Totals)
        self._turned_away = Counter[Labels]()
        self._epp = EppMetrics(core, open_records)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.registry.register(self._epp)

    def configure(self, config: RouterConfig) -> None:
        self._tenant.listed = {"default", *config.weights}
        self._epp.configure(config)

    def paused(self, record: RequestRecord) -> None:
        self._of(record).pauses += 1
        self._epp.paused(record)

    def resumed(self, record: RequestRecord) -> None:
        self._of(record).resumes += 1

    def turned_away(self, refusal: Rejection) -> None:
        self._turned_away[str(refusal.status), refusal.code] += 1

    def record(self, record: RequestRecord, legs: Sequence[WaitSpan]) -> None:
        self._epp.record(record, legs)
        totals = self._of(record)
        totals.requests[record.outcome] += 1
        totals.queue_wait_seconds.observe(record.wait)
        for leg in legs:
            for cause, seconds in leg.waited.items():
                totals.waited[cause] += seconds
        if record.ttft is not None:
            totals.input_tokens += max(record.input_tokens, 0)
            totals.output_tokens += max(record.output_tokens, 0)
            if record.streamed:
                totals.ttft_seconds.observe(record.ttft)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        for name, meaning in _HISTOGRAMS.items():
            yield histogram(f"sluice_{name}", meaning, FLOW, self._each(name))
        yield from self._gauges()

    def _counters(self) -> Iterator[Metric]:
        for name, meaning, label, by_flow in (
            ("requests", "Requests that have ended.", "outcome", self._each("requests")),
            ("waited_seconds", "What they waited on.", "cause", self._each("waited")),
        ):
            values = {(*flow, str(k)): v for flow, by in by_flow.items() for k, v in by.items()}
            yield counter(f"sluice_{name}", meaning, (*FLOW, label), values)
        for name, meaning in _COUNTERS.items():
            yield counter(f"sluice_{name}", meaning, FLOW, self._each(name))
        meaning = "Requests refused before any queue."
        yield counter("sluice_turned_away", meaning, ("status", "code"), self._turned_away)

    def _each(self, name: str) -> dict[Labels, Any]:
        return {flow: getattr(totals, name) for flow, totals in self._totals.items()}

    def _gauges(self) -> Iterator[Metric]:
        """Read from the core at each scrape, so they cannot drift from it."""
        queued, size, running = (Counter[Labels]() for _ in range(3))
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
        yield gauge("sluice_queue_size", "Requests waiting.", FLOW, queued)
        yield gauge("sluice_queue_bytes", "Body bytes that count against maxBytes.", FLOW, size)
        yield gauge("sluice_in_flight", "Requests running.", FLOW, running)
        yield gauge(
            "sluice_saturation", "Mean fullness of the ready replicas.", ("model",), saturation
        )
        yield gauge("sluice_ready_replicas", "Replicas that take requests.", ("model",), ready)

    def _of(self, record: RequestRecord) -> _Totals:
        return self._totals[self._labels(record.model, record.tenant, record.priority)]

    def _labels(self, model: str, tenant: str, priority: int) -> Labels:
        return model, self._tenant(tenant), self._priority(str(priority))
