"""Every transition of every request: events in, commands out.

    arrive ──▶ waiting ──Dispatch──▶ running ──finish──▶ ended
                │  ▲                    │
                │  └──────requeue───────┘
                └──Reject, or finish──▶ ended

Each method that returns commands is one event. It takes the time as an argument, applies the event,
dispatches until the pool is blocked, and returns what the caller must now do. Gate, choice and
reservation are one step, so a burst cannot pass before the count moves. Only `finish` and `requeue`
free a running request's place, never a timer or a reading. An event about a request that has ended
is ignored, so a cancel may cross a dispatch or a refusal.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from policies import Reading, Request
from policies.heap import Heap
from router.flow.ledger import Attempt, Replica
from router.flow.messages import (
    Arrival,
    Command,
    Dispatch,
    Endpoint,
    Outcome,
    Reject,
    Reservation,
    Revoke,
)
from router.flow.pool import Pool
from router.flow.queues import Queues
from router.flow.settings import PoolSettings
from router.flow.ticket import Ticket


@dataclass(slots=True)
class Model:
    queues: Queues
    pool: Pool
    tickets: dict[int, Ticket] = field(default_factory=dict)
    # Requests for an adapter that no replica has yet. In the queue they would block the others.
    parked: dict[Ticket, None] = field(default_factory=dict)
    removed: bool = False

    def unpark(self) -> None:
        for ticket in self.parked:
            self.queues.enqueue(ticket)
        self.parked.clear()


class FlowCore:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self._tickets: dict[int, Ticket] = {}
        self._expiries: Heap[Ticket] = Heap()
        self._attempt_ids = itertools.count()
        self._commands: list[Command] = []

    @property
    def next_timer(self) -> float:
        """When `timer_due` should next be called."""
        return float(self._expiries.first_key()) if self._expiries else math.inf

    def replica(self, name: str, endpoint: str) -> Replica | None:
        model = self.models.get(name)
        return model.pool.replicas.get(endpoint) if model else None

    def configure(
        self, pools: Mapping[str, PoolSettings], weights: Mapping[str, float], now: float
    ) -> list[Command]:
        """Requests keep their place, unless their model is gone. Then only the running go on."""
        for name, settings in pools.items():
            if model := self.models.get(name):
                model.unpark()
                model.queues.configure(settings, weights, model.tickets.values())
                model.pool.configure(settings.flow_control)
                model.removed = False
            else:
                self.models[name] = Model(Queues(settings, weights), Pool(settings.flow_control))
        for name in self.models.keys() - pools.keys():
            self._remove_model(name)
        return self._settle(now, *self.models.values())

    def replicas_changed(self, name: str, ready: Iterable[Endpoint], now: float) -> list[Command]:
        model = self.models.get(name)
        if not model or model.removed:
            return []
        model.pool.set_ready(ready)
        model.unpark()
        return self._settle(now, model)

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
        replica.reading = reading or replica.reading
        return self._settle(now, self.models[name])

    def timer_due(self, now: float) -> list[Command]:
        return self._settle(now)

    def arrive(self, arrival: Arrival, now: float) -> list[Command]:
        model = self.models.get(arrival.model)
        if not model or model.removed:
            return [Reject(arrival.id, Outcome.NO_ENDPOINTS)]
        ticket = _issue(arrival, model.queues.band(arrival.priority).rules.ttl, now)
        self._tickets[arrival.id] = model.tickets[arrival.id] = ticket
        self._enqueue(ticket)
        # The bounds are for what must wait, so first see whether it can go at once.
        self._advance(now, model)
        if ticket.bounded and arrival.id in model.tickets and self._enforce_bounds(model, ticket):
            self._advance(now, model)
        return self._take_commands()

    def progress(
        self, request: int, input_tokens: int, output_tokens: int, now: float
    ) -> list[Command]:
        """The answer's totals so far. Its first token also shows that any prefill was taken."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model, answer = self.models[ticket.model], ticket.attempts[0]
        first, blocked = not answer.answering, model.queues.next()
        model.queues.bands[ticket.request.priority].charge(
            ticket, input_tokens - ticket.input_tokens, output_tokens - ticket.output_tokens
        )
        ticket.input_tokens, ticket.output_tokens = input_tokens, output_tokens
        carried = ticket.request.resumed_at
        model.pool.advance(answer, input_tokens + carried, output_tokens - carried, now)
        if not first and model.queues.next() is blocked:
            return []  # a later token frees nothing, though its cost can change whose turn it is
        self._release(ticket, now, keep=1)
        return self._settle(now, model)

    def prefilled(self, request: int, now: float) -> list[Command]:
        ticket = self._tickets.get(request)
        if not ticket or len(ticket.attempts) < 2:
            return []
        prefill = ticket.attempts[1]
        prefill.replica.free_slot(prefill)
        return self._settle(now, self.models[ticket.model])

    def requeue(self, request: int, failed_on: str, now: float) -> list[Command]:
        """Back to its old place in the queue, to run on another replica."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model = self.models[ticket.model]
        ticket.failed_on = failed_on
        self._put_back(ticket, now, paused=ticket.output_tokens > 0)
        # A replica that is still ready has answered with an error, and would only repeat it.
        able = model.pool.able(ticket)
        if model.removed or (able and not model.pool.others(ticket, able)):
            self._reject(ticket, Outcome.ENGINE_ERROR)
        return self._settle(now, model)

    def paused(self, request: int, now: float) -> list[Command]:
        """Its attempt has been aborted. Back to its old place in the queue, to be continued."""
        ticket = self._tickets.get(request)
        if not ticket or not ticket.attempts:
            return []
        model = self.models[ticket.model]
        self._put_back(ticket, now, paused=True)
        if model.removed:
            self._reject(ticket, Outcome.NO_ENDPOINTS)
        return self._settle(now, model)

    def keep_running(self, request: int, now: float) -> list[Command]:
        """It could not be paused faithfully after all."""
        if not (ticket := self._tickets.get(request)):
            return []
        ticket.pinned = True
        return self._settle(now, self.models[ticket.model])

    def finish(self, request: int, now: float) -> list[Command]:
        """The request is over, waiting or running: answered, failed or cancelled."""
        if not (ticket := self._tickets.get(request)):
            return []
        model = self.models[ticket.model]
        if ticket.attempts:
            self._stop(ticket, now)
        self._forget(ticket)
        return self._settle(now, model)

    def _remove_model(self, name: str) -> None:
        model = self.models[name]
        for ticket in [ticket for ticket in model.tickets.values() if not ticket.attempts]:
            self._reject(ticket, Outcome.NO_ENDPOINTS)
        model.removed = True
        model.pool.set_ready(())
        self._drop_if_drained(name)

    def _drop_if_drained(self, name: str) -> None:
        if self.models[name].removed and not self.models[name].tickets:
            del self.models[name]

    def _settle(self, now: float, *models: Model) -> list[Command]:
        self._advance(now, *models)
        return self._take_commands()

    def _take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def _advance(self, now: float, *models: Model) -> None:
        unblocked = {id(model): model for model in models}
        while self.next_timer <= now:
            ticket = self._expiries.first()
            unblocked[id(self.models[ticket.model])] = self.models[ticket.model]
            self._refuse(ticket, Outcome.PAUSE_EXPIRED if ticket.paused else Outcome.TTL_EXPIRED)
        for model in unblocked.values():
            while model.pool.ready and self._dispatch_next(model, now):
                pass

    def _dispatch_next(self, model: Model, now: float) -> bool:
        """Nothing passes a request that does not fit, or large ones would starve."""
        if not (ticket := model.queues.next()):
            return False
        able = model.pool.able(ticket)
        if not able and (ticket.adapter or ticket.weights is not None):
            model.queues.park(ticket)
            model.parked[ticket] = None
            return True
        if not able or not (replicas := model.pool.place(ticket, able, now)):
            return False
        self._expiries.discard(ticket)
        model.queues.start(ticket)
        request = ticket.request
        if request.resumed_at:  # it has paid for all that this attempt reads
            model.queues.bands[request.priority].charge(ticket, -request.input_tokens, 0)
        for replica in replicas:
            attempt = Attempt(next(self._attempt_ids), request, replica, now, request.input_tokens)
            ticket.attempts.append(attempt)
            model.pool.reserve(attempt)
        reserved = (Reservation(a.id, a.replica.endpoint.id) for a in ticket.attempts)
        self._commands.append(Dispatch(request.id, *reserved))
        return True

    def _enforce_bounds(self, model: Model, newcomer: Ticket) -> bool:
        if model.queues.overflows_flow(newcomer):
            self._refuse(newcomer, Outcome.FLOW_LIMIT)
            return True
        displaced = model.queues.make_room(newcomer)
        for ticket in displaced:
            self._refuse(ticket, Outcome.SATURATED)
        return bool(displaced)

    def _enqueue(self, ticket: Ticket) -> None:
        self.models[ticket.model].queues.enqueue(ticket)
        if ticket.expires < math.inf:
            self._expiries.put(ticket, ticket.expires)

    def _put_back(self, ticket: Ticket, now: float, paused: bool) -> None:
        queues, answer = self.models[ticket.model].queues, ticket.attempts[0]
        if ticket.output_tokens:
            ticket.weights = answer.replica.endpoint.weights
        else:  # it has had nothing, and the next dispatch charges the input again
            queues.bands[ticket.request.priority].charge(ticket, -ticket.input_tokens, 0)
        self._stop(ticket, now)
        ticket.fold_output_into_prompt()
        ticket.paused |= paused
        ticket.expires += now - answer.sent_at  # the TTL limits waiting, and it was not waiting
        if ticket.paused and ticket.expires < math.inf:
            ticket.expires = now + queues.max_pause
        self._enqueue(ticket)

    def _stop(self, ticket: Ticket, now: float) -> None:
        self._release(ticket, now, keep=0)
        self.models[ticket.model].queues.stop(ticket)

    def _release(self, ticket: Ticket, now: float, keep: int) -> None:
        while len(ticket.attempts) > keep:
            self.models[ticket.model].pool.release(ticket.attempts.pop(), now)

    def _refuse(self, ticket: Ticket, outcome: Outcome) -> None:
        """With no replica to wait for, that is the cause, whichever limit it ran into."""
        able = self.models[ticket.model].pool.able(ticket)
        self._reject(ticket, outcome if able else Outcome.NO_ENDPOINTS)

    def _reject(self, ticket: Ticket, outcome: Outcome) -> None:
        self._forget(ticket)
        self._commands.append(Reject(ticket.request.id, outcome))

    def _forget(self, ticket: Ticket) -> None:
        model = self.models[ticket.model]
        model.queues.remove(ticket)
        model.parked.pop(ticket, None)
        self._expiries.discard(ticket)
        del self._tickets[ticket.request.id], model.tickets[ticket.request.id]
        self._drop_if_drained(ticket.model)


def _issue(arrival: Arrival, band_ttl: float, now: float) -> Ticket:
    ttl = arrival.ttl or band_ttl
    request = Request(
        id=arrival.id,
        tenant=arrival.tenant,
        priority=arrival.priority,
        arrival=now,
        deadline=now + (arrival.ttft or ttl),
        input_tokens=arrival.input_tokens,
        max_output_tokens=arrival.max_output_tokens,
        sequences=arrival.sequences,
        body_bytes=arrival.body_bytes,
        streamed=arrival.streamed,
        adapter=arrival.adapter,
        prefix_hashes=arrival.prefix_hashes,
        prefix_block_tokens=arrival.prefix_block_tokens,
    )
    ticket = Ticket(request, arrival.model, arrival.adapter, now + ttl, not arrival.waits_for_room)
    ticket.resumable, ticket.input_tokens = arrival.resumable, arrival.input_tokens
    return ticket
