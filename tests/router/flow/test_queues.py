"""Whose turn it is, within a band and between bands, and who leaves when the queues are full."""

import pytest

from router.flow.config import QueueCapacity
from router.flow.events import Outcome
from tests.router.flow.harness import Client, Load, Rig, busy_rig, ref


def band(**keys):
    return {"priorityBands": [{"priority": 0, **keys}]}


@pytest.mark.parametrize(
    ("bound", "outcome"),
    [
        ({"maxRequests": 3}, Outcome.SATURATED),
        ({"maxBytes": 300}, Outcome.SATURATED),
        (band(maxRequests=3), Outcome.SATURATED),
        (band(maxBytes=399), Outcome.SATURATED),
        ({"maxRequestsPerFlow": 3}, Outcome.FLOW_LIMIT),
        ({"maxBytesPerFlow": 300}, Outcome.FLOW_LIMIT),
        (band(maxRequestsPerFlow=3) | {"maxRequestsPerFlow": 1}, Outcome.FLOW_LIMIT),
        (band(maxBytesPerFlow=300), Outcome.FLOW_LIMIT),
    ],
)
def test_a_capacity_rejects_the_excess_until_there_is_room(bound, outcome):
    rig = busy_rig(**bound)
    sent = rig.send_many(5, body_bytes=100)
    rig.finish(0)
    rig.send(body_bytes=100)
    assert rig.rejected == dict.fromkeys(sent[3:], outcome)


def test_flow_and_band_capacities_leave_the_others_alone():
    rig = busy_rig(maxRequestsPerFlow=1, **band(maxRequests=2))
    for tenant, priority in [("a", 0), ("b", 0), ("a", -1), ("a", 1)]:
        rig.send(tenant, priority=priority)
    refused = rig.send("c")
    assert rig.rejected == {refused: Outcome.SATURATED}


def test_a_request_that_can_go_at_once_meets_no_capacity():
    rig = Rig(maxBytes=10)
    request = rig.send(body_bytes=1000)
    assert (rig.started, rig.rejected) == ([request], {})


def test_room_is_made_by_the_newest_of_the_longest_queue_of_the_lowest_band():
    rig = busy_rig(maxRequests=9)
    rig.send_many(5, "higher")
    long = [rig.send("long", priority=-1, ttft=ttft) for ttft in (9, 5, 1)]
    short = rig.send("short", priority=-1)
    rig.send_many(4, "newcomer")
    assert list(rig.rejected) == [long[2], long[1], short, long[0]]


def test_for_a_capacity_on_bytes_the_longest_queue_is_the_heaviest():
    rig = busy_rig(maxBytes=1000)
    rig.send_many(10, "many", body_bytes=10)
    heavy = rig.send_many(3, "heavy", body_bytes=300)
    rig.send("urgent", priority=1, body_bytes=500)
    assert list(rig.rejected) == [heavy[2], heavy[1]]


def test_a_lower_band_never_displaces_a_higher():
    rig = busy_rig(maxRequests=3)
    rig.send_many(3, "flood")
    low = rig.send(priority=-1)
    assert list(rig.rejected) == [low]


def test_a_flood_cannot_lock_others_out():
    load = Load(Rig(slots=2, maxRequests=10), Client("flood", 40), Client("light", 4))
    assert load.run(200)["light"] == pytest.approx(0.5, abs=0.03)
    assert {load.rig.arrivals[request].tenant for request in load.rig.rejected} == {"flood"}


def test_a_newcomer_that_cannot_get_in_costs_nobody_their_place_or_turn():
    rig = busy_rig(maxBytes=100, fairnessPolicy=ref("round-robin"))
    queued = [rig.send(t, priority=-1, body_bytes=n) for t, n in [("a", 50), ("b", 20), ("c", 30)]]
    too_large = rig.send(body_bytes=101)
    assert list(rig.rejected) == [too_large]
    assert rig.band_snapshots()[-1].size == QueueCapacity(requests=3, bytes=100)
    assert rig.drain() == [0, *queued]


def test_after_limits_are_lowered_a_newcomer_displaces_only_its_own_size():
    rig = busy_rig()
    flood = rig.send_many(10, "flood", body_bytes=10)
    rig.configure(maxRequests=2, maxBytes=20, **band(maxRequests=2))
    assert not rig.rejected
    rig.send("other", body_bytes=10)
    assert list(rig.rejected) == flood[-1:]


def test_a_caller_that_waits_for_room_is_not_rejected_counted_or_displaced():
    rig = busy_rig(maxRequests=1, maxRequestsPerFlow=1)
    rig.send_many(5, priority=-1, waits_for_room=True)
    rig.send()
    assert len(rig.drain()) == 7


def test_a_retry_is_not_rejected_counted_or_displaced():
    rig = Rig("ab", maxRequests=1)
    retry, _ = rig.send_many(2, priority=-1)
    rig.set_replicas("b")
    rig.send()
    rig.requeue(retry)
    refused = rig.send()
    rig.drain()
    assert (list(rig.rejected), rig.started[-1]) == ([refused], retry)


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
    assert rig.band_snapshots().keys() == {-5, 0, 9}
    assert rig.bands[-5] is band


def test_a_deleted_objectives_band_stays_until_it_has_drained():
    rig = busy_rig(priorities=[5])
    low, high = rig.send(), rig.send(priority=5)
    rig.configure()
    assert rig.drain() == [0, high, low]
    assert rig.band_snapshots().keys() == {0}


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
