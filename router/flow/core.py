"""The flow core's one entry point: an event goes in, and commands come out.

`FlowCore.handle` applies an event, then dispatches requests until the next one does not fit, and
returns what the front ends must now do. Asking the gate, picking a replica and reserving room are
one step, so a burst cannot get past the gate before the count moves.

Only `Finished`, `AttemptFailed` and `Paused` free the room on the replica that answers; a timer or
a reading never does. An event about a request that has ended is ignored, so a cancellation may
cross a dispatch or a rejection. Tenants' limits span all models, so an event in one model may
dispatch a request in another.

This module decides when a request changes state. `state_machine` makes each change.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from policies.heap import Heap
from router.flow import events
from router.flow.claims import last_open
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
from router.flow.model_queue import ModelQueue
from router.flow.queues import PER_FLOW
from router.flow.quotas import QuotaCharge
from router.flow.replica_load import ReplicaLoad
from router.flow.residency import CHECK_INTERVAL
from router.flow.snapshots import Snapshots
from router.flow.state_machine import ENDED, PARKED, QUEUED, StateMachine
from router.flow.ticket import Ticket
from router.flow.traffic import Traffic
from router.flow.waits import WaitCause

NO_REPLICA_RETRY_AFTER = 5.0  # no engine starts sooner than this
SPARED_RECHECK = 1.0  # how often to look whether a replica is still being kept open for others
THROTTLED_DETAIL = "It was held by its tenant's own limits."


class FlowCore:
    """Decides which request goes next, when, and to which replica.

    With `explains`, it also finds out why each request waits, and keeps an ended request's waits
    until `take_wait_spans` collects them. A test may pass its own `machine`, to look inside it.
    """

    def __init__(self, explains: bool = False, machine: StateMachine | None = None) -> None:
        self._machine = machine = machine or StateMachine()
        self._models = machine.models
        self._tickets = machine.tickets
        self._concurrency_throttle = machine.concurrency_throttle
        self._rate_throttle = machine.rate_throttle
        self._explains = explains
        self._ended_spans: dict[int, list[WaitSpan]] = {}
        self.snapshots = Snapshots(machine, self._ended_spans)

        self._limits = events.LimitsChanged({})
        self._load_known = True
        self._commands: list[Command] = []
        self._changed_by_throttles: dict[ModelQueue, None] = {}  # an ordered set
        self._expiries: Heap[Ticket] = Heap()  # when each waiting request may have to end
        self._rechecks: Heap[ModelQueue] = Heap()  # when each blocked model should try again
        self._line_checks: Heap[ModelQueue] = Heap()  # when to look at each line of sessions
        self._earliest_timer = math.inf  # never later than the first entry of any heap

    def handle(self, event: events.Event, now: float) -> list[Command]:
        """Apply one event, and return the commands that follow from it."""
        _HANDLERS[type(event)](self, event, now)
        commands = self._commands
        self._commands = []
        return commands

    @property
    def next_timer(self) -> float:
        """The time at which the core next needs a `TimerDue`."""
        expiry = self._expiries.first_key() if self._expiries else math.inf
        recheck = self._rechecks.first_key() if self._rechecks else math.inf
        if self._line_checks:
            recheck = min(recheck, self._line_checks.first_key())
        return min(expiry, recheck, self._rate_throttle.due if self._load_known else math.inf)

    def take_traffic(self, name: str, now: float) -> Traffic:
        """Return a model's traffic since the last call, for the autoscaler."""
        model = self._models[name]
        parked, tickets = model.parked_for_room, model.tickets.values()
        return model.meter.take(tickets, model.queues, parked, model.pool, model.blocked, now)

    def take_limit_use(self) -> list[events.LimitUse]:
        """Return the use of tenants' limits since the last call, for other Routers to count."""
        held = self._concurrency_throttle.count_all() + self._rate_throttle.count_all()
        return self._machine.accounts.take_use(self._concurrency_throttle.take_claims(), held)

    def take_wait_spans(self, request: int) -> Sequence[WaitSpan]:
        """Return the waits of a request that has ended, and forget them."""
        return self._ended_spans.pop(request, ())

    # Events about one request.

    def _on_arrival(self, arrival: events.Arrival, now: float) -> None:
        model = self._models.get(arrival.model)
        if not model or model.removed:
            self._commands.append(Reject(arrival.id, Outcome.NO_ENDPOINTS, NO_REPLICA_RETRY_AFTER))
            return
        machine = self._machine
        size = model.prompt_sizes.corrected(arrival)
        charge = None
        if arrival.tenant in machine.accounts.tenants:
            charge = machine.accounts.charge_for(arrival, size)
        if charge and not arrival.waits_for_room:
            rejection = charge.admit(now)
            if rejection:
                self._commands.append(rejection)
                return
        ticket = machine.issue(model, arrival, size, charge, now)
        if charge:
            self._queue_under_limits(model, ticket, charge, now)
        else:
            machine.queue(model, ticket, now)
            self._advance_if_changed(model, now)
        if ticket.state is QUEUED and model.may_pass(ticket):
            self._advance(now, model)
        # Shedding and the queues' capacity apply only to a request that could not go at once.
        if not ticket.attempts and ticket.state is not ENDED:
            self._check_expiry(model, ticket, now)
            if not arrival.waits_for_room and ticket.state is not ENDED:
                self._enforce_capacity(model, ticket, now)
            if self._commands:
                self._advance_if_changed(model, now)

    def _on_recovered(self, recovered: events.RecoveredRequest, now: float) -> None:
        """Take over a request in place of any with its id. One of a removed model is not kept."""
        arrival = recovered.arrival
        if known := self._tickets.get(arrival.id):
            self._end(self._models[known.arrival.model], known, now, billed=(0, 0))
        model = self._models.get(arrival.model)
        if model and not model.removed:
            ticket = self._machine.recover(model, recovered, now)
            if not recovered.answer:
                self._check_expiry(model, ticket, now)
            self._advance(now, model)
            return
        if not recovered.answer:
            self._commands.append(Reject(arrival.id, Outcome.NO_ENDPOINTS, NO_REPLICA_RETRY_AFTER))
        self._advance(now)

    def _on_prefilled(self, event: events.Prefilled, now: float) -> None:
        ticket = self._tickets.get(event.request)
        if ticket and len(ticket.attempts) > 1:
            model = self._models[ticket.arrival.model]
            model.pool.free_slot(ticket.attempts[1], now)
            self._advance(now, model)

    def _on_progressed(self, event: events.Progressed, now: float) -> None:
        ticket = self._tickets.get(event.request)
        if not ticket or not ticket.attempts:
            return
        model = self._models[ticket.arrival.model]
        first_token = not ticket.attempts[0].delivering
        if first_token:
            attempt = ticket.attempts[0]
            attempt.transit = max(now - attempt.sent_at - event.engine_wait, 0.0)
        model.count_progress(ticket, event.input_tokens, event.output_tokens, now)
        if first_token and len(ticket.attempts) > 1:  # the decode replica has taken the prefill
            model.pool.release(ticket.attempts.pop(), now)
        # A later token frees no room, though its cost can change whose turn it is.
        if first_token or not model.still_blocked():
            self._advance(now, model)

    def _on_attempt_failed(self, event: events.AttemptFailed, now: float) -> None:
        ticket = self._tickets.get(event.request)
        if not ticket or not ticket.attempts:
            return
        model = self._models[ticket.arrival.model]
        self._machine.requeue(model, ticket, event.endpoint, now)
        # A replica that is still ready has answered with an error, and would only repeat it.
        able = model.pool.able(ticket)
        if model.removed or (able and not model.pool.others(ticket, able)):
            self._reject(model, ticket, Outcome.ENGINE_ERROR, now)
        else:
            self._check_expiry(model, ticket, now)
        self._advance(now, model)

    def _on_paused(self, event: events.Paused, now: float) -> None:
        ticket = self._tickets.get(event.request)
        if not ticket or not ticket.attempts:
            return
        model = self._models[ticket.arrival.model]
        self._machine.requeue(model, ticket, None, now)
        if model.removed:
            self._reject(model, ticket, Outcome.NO_ENDPOINTS, now)
        else:
            self._check_expiry(model, ticket, now)
        self._advance(now, model)

    def _on_pause_declined(self, event: events.PauseDeclined, now: float) -> None:
        if ticket := self._tickets.get(event.request):
            model = self._models[ticket.arrival.model]
            self._machine.keep_running(model, ticket)
            self._advance(now, model)

    def _on_finished(self, event: events.Finished, now: float) -> None:
        if ticket := self._tickets.get(event.request):
            model = self._models[ticket.arrival.model]
            self._end(model, ticket, now, event.billed, event.cached_tokens)
            self._advance(now, model)

    # Events about the config, the replicas and the time.

    def _on_configured(self, event: events.Configured, now: float) -> None:
        for name, settings in event.pools.items():
            self._machine.accounts.tariffs[name] = settings.tariff
            if model := self._models.get(name):
                self._machine.reconfigure(model, settings, event.tenant_weights, now)
            else:
                self._models[name] = ModelQueue(name, settings, event.tenant_weights)
        for name in self._models.keys() - event.pools.keys():
            self._remove_model(self._models[name], now)
        self._advance(now, *self._models.values())

    def _on_limits_changed(self, event: events.LimitsChanged, now: float) -> None:
        if event == self._limits:
            return
        self._limits = event
        accounts = self._machine.accounts
        limited_before = accounts.tenants
        accounts.configure(event.limits, event.key_limits, now)
        affected = limited_before | accounts.tenants
        for ticket in self._tickets.values():
            if ticket.arrival.tenant in affected:
                self._machine.apply_new_limits(self._models[ticket.arrival.model], ticket, now)
        self._advance(now, *self._models.values())

    def _on_date_seen(self, event: events.DateSeen, now: float) -> None:
        self._machine.accounts.calendar.offset = event.unix_time - now

    def _on_spending_seen(self, event: events.SpendingSeen, now: float) -> None:
        self._machine.accounts.seed(event, now)

    def _on_used_elsewhere(self, event: events.UsedElsewhere, now: float) -> None:
        for tenant in self._machine.accounts.count_elsewhere(event, now):
            self._rate_throttle.wake(tenant)
            self._concurrency_throttle.mark_changed(tenant)
        self._advance(now)

    def _on_history_seen(self, event: events.HistorySeen, now: float) -> None:
        self._machine.restore_rates(event, now)
        if not self._load_known:
            for model in self._models.values():
                self._machine.restore_shares(model, event.requests, now)
        self._advance(now, *self._models.values())

    def _on_replicas_changed(self, event: events.ReplicasChanged, now: float) -> None:
        model = self._models.get(event.model)
        if model and not model.removed:
            before = [replica.endpoint for replica in model.pool.ready]
            model.pool.set_ready(event.ready)
            if before != [replica.endpoint for replica in model.pool.ready]:
                self._machine.unpark_all(model, now)
            self._concurrency_throttle.mark_all_changed()
            self._follow_supply(model, now)

    def _on_outlook_changed(self, event: events.OutlookChanged, now: float) -> None:
        model = self._models.get(event.model)
        if model and not model.removed and event.outlook != model.outlook:
            model.outlook = event.outlook
            self._follow_supply(model, now)

    def _on_replica_lost(self, event: events.ReplicaLost, now: float) -> None:
        model = self._models.get(event.model)
        replica = model.pool.replicas.get(event.endpoint) if model else None
        for attempt in replica.attempts if replica else ():
            if attempt.holds_slot:
                answer = self._tickets[attempt.request.id].attempts[0]
                self._commands.append(Revoke(attempt.request.id, answer.id))
        self._advance(now)

    def _on_metrics_seen(self, event: events.MetricsSeen, now: float) -> None:
        model = self._models.get(event.model)
        if model and (replica := model.pool.replicas.get(event.endpoint)):
            if event.reading:
                model.pool.observe(replica, event.reading)
            self._advance(now, model)

    def _on_engine_reported(self, event: events.EngineReported, now: float) -> None:
        model = self._models.get(event.model)
        if model and (replica := model.pool.replicas.get(event.endpoint)):
            model.take_report(replica, event.report, now)
            self._advance(now, model)

    def _on_load_unknown(self, event: events.LoadUnknown, now: float) -> None:
        self._load_known = False

    def _on_load_known(self, event: events.LoadKnown, now: float) -> None:
        self._load_known = True
        self._advance(now, *self._models.values())

    def _on_timer_due(self, event: events.TimerDue, now: float) -> None:
        self._advance(now)

    def _follow_supply(self, model: ModelQueue, now: float) -> None:
        """Recheck a model's waiting requests, now that its replicas or its outlook have changed."""
        for ticket in model.track_cold_start(now):
            self._check_expiry(model, ticket, now)
        self._advance(now, model)

    def _remove_model(self, model: ModelQueue, now: float) -> None:
        """Reject a model's waiting requests. The model itself goes once its running ones end."""
        for ticket in model.waiting():
            self._reject(model, ticket, Outcome.NO_ENDPOINTS, now)
        model.removed = True
        model.pool.set_ready(())
        self._drop_if_empty(model)

    # Queueing and dispatching.

    def _queue_under_limits(
        self, model: ModelQueue, ticket: Ticket, charge: QuotaCharge, now: float
    ) -> None:
        """Queue or throttle a new request whose tenant has limits."""
        tenant = ticket.arrival.tenant
        places = charge.free_places
        if ticket.arrival.waits_for_room:
            self._machine.throttle_by_rate(model, ticket, now)
        elif (
            places < 1
            or charge.has_rival_elsewhere
            or tenant in self._concurrency_throttle
            or tenant in self._rate_throttle
        ):
            self._machine.queue_or_throttle(model, ticket, now)
        else:
            # A shortcut: it has a place and no rival, so the throttle tracks it only if it waits.
            self._machine.queue(model, ticket, now)
            self._advance_if_changed(model, now)
            if ticket.attempts or places == math.inf:
                return
            if ticket.state is QUEUED and not self._concurrency_throttle.tracks(ticket):
                self._concurrency_throttle.add(ticket)
        self._advance_if_changed(model, now)

    def _advance(self, now: float, *models: ModelQueue) -> None:
        """Run the timers that are due, and dispatch all that fits in these models or any other."""
        if self._earliest_timer <= now:
            models = tuple(dict.fromkeys((*self._run_timers(now), *models)))
        for model in models:
            while self._dispatch_next(model, now):
                pass
        while self._throttles_changed(now):
            self._release_rate_throttled(now)
            self._rebalance_concurrency(now)
            if self._changed_by_throttles:
                model = next(iter(self._changed_by_throttles))
                if not self._dispatch_next(model, now):
                    del self._changed_by_throttles[model]

    def _advance_if_changed(self, model: ModelQueue, now: float) -> None:
        """Dispatch what fits, unless the same blocked request is next and no throttle changed."""
        if self._throttles_changed(now) or not model.still_blocked():
            self._advance(now, model)

    def _dispatch_next(self, model: ModelQueue, now: float) -> bool:
        """Dispatch, park or reject the request whose turn it is. Return False if it must wait.

        No request may pass one that does not fit, or large requests would starve.
        """
        if self._concurrency_throttle.changed:
            self._rebalance_concurrency(now)
        if model.claims.parked and self._serve_claims(model, now):
            return True
        ticket = model.blocked = model.queues.next()
        if not ticket:
            return False
        if not (self._load_known and model.pool.ready):
            cause = model.why_no_replica if self._load_known else WaitCause.LOAD_UNKNOWN
            model.waits.blocked(ticket, cause, now)
            return False
        return self._try_to_dispatch(model, ticket, now) or self._pass(model, ticket, now)

    def _serve_claims(self, model: ModelQueue, now: float) -> bool:
        """Try the parked requests that have a claim. Return True once any request has moved on."""
        machine = self._machine
        if contenders := model.claims.contenders():
            for ticket in contenders:
                machine.unpark(model, ticket, now)
            return True
        front = model.queues.next()
        if not self._load_known or (front and model.queues.bands[front.request.priority].owed):
            return False
        for claim in model.claims.in_order:
            ticket = claim.ticket
            outranked = front is not None and front.request.priority > claim.need.priority
            band = model.control.nearest_listed(claim.need.priority) if outranked else None
            # Only in the queue does a request earn its band's `minShare`, or wait for a place.
            if (band and band.min_share) or (ticket.charge and ticket.charge.free_places < 1):
                machine.unpark(model, ticket, now)
            elif not outranked:
                machine.queue(model, ticket, now)
                self._try_to_dispatch(model, ticket, now)
            if ticket.state is not PARKED:
                return True
        return False

    def _pass(self, model: ModelQueue, front: Ticket, now: float) -> bool:
        """Try the keys that are owed service, though another tenant's request has the turn.

        Each takes its room from a colleague, and its tenant pays for it, so the other tenant loses
        nothing. Returns True once any request has moved on.
        """
        for flow in tuple(model.passing):
            ticket = flow.next if flow.queued else front
            if ticket is not front and ticket.request.priority == front.request.priority:
                model.standings.judge(ticket, model.control.preemption, now)
                if ticket.request.among_keys:
                    if self._try_to_dispatch(model, ticket, now, has_turn=False):
                        return True
                    continue
            del model.passing[flow]
        return False

    def _try_to_dispatch(
        self, model: ModelQueue, ticket: Ticket, now: float, has_turn: bool = True
    ) -> bool:
        """Dispatch, set aside or reject a queued request. Return False if it must stay queued."""
        charge = ticket.charge
        grant = None
        if charge and charge.budgets and not charge.grant:
            grant = charge.offer(now)
            if not grant:
                self._wait_for_grant(model, ticket, charge, now)
                return True
        able = model.pool.able(ticket)
        if not able and ticket.needs_specific_replica:
            self._machine.park(model, ticket, now)
            self._check_expiry(model, ticket, now)
            return True
        may_preempt = model.control.preemption
        model.standings.judge(ticket, may_preempt, now)
        ceiling = model.preemptor.ceiling(ticket, now)
        offered = able
        if ticket.request.adapter or ticket.request.sequences > 1 or model.claims.parked:
            offered = model.offered_to(ticket, able, now)
        replicas = []
        if ticket.session and able and model.pool.admits_by_session:
            wanted = model.residency.replicas_for(ticket, ticket.session, able, now)
            if not wanted:
                self._wait_for_turn(model, ticket, now)
                return True
            if len(wanted) < len(able):
                preferred = [replica for replica in offered if replica in wanted]
                if ticket.homebound_until is None:  # any other will do, if these are busy
                    replicas = model.pool.choose_replicas(ticket, preferred, ceiling, now)
                else:
                    able, offered = wanted, preferred
        replicas = replicas or model.pool.choose_replicas(ticket, offered, ceiling, now)
        if not replicas:
            return has_turn and self._wait_for_room(model, ticket, able, offered, ceiling, now)
        self._expiries.discard(ticket)
        has_min_share = model.queues.bands[ticket.request.priority].owed
        rank = model.standings.rank(ticket, pinned=has_min_share or not may_preempt)
        self._machine.start(model, ticket, replicas, now)
        attempts = ticket.attempts
        answer = Reservation(attempts[0].id, replicas[0].id)
        prefill = Reservation(attempts[1].id, replicas[1].id) if len(replicas) > 1 else None
        allowances = most = None
        if charge:
            if grant:
                charge.hold(grant)
            allowances = charge.allowances(now)
            most = charge.grant.max_output_tokens if charge.grant else None
        version = ticket.adapter_version
        self._commands.append(
            Dispatch(ticket.request.id, answer, prefill, allowances, rank, version, most)
        )
        return True

    def _wait_for_turn(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Have a request wait in the line of sessions, and look at that line soon."""
        self._machine.park_for_turn(model, ticket, now)
        if model not in self._line_checks:
            self._line_checks.put(model, now + CHECK_INTERVAL)
            self._earliest_timer = min(self._earliest_timer, now + CHECK_INTERVAL)

    def _wait_for_room(
        self,
        model: ModelQueue,
        ticket: Ticket,
        able: Sequence[ReplicaLoad],
        offered: Sequence[ReplicaLoad],
        ceiling: float,
        now: float,
    ) -> bool:
        """Have a request that does not fit wait, parked or at the front. Return True if parked."""
        if able and model.stands_aside(ticket, offered):
            if not model.claims.is_taken(ticket, able):
                self._preempt_for(model, ticket, offered, now)
            self._machine.park_for_room(model, ticket, able, offered, now)
            return True
        ticket.blocking_since = min(ticket.blocking_since, now)
        cause = WaitCause.FULL
        if self._explains:
            obstacle = model.preemptor.obstacle
            cause = obstacle(ticket, able, ceiling, now) if able else model.why_no_replica
        model.waits.blocked(ticket, cause, now)
        self._preempt_for(model, ticket, offered, now)
        return False

    def _preempt_for(
        self, model: ModelQueue, ticket: Ticket, offered: Sequence[ReplicaLoad], now: float
    ) -> None:
        """Preempt others if that makes room for a request, and set the timer to try it again."""
        preemptor = model.preemptor
        for victim in preemptor.victims_for(ticket, offered, now):
            self._machine.preempt(model, victim)
            self._commands.append(Revoke(victim.request.id, victim.attempts[0].id, pause=True))
        due = preemptor.recheck_at(offered, now)
        if last_open(ticket.request, model.pool.ready):
            due = min(due, now + SPARED_RECHECK)
        if model.claims.parked and now < model.recheck_at < due:
            return  # a parked request needs the timer sooner
        if due < math.inf:
            model.recheck_at = due
            self._rechecks.put(model, due)
            if due < self._earliest_timer:
                self._earliest_timer = due

    def _throttles_changed(self, now: float) -> bool:
        return (self._rate_throttle.due <= now and self._load_known) or bool(
            self._concurrency_throttle.changed or self._changed_by_throttles
        )

    def _release_rate_throttled(self, now: float) -> None:
        if not self._load_known:
            return  # nor is it known what is left of the rates
        for ticket, rejection in self._rate_throttle.ready(now):
            model = self._models[ticket.arrival.model]
            if rejection:
                self._end(model, ticket, now)
                self._commands.append(rejection)
            else:
                self._machine.queue_or_throttle(model, ticket, now)
                self._changed_by_throttles[model] = None

    def _rebalance_concurrency(self, now: float) -> None:
        for model in self._machine.rebalance_concurrency(now):
            self._changed_by_throttles[model] = None

    def _run_timers(self, now: float) -> list[ModelQueue]:
        """Run the timers that are due, and return the models that may be able to dispatch now."""
        affected = []
        while self._line_checks and self._line_checks.first_key() <= now:
            model = self._line_checks.first()
            affected.append(model)
            self._line_checks.discard(model)
            for ticket in self._machine.admit_sessions(model, now):
                self._check_expiry(model, ticket, now)
            if model.residency.waiting:
                self._line_checks.put(model, now + CHECK_INTERVAL)
        while self._expiries and self._expiries.first_key() <= now:
            ticket = self._expiries.first()
            model = self._models[ticket.arrival.model]
            affected.append(model)
            self._check_expiry(model, ticket, now)
        while self._rechecks and self._rechecks.first_key() <= now:
            model = self._rechecks.first()
            affected.append(model)
            self._rechecks.discard(model)
        self._earliest_timer = self.next_timer
        return affected

    # Rejecting and ending.

    def _check_expiry(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        """Reject a waiting request whose time is up, or else set its timer."""
        if ticket.expires <= now:
            model.grant_grace(ticket, now)
        shed_at = model.shed_at(ticket, now) if ticket.sheds else math.inf
        expires_at = model.expires_at(ticket)
        if expires_at <= now:
            expired = Outcome.PAUSE_EXPIRED if ticket.was_paused else Outcome.TTL_EXPIRED
            self._reject_by_rule(model, ticket, expired, now)
        elif shed_at <= now:
            self._reject_by_rule(model, ticket, Outcome.SHED, now)
        elif (due := min(expires_at, shed_at)) < math.inf:
            self._expiries.put(ticket, due)
            if due < self._earliest_timer:
                self._earliest_timer = due
        else:
            self._expiries.discard(ticket)

    def _enforce_capacity(self, model: ModelQueue, newcomer: Ticket, now: float) -> None:
        """Count a new request against the queues' capacity, and reject what no longer fits."""
        model.queues.count(newcomer)
        for ticket in model.queues.make_room(newcomer):
            own = ticket.exceeded and ticket.exceeded.key.endswith(PER_FLOW)
            outcome = Outcome.FLOW_LIMIT if own else Outcome.SATURATED
            self._reject_by_rule(model, ticket, outcome, now)

    def _wait_for_grant(
        self, model: ModelQueue, ticket: Ticket, charge: QuotaCharge, now: float
    ) -> None:
        """Throttle a request while others hold its budget, or reject it if they have spent it."""
        if rejection := charge.spent_budget(now):
            self._end(model, ticket, now)
            self._commands.append(rejection)
        else:
            charge.wants_grant = True
            self._machine.throttle_by_rate(model, ticket, now)

    def _reject_by_rule(
        self, model: ModelQueue, ticket: Ticket, outcome: Outcome, now: float
    ) -> None:
        """Reject a request for a TTL or a capacity. If no replica suits it, it is told that."""
        told = outcome if model.pool.able(ticket) else Outcome.NO_ENDPOINTS
        rule = model.rule_behind(ticket, outcome)
        if rule == Rule("model", "fallbacks", "cold"):
            model.meter.left_while_cold(ticket, now)
        self._reject(model, ticket, told, now, rule)

    def _reject(
        self,
        model: ModelQueue,
        ticket: Ticket,
        outcome: Outcome,
        now: float,
        rule: Rule | None = None,
    ) -> None:
        if outcome is Outcome.NO_ENDPOINTS:
            wait = NO_REPLICA_RETRY_AFTER
            detail = model.outlook.why
        else:
            wait = model.retry_after(ticket, now)
            detail = THROTTLED_DETAIL if ticket.throttled else ""
        self._end(model, ticket, now)
        allowances = ticket.charge.allowances(now) if ticket.charge else None
        self._commands.append(Reject(ticket.request.id, outcome, wait, detail, allowances, rule))

    def _end(
        self,
        model: ModelQueue,
        ticket: Ticket,
        now: float,
        billed: tuple[int, int] | None = None,
        cached_tokens: int = 0,
    ) -> None:
        if not ticket.attempts:
            self._expiries.discard(ticket)
            if model.claims.parked:  # others may have been waiting behind it
                self._changed_by_throttles[model] = None
        self._machine.end(model, ticket, billed, now, cached_tokens)
        if self._explains:
            self._ended_spans[ticket.request.id] = ticket.spans
        if model.removed:
            self._drop_if_empty(model)

    def _drop_if_empty(self, model: ModelQueue) -> None:
        if not model.tickets:
            del self._models[model.name]
            self._rechecks.discard(model)


_HANDLERS: dict[type[events.Event], Callable[[FlowCore, Any, float], None]] = {
    events.Arrival: FlowCore._on_arrival,
    events.RecoveredRequest: FlowCore._on_recovered,
    events.Prefilled: FlowCore._on_prefilled,
    events.Progressed: FlowCore._on_progressed,
    events.AttemptFailed: FlowCore._on_attempt_failed,
    events.Paused: FlowCore._on_paused,
    events.PauseDeclined: FlowCore._on_pause_declined,
    events.Finished: FlowCore._on_finished,
    events.Configured: FlowCore._on_configured,
    events.LimitsChanged: FlowCore._on_limits_changed,
    events.DateSeen: FlowCore._on_date_seen,
    events.SpendingSeen: FlowCore._on_spending_seen,
    events.UsedElsewhere: FlowCore._on_used_elsewhere,
    events.HistorySeen: FlowCore._on_history_seen,
    events.ReplicasChanged: FlowCore._on_replicas_changed,
    events.OutlookChanged: FlowCore._on_outlook_changed,
    events.ReplicaLost: FlowCore._on_replica_lost,
    events.MetricsSeen: FlowCore._on_metrics_seen,
    events.EngineReported: FlowCore._on_engine_reported,
    events.LoadUnknown: FlowCore._on_load_unknown,
    events.LoadKnown: FlowCore._on_load_known,
    events.TimerDue: FlowCore._on_timer_due,
}
