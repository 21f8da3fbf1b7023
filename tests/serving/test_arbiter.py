"""The arbiter, on the simulated engine's scheduler: single cases first, then random workloads."""

import copy
import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from router.engine_protocol import EngineProgress, Rank, Standing
from serving.arbiter import (
    BUSY_BAND_STEP,
    FIRST_PREEMPTIONS,
    MAX_WAIT,
    PACE,
    REPORT_INTERVAL,
    TOKENS_PER_PREEMPTION,
    Arbiter,
    decide,
)
from serving.simulated.scheduler import STEP_MS, Scheduler, SchedulerLimits, Sequence
from tests.serving.test_step_cost import TRUE as TRUE_COST

HEAVY = Rank(flow=1, weight=1)
LIGHT = Rank(flow=2, weight=1, standing=Standing.LIGHT)
URGENT = Rank(priority=10, flow=3, weight=1)
SEEDS = range(12)


class WatchedArbiter(Arbiter):
    """An arbiter that keeps its last plan, and checks whom each one preempts."""

    last_plan = None

    def plan(self, engine, now):
        plan = self.last_plan = super().plan(engine, now)
        if plan:
            jobs = Counter([*engine.running, *engine.waiting])
            assert Counter([*plan.running, *plan.waiting]) == jobs
            for job in plan.preempted:
                assert not job.rank.pinned
                assert job.preemptions < FIRST_PREEMPTIONS + job.generated // TOKENS_PER_PREEMPTION
        return plan


class Rig:
    """A scheduler and its clock. Every step checks the books."""

    def __init__(self, has_arbiter=True, **limits):
        self.arbiter = WatchedArbiter() if has_arbiter else None
        self.scheduler = Scheduler(SchedulerLimits(**limits), self.arbiter)
        self.now = 0.0

    def add(self, prompt, output, rank, hashes=(), adapter=None):
        sequence = Sequence(prompt, output, hashes, rank=rank, adapter=adapter)
        self.scheduler.add(sequence, self.now)
        return sequence

    def step(self):
        scheduler, limits = self.scheduler, self.scheduler.limits
        step = scheduler.begin_step(self.now)
        assert step or not (scheduler.running or scheduler.waiting), "it is stuck"
        assert len(scheduler.running) <= limits.max_num_seqs
        assert len({each.adapter for each in scheduler.running} - {None}) <= limits.max_loras
        if step:
            assert step.tokens <= limits.max_num_batched_tokens
            self.now += step.ms / 1000
            scheduler.end_step(step)
        scheduler.pool.check_integrity(scheduler.running)
        return step

    def run(self, steps):
        return [self.step() for _ in range(steps)]


@pytest.mark.parametrize("standing", [Standing.OWED, Standing.LIGHT])
def test_a_key_that_is_owed_preempts_a_colleague_and_no_other_tenant(standing):
    rig = Rig(max_num_seqs=8)
    rivals = [rig.add(10, 500, Rank(flow=2, weight=1)) for _ in range(5)]
    colleagues = [rig.add(50, 500, HEAVY) for _ in range(9)]
    rig.run(2)
    own = rig.add(10, 5, replace(HEAVY, key=7, key_standing=standing))
    rig.step()
    assert own.generated == 1
    assert [sum(job.preemptions for job in jobs) for jobs in (rivals, colleagues)] == [0, 1]


def test_a_tenant_that_must_yield_gives_up_its_heaviest_keys_room():
    rig = Rig(max_num_seqs=8)
    heavy = [rig.add(50, 500, HEAVY) for _ in range(7)]
    colleague = rig.add(10, 500, replace(HEAVY, key=7))
    rig.run(2)
    rig.add(10, 5, LIGHT)
    rig.step()
    assert (sum(job.preemptions for job in heavy), colleague.preemptions) == (1, 0)


def filled(rank=HEAVY, **limits):
    """Return an engine in which one tenant runs four long answers, and those answers."""
    rig = Rig(**limits)
    held = [rig.add(150, 400, replace(rank, request=number)) for number in range(4)]
    rig.run(5)
    return rig, held


NO_SLOT = {"max_num_seqs": 4}
NO_MEMORY = {"num_blocks": 42}


@pytest.mark.parametrize("limits", [NO_SLOT, NO_MEMORY], ids=["slots", "memory"])
@pytest.mark.parametrize("rank", [LIGHT, URGENT], ids=["light", "higher band"])
def test_a_request_that_is_owed_takes_room_from_one_victim(rank, limits):
    rig, held = filled(**limits)
    newcomer = rig.add(100, 5, rank)
    rig.step()
    assert newcomer.generated == 1
    assert sum(each.preemptions for each in held) == 1


@pytest.mark.parametrize(
    ("holder", "rank"),
    [
        (HEAVY, replace(LIGHT, standing=Standing.PLAIN)),
        (replace(HEAVY, pinned=True), URGENT),
        (replace(HEAVY, weight=4), LIGHT),
        (URGENT, LIGHT),
    ],
    ids=["not owed", "pinned", "within its weight", "higher band"],
)
def test_who_keeps_their_room(holder, rank):
    rig, _ = filled(holder, **NO_SLOT)
    newcomer = rig.add(100, 5, rank)
    rig.run(5)
    assert (newcomer.generated, rig.scheduler.totals.preemptions) == (0, 0)


def test_nobody_is_preempted_for_a_request_that_still_would_not_fit():
    rig = Rig(num_blocks=42)
    rig.add(400, 100, replace(HEAVY, pinned=True))
    rig.add(100, 100, HEAVY)
    rig.step()
    rig.add(400, 5, URGENT)
    rig.run(5)
    assert rig.scheduler.totals.preemptions == 0


def test_a_light_request_passes_a_running_prefill_and_keeps_the_steps_short():
    rig = Rig()
    rig.arbiter.step_times.cost = TRUE_COST
    document = rig.add(30_000, 5, HEAVY)
    rig.step()
    light = rig.add(100, 20, LIGHT)
    steps = rig.run(20)
    assert light.ended
    assert max(step.ms for step in steps) < 1.1 * PACE * STEP_MS
    assert document.computed > 8192 + 10 * 400  # it still gets most of each step


@pytest.mark.parametrize(("answers", "fixed_costs"), [(1, PACE), (90, BUSY_BAND_STEP)])
def test_a_busy_higher_band_gets_longer_steps_than_a_quiet_one(answers, fixed_costs):
    rig = Rig()
    rig.arbiter.step_times.cost = TRUE_COST
    for _ in range(answers):
        rig.add(1000, 500, URGENT)
    rig.run(12)
    rig.add(30_000, 5, HEAVY)
    assert rig.run(3)[-1].ms == pytest.approx(fixed_costs * STEP_MS, rel=0.1)


def test_a_report_is_due_on_an_unseen_first_token_and_otherwise_only_now_and_then():
    rig = Rig(max_num_batched_tokens=100)
    rig.add(10, 500, HEAVY)
    assert rig.scheduler.report(0.0)
    for _ in range(2):
        rig.add(70, 500, replace(HEAVY, request=7, unseen=True))
    assert not rig.scheduler.report(0.0)
    rig.step()
    assert rig.scheduler.report(0.0).requests == [EngineProgress(7, 140, 1, False, 0, False)]
    rig.step()
    assert rig.scheduler.report(0.0).requests == [EngineProgress(7, 140, 3, True, 0, False)]
    rig.step()
    assert not rig.scheduler.report(REPORT_INTERVAL / 2)
    assert rig.scheduler.report(REPORT_INTERVAL)


def test_a_report_tells_of_preemptions_and_of_the_engine_falling_idle():
    rig, held = filled(**NO_SLOT)
    rig.add(100, 5, URGENT)
    rig.step()
    report = rig.scheduler.report(rig.now)
    [victim] = [each.rank.request for each in held if each.preemptions]
    assert [each.request for each in report.requests if each.preemptions] == [victim]
    assert (report.preemptions, report.waiting, report.max_sequences) == (1, 1, 4)
    assert report.kv_usage == rig.scheduler.pool.usage > 0
    for sequence in [*rig.scheduler.running, held[victim]]:
        rig.scheduler.abort(sequence)
    assert rig.scheduler.report(rig.now).kv_usage == 0


# Random workloads


def random_limits(draw):
    return {
        "block_size": 4,
        "num_blocks": draw.choice([50, 120, 1000]),
        "max_num_seqs": draw.choice([2, 5, 32]),
        "max_num_batched_tokens": draw.choice([16, 64, 2048]),
        "prefix_caching": draw.random() < 0.7,
        "max_loras": draw.choice([1, 2]),
    }


def random_rank(draw):
    flow = draw.choice([0, 0, 0, 1, 2, 3])
    return Rank(
        request=draw.getrandbits(30),
        priority=draw.choice([0, 0, 0, 10, -10]),
        flow=flow,
        weight=(1, 1, 0.5, 4)[flow],
        standing=draw.choice(list(Standing)),
        pinned=draw.random() < 0.1,
        unseen=draw.random() < 0.3,
        key=draw.randrange(2),
        key_standing=draw.choice([Standing.PLAIN, *Standing]),
    )


def add_request(rig, draw, rank):
    """Add a random request, which may be a list of prompts, and return its sequences."""
    adapter = draw.choice([None, None, "a", "b", "c"])
    sequences = []
    for _ in range(draw.choice([1, 1, 1, 1, 6])):
        prompt, family = draw.randint(1, 100), (adapter, draw.randrange(3))
        hashes = [(family, block) for block in range(draw.randint(0, prompt // 4))]
        sequences.append(rig.add(prompt, draw.choice([1, 5, 20, 80]), rank, hashes, adapter))
    return sequences


def random_run(seed, rank_of=random_rank, has_arbiter=True):
    """Yield the rig before each step of a random workload, until every answer has ended."""
    draw = random.Random(seed)
    rig = Rig(has_arbiter, **random_limits(draw))
    sequences, aborted = [], set()
    for number in range(10_000):
        if number < 300 and draw.random() < 0.1:
            sequences += add_request(rig, draw, rank_of(draw))
        if sequences and draw.random() < 0.02:
            aborted.add(victim := draw.choice(sequences))
            rig.scheduler.abort(victim)
        if number >= 300 and all(each.ended for each in sequences):
            break
        yield rig
    assert all(each.length == each.max_length for each in sequences if each not in aborted)
    assert rig.scheduler.pool.usage == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_every_answer_ends_and_nobody_is_preempted_in_vain(seed):
    for rig in random_run(seed):
        waiting = set(rig.scheduler.waiting)
        step, plan = rig.step(), rig.arbiter.last_plan
        if plan and plan.preempted and not any(each.blocks or each.ended for each in waiting):
            # Running jobs used up the step, and the room is kept for the one that it was made for.
            first = rig.scheduler.waiting[0]
            assert step.tokens == plan.max_tokens
            assert first in waiting
            assert rig.scheduler.blocks_to_start(first) <= rig.scheduler.spare_blocks


def test_the_random_workloads_do_preempt_and_pace():
    for rig in random_run(seed=1):
        rig.step()
    report = rig.scheduler.report(rig.now)
    assert report.preemptions > 0 < report.paced_steps


@pytest.mark.parametrize("seed", SEEDS)
def test_one_tenant_alone_gets_the_steps_that_it_would_with_no_arbiter(seed):
    def one_tenant(draw):
        return replace(
            random_rank(draw), priority=0, flow=0, key=0, key_standing=Standing.PLAIN, weight=1
        )

    def steps(has_arbiter):
        taken = filter(None, (rig.step() for rig in random_run(seed, one_tenant, has_arbiter)))
        return [(step.ms, [each.rank.request for each in step.caught_up]) for step in taken]

    assert steps(True) == steps(False)


def state_of(scheduler):
    queued = *scheduler.running, *scheduler.waiting
    jobs = [[copy.copy(getattr(job, name)) for name in job.__slots__] for job in queued]
    return jobs, {name: copy.copy(value) for name, value in vars(scheduler.pool).items()}


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_deciding_changes_nothing_and_gives_the_same_plan_again(seed):
    for number, rig in enumerate(itertools.islice(random_run(seed), 150)):
        arguments = rig.scheduler, TRUE_COST, number % 2 == 0, number, rig.now
        before = state_of(rig.scheduler)
        assert decide(*arguments) == decide(*arguments)
        assert state_of(rig.scheduler) == before
        rig.step()


@pytest.mark.parametrize("rank", [LIGHT, URGENT], ids=["light", "higher band"])
@pytest.mark.parametrize("seed", SEEDS[:6])
def test_nothing_starves_under_an_endless_stream_of_favoured_requests(seed, rank):
    draw = random.Random(seed)
    rig = Rig(**random_limits(draw))
    backlog = [each for _ in range(3) for each in add_request(rig, draw, HEAVY)]
    stream = []
    for number in range(3000):
        stream = [each for each in stream if not each.ended]
        if len(stream) < 4:
            favoured = replace(rank, flow=100 + number)
            stream.append(rig.add(draw.randint(1, 60), draw.randint(1, 20), favoured))
        rig.step()
        rig.now += MAX_WAIT / 50
        if all(each.ended for each in backlog):
            return
    pytest.fail(f"still open: {[each.generated for each in backlog if not each.ended]}")


@pytest.mark.parametrize("rank", [LIGHT, URGENT])
def test_a_floods_old_backlog_does_not_go_before_a_favoured_request(rank):
    rig = Rig(max_num_seqs=4)
    for _ in range(40):
        rig.add(10, 1000, HEAVY)
    rig.run(3)
    rig.now += 2 * MAX_WAIT
    favoured = rig.add(10, 5, rank)
    rig.step()
    assert favoured.generated == 1
