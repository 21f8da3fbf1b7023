from collections import Counter

from router.flow.messages import Outcome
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
