"""EPP's flow-control metrics, by its names and labels. Each model stands for an InferencePool."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.config import RouterConfig
from router.flow.band import MEASURES, Measure
from router.flow.core import FlowCore
from router.flow.messages import Outcome, WaitSpan
from router.metrics.families import BoundedLabel, Histogram, Labels, counter, gauge, histogram
from router.record import RequestRecord
from router.scheduler import now

POOL = "inference_pool"
EPP_FLOW = ("fairness_id", "priority", POOL, "model_name", "target_model_name")
DEFAULT_FLOW = "default-flow"
_EPP_SECONDS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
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
    def __init__(self, core: FlowCore, open_records: Callable[[], Iterable[RequestRecord]]) -> None:
        self.prefix: str | None = None  # while there is none, nothing is counted or served
        self._core, self._open_records = core, open_records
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

    def record(self, record: RequestRecord, legs: Sequence[WaitSpan]) -> None:
        if self.prefix:
            flow, outcome = self._flow(record), _outcome(record, legs)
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
        for measure in MEASURES:
            yield from self._utilization(prefix, measure)
        models = self._core.models.items()
        full = {(name, "effective"): model.pool.saturation(now()) for name, model in models}
        yield gauge(f"{prefix}_pool_saturation", "Mean fullness.", (POOL, "stage"), full)

    def _queues(self, prefix: str) -> Iterator[Metric]:
        # An autoscaler should read 0 from an idle pool, in place of finding no series.
        idle = {(DEFAULT_FLOW, "0", name, name, name): 0 for name in self._core.models}
        queued, size = Counter[Labels](idle), Counter[Labels](idle)
        for record in self._open_records():
            model = self._core.models.get(record.model)
            if model and (ticket := model.tickets.get(record.id)) and not ticket.attempts:
                # What waits on its tenant's own limit is no reason to add a replica.
                queued[flow := self._flow(record)] += not ticket.held
                size[flow] += 0 if ticket.held else ticket.arrival.body_bytes
        yield gauge(f"{prefix}_queue_size", "Requests waiting.", EPP_FLOW, queued)
        yield gauge(f"{prefix}_queue_bytes", "Their bodies' size.", EPP_FLOW, size)

    def _utilization(self, prefix: str, measure: Measure) -> Iterator[Metric]:
        of_band: dict[Labels, float] = {}
        of_all: dict[Labels, float] = {}
        for name, model in self._core.models.items():
            shared, bands = getattr(model.control, f"max_{measure}"), model.queues.bands.values()
            if shared < math.inf:
                of_all[name,] = sum(band.size[measure] for band in bands) / shared
            for band in bands:
                if (limit := min(getattr(band.rules.bound, measure), shared)) < math.inf:
                    of_band[str(band.priority), name] = band.size[measure] / limit
        meaning, name = "The share of the bound in use.", f"capacity_utilization_{measure}"
        yield gauge(f"{prefix}_{name}", meaning, ("priority", POOL), of_band)
        yield gauge(f"{prefix}_global_{name}", meaning, (POOL,), of_all)

    def _flow(self, record: RequestRecord) -> Labels:
        tenant = self._tenant(DEFAULT_FLOW if record.tenant == "default" else record.tenant)
        priority, target = self._priority(str(record.priority)), record.adapter or record.model
        return tenant, priority, record.model, self._name(record.asked_for), target


def _outcome(record: RequestRecord, legs: Sequence[WaitSpan]) -> str:
    if any(leg.replica for leg in legs):
        return "Dispatched"
    if record.outcome is Outcome.NO_ENDPOINTS and any(leg.waited for leg in legs):
        return "EvictedNoEndpoints"
    return _UNDISPATCHED.get(record.outcome, "Dispatched")
