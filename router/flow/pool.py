"""One model's replicas: which of them may take a request, and which one does.

The choice narrows in four steps. Of the replicas that are `ready`, some are `able` to serve the
request. The gate (the saturation controller) says which of those have room, and the picker chooses
one of them.
"""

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

# In a larger pool the gate is first asked only about the picker's shortlist, which gives the same
# choice for less CPU. `sluice explain` then counts only the shortlist as `withRoom`.
SMALL_POOL = 5


class Pool:
    """One model's replicas, and the gate and the picker, which it tells of each change in load."""

    def __init__(self, control: FlowControl, faults: Faults) -> None:
        self.replicas: dict[str, ReplicaLoad] = {}  # by id: the ready, and any still busy
        self.ready: list[ReplicaLoad] = []
        self._split = False  # whether any ready replica does only prefill or only decode
        self.sessions_wait = False  # whether any waits for a place in a replica's cache
        self._faults = faults
        self._gate = guarded(control.saturation_controller, faults)
        self._picker = guarded(control.replica_picker, faults)
        self._picker_name = control.replica_picker.plugin_ref
        self._gate_state = self._gate.new_state()
        self._picker_state = self._picker.new_state()

    def configure(self, control: FlowControl) -> None:
        """Switch to the config's gate and picker. One that has not changed keeps its state."""
        gate = guarded(control.saturation_controller, self._faults)
        if gate != self._gate:
            self._gate = gate
            self._gate_state = self._new_state(gate)
        picker = guarded(control.replica_picker, self._faults)
        if picker != self._picker:
            self._picker = picker
            self._picker_state = self._new_state(picker)
        self._picker_name = control.replica_picker.plugin_ref

    @property
    def admits_by_session(self) -> bool:
        """Whether the gate asks for that. A split model's contexts are not followed."""
        return self._gate.admits_by_session and not self._split

    def set_ready(self, endpoints: Iterable[Endpoint]) -> None:
        """Set the replicas that take new requests. Any other is forgotten once it is found idle."""
        known = self.replicas
        self.ready = []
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
        """Return the ready replicas that serve the model or this adapter, full or not."""
        if not adapter:
            return self._paired(self.ready)
        return self._paired([r for r in self.ready if adapter in r.endpoint.adapters])

    def able(self, ticket: Ticket) -> Sequence[ReplicaLoad]:
        """Return the replicas that suit a request, full or not.

        The one on which it last failed is left out, unless there is no other.
        """
        if not (self._split or ticket.failed_on or ticket.needs_specific_replica):
            return self.ready
        return self._suitable(ticket)

    def others(self, ticket: Ticket, among: Sequence[ReplicaLoad]) -> Sequence[ReplicaLoad]:
        """Return these replicas without the one on which the request last failed."""
        return self._paired([r for r in among if r.endpoint.id != ticket.failed_on])

    def with_room(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> Sequence[ReplicaLoad]:
        """Return the replicas that are under the ceiling, and that the gate allows the request."""
        if ceiling < 1:
            able = self._under_ceiling(ceiling, able, now)
        if not able:
            return ()
        permitted: Any = self._gate.should_dispatch(self._gate_state, ticket.request, able, now)
        with_room: Sequence[ReplicaLoad] = self._paired(permitted) if self._split else permitted
        return with_room

    def choose_replicas(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> list[ReplicaLoad]:
        """Return the replica that answers, then any prefill replica; or none if all are full."""
        with_room: Sequence[ReplicaLoad] = ()
        # A request that has waited is likely to find most replicas full, so it gets no shortcut.
        if len(able) > SMALL_POOL and not self._split and ticket.request.arrival >= now:
            with_room = self._shortlist_with_room(ticket, able, ceiling, now)
        with_room = with_room or self.with_room(ticket, able, ceiling, now)
        if not with_room:
            return []
        if self._split:
            return self._pick_pair(ticket, able, with_room)
        return [self._pick_answer(ticket, self.ready, able, with_room)]

    def recheck_after(self, able: Sequence[ReplicaLoad], now: float) -> float:
        """Return the seconds after which the gate may open with no other event."""
        return self._gate.recheck_after(self._gate_state, able, now)

    def observe(self, replica: ReplicaLoad, reading: Reading) -> None:
        """Take in a new reading of a replica's metrics."""
        replica.observe(reading)
        self._gate.on_reading(self._gate_state, replica)
        self._picker.on_reading(self._picker_state, replica)

    def reserve(
        self, replica: ReplicaLoad, attempt_id: int, request: Request, now: float
    ) -> AttemptLoad:
        """Count a new attempt in a replica's load."""
        attempt = replica.reserve(attempt_id, request, now)
        self._gate.on_dispatched(self._gate_state, attempt)
        self._picker.on_dispatched(self._picker_state, attempt)
        return attempt

    def replica_for(self, endpoint: Endpoint) -> ReplicaLoad:
        """Return an endpoint's load. A new one gets no requests until `set_ready` names it."""
        return self.replicas.setdefault(endpoint.id, ReplicaLoad(endpoint))

    def adopt(
        self, replica: ReplicaLoad, attempt_id: int, request: Request, written: int, now: float
    ) -> AttemptLoad:
        """Count an attempt that an earlier Router started, and that has `written` tokens so far.

        The policies hear of it with those tokens in place, so they draw no conclusion about speed.
        """
        attempt = replica.reserve(attempt_id, request, now)
        if written:
            replica.advance(attempt, request.input_tokens, written)
        self._gate.on_dispatched(self._gate_state, attempt)
        self._picker.on_dispatched(self._picker_state, attempt)
        return attempt

    def advance(
        self, attempt: AttemptLoad, input_tokens: int, output_tokens: int, now: float
    ) -> None:
        """Count an attempt's new token totals."""
        attempt.replica.advance(attempt, input_tokens, output_tokens)
        self._gate.on_tokens(self._gate_state, attempt, now)
        self._picker.on_tokens(self._picker_state, attempt, now)

    def free_slot(self, attempt: AttemptLoad, now: float) -> None:
        """Free the slot of a finished prefill, which holds its tokens until it is released."""
        self.advance(attempt, attempt.input_tokens, attempt.output_tokens, now)
        attempt.replica.free_slot(attempt)

    def release(self, attempt: AttemptLoad, now: float) -> None:
        """Take an attempt that has ended out of its replica's load."""
        attempt.replica.release(attempt)
        self._gate.on_finished(self._gate_state, attempt, now)
        self._picker.on_finished(self._picker_state, attempt, now)

    def saturation(self, now: float) -> float:
        """Return the mean saturation of the ready replicas. A pool with none is full."""
        each = [self._gate.saturation(self._gate_state, replica, now) for replica in self.ready]
        return sum(each) / len(each) if each else 1.0

    def pressures(
        self, replica: ReplicaLoad, waiting: Request | None, now: float
    ) -> dict[str, float]:
        """Return how much of each resource the gate finds in use on a replica, where 1 is all."""
        return self._gate.pressures(self._gate_state, replica, waiting, now)

    def fullness(
        self, replicas: Sequence[ReplicaLoad], blocked: Ticket | None, now: float
    ) -> float:
        """Return these replicas' mean saturation, or 1 if they keep anything waiting."""
        gate = self._gate
        state = self._gate_state
        if self.sessions_wait or (
            blocked and not gate.should_dispatch(state, blocked.request, replicas, now)
        ):
            return 1.0
        return sum(min(gate.saturation(state, r, now), 1.0) for r in replicas) / len(replicas)

    def _pick_pair(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], with_room: Sequence[ReplicaLoad]
    ) -> list[ReplicaLoad]:
        """Pick the replica that answers and, if it only decodes, a prefill replica in its group."""
        answer = self._pick_answer(ticket, *map(_answering, (self.ready, able, with_room)))
        if answer.endpoint.stage == "whole":
            return [answer]
        partner = ("prefill", answer.endpoint.group)
        prefills = [r for r in with_room if (r.endpoint.stage, r.endpoint.group) == partner]
        prefill = self._pick(ticket, prefills)
        ticket.spans[-1].prefill = prefill.name
        return [answer, prefill]

    def _suitable(self, ticket: Ticket) -> Sequence[ReplicaLoad]:
        serving = self.serving(ticket.request.adapter)
        if ticket.weights_id is not None:
            if (adapter := ticket.request.adapter) and (version := ticket.adapter_version):
                serving = [r for r in serving if version in r.endpoint.versions_of(adapter)]
            serving = self._paired(
                [r for r in serving if r.endpoint.weights_id == ticket.weights_id]
            )
        if pinned_to := ticket.arrival.endpoint:
            serving = self._paired(
                [r for r in serving if r.id == pinned_to or r.stage == "prefill"]
            )
        return (self.others(ticket, serving) or serving) if ticket.failed_on else serving

    def _under_ceiling(
        self, ceiling: float, able: Sequence[ReplicaLoad], now: float
    ) -> Sequence[ReplicaLoad]:
        """Return the replicas whose saturation is under a ceiling. An idle one always is."""
        gate = self._gate
        state = self._gate_state
        return [r for r in able if not r.in_flight or gate.saturation(state, r, now) < ceiling]

    def _shortlist_with_room(
        self, ticket: Ticket, able: Sequence[ReplicaLoad], ceiling: float, now: float
    ) -> Sequence[ReplicaLoad]:
        """Return those on the picker's shortlist that have room, if that leaves it a choice."""
        shortlist: Any = self._picker.shortlist(self._picker_state, ticket.request, able)
        with_room = (
            self.with_room(ticket, shortlist, ceiling, now) if len(shortlist) < len(able) else ()
        )
        return with_room if len(with_room) > 1 else ()

    def _pick_answer(
        self,
        ticket: Ticket,
        ready: Sequence[ReplicaLoad],
        able: Sequence[ReplicaLoad],
        with_room: Sequence[ReplicaLoad],
    ) -> ReplicaLoad:
        """Pick the replica that answers, and record the choice for `sluice explain`."""
        chosen = self._pick(ticket, with_room)
        span = ticket.spans[-1]
        request = ticket.request
        span.replica = chosen.name
        span.picker = self._picker_name
        span.in_flight = chosen.in_flight
        span.choices = len(ready), len(able), len(with_room)
        cached = chosen.cached_tokens(request) if request.prefix_hashes else 0
        if cached:
            span.cached_tokens = cached
            span.most_cached = _has_most_cached(chosen, cached, with_room, request)
        return chosen

    def _pick(self, ticket: Ticket, replicas: Sequence[ReplicaLoad]) -> ReplicaLoad:
        return cast("ReplicaLoad", self._picker.pick(self._picker_state, ticket.request, replicas))

    def _paired(self, replicas: Sequence[ReplicaLoad]) -> Sequence[ReplicaLoad]:
        """Leave out each prefill or decode replica that has no partner among these."""
        return paired(replicas) if self._split else replicas

    def _new_state(self, policy: PoolPolicy) -> Any:
        """Return a state for a new policy, which has been told of the present load and readings."""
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
