"""Every transition of every request: events in, commands out.

    arrive ──▶ waiting ──Dispatch──▶ running ──finish──▶ ended
                │  ▲                    │
                │  └─requeue, or paused─┘
                └──Reject, or finish──▶ ended

Each method that returns commands is one event. It takes the time as an argument, applies the event,
dispatches until the pool is blocked, and returns what the caller must now do. Gate, choice and
reservation are one step, so a burst cannot pass before the count moves. Only `finish`, `requeue`
and `paused` free a running request's place, never a timer or a reading. An event about a request
that has ended is ignored, so a cancel may cross a dispatch or a refusal.

A tenant's own limits come before all that: see `limits`. They join the models to each other, so an
event in one may dispatch in another.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from policies import Reading
from policies.heap import Heap
from router.flow.ledger import Replica
from router.flow.limits.accounts import Account, Accounts, Claim
from router.flow.limits.deferred import Deferred
from router.flow.limits.lines import Lines
from router.flow.limits.quotas import Period
from router.flow.limits.settings import TenantLimits
from router.flow.messages import (
    Arrival,
    Command,
    Dispatch,
    Endpoint,
    Leg,
    Outcome,
    Outlook,
    Reject,
    Reservation,
    Revoke,
    Rule,
    Spent,
    Survivor,
)
from router.flow.model import Model
from router.flow.settings import PoolSettings
from router.flow.shedding import give_up_at
from router.flow.ticket import Ticket
from router.flow.traffic import Traffic
from router.flow.waits import Cause

__all__ = ["FlowCore", "Model"]

ENGINE_START = 5.0  # the least that is worth waiting for a replica
HELD = "It was held by its tenant's own limits."


class FlowCore:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self.accounts = Accounts()
        self._limits: Mapping[str, TenantLimits] = {}
        self.lines = Lines()
        self._deferred = Deferred()
        self._stirred: dict[Model, None] = {}  # a tenant's limit has changed their queues
        self._tickets: dict[int, Ticket] = {}
        # When a waiting request may have to end, and when a blocked model should be tried again.
        self._expiries: Heap[Ticket] = Heap()
        self._rechecks: Heap[Model] = Heap()
        self._timer = math.inf  # never later than the first of either
        self._attempt_ids = itertools.count()
        self._commands: list[Command] = []
        self._holding = False
        # Whoever sets this is left the legs of each request that ends, and must take them.
        self.ended: dict[int, list[Leg]] | None = None

    @property
    def next_timer(self) -> float:
        """When `timer_due` should next be called."""
        expiry = self._expiries.first_key() if self._expiries else math.inf
        recheck = self._rechecks.first_key() if self._rechecks else math.inf
        return min(expiry, recheck, self._deferred.due)

    def replica(self, name: str, endpoint: str) -> Replica | None:
        model = self.models.get(name)
        return model.pool.replicas.get(endpoint) if model else None

    def open_ticket(self, request: int, now: float) -> Ticket | None:
        """With its legs brought up to date."""
        if ticket := self._tickets.get(request):
            self.models[ticket.arrival.model].waits.catch_up(ticket, now)
        return ticket

    def held(self, account: Account) -> int:
        """Requests that wait on their tenant's own limits."""
        return self.lines.held(account) + self._deferred.held(account)

    def configure(
        self, pools: Mapping[str, PoolSettings], weights: Mapping[str, float], now: float
    ) -> list[Command]:
        """Requests keep their place, unless their model is gone. Then only the running go on."""
        for name, settings in pools.items():
            if model := self.models.get(name):
                model.configure(settings, weights, now)
            else:
                self.models[name] = Model(name, settings, weights, self.lines)
        for name in self.models.keys() - pools.keys():
            self._remove_model(self.models[name], now)
        return self._settle(now, *self.models.values())

    def limits_changed(self, limits: Mapping[str, TenantLimits], now: float) -> list[Command]:
        """What has been used still counts, and what is running counts against a new limit."""
        if limits == self._limits:
            return []
        self._limits, limited = limits, self.accounts.tenants
        self.accounts.configure(limits, now)
        limited |= self.accounts.tenants
        for ticket in self._tickets.values():
            if ticket.arrival.tenant in limited:
                self._reclaim(self.models[ticket.arrival.model], ticket, now)
        return self._settle(now, *self.models.values())

    def date_seen(self, unix_time: float, now: float) -> None:
        self.accounts.calendar.offset = unix_time - now

    def spending_seen(self, period: Period, spent: Iterable[Spent], now: float) -> None:
        """All of this UTC day or month so far. It can only raise what a budget has counted."""
        weights = {name: model.token_weights for name, model in self.models.items()}
        self.accounts.seed(period, spent, weights, now)

    def replicas_changed(self, name: str, ready: Iterable[Endpoint], now: float) -> list[Command]:
        model = self.models.get(name)
        if not model or model.removed:
            return []
        model.pool.set_ready(ready)
        model.unpark(now)
        self.lines.stir_all()
        return self._supply_changed(model, now)

    def outlook_changed(self, name: str, outlook: Outlook, now: float) -> list[Command]:
        model = self.models.get(name)
        if not model or model.removed or outlook == model.outlook:
            return []
        model.outlook = outlook
        return self._supply_changed(model, now)

    def take_traffic(self, name: str, now: float) -> Traffic:
        """Since the last call."""
        model = self.models[name]
        return model.meter.take(model.queues, model.pool, model.blocked, now)

    def replica_lost(self, name: str, endpoint: str, now: float) -> list[Command]:
        """It is dead or hung, which its connections may never show."""
        replica = self.replica(name, endpoint)
        for attempt in replica.attempts if replica else ():
            if attempt.holds_slot:
                answer = self._tickets[attempt.request.id].attempts[0]
                self._commands.append(Revoke(attempt.request.id, answer.id))
        return self._settle(now)

    def metrics_seen(
        self, name: str, endpoint: str, reading: Reading | None, now: float
    ) -> list[Command]:
        """A failed reading is an event too: the last one may have gone stale since."""
        if not (replica := self.replica(name, endpoint)):
            return []
        if reading:
            self.models[name].pool.observe(replica, reading)
        return self._settle(now, self.models[name])

    def timer_due(self, now: float) -> list[Command]:
        return self._settle(now)

    def arrive(self, arrival: Arrival, now: float) -> list[Command]:
        model = self.models.get(arrival.model)
        if not model or model.removed:
            return [Reject(arrival.id, Outcome.NO_ENDPOINTS, ENGINE_START)]
        size, claim = model.prompt_sizes.corrected(arrival), None
        if arrival.tenant in self.accounts.tenants:
            claim = self.accounts.claim_for(arrival, size, model.token_weights)
        if claim and not arrival.waits_for_room and (refusal := claim.admit(arrival.id, now)):
            return [refusal]
        ticket = self._tickets[arrival.id] = model.issue(arrival, size, claim, now)
        # Shedding and the bounds are for what must wait, so first see whether it can go at once.
        if claim:
            self._try_limited(model, ticket, claim, now)
        else:
            model.offer(ticket, now)
            self._advance_if_changed(model, now)
        if not ticket.attempts and arrival.id in model.tickets:
            self._review(model, ticket, now)
            if not arrival.waits_for_room and arrival.id in model.tickets:
                self._enforce_bounds(model, ticket, now)
            if self._commands:
                self._advance_if_changed(model, now)
        return self._take_commands()

    def hold_dispatch(self) -> None:
        """Until every `adopt` is in, the ledger shows room that is taken. TTLs still run."""
        self._holding = True

    def resume_dispatch(self, now: float) -> list[Command]:
        self._holding = False
        return self._settle(now, *self.models.values())

    def adopt(self, survivor: Survivor, now: float) -> tuple[int | None, list[Command]]:
        """Also gives the attempt that a `Revoke` would name, if the request is running.

        It replaces any request of the same id. If its model is gone, one that runs is left to
        finish unseen.
        """
        arrival = survivor.arrival
        if known := self._tickets.get(arrival.id):
            self._forget(self.models[known.arrival.model], known, now, billed=(0, 0))
        model = self.models.get(arrival.model)
        if not model or model.removed:
            if not survivor.answer:
                self._commands.append(Reject(arrival.id, Outcome.NO_ENDPOINTS, ENGINE_START))
            return None, self._settle(now)
        ticket = self._readmit(model, survivor, now)
        if not survivor.answer:
            self._review(model, ticket, now)
        return ticket.attempts[0].id if ticket.attempts else None, self._settle(now, model)

    def progress(
        self, request: int, input_tokens: int, output_tokens: int, now: float
    ) -> list[Command]:
        """The request's totals so far. Its first token also shows that any prefill was taken."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model, first = self.models[ticket.arrival.model], not ticket.attempts[0].answering
        model.record(ticket, input_tokens, output_tokens, now)
        if first:
            model.release(ticket, now, keep=1)
        elif model.still_blocked():
            return []  # a later token frees nothing, though its cost can change whose turn it is
        return self._settle(now, model)

    def prefilled(self, request: int, now: float) -> list[Command]:
        ticket = self._tickets.get(request)
        if not ticket or len(ticket.attempts) < 2:
            return []
        model = self.models[ticket.arrival.model]
        model.pool.free_slot(ticket.attempts[1], now)
        return self._settle(now, model)

    def requeue(self, request: int, failed_on: str, now: float) -> list[Command]:
        """Back to its old place in the queue, to run or be continued on another replica."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model, ticket.failed_on = self.models[ticket.arrival.model], failed_on
        model.put_back(ticket, now, failed=True)
        # A replica that is still ready has answered with an error, and would only repeat it.
        able = model.pool.able(ticket)
        if model.removed or (able and not model.pool.others(ticket, able)):
            self._reject(model, ticket, Outcome.ENGINE_ERROR, now)
        else:
            self._review(model, ticket, now)
        return self._settle(now, model)

    def paused(self, request: int, now: float) -> list[Command]:
        """Its attempt has been aborted. Back to its old place in the queue, to be continued."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model = self.models[ticket.arrival.model]
        ticket.restarts += not ticket.attempts[0].output_tokens
        model.put_back(ticket, now, failed=False)
        if model.removed:
            self._reject(model, ticket, Outcome.NO_ENDPOINTS, now)
        else:
            self._review(model, ticket, now)
        return self._settle(now, model)

    def keep_running(self, request: int, now: float) -> list[Command]:
        """It could not be paused faithfully after all."""
        if not (ticket := self._tickets.get(request)):
            return []
        model, ticket.pinned = self.models[ticket.arrival.model], True
        model.pausing.discard(ticket)
        return self._settle(now, model)

    def finish(
        self, request: int, now: float, billed: tuple[int, int] | None = None
    ) -> list[Command]:
        """The request is over, waiting or running: answered, failed or cancelled.

        Its tenant's limits count the input and output that were `billed`, else those last reported.
        """
        if not (ticket := self._tickets.get(request)):
            return []
        model = self.models[ticket.arrival.model]
        self._forget(model, ticket, now, billed)
        return self._settle(now, model)

    def _try_limited(self, model: Model, ticket: Ticket, claim: Claim, now: float) -> None:
        """One that has a place and no rival for it needs a line only if it must wait."""
        tenant, places = ticket.arrival.tenant, claim.free_places
        if ticket.arrival.waits_for_room:
            self._defer(model, ticket, now)
        elif places < 1 or tenant in self.lines or tenant in self._deferred:
            model.enqueue(ticket, now)
        else:
            model.offer(ticket, now)
            self._advance_if_changed(model, now)
            if ticket.attempts or places == math.inf:
                return
            if ticket.arrival.id in model.tickets and ticket not in model.parked:
                self.lines.join(model, ticket, now)
        self._advance_if_changed(model, now)

    def _defer(self, model: Model, ticket: Ticket, now: float) -> None:
        self._deferred.add(ticket)
        model.waits.set_aside(ticket, Cause.RATE, now)

    def _reclaim(self, model: Model, ticket: Ticket, now: float) -> None:
        size, weights = ticket.input_tokens, model.token_weights
        if claim := ticket.claim or self.accounts.claim_for(ticket.arrival, size, weights):
            model.reclaim(ticket, claim, self.accounts, now)
            self._deferred.wake(ticket.arrival.tenant)

    def _readmit(self, model: Model, survivor: Survivor, now: float) -> Ticket:
        arrival = survivor.arrival
        ticket = self._tickets[arrival.id] = model.readmit(survivor, now)
        if survivor.answer:
            model.resume(ticket, survivor, self._attempt_ids, now)
        elif arrival.waits_for_room and not survivor.paused:
            # It may not have been let in yet, and all such would otherwise come in at once.
            ticket.claim = self.accounts.claim_for(
                arrival, ticket.input_tokens, model.token_weights
            )
            if ticket.claim:
                model.hold(ticket, now)
                self._defer(model, ticket, now)
        self._reclaim(model, ticket, now)
        return ticket

    def _supply_changed(self, model: Model, now: float) -> list[Command]:
        for ticket in model.note_cold_start(now):
            self._review(model, ticket, now)
        return self._settle(now, model)

    def _remove_model(self, model: Model, now: float) -> None:
        for ticket in [ticket for ticket in model.tickets.values() if not ticket.attempts]:
            self._reject(model, ticket, Outcome.NO_ENDPOINTS, now)
        model.removed = True
        model.pool.set_ready(())
        self._drop_if_drained(model)

    def _drop_if_drained(self, model: Model) -> None:
        if not model.tickets:
            del self.models[model.name]
            self._rechecks.discard(model)

    def _settle(self, now: float, *models: Model) -> list[Command]:
        self._advance(now, models)
        return self._take_commands()

    def _take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def _advance_if_changed(self, model: Model, now: float) -> None:
        """A longer queue makes no room, so the gate need not be asked about the same request."""
        if self._limits_moved(now) or not model.still_blocked():
            self._advance(now, [model])

    def _advance(self, now: float, models: Iterable[Model]) -> None:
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
        return bool(self.lines.unsettled or self._stirred or self._deferred.due <= now)

    def _release_deferred(self, now: float) -> None:
        for ticket, refusal in self._deferred.release(now):
            model = self.models[ticket.arrival.model]
            if refusal:
                self._forget(model, ticket, now)
                self._commands.append(refusal)
            else:
                model.enqueue(ticket, now)
                self._stirred[model] = None

    def _settle_lines(self, now: float) -> None:
        self._stirred.update(dict.fromkeys(self.lines.settle(now)))

    def _run_timers(self, now: float) -> list[Model]:
        """The models that may be able to move as a result."""
        affected = []
        while self._expiries and self._expiries.first_key() <= now:
            ticket = self._expiries.first()
            affected.append(model := self.models[ticket.arrival.model])
            self._review(model, ticket, now)
        while self._rechecks and self._rechecks.first_key() <= now:
            affected.append(model := self._rechecks.first())
            self._rechecks.discard(model)
        self._timer = self.next_timer
        return affected

    def _review(self, model: Model, ticket: Ticket, now: float) -> None:
        """Ends a waiting request whose time is up, or else sets its timer."""
        if ticket.expires <= now:
            model.grant_grace(ticket, now)
        shed_at = give_up_at(model, ticket, now) if ticket.sheds else math.inf
        if (expires := model.expiry(ticket)) <= now:
            expired = Outcome.PAUSE_EXPIRED if ticket.paused else Outcome.TTL_EXPIRED
            self._refuse(model, ticket, expired, now)
        elif shed_at <= now:
            self._refuse(model, ticket, Outcome.SHED, now)
        elif (due := min(expires, shed_at)) < math.inf:
            self._expiries.put(ticket, due)
            self._timer = min(self._timer, due)
        else:
            self._expiries.discard(ticket)

    def _dispatch_next(self, model: Model, now: float) -> bool:
        """Nothing passes a request that does not fit, or large ones would starve."""
        if self.lines.unsettled:
            self._settle_lines(now)
        ticket = model.blocked = model.queues.next()
        if not ticket:
            return False
        if self._holding or not model.pool.ready:
            cause = Cause.LOAD_UNKNOWN if self._holding else model.obstacle(ticket, (), 1.0, now)
            model.waits.blocked(ticket, cause, now)
            return False
        claim = ticket.claim
        if claim and claim.made_at < now and self._refuse_if_overspent(model, ticket, claim, now):
            return True
        able = model.pool.able(ticket)
        if not able and ticket.particular:
            model.park(ticket, now)
            self._review(model, ticket, now)
            return True
        ceiling = model.ceiling(ticket, now)
        if not (replicas := model.pool.place(ticket, able, ceiling, now)):
            cause = Cause.FULL if self.ended is None else model.obstacle(ticket, able, ceiling, now)
            model.waits.blocked(ticket, cause, now)
            self._seek_room(model, ticket, able, now)
            return False
        self._expiries.discard(ticket)
        model.start(ticket, now)
        answer = self._reserve(model, ticket, replicas[0], now)
        prefill = self._reserve(model, ticket, replicas[1], now) if len(replicas) > 1 else None
        allowances = claim.allowances(now) if claim else None
        self._commands.append(Dispatch(ticket.request.id, answer, prefill, allowances))
        return True

    def _refuse_if_overspent(self, model: Model, ticket: Ticket, claim: Claim, now: float) -> bool:
        """Others may have outgrown what they had set aside, while it waited."""
        if ticket.paused or not (refusal := claim.spent_budget(ticket.arrival.id, 0, now)):
            return False
        self._forget(model, ticket, now)
        self._commands.append(refusal)
        return True

    def _reserve(self, model: Model, ticket: Ticket, replica: Replica, now: float) -> Reservation:
        attempt = model.pool.reserve(replica, next(self._attempt_ids), ticket.request, now)
        ticket.attempts.append(attempt)
        return Reservation(attempt.id, replica.id)

    def _seek_room(self, model: Model, ticket: Ticket, able: Sequence[Replica], now: float) -> None:
        for victim in model.victims_for(ticket, able, now):
            model.pausing.add(victim)
            self._commands.append(Revoke(victim.request.id, victim.attempts[0].id, pause=True))
        if (due := model.recheck_at(able, now)) < math.inf:
            self._rechecks.put(model, due)
            self._timer = min(self._timer, due)

    def _enforce_bounds(self, model: Model, newcomer: Ticket, now: float) -> None:
        if not model.queues.count(newcomer):
            self._refuse(model, newcomer, Outcome.FLOW_LIMIT, now)
            return
        for ticket in model.queues.make_room(newcomer):
            self._refuse(model, ticket, Outcome.SATURATED, now)

    def _refuse(self, model: Model, ticket: Ticket, outcome: Outcome, now: float) -> None:
        """With no replica to wait for, that is the cause, whichever limit it ran into."""
        cause = outcome if model.pool.able(ticket) else Outcome.NO_ENDPOINTS
        self._reject(model, ticket, cause, now, model.rule_behind(ticket, outcome))

    def _reject(
        self, model: Model, ticket: Ticket, outcome: Outcome, now: float, rule: Rule | None = None
    ) -> None:
        if outcome is Outcome.NO_ENDPOINTS:
            wait, why = ENGINE_START, model.outlook.why
        else:
            wait, why = model.retry_after(ticket, now), HELD if ticket.held else ""
        self._forget(model, ticket, now)
        allowances = ticket.claim.allowances(now) if ticket.claim else None
        self._commands.append(Reject(ticket.request.id, outcome, wait, why, allowances, rule))

    def _forget(
        self, model: Model, ticket: Ticket, now: float, billed: tuple[int, int] | None = None
    ) -> None:
        if ticket.deferred:
            self._deferred.remove(ticket)
        if claim := ticket.claim:
            claim.settle(*(billed or ticket.used), now)
            self._deferred.wake(ticket.arrival.tenant)
            if ticket.output_tokens and ticket.arrival.max_output_tokens is None:
                claim.learn(ticket.output_tokens / (ticket.arrival.sequences or 1))
        model.forget(ticket, now)
        self._expiries.discard(ticket)
        del self._tickets[ticket.request.id]
        if self.ended is not None:
            self.ended[ticket.request.id] = ticket.legs
        if model.removed:
            self._drop_if_drained(model)
