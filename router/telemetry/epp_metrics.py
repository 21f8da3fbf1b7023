"""The flow-control metrics of llm-d's endpoint picker (EPP), under its names and labels.

They keep EPP's dashboards and alerts working. Each model stands for an InferencePool. These of
EPP's metrics are not served, since they would mean nothing here:

- `dispatch_cycle_duration_seconds` and `request_enqueue_duration_seconds`: an arrival is queued
  and judged in one step.
- `stale_endpoints`: stale engine metrics never stop traffic.
- `reclaim_target`, `pending_reclaim`, `revocations_total` and `revocation_confirmation_seconds`:
  the Router knows at once what a pause frees.

`promtool check metrics` objects to the `_d_` in EPP's prefix, which it takes for a unit.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.clock import now
from router.config.routing import RouterConfig
from router.flow.events import Outcome, WaitSpan
from router.flow.snapshots import ModelSnapshot, Snapshots
from router.request.record import RequestRecord
from router.telemetry.metric_families import (
    BoundedLabel,
    Histogram,
    Labels,
    counter,
    gauge,
    histogram,
)

_POOL = "inference_pool"
_BAND_LABELS = ("priority", _POOL)
_FLOW_LABELS = ("fairness_id", "priority", _POOL, "model_name", "target_model_name")
_DEFAULT_FLOW = "default-flow"  # EPP's name for the tenant `default`
_WAIT_BUCKETS = (
    *(0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
# EPP's outcome for a request that ended without ever being sent to a replica.
_UNDISPATCHED_OUTCOMES = {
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
    """Counts and serves EPP's metrics, for as long as `monitoring.eppMetrics` asks for them."""

    def __init__(
        self, snapshots: Snapshots, open_records: Callable[[], Iterable[RequestRecord]]
    ) -> None:
        self._snapshots = snapshots
        self._open_records = open_records
        self.prefix: str | None = None  # None while they are turned off
        self._tenant_label = BoundedLabel()
        self._priority_label = BoundedLabel()
        self._model_name_label = BoundedLabel()
        self._ended = Counter[Labels]()
        self._pauses = Counter[Labels]()
        self._waits = defaultdict[Labels, Histogram](lambda: Histogram(_WAIT_BUCKETS))

    def configure(self, config: RouterConfig) -> None:
        prefix = config.monitoring.epp_metrics
        self.prefix = None if prefix == "none" else f"{prefix}_flow_control"
        self._tenant_label.listed = {_DEFAULT_FLOW, *config.tenant_weights}
        adapters = (adapter for model in config.models.values() for adapter in model.adapters)
        self._model_name_label.listed = {*config.models, *config.aliases, *adapters}

    def count_pause(self, record: RequestRecord) -> None:
        if self.prefix:
            self._pauses[self._priority_label(str(record.priority)), record.model] += 1

    def record(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        """Count a request that has ended. Call it only while there is a `prefix`."""
        flow = self._flow_labels(record)
        priority = flow[1]
        outcome = _epp_outcome(record, spans)
        self._ended[outcome, priority, record.model] += 1
        self._waits[*flow, outcome].observe(record.wait)

    def collect(self) -> Iterator[Metric]:
        prefix = self.prefix
        if not prefix:
            return
        yield counter(
            f"{prefix}_requests", "Requests ended.", ("outcome", *_BAND_LABELS), self._ended
        )
        yield counter(
            f"{prefix}_revocations_issued", "Requests paused.", _BAND_LABELS, self._pauses
        )
        yield histogram(
            f"{prefix}_request_queue_duration_seconds",
            "Time spent in the queue.",
            (*_FLOW_LABELS, "outcome"),
            self._waits,
        )
        yield from self._queue_gauges(prefix)
        models = self._snapshots.models(now())
        for measure in ("requests", "bytes"):
            yield from _utilization_gauges(models, prefix, measure)
        saturation = {(model.name, "effective"): model.saturation for model in models}
        yield gauge(f"{prefix}_pool_saturation", "Mean fullness.", (_POOL, "stage"), saturation)

    def _queue_gauges(self, prefix: str) -> Iterator[Metric]:
        # An autoscaler should read 0 from an idle pool, rather than find no series.
        idle = {(_DEFAULT_FLOW, "0", name, name, name): 0 for name in self._snapshots.model_names()}
        queued = Counter[Labels](idle)
        queued_bytes = Counter[Labels](idle)
        for record in self._open_records():
            request = self._snapshots.request(record.id)
            if request and not request.running:
                flow = self._flow_labels(record)
                # A request that waits on its tenant's own limit is no reason to add a replica.
                queued[flow] += 0 if request.throttled else 1
                queued_bytes[flow] += 0 if request.throttled else request.body_bytes
        yield gauge(f"{prefix}_queue_size", "Requests waiting.", _FLOW_LABELS, queued)
        yield gauge(
            f"{prefix}_queue_bytes", "Body bytes of waiting requests.", _FLOW_LABELS, queued_bytes
        )

    def _flow_labels(self, record: RequestRecord) -> Labels:
        """Return a request's values for `_FLOW_LABELS`."""
        return (
            self._tenant_label(_DEFAULT_FLOW if record.tenant == "default" else record.tenant),
            self._priority_label(str(record.priority)),
            record.model,
            self._model_name_label(record.asked_for),
            record.adapter or record.model,
        )


def _epp_outcome(record: RequestRecord, spans: Sequence[WaitSpan]) -> str:
    """Return how a request left the queue. EPP "evicts" one that had already begun to wait."""
    if any(span.replica for span in spans):
        return "Dispatched"
    if record.outcome is Outcome.NO_ENDPOINTS and any(span.waited for span in spans):
        return "EvictedNoEndpoints"
    return _UNDISPATCHED_OUTCOMES.get(record.outcome, "Dispatched")


def _utilization_gauges(models: list[ModelSnapshot], prefix: str, measure: str) -> Iterator[Metric]:
    """Yield how full each band's queue and each model's is, in "requests" or in "bytes".

    A queue whose capacity is unlimited has no series.
    """
    by_band: dict[Labels, float] = {}
    by_model: dict[Labels, float] = {}
    for model in models:
        shared_capacity = getattr(model.capacity, measure)
        if shared_capacity < math.inf:
            size = sum(getattr(band.size, measure) for band in model.bands)
            by_model[(model.name,)] = size / shared_capacity
        for band in model.bands:
            capacity = min(getattr(band.capacity, measure), shared_capacity)
            if capacity < math.inf:
                by_band[str(band.priority), model.name] = getattr(band.size, measure) / capacity
    name = f"capacity_utilization_{measure}"
    meaning = "The share of the queue's capacity in use."
    yield gauge(f"{prefix}_{name}", meaning, _BAND_LABELS, by_band)
    yield gauge(f"{prefix}_global_{name}", meaning, (_POOL,), by_model)
