"""Measures one model's traffic, for the autoscaler."""

import heapq
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from policies import Request
from policies.averages import Mean
from policies.views import Stage, Tokens
from router.flow.pool import Pool
from router.flow.queues import Queues
from router.flow.ticket import Ticket
from router.flow.traffic import Demand, StageLoad, TenantLoad, Traffic

SAMPLE_WEIGHT = 0.01  # of the latest request, in the mean sizes
TENANTS_REPORTED = 64


@dataclass(slots=True)
class _Arrivals:
    """The requests that joined the queues in this period."""

    requests: int = 0
    input_tokens: int = 0


class Meter:
    """Counts one model's demand and service, a period at a time.

    It counts only work that another replica could take, so a throttled request is left out.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._prompt_size = Mean(SAMPLE_WEIGHT)
        self._answer_size = Mean(SAMPLE_WEIGHT)
        self._reset()

    def offered(self, request: Request) -> None:
        """Count a request that has joined the queues for the first time."""
        arrivals = self._sheddable if request.priority < 0 else self._firm
        arrivals.requests += 1
        arrivals.input_tokens += request.input_tokens
        if len(self._by_tenant) < TENANTS_REPORTED:  # the period of a fixed model never ends
            self._by_tenant[request.priority, request.tenant] += 1
        self._prompt_size.add(request.input_tokens)

    def served(self, input_tokens: int, output_tokens: int) -> None:
        """Count tokens that an engine has just read and written."""
        self._read += input_tokens
        self._written += output_tokens

    def answered(self, output_tokens: int) -> None:
        """Learn the length of an answer that has ended."""
        self._answer_size.add(output_tokens)

    def take(
        self,
        queues: Queues,
        parked: Collection[Ticket],
        pool: Pool,
        blocked: Ticket | None,
        now: float,
    ) -> Traffic:
        """Return the traffic of the period that ends now, and begin the next period.

        The requests that are `parked` for want of room count as queued.
        """
        bands = queues.bands.values()
        queued = len(parked) + sum(band.queued for band in bands)
        below_zero = sum(ticket.request.priority < 0 for ticket in parked)
        below_zero += sum(band.queued for band in bands if band.priority < 0)
        firm = self._demand(self._firm, queued - below_zero)
        sheddable = self._demand(self._sheddable, below_zero)
        asked = any(demand.arrivals or demand.queued for demand in (firm, sheddable))
        stages = {replica.stage for replica in pool.ready}
        traffic = Traffic(
            seconds=0.0 if self._since is None else now - self._since,
            firm=firm,
            sheddable=sheddable,
            served=Tokens(self._read, self._written),
            stages={stage: _use(pool, stage, blocked, now) for stage in stages},
            busy=asked or any(replica.busy for replica in pool.replicas.values()),
            tenants=self._tenants(queues, parked),
        )
        self._since = now
        self._reset()
        return traffic

    def _demand(self, arrivals: _Arrivals, queued: int) -> Demand:
        answer_size = self._answer_size.value
        offered = Tokens(arrivals.input_tokens, arrivals.requests * answer_size)
        backlog = Tokens(queued * self._prompt_size.value, queued * answer_size)
        return Demand(arrivals.requests, offered, queued, backlog)

    def _tenants(self, queues: Queues, parked: Collection[Ticket]) -> tuple[TenantLoad, ...]:
        requests = Counter((ticket.request.priority, ticket.request.tenant) for ticket in parked)
        for band in queues.bands.values():
            for flow in band.flows.values():
                requests[band.priority, flow.tenant] += flow.queued + flow.running
        requests |= self._by_tenant
        keys = heapq.nlargest(TENANTS_REPORTED, requests, lambda key: (key[0], requests[key]))
        return tuple(TenantLoad(*key, requests[key], queues.weight_of(key[1])) for key in keys)

    def _reset(self) -> None:
        self._by_tenant = Counter[tuple[int, str]]()  # arrivals, by priority and tenant
        self._firm = _Arrivals()
        self._sheddable = _Arrivals()
        self._read = self._written = 0


def _use(pool: Pool, stage: Stage, blocked: Ticket | None, now: float) -> StageLoad:
    replicas = [replica for replica in pool.ready if replica.stage == stage]
    readings = [replica.reading for replica in replicas if replica.reading]
    running = [each for replica in replicas for each in replica.attempts if each.holds_slot]
    # The engines' own view stands in for a gate that does not say how full a replica is.
    by_engines = fmean([1.0 if r.waiting else r.kv_usage for r in readings] or [0.0])
    return StageLoad(
        ready=len(replicas),
        fullness=pool.fullness(replicas, blocked, now) or by_engines,
        running=len(running),
        sheddable=sum(1 for attempt in running if attempt.request.priority < 0),
        engine_waiting=sum(reading.waiting for reading in readings),
        kv_usage=fmean([reading.kv_usage for reading in readings] or [0.0]),
    )
