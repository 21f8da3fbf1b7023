"""Read-only copies of the flow core's state, which is all that code outside the core may see."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from statistics import fmean, mode

from msgspec import Struct

from policies.faults import Fault
from router.flow.budgets import Budget
from router.flow.config import NANOS, QueueCapacity
from router.flow.events import Arrival, Reject, WaitSpan
from router.flow.model_queue import ModelQueue
from router.flow.newcomers import NEWCOMERS
from router.flow.queues import Band
from router.flow.quotas import Account, is_money
from router.flow.state_machine import StateMachine
from router.flow.ticket import ON_A_REPLICA, THROTTLED, Ticket
from router.flow.ticket import State as State


class RequestSnapshot(Struct, frozen=True, gc=False):
    """One open request."""

    id: int
    tenant: str
    priority: int
    state: State  # one that is parked only for want of room shows as queued
    arrived_at: float
    was_paused: bool
    body_bytes: int
    # What it has used so far. Its prompt counts while it runs, and once it has output.
    input_tokens: int
    output_tokens: int
    awaits_session_turn: bool

    @property
    def running(self) -> bool:
        return self.state in ON_A_REPLICA

    @property
    def throttled(self) -> bool:
        return self.state in THROTTLED


class FlowSnapshot(Struct, frozen=True, gc=False):
    """One tenant's requests in one band."""

    tenant: str
    queued: int
    running: int
    body_bytes: int  # of those that count against the capacity


class BandSnapshot(Struct, frozen=True):
    """One priority band of one model."""

    priority: int
    capacity: QueueCapacity
    size: QueueCapacity  # what counts against that capacity now
    flows: list[FlowSnapshot]


class ModelSnapshot(Struct, frozen=True):
    """One model's queues, and how full its replicas are."""

    name: str
    ready_replicas: int
    saturation: float
    capacity: QueueCapacity  # shared by all its bands
    bands: list[BandSnapshot]


class CongestionSnapshot(Struct, frozen=True):
    """What holds one model's queued requests back."""

    ready_replicas: int
    next_priority: int | None  # of the request whose turn it is
    # Why that request has no room: a gate's pressure, "ceiling", "saturation" or "no-replica".
    bottleneck: str
    pressures: dict[str, float]  # the mean over the ready replicas; if split, of the fuller stage


class SessionsSnapshot(Struct, frozen=True, gc=False):
    """One model's sessions, and the KV cache that they compete for."""

    resident: int  # those that are running, or whose idle context is held on a replica
    waiting: int  # for their turn
    held_tokens: int  # of the residents' contexts
    capacity_tokens: int  # of the ready replicas' caches


class ReplicaSnapshot(Struct, frozen=True, gc=False):
    """What one replica has been sent and has not finished."""

    busy: bool
    in_flight: int
    tokens: int
    updates: int  # rises whenever one of its requests gets a token


class LimitSnapshot(Struct, frozen=True, gc=False):
    """One limit, and how much of it is in use. Money is in whole units, as in the config."""

    limit: float
    used: float
    renews_in: float | None = None  # seconds, for a daily or monthly budget


class AccountSnapshot(Struct, frozen=True):
    """The limits of one tenant, or of one of its objectives, models or keys."""

    tenant: str
    objective: str | None
    model: str | None
    key: str | None
    throttled: int  # requests
    limits: dict[str, LimitSnapshot]  # by their keys in the config


class Snapshots:
    """Takes snapshots of one flow core. Taking one changes no decision."""

    def __init__(self, machine: StateMachine, ended_spans: Mapping[int, list[WaitSpan]]) -> None:
        self._machine = machine
        self._models = machine.models
        self._ended_spans = ended_spans

    def model_names(self) -> Collection[str]:
        """Return the configured models, and any removed one that still has running requests."""
        return tuple(self._models)

    def models(self, now: float) -> list[ModelSnapshot]:
        return [_model(model, now) for model in self._models.values()]

    def can_serve(self, model: str, adapter: str | None) -> bool:
        """Return whether a request would find a replica, now or after a cold start."""
        return self._models[model].can_serve(adapter)

    def congestion(self, name: str, now: float) -> CongestionSnapshot:
        model = self._models[name]
        next_priority = model.blocked.request.priority if model.blocked else None
        return CongestionSnapshot(
            len(model.pool.ready), next_priority, _bottleneck(model, now), _pressures(model, now)
        )

    def sessions(self, name: str, now: float) -> SessionsSnapshot:
        model = self._models[name]
        resident = model.residency.resident_tokens(now)
        capacity = sum(replica.cache_tokens for replica in model.pool.ready)
        return SessionsSnapshot(
            len(resident), len(model.residency.waiting), sum(resident), capacity
        )

    def requests(self, model: str) -> list[RequestSnapshot]:
        queue = self._models[model]
        return [_request(ticket, queue) for ticket in queue.tickets.values()]

    def request(self, request: int) -> RequestSnapshot | None:
        ticket = self._machine.tickets.get(request)
        return _request(ticket, self._models[ticket.arrival.model]) if ticket else None

    def wait_spans(self, request: int, now: float) -> Sequence[WaitSpan]:
        """Return a request's waits up to now. It must be open, or its waits not yet taken."""
        ticket = self._machine.tickets.get(request)
        if not ticket:
            return tuple(self._ended_spans.get(request, ()))
        self._models[ticket.arrival.model].waits.catch_up(ticket, now)
        return tuple(ticket.spans)

    def replica(self, name: str, endpoint: str) -> ReplicaSnapshot | None:
        """Return a replica's load, or None if it is neither ready nor busy."""
        model = self._models.get(name)
        load = model.pool.replicas.get(endpoint) if model else None
        if not load:
            return None
        return ReplicaSnapshot(load.busy, load.in_flight, load.tokens, load.updates)

    def accounts(self, now: float) -> list[AccountSnapshot]:
        return [self._account(account, now) for account in self._machine.accounts]

    def each_account(
        self, clock: Callable[[], float], tenant: str | None = None
    ) -> Iterator[AccountSnapshot]:
        """Yield every account, or one tenant's, as it is when its turn comes. Keys' come last."""
        for account in self._machine.accounts:
            if tenant in (None, account.scope.tenant):
                yield self._account(account, clock())

    def refusal(
        self, tenant: str, objective: str | None, tokens: float, now: float
    ) -> Reject | None:
        """Return the rejection that a tenant's limits would now give a prompt of these tokens.

        The tokens are weighted. Any request with a prompt at least as long would be rejected too.
        """
        least = Arrival(0, "", tenant, objective=objective, max_output_tokens=0)
        charge = self._machine.accounts.charge_for(least, int(tokens))
        return charge.rejection(now) if charge else None

    def _account(self, account: Account, now: float) -> AccountSnapshot:
        throttles = self._machine.concurrency_throttle, self._machine.rate_throttle
        throttled = sum(throttle.count(account) for throttle in throttles) + account.held_elsewhere
        return AccountSnapshot(*account.scope, throttled, _limits(account, now))

    def budget_identities(self) -> Sequence[object]:
        """Return one opaque object for each budget, which is the same for as long as it exists."""
        return self._machine.accounts.budgets

    def has_key_budgets(self) -> bool:
        return any(account.scope.key and account.budgets for account in self._machine.accounts)

    def faults(self) -> list[Fault]:
        """Return what users' policies have got wrong, over all models."""
        return [fault for model in self._models.values() for fault in model.faults]


def _request(ticket: Ticket, model: ModelQueue) -> RequestSnapshot:
    request = ticket.request
    in_line = ticket in model.residency.waiting
    for_room = in_line or ticket in model.claims.parked
    return RequestSnapshot(
        request.id,
        ticket.arrival.tenant,
        request.priority,
        State.QUEUED if for_room else ticket.state,
        request.arrival,
        ticket.was_paused,
        request.body_bytes,
        *ticket.used_tokens,
        in_line,
    )


def _model(model: ModelQueue, now: float) -> ModelSnapshot:
    return ModelSnapshot(
        name=model.name,
        ready_replicas=len(model.pool.ready),
        saturation=model.pool.saturation(now),
        capacity=QueueCapacity(model.control.max_requests, model.control.max_bytes),
        bands=[_band(band, model) for band in model.queues.bands.values()],
    )


def _band(band: Band, model: ModelQueue) -> BandSnapshot:
    """Describe a band by its tenants' true names. Requests parked for room count as queued."""
    totals = defaultdict[str, list[int]](lambda: [0, 0, 0])  # queued, running and bytes
    for flow in band.flows.values():
        if flow.tenant != NEWCOMERS:
            totals[flow.tenant] = [flow.queued, flow.running, flow.size["bytes"]]
    for ticket in model.parked_for_room:
        if ticket.request.priority == band.priority:
            totals[ticket.arrival.tenant][0] += 1
    for ticket in model.tickets.values() if NEWCOMERS in band.flows else ():
        if (ticket.request.tenant, ticket.request.priority) == (NEWCOMERS, band.priority):
            own = totals[ticket.arrival.tenant]
            own[0] += ticket.state is State.QUEUED
            own[1] += ticket.state in ON_A_REPLICA
            own[2] += ticket.request.body_bytes if ticket.takes_capacity else 0
    flows = [FlowSnapshot(tenant, *own) for tenant, own in totals.items()]
    size = QueueCapacity(band.size["requests"], band.size["bytes"])
    return BandSnapshot(band.priority, band.rules.capacity, size, flows)


def _limits(account: Account, now: float) -> dict[str, LimitSnapshot]:
    limits = {}
    if account.concurrency < math.inf:
        limits["concurrency"] = LimitSnapshot(account.concurrency, account.running)
    for name, quota in account.quotas.items():
        renews_in = quota.renews_in(now) if isinstance(quota, Budget) else None
        limit, used = quota.limit, quota.used(now)
        if is_money(quota):
            limit, used = limit / NANOS, used / NANOS
        limits[name] = LimitSnapshot(limit, used, renews_in)
    return limits


def _pressures(model: ModelQueue, now: float) -> dict[str, float]:
    by_stage: dict[tuple[str, str], list[float]] = {}
    for replica in model.pool.ready:
        for name, value in model.pool.pressures(replica, None, now).items():
            by_stage.setdefault((name, replica.stage), []).append(value)
    highest: dict[str, float] = {}
    for (name, _), values in by_stage.items():
        highest[name] = max(highest.get(name, 0.0), round(fmean(values), 3))
    return highest


def _bottleneck(model: ModelQueue, now: float) -> str:
    pool = model.pool
    ticket = model.blocked
    able = pool.able(ticket) if ticket else pool.ready
    if not able:
        return "no-replica"
    if not ticket:
        return "saturation"
    if model.preemptor.ceiling(ticket, now) < 1 and pool.with_room(ticket, able, 1.0, now):
        return "ceiling"
    # Each replica names its highest pressure. If any replicas are full, only those have a vote.
    each = [pool.pressures(replica, ticket.request, now) for replica in able]
    highest = [max(p.items(), key=lambda item: min(item[1], 1)) for p in each if p]
    full = [name for name, value in highest if value >= 1]
    return mode(full or [name for name, _ in highest] or ["saturation"])
