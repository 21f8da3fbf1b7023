"""`StepTimes` learns the step model's costs from the steps alone."""

import random

import pytest

from serving.simulated import scheduler
from serving.simulated.scheduler import step_ms
from serving.step_cost import MIN_STEPS, StepCost, StepTimes

TRUE_MS = scheduler.STEP_MS, scheduler.TOKEN_MS, scheduler.CONTEXT_TOKEN_MS, scheduler.TOKEN_PAIR_MS
TRUE = StepCost(*(ms / 1000 for ms in TRUE_MS))


def varied_step(draw):
    """Return the tokens, context and pairs of a step of decodes, perhaps with a prefill."""
    decodes = draw.randint(1, 200)
    chunk = draw.choice([0, draw.randint(2, 8000)])
    return decodes + chunk, decodes * draw.randint(100, 2000), chunk * draw.randint(chunk, 40_000)


def observe(times, step, slower=1.0):
    times.observe(*step, step_ms(*step) / 1000 * slower)


def test_nothing_is_claimed_before_a_few_steps():
    times, draw = StepTimes(), random.Random(0)
    for _ in range(MIN_STEPS):
        times.observe(10, 10, 10, 0.0)  # a clock too coarse to time it
        assert times.cost is None
        observe(times, varied_step(draw))
    assert times.cost is not None


@pytest.mark.parametrize(
    ("noise", "stalls", "error"), [(0, 0, 0.01), (0.1, 0, 0.1), (0.1, 0.02, 0.15)]
)
@pytest.mark.parametrize("seed", range(3))
def test_the_costs_are_recovered_through_noise_and_stalls(seed, noise, stalls, error):
    times, draw = StepTimes(), random.Random(seed)
    for _ in range(600):
        slower = 50 if draw.random() < stalls else draw.uniform(1 - noise, 1 + noise)
        observe(times, varied_step(draw), slower)
    assert times.cost == pytest.approx(TRUE, rel=error)


def test_the_costs_follow_an_engine_that_slows_down():
    times, draw = StepTimes(), random.Random(0)
    for slower in [1] * 300 + [2] * 3000:
        observe(times, varied_step(draw), slower)
    assert times.cost == pytest.approx([2 * cost for cost in TRUE], rel=0.05)


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("seed", range(3))
def test_after_only_full_steps_a_few_paced_ones_reach_the_right_length(seed, noise):
    """Full steps cannot tell the fixed cost from a token's, so the paced steps have to."""
    times, draw = StepTimes(), random.Random(seed)
    for _ in range(500):
        step = 8192, draw.randint(90_000, 110_000), 8100 * draw.randint(900, 1100)
        observe(times, step, draw.uniform(1 - noise, 1 + noise))
    for _ in range(40):
        cost = times.cost
        chunk = int(min(cost.prefill_within(3 * cost.fixed, past=0), 8191))
        step = 1 + chunk, 300, chunk * chunk / 2
        observe(times, step, draw.uniform(1 - noise, 1 + noise))
    assert step_ms(*step) == pytest.approx(4 * scheduler.STEP_MS, rel=0.2)


@pytest.mark.parametrize("past", [0, 50_000])
def test_the_prefill_that_fits_a_time_takes_that_time(past):
    assert TRUE.of_prefill(TRUE.prefill_within(0.02, past), past) == pytest.approx(0.02)
    assert TRUE.prefill_within(-1, past) == 0
