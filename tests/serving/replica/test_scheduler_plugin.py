"""The plugin on vLLM's real `Scheduler` and `AsyncScheduler`, with a stand-in model runner."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from router.engine_protocol import Rank, Standing
from serving.arbiter import FIRST_PREEMPTIONS, TOKENS_PER_PREEMPTION, Arbiter, Plan
from serving.replica.scheduler import Scheduler
from serving.replica.scheduler_plugin import MAX_STALLED_STEPS
from serving.simulated import scheduler as simulated
from serving.step_cost import StepCost

pytestmark = pytest.mark.vllm

FLOOD = Rank(flow=1, weight=1.0)
LIGHT = Rank(flow=2, weight=1.0, standing=Standing.LIGHT)
RANKS = [
    *[FLOOD] * 4,
    *[LIGHT] * 2,
    Rank(flow=3, weight=2.0, standing=Standing.OWED, unseen=True),
    Rank(priority=10, flow=4, weight=1.0),
    Rank(priority=-10, flow=5, weight=1.0),
    Rank(priority=-10, flow=5, weight=1.0, pinned=True),
]
FEATURES = {
    "plain": {},
    "small cache": {"slots": 16, "blocks": 40},
    "no prefix cache": {"prefix_caching": False, "blocks": 48},
    "priority policy": {"policy": "priority", "blocks": 48},
    "whole prompts": {"chunked": False},
    "adapters": {"max_loras": 2, "slots": 8},
    "connector": {"connector": True, "blocks": 64},
    "sliding window": {"second_group": "window", "slots": 8},
    "mamba": {"second_group": "mamba", "slots": 8, "blocks": 64},
}
SETUPS = {
    f"{name}, {'async' if is_async else 'sync'}": features | {"is_async": is_async}
    for name, features in FEATURES.items()
    for is_async in (False, True)
}
SETUPS["drafts, sync"] = {"drafts": True}
SETUPS["connector, pipeline"] = SETUPS["connector, async"] | {"in_flight": 3}
MOST_STEPS = 5000

both_schedulers = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@pytest.fixture(scope="module")
def vllm():
    from tests.serving.replica import stand_in  # only now, as vLLM is slow to import

    return stand_in


@dataclass
class Arrival:
    name: str
    step: int
    prompt: list[int]
    length: int
    rank: Rank
    adapter: int
    aborted_at: int | None


def workload(seed, adapters=0, sharing=True):
    draw = random.Random(seed)
    prefixes = [[], *([list(draw.randbytes(size)) for size in (40, 100)] if sharing else [])]
    arrivals = []
    for index in range(40):
        rank, step = draw.choice(RANKS), draw.randrange(150)
        most = 30 if rank is LIGHT else 280
        prompt = draw.choice(prefixes) + list(draw.randbytes(draw.randint(2, most)))
        aborted_at = step + draw.randrange(30) if draw.random() < 0.1 else None
        length, adapter = draw.randint(1, most // 4), draw.randint(0, adapters)
        arrivals.append(Arrival(str(index), step, prompt, length, rank, adapter, aborted_at))
    return arrivals


def play(engine, arrivals, after_step=lambda: None):
    """Run a workload to its end, and return the tokens that each step gave each request."""
    steps = []
    while len(steps) < 200 or engine.is_busy:
        for each in arrivals:
            if each.step == len(steps):
                engine.add(each.name, each.prompt, each.length, each.rank, each.adapter)
            if each.aborted_at == len(steps):
                engine.abort(each.name)
        steps.append(engine.step())
        after_step()
        assert len(steps) < MOST_STEPS, "something starves"
    return steps


def check_books(engine):
    """Assert that vLLM has its own settings, and each unfinished request in just one queue."""
    scheduler, setup = engine.scheduler, engine.setup
    queued = [*scheduler.running, *scheduler.waiting, *scheduler.kv_holding_waiting]
    unfinished = [name for name, each in scheduler.requests.items() if not each.is_finished()]
    assert sorted(request.request_id for request in queued) == sorted(unfinished)
    assert scheduler.max_num_scheduled_tokens == setup.step_tokens
    assert scheduler.policy.value == setup.policy
    assert type(scheduler.waiting).__name__.lower().startswith(setup.policy)


def check_ending(vllm, engine, arrivals):
    for each in arrivals:
        output = engine.outputs[each.name]
        length = each.length if each.aborted_at is None else len(output)
        assert output == vllm.answer(each.prompt, length)
    assert engine.free_blocks == engine.setup.blocks
    assert not engine.plugin.jobs


class Watched(Arbiter):
    """An arbiter that checks each preemption that it orders against the bounds."""

    def plan(self, engine, now):
        plan = super().plan(engine, now)
        for job in plan.preempted if plan else ():
            earned = job.request.num_output_tokens // TOKENS_PER_PREEMPTION
            assert job.request.num_preemptions < FIRST_PREEMPTIONS + earned
            assert not job.rank.pinned
        return plan


@pytest.mark.parametrize("features", SETUPS.values(), ids=SETUPS)
def test_every_answer_ends_with_the_right_tokens_and_no_block_leaks(vllm, features):
    last_reports = []
    for seed in range(5):
        engine = vllm.Engine(vllm.Setup(**features), Watched())
        arrivals = workload(seed, adapters=4 if engine.setup.max_loras else 0)
        play(engine, arrivals, lambda engine=engine: check_books(engine))
        assert not engine.plugin.fault
        check_ending(vllm, engine, arrivals)
        last_reports.append(engine.reports[-1])
    assert {(report.kv_usage, report.waiting) for report in last_reports} == {(0, 0)}
    assert sum(report.preemptions for report in last_reports) > 0
    assert sum(report.paced_steps for report in last_reports) > 0


def steps_until(engine, condition):
    for steps in range(MOST_STEPS):
        if condition():
            return steps
        engine.step()
    raise AssertionError("it never happened")


def flood(engine, count, prompt, length):
    draw = random.Random(0)
    return [
        engine.add(f"flood{index}", list(draw.randbytes(prompt)), length, FLOOD)
        for index in range(count)
    ]


@pytest.mark.parametrize("lacking", ["a slot", "memory"])
@pytest.mark.parametrize("features", SETUPS.values(), ids=SETUPS)
def test_a_light_request_takes_no_more_than_it_lacks_within_a_few_steps(vllm, features, lacking):
    size = {"slots": 4, "blocks": 400} if lacking == "a slot" else {"slots": 64, "blocks": 100}
    engine = vllm.Engine(vllm.Setup(**features | size))
    held = flood(engine, 4 if lacking == "a slot" else 12, prompt=290, length=100)
    steps_until(engine, lambda: len(engine.outputs["flood0"]) >= 6)
    before = sum(request.num_preemptions for request in held)

    engine.add("light", [1] * 290, 4, LIGHT)

    assert steps_until(engine, lambda: engine.outputs["light"]) <= 4 * engine.setup.in_flight
    assert sum(request.num_preemptions for request in held) - before == 1
    assert not any(request.is_finished() for request in held)


def test_drafts_do_not_use_up_the_tokens_that_a_light_request_is_given(vllm):
    engine = vllm.Engine(vllm.Setup(slots=64, blocks=2000, drafts=True), WithFixedCosts())
    flood(engine, 40, prompt=4, length=200)
    steps_until(engine, lambda: engine.outputs["flood39"])
    engine.add("light", [1] * 10, 4, LIGHT)
    assert engine.step()["light"] == 10


def test_nobody_is_preempted_for_a_request_until_its_grammar_is_compiled(vllm):
    engine = vllm.Engine(vllm.Setup())
    held = flood(engine, 4, prompt=10, length=100)
    engine.step()
    light = engine.add("light", [1] * 10, 4, LIGHT)
    light.status = vllm.RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    light.structured_output_request = SimpleNamespace(grammar=None)
    engine.step()
    assert not any(request.num_preemptions for request in held)
    light.structured_output_request.grammar = object()
    assert "light" in engine.scheduler.schedule().num_scheduled_tokens


@both_schedulers
def test_step_times_are_learned_and_a_light_answer_is_paced(vllm, is_async):
    engine = vllm.Engine(vllm.Setup(slots=64, blocks=2000, is_async=is_async))
    play(engine, workload(0))
    cost = engine.arbiter.step_times.cost
    assert cost.fixed == pytest.approx(vllm.step_seconds(0, 0, 0), rel=0.02)
    assert cost.token == pytest.approx(vllm.step_seconds(1, 0, 0) - cost.fixed, rel=0.02)

    flood(engine, 20, prompt=1000, length=4)
    engine.add("light", [1] * 10, 40, LIGHT)
    steps_until(engine, lambda: engine.outputs["light"])
    began = engine.now
    steps_until(engine, lambda: len(engine.outputs["light"]) == 40)
    assert (engine.now - began) / 39 < vllm.step_seconds(512, 0, 0) / 3
    assert engine.outputs["flood0"]


class Stingy(Arbiter):
    """An arbiter that gives every step fewer tokens than a block has."""

    def plan(self, engine, now):
        return Plan([], list(engine.running), list(engine.waiting), 8, len(engine.waiting))


@both_schedulers
@pytest.mark.parametrize("beside_a_decode", [False, True])
def test_a_prompt_that_fits_no_paced_step_gets_a_whole_one(vllm, is_async, beside_a_decode):
    engine = vllm.Engine(vllm.Setup(chunked=False, is_async=is_async), Stingy())
    if beside_a_decode:
        engine.add("decode", [1], 200, LIGHT)
    engine.add("whole", [2] * 100, 1, FLOOD)
    waited = steps_until(engine, lambda: engine.outputs["whole"])
    assert waited <= (MAX_STALLED_STEPS if beside_a_decode else 1) + 3


def breaking(method, after):
    """Return an arbiter one of whose methods raises, once it has been called so many times."""
    calls = iter(range(after))

    def broken(self, *args):
        if next(calls, None) is None:
            raise RuntimeError("injected")
        return getattr(Arbiter, method)(self, *args)

    return type("Broken", (Arbiter,), {method: broken})()


class Forgetful(Arbiter):
    def plan(self, engine, now):
        plan = super().plan(engine, now)
        if plan and plan.preempted:
            plan.waiting.pop()
        return plan


def with_another_preempt(base):
    class Other(base):
        def _preempt_request(self, request, timestamp, reason):
            raise AssertionError("the cache is large enough that vLLM preempts nobody")

    return Other


def without_a_hook(base):
    def init(self, **arguments):
        base.__init__(self, **arguments)
        del self.requires_kv_delivery

    return type("Other", (base,), {"__init__": init})


FAULTS = {
    "plan": (lambda: {"arbiter": breaking("plan", 60)}, "injected"),
    "report": (lambda: {"arbiter": breaking("report", 60)}, "injected"),
    "added": (lambda: {"arbiter": breaking("added", 20)}, "injected"),
    "removed": (lambda: {"arbiter": breaking("removed", 5)}, "injected"),
    "lost request": (lambda: {"arbiter": Forgetful()}, "each request once"),
    "other signature": (lambda: {"subclass": with_another_preempt}, "TypeError"),
    "missing hook": (lambda: {"subclass": without_a_hook}, "has no requires_kv_delivery"),
}


@both_schedulers
@pytest.mark.parametrize(("fault", "said"), FAULTS.values(), ids=FAULTS)
def test_after_a_fault_vllm_schedules_by_itself(vllm, caplog, is_async, fault, said):
    engine = vllm.Engine(vllm.Setup(blocks=400, is_async=is_async, policy="priority"), **fault())
    arrivals = workload(1)
    play(engine, arrivals, lambda: check_books(engine))
    check_ending(vllm, engine, arrivals)
    assert [report for report in engine.reports if report.fault] == [engine.reports[-1]]
    assert said in engine.reports[-1].fault
    assert caplog.text.count("scheduler plugin is off") == 1


@pytest.mark.parametrize(
    ("is_async", "diffusion", "base"),
    [
        (False, None, "Scheduler"),
        (True, None, "AsyncScheduler"),
        (False, SimpleNamespace(canvas_length=None), "DiffusionScheduler"),
        (True, SimpleNamespace(canvas_length=None), "DiffusionAsyncScheduler"),
    ],
)
def test_the_named_class_builds_the_scheduler_that_vllm_would(vllm, is_async, diffusion, base):
    arguments = vllm.scheduler_arguments(vllm.Setup(is_async=is_async))
    arguments["vllm_config"].diffusion_config = diffusion
    arguments["vllm_config"].scheduler_config.scheduler_cls = Scheduler
    classes = type(Scheduler(**arguments)).__mro__
    assert next(cls for cls in classes if cls.__module__.startswith("vllm.")).__name__ == base
    assert any(cls.__module__ == Scheduler.__module__ for cls in classes) == (not diffusion)


class SimulatedEngine:
    """The simulated engine's scheduler, which `play` drives as it does vLLM's."""

    def __init__(self, vllm, setup):
        limits = simulated.SchedulerLimits(
            setup.slots, setup.step_tokens, vllm.BLOCK, setup.blocks, setup.prefix_caching
        )
        self.scheduler = simulated.Scheduler(limits, WithFixedCosts())
        self._sequences = {}

    @property
    def is_busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, name, prompt, length, rank, adapter):
        self._sequences[name] = simulated.Sequence(len(prompt), length, rank=rank)
        self.scheduler.add(self._sequences[name])

    def abort(self, name):
        self.scheduler.abort(self._sequences[name])

    def step(self):
        if not self.is_busy or not (step := self.scheduler.begin_step()):
            return 0, set()
        emitting = self.scheduler.end_step(step)
        return step.tokens, {name for name, each in self._sequences.items() if each in emitting}


class WithFixedCosts(Arbiter):
    """An arbiter that knows what steps cost, and for which no time passes."""

    def __init__(self):
        super().__init__()
        cost = StepCost(0.007, 0.0002, 1e-7, 1e-9)
        self.step_times = SimpleNamespace(cost=cost, observe=lambda *step: None)

    def plan(self, engine, now):
        return super().plan(engine, 0.0) if engine.running or engine.waiting else None


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize(("slots", "blocks"), [(4, 400), (16, 40), (6, 70), (64, 2000)])
def test_the_simulated_engine_makes_the_same_steps(vllm, slots, blocks, prefix_caching):
    setup = vllm.Setup(slots, blocks, prefix_caching=prefix_caching)
    for seed in range(4):
        arrivals = workload(seed, sharing=False)
        real, had, emitting = vllm.Engine(setup, WithFixedCosts()), {}, []

        def note_tokens(real=real, had=had, emitting=emitting):
            lengths = {name: len(output) for name, output in real.outputs.items()}
            emitting.append({name for name in lengths if lengths[name] > had.get(name, 0)})
            had.update(lengths)

        tokens = [sum(step.values()) for step in play(real, arrivals, note_tokens)]
        expected = [step for step in zip(tokens, emitting, strict=True) if step[0]]
        assert [
            step for step in play(SimulatedEngine(vllm, setup), arrivals) if step[0]
        ] == expected
