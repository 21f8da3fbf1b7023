"""Samples of every model's traffic over the last few minutes, in bounded memory.

A request is added to its flow's statistics when it ends. At each step of a timer the open requests
are added too, with the tokens that they have had so far, and the statistics become one sample.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from router.clock import Clock
from router.engines.reports import PluginTotals
from router.flow.snapshots import (
    CongestionSnapshot,
    RequestSnapshot,
    SessionsSnapshot,
    Snapshots,
    State,
)
from router.request.record import RequestRecord
from router.telemetry.flow_stats import Flows, FlowStats, bucket_of, keep_busiest, percentile
from router.timings import DEFAULT_TIMINGS, Timings

# Of one model, between two samples. Beyond it, only listed tenants are counted by name.
MAX_FLOWS_COUNTED = 500

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class HistorySample:
    """One model's busiest flows over one step, and how full its replicas were at the end."""

    at: float  # Unix time
    seconds: float
    flows: Flows
    listed_flows: Flows  # all of them, since a listed tenant may have a key and ask for its own
    ready_replicas: int
    pressures: dict[str, float]
    # What its engines' scheduler plugins did in the step.
    preemptions: int
    paced_steps: int
    sessions: SessionsSnapshot

    def of(self, tenant: str) -> "HistorySample":
        """Return the sample with only one tenant's flows."""
        own = {key: stats for key, stats in self.listed_flows.items() if key[1] == tenant}
        return replace(self, flows=own, listed_flows=own)


class ModelHistory:
    """The samples of one model, and the statistics that will become its next sample."""

    def __init__(self, timings: Timings) -> None:
        self.unsampled: Flows = {}
        self.plugin_totals = PluginTotals()  # as they were at the last sample
        # The latest samples in full, from which the overview computes its figures.
        self.samples: deque[HistorySample] = deque(maxlen=timings.history_recent)
        # A longer run of samples, each reduced to what the charts draw.
        self.points: deque[Json] = deque(maxlen=timings.history_points)


class History:
    """Records the requests that end, and samples every model at a fixed interval."""

    def __init__(
        self,
        snapshots: Snapshots,
        plugin_totals: Mapping[str, PluginTotals],
        clock: Clock,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        self.timings = timings
        self.models: defaultdict[str, ModelHistory] = defaultdict(lambda: ModelHistory(timings))
        self.listed_tenants: Collection[str] = ()  # the tenants that the config names
        self._snapshots = snapshots
        self._plugin_totals = plugin_totals  # by model
        self.clock = clock
        # The input and output tokens of each open request that earlier samples already hold.
        self._sampled_tokens: dict[int, tuple[int, int]] = {}
        self._sampled_at = clock.now
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Take a sample at every step from now on."""
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self.timings.history_step, self._on_timer)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def record(self, record: RequestRecord) -> None:
        """Add a request that has ended to its model's next sample."""
        stats = self._stats_for(self.models[record.model].unsampled, record.priority, record.tenant)
        stats.outcomes[record.outcome] += 1
        sampled_input, sampled_output = self._sampled_tokens.pop(record.id, (0, 0))
        if record.ttft is not None:
            stats.input_tokens += record.input_tokens - sampled_input
            stats.output_tokens += record.output_tokens - sampled_output
            stats.ended_input_tokens += record.input_tokens
            stats.cached_tokens += record.cached_tokens
            stats.waits[bucket_of(record.wait)] += 1
            if record.streamed:
                stats.ttfts[bucket_of(record.ttft)] += 1

    def cache_hits(self, name: str) -> float | None:
        """Return the share of a model's input that was cached, from its latest samples on."""
        model = self.models.get(name)
        steps = [model.unsampled, *(sample.flows for sample in model.samples)] if model else []
        return FlowStats.total(stats for flows in steps for stats in flows.values()).cache_hits

    def sample(self, now: float) -> None:
        """Add one sample to each model's history, and forget the models that are gone."""
        seconds = now - self._sampled_at
        self._sampled_at = now
        sampled_tokens = self._sampled_tokens
        self._sampled_tokens = {}  # refilled below, for the requests that are still open
        names = self._snapshots.model_names()
        for name in self.models.keys() - names:
            del self.models[name]
        for name in names:
            model = self.models[name]
            flows = model.unsampled
            model.unsampled = {}
            congestion = self._snapshots.congestion(name, now)
            requests = self._snapshots.requests(name)
            self._add_open_requests(flows, requests, congestion, sampled_tokens, now)
            before = model.plugin_totals
            totals = model.plugin_totals = replace(self._plugin_totals.get(name, before))
            sample = HistorySample(
                round(time.time(), 3),
                seconds,
                keep_busiest(flows, self.listed_tenants),
                {key: stats for key, stats in flows.items() if key[1] in self.listed_tenants},
                congestion.ready_replicas,
                congestion.pressures,
                max(totals.preemptions - before.preemptions, 0),
                max(totals.paced_steps - before.paced_steps, 0),
                self._snapshots.sessions(name, now),
            )
            model.samples.append(sample)
            model.points.append(chart_point(sample))

    def _on_timer(self) -> None:
        self.start()  # first, since a sample calls the gate, which may be a user's and may raise
        self.sample(self.clock.now)

    def _add_open_requests(
        self,
        flows: Flows,
        requests: Iterable[RequestSnapshot],
        congestion: CongestionSnapshot,
        sampled_tokens: Mapping[int, tuple[int, int]],
        now: float,
    ) -> None:
        """Count each request as running or waiting, and add its tokens since the last sample."""
        for request in requests:
            stats = self._stats_for(flows, request.priority, request.tenant)
            if request.running:
                stats.running += 1
            else:
                stats.waiting[_cause_of_wait(request, congestion)] += 1
                # A paused request's age is not its wait, since it has also spent time running.
                if now - request.arrived_at > stats.longest_wait and not request.was_paused:
                    stats.longest_wait = now - request.arrived_at
            if request.output_tokens:
                sampled_input, sampled_output = sampled_tokens.get(request.id, (0, 0))
                stats.input_tokens += request.input_tokens - sampled_input
                stats.output_tokens += request.output_tokens - sampled_output
                self._sampled_tokens[request.id] = request.input_tokens, request.output_tokens

    def _stats_for(self, flows: Flows, priority: int, tenant: str) -> FlowStats:
        """Return a flow's statistics. With too many flows, a new one shares its band's."""
        if stats := flows.get((priority, tenant)):
            return stats
        by_name = len(flows) < MAX_FLOWS_COUNTED or tenant in self.listed_tenants
        key = (priority, tenant if by_name else None)
        return flows.get(key) or flows.setdefault(key, FlowStats())


def _cause_of_wait(request: RequestSnapshot, congestion: CongestionSnapshot) -> str:
    """Return what a request is waiting for, as a key of `overview.CAUSE_WORDS` or a pressure.

    No request may pass the one whose turn it is, so most wait for whatever that one waits for.
    """
    if request.state is State.PARKED:
        return "no-replica"
    if request.throttled:
        return "tenant-limit"
    if request.awaits_session_turn:
        return "session-turn"
    turn = congestion.next_priority
    if turn is not None and request.priority < turn and congestion.bottleneck != "no-replica":
        return "higher-band"
    return congestion.bottleneck


def chart_point(sample: HistorySample) -> Json:
    """Reduce a sample to a list of (name, value) pairs for each of the page's charts.

    Names are never keys, since a tenant may call itself `__proto__`, which JavaScript treats
    specially.
    """
    by_band = defaultdict(list)
    by_tenant = defaultdict(list)
    for (priority, tenant), stats in sample.flows.items():
        by_band[priority].append(stats)
        by_tenant[tenant].append(stats)
    bands = {priority: FlowStats.total(group) for priority, group in by_band.items()}
    tenants = {tenant: FlowStats.total(group) for tenant, group in by_tenant.items()}
    rejections = FlowStats.total(bands.values()).rejections

    def per_second(count: int) -> float:
        return round(max(count, 0) / sample.seconds, 2)

    return {
        "at": sample.at,
        "ready": sample.ready_replicas,
        "tokens": [(tenant, per_second(stats.tokens)) for tenant, stats in tenants.items()],
        "ttft": [
            (tenant, percentile(stats.ttfts, 0.95))
            for tenant, stats in tenants.items()
            if stats.ttfts
        ],
        "queued": [(priority, stats.queued) for priority, stats in bands.items()],
        "wait": [(priority, round(stats.longest_wait, 3)) for priority, stats in bands.items()],
        "refusals": [(reason, per_second(count)) for reason, count in rejections.items()],
        "pressures": list(sample.pressures.items()),
    }
