"""A request that only some replicas may take holds nobody up, and is not starved."""

from collections import Counter

import pytest

from router.flow.config import TenantLimits
from router.flow.events import LimitsChanged, Outcome
from router.flow.preemption import HEADROOM_WINDOW
from tests.router.flow.harness import MODEL, Rig, budget_rig, decoding, endpoint, ref

ISOLATING = ["virtual-token-count", "round-robin"]


def with_adapters(name, max_adapters=None):
    return endpoint(name, adapters=frozenset("xyz"), max_adapters=max_adapters)


def serve(rig, rounds, **fields):
    """Finish the oldest request so many times, each time sending another like it."""
    served = []
    for _ in range(rounds):
        served.append(rig.arrivals[next(iter(rig.running))])
        rig.finish(served[-1].id)
        rig.send(served[-1].tenant, adapter=served[-1].adapter, **fields)
    return served


# Waiting for particular replicas.


@pytest.mark.parametrize("need", [{"adapter": "x"}, {"endpoint": "a"}])
@pytest.mark.parametrize("priority", [0, 1])
def test_those_behind_it_use_the_other_replicas(need, priority):
    rig = Rig([with_adapters("a"), "b", "c"])
    first, *waiting = rig.send_many(4, priority=priority, **need)
    plain = rig.send_many(2)
    assert rig.started == [first, *plain]
    assert [each for each in rig.drain() if each in waiting] == waiting


def test_a_large_request_keeps_its_claim_while_small_ones_would_fit():
    rig = budget_rig([with_adapters("a"), "b"])
    holders = [decoding(rig, 2000, adapter="x", max_output_tokens=2) for _ in range(4)]
    large = rig.send(adapter="x", input_tokens=6000, max_output_tokens=2)
    for holder in holders[:3]:
        assert large not in rig.running
        small = [decoding(rig, 500, max_output_tokens=2) for _ in range(5)]
        assert {rig.where(each) for each in small} == {"b"}
        rig.finish(holder)
    assert rig.where(large) == "a"


@pytest.mark.parametrize("leave", ["cancel", "expire"])
def test_a_claim_that_ends_passes_to_the_next(leave):
    rig = Rig([with_adapters("a"), "b"])
    running, claimer, follower = (rig.send(adapter="x", ttl=ttl) for ttl in (9, 1, 9))
    if leave == "cancel":
        rig.finish(claimer)
    rig.wait(2)
    rig.send_many(2, ttl=50)
    rig.finish(running)
    assert rig.where(follower) == "a"
    assert rig.rejected == ({claimer: Outcome.TTL_EXPIRED} if leave == "expire" else {})


def test_a_higher_band_passes_a_claim():
    rig = Rig([with_adapters("a"), "b"])
    running, _ = rig.send_many(2, adapter="x")
    _, urgent = rig.send_many(2, priority=1)
    rig.finish(running)
    assert rig.where(urgent) == "a"


def test_a_claim_preempts_sheddable_work():
    rig = Rig([with_adapters("a"), "b"])
    batch = rig.send(adapter="x", priority=-1)
    urgent = rig.send(adapter="x")
    assert rig.pause() == [batch] and rig.where(urgent) == "a"


@pytest.mark.parametrize(("policy", "share"), [("virtual-token-count", 0.75), ("round-robin", 0.5)])
def test_the_fairness_policy_divides_the_claimed_replica(policy, share):
    rig = Rig([with_adapters("a"), "b"], fairnessPolicy=ref(policy), weights={"u": 3})
    rig.send_many(40, "t", adapter="x", input_tokens=1000)
    rig.send_many(5, "u", adapter="x", input_tokens=1000)
    served = Counter(each.tenant for each in serve(rig, 200, input_tokens=1000))
    assert served["u"] / 200 == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("policy", ISOLATING)
def test_claims_win_no_more_than_their_tenants_share(policy):
    rig = Rig([with_adapters("a"), with_adapters("b"), "c"], fairnessPolicy=ref(policy))
    rig.send_many(20, "t", adapter="x", input_tokens=1000)
    rig.send_many(20, "u", input_tokens=1000)
    served = Counter(each.tenant for each in serve(rig, 300, input_tokens=1000))
    assert 0.3 < served["t"] / 300 < 0.52


def test_a_claim_does_not_get_round_its_tenants_concurrency():
    rig = Rig([with_adapters("a"), "b"])
    rig.event(LimitsChanged({"t": TenantLimits.model_validate({"concurrency": 1})}))
    other = rig.send("u", adapter="x")
    claimer, plain = rig.send(adapter="x"), rig.send()
    rig.finish(other)
    assert list(rig.running) == [plain]
    rig.finish(plain)
    assert list(rig.running) == [claimer]


def test_what_is_parked_for_room_counts_as_queued():
    rig = Rig([with_adapters("a"), "b"])
    rig.send_many(4, adapter="x")
    assert rig.core.take_traffic(MODEL, 0).firm.queued == 3
    assert [(flow.queued, flow.running) for flow in rig.band_snapshots()[0].flows] == [(3, 1)]


# Adapter slots.


def test_a_replica_whose_slots_are_in_use_takes_no_other_adapter():
    rig = Rig([with_adapters("a", 2)], slots=9)
    x, y, z = (rig.send(adapter=name) for name in "xyz")
    base = rig.send()
    assert rig.started == [x, y, base]
    rig.finish(y)
    assert z in rig.running


def test_an_adapter_goes_to_a_replica_that_has_a_slot():
    rig = Rig([with_adapters("a", 1), with_adapters("b", 1)], slots=9)
    x = rig.send(adapter="x")
    assert rig.where(x) not in {rig.where(each) for each in rig.send_many(5, adapter="y")}


@pytest.mark.parametrize("policy", ISOLATING)
@pytest.mark.parametrize("tenant", ["t", "other"])
@pytest.mark.parametrize("replicas", ["a", "ab"])
def test_an_adapter_gets_its_turn_under_a_flood_for_another(policy, tenant, replicas):
    rig = Rig([with_adapters(name, 1) for name in replicas], slots=4, fairnessPolicy=ref(policy))
    rig.send_many(12, adapter="x", input_tokens=10)
    rig.send(tenant, adapter="y", input_tokens=10)
    assert "y" in [each.adapter for each in serve(rig, 21, input_tokens=10)]


def test_only_one_slot_is_drained():
    rig = Rig([with_adapters("a", 1), with_adapters("b", 1)], slots=4)
    running = rig.send_many(30, adapter="x", input_tokens=10)[:8]
    rig.send("other", adapter="y")
    for request in running[:6]:
        rig.finish(request)
    assert sorted(replica.in_flight for replica in rig.model.pool.ready) == [1, 4]


@pytest.mark.parametrize(
    ("count", "priority", "at_once"), [(1, 0, True), (20, 1, True), (20, 0, False)]
)
def test_a_light_tenant_or_a_higher_band_drains_a_slot_at_once(count, priority, at_once):
    rig = Rig([with_adapters("a", 1)], slots=20)
    rig.send_many(10, adapter="x")
    rig.wait(1)
    rig.send_many(count, "other", adapter="y", priority=priority)
    rig.wait(1)
    rig.read("a", None)
    assert (rig.send(adapter="x") not in rig.running) == at_once


def test_two_busy_adapters_take_turns_of_a_full_batch():
    rig = Rig([with_adapters("a", 1)], slots=4)
    rig.send_many(20, "t", adapter="x")
    rig.send_many(20, "u", adapter="y")
    served = "".join(each.adapter for each in serve(rig, 60))
    assert "xxxxyyyy" * 3 in served


# Requests that would close a replica.

LIST = {"sequences": 1000, "input_tokens": 5000, "max_output_tokens": 10}


@pytest.mark.parametrize("other", [{"tenant": "u"}, {"priority": 1}])
@pytest.mark.parametrize(
    "size", [LIST, {"sequences": 4, "input_tokens": 12_000}], ids=["sequences", "memory"]
)
def test_lists_leave_one_replica_open_for_others_and_block_nobody(other, size):
    rig = budget_rig([endpoint(name, max_sequences=8) for name in "ab"])
    rig.finish(rig.send(**other))
    first, second, _ = rig.send_many(3, **size)
    plain, own = decoding(rig, 10, **other), decoding(rig, 10)
    assert list(rig.running) == [first, plain, own]
    closed = rig.where(first)
    rig.finish(first)
    assert rig.where(second) == closed


def test_lists_take_every_replica_once_nobody_else_is_in_use():
    rig = budget_rig([endpoint(name, max_sequences=8) for name in "ab"])
    rig.finish(rig.send("u"))
    lists = rig.send_many(2, **LIST)
    rig.wait(HEADROOM_WINDOW - 1)
    assert list(rig.running) == lists[:1]
    rig.wait(2)
    assert list(rig.running) == lists


def test_lists_take_every_replica_that_has_a_plugin():
    rig = budget_rig("ab")
    rig.report("a")
    rig.report("b")
    rig.finish(rig.send("u"))
    assert rig.send_many(2, **LIST) == list(rig.running)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_list_is_charged_for_all_its_sequences(streamed):
    rig = Rig()
    many = rig.send("l", streamed=streamed, **LIST)
    rig.send("l")
    rig.send_many(40, "s", input_tokens=1000)
    rig.progress(many, 5000, 10_000)
    # Its 5,000 tokens of input and 10,000 of output cost as much as 25 of the others.
    assert rig.tenants(rig.drain())[1:].index("l") == 25
