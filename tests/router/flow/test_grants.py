"""An answer ends where its tenant's budget does, however many run at once."""

import random

import pytest

from router.flow.events import Arrival, Finished, Outcome, RecoveredRequest
from tests.router.flow.harness import MODEL, endpoint
from tests.router.flow.test_quotas import OTHER, WAITS, answer, limit, limited, two_models, used


def most(rig, request):
    return rig.running[request].max_output_tokens


def write_all(rig, request):
    """End a request that has written as much as it was allowed to."""
    arrival = rig.arrivals[request]
    output = most(rig, request) or arrival.max_output_tokens * arrival.sequences
    rig.progress(request, arrival.input_tokens, output)
    rig.finish(request)


@pytest.mark.parametrize(("sequences", "allowed"), [(1, 890), (4, 888)])
@pytest.mark.parametrize("asked", [None, 5000])
def test_an_answer_may_take_all_that_is_left_and_no_more(asked, sequences, allowed):
    rig = limited(tokensPerDay=1000, tokensPerMonth=9000)
    answer(rig, 50, 50)
    request = rig.send(input_tokens=10, max_output_tokens=asked, sequences=sequences)
    assert most(rig, request) == allowed


def test_a_large_max_tokens_is_served_up_to_what_is_left_at_the_models_weights():
    rig = two_models(weights={"output": 8}, tokensPerMonth=200_000)
    answer(rig, 17_514, 0)
    request = rig.send(model=OTHER, input_tokens=86, max_output_tokens=32_000)
    assert most(rig, request) == (200_000 - 17_514 - 86) / 8


def test_a_request_that_the_budget_covers_or_whose_output_is_free_is_left_as_it_is():
    rig = two_models(weights={"output": 0}, tokensPerDay=1000)
    requests = [
        rig.send(max_output_tokens=900),
        rig.send(max_output_tokens=0),
        rig.send(model=OTHER),
    ]
    assert [most(rig, request) for request in requests] == [None] * 3


def test_only_a_prompt_that_leaves_no_token_is_rejected():
    rig = limited(tokensPerDay=100)
    assert rig.rejected[rig.send(input_tokens=100)] is Outcome.BUDGET_SPENT
    assert most(rig, rig.send(input_tokens=99)) == 1


@pytest.mark.parametrize(("left", "burst", "first"), [("1M", 80, 131_072), ("64M", 1000, 500_000)])
def test_open_ended_requests_neither_block_nor_cut_others_while_the_budget_is_ample(
    left, burst, first
):
    rig = limited(slots=2000, tokensPerDay=left)
    open_ended = rig.send_many(burst)
    bounded = rig.send(max_output_tokens=20_000)
    assert list(rig.running) == [*open_ended, bounded] and most(rig, bounded) is None
    assert most(rig, open_ended[0]) == first
    assert min(most(rig, request) for request in open_ended) >= 8192
    assert used(rig, "tokensPerDay") == 0


def test_a_tenant_with_long_answers_waits_in_place_of_being_cut():
    rig = limited(tokensPerDay=320_000)
    rig.progress(first := rig.send(), 0, 20_000)
    rig.finish(first)
    rig.send_many(9)
    assert [most(rig, request) for request in rig.running] == [131_072, 80_000, 80_000]


@pytest.mark.parametrize("limits", [{}, {"concurrency": 2}])
def test_near_the_end_others_wait_for_what_comes_back_and_hold_up_no_other_tenant(limits):
    rig = limited(tokensPerDay=1000, **limits)
    first, second, third = rig.send_many(3, input_tokens=10)
    other = rig.send("u")
    assert list(rig.running) == [first, other] and not rig.rejected
    rig.progress(first, 10, 90)
    rig.finish(first)
    assert most(rig, second) == 890
    write_all(rig, second)
    assert rig.rejected == {third: Outcome.BUDGET_SPENT}


def test_what_is_queued_holds_none_of_the_budget():
    rig = two_models(slots=1, tokensPerDay=1000)
    rig.send("u")
    rig.send_many(5)
    assert most(rig, rig.send(model=OTHER)) == 1000


@pytest.mark.parametrize("limits", [{}, {"tokensPerDay": 2000}])
def test_a_budget_that_is_raised_or_removed_lets_the_waiting_go(limits):
    rig = limited(tokensPerDay=1000)
    requests = rig.send_many(2)
    limit(rig, **limits)
    assert list(rig.running) == requests


def test_a_request_keeps_its_grant_through_a_pause():
    rig = limited(slots=1, tokensPerDay=1000)
    request = rig.send(priority=-1, resumable=True, input_tokens=100)
    rig.progress(request, 100, 20)
    urgent = rig.send("u", priority=1)
    rig.pause()
    rig.finish(urgent)
    assert most(rig, request) == 900


def test_a_request_keeps_its_grant_under_a_new_router():
    rig = limited(tokensPerDay=1000)
    arrival = Arrival(100, MODEL, "t", input_tokens=10)
    rig.event(RecoveredRequest(arrival, answer=endpoint("a"), max_output_tokens=390))
    assert most(rig, rig.send()) == 600


@pytest.mark.parametrize("seed", range(20))
def test_under_any_traffic_no_budget_is_overrun_and_no_grant_is_left(seed):
    draw, batch = random.Random(seed), {"name": "batch", "tokensPerDay": 50_000}
    limits = {"tokensPerMonth": 200_000, "objectives": [batch]}
    rig = two_models(slots=3, weights={"input": 2, "output": 3}, **limits)
    for _ in range(300):
        step, running, live = draw.random(), list(rig.running), rig.open_requests()
        if step < 0.5:
            rig.send(
                model=draw.choice([MODEL, OTHER]),
                objective=draw.choice([None, "batch"]),
                priority=draw.randint(0, 1),
                input_tokens=draw.randint(1, 500),
                max_output_tokens=draw.choice([None, 10, 500, 30_000]),
                sequences=draw.choice([1, 1, 3]),
                **draw.choice([{}, {"ttl": 2}, WAITS]),
            )
        elif step < 0.6 and running:
            write_all(rig, draw.choice(running))
        elif step < 0.8 and live:
            rig.running.pop(request := draw.choice(live), None)
            rig.event(Finished(request, (0, 0)))
        elif step < 0.85 and running:
            rig.requeue(draw.choice(running))
        elif step < 0.9:
            limit(rig, **limits, **draw.choice([{}, {"concurrency": 2}, {"requestsPerMinute": 99}]))
        else:
            rig.wait(draw.random())
    while rig.open_requests():
        while rig.running:
            write_all(rig, next(iter(rig.running)))
        rig.wait(1)
    for budget in rig.machine.accounts.budgets:
        assert 0 <= budget.left(rig.now) < budget.limit and not budget.grants
