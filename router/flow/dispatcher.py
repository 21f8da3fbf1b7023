"""What follows from any event: whose time is up, who goes next, and how a request ends."""

import itertools
import math
from collections.abc import Iterable, Sequence

from policies.heap import Heap
from router.flow.events import (
    Command,
    Dispatch,
    Outcome,
    Reject,
    Reservation,
    Revoke,
    Rule,
    WaitSpan,
)
from router.flow.model_queue import (
    ModelQueue,
    expires_at,
    give_up_at,
    grant_grace,
    retry_after,
    rule_behind,
)
from router.flow.quotas import QuotaCharge
from router.flow.replica_load import ReplicaLoad
from router.flow.throttle import Deferred, Lines
from router.flow.ticket import Ticket
from router.flow.waits import Cause

ENGINE_START = 5.0  # the least that is worth waiting for a replica
HELD = "It was held by its tenant's own limits."


class Dispatcher:
    def __init__(self) -> None:
        self.models: dict[str, ModelQueue] = {}
        self.tickets: dict[int, Ticket] = {}
        self.lines = Lines()
        self.deferred = Deferred()
        self.attempt_ids = itertools.count()
        self.commands: list[Command] = []
        self.holding = False
        self.ended: dict[int, list[WaitSpan]] | None = None
        self._stirred: dict[ModelQueue, None] = {}  # a tenant's limit has changed their queues
        # When a waiting request may have to end, and when a blocked model should be tried again.
        self._expiries: Heap[Ticket] = Heap()
        self._rechecks: Heap[ModelQueue] = Heap()
        self._timer = math.inf  # never later than the first of either

    @property
    def next_timer(self) -> float:
        expiry = self._expiries.first_key() if self._expiries else math.inf
        recheck = self._rechecks.first_key() if self._rechecks else math.inf
        return min(expiry, recheck, self.deferred.due)

    def settle(self, now: float, *models: ModelQueue) -> list[Command]:
        self._advance(now, models)
        commands, self.commands = self.commands, []
        return commands

    def take_commands(self) -> list[Command]:
        commands, self.commands = self.commands, []
        return commands

    def advance_if_changed(self, model: ModelQueue, now: float) -> None:
        """A longer queue makes no room, so the gate need not be asked about the same request."""
        if self._limits_moved(now) or not model.still_blocked():
            self._advance(now, [model])

    def try_limited(
        self, model: ModelQueue, ticket: Ticket, claim: QuotaCharge, now: float
    ) -> None:
        """One that has a place and no rival for it needs a line only if it must wait."""
        tenant, places = ticket.arrival.tenant, claim.free_places
        if ticket.arrival.waits_for_room:
            self.defer(model, ticket, now)
        elif places < 1 or tenant in self.lines or tenant in self.deferred:
            model.enqueue(ticket, now)
        else:
            model.offer(ticket, now)
            self.advance_if_changed(model, now)
            if ticket.attempts or places == math.inf:
                return
            if ticket.arrival.id in model.tickets and ticket not in model.parked:
                self.lines.join(model, ticket, now)
        self.advance_if_changed(model, now)

    def defer(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        self.deferred.add(ticket)
        model.waits.set_aside(ticket, Cause.RATE, now)

    def review(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Ends a waiting request whose time is up, or else sets its timer."""
        if ticket.expires <= now:
            grant_grace(model, ticket, now)
        shed_at = give_up_at(model, ticket, now) if ticket.sheds else math.inf
        if (expires := expires_at(model, ticket)) <= now:
            expired = Outcome.PAUSE_EXPIRED if ticket.paused else Outcome.TTL_EXPIRED
            self._refuse(model, ticket, expired, now)
        elif shed_at <= now:
            self._refuse(model, ticket, Outcome.SHED, now)
        elif (due := min(expires, shed_at)) < math.inf:
            self._expiries.put(ticket, due)
            if due < self._timer:
                self._timer = due
        else:
            self._expiries.discard(ticket)

    def enforce_bounds(self, model: ModelQueue, newcomer: Ticket, now: float) -> None:
        if not model.queues.count(newcomer):
            self._refuse(model, newcomer, Outcome.FLOW_LIMIT, now)
            return
        for ticket in model.queues.make_room(newcomer):
            self._refuse(model, ticket, Outcome.SATURATED, now)

    def reject(
        self,
        model: ModelQueue,
        ticket: Ticket,
        outcome: Outcome,
        now: float,
        rule: Rule | None = None,
    ) -> None:
        if outcome is Outcome.NO_ENDPOINTS:
            wait, why = ENGINE_START, model.outlook.why
        else:
            wait, why = retry_after(model, ticket, now), HELD if ticket.held else ""
        self.forget(model, ticket, now)
        allowances = ticket.claim.allowances(now) if ticket.claim else None
        self.commands.append(Reject(ticket.request.id, outcome, wait, why, allowances, rule))

    def forget(
        self, model: ModelQueue, ticket: Ticket, now: float, billed: tuple[int, int] | None = None
    ) -> None:
        if ticket.deferred:
            self.deferred.remove(ticket)
        if claim := ticket.claim:
            claim.settle(*(billed or ticket.used), now)
            self.deferred.wake(ticket.arrival.tenant)
            if ticket.output_tokens and ticket.arrival.max_output_tokens is None:
                claim.learn(ticket.output_tokens / (ticket.arrival.sequences or 1))
        if not ticket.attempts:
            self._expiries.discard(ticket)
        model.forget(ticket, now)
        del self.tickets[ticket.request.id]
        if self.ended is not None:
            self.ended[ticket.request.id] = ticket.legs
        if model.removed:
            self._drop_if_drained(model)

    def remove_model(self, model: ModelQueue, now: float) -> None:
        for ticket in [ticket for ticket in model.tickets.values() if not ticket.attempts]:
            self.reject(model, ticket, Outcome.NO_ENDPOINTS, now)
        model.removed = True
        model.pool.set_ready(())
        self._drop_if_drained(model)

    def _advance(self, now: float, models: Iterable[ModelQueue]) -> None:
        if self._timer <= now:
            models = dict.fromkeys((*self._run_timers(now), *models))
        for model in models:
            while self._dispatch_next(model, now):
                pass
        while self._limits_moved(now):
            self._release_deferred(now)
            self._settle_lines(now)
            if self._stirred and not self._dispatch_next(model := next(iter(self._stirred)), now):
                del self._stirred[model]

    def _limits_moved(self, now: float) -> bool:
        return self.deferred.due <= now or bool(self.lines.unsettled or self._stirred)

    def _release_deferred(self, now: float) -> None:
        for ticket, refusal in self.deferred.release(now):
            model = self.models[ticket.arrival.model]
            if refusal:
                self.forget(model, ticket, now)
                self.commands.append(refusal)
            else:
                model.enqueue(ticket, now)
                self._stirred[model] = None

    def _settle_lines(self, now: float) -> None:
        self._stirred.update(dict.fromkeys(self.lines.settle(now)))

    def _run_timers(self, now: float) -> list[ModelQueue]:
        """The models that may be able to move as a result."""
        affected = []
        while self._expiries and self._expiries.first_key() <= now:
            ticket = self._expiries.first()
            affected.append(model := self.models[ticket.arrival.model])
            self.review(model, ticket, now)
        while self._rechecks and self._rechecks.first_key() <= now:
            affected.append(model := self._rechecks.first())
            self._rechecks.discard(model)
        self._timer = self.next_timer
        return affected

    def _dispatch_next(self, model: ModelQueue, now: float) -> bool:
        """Nothing passes a request that does not fit, or large ones would starve."""
        if self.lines.unsettled:
            self._settle_lines(now)
        ticket = model.blocked = model.queues.next()
        if not ticket:
            return False
        if self.holding or not model.pool.ready:
            cause = Cause.LOAD_UNKNOWN if self.holding else model.why_no_replica
            model.waits.blocked(ticket, cause, now)
            return False
        claim = ticket.claim
        if claim and claim.made_at < now and self._refuse_if_overspent(model, ticket, claim, now):
            return True
        able = model.pool.able(ticket)
        if not able and ticket.particular:
            model.park(ticket, now)
            self.review(model, ticket, now)
            return True
        ceiling = model.room.ceiling(ticket, now)
        if not (replicas := model.pool.place(ticket, able, ceiling, now)):
            self._seek_room(model, ticket, able, ceiling, now)
            return False
        self._expiries.discard(ticket)
        model.start(ticket, now)
        answer = self._reserve(model, ticket, replicas[0], now)
        prefill = self._reserve(model, ticket, replicas[1], now) if len(replicas) > 1 else None
        allowances = claim.allowances(now) if claim else None
        self.commands.append(Dispatch(ticket.request.id, answer, prefill, allowances))
        return True

    def _refuse_if_overspent(
        self, model: ModelQueue, ticket: Ticket, claim: QuotaCharge, now: float
    ) -> bool:
        """Others may have outgrown what they had set aside, while it waited."""
        if ticket.paused or not (refusal := claim.spent_budget(ticket.arrival.id, 0, now)):
            return False
        self.forget(model, ticket, now)
        self.commands.append(refusal)
        return True

    def _reserve(
        self, model: ModelQueue, ticket: Ticket, replica: ReplicaLoad, now: float
    ) -> Reservation:
        attempt = model.pool.reserve(replica, next(self.attempt_ids), ticket.request, now)
        ticket.attempts.append(attempt)
        return Reservation(attempt.id, replica.id)

    def _seek_room(
        self,
        model: ModelQueue,
        ticket: Ticket,
        able: Sequence[ReplicaLoad],
        ceiling: float,
        now: float,
    ) -> None:
        room, cause = model.room, Cause.FULL
        if self.ended is not None:  # someone reads the legs
            cause = room.obstacle(ticket, able, ceiling, now) if able else model.why_no_replica
        model.waits.blocked(ticket, cause, now)
        for victim in room.victims_for(ticket, able, now):
            room.pausing.add(victim)
            self.commands.append(Revoke(victim.request.id, victim.attempts[0].id, pause=True))
        if (due := room.recheck_at(able, now)) < math.inf:
            self._rechecks.put(model, due)
            if due < self._timer:
                self._timer = due

    def _refuse(self, model: ModelQueue, ticket: Ticket, outcome: Outcome, now: float) -> None:
        """With no replica to wait for, that is the cause, whichever limit it ran into."""
        cause = outcome if model.pool.able(ticket) else Outcome.NO_ENDPOINTS
        self.reject(model, ticket, cause, now, rule_behind(model, ticket, outcome))

    def _drop_if_drained(self, model: ModelQueue) -> None:
        if not model.tickets:
            del self.models[model.name]
            self._rechecks.discard(model)
