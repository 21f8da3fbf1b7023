"""The default gate, which keeps each engine busy without letting a queue form inside it.

A request that waits in the router can still be reordered, or overtaken by a more urgent one. A
request that waits inside an engine cannot. So the gate sends an engine only what it can start. A
fixed number of requests cannot express that, since requests differ a thousandfold in size, and
engines in speed. The gate counts tokens instead, against limits that it learns from each engine.

An idle replica takes any request. A busy one takes a request only if all of these hold:

1. Sequences. It runs fewer sequences than the engine's limit.
2. Prefill. The prompts that have had no first token yet, with this one, are within a cap. The cap
   is enough to keep the engine fed, and no more, because a newcomer must wait behind all of it.
3. Memory. The most KV cache that its requests will hold before they end, with this one, fits.
   Otherwise the engine would preempt requests by itself, with no regard to their priority.
4. Time between tokens. Its streams are no slower than the target, if the config sets one.

An engine with Sluice's scheduler plugin makes room for a higher band, or for a tenant that is owed
service. Such a request is therefore judged only against the work that will not yield to it.

A request may be so large that making room for it would drain every replica.
After a short wait it is sent to wait inside the roomiest engine, and the others go on.

Sessions are admitted whole, before their turns come here; see `router/flow/residency.py`.

This module makes the decision. `engine_estimate` learns the limits.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from policies.averages import TenantAverages
from policies.engine_estimate import EngineEstimate, output_to_come
from policies.interfaces import SaturationController
from policies.settings import TimeLimit
from policies.views import Attempt, Replica, Request

# A request is huge if its prompt, or its expected output, is over this share of the KV cache.
HUGE_SHARE = 0.25
# After this many seconds in the router, a huge request may wait inside an engine.
HUGE_WAIT_SECONDS = 2.0
# While an engine works through its prefill, the gate looks again this often in each latency.
RECHECKS_PER_LATENCY = 4


@dataclass(slots=True)
class TokenBudgetState:
    """What the gate has learned of one model: its engines by replica id, and its answers."""

    engines: defaultdict[str, EngineEstimate] = field(
        default_factory=lambda: defaultdict(EngineEstimate)
    )
    answer_lengths: TenantAverages = field(default_factory=TenantAverages)


class TokenBudget(SaturationController):
    """Admits what will fit in the KV cache, and just enough prefill to keep the engine fed."""

    admits_by_session: ClassVar[bool] = True

    target_time_between_tokens: TimeLimit | None = None
    """A replica whose streams are slower than this takes no more requests."""

    def new_state(self) -> TokenBudgetState:
        return TokenBudgetState()

    def should_dispatch(
        self, state: TokenBudgetState, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        permitted = self._with_room(state, request, replicas, now)
        if request.owed or request.outranks:
            output = output_to_come(state.answer_lengths, request)
            return [
                r
                for r in replicas
                if r in permitted or state.engines[r.id].can_make_room(request, output, r)
            ]
        return permitted

    def _with_room(
        self, state: TokenBudgetState, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        # This is the core's hottest code. It uses loops, as each comprehension would cost a call.
        engines = state.engines
        target_gap = self.target_time_between_tokens
        candidates = []  # the replicas that pass every rule but that of memory
        for r in replicas:
            if r.sequences >= (r.max_sequences or engines[r.id].sequence_limit.of(r, now)):
                continue
            engine = engines[r.id]
            if r.unanswered and not engine.has_prefill_room(request, r, now):
                continue
            if target_gap and engine.slower_than(target_gap):
                continue
            candidates.append(r)
        if not candidates:
            return candidates

        output = request.sequences * output_to_come(state.answer_lengths, request)
        fitting = []
        for r in candidates:
            if engines[r.id].has_memory_for(request, output, r, now):
                fitting.append(r)
        if not fitting and (roomiest := _roomiest_with_plugin(state, candidates, now)):
            return roomiest
        if len(fitting) < len(candidates):
            kv_capacity = engines[candidates[0].id].kv_capacity
            if _is_huge_and_overdue(request, output, kv_capacity, now):
                return fitting + _replicas_to_wait_in(state, replicas, candidates, fitting, now)
        return fitting

    def recheck_after(
        self, state: TokenBudgetState, replicas: Sequence[Replica], now: float
    ) -> float:
        """Return when to look again, since prefill drains and streams speed up with no event."""
        soonest = self.target_time_between_tokens or math.inf
        for replica in replicas:
            if replica.prefill_tokens:
                prefill = state.engines[replica.id].prefill
                if prefill.is_draining(now):
                    soonest = min(soonest, prefill.latency / RECHECKS_PER_LATENCY)
        return soonest

    def saturation(self, state: TokenBudgetState, replica: Replica, now: float) -> float:
        return max(state.engines[replica.id].fullness(replica, now))

    def pressures(
        self, state: TokenBudgetState, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        engine = state.engines[replica.id]
        slots, memory, watched_prefill, unseen_prefill = engine.fullness(replica, now)
        prefill = max(watched_prefill, unseen_prefill)
        if waiting:
            output = waiting.sequences * output_to_come(state.answer_lengths, waiting)
            if not engine.has_memory_for(waiting, output, replica, now):
                memory = max(memory, 1.0)
            if replica.unanswered and not engine.has_prefill_room(waiting, replica, now):
                prefill = max(prefill, 1.0)
        pressures = {"slots": slots, "kv-memory": memory, "prefill": prefill}
        if target_gap := self.target_time_between_tokens:
            pressures["token-gap"] = 1.0 if engine.slower_than(target_gap) else 0.0
        return pressures

    def on_dispatched(self, state: TokenBudgetState, attempt: Attempt) -> None:
        state.engines[attempt.replica.id].on_dispatched(attempt, state.answer_lengths)

    def on_tokens(self, state: TokenBudgetState, attempt: Attempt, now: float) -> None:
        engine = state.engines[attempt.replica.id]
        engine.prefill.on_tokens(attempt, now)
        if self.target_time_between_tokens and attempt.watched and attempt.output_tokens:
            engine.measure_token_gap(attempt, now)

    def on_finished(self, state: TokenBudgetState, attempt: Attempt, now: float) -> None:
        state.engines[attempt.replica.id].on_finished(attempt)
        if attempt.output_tokens > 0 and not attempt.interrupted:
            request = attempt.request
            written = attempt.output_tokens / (request.sequences or 1)
            state.answer_lengths.add(request.tenant, request.resumed_at + written)

    def on_reading(self, state: TokenBudgetState, replica: Replica) -> None:
        if replica.reading:
            state.engines[replica.id].on_reading(replica, replica.reading, state.answer_lengths)

    def on_replica_gone(self, state: TokenBudgetState, replica: Replica) -> None:
        state.engines.pop(replica.id, None)


def _roomiest_with_plugin(
    state: TokenBudgetState, candidates: list[Replica], now: float
) -> list[Replica]:
    """Return the replica in which a request that fits nowhere should wait, if there is one.

    With a scheduler plugin it holds up nobody who is owed service, and the other replicas need not
    drain for it. Only one such request waits in an engine.
    """
    most_free, roomiest = 0.0, []
    for r in candidates:
        if r.has_plugin and r.stage == "whole":
            free = state.engines[r.id].free_memory(r, now)
            if free > most_free:
                most_free, roomiest = free, [r]
    return roomiest


def _is_huge_and_overdue(request: Request, output: float, kv_capacity: float, now: float) -> bool:
    size = max(request.input_tokens, output)
    return size > HUGE_SHARE * kv_capacity and now > request.arrival + HUGE_WAIT_SECONDS


def _replicas_to_wait_in(
    state: TokenBudgetState,
    offered: Sequence[Replica],
    candidates: list[Replica],
    fitting: list[Replica],
    now: float,
) -> list[Replica]:
    """Return the roomiest candidate of each stage in which a huge request fits nowhere.

    Waiting inside an engine closes that replica, so it is allowed only if others can go on. The
    stage must have several replicas, and none that is already overfull from such a request.
    """
    engines = state.engines
    free = {r.id: engines[r.id].free_memory(r, now) for r in offered}
    chosen = []
    for stage in sorted({r.stage for r in candidates} - {r.stage for r in fitting}):
        peers = [r for r in offered if r.stage == stage]
        overfull = any(-free[r.id] > HUGE_SHARE / 2 * engines[r.id].kv_capacity for r in peers)
        if len(peers) > 1 and not overfull:
            of_stage = (r for r in candidates if r.stage == stage)
            chosen.append(max(of_stage, key=lambda r: free[r.id]))
    return chosen
