"""The default gate. `gate` has the hooks; `engine`, `memory` and `pace` learn each replica."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from policies.averages import TenantAverages
from policies.interfaces import SaturationController
from policies.saturation import EPP_DEFAULT
from policies.settings import TimeLimit
from policies.views import Attempt, Reading, Replica, Request

# MERGED memory:
# MERGED How much of one engine's KV cache its requests will need, at the most, before they end.


# Until an answer has ended: for a request with no limit, and the most that a limit is believed.
FIRST_GUESS, LONGEST_FIRST_GUESS = 256, 1024
OVERRUN = 0.15  # an answer already longer than usual is expected to grow by this much again


def output_to_come(lengths: TenantAverages, request: Request, written: int = 0) -> float:
    """For each sequence, once it has `written` tokens in this attempt."""
    limit, usual = request.max_output_tokens, lengths.get(request.tenant)
    if usual is None:
        usual = FIRST_GUESS if limit is None else LONGEST_FIRST_GUESS
    so_far = request.resumed_at + written
    expected = usual - so_far if usual - so_far > OVERRUN * so_far else OVERRUN * so_far
    return expected if limit is None else max(min(expected, limit - written), 0)


def peak(attempts: Iterable[tuple[float, int, int]]) -> float:
    """Each is (output to come, tokens held, sequences). Use peaks just before one of them ends."""
    most, held, sequences = 0.0, 0, 0
    for to_come, tokens, count in sorted(attempts, reverse=True):
        held += tokens
        sequences += count
        if (use := held + sequences * to_come) > most:
            most = use
    return most


class Memory:
    __slots__ = ("_changes", "_growth", "_silent", "_unknown", "_unshared")

    def __init__(self) -> None:
        self._growth = 0.0  # for each sequence, from now to the peak
        self._changes = 0
        self._unshared = 1.0  # below 1 when running requests share blocks
        self._unknown = 0.0  # used beyond the ledger: by other clients, or by unstreamed output
        self._silent = 0  # unstreamed attempts at the last reading

    def needed(self, replica: Replica, read_lately: bool) -> float:
        growth = self._growth * replica.sequences
        if not read_lately:
            return replica.tokens + growth
        starting = replica.prefill_tokens + replica.unseen_tokens
        unknown = self._unknown
        if replica.unanswered < self._silent:  # each that leaves takes its unseen output with it
            unknown *= replica.unanswered / self._silent
        return starting + (replica.tokens - starting) * self._unshared + max(growth, unknown)

    def sent(self, attempt: Attempt, lengths: TenantAverages) -> None:
        request, replica = attempt.request, attempt.replica
        share = request.sequences / max(replica.sequences, request.sequences, 1)
        self._growth += (output_to_come(lengths, request) - self._growth) * share
        # Finding the peak takes a sort, so wait until a good part of the batch is new.
        self._changes += 1
        if self._changes > 4 + replica.in_flight // 4:
            self.project(replica, lengths)

    def project(self, replica: Replica, lengths: TenantAverages) -> None:
        most = peak([_outlook(attempt, lengths) for attempt in replica.attempts])
        self._growth = max(most - replica.tokens, 0) / max(replica.sequences, 1)
        self._changes = 0

    def correct(self, replica: Replica, reading: Reading) -> None:
        used = reading.kv_usage * (reading.kv_capacity or 0)
        self._unknown = max(used - replica.tokens, 0)
        self._silent = sum(not (a.watched or a.answering) for a in replica.attempts)
        started = replica.tokens - replica.prefill_tokens - replica.unseen_tokens
        # What the engine has preempted holds no memory either, but will again.
        preempted = reading.waiting > replica.unanswered
        self._unshared = min(used / started, 1.0) if started > 0 and not preempted else 1.0


def _outlook(attempt: Attempt, lengths: TenantAverages) -> tuple[float, int, int]:
    request, written = attempt.request, attempt.output_tokens
    to_come = output_to_come(lengths, request, written // (request.sequences or 1))
    return to_come, attempt.input_tokens + written, request.sequences


# MERGED pace:
# MERGED How much prefill keeps one engine fed: the product of its rate and its latency, as in TCP.
# MERGED
# MERGED The rate is the prompt tokens answered for each second that any were outstanding. The
# latency is the
# MERGED part of the quickest first token that was not prefill. Both come from the engine itself, so
# the same
# MERGED few latencies' worth suits a small model or a large one, on a GPU or a CPU.


# Latencies' worth of prefill that may be outstanding. With less, steps are too small to be
# efficient; with more, a newcomer only waits longer behind it.
DEPTH = 6.0
LEAD = 0.18  # of the cap: with no more than this left to do, any prompt may follow
SPARSE_ROOM = 1.4  # caps, for a tenant with no backlog, so that it need not wait for a flood's
STANDING_QUEUE = 1.0  # seconds of waiting that tell an overload from a burst
# A rate that is too low explains a whole first token as prefill, and the small cap that follows
# keeps it too low. So the latency is at least this share of that wait, up to this much prefill.
LEAST_SHARE, LEAST_TOKENS = 0.5, 900
FIRST_CAP = 2048.0  # until the engine has been seen under load
MEMORY = 16  # how far the rate looks back, in waits for a first token
RISE = 1.02  # of the quickest first token, when even one with nothing ahead of it was far slower
# Under steady load every first token has queued, so now and then one must go alone: at first after
# this many latencies, then twice as many each time, up to the second figure.
FIRST_PROBE, RAREST_PROBE = 8, 2048
MAX_PROBE_SECONDS = 120.0


class Pace:
    def __init__(self) -> None:
        self.cap = FIRST_CAP
        self.rate = 0.0
        self.latency = math.inf
        self._sparse = 0  # pending attempts of tenants with no backlog
        self._pending: dict[Attempt, int] = {}  # oldest first, with the tokens to prefill
        self._since = 0.0  # the last first token, or when there began to be any to wait for
        self._loaded = False
        self._tokens = self._seconds = 0.0
        self._quickest, self._quickest_tokens = math.inf, 0
        self._alone: Attempt | None = None  # the last to be sent with nothing ahead of it
        self._probed_at = -math.inf
        self._probe, self._probe_after = False, FIRST_PROBE

    def takes(self, request: Request, replica: Replica, now: float) -> bool:
        remaining = self.remaining(replica.prefill_tokens, now)
        room = SPARSE_ROOM if request.sparse else 1.0
        if self._probing(now, patience=room):
            return False
        # A step ends for all its prompts at once, so a flood's long one must not join a sparse one.
        if remaining <= LEAD * self.cap and (request.sparse or not self._sparse):
            return True
        cap, cached = self.cap * room, replica.cached_tokens(request)
        if now - request.arrival < STANDING_QUEUE:
            cap += cached  # waiting behind that many tokens is no worse than a miss elsewhere
        return remaining + request.input_tokens - cached <= cap

    def remaining(self, outstanding: int, now: float) -> float:
        """Less what should be done by now, so that more is sent before the engine runs dry."""
        done = min(self.rate * (now - self._since), self._credit()) if self._pending else 0.0
        return max(outstanding - done, 0.0)

    def draining(self, now: float) -> bool:
        return bool(self._pending) and 0 <= self.rate * (now - self._since) < self._credit()

    def sent(self, attempt: Attempt) -> None:
        if not self._pending:
            self._alone, self._loaded = attempt, False
            self._since = attempt.sent_at
            self._probe = attempt.sent_at - self._probed_at >= self._probe_interval()
            if self._probe:
                self._probed_at = attempt.sent_at
                self._probe_after = min(2 * self._probe_after, RAREST_PROBE)
        self._pending[attempt] = attempt.prefill_tokens
        self._sparse += attempt.request.sparse
        self._loaded |= attempt.replica.prefill_tokens >= self.cap / 2

    def answered(self, attempt: Attempt, now: float) -> None:
        if (tokens := self.forget(attempt)) is None:
            return
        took, elapsed, self._since = now - attempt.sent_at, now - self._since, now
        if took <= 0:
            return
        self._learn_quickest(took, tokens, alone=attempt is self._alone)
        # An engine with little to do shows how much it was given, not how fast it is.
        self._loaded |= took > DEPTH * self._quickest
        if self._loaded:
            kept = math.exp(-elapsed / (MEMORY * took))
            self._tokens = self._tokens * kept + tokens
            self._seconds = self._seconds * kept + elapsed
        self._resize()

    def forget(self, attempt: Attempt) -> int | None:
        if (tokens := self._pending.pop(attempt, None)) is not None:
            self._sparse -= attempt.request.sparse
        return tokens

    def _probing(self, now: float, patience: float) -> bool:
        """While the backlog drains for a probe, and until that has had time to start its step."""
        if self._probe and self._alone in self._pending:
            return patience == 1 and now - self._probed_at < self.latency / 2 < math.inf
        return bool(self._pending) and now - self._probed_at > patience * self._probe_interval()

    def _probe_interval(self) -> float:
        return min(self._probe_after * self.latency, MAX_PROBE_SECONDS)

    def _credit(self) -> float:
        """The most that is taken on trust, since the engine may be stuck."""
        return max(next(iter(self._pending.values())), self.cap)

    def _learn_quickest(self, took: float, tokens: int, alone: bool) -> None:
        lower = self.rate and self._latency_of(took, tokens) < self.latency
        if lower or (not self.rate and took < self._quickest):
            self._quickest, self._quickest_tokens = took, tokens
        elif alone and took > DEPTH * self._quickest + tokens / (self.rate or math.inf):
            self._quickest *= RISE

    def _latency_of(self, took: float, tokens: int) -> float:
        least = min(LEAST_SHARE * took, LEAST_TOKENS / self.rate)
        return max(took - tokens / self.rate, least)

    def _resize(self) -> None:
        if self._tokens and self._seconds:
            self.rate = self._tokens / self._seconds
            self.latency = self._latency_of(self._quickest, self._quickest_tokens)
            self.cap = DEPTH * self.rate * self.latency


# MERGED slots:
# MERGED How many sequences one engine runs at once, where Sluice was not told.
# MERGED
# MERGED vLLM does not report its limit. It shows when the engine is decoding, prefills nothing, has
# memory
# MERGED to spare, and still leaves a request waiting from one reading to the next.


SPARE_BELOW = 0.9  # of the KV cache, with all that waits counted in
KEPT_FOR = 60.0  # while it holds, nothing waits in the engine to confirm it


class Slots:
    def __init__(self) -> None:
        self._learned, self._until = math.inf, -math.inf
        self._starved_at, self._written = -math.inf, 0

    def limit(self, replica: Replica, now: float) -> float:
        return replica.max_sequences or (self._learned if now < self._until else math.inf)

    def read(self, replica: Replica, reading: Reading) -> None:
        if replica.max_sequences or not _starved(replica, reading):
            self._starved_at = -math.inf
            return
        running = [attempt for attempt in replica.attempts if attempt.answering]
        oldest = next(attempt for attempt in replica.attempts if not attempt.answering)
        written = sum(attempt.output_tokens for attempt in running)
        if oldest.sent_at < self._starved_at and written > self._written:
            self._learned = sum(attempt.request.sequences for attempt in running)
            self._until = reading.at + KEPT_FOR
        self._starved_at, self._written = reading.at, written


def _starved(replica: Replica, reading: Reading) -> bool:
    needed = reading.kv_usage + replica.prefill_tokens / (reading.kv_capacity or math.inf)
    return reading.waiting - reading.deferred >= replica.unanswered > 0 and needed < SPARE_BELOW


# MERGED engine:
# MERGED All that the gate knows of one replica, and whether that leaves room for a request.


KV_SHARE = 0.98  # the rest covers part-filled blocks and chance
STALE_AFTER = 5.0
# Prefill that cannot be watched is paced by the readings. Between two, the engine may be sent this
# share of its KV cache, or half as much again as it began last time.
UNSEEN_SHARE, UNSEEN_GROWTH = 0.125, 1.5
GAP_STEPS = 32  # the time between tokens is a mean over about this many


class EngineEstimate:
    def __init__(self) -> None:
        self.pace = Pace()
        self.memory = Memory()
        self.slots = Slots()
        self.capacity = math.inf
        self._fresh_until = -math.inf
        self._unseen_sent, self._unseen_cap = 0, math.inf
        self._token_gap = 0.0
        self._last_tokens: dict[Attempt, tuple[float, int]] = {}  # when, and the count by then

    def can_start(self, request: Request, replica: Replica, now: float) -> bool:
        if replica.prefill_tokens and not self.pace.takes(request, replica, now):
            return False
        return self._unseen_load(replica, now) < 1

    def free_memory(self, replica: Replica, now: float) -> float:
        return self.capacity - self.memory.needed(replica, now < self._fresh_until)

    def fits(self, request: Request, output: float, replica: Replica, now: float) -> bool:
        # No wait would make room for a prompt over the capacity, and only the engine may refuse it.
        if not (replica.sequences or replica.tokens) or request.input_tokens > self.capacity:
            return True
        size = request.input_tokens + (0 if replica.stage == "prefill" else output)
        return size <= self.free_memory(replica, now)

    def slower_than(self, token_gap: float) -> bool:
        return bool(self._last_tokens) and self._token_gap > token_gap

    def saturation(self, replica: Replica, now: float) -> float:
        return max(self.fullness(replica, now))

    def fullness(self, replica: Replica, now: float) -> tuple[float, float, float, float]:
        """Of its slots, its memory, the prefill that can be watched, and the rest of that."""
        return (
            replica.sequences / self.slots.limit(replica, now),
            self.memory.needed(replica, now < self._fresh_until) / self.capacity,
            self.pace.remaining(replica.prefill_tokens, now) / self.pace.cap,
            self._unseen_load(replica, now),
        )

    def sent(self, attempt: Attempt, lengths: TenantAverages) -> None:
        if attempt.replica.stage != "prefill":
            self.memory.sent(attempt, lengths)
        if not attempt.watched:
            self._unseen_sent += attempt.prefill_tokens
        elif not attempt.answering:
            self.pace.sent(attempt)

    def time_tokens(self, attempt: Attempt, now: float) -> None:
        then, before = self._last_tokens.get(attempt, (now, attempt.output_tokens))
        self._last_tokens[attempt] = now, attempt.output_tokens
        if (steps := (attempt.output_tokens - before) / (attempt.request.sequences or 1)) > 0:
            weight = min(steps / (GAP_STEPS * len(self._last_tokens)), 1.0)
            self._token_gap += weight * ((now - then) / steps - self._token_gap)

    def ended(self, attempt: Attempt) -> None:
        self.pace.forget(attempt)
        self._last_tokens.pop(attempt, None)

    def read(self, replica: Replica, reading: Reading, lengths: TenantAverages) -> None:
        self.slots.read(replica, reading)
        if not reading.kv_capacity:
            return
        self.capacity = KV_SHARE * reading.kv_capacity
        self._fresh_until = reading.at + STALE_AFTER
        self.memory.correct(replica, reading)
        if replica.stage != "prefill":
            self.memory.project(replica, lengths)
        begun, self._unseen_sent = self._unseen_sent - replica.unseen_tokens, replica.unseen_tokens
        self._unseen_cap = max(UNSEEN_SHARE * reading.kv_capacity, UNSEEN_GROWTH * begun)

    def _unseen_load(self, replica: Replica, now: float) -> float:
        if not replica.unseen_tokens:
            return 0.0
        if now < self._fresh_until:
            return replica.unseen_tokens / self._unseen_cap
        return replica.unanswered / (replica.max_sequences or EPP_DEFAULT)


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
