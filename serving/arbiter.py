"""Fairness inside one engine: who goes first in the next step, who is preempted, and for how long.

The vLLM plugin and the simulated engine both run this code. `decide` is the whole decision, as a
pure function. `Arbiter` adds the little that must be remembered, and writes the reports.

The Router gives every request a `Rank`. From the ranks and from what each tenant holds here:

1. A waiting request of a higher band, or of a tenant that is owed service, goes first. If it lacks
   a slot or memory, it preempts the lowest band, or the tenant that is furthest over its share.
2. The requests of the highest band, or of light tenants, are protected. While they run, a step is
   cut to `PACE` times the length that it would have with them alone, or more for a busy band.

An API key that is owed or light is treated likewise, but preempts only its tenant's other keys.

Nothing starves. Preemptions are bounded by a request's progress, the others get most of every
paced step, and a tenant that has had nothing running for `MAX_WAIT` goes before all.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from router.engine_protocol import (
    REPORT_INTERVAL,
    YIELD_RATIO,
    EngineProgress,
    EngineReport,
    Rank,
    Standing,
    usage,
)
from serving.step_cost import StepCost, StepTimes

# With a step this many times its shortest, the fixed cost of a step wastes a quarter of the engine.
PACE = 3.8
# A busy higher band runs on every engine, so that waste would be the whole pool's. For such a band,
# its own answers' time counts this many times instead, up to a step of this many fixed costs.
BUSY_BAND_PACE = 14.0
BUSY_BAND_STEP = 13.0
# Pacing goes on for this many steps after the last protected request, since the next one would
# otherwise arrive behind a long step.
LINGER_STEPS = 200
# A sequence may be preempted this often, and once more for each so many tokens that it has written.
FIRST_PREEMPTIONS = 3
TOKENS_PER_PREEMPTION = 64
MAX_WAIT = 60.0  # seconds


class Job(Protocol):
    """One sequence in an engine."""

    @property
    def rank(self) -> Rank: ...

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def length(self) -> int:
        """Its prompt and its output so far."""

    @property
    def computed(self) -> int:
        """The tokens that have been computed, or are being. It is 0 while the job waits."""

    @property
    def preemptions(self) -> int: ...

    @property
    def waiting_since(self) -> float:
        """When it arrived or was last preempted."""


J = TypeVar("J", bound=Job)


class Engine(Protocol[J]):
    """What the decision reads of an engine's scheduler."""

    @property
    def running(self) -> Sequence[J]: ...

    @property
    def waiting(self) -> Collection[J]: ...

    @property
    def max_sequences(self) -> int: ...

    @property
    def max_step_tokens(self) -> int: ...

    @property
    def kv_capacity(self) -> int:
        """The size of its KV cache, in tokens."""

    @property
    def kv_usage(self) -> float: ...

    @property
    def spare_blocks(self) -> int:
        """Its free blocks, less those that running jobs are about to take."""

    def blocks_to_start(self, job: J) -> int | None:
        """Return the blocks that a waiting job needs, or None if room is not what it waits for."""

    def blocks_freed_by(self, job: J) -> int:
        """Return the blocks that preempting a running job would free."""


@dataclass(slots=True)
class Plan(Generic[J]):
    """How an engine must run its next step."""

    preempted: list[J]
    # The new order of its queues. If it runs out of blocks, it preempts the last running job.
    running: list[J]
    waiting: list[J]  # with the preempted
    max_tokens: int
    max_started: int  # of the waiting jobs
    skipped: set[J] = field(default_factory=set)  # running jobs that sit this step out
    protected: int = 0  # how many jobs are


def decide(
    engine: Engine[J], cost: StepCost | None, lingering: bool, step: int, now: float
) -> Plan[J] | None:
    """Return the plan for the next step, or None if the engine's own order will do.

    Without a `cost`, no step is paced. `lingering` paces it though nothing is protected. `step`
    counts the steps, so that skipped jobs take turns.
    """
    shares = _Shares(engine)
    if len(shares.key_usages) < 2 and not lingering:
        return None

    starved = _starved(engine, now)
    waiting = shares.in_order(engine.waiting, first=starved)
    starting, preempted = _make_room(engine, shares, waiting)
    running = [job for job in engine.running if job not in preempted]
    max_started = len(starting) if preempted else len(waiting)
    # A victim goes back ahead of its own tenant's later requests, but behind those it made way for.
    rest = waiting[len(starting) :]
    if preempted:
        rest = shares.in_order([*preempted, *rest], first=starved)
    plan = Plan(list(preempted), running, [*starting, *rest], engine.max_step_tokens, max_started)
    light = shares.light()
    protected = light or shares.higher_band()
    if protected or lingering:
        _shape_step(plan, starting, protected, bool(light), cost, step)
    return plan


_FlowKey = tuple[int, int]  # a priority and a flow
_Sender = tuple[int, int, int]  # a priority, a flow and one of its API keys


def _sender(rank: Rank) -> _Sender:
    return rank.priority, rank.flow, rank.key


def _starved(engine: Engine[J], now: float) -> Collection[J]:
    """Return one job of each flow that has nothing running, and has waited for `MAX_WAIT`.

    A flow that has something running is only waiting for itself. If its backlog went first too, a
    long flood would hold up everyone else.
    """
    running = {(job.rank.priority, job.rank.flow) for job in engine.running}
    found: dict[_FlowKey, J] = {}
    for job in engine.waiting:
        if now - job.waiting_since > MAX_WAIT:
            key = job.rank.priority, job.rank.flow
            if key not in running:
                found.setdefault(key, job)
    return set(found.values())


class _Shares(Generic[J]):
    """What each tenant holds of one engine for its weight, and each key. Waiting jobs count too."""

    def __init__(self, engine: Engine[J]) -> None:
        by_key: dict[_Sender, list[int]] = {}
        self._key_ranks: dict[_Sender, Rank] = {}  # of the last job of each
        self._ranks: dict[_FlowKey, Rank] = {}  # likewise
        for jobs in (engine.running, engine.waiting):
            for job in jobs:
                rank = job.rank
                sender = rank.priority, rank.flow, rank.key
                self._key_ranks[sender] = self._ranks[rank.priority, rank.flow] = rank
                if totals := by_key.get(sender):
                    totals[0] += job.length
                    totals[1] += 1
                else:
                    by_key[sender] = [job.length, 1]
        size = engine.kv_capacity, engine.max_sequences
        held: dict[_FlowKey, list[int]] = {key: [0, 0] for key in self._ranks}
        self.key_usages: dict[_Sender, float] = {}
        self._highest_key = dict.fromkeys(held, 0.0)  # in each flow
        for sender, (tokens, sequences) in by_key.items():
            key = sender[:2]
            held[key][0] += tokens
            held[key][1] += sequences
            used = self.key_usages[sender] = usage(tokens, sequences, *size)
            self._highest_key[key] = max(self._highest_key[key], used)
        self._usages: dict[_FlowKey, float] = {}
        self._highest: dict[int, float] = {}  # in each band
        for key, (tokens, sequences) in held.items():
            weight = self._ranks[key].weight
            used = self._usages[key] = usage(tokens, sequences, *size) / weight if weight else 0.0
            self._highest[key[0]] = max(self._highest.get(key[0], 0.0), used)

    def of(self, rank: Rank) -> float:
        return self._usages[rank.priority, rank.flow]

    def of_key(self, rank: Rank) -> float:
        return self.key_usages[rank.priority, rank.flow, rank.key]

    def standing(self, rank: Rank) -> Standing:
        """Return a job's standing, which lapses if no tenant here holds far more than its own."""
        if rank.standing and self._highest[rank.priority] >= YIELD_RATIO * self.of(rank) > 0:
            return rank.standing
        return Standing.PLAIN

    def key_standing(self, rank: Rank) -> Standing:
        """Return a job's standing among its tenant's keys. Only `OWED` lapses likewise.

        A light key's colleagues come and go, and it would be left behind another tenant's flood.
        """
        if rank.key_standing is not Standing.OWED or (
            self._highest_key[rank.priority, rank.flow] >= YIELD_RATIO * self.of_key(rank)
        ):
            return rank.key_standing
        return Standing.PLAIN

    def in_order(self, jobs: Iterable[J], first: Collection[J]) -> list[J]:
        """Sort waiting jobs: the `first`, then by band, by standing, and by least held."""
        keys: dict[tuple[int, ...], tuple[float, ...]] = {}  # a list has many jobs alike

        def key(job: J) -> tuple[float, ...]:
            rank = job.rank
            kind = rank.priority, rank.flow, rank.standing, rank.key, rank.key_standing
            if kind not in keys:
                standings = -self.standing(rank), -self.key_standing(rank)
                keys[kind] = -rank.priority, *standings, self.of(rank)
            return keys[kind]

        ordered = sorted(jobs, key=key)
        return sorted(ordered, key=lambda job: job not in first) if first else ordered

    def light(self) -> set[_Sender]:
        """Return the top band's light keys, and all the keys of its light tenants."""
        top = max(self._highest, default=0)
        return {
            sender
            for sender, rank in self._key_ranks.items()
            if rank.priority == top
            and Standing.LIGHT in (self.standing(self._ranks[sender[:2]]), self.key_standing(rank))
        }

    def higher_band(self) -> set[_Sender]:
        """Return all the top band's keys, if there is a lower band."""
        top = max(self._highest, default=0)
        return {sender for sender in self._key_ranks if sender[0] == top and len(self._highest) > 1}

    def outranks_any(self, rank: Rank) -> bool:
        is_owed = self.standing(rank) or self.key_standing(rank)
        return bool(is_owed) or rank.priority > min(self._highest)

    def yields(self, running: Rank, to: Rank) -> bool:
        if running.priority != to.priority:
            return running.priority < to.priority
        if running.flow == to.flow:
            return bool(to.key_standing) and self.of_key(running) >= YIELD_RATIO * self.of_key(to)
        return bool(to.standing) and self.of(running) >= YIELD_RATIO * self.of(to) > 0


def _make_room(
    engine: Engine[J], shares: _Shares[J], waiting: list[J]
) -> tuple[list[J], dict[J, None]]:
    """Return the leading waiting jobs that go before running ones, and whom they preempt.

    A job that waits for something other than room is moved behind them in `waiting`.
    """
    starting: list[J] = []
    preempted: dict[J, None] = {}
    slots = engine.max_sequences - len(engine.running)
    blocks = engine.spare_blocks
    tokens = 0
    for job in waiting:
        if tokens >= engine.max_step_tokens or not shares.outranks_any(job.rank):
            break
        needed = engine.blocks_to_start(job)
        if needed is None:
            continue
        victims = []
        if slots < 1 or blocks < needed:
            freed = 0
            for victim in _victims_in_turn(engine.running, shares, job.rank):
                if victim not in preempted:
                    victims.append(victim)
                    freed += engine.blocks_freed_by(victim)
                    if blocks + freed >= needed:
                        break
            if slots + len(victims) < 1 or blocks + freed < needed:
                break  # nobody is preempted in vain
            blocks += freed
        preempted.update(dict.fromkeys(victims))
        slots += len(victims) - 1
        blocks -= needed
        tokens += job.length
        starting.append(job)
    if starting:
        chosen = set(starting)
        waiting[:] = [*starting, *(job for job in waiting if job not in chosen)]
    return starting, preempted


def _victims_in_turn(running: Iterable[J], shares: _Shares[J], to: Rank) -> list[J]:
    """Return the jobs that must yield: by band, by excess of share, and with least to redo."""

    def turn(job: J) -> tuple[float, ...]:
        return job.rank.priority, -shares.of(job.rank), -shares.of_key(job.rank), job.computed

    victims = [job for job in running if shares.yields(job.rank, to) and _is_preemptible(job)]
    return sorted(victims, key=turn)


def _is_preemptible(job: Job) -> bool:
    allowed = FIRST_PREEMPTIONS + (job.length - job.prompt_tokens) // TOKENS_PER_PREEMPTION
    return job.preemptions < allowed and not job.rank.pinned


def _shape_step(
    plan: Plan[J],
    starting: list[J],
    protected: set[_Sender],
    are_light: bool,
    cost: StepCost | None,
    step: int,
) -> None:
    """Order the step so that protected jobs come first, and cut it to their pace."""
    own_decodes: list[J] = []
    own_prefills: list[J] = []
    decodes: list[J] = []
    prefills: list[J] = []
    for job in plan.running:
        is_decoding = job.length - job.computed <= 1
        if _sender(job.rank) in protected:
            (own_decodes if is_decoding else own_prefills).append(job)
        else:
            (decodes if is_decoding else prefills).append(job)
    own_starts = [job for job in starting if _sender(job.rank) in protected]
    plan.protected = len(own_decodes) + len(own_prefills) + len(own_starts)
    # An engine serves its running jobs in order, and only then starts waiting ones.
    plan.running = [*own_decodes, *decodes, *own_prefills, *prefills]
    if own_starts:
        plan.skipped.update(prefills)
        plan.max_started = len(starting)
        prefills = []
    if not cost:
        return

    own = sum(cost.of_decode(job.length) for job in own_decodes)
    seconds = PACE * (cost.fixed + own)
    if not are_light:
        busy = min(PACE * cost.fixed + BUSY_BAND_PACE * own, BUSY_BAND_STEP * cost.fixed)
        seconds = max(seconds, busy)
    budget = _StepBudget(cost, seconds - cost.fixed - own, plan.max_tokens - len(own_decodes))
    # One tenant's prompt is not cut up for its own answers' sake.
    whole = len({flow for _, flow, _ in protected}) == 1
    for job in (*own_prefills, *own_starts):
        budget.take_prefill(job, whole)
    if decodes:
        first = step * 7919 % len(decodes)  # a prime stride, so that the skipped ones vary
        in_turn = decodes[first:] + decodes[:first]
        plan.skipped.update(in_turn[budget.take_decodes(in_turn) :])
    if not own_starts:
        for job in (*prefills, *plan.waiting):
            if not budget.take_prefill(job, whole=False):
                break
    plan.max_tokens = max(plan.max_tokens - budget.tokens, 1)


class _StepBudget:
    """The seconds and tokens that are left of one paced step."""

    def __init__(self, cost: StepCost, seconds: float, tokens: int) -> None:
        self._cost = cost
        self._seconds = seconds
        self.tokens = tokens

    def take_decodes(self, jobs: Sequence[Job]) -> int:
        """Take one token for as many of these jobs as fit, and return how many that is."""
        for taken, job in enumerate(jobs):
            seconds = self._cost.of_decode(job.length)
            # The first always goes, or one with a very long context never would.
            if self.tokens < 1 or (taken and seconds > self._seconds):
                return taken
            self._seconds -= seconds
            self.tokens -= 1
        return len(jobs)

    def take_prefill(self, job: Job, whole: bool) -> bool:
        """Take what fits of a job's prompt, or with `whole` all of it. Return if none is left."""
        wanted = job.length - job.computed
        fitting = math.inf if whole else self._cost.prefill_within(self._seconds, job.computed)
        chunk = int(max(min(wanted, fitting, self.tokens), 0))
        self._seconds -= self._cost.of_prefill(chunk, job.computed)
        self.tokens -= chunk
        return chunk == wanted


class Arbiter(Generic[J]):
    """Runs `decide` for one engine, learns how long its steps take, and writes its reports."""

    def __init__(self) -> None:
        self.step_times = StepTimes()
        self._steps = 0
        self._protected_at = -math.inf  # the last step that had a protected job
        self._paced: set[int] = set()  # the requests held back since the last report
        self._preemptions = self._paced_steps = 0
        self._reported_at = -math.inf
        self._unanswered: set[J] = set()  # `unseen` jobs with no first token yet

    def plan(self, engine: Engine[J], now: float) -> Plan[J] | None:
        """Return the plan for the next step, which the engine must then carry out."""
        self._steps += 1
        lingering = self._steps <= self._protected_at + LINGER_STEPS
        plan = decide(engine, self.step_times.cost, lingering, self._steps, now)
        if not plan:
            return None
        if plan.protected:
            self._protected_at = self._steps
        self._preemptions += len(plan.preempted)
        if plan.protected or lingering:
            self._paced_steps += 1
            self._paced.update(job.rank.request for job in plan.skipped)
        return plan

    def added(self, job: J) -> None:
        """Note a new job, so that its first token is reported at once."""
        if job.rank.unseen:
            self._unanswered.add(job)

    def removed(self, job: J) -> None:
        """Forget a job that has ended or been aborted."""
        self._unanswered.discard(job)

    def report(self, engine: Engine[J], now: float, force: bool = False) -> EngineReport | None:
        """Return a report if one is due. Call this after every step."""
        answered = [job for job in self._unanswered if job.length > job.prompt_tokens]
        self._unanswered.difference_update(answered)
        is_idle = not (engine.running or engine.waiting)
        if not (force or answered or is_idle or now >= self._reported_at + REPORT_INTERVAL):
            return None
        self._reported_at = now
        report = EngineReport(
            kv_usage=engine.kv_usage,
            kv_capacity=engine.kv_capacity,
            max_sequences=engine.max_sequences,
            waiting=len(engine.waiting),
            requests=self._progress((*engine.running, *engine.waiting)),
            preemptions=self._preemptions,
            paced_steps=self._paced_steps,
        )
        self._paced = set()
        return report

    def _progress(self, jobs: Iterable[J]) -> list[EngineProgress]:
        by_request: dict[int, EngineProgress] = {}
        for job in jobs:
            rank = job.rank
            if not (rank.unseen or job.preemptions or rank.request in self._paced):
                continue
            if not (progress := by_request.get(rank.request)):
                progress = EngineProgress(rank.request, 0, 0, True, 0, rank.request in self._paced)
                by_request[rank.request] = progress
            progress.input_tokens += job.prompt_tokens
            progress.output_tokens += job.length - job.prompt_tokens
            progress.prefilled &= job.length > job.prompt_tokens
            progress.preemptions += job.preemptions
        return list(by_request.values())
