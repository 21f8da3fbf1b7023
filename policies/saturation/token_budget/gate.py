import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from policies.averages import TenantAverages
from policies.interfaces import SaturationController
from policies.saturation.token_budget.engine import EngineEstimate
from policies.saturation.token_budget.memory import output_to_come
from policies.units import TimeLimit
from policies.views import Attempt, Replica, Request

# A request of this share of the KV cache, once it has waited this many seconds, may wait inside one
# engine. That closes one replica, where waiting here would drain them all.
HUGE_SHARE, HUGE_WAIT = 0.25, 2.0
CHECKS_PER_LATENCY = 4


@dataclass(slots=True)
class TokenBudgetState:
    engines: defaultdict[str, EngineEstimate] = field(
        default_factory=lambda: defaultdict(EngineEstimate)
    )
    lengths: TenantAverages = field(default_factory=TenantAverages)  # of answers


class TokenBudget(SaturationController):
    """Admits what will fit in the KV cache, and just enough prefill to keep the engine fed."""

    target_time_between_tokens: TimeLimit | None = None
    """A replica whose streams are slower than this takes no more."""

    def new_state(self) -> TokenBudgetState:
        return TokenBudgetState()

    def should_dispatch(
        self, state: TokenBudgetState, request: Request, replicas: Sequence[Replica], now: float
    ) -> Sequence[Replica]:
        # Loops, since this is the core's hottest code and a comprehension is a call with a closure.
        engines, gap, able = state.engines, self.target_time_between_tokens, []
        for r in replicas:
            if r.sequences < (r.max_sequences or engines[r.id].slots.limit(r, now)):
                engine = engines[r.id]
                busy = r.unanswered and not engine.can_start(request, r, now)
                if not busy and not (gap and engine.slower_than(gap)):
                    able.append(r)
        if not able:
            return able
        output, fitting = request.sequences * output_to_come(state.lengths, request), []
        for r in able:
            if engines[r.id].fits(request, output, r, now):
                fitting.append(r)
        if len(fitting) < len(able) and _is_huge(engines[able[0].id], request, output, now):
            return fitting + _to_wait_in(state, able, fitting, replicas, now)
        return fitting

    def recheck_after(
        self, state: TokenBudgetState, replicas: Sequence[Replica], now: float
    ) -> float:
        soonest = self.target_time_between_tokens or math.inf
        for replica in replicas:
            if replica.prefill_tokens and (pace := state.engines[replica.id].pace).draining(now):
                soonest = min(soonest, pace.latency / CHECKS_PER_LATENCY)
        return soonest

    def saturation(self, state: TokenBudgetState, replica: Replica, now: float) -> float:
        return state.engines[replica.id].saturation(replica, now)

    def pressures(
        self, state: TokenBudgetState, replica: Replica, waiting: Request | None, now: float
    ) -> dict[str, float]:
        engine = state.engines[replica.id]
        slots, memory, *prefill = engine.fullness(replica, now)
        if waiting:
            output = waiting.sequences * output_to_come(state.lengths, waiting)
            if not engine.fits(waiting, output, replica, now):
                memory = max(memory, 1.0)
            if replica.unanswered and not engine.can_start(waiting, replica, now):
                prefill.append(1.0)
        pressures = {"slots": slots, "kv-memory": memory, "prefill": max(prefill)}
        if target := self.target_time_between_tokens:
            pressures["token-gap"] = float(engine.slower_than(target))
        return pressures

    def on_dispatched(self, state: TokenBudgetState, attempt: Attempt) -> None:
        state.engines[attempt.replica.id].sent(attempt, state.lengths)

    def on_tokens(self, state: TokenBudgetState, attempt: Attempt, now: float) -> None:
        engine = state.engines[attempt.replica.id]
        engine.pace.answered(attempt, now)
        if self.target_time_between_tokens and attempt.watched and attempt.output_tokens:
            engine.time_tokens(attempt, now)

    def on_finished(self, state: TokenBudgetState, attempt: Attempt, now: float) -> None:
        state.engines[attempt.replica.id].ended(attempt)
        if attempt.output_tokens > 0 and not attempt.interrupted:
            request = attempt.request
            written = attempt.output_tokens / (request.sequences or 1)
            state.lengths.add(request.tenant, request.resumed_at + written)

    def on_reading(self, state: TokenBudgetState, replica: Replica) -> None:
        if replica.reading:
            state.engines[replica.id].read(replica, replica.reading, state.lengths)

    def on_replica_gone(self, state: TokenBudgetState, replica: Replica) -> None:
        state.engines.pop(replica.id, None)


def _is_huge(engine: EngineEstimate, request: Request, output: float, now: float) -> bool:
    size = max(request.input_tokens, output)
    return size > HUGE_SHARE * engine.capacity and now > request.arrival + HUGE_WAIT


def _to_wait_in(
    state: TokenBudgetState,
    able: list[Replica],
    fitting: list[Replica],
    offered: Sequence[Replica],
    now: float,
) -> list[Replica]:
    """For each stage where it fits nowhere, the roomiest, if that leaves the others to go on."""
    free = {r.id: state.engines[r.id].free_memory(r, now) for r in offered}
    chosen = []
    for stage in sorted({r.stage for r in able} - {r.stage for r in fitting}):
        peers = [r for r in offered if r.stage == stage]
        overfull = any(-free[r.id] > HUGE_SHARE / 2 * state.engines[r.id].capacity for r in peers)
        if len(peers) > 1 and not overfull:
            chosen.append(max((r for r in able if r.stage == stage), key=lambda r: free[r.id]))
    return chosen
