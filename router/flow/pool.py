"""One model's replicas: which of them may take a request, and which does."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from policies import Reading, Request
from policies.faults import Faults
from policies.guards import guarded
from policies.interfaces import PoolPolicy
from policies.views import paired
from router.flow.config import FlowControl
from router.flow.events import Endpoint
from router.flow.replica_load import AttemptLoad, ReplicaLoad
from router.flow.ticket import Ticket

SMALL_POOL = 5


class Pool:
    def __init__(self, control: FlowControl, faults: Faults) -> None:
        self.replicas: dict[str, ReplicaLoad] = {}  # the ready ones, and any that are still busy
        self.ready: list[ReplicaLoad] = []
        self._split = False
        self._faults = faults
        self._gate = guarded(control.saturation_controller, faults)
        self._picker = guarded(control.replica_picker, faults)
        self._picker_name = control.replica_picker.plugin_ref
        self._gate_state = self._gate.new_state()
        self._picker_state = self._picker.new_state()

    def configure(self, control: FlowControl) -> None:
        if (gate := guarded(control.saturation_controller, self._faults)) != self._gate:
            self._gate, self._gate_state = gate, self._introduce(gate)
        if (picker := guarded(control.replica_picker, self._faults)) != self._picker:
            self._picker, self._picker_state = picker, self._introduce(picker)
        self._picker_name = control.replica_picker.plugin_ref

    def set_ready(self, endpoints: Iterable[Endpoint]) -> None:
        """A replica that is left out gets nothing new, and keeps its books until it is idle."""
        known, self.ready = self.replicas, []
        self.replicas = {key: replica for key, replica in known.items() if replica.busy}
        for endpoint in endpoints:
            replica = self.replicas[endpoint.id] = known.get(endpoint.id) or ReplicaLoad(endpoint)
            replica.describe(endpoint)
            self.ready.append(replica)
        for key in known.keys() - self.replicas.keys():
            self._gate.on_replica_gone(self._gate_state, known[key])
            self._picker.on_replica_gone(self._picker_state, known[key])
        self._split = any(replica.endpoint.stage != "whole" for replica in self.ready)

    def serving(self, adapter: str | None) -> Sequence[ReplicaLoad]:
        """The ready replicas that could answer for the model or this adapter, full or not."""
        if not adapter:
            return self._paired(self.ready)
        return self._paired([r for r in self.ready if adapter in r.endpoint.adapters])

    def able(self, ticket: Ticket) -> Sequence[ReplicaLoad]:
        """Those that the request may use: not the one it failed on, unless there is no other."""
        if not (self._split or ticket.failed_on or ticket.needs_specific_replica):
            return self.ready
        return self._suiting(ticket)

    def others(self, ticket: Ticket, among: Sequence[ReplicaLoad]) -> Sequence[ReplicaLoad]:
        return self._paired([r for r in among if r.endpoint.id != ticket.failed_on])

    def with_room(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> Sequence[ReplicaLoad]:
        if not (able := self._under(ceiling, able, now) if ceiling < 1 else able):
            return ()
        permitted: Any = self._gate.should_dispatch(self._gate_state, ticket.request, able, now)
        with_room: Sequence[ReplicaLoad] = self._paired(permitted) if self._split else permitted
        return with_room

    def place(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> list[ReplicaLoad]:
        """The replica that answers, then its prefill if it needs one; nothing if all are full."""
        # One that has waited is likely to find most replicas full, so gets no short cut.
        new = ticket.request.arrival >= now
        best = self._best_with_room(ticket, able, ceiling, now) if new else ()
        if not (with_room := best or self.with_room(ticket, able, ceiling, now)):
            return []
        if self._split:
            return self._pick_pair(ticket, able, with_room)
        return [self._pick_answer(ticket, self.ready, able, with_room)]

    def recheck_after(self, able: Sequence[ReplicaLoad], now: float) -> float:
        return self._gate.recheck_after(self._gate_state, able, now)

    def observe(self, replica: ReplicaLoad, reading: Reading) -> None:
        replica.observe(reading)
        self._gate.on_reading(self._gate_state, replica)
        self._picker.on_reading(self._picker_state, replica)

    def reserve(
        self, replica: ReplicaLoad, attempt_id: int, request: Request, now: float
    ) -> AttemptLoad:
        attempt = replica.reserve(attempt_id, request, now)
        self._gate.on_dispatched(self._gate_state, attempt)
        self._picker.on_dispatched(self._picker_state, attempt)
        return attempt

    def replica_for(self, endpoint: Endpoint) -> ReplicaLoad:
        """It has books, but is offered nothing until it is named as ready."""
        return self.replicas.setdefault(endpoint.id, ReplicaLoad(endpoint))

    def adopt(
        self, replica: ReplicaLoad, attempt_id: int, request: Request, written: int, now: float
    ) -> AttemptLoad:
        """The policies meet it as it is, so its tokens so far teach them nothing about speed."""
        attempt = replica.reserve(attempt_id, request, now)
        if written:
            replica.advance(attempt, request.input_tokens, written)
        self._gate.on_dispatched(self._gate_state, attempt)
        self._picker.on_dispatched(self._picker_state, attempt)
        return attempt

    def advance(
        self, attempt: AttemptLoad, input_tokens: int, output_tokens: int, now: float
    ) -> None:
        attempt.replica.advance(attempt, input_tokens, output_tokens)
        self._gate.on_tokens(self._gate_state, attempt, now)
        self._picker.on_tokens(self._picker_state, attempt, now)

    def free_slot(self, attempt: AttemptLoad, now: float) -> None:
        self.advance(attempt, attempt.input_tokens, attempt.output_tokens, now)
        attempt.replica.free_slot(attempt)

    def release(self, attempt: AttemptLoad, now: float) -> None:
        attempt.replica.release(attempt)
        self._gate.on_finished(self._gate_state, attempt, now)
        self._picker.on_finished(self._picker_state, attempt, now)

    def saturation(self, now: float) -> float:
        """The mean over the ready replicas. A pool with none is full."""
        each = [self._gate.saturation(self._gate_state, replica, now) for replica in self.ready]
        return sum(each) / len(each) if each else 1.0

    def pressures(
        self, replica: ReplicaLoad, waiting: Request | None, now: float
    ) -> dict[str, float]:
        return self._gate.pressures(self._gate_state, replica, waiting, now)

    def fullness(
        self, replicas: Sequence[ReplicaLoad], blocked: Ticket | None, now: float
    ) -> float:
        """Their mean saturation; but they are full if none would take the request that is next."""
        gate, state = self._gate, self._gate_state
        if blocked and not gate.should_dispatch(state, blocked.request, replicas, now):
            return 1.0
        return sum(min(gate.saturation(state, r, now), 1.0) for r in replicas) / len(replicas)

    def _pick_pair(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], with_room: Sequence[ReplicaLoad]
    ) -> list[ReplicaLoad]:
        answer = self._pick_answer(ticket, *map(_answering, (self.ready, able, with_room)))
        if answer.endpoint.stage == "whole":
            return [answer]
        partner = ("prefill", answer.endpoint.group)
        prefills = [r for r in with_room if (r.endpoint.stage, r.endpoint.group) == partner]
        prefill = self._pick(ticket, prefills)
        ticket.spans[-1].prefill = prefill.name
        return [answer, prefill]

    def _suiting(self, ticket: Ticket) -> Sequence[ReplicaLoad]:
        serving = self.serving(ticket.request.adapter)
        if ticket.weights_id is not None:
            serving = self._paired([r for r in serving if r.endpoint.weights == ticket.weights_id])
        if only := ticket.arrival.endpoint:
            serving = self._paired([r for r in serving if r.id == only or r.stage == "prefill"])
        return (self.others(ticket, serving) or serving) if ticket.failed_on else serving

    def _under(
        self, ceiling: float, able: Sequence[ReplicaLoad], now: float
    ) -> Sequence[ReplicaLoad]:
        """An idle replica is under any ceiling."""
        gate, state = self._gate, self._gate_state
        return [r for r in able if not r.in_flight or gate.saturation(state, r, now) < ceiling]

    def _best_with_room(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> Sequence[ReplicaLoad]:
        """Among the picker's favourites, if that leaves it a choice."""
        if len(able) <= SMALL_POOL or self._split:
            return ()
        best: Any = self._picker.shortlist(self._picker_state, ticket.request, able)
        with_room = self.with_room(ticket, best, ceiling, now) if len(best) < len(able) else ()
        return with_room if len(with_room) > 1 else ()

    def _pick_answer(
        self,
        ticket: Ticket,
        ready: Sequence[ReplicaLoad],
        able: Sequence[ReplicaLoad],
        with_room: Sequence[ReplicaLoad],
    ) -> ReplicaLoad:
        """Also writes in the ticket's leg what there was to choose from."""
        chosen, leg, request = self._pick(ticket, with_room), ticket.spans[-1], ticket.request
        leg.replica, leg.picker, leg.in_flight = chosen.name, self._picker_name, chosen.in_flight
        leg.choices = len(ready), len(able), len(with_room)
        if request.prefix_hashes and (cached := chosen.cached_tokens(request)):
            leg.cached_tokens = cached
            leg.most_cached = _has_most_cached(chosen, cached, with_room, request)
        return chosen

    def _pick(self, ticket: Ticket, replicas: Sequence[ReplicaLoad]) -> ReplicaLoad:
        return cast("ReplicaLoad", self._picker.pick(self._picker_state, ticket.request, replicas))

    def _paired(self, replicas: Sequence[ReplicaLoad]) -> Sequence[ReplicaLoad]:
        return paired(replicas) if self._split else replicas

    def _introduce(self, policy: PoolPolicy) -> Any:
        state = policy.new_state()
        for replica in self.replicas.values():
            for attempt in replica.attempts:
                policy.on_dispatched(state, attempt)
            if replica.reading:
                policy.on_reading(state, replica)
        return state


def _has_most_cached(
    chosen: ReplicaLoad, cached: int, among: Sequence[ReplicaLoad], request: Request
) -> bool:
    return all(r is chosen or r.cached_tokens(request) < cached for r in among)


def _answering(replicas: Sequence[ReplicaLoad]) -> list[ReplicaLoad]:
    return [replica for replica in replicas if replica.stage != "prefill"]
