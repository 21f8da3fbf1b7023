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

from collections.abc import Iterable, Mapping

from policies import Reading
from router.flow.adoption import readmit, resume
from router.flow.config import PoolSettings, TenantLimits
from router.flow.dispatcher import ENGINE_START, Dispatcher
from router.flow.events import (
    Arrival,
    Command,
    Endpoint,
    Outcome,
    Outlook,
    RecoveredRequest,
    Reject,
    Revoke,
    Spent,
    WaitSpan,
)
from router.flow.model_queue import ModelQueue, note_cold_start
from router.flow.quotas import Account, Accounts, Period
from router.flow.replica_load import ReplicaLoad
from router.flow.ticket import Ticket
from router.flow.traffic import Traffic

__all__ = ["FlowCore", "ModelQueue"]


class FlowCore:
    def __init__(self) -> None:
        self._dispatcher = Dispatcher()
        self.models, self.lines = self._dispatcher.models, self._dispatcher.lines
        self.accounts = Accounts()
        self._tickets = self._dispatcher.tickets
        self._limits: Mapping[str, TenantLimits] = {}

    @property
    def next_timer(self) -> float:
        """When `timer_due` should next be called."""
        return self._dispatcher.next_timer

    def keep_legs(self) -> dict[int, list[WaitSpan]]:
        """From now on, each request that ends leaves its legs here, for the caller to take."""
        self._dispatcher.ended = {}
        return self._dispatcher.ended

    def replica(self, name: str, endpoint: str) -> ReplicaLoad | None:
        model = self.models.get(name)
        return model.pool.replicas.get(endpoint) if model else None

    def open_ticket(self, request: int, now: float) -> Ticket | None:
        """With its legs brought up to date."""
        if ticket := self._tickets.get(request):
            self.models[ticket.arrival.model].waits.catch_up(ticket, now)
        return ticket

    def held(self, account: Account) -> int:
        """Requests that wait on their tenant's own limits."""
        return self.lines.held(account) + self._dispatcher.deferred.held(account)

    def configure(
        self, pools: Mapping[str, PoolSettings], weights: Mapping[str, float], now: float
    ) -> list[Command]:
        """Requests keep their place, unless their model is gone. Then only the running go on."""
        for name, settings in pools.items():
            if model := self.models.get(name):
                model.configure(settings, weights, now)
            else:
                self.models[name] = ModelQueue(name, settings, weights, self.lines)
        for name in self.models.keys() - pools.keys():
            self._dispatcher.remove_model(self.models[name], now)
        return self._dispatcher.settle(now, *self.models.values())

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
        return self._dispatcher.settle(now, *self.models.values())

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
                self._dispatcher.commands.append(Revoke(attempt.request.id, answer.id))
        return self._dispatcher.settle(now)

    def metrics_seen(
        self, name: str, endpoint: str, reading: Reading | None, now: float
    ) -> list[Command]:
        """A failed reading is an event too: the last one may have gone stale since."""
        if not (replica := self.replica(name, endpoint)):
            return []
        if reading:
            self.models[name].pool.observe(replica, reading)
        return self._dispatcher.settle(now, self.models[name])

    def timer_due(self, now: float) -> list[Command]:
        return self._dispatcher.settle(now)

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
            self._dispatcher.try_limited(model, ticket, claim, now)
        else:
            model.offer(ticket, now)
            self._dispatcher.advance_if_changed(model, now)
        if not ticket.attempts and arrival.id in model.tickets:
            self._dispatcher.review(model, ticket, now)
            if not arrival.waits_for_room and arrival.id in model.tickets:
                self._dispatcher.enforce_bounds(model, ticket, now)
            if self._dispatcher.commands:
                self._dispatcher.advance_if_changed(model, now)
        return self._dispatcher.take_commands()

    def hold_dispatch(self) -> None:
        """Until every `adopt` is in, the ledger shows room that is taken. TTLs still run."""
        self._dispatcher.holding = True

    def resume_dispatch(self, now: float) -> list[Command]:
        self._dispatcher.holding = False
        return self._dispatcher.settle(now, *self.models.values())

    def adopt(self, survivor: RecoveredRequest, now: float) -> tuple[int | None, list[Command]]:
        """Also gives the attempt that a `Revoke` would name, if the request is running.

        It replaces any request of the same id. If its model is gone, one that runs is left to
        finish unseen.
        """
        arrival = survivor.arrival
        if known := self._tickets.get(arrival.id):
            self._dispatcher.forget(self.models[known.arrival.model], known, now, billed=(0, 0))
        model = self.models.get(arrival.model)
        if not model or model.removed:
            if not survivor.answer:
                self._dispatcher.commands.append(
                    Reject(arrival.id, Outcome.NO_ENDPOINTS, ENGINE_START)
                )
            return None, self._dispatcher.settle(now)
        ticket = self._readmit(model, survivor, now)
        if not survivor.answer:
            self._dispatcher.review(model, ticket, now)
        return ticket.attempts[0].id if ticket.attempts else None, self._dispatcher.settle(
            now, model
        )

    def progress(
        self, request: int, input_tokens: int, output_tokens: int, now: float
    ) -> list[Command]:
        """The request's totals so far. Its first token also shows that any prefill was taken."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model, first = self.models[ticket.arrival.model], not ticket.attempts[0].answering
        model.record(ticket, input_tokens, output_tokens, now)
        if len(ticket.attempts) > 1 and first:
            model.pool.release(ticket.attempts.pop(), now)
        if not first and model.still_blocked():
            return []  # a later token frees nothing, though its cost can change whose turn it is
        return self._dispatcher.settle(now, model)

    def prefilled(self, request: int, now: float) -> list[Command]:
        ticket = self._tickets.get(request)
        if not ticket or len(ticket.attempts) < 2:
            return []
        model = self.models[ticket.arrival.model]
        model.pool.free_slot(ticket.attempts[1], now)
        return self._dispatcher.settle(now, model)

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
            self._dispatcher.reject(model, ticket, Outcome.ENGINE_ERROR, now)
        else:
            self._dispatcher.review(model, ticket, now)
        return self._dispatcher.settle(now, model)

    def paused(self, request: int, now: float) -> list[Command]:
        """Its attempt has been aborted. Back to its old place in the queue, to be continued."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model = self.models[ticket.arrival.model]
        ticket.restarts += not ticket.attempts[0].output_tokens
        model.put_back(ticket, now, failed=False)
        if model.removed:
            self._dispatcher.reject(model, ticket, Outcome.NO_ENDPOINTS, now)
        else:
            self._dispatcher.review(model, ticket, now)
        return self._dispatcher.settle(now, model)

    def keep_running(self, request: int, now: float) -> list[Command]:
        """It could not be paused faithfully after all."""
        if not (ticket := self._tickets.get(request)):
            return []
        model, ticket.pinned = self.models[ticket.arrival.model], True
        model.room.pausing.discard(ticket)
        return self._dispatcher.settle(now, model)

    def finish(
        self, request: int, now: float, billed: tuple[int, int] | None = None
    ) -> list[Command]:
        """The request is over, waiting or running: answered, failed or cancelled.

        Its tenant's limits count the input and output that were `billed`, else those last reported.
        """
        if not (ticket := self._tickets.get(request)):
            return []
        model = self.models[ticket.arrival.model]
        self._dispatcher.forget(model, ticket, now, billed)
        return self._dispatcher.settle(now, model)

    def _reclaim(self, model: ModelQueue, ticket: Ticket, now: float) -> None:
        size, weights = ticket.input_tokens, model.token_weights
        if claim := ticket.claim or self.accounts.claim_for(ticket.arrival, size, weights):
            model.reclaim(ticket, claim, self.accounts, now)
            self._dispatcher.deferred.wake(ticket.arrival.tenant)

    def _readmit(self, model: ModelQueue, survivor: RecoveredRequest, now: float) -> Ticket:
        arrival = survivor.arrival
        ticket = self._tickets[arrival.id] = readmit(model, survivor, now)
        if survivor.answer:
            resume(model, ticket, survivor, self._dispatcher.attempt_ids, now)
        elif arrival.waits_for_room and not survivor.paused:
            # It may not have been let in yet, and all such would otherwise come in at once.
            ticket.claim = self.accounts.claim_for(
                arrival, ticket.input_tokens, model.token_weights
            )
            if ticket.claim:
                model.hold(ticket, now)
                self._dispatcher.defer(model, ticket, now)
        self._reclaim(model, ticket, now)
        return ticket

    def _supply_changed(self, model: ModelQueue, now: float) -> list[Command]:
        for ticket in note_cold_start(model, now):
            self._dispatcher.review(model, ticket, now)
        return self._dispatcher.settle(now, model)
