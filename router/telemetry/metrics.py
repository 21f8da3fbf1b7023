"""The Prometheus metrics of requests, queues and autoscaling, and the registry of `/metrics`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.clock import now
from router.config.routing import RouterConfig
from router.flow.events import Outcome, WaitSpan
from router.flow.snapshots import Snapshots
from router.request.record import Rejection, RequestRecord
from router.table import GpuSharing, Scale
from router.telemetry.epp_metrics import EppMetrics
from router.telemetry.metric_families import (
    BoundedLabel,
    Histogram,
    Labels,
    counter,
    gauge,
    histogram,
)

DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)  # seconds
GAP_BUCKETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1)

_COMPLETED = Outcome.COMPLETED  # an enum's member is slow to read
_FLOW_LABELS = ("model", "tenant", "priority")
_ROLE_LABELS = ("model", "role")

# Each key names a field of `_FlowTotals` and, with `sluice_` before it, the metric that shows it.
_COUNTERS = {
    "input_tokens": "Input tokens of answered requests.",
    "cached_tokens": "Those of the input tokens that engines found in their prefix caches.",
    "output_tokens": "Output tokens of answered requests.",
    "pauses": "Attempts aborted to make room for a higher band, or for a tenant that is owed it.",
    "resumes": "Streams continued after a pause or a failure.",
}
_HISTOGRAMS = {
    "queue_wait_seconds": "Time spent in the queue.",
    "ttft_seconds": "Time from arrival to a stream's first event.",
    "request_duration_seconds": "Time from arrival to the end of a completed answer.",
    "token_gap_seconds": "The mean time between the tokens of a completed stream.",
}


@dataclass(slots=True)
class _FlowTotals:
    """All the counters of one model, tenant and priority, so that a request needs one lookup."""

    requests: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # by outcome
    waited_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by cause
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    pauses: int = 0
    resumes: int = 0
    queue_wait_seconds: Histogram = field(default_factory=lambda: Histogram(DURATION_BUCKETS))
    ttft_seconds: Histogram = field(default_factory=lambda: Histogram(DURATION_BUCKETS))
    request_duration_seconds: Histogram = field(default_factory=lambda: Histogram(DURATION_BUCKETS))
    token_gap_seconds: Histogram = field(default_factory=lambda: Histogram(GAP_BUCKETS))


class Metrics(Collector):
    """Counts requests as they end, and reads the queues at each scrape.

    `registry` holds these metrics and EPP's. The Router adds its other collectors to it.
    """

    def __init__(
        self, snapshots: Snapshots, open_records: Callable[[], Iterable[RequestRecord]]
    ) -> None:
        self._snapshots = snapshots
        self._tenant_label = BoundedLabel()
        self._priority_label = BoundedLabel()
        self._totals: defaultdict[Labels, _FlowTotals] = defaultdict(_FlowTotals)
        # A shortcut to those of the flows that are not counted as "other", so are bounded too.
        self._named_totals: dict[tuple[str, str, int], _FlowTotals] = {}
        self._early_rejections = Counter[Labels]()
        self._fallbacks = Counter[Labels]()
        self._epp = EppMetrics(snapshots, open_records)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.registry.register(self._epp)

    def configure(self, config: RouterConfig) -> None:
        self._tenant_label.listed = {"default", *config.tenant_weights}
        self._named_totals.clear()
        self._epp.configure(config)

    # Counting.

    def record(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        """Count a request that has ended. Its tokens count only if it was answered."""
        if self._epp.prefix:
            self._epp.record(record, spans)
        totals = self._totals_for(record)
        totals.requests[record.outcome] += 1
        totals.queue_wait_seconds.observe(record.wait)
        for span in spans:
            for cause, seconds in span.waited.items():
                totals.waited_seconds[cause] += seconds
        for model, reason in record.passed_over:
            self._fallbacks[model, reason, record.model] += 1
        ttft, written = record.ttft, record.output_tokens
        if ttft is None:
            return
        # A counter must never fall, whatever an engine says. `max` would take far longer.
        if record.input_tokens > 0:
            totals.input_tokens += record.input_tokens
        if record.cached_tokens > 0:
            totals.cached_tokens += record.cached_tokens
        if written > 0:
            totals.output_tokens += written
        if record.streamed:
            totals.ttft_seconds.observe(ttft)
        if record.outcome is _COMPLETED and record.duration is not None:
            totals.request_duration_seconds.observe(record.duration)
            if record.streamed and written > record.sequences > 0:
                gaps = written / record.sequences - 1
                totals.token_gap_seconds.observe((record.duration - ttft) / gaps)

    def count_pause(self, record: RequestRecord) -> None:
        """Count an attempt that was aborted to make room for another request."""
        self._totals_for(record).pauses += 1
        self._epp.count_pause(record)

    def count_resume(self, record: RequestRecord) -> None:
        """Count a stream that was continued after a pause or a failure."""
        self._totals_for(record).resumes += 1

    def count_early_rejection(self, rejection: Rejection) -> None:
        """Count a request that was rejected before it reached any queue."""
        self._early_rejections[str(rejection.status), rejection.code] += 1

    def _totals_for(self, record: RequestRecord) -> _FlowTotals:
        flow = record.model, record.tenant, record.priority
        if totals := self._named_totals.get(flow):
            return totals
        labels = self._flow_labels(*flow)
        totals = self._totals[labels]
        if labels[1:] == (record.tenant, str(record.priority)):
            self._named_totals[flow] = totals
        return totals

    def _flow_labels(self, model: str, tenant: str, priority: int) -> Labels:
        return model, self._tenant_label(tenant), self._priority_label(str(priority))

    # Answering a scrape.

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        for name, meaning in _HISTOGRAMS.items():
            yield histogram(f"sluice_{name}", meaning, _FLOW_LABELS, self._by_flow(name))
        yield from self._gauges()

    def _counters(self) -> Iterator[Metric]:
        yield self._split_counter("requests", "Requests that have ended.", "outcome")
        yield self._split_counter("waited_seconds", "Time spent in the queue, by cause.", "cause")
        for name, meaning in _COUNTERS.items():
            yield counter(f"sluice_{name}", meaning, _FLOW_LABELS, self._by_flow(name))
        yield counter(
            "sluice_turned_away",
            "Requests rejected before any queue.",
            ("status", "code"),
            self._early_rejections,
        )
        yield counter(
            "sluice_fallbacks",
            "Requests that left this model for a fallback.",
            ("model", "reason", "fallback"),
            self._fallbacks,
        )

    def _split_counter(self, name: str, meaning: str, label: str) -> Metric:
        """Return the counter for a field of `_FlowTotals` that is a dict, keyed by `label`."""
        series = (
            ((*flow, str(label_value)), count)
            for flow, counts in self._by_flow(name)
            for label_value, count in list(counts.items())
        )
        return counter(f"sluice_{name}", meaning, (*_FLOW_LABELS, label), series)

    def _by_flow(self, name: str) -> Iterator[tuple[Labels, Any]]:
        """Return one field of every flow's `_FlowTotals`."""
        return ((flow, getattr(totals, name)) for flow, totals in self._totals.copy().items())

    def _gauges(self) -> Iterator[Metric]:
        """Yield the state of the queues. It is read from the core, so it cannot drift from it."""
        queued = Counter[Labels]()
        queued_bytes = Counter[Labels]()
        running = Counter[Labels]()
        models = self._snapshots.models(now())
        for model in models:
            for band in model.bands:
                # An idle band should read 0, rather than have no series.
                default_flow = self._flow_labels(model.name, "default", band.priority)
                for series in (queued, queued_bytes, running):
                    series.setdefault(default_flow, 0)
                for flow in band.flows:
                    labels = self._flow_labels(model.name, flow.tenant, band.priority)
                    queued[labels] += flow.queued
                    queued_bytes[labels] += flow.body_bytes
                    running[labels] += flow.running
        saturation = {(model.name,): model.saturation for model in models}
        ready = {(model.name,): model.ready_replicas for model in models}
        yield gauge("sluice_queue_size", "Requests waiting.", _FLOW_LABELS, queued)
        yield gauge(
            "sluice_queue_bytes",
            "Body bytes that count against maxBytes.",
            _FLOW_LABELS,
            queued_bytes,
        )
        yield gauge("sluice_in_flight", "Requests running.", _FLOW_LABELS, running)
        yield gauge(
            "sluice_saturation", "Mean fullness of the ready replicas.", ("model",), saturation
        )
        yield gauge("sluice_ready_replicas", "Replicas that take requests.", ("model",), ready)


class ScalingMetrics(Collector):
    """Serves the fleet's autoscaling decisions, and how its models share GPUs, as metrics."""

    def __init__(self) -> None:
        self.scales: tuple[Scale, ...] = ()  # the Router sets them from each table
        self.sharing: tuple[GpuSharing, ...] = ()

    def collect(self) -> Iterator[Metric]:
        yield from self._scaling()
        yield gauge(
            "sluice_sleepers",
            "Engines of a model with sleep, by state.",
            ("model", "state"),
            self._by_model(lambda each: each.sleepers),
        )
        yield counter(
            "sluice_gpu_handovers",
            "Times that a replica gave its GPUs up to another model.",
            ("model", "reason"),
            self._by_model(lambda each: each.handovers),
        )
        yield gauge(
            "sluice_swap_seconds",
            "The time that a model has lately taken to sleep or to wake.",
            ("model", "step"),
            self._by_model(lambda each: each.swap_seconds),
        )

    def _by_model(self, part: Callable[[GpuSharing], Mapping[str, float]]) -> dict[Labels, float]:
        return {(each.model, key): n for each in self.sharing for key, n in part(each).items()}

    def _scaling(self) -> Iterator[Metric]:
        desired: dict[Labels, float] = {}
        decisions: dict[Labels, float] = {}
        figures: dict[Labels, float] = {}
        for scale in self.scales:
            desired[scale.model, scale.role] = scale.desired
            for reason, count in scale.decisions.items():
                decisions[scale.model, scale.role, reason] = count
            for name, value in scale.figures.items():
                figures[scale.model, scale.role, name] = value
        yield gauge(
            "sluice_scaling_desired_replicas",
            "Replicas of a role, over all groups.",
            _ROLE_LABELS,
            desired,
        )
        yield counter(
            "sluice_scaling_decisions",
            "Changes to a role's desired replicas.",
            (*_ROLE_LABELS, "reason"),
            decisions,
        )
        yield gauge(
            "sluice_scaling_figure",
            "The inputs of a role's last scaling decision.",
            (*_ROLE_LABELS, "figure"),
            figures,
        )
