"""The default gate: each rule in the flow core, then all of them over simulated engines."""

import pytest

from policies import Reading
from policies.engine_estimate import FORECAST_SECONDS
from router.flow.events import Progressed
from serving.config.file import parse_args
from serving.simulation import poisson, simulate, summarise
from tests.router.flow.harness import budget_rig, decoding, endpoint, ref


def admitted(rig, count, size, **fields):
    """Send `count` requests with prompts of `size` tokens, and return how many were admitted."""
    before = len(rig.running)
    for _ in range(count):
        decoding(rig, size, **fields)
    return len(rig.running) - before


def test_the_gate_admits_what_fits_in_the_kv_cache_and_more_once_answers_prove_short():
    rig = budget_rig()
    assert admitted(rig, 9, 1000, max_output_tokens=900) == 5
    rig = budget_rig()
    rig.finish(decoding(rig, 1000, 20, max_output_tokens=900))
    assert admitted(rig, 20, 1000, max_output_tokens=900) == 9


def test_memory_that_will_be_freed_before_the_peak_is_not_reserved_twice():
    rig = budget_rig()
    for _ in range(8):
        decoding(rig, 1000, max_output_tokens=5)
    decoding(rig, 10, max_output_tokens=1000)
    rig.wait(FORECAST_SECONDS)
    rig.read("a", Reading(rig.now, 0, 0.8, 10_000))
    assert admitted(rig, 1, 1500, max_output_tokens=5) == 1


@pytest.mark.parametrize(("used", "age", "fits"), [(0.1, 1, 1), (0.6, 1, 0), (0.1, 10, 0)])
def test_a_fresh_reading_shows_blocks_that_are_shared(used, age, fits):
    rig = budget_rig()
    admitted(rig, 6, 1000, max_output_tokens=2)
    rig.read("a", Reading(0, 0, used, 10_000))
    rig.wait(age)
    assert admitted(rig, 1, 5000, max_output_tokens=2) == fits


def test_memory_that_others_use_counts_until_the_reading_is_stale():
    rig = budget_rig()
    decoding(rig, 10, max_output_tokens=2)
    rig.read("a", Reading(0, 0, 0.9, 10_000))
    waiting = decoding(rig, 2000, max_output_tokens=2)
    assert waiting not in rig.running
    rig.wait(10)
    rig.read("a", None)
    assert waiting in rig.running


@pytest.mark.parametrize(("deferred", "more"), [(0, 0), (1, 3)])
def test_only_a_wait_for_room_shows_the_limit_on_sequences(deferred, more):
    rig = budget_rig()
    running = decoding(rig, 10, max_output_tokens=100)
    rig.send_many(1, input_tokens=10, max_output_tokens=100)
    for written in (10, 20):
        rig.wait(0.1)
        rig.progress(running, 10, written)
        rig.read("a", Reading(rig.now, 1, 0.01, 10_000, deferred))
    assert admitted(rig, 3, 10, max_output_tokens=5) == more


def test_the_gate_keeps_to_the_engines_own_limit_on_sequences():
    assert admitted(budget_rig([endpoint("a", max_sequences=8)]), 9, 10, sequences=2) == 4


@pytest.mark.parametrize("kv", [10**6, None], ids=["metrics", "none"])
@pytest.mark.parametrize("fields", [{}, {"streamed": False, "max_output_tokens": 0}], ids=str)
def test_prefill_is_capped_until_first_tokens_come(kv, fields):
    rig = budget_rig(kv=kv)
    rig.send_many(20, input_tokens=900, **fields)
    assert len(rig.running) == 3
    for request in list(rig.running):
        rig.progress(request, 900)
    assert len(rig.running) == 5


@pytest.mark.parametrize(("in_the_engine", "is_wide"), [(0.001, True), (0.1, False)])
def test_the_prefill_cap_stays_wide_behind_a_slow_gateway_but_not_a_slow_engine(
    in_the_engine, is_wide
):
    rig = budget_rig(kv=10**8)
    rounds = []
    for seconds in [0.001] * 4 + [0.1] * 16:  # at first the engine shows how quick it can be
        rig.send_many(100 - len(rig.arrivals) + len(rig.started), input_tokens=500, streamed=True)
        rounds.append(sent := list(rig.running))
        rig.wait(seconds)
        for request in sent:
            rig.event(Progressed(request, 500, 1, in_the_engine))
            rig.finish(request)
    assert (min(map(len, rounds[4:])) > 20) == is_wide


def test_unstreamed_requests_are_paced_by_the_readings():
    rig = budget_rig(kv=80_000)
    rig.send_many(60, input_tokens=1000, streamed=False, max_output_tokens=10)
    counts = [len(rig.running)]
    for waiting in (10, 0):
        rig.wait(1)
        rig.read("a", Reading(rig.now, waiting, 0.1, 80_000))
        counts.append(len(rig.running))
    assert counts == [10, 10, 25]


def test_unstreamed_requests_with_no_metrics_get_a_plain_limit():
    rig = budget_rig(kv=None)
    rig.send_many(150, input_tokens=1000, streamed=False)
    assert len(rig.running) == 100


def test_a_prompt_that_can_never_fit_goes_to_the_engine_to_be_refused():
    rig = budget_rig()
    decoding(rig, 100)
    assert rig.send(input_tokens=50_000) in rig.running


def test_a_huge_request_closes_one_replica_and_not_the_pool():
    rig = budget_rig("ab")
    admitted(rig, 2, 5000, max_output_tokens=2)
    huge, small, second = (rig.send(input_tokens=n, max_output_tokens=2) for n in (9000, 10, 9000))
    assert small not in rig.running
    rig.wait(3)
    rig.read("a", None)
    rig.progress(small, 10)
    assert rig.where(huge) != rig.where(small) and second not in rig.running


def run(flow_control, roles, workload, until):
    """Simulate a workload, and return the run and a summary of the light tenant's requests."""
    config = parse_args({"models": [{"name": "m", "roles": roles}], "flowControl": flow_control})
    result = simulate(config, workload, until=until)
    light = [each for each in result.results if each.request.tenant == "light"]
    return result, summarise(light)


def role(name="server", **engine_args):
    """Return a role with no scheduler plugin, so that only the gate protects anybody."""
    return {
        "name": name,
        "engine": "simulated",
        "engineArgs": engine_args,
        "schedulerPlugin": False,
    }


CPU = {"max-num-seqs": 8, "num-gpu-blocks-override": 1437}


@pytest.mark.parametrize(
    ("slower", "roles"),
    [
        (1, [role()]),
        (10, [role(speed=0.1)]),
        (400, [role(speed=1 / 400, **CPU)]),
        (1, [role("prefill"), role("decode")]),
    ],
    ids=["h100", "large-model", "cpu", "split"],
)
@pytest.mark.slow
def test_one_default_keeps_any_engine_fed_and_a_light_tenant_quick(slower, roles):
    seconds = 15 * slower
    workload = [
        *poisson(80 / slower, seconds, [(500, 10), (1500, 20)], tenant="flood"),
        *poisson(2 / slower, seconds, [(100, 5)], tenant="light", seed=1),
    ]
    gated, light = run({}, roles, workload, seconds)
    ungated, light_ungated = run({"saturationController": ref("none")}, roles, workload, seconds)
    assert light.ttft_p99 < 0.35 * slower < light_ungated.ttft_p50 / 3
    assert gated.tokens_per_second(3 * slower) > 0.9 * ungated.tokens_per_second(3 * slower)


def test_the_gate_holds_a_target_time_between_tokens():
    def mean_gap(**parameters):
        gate = {"saturationController": ref("token-budget", **parameters)}
        result, _ = run(gate, [role()], poisson(60, 12, [(1000, 100)]), until=12)
        done = [each for each in result.results if each.completed][-100:]
        return sum(each.latency - each.ttft for each in done) / (99 * len(done))

    assert mean_gap(targetTimeBetweenTokens="20ms") == pytest.approx(0.02, rel=0.3)
    assert mean_gap() > 0.04
