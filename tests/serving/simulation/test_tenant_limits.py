"""Tenants' rate limits and budgets in the simulator."""

from collections import Counter

from router.flow.events import Outcome
from serving.simulation import evenly, simulate
from tests.serving.simulation.configs import config


def run(limits, **fields):
    setup = config(
        objectives=[{"name": "batch", "ttl": "none"}], tenants=[{"name": "t", "limits": limits}]
    )
    return simulate(setup, evenly(1, 120, [(100, 10)], tenant="t", objective="batch", **fields))


def test_a_rate_lets_in_its_allowance_and_then_its_pace():
    outcomes = Counter(result.outcome for result in run({"requestsPerMinute": 10}).results)
    assert outcomes == {Outcome.COMPLETED: 10 + 19, Outcome.RATE_LIMITED: 91}


def test_handle_calls_wait_for_their_objectives_rate():
    limits = {"objectives": [{"name": "batch", "requestsPerMinute": 20}]}
    results = run(limits, in_cluster=True).results
    assert {result.outcome for result in results} == {Outcome.COMPLETED}
    assert round(results[-1].dispatched_at) == (120 - 20) * 3


def test_a_request_with_no_objective_takes_its_tenants_first_objective():
    tenant = {"name": "t", "objectives": ["batch"]}
    tenant["limits"] = {"objectives": [{"name": "batch", "requestsPerMinute": 1}]}
    setup = config(objectives=[{"name": "batch"}], tenants=[tenant])
    results = simulate(setup, evenly(1, 2, [(100, 10)], tenant="t")).results
    assert [result.outcome for result in results] == [Outcome.COMPLETED, Outcome.RATE_LIMITED]


def test_token_weights_are_simulated_and_not_listed_as_left_out():
    tenant = {"name": "t", "limits": {"tokensPerDay": 500}}
    setup = config(model={"tokenWeights": {"input": 10}}, tenants=[tenant])
    done = simulate(setup, evenly(1, 1, [(100, 10)], tenant="t"))
    assert (done.results[0].outcome, done.notes) == (Outcome.BUDGET_SPENT, ())


def test_an_answer_ends_where_the_budget_does():
    first, last, late, *_ = run({"tokensPerDay": 214}).results
    assert (first.output_tokens, last.output_tokens, late.outcome) == (10, 4, Outcome.BUDGET_SPENT)
