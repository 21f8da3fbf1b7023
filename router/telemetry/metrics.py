"""The metrics of requests and queues, and the registry that holds all the others too."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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

from router.clock import now
from router.config.routing import RouterConfig
from router.flow.events import Outcome, WaitSpan
from router.flow.snapshots import ModelSnapshot, Snapshots
from router.request.record import Rejection, RequestRecord
from router.table import Scale

# MERGED families:
# MERGED Metrics kept as plain numbers, since the library's own lock and check at each step.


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


# MERGED epp:
# MERGED EPP's flow-control metrics, by its names and labels. Each model stands for an
# InferencePool.


POOL = "inference_pool"
EPP_FLOW = ("fairness_id", "priority", POOL, "model_name", "target_model_name")
DEFAULT_FLOW = "default-flow"
_EPP_SECONDS = (
    0.0001,
    0.0005,
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
)
_UNDISPATCHED = {
    Outcome.SATURATED: "RejectedCapacity",
    Outcome.FLOW_LIMIT: "RejectedCapacity",
    Outcome.RATE_LIMITED: "RejectedOther",
    Outcome.BUDGET_SPENT: "RejectedOther",
    Outcome.NO_ENDPOINTS: "RejectedNoEndpoints",
    Outcome.TTL_EXPIRED: "EvictedTTL",
    Outcome.SHED: "EvictedOther",
    Outcome.SHUTTING_DOWN: "EvictedOther",
    Outcome.CANCELLED: "EvictedContextCancelled",
}


class EppMetrics(Collector):
    def __init__(
        self, snapshots: Snapshots, open_records: Callable[[], Iterable[RequestRecord]]
    ) -> None:
        self.prefix: str | None = None  # while there is none, nothing is counted or served
        self._snapshots, self._open_records = snapshots, open_records
        self._tenant, self._priority, self._name = BoundedLabel(), BoundedLabel(), BoundedLabel()
        self._requests, self._revoked = Counter[Labels](), Counter[Labels]()
        self._queued_for = defaultdict[Labels, Histogram](lambda: Histogram(_EPP_SECONDS))

    def configure(self, config: RouterConfig) -> None:
        prefix = config.monitoring.epp_metrics
        self.prefix = None if prefix == "none" else f"{prefix}_flow_control"
        self._tenant.listed = {DEFAULT_FLOW, *config.weights}
        adapters = (adapter for model in config.models.values() for adapter in model.adapters)
        self._name.listed = {*config.models, *config.aliases, *adapters}

    def paused(self, record: RequestRecord) -> None:
        if self.prefix:
            self._revoked[self._priority(str(record.priority)), record.model] += 1

    def record(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        if self.prefix:
            flow, outcome = self._flow(record), _outcome(record, spans)
            self._requests[outcome, flow[1], record.model] += 1
            self._queued_for[*flow, outcome].observe(record.wait)

    def collect(self) -> Iterator[Metric]:
        if not (prefix := self.prefix):
            return
        band, waits = ("priority", POOL), f"{prefix}_request_queue_duration_seconds"
        yield counter(f"{prefix}_requests", "Requests ended.", ("outcome", *band), self._requests)
        yield counter(f"{prefix}_revocations_issued", "Requests paused.", band, self._revoked)
        yield histogram(waits, "Time spent in the queue.", (*EPP_FLOW, "outcome"), self._queued_for)
        yield from self._queues(prefix)
        models = self._snapshots.models(now())
        for measure in ("requests", "bytes"):
            yield from _utilization(models, prefix, measure)
        full = {(model.name, "effective"): model.saturation for model in models}
        yield gauge(f"{prefix}_pool_saturation", "Mean fullness.", (POOL, "stage"), full)

    def _queues(self, prefix: str) -> Iterator[Metric]:
        # An autoscaler should read 0 from an idle pool, in place of finding no series.
        idle = {(DEFAULT_FLOW, "0", name, name, name): 0 for name in self._snapshots.model_names()}
        queued, size = Counter[Labels](idle), Counter[Labels](idle)
        for record in self._open_records():
            request = self._snapshots.request(record.id)
            if request and not request.running:
                # What waits on its tenant's own limit is no reason to add a replica.
                flow = self._flow(record)
                queued[flow] += 0 if request.throttled else 1
                size[flow] += 0 if request.throttled else request.body_bytes
        yield gauge(f"{prefix}_queue_size", "Requests waiting.", EPP_FLOW, queued)
        yield gauge(f"{prefix}_queue_bytes", "Their bodies' size.", EPP_FLOW, size)

    def _flow(self, record: RequestRecord) -> Labels:
        tenant = self._tenant(DEFAULT_FLOW if record.tenant == "default" else record.tenant)
        priority, target = self._priority(str(record.priority)), record.adapter or record.model
        return tenant, priority, record.model, self._name(record.asked_for), target


def _utilization(models: list[ModelSnapshot], prefix: str, measure: str) -> Iterator[Metric]:
    of_band: dict[Labels, float] = {}
    of_all: dict[Labels, float] = {}
    for model in models:
        shared = getattr(model.capacity, measure)
        if shared < math.inf:
            of_all[model.name,] = sum(getattr(band.size, measure) for band in model.bands) / shared
        for band in model.bands:
            if (capacity := min(getattr(band.capacity, measure), shared)) < math.inf:
                of_band[str(band.priority), model.name] = getattr(band.size, measure) / capacity
    meaning, name = "The share of the bound in use.", f"capacity_utilization_{measure}"
    yield gauge(f"{prefix}_{name}", meaning, ("priority", POOL), of_band)
    yield gauge(f"{prefix}_global_{name}", meaning, (POOL,), of_all)


def _outcome(record: RequestRecord, spans: Sequence[WaitSpan]) -> str:
    if any(span.replica for span in spans):
        return "Dispatched"
    if record.outcome is Outcome.NO_ENDPOINTS and any(span.waited for span in spans):
        return "EvictedNoEndpoints"
    return _UNDISPATCHED.get(record.outcome, "Dispatched")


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
    def __init__(
        self, snapshots: Snapshots, open_records: Callable[[], Iterable[RequestRecord]]
    ) -> None:
        self._snapshots = snapshots
        self._tenant, self._priority = BoundedLabel(), BoundedLabel()
        self._totals: defaultdict[Labels, _Totals] = defaultdict(_Totals)
        self._turned_away = Counter[Labels]()
        self._epp = EppMetrics(snapshots, open_records)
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

    def record(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        self._epp.record(record, spans)
        totals = self._of(record)
        totals.requests[record.outcome] += 1
        totals.queue_wait_seconds.observe(record.wait)
        for span in spans:
            for cause, seconds in span.waited.items():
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
        models = self._snapshots.models(now())
        for model in models:
            for band in model.bands:
                # So that an idle band reads 0 in place of having no series.
                for tally in (queued, size, running):
                    tally[self._labels(model.name, "default", band.priority)] += 0
                for flow in band.flows:
                    labels = self._labels(model.name, flow.tenant, band.priority)
                    queued[labels] += flow.queued
                    size[labels] += flow.body_bytes
                    running[labels] += flow.running
        saturation = {(model.name,): model.saturation for model in models}
        ready = {(model.name,): model.ready_replicas for model in models}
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


# MERGED scaling:
# MERGED The fleet's scaling decisions, as Prometheus metrics.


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
