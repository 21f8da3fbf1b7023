"""The life of a request in the flow core: every transition between its states.

    NEW ──▶ RATE_THROTTLED ──▶ CONCURRENCY_THROTTLED ◀──▶ QUEUED ──▶ RUNNING ◀──▶ PAUSING
                                                           ▲ │ ▲        │            │
                                                           │ ▼ └────────┴────────────┘
                                                          PARKED     failed, or paused

A request skips each throttle that its tenant's limits do not call for, so most go from NEW to
QUEUED to RUNNING in one instant. A request can end in any state but NEW.

`TRANSITIONS` lists the legal moves. Each method of `StateMachine` makes a move, and with it
updates the queues, the throttles, the tenant's quotas and the replicas' load, so that they always
agree. No other module changes a ticket's state. `core.FlowCore` decides when each move happens.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from router.flow.config import PoolSettings
from router.flow.events import (
    Arrival,
    Endpoint,
    HistorySeen,
    PastRequest,
    RecoveredRequest,
    WaitSpan,
)
from router.flow.model_queue import ModelQueue
from router.flow.newcomers import NEWCOMERS
from router.flow.quotas import Accounts, QuotaCharge
from router.flow.replica_load import ReplicaLoad
from router.flow.residency import turn_due
from router.flow.throttle import ConcurrencyThrottle, RateThrottle
from router.flow.ticket import State, Ticket
from router.flow.waits import WaitCause

# An enum's members are slow to look up, and every request passes through here.
NEW = State.NEW
RATE_THROTTLED = State.RATE_THROTTLED
CONCURRENCY_THROTTLED = State.CONCURRENCY_THROTTLED
QUEUED = State.QUEUED
PARKED = State.PARKED
RUNNING = State.RUNNING
PAUSING = State.PAUSING
ENDED = State.ENDED

TRANSITIONS: dict[State, set[State]] = {
    NEW: {RATE_THROTTLED, CONCURRENCY_THROTTLED, QUEUED},
    RATE_THROTTLED: {CONCURRENCY_THROTTLED, QUEUED, ENDED},
    # It is throttled anew when its tenant's limits or its model's settings change.
    CONCURRENCY_THROTTLED: {CONCURRENCY_THROTTLED, QUEUED, ENDED},
    # It goes back to RATE_THROTTLED to wait for a grant, or if it came from an earlier Router.
    QUEUED: {RUNNING, PARKED, CONCURRENCY_THROTTLED, RATE_THROTTLED, ENDED},
    PARKED: {CONCURRENCY_THROTTLED, QUEUED, ENDED},
    RUNNING: {PAUSING, CONCURRENCY_THROTTLED, QUEUED, ENDED},
    PAUSING: {RUNNING, CONCURRENCY_THROTTLED, QUEUED, ENDED},
    ENDED: set(),
}


def _move(ticket: Ticket, state: State) -> None:
    assert state in TRANSITIONS[ticket.state], f"{ticket.state} cannot become {state}"
    ticket.state = state


def _awaits_rates(ticket: Ticket) -> bool:
    """Return whether the per-minute limits have yet to admit a request."""
    return ticket.state is RATE_THROTTLED and not (ticket.charge and ticket.charge.wants_grant)


class StateMachine:
    """Holds every model and open request, and moves requests from one state to another."""

    def __init__(self) -> None:
        self.models: dict[str, ModelQueue] = {}
        self.tickets: dict[int, Ticket] = {}
        # A tenant's limits hold over all models.
        self.accounts = Accounts()
        self.rate_throttle = RateThrottle()
        self.concurrency_throttle = ConcurrencyThrottle()
        self._attempt_ids = itertools.count()

    # Coming in.

    def issue(
        self, model: ModelQueue, arrival: Arrival, size: int, charge: QuotaCharge | None, now: float
    ) -> Ticket:
        """Open a NEW ticket for an arrival whose prompt is estimated at `size` tokens."""
        flow = arrival.tenant
        if not (flow in model.newcomers.returned or flow in model.listed_tenants or charge):
            flow = self._meet(model, flow, now)
        band = model.queues.band(arrival.priority)
        sparse = flow not in band.backlogged
        if charge and arrival.tenant in self.concurrency_throttle:
            sparse = sparse and not self.concurrency_throttle.count(charge.accounts[-1])
        ticket = Ticket.issue(arrival, flow, size, band.rules.ttl, sparse, now)
        ticket.charge = charge
        if size >= model.residency.least_tokens or arrival.session is not None:
            session = ticket.session = model.residency.begin_turn(arrival, now)
            if session.turns > 1 or session.name is not None:
                ticket.spans[0].session_turn = session.turns
                ticket.request = replace(ticket.request, turn=session.turn)
        self.tickets[arrival.id] = model.tickets[arrival.id] = ticket
        return ticket

    def recover(self, model: ModelQueue, recovered: RecoveredRequest, now: float) -> Ticket:
        """Open a ticket for a request from an earlier Router, in the state that it had there."""
        arrival = recovered.arrival
        flow = arrival.tenant
        if not (
            flow in model.newcomers.returned or flow in model.listed_tenants or recovered.answer
        ):
            flow = self._meet(model, flow, now)
        ticket = _reissue(model, recovered, flow, now)
        self.tickets[arrival.id] = model.tickets[arrival.id] = ticket
        model.preemptor.headroom.saw(arrival.priority, now)
        self.queue(model, ticket, now)
        if recovered.answer:
            self._restore_attempts(model, ticket, recovered, recovered.answer, now)
        elif arrival.waits_for_room and not recovered.was_paused:
            # The rate limits may not have let it in yet, and all such would come in at once.
            ticket.charge = self._new_charge(ticket)
            if ticket.charge:
                self.throttle_by_rate(model, ticket, now)
        self.apply_new_limits(model, ticket, now, recovered.max_output_tokens)
        return ticket

    def restore_rates(self, history: HistorySeen, now: float) -> None:
        """Count against the per-minute limits what an earlier Router admitted."""
        admitted = [
            (ticket.charge, now if ticket.arrival.waits_for_room else ticket.request.arrival)
            for ticket in self.tickets.values()
            if ticket.charge and not _awaits_rates(ticket)
        ]
        self.accounts.seed_rates(history, admitted, now)

    def restore_shares(self, model: ModelQueue, past: Sequence[PastRequest], now: float) -> None:
        """Have a model's fairness policies count the service that an earlier Router gave."""
        own = [each for each in past if each.model == model.name]
        if own or model.tickets:
            self.unpark_all(model, now)
            model.passing.clear()
            model.queues.replay(own, model.tickets.values(), now)

    # Waiting.

    def queue(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a ticket to QUEUED, where it competes for the next turn."""
        _move(ticket, QUEUED)
        model.queues.enqueue(ticket, now)
        model.waits.enqueue(ticket, now)
        request = ticket.request
        if request.tenant is NEWCOMERS:
            model.newcomers.waiting[ticket.arrival.tenant] = ticket
        # It is demand only from now on: more replicas would not have helped it while throttled.
        if not ticket.counted_as_demand:
            ticket.counted_as_demand = True
            model.preemptor.headroom.saw(request.priority, now)
            model.queues.bands[request.priority].saw(ticket.arrival.tenant, now)
            model.meter.offered(ticket)

    def queue_or_throttle(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a ticket to QUEUED, by way of the concurrency throttle if its tenant has one."""
        if ticket.state is RATE_THROTTLED:
            self.rate_throttle.remove(ticket)
        if ticket.charge and ticket.charge.free_places < math.inf:
            self._throttle_by_concurrency(model, ticket, now)
            if self.concurrency_throttle.add(ticket):
                self.queue(model, ticket, now)
        else:
            self.queue(model, ticket, now)

    def throttle_by_rate(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a ticket to RATE_THROTTLED, until it can take its share of rates, or its grant."""
        if ticket.state is QUEUED:
            self.concurrency_throttle.discard(ticket)
            model.claims.discard(ticket)
            model.queues.set_aside(ticket)
        _move(ticket, RATE_THROTTLED)
        self.rate_throttle.add(ticket)
        model.waits.set_aside(ticket, WaitCause.RATE, now)

    def rebalance_concurrency(self, now: float) -> Iterator[ModelQueue]:
        """Move tickets between CONCURRENCY_THROTTLED and QUEUED, to match tenants' free places.

        Yields the model of each ticket that has moved.
        """
        for ticket, has_place in self.concurrency_throttle.rebalance(self._has_replica):
            model = self.models[ticket.arrival.model]
            if has_place:
                self.queue(model, ticket, now)
            else:
                self._throttle_by_concurrency(model, ticket, now)
            yield model

    def park(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a ticket that no replica suits to PARKED, so that it does not block the queue."""
        if ticket.expires == ticket.parked_until == math.inf:
            ticket.parked_until = now + model.control.max_pause
        self._park(model, ticket, WaitCause.NO_SUITABLE_REPLICA, now)
        model.parked[ticket] = None

    def park_for_room(
        self,
        model: ModelQueue,
        ticket: Ticket,
        able: Sequence[ReplicaLoad],
        offered: Sequence[ReplicaLoad],
        now: float,
    ) -> None:
        """Move a ticket to PARKED, with a claim on the replicas that it waits for or behind one."""
        self._park(model, ticket, WaitCause.FULL, now)
        model.claims.add(ticket, able, offered)

    def park_for_turn(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a ticket to PARKED, in the line of sessions. Its band's TTL does not run there."""
        model.claims.discard(ticket)
        self._park(model, ticket, WaitCause.SESSION_TURN, now)
        model.residency.add(ticket)
        if not ticket.arrival.ttl:
            latest = ticket.request.arrival + (ticket.arrival.max_wait or math.inf)
            ticket.expires = max(ticket.expires, min(turn_due(ticket) + ticket.ttl, latest))

    def admit_sessions(self, model: ModelQueue, now: float) -> list[Ticket]:
        """Move the tickets whose sessions' turn has come back to the queue, and return them."""
        admitted = list(model.residency.admit(now))
        for ticket in admitted:
            ticket.expires = min(ticket.expires, now + ticket.ttl)
            self.queue_or_throttle(model, ticket, now)
        return admitted

    def unpark(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a PARKED ticket back to the queue. It gives up any claim, or place in the line."""
        model.residency.discard(ticket)
        model.claims.discard(ticket)
        self.queue_or_throttle(model, ticket, now)

    def unpark_all(self, model: ModelQueue, now: float) -> None:
        """Move a model's PARKED tickets back to the queue, since its replicas have changed."""
        for ticket in model.parked:
            if model.pool.able(ticket):
                ticket.parked_until = math.inf
            self.queue_or_throttle(model, ticket, now)
        model.parked.clear()
        for ticket in model.parked_for_room:
            self.unpark(model, ticket, now)

    # Running.

    def start(
        self, model: ModelQueue, ticket: Ticket, replicas: Sequence[ReplicaLoad], now: float
    ) -> None:
        """Move a ticket from QUEUED to RUNNING, and reserve its room on these replicas."""
        request = ticket.request
        _move(ticket, RUNNING)
        if model.queues.bands[request.priority].owed:
            ticket.restarts_left = 0  # a `minShare` is no use if a higher band can take it back
        model.queues.start(ticket, now)
        model.waits.end(ticket, now)
        if model.claims.parked:
            model.claims.discard(ticket)
            self.concurrency_throttle.mark_changed(ticket.arrival.tenant)
        if request.tenant is NEWCOMERS:
            model.newcomers.waiting.pop(ticket.arrival.tenant, None)
        if ticket.charge:
            ticket.charge.count_running(+1)
            self.concurrency_throttle.discard(ticket, to_run=True)
        if request.adapter and replicas and ticket.weights_id is None:
            ticket.adapter_version = replicas[0].endpoint.versions_of(request.adapter)[0]
        model.last_dispatch_at = now
        ticket.parked_until = math.inf
        if request.priority < 0:
            model.preemptor.sheddable[request.priority] += 1
        if request.resumed_at:  # its tenant has already paid for all that this attempt reads
            model.queues.charge(ticket, -request.input_tokens, 0)
        for replica in replicas:
            attempt = model.pool.reserve(replica, next(self._attempt_ids), request, now)
            ticket.attempts.append(attempt)
        if ticket.session:
            model.residency.on_started(ticket, ticket.session, now)

    def preempt(self, model: ModelQueue, ticket: Ticket) -> None:
        """Move a ticket from RUNNING to PAUSING. It keeps its room until its front end replies."""
        _move(ticket, PAUSING)
        model.preemptor.pausing.add(ticket)

    def keep_running(self, model: ModelQueue, ticket: Ticket) -> None:
        """Move a ticket from PAUSING back to RUNNING, and never preempt it again."""
        ticket.restarts_left = 0
        if ticket.state is PAUSING:
            _move(ticket, RUNNING)
            model.preemptor.pausing.remove(ticket)

    def requeue(self, model: ModelQueue, ticket: Ticket, failed_on: str | None, now: float) -> None:
        """Move a running ticket back to its old place in the queue, after a failure or a pause."""
        answer = ticket.attempts[0]
        answer.interrupted = True
        if failed_on is not None:
            ticket.failed_on = failed_on
        elif ticket.output_tokens == ticket.request.resumed_at:
            ticket.restarts_left -= 1
        if ticket.output_tokens:
            ticket.weights_id = answer.replica.endpoint.weights_id
        else:  # refund the prompt, since the next dispatch charges for it again
            model.queues.charge(ticket, -ticket.input_tokens, 0)
        self._release_room(model, ticket, now)
        ticket.fold_output_into_prompt()
        ticket.blocking_since = math.inf
        if ticket.request.tenant is NEWCOMERS and ticket.arrival.tenant in model.newcomers.returned:
            ticket.request = replace(ticket.request, tenant=ticket.arrival.tenant)
        if failed_on is None or ticket.output_tokens > 0:
            ticket.was_paused = True
        ticket.spans.append(WaitSpan("pause" if failed_on is None else "failure"))
        ticket.expires += now - answer.sent_at  # the TTL limits waiting, and it was not waiting
        if ticket.was_paused and ticket.expires < math.inf:
            ticket.expires = now + model.control.max_pause
        self.queue_or_throttle(model, ticket, now)

    # Ending.

    def end(
        self,
        model: ModelQueue,
        ticket: Ticket,
        billed: tuple[int, int] | None,
        now: float,
        cached_tokens: int = 0,
    ) -> None:
        """Move a waiting or running ticket to ENDED. Its quotas count the `billed` tokens."""
        arrival = ticket.arrival
        if ticket.state is RATE_THROTTLED:
            self.rate_throttle.remove(ticket)
        if charge := ticket.charge:
            charge.settle(*(billed or ticket.used_tokens), cached_tokens, now)
            self.rate_throttle.wake(arrival.tenant)
            if ticket.output_tokens and arrival.max_output_tokens is None:
                charge.learn(ticket.output_tokens / (arrival.sequences or 1))
        if ticket.attempts:
            if ticket.attempts[0].delivering:  # learn only now: some engines count only at the end
                model.prompt_sizes.learn(arrival, ticket.input_tokens)
                model.meter.answered(ticket)
                if ticket.session:
                    ticket.session.prompt_tokens = arrival.input_tokens
            elif billed == (0, 0):
                model.refund_unread_prompt(ticket, now)
            self._release_room(model, ticket, now)
        else:
            self.concurrency_throttle.discard(ticket)
            model.queues.remove(ticket)
            model.waits.end(ticket, now)
            model.parked.pop(ticket, None)
            model.claims.discard(ticket)
            if ticket.request.tenant is NEWCOMERS:
                model.newcomers.waiting.pop(arrival.tenant, None)
        if ticket.session:
            model.residency.on_ended(ticket, ticket.session, now)
        _move(ticket, ENDED)
        del self.tickets[arrival.id], model.tickets[arrival.id]

    # Following a change of the config.

    def reconfigure(
        self,
        model: ModelQueue,
        settings: PoolSettings,
        tenant_weights: Mapping[str, float],
        now: float,
    ) -> None:
        """Give a model new settings, keeping its requests."""
        self.unpark_all(model, now)
        # A new ordering policy gives new sort keys, so the throttle must sort its tickets anew.
        throttle = self.concurrency_throttle
        limited = [ticket for ticket in model.tickets.values() if throttle.tracks(ticket)]
        for ticket in limited:
            throttle.discard(ticket)
        model.configure(settings, tenant_weights)
        for ticket in limited:
            self.queue_or_throttle(model, ticket, now)

    def apply_new_limits(
        self, model: ModelQueue, ticket: Ticket, now: float, granted: int | None = None
    ) -> None:
        """Move a ticket to its tenant's new limits, keeping its usage so far.

        `granted` is the most output that an earlier Router allowed it.
        """
        tenant = ticket.arrival.tenant
        charge = ticket.charge or self._new_charge(ticket)
        if not charge:
            return
        self.concurrency_throttle.discard(ticket)
        if ticket.charge and ticket.attempts:
            charge.count_running(-1)
        ticket.charge = charge
        charge.follow_new_limits()
        if not _awaits_rates(ticket):
            charge.take(now, rates_paid=True)
            begun = ticket.attempts or ticket.output_tokens or granted
            if begun and charge.budgets and not charge.grant:
                charge.hold_as_before(granted)
        if ticket.attempts:
            charge.count_running(+1)
            self.concurrency_throttle.mark_changed(tenant)
        elif ticket.state in (QUEUED, CONCURRENCY_THROTTLED):
            self._throttle_by_concurrency(model, ticket, now)
            self.queue_or_throttle(model, ticket, now)
        self.rate_throttle.wake(tenant)

    def _meet(self, model: ModelQueue, name: str, now: float) -> str:
        """Return the flow for a request under a name that is unlisted, and has not yet returned."""
        flow, promoted = model.newcomers.meet(name)
        if promoted and not promoted.charge:
            self._leave_newcomers(model, promoted, now)
        return flow

    def _leave_newcomers(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Move a waiting ticket to the queue of a flow of its own."""
        if ticket.state is QUEUED:
            self._park(model, ticket, WaitCause.OTHER_TENANTS, now)
        model.parked.pop(ticket, None)
        model.claims.discard(ticket)
        model.residency.discard(ticket)
        model.queues.remove(ticket)
        ticket.request = replace(ticket.request, tenant=ticket.arrival.tenant)
        self.queue(model, ticket, now)
        if ticket.takes_capacity:
            model.queues.count(ticket)

    def _park(self, model: ModelQueue, ticket: Ticket, cause: str, now: float) -> None:
        self.concurrency_throttle.discard(ticket)
        _move(ticket, PARKED)
        model.queues.set_aside(ticket)
        model.waits.set_aside(ticket, cause, now)

    def _throttle_by_concurrency(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        _move(ticket, CONCURRENCY_THROTTLED)
        model.queues.set_aside(ticket)
        model.waits.set_aside(ticket, WaitCause.CONCURRENCY, now)

    def _release_room(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Undo `start`: free the ticket's room on its replicas and under its tenant's limit."""
        if ticket.session:
            model.residency.on_stopped(ticket, ticket.session, now)
        else:
            answer = ticket.attempts[0]
            fresh = answer.input_tokens + answer.output_tokens - ticket.spans[-1].cached_tokens
            answer.replica.contexts.passed += max(fresh, 0)
        while ticket.attempts:
            model.pool.release(ticket.attempts.pop(), now)
        model.queues.stop(ticket)
        model.preemptor.pausing.discard(ticket)
        if ticket.charge:
            ticket.charge.count_running(-1)
            self.concurrency_throttle.mark_changed(ticket.arrival.tenant)
        if ticket.request.priority < 0:
            model.preemptor.sheddable -= Counter([ticket.request.priority])

    def _restore_attempts(
        self,
        model: ModelQueue,
        ticket: Ticket,
        recovered: RecoveredRequest,
        answer: Endpoint,
        now: float,
    ) -> None:
        """Count a recovered request on the replicas where it already runs. No gate is asked."""
        self.start(model, ticket, (), now)
        ticket.spans[-1].replica = answer.name
        written = recovered.output_tokens - recovered.earlier_output
        for endpoint in filter(None, (answer, None if written else recovered.prefill)):
            replica = model.pool.replica_for(endpoint)
            attempt_id = next(self._attempt_ids)
            ticket.attempts.append(
                model.pool.adopt(replica, attempt_id, ticket.request, written, now)
            )
        ticket.attempts[0].delivering = written > 0
        if recovered.prefilled and len(ticket.attempts) > 1:
            model.pool.free_slot(ticket.attempts[1], now)
        ticket.output_tokens = recovered.output_tokens

    def _new_charge(self, ticket: Ticket) -> QuotaCharge | None:
        return self.accounts.charge_for(ticket.arrival, ticket.input_tokens)

    def _has_replica(self, model: str) -> bool:
        return bool(self.models[model].pool.serving(None))


def _reissue(model: ModelQueue, recovered: RecoveredRequest, flow: str, now: float) -> Ticket:
    """Make a NEW ticket that has a recovered request's history, and a fresh TTL."""
    arrival = recovered.arrival
    counted = recovered.input_tokens
    size = model.prompt_sizes.corrected(arrival) if counted is None else counted
    band_ttl = model.queues.band(arrival.priority).rules.ttl
    ticket = Ticket.issue(arrival, flow, size, band_ttl, False, now - recovered.age)
    ticket.was_paused = recovered.was_paused
    ticket.weights_id = recovered.weights_id
    ticket.adapter_version = recovered.adapter_version
    ticket.counted_as_demand = True  # by the earlier Router
    ticket.spans[0].after = "restart"
    if ticket.expires < math.inf:
        ticket.expires = now + (model.control.max_pause if ticket.was_paused else ticket.ttl)
    ticket.output_tokens = recovered.earlier_output if recovered.answer else recovered.output_tokens
    ticket.fold_output_into_prompt()
    return ticket
