"""Keys and batch jobs in the simulator, which runs the real core, window and arbiter."""

import pytest

from router.batches.window import AHEAD
from serving.simulation import Request, assign, evenly, read_trace, simulate
from tests.serving.simulation.configs import config, limit

BATCH = [{"name": "batch", "priority": -1, "ttl": "none"}]


@pytest.mark.slow
def test_a_key_is_quick_beside_a_flood_only_if_the_flood_is_another_keys():
    def slowest(key):
        flood = assign(evenly(300, 2, [(1500, 200)]), key="heavy")
        light = evenly(2, 2, [(300, 20)], start=2, key=key)
        results = simulate(config(), [*flood, *light], replicas=1, until=5).results
        return max(each.ttft or 5 for each in results if each.request.input_tokens == 300)

    assert slowest("light") < 0.25 < slowest("heavy")


def test_a_jobs_lines_are_fed_a_window_at_a_time():
    lines = [Request(0, 50, 5, objective="batch")] * (2 * AHEAD)
    run = simulate(config(limit(4), objectives=BATCH), [], jobs=[lines], replicas=1)
    assert [each.completed for each in run.results] == [True] * len(lines)
    assert run.samples[0].queued == AHEAD


def test_a_trace_may_name_each_requests_key(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,input_tokens,output_tokens,key\n0,9,9,ann\n1,9,9,\n")
    assert [request.key for request in read_trace(trace)] == ["ann", None]
