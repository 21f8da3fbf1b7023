"""A new tenant name on each request wins one tenant's share, and real new tenants lose nothing."""

import itertools
from collections import Counter

import pytest

from router.engine_protocol import Standing
from router.flow.newcomers import MAX_PASSES, MAX_SEEN_ONCE
from tests.router.flow.harness import Client, Load, Rig, busy_rig, decoding, ref

ISOLATING = ["virtual-token-count", "round-robin"]


def use_up_passes(rig):
    for number in range(MAX_PASSES):
        rig.finish(rig.send(f"once-{number}"))


def answers_to_steady(rig, names, rounds=440):
    """Keep "steady" and a caller with these names backlogged, and return the share of "steady"."""
    for _ in range(20):
        rig.send("steady", input_tokens=2000)
        rig.send(next(names), input_tokens=2000)
    served = Counter()
    for _ in range(rounds):
        request = next(iter(rig.running))
        steady = rig.arrivals[request].tenant == "steady"
        served[steady] += 1
        rig.finish(request)
        rig.send("steady" if steady else next(names), input_tokens=2000)
    return served[True] / rounds


@pytest.mark.parametrize(
    ("policy", "weights", "share"),
    [
        ("virtual-token-count", {"steady": 10}, 10 / 11),
        ("virtual-token-count", {}, 0.5),
        ("round-robin", {"steady": 10}, 0.5),
    ],
)
def test_made_up_names_share_one_tenants_share(policy, weights, share):
    rig = Rig(weights=weights, fairnessPolicy=ref(policy))
    names = (f"name-{number}" for number in itertools.count())
    assert answers_to_steady(rig, names) == pytest.approx(share, abs=0.03)


def test_a_name_that_is_used_twice_counts_as_a_real_tenant():
    names = (f"name-{number // 2}" for number in itertools.count())
    assert answers_to_steady(Rig(), names) < 0.1


def test_made_up_names_are_one_flow_in_the_engine_and_not_light():
    rig = Rig(slots=100)
    rig.send_many(30, "flood", input_tokens=100)
    use_up_passes(rig)
    rig.wait(1)
    ranks = [rig.running[rig.send(f"name-{n}", input_tokens=100)].rank for n in range(40)]
    assert len({rank.flow for rank in ranks}) == 1
    assert ranks[0].standing is Standing.LIGHT
    assert {rank.standing for rank in ranks[20:]} == {Standing.PLAIN}


@pytest.mark.parametrize("policy", ISOLATING)
@pytest.mark.parametrize("passes", [True, False])
def test_a_new_tenant_beside_an_unlisted_flood_is_quick_from_its_first_request(policy, passes):
    rig = Rig(fairnessPolicy=ref(policy))
    rig.send_many(50, "f", input_tokens=1000)
    if not passes:
        use_up_passes(rig)
    for _ in range(20):
        rig.finish(next(iter(rig.running)))
    rig.send("l", input_tokens=100)
    assert rig.tenants(rig.drain()).index("l") <= 2


@pytest.mark.slow
@pytest.mark.parametrize("policy", ISOLATING)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_crowd_of_unlisted_tenants_gets_equal_shares_from_the_start(policy, threads):
    clients = [Client(f"t{number}", threads, 2000, 1) for number in range(200)]
    load = Load(Rig(slots=20, fairnessPolicy=ref(policy)), *clients)
    load.run(300)
    answers = [load.completed[client.tenant] for client in clients]
    assert min(answers) >= 24 and max(answers) <= 36 and not load.rig.rejected


def test_a_waiting_first_request_joins_its_tenant_once_the_name_returns():
    rig = busy_rig()
    use_up_passes(rig)
    for number in range(20):
        rig.send(str(number % 10) + "-" * (number // 10), input_tokens=1000)
    first, second = rig.send_many(2, "real", input_tokens=10)
    order = rig.drain()
    assert order.index(first) < order.index(second) <= 3


def test_snapshots_keep_the_true_names():
    rig = Rig()
    use_up_passes(rig)
    running, _ = rig.send("p", body_bytes=5), rig.send("q", body_bytes=7)
    flows = rig.band_snapshots()[0].flows
    assert [(f.tenant, f.queued, f.running, f.body_bytes) for f in flows] == [
        ("p", 0, 1, 0),
        ("q", 1, 0, 7),
    ]
    assert rig.snapshots.request(running).tenant == "p"


def test_listed_tenants_and_those_that_came_back_outlast_any_number_of_made_up_names():
    rig = Rig(slots=9, weights={"listed": 1})
    rig.send_many(2, "regular")
    for number in range(MAX_SEEN_ONCE + 1):
        rig.finish(rig.send(f"name-{number}"))
    flows = [
        rig.running[decoding(rig, 1, tenant=t)].rank.flow for t in ("listed", "regular", "p", "q")
    ]
    assert len(set(flows)) == 3 and flows[2] == flows[3]
