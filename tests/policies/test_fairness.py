"""The built-in fairness policies, run in the flow core.

In an order of tenants, `_` is the request with which `busy_rig` fills the replica.
"""

from random import Random

import pytest

from policies.fairness import IDLE_CREDIT, MAX_IDLE_TENANTS
from tests.router.flow.harness import Client, Load, Rig, busy_rig, ref

# virtual-token-count


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("virtual-token-count", [0.1, 0.2, 0.3, 0.4]), ("global-strict", [0.25] * 4)],
)
def test_shares_follow_the_weights(policy, expected):
    rig = Rig(slots=4, fairnessPolicy=ref(policy), weights={"b": 2, "c": 3, "d": 4})
    shares = Load(rig, *(Client(tenant) for tenant in "abcd")).run(1000)
    assert list(shares.values()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("size", [{"input_tokens": 260}, {"output_tokens": 125}])
@pytest.mark.parametrize(("policy", "share"), [("virtual-token-count", 0.5), ("round-robin", 0.9)])
def test_larger_requests_buy_no_more_service(size, policy, share):
    load = Load(Rig(slots=4, fairnessPolicy=ref(policy)), Client("large", **size), Client("small"))
    assert load.run(3000)["large"] == pytest.approx(share, abs=0.03)


def test_input_is_charged_at_dispatch():
    rig = Rig(replicas=(), slots=5)
    rig.send_many(4, "a", input_tokens=300)
    rig.send_many(4, "b", input_tokens=100)
    rig.set_replicas("r")
    assert rig.tenants(rig.started) == "abbba"


@pytest.mark.parametrize(
    ("counted_input", "output", "prices", "next_up"),
    [
        pytest.param(100, 24, {}, "a", id="less-output"),
        pytest.param(100, 26, {}, "b", id="more-output"),
        pytest.param(100, 26, {"costPerOutputToken": 1}, "a", id="cheaper-output"),
        pytest.param(160, 0, {}, "b", id="estimate-was-low"),
        pytest.param(40, 50, {}, "a", id="estimate-was-high"),
    ],
)
def test_a_running_request_is_charged_as_it_streams(counted_input, output, prices, next_up):
    rig = Rig(replicas=(), slots=2, fairnessPolicy=ref("virtual-token-count", **prices))
    streaming, _ = rig.send_many(2, "a", input_tokens=100)
    other, _ = rig.send_many(2, "b", input_tokens=150)
    rig.set_replicas("r")
    rig.progress(streaming, counted_input, output // 2)
    rig.progress(streaming, counted_input, output)
    rig.finish(other)
    assert rig.tenants(rig.started) == "ab" + next_up


def test_a_request_that_never_ran_costs_nothing():
    rig = busy_rig()
    huge = rig.send("a", input_tokens=10**6)
    for tenant in "abab":
        rig.send(tenant, input_tokens=10)
    rig.finish(huge)
    assert rig.tenants(rig.drain()) == "_abab"


def test_a_cancelled_stream_keeps_its_charge():
    rig = Rig()
    stream = rig.send("a")
    rig.send_many(2, "b", input_tokens=10)
    rig.progress(stream, 0, 500)
    rig.finish(stream)
    rig.send("a")
    assert rig.tenants(rig.drain()) == "bba"


def test_idle_time_earns_no_more_than_the_idle_credit():
    load = Load(Rig(slots=4), Client("steady"), Client("late", start=1000))
    assert load.run(1000)["steady"] == 1
    before = load.service["steady"]
    load.run(500)
    lead = load.service["late"] - (load.service["steady"] - before)
    assert lead == pytest.approx(IDLE_CREDIT, rel=0.05)
    assert load.run(100)["late"] == pytest.approx(0.5, abs=0.05)


def test_a_newcomers_counter_is_lifted_even_when_nobody_is_queued():
    rig = Rig()
    size = int(IDLE_CREDIT)
    rig.send("a", input_tokens=10 * size)
    rig.send_many(3, "b", input_tokens=size)
    rig.send_many(3, "a", input_tokens=size)
    assert rig.tenants(rig.drain()) == "abbabaa"


def test_the_idle_credit_of_several_newcomers_does_not_add_up():
    size = int(IDLE_CREDIT)
    rig = Rig()
    rig.send("a", input_tokens=100 * size)
    for tenant in "abcde":
        rig.send_many(5, tenant, input_tokens=size)
    assert rig.tenants(rig.drain()).startswith("a" + "bcde" + "abcde")


def test_a_crowd_of_newcomers_does_not_erase_a_heavy_users_debt():
    rig = busy_rig()
    rig.send("h", input_tokens=10_000)
    rig.send_many(3, "s", input_tokens=10)
    rig.finish(0)
    rig.finish(1)
    for number in range(2 * MAX_IDLE_TENANTS):
        rig.finish(rig.send(f"visitor-{number}"))
    rig.send("h")
    assert rig.tenants(rig.drain()) == "sssh"


@pytest.mark.parametrize(
    ("policy", "holds"), [("virtual-token-count", True), ("round-robin", False)]
)
def test_backlogged_tenants_stay_within_the_papers_bound(policy, holds):
    rng, slots, weights = Random(1), 3, {"a": 1, "b": 2, "c": 0.5}
    clients = [Client(t, 10, rng.randint(1, 60), rng.randint(1, 12)) for t in weights]
    load = Load(Rig(slots=slots, weights=weights, fairnessPolicy=ref(policy)), *clients)
    most_in_flight = slots * max(c.input_tokens + c.output_tokens for c in clients)
    spreads = []
    for _ in range(2000):
        load.run(1)
        service = [load.service[tenant] / weight for tenant, weight in weights.items()]
        spreads.append(max(service) - min(service))
    assert (max(spreads) <= 2 * most_in_flight / min(weights.values())) == holds


# round-robin


@pytest.mark.parametrize(("policy", "share"), [("round-robin", 0.5), ("global-strict", 0.9)])
def test_a_flood_gets_one_turn_like_anyone(policy, share):
    rig = Rig(slots=2, fairnessPolicy=ref(policy), weights={"flood": 5})
    shares = Load(rig, Client("flood", threads=90), Client("light", threads=10)).run(2500)
    assert shares["flood"] == pytest.approx(share, abs=0.02)


def test_a_flow_that_empties_takes_no_more_turns():
    rig = busy_rig(fairnessPolicy=ref("round-robin"))
    for tenant in "aaabcc":
        rig.send(tenant)
    assert rig.tenants(rig.drain()) == "_abcaca"


def test_a_cancel_does_not_use_up_a_turn():
    rig = busy_rig(fairnessPolicy=ref("round-robin"))
    cancelled, *_ = [rig.send(tenant) for tenant in "aab"]
    rig.finish(cancelled)
    assert rig.tenants(rig.drain()) == "_ab"


# global-strict


def test_global_strict_with_fcfs_serves_in_order_of_arrival():
    rig = busy_rig(fairnessPolicy=ref("global-strict"), orderingPolicy=ref("fcfs"))
    for tenant in "aaabac":
        rig.send(tenant)
    assert rig.tenants(rig.drain()) == "_aaabac"


def test_deadlines_compete_across_tenants_as_heads_change():
    rig = busy_rig(fairnessPolicy=ref("global-strict"))
    last, third = rig.send("a", ttft=9), rig.send("b", ttft=5)
    first, second = rig.send("a", ttft=2), rig.send("c", ttft=3)
    rig.finish(rig.send("b", ttft=1))
    assert rig.drain() == [0, first, second, third, last]
