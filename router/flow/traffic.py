"""What one model is asked and what it gets done, for whoever decides how many replicas it has."""

from dataclasses import dataclass, field
from statistics import fmean

from policies import Request
from policies.averages import Mean
from policies.views import Stage, Tokens
from router.flow.pool import Pool
from router.flow.queues import Queues
from router.flow.ticket import Ticket

STEP = 0.01  # the weight of one request in the mean sizes


@dataclass(frozen=True, slots=True)
class Demand:
    arrivals: int = 0  # those that were refused too
    offered: Tokens = field(default_factory=Tokens)
    queued: int = 0
    backlog: Tokens = field(default_factory=Tokens)


@dataclass(frozen=True, slots=True)
class Use:
    """The ready replicas of one stage, at the end of the period."""

    ready: int = 0
    fullness: float = 0.0
    running: int = 0
    sheddable: int = 0  # of those running
    engine_waiting: int = 0
    kv_usage: float = 0.0


@dataclass(frozen=True, slots=True)
class Traffic:
    seconds: float = 0.0
    firm: Demand = Demand()
    sheddable: Demand = Demand()
    served: Tokens = field(default_factory=Tokens)
    stages: dict[Stage, Use] = field(default_factory=dict)
    busy: bool = False  # any request at all came, waits or runs


class Meter:
    """Counts only what another replica could take: not what a tenant's own limit holds back."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._prompt, self._answer = Mean(STEP), Mean(STEP)
        self._reset()

    def offered(self, request: Request) -> None:
        sheddable = request.priority < 0
        self._arrivals[sheddable] += 1
        self._asked[sheddable] += request.input_tokens
        self._prompt.add(request.input_tokens)

    def served(self, input_tokens: int, output_tokens: int) -> None:
        self._read += input_tokens
        self._written += output_tokens

    def answered(self, output_tokens: int) -> None:
        self._answer.add(output_tokens)

    def take(self, queues: Queues, pool: Pool, blocked: Ticket | None, now: float) -> Traffic:
        """Since the last call."""
        queued = [0, 0]
        for band in queues.bands.values():
            queued[band.priority < 0] += sum(flow.queued for flow in band.backlogged.values())
        traffic = Traffic(
            seconds=0.0 if self._since is None else now - self._since,
            firm=self._demand(False, queued[False]),
            sheddable=self._demand(True, queued[True]),
            served=Tokens(self._read, self._written),
            stages={s: _use(pool, s, blocked, now) for s in {r.stage for r in pool.ready}},
            busy=any((*self._arrivals, *queued)) or any(r.busy for r in pool.replicas.values()),
        )
        self._since = now
        self._reset()
        return traffic

    def _demand(self, sheddable: bool, queued: int) -> Demand:
        arrivals, answer = self._arrivals[sheddable], self._answer.value
        offered = Tokens(self._asked[sheddable], arrivals * answer)
        backlog = Tokens(queued * self._prompt.value, queued * answer)
        return Demand(arrivals, offered, queued, backlog)

    def _reset(self) -> None:
        self._arrivals, self._asked = [0, 0], [0, 0]
        self._read = self._written = 0


def _use(pool: Pool, stage: Stage, blocked: Ticket | None, now: float) -> Use:
    replicas = [replica for replica in pool.ready if replica.stage == stage]
    readings = [replica.reading for replica in replicas if replica.reading]
    # For a gate that does not say how full a replica is.
    by_engines = fmean([1.0 if r.waiting else r.kv_usage for r in readings] or [0.0])
    return Use(
        ready=len(replicas),
        fullness=pool.fullness(replicas, blocked, now) or by_engines,
        running=sum(replica.in_flight for replica in replicas),
        sheddable=sum(
            a.request.priority < 0 and a.holds_slot for r in replicas for a in r.attempts
        ),
        engine_waiting=sum(reading.waiting for reading in readings),
        kv_usage=fmean([reading.kv_usage for reading in readings] or [0.0]),
    )
