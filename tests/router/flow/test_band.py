"""Bands are strict, follow the objectives, and can be changed with requests in them."""

import pytest

from tests.router.flow.harness import Client, Load, Rig, busy_rig, ref


@pytest.mark.parametrize(("priority", "share"), [(1, 1.0), (0, 0.5)])
def test_a_backlogged_band_takes_everything_from_those_below(priority, share):
    shares = Load(Rig(slots=4), Client("high", priority=priority), Client("low")).run(500)
    assert shares["high"] == pytest.approx(share, abs=0.02)


def test_a_lower_band_gets_what_the_higher_leaves():
    load = Load(Rig(slots=4), Client("high", threads=1, priority=1), Client("low", priority=-1))
    assert 0.7 < load.run(500)["low"] < 0.9


def test_any_priority_has_its_place():
    rig = busy_rig()
    sent = {p: rig.send(priority=p) for p in (0, -(2**31), 7, -1, 2**31 - 1)}
    assert rig.drain()[1:] == [sent[priority] for priority in sorted(sent, reverse=True)]


def test_a_band_may_have_its_own_fairness():
    rig = busy_rig(priorityBands=[{"priority": 1, "fairnessPolicy": ref("global-strict")}])
    for priority, tenants in [(0, "xxyy"), (1, "aabb")]:
        for tenant in tenants:
            rig.send(tenant, priority=priority, input_tokens=10)
    assert rig.tenants(rig.drain()) == "_aabbxyxy"


def test_an_objectives_band_is_made_once():
    rig = Rig(priorities=[-5])
    band = rig.bands[-5]
    rig.send_many(3, priority=-5)
    rig.drain()
    rig.configure(priorities=[-5, 9], maxRequests=3, weights={"t": 2})
    assert rig.bands.keys() == {-5, 0, 9}
    assert rig.bands[-5] is band


def test_a_deleted_objectives_band_stays_until_it_has_drained():
    rig = busy_rig(priorities=[5])
    low, high = rig.send(), rig.send(priority=5)
    rig.configure()
    assert rig.drain() == [0, high, low]
    assert rig.bands.keys() == {0}


@pytest.mark.parametrize(
    ("change", "order"),
    [
        ({"fairnessPolicy": ref("global-strict")}, [2, 1, 4, 3]),
        ({"fairnessPolicy": ref("round-robin")}, [2, 4, 1, 3]),
        ({"orderingPolicy": ref("fcfs")}, [1, 3, 2, 4]),
        ({"maxRequests": 1, "maxRequestsPerFlow": 1, "defaultRequestTTL": "1ms"}, [2, 4, 1, 3]),
        ({"weights": {"a": 0.1}}, [2, 4, 3, 1]),
        ({"saturationController": ref("none"), "replicaPicker": ref("round-robin")}, [2, 4, 1, 3]),
    ],
)
def test_a_change_applies_to_what_is_queued_and_loses_none_of_it(change, order):
    rig = busy_rig()
    for tenant, ttft in [("a", 2), ("a", 1), ("b", 4), ("b", 3)]:
        rig.send(tenant, ttft=ttft, input_tokens=10)
    rig.configure(**change)
    rig.wait(1)
    rig.progress(0)
    assert rig.drain() == [0, *order]


def test_new_weights_move_the_shares():
    load = Load(Rig(slots=4), Client("a"), Client("b"))
    assert load.run(300)["a"] == pytest.approx(0.5, abs=0.02)
    load.rig.configure(slots=4, weights={"a": 3})
    assert load.run(300)["a"] == pytest.approx(0.75, abs=0.02)


def test_spelling_out_a_policys_defaults_does_not_reset_it():
    rig = Rig()
    stream, _ = rig.send_many(2, "a")
    rig.send_many(2, "b", input_tokens=10)
    rig.progress(stream, 0, 500)
    rig.configure(fairnessPolicy=ref("virtual-token-count", costPerInputToken=1))
    assert rig.tenants(rig.drain()) == "abba"
