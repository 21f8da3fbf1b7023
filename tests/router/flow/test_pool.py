"""Which replica a request goes to, and the load that it is counted as there."""

import random

import pytest

from policies import Reading
from policies.picking import LeastWork
from policies.token_budget import TokenBudget
from router.flow.events import Outcome, Prefilled, ReplicaLost, Revoke
from tests.router.flow.harness import MODEL, Rig, endpoint, ref

WITH_ADAPTER = endpoint("b", adapters=frozenset({"lora"}))


def prefill(name, group="g"):
    return endpoint(name, stage="prefill", group=group)


def decode(name, group="g"):
    return endpoint(name, stage="decode", group=group)


def pair(rig, request):
    return rig.running[request].prefill.endpoint, rig.where(request)


def books(replica):
    return (
        replica.in_flight,
        replica.unanswered,
        replica.prefill_tokens + replica.unseen_tokens,
        replica.tokens,
    )


def test_a_replicas_load_follows_a_request_through_its_life():
    rig = Rig()
    request = rig.send(input_tokens=100)
    assert books(rig.replica("a")) == (1, 1, 100, 100)
    rig.progress(request, 80, 5)
    assert books(rig.replica("a")) == (1, 0, 0, 85)
    rig.finish(request)
    assert books(rig.replica("a")) == (0, 0, 0, 0)


def test_a_replica_that_leaves_and_returns_is_still_full():
    rig = Rig()
    first, _ = rig.send_many(2)
    rig.set_replicas()
    rig.set_replicas("a")
    assert rig.started == [first]


def test_a_draining_replica_gets_nothing_new():
    rig = Rig("ab")
    on_a, *_ = rig.send_many(3)
    rig.set_replicas("b")
    assert rig.finish(on_a) == []


def test_lowering_the_concurrency_limit_stops_nothing_and_raising_it_dispatches():
    rig = Rig(slots=3)
    first, *_ = rig.send_many(10)
    assert rig.configure(slots=2) == []
    assert rig.finish(first) == []
    assert len(rig.configure(slots=5)) == 3


def test_prefill_and_decode_are_reserved_at_once_in_one_group():
    rig = Rig([prefill("p1", "1"), decode("d2", "2"), prefill("p2", "2"), decode("d1", "1")])
    rig.send_many(3, input_tokens=10)
    assert {pair(rig, request) for request in rig.running} == {("p1", "d1"), ("p2", "d2")}
    assert {books(replica) for replica in rig.model.pool.ready} == {(1, 1, 10, 10)}


def test_half_a_group_takes_nothing():
    rig = Rig([prefill("p1", "1"), decode("d2", "2")])
    request = rig.send()
    assert not rig.running
    rig.set_replicas(prefill("p1", "1"), decode("d2", "2"), decode("d1", "1"))
    assert pair(rig, request) == ("p1", "d1")


def test_prefill_frees_its_slot_when_done_and_its_tokens_when_decode_answers():
    rig = Rig([prefill("p"), decode("d1"), decode("d2")])
    first, second = rig.send(input_tokens=100), rig.send(input_tokens=7)
    assert (rig.started, rig.replica("d2").in_flight) == ([first], 0)
    rig.event(Prefilled(first))
    assert pair(rig, second) == ("p", "d2")
    assert books(rig.replica("p")) == (1, 1, 7, 107)
    rig.progress(first, 100, 1)
    assert books(rig.replica("p")) == (1, 1, 7, 7)


def test_a_failed_prefill_frees_both_and_is_retried_on_another():
    rig = Rig([prefill("p1"), prefill("p2"), decode("d")])
    request = rig.send(input_tokens=10)
    rig.requeue(request, failed_on="p1")
    assert pair(rig, request) == ("p2", "d")
    assert (rig.replica("p1").tokens, rig.replica("d").tokens) == (0, 10)


def test_losing_a_prefill_replica_revokes_only_what_it_is_still_working_on():
    rig = Rig([prefill("p"), decode("d")], slots=2)
    done, working = rig.send_many(2)
    rig.event(Prefilled(done))
    revoked = rig.event(ReplicaLost(MODEL, "p"))
    assert revoked == [Revoke(working, rig.running[working].answer.attempt)]


def test_an_adapters_requests_go_only_where_it_is_loaded():
    rig = Rig(["a", WITH_ADAPTER], slots=2)
    rig.send_many(3, adapter="lora")
    assert [rig.where(request) for request in rig.running] == ["b", "b"]


@pytest.mark.parametrize("fairness", ["virtual-token-count", "round-robin"])
def test_requests_for_a_missing_adapter_block_nobody_and_keep_their_order(fairness):
    rig = Rig()
    waiting = [rig.send(tenant, adapter="lora", priority=1) for tenant in "xyz"]
    plain = rig.send()
    rig.configure(fairnessPolicy=ref(fairness))
    assert rig.drain() == [plain]
    rig.set_replicas("a", WITH_ADAPTER)
    assert rig.drain() == waiting


def test_requests_for_a_missing_adapter_expire_or_can_be_cancelled():
    rig = Rig()
    cancelled, expires = rig.send_many(2, adapter="lora", ttl=1)
    rig.finish(cancelled)
    rig.wait(1)
    assert rig.set_replicas(WITH_ADAPTER) == []
    assert rig.rejected == {expires: Outcome.NO_ENDPOINTS}


def test_requests_for_a_missing_adapter_are_bounded_and_make_room():
    rig = Rig(maxRequests=3)
    flood = rig.send_many(5, "flood", adapter="lora")
    assert list(rig.rejected) == flood[3:]
    rig.send_many(2, "other")
    assert list(rig.rejected) == [*flood[3:], flood[2]]


REPLICAS = "abcdefghijkl"
asked = []  # how many replicas the gate was asked about, each time


class CountingGate(TokenBudget):
    def should_dispatch(self, state, request, replicas, now):
        asked.append(len(replicas))
        return super().should_dispatch(state, request, replicas, now)


class NoShortlist(LeastWork):
    def shortlist(self, state, request, replicas):
        return replicas


def placements(picker):
    """Light load and then overload, on replicas of uneven memory, with shared prefixes."""
    gate = ref(f"{__name__}:CountingGate")
    rig = Rig(REPLICAS, saturationController=gate, replicaPicker=ref(picker))
    for name in REPLICAS:
        rig.read(name, Reading(rig.now, 0, 0.0, 6000))
    draw = random.Random(0)
    places = []
    for step in range(400):
        prefix = (draw.randrange(8),)
        size = draw.randrange(100, 1500)
        rig.send(input_tokens=size, prefix_hashes=prefix, prefix_block_tokens=64)
        rig.wait(0.01)
        for request in draw.sample(list(rig.running), min(2, len(rig.running))):
            rig.progress(request, rig.arrivals[request].input_tokens, 1)
        if rig.running and draw.random() < (0.9 if step < 200 else 0.4):
            places.append((done := draw.choice(list(rig.running)), rig.where(done)))
            rig.finish(done)
    return places


def test_a_shortlist_spares_the_gate_and_changes_no_choice():
    asked.clear()
    with_shortlist = placements("least-work")
    assert asked[:50] == [3] * 50 and 12 in asked
    assert placements(f"{__name__}:NoShortlist") == with_shortlist
