"""Measures one model's traffic, for the autoscaler."""

import heapq
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean

from policies.averages import Mean
from policies.views import JobLoad, Stage, Tokens
from router.flow.pool import Pool
from router.flow.queues import Queues
from router.flow.ticket import Ticket
from router.flow.traffic import Demand, StageLoad, TenantLoad, Traffic

SAMPLE_WEIGHT = 0.01  # of the latest request, in the mean sizes
TENANTS_REPORTED = 64
JOBS_REPORTED = 256
STAND_IN_SECONDS = 120.0  # time enough for a busy neighbour to give up its GPU


@dataclass(slots=True)
class _Arrivals:
    """The requests that joined the queues in this period."""

    requests: int = 0
    input_tokens: int = 0


@dataclass(slots=True)
class _Job:
    """What one batch job's lines have shown of it."""

    lines: int = 0  # left
    due: float = 0.0
    prompt_size: Mean = field(default_factory=lambda: Mean(SAMPLE_WEIGHT))
    answer_size: Mean = field(default_factory=lambda: Mean(SAMPLE_WEIGHT))

    def load(self, queued: bool, now: float) -> JobLoad:
        work = Tokens(self.lines * self.prompt_size.value, self.lines * self.answer_size.value)
        return JobLoad(work, self.due - now, queued)


class Meter:
    """Counts one model's demand and service, a period at a time.

    It counts only work that another replica could take, so a throttled request is left out.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._prompt_size = Mean(SAMPLE_WEIGHT)
        self._answer_size = Mean(SAMPLE_WEIGHT)
        self._jobs: dict[str, _Job] = {}
        self._stand_in: Ticket | None = None
        self._stand_in_until = 0.0
        self._reset()

    def offered(self, ticket: Ticket) -> None:
        """Count a request that has joined the queues for the first time."""
        if ticket.arrival.returning:
            return
        request = ticket.request
        left = ticket.arrival.job_left
        if left and (left.id in self._jobs or len(self._jobs) < JOBS_REPORTED):
            job = self._jobs.setdefault(left.id, _Job())
            job.lines, job.due = left.lines, request.arrival + left.seconds
            job.prompt_size.add(request.input_tokens)
        arrivals = self._sheddable if request.priority < 0 else self._firm
        arrivals.requests += 1
        arrivals.input_tokens += request.input_tokens
        if len(self._by_tenant) < TENANTS_REPORTED:  # the period of a fixed model never ends
            self._by_tenant[request.priority, request.tenant] += 1
        self._prompt_size.add(request.input_tokens)

    def left_while_cold(self, ticket: Ticket, now: float) -> None:
        """Go on counting as queued a request that a fallback took, or no GPU would be freed."""
        self._stand_in, self._stand_in_until = ticket, now + STAND_IN_SECONDS

    def served(self, input_tokens: int, output_tokens: int) -> None:
        """Count tokens that an engine has just read and written."""
        self._read += input_tokens
        self._written += output_tokens

    def answered(self, ticket: Ticket) -> None:
        """Learn the length of an answer that has ended."""
        left = ticket.arrival.job_left
        job = self._jobs.get(left.id) if left else None
        (job.answer_size if job else self._answer_size).add(ticket.output_tokens)

    def take(
        self,
        tickets: Collection[Ticket],
        queues: Queues,
        parked: Collection[Ticket],
        pool: Pool,
        blocked: Ticket | None,
        now: float,
    ) -> Traffic:
        """Return the traffic of the period that ends now, and begin the next period.

        The requests that are `parked` for want of room count as queued.
        """
        if pool.ready or now >= self._stand_in_until:
            self._stand_in = None
        if self._stand_in:
            parked = [*parked, self._stand_in]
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
            jobs=self._job_loads(tickets, now) if self._jobs else (),
        )
        self._since = now
        self._reset()
        return traffic

    def _demand(self, arrivals: _Arrivals, queued: int) -> Demand:
        answer_size = self._answer_size.value
        offered = Tokens(arrivals.input_tokens, arrivals.requests * answer_size)
        backlog = Tokens(queued * self._prompt_size.value, queued * answer_size)
        return Demand(arrivals.requests, offered, queued, backlog)

    def _job_loads(self, tickets: Collection[Ticket], now: float) -> tuple[JobLoad, ...]:
        """Return the jobs that have lines open, and forget the others."""
        queued: dict[str, bool] = {}
        for ticket in tickets:
            if left := ticket.arrival.job_left:
                queued[left.id] = queued.get(left.id) or not (ticket.attempts or ticket.throttled)
        self._jobs = {name: job for name, job in self._jobs.items() if name in queued}
        return tuple(job.load(queued[name], now) for name, job in self._jobs.items())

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
