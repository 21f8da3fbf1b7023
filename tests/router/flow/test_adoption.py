from router.flow.events import (
    Arrival,
    LoadKnown,
    LoadUnknown,
    Outcome,
    RecoveredRequest,
    Reject,
    ReplicaLost,
    Revoke,
)
from tests.router.flow.harness import MODEL, Rig, endpoint


def adopt(rig, request, model=MODEL, **fields):
    return rig.event(RecoveredRequest(Arrival(request, model, "t"), **fields))


def held_rig(**settings):
    rig = Rig(**settings)
    rig.event(LoadUnknown())
    return rig


def test_waiting_requests_go_by_age_whatever_their_ids_and_the_bounds():
    rig = held_rig(maxRequests=1)
    fresh = rig.send()
    for request, age in ((100, 1), (300, 3), (200, 2)):
        adopt(rig, request, age=age)
    assert not rig.running
    rig.event(LoadKnown())
    assert rig.drain() == [300, 200, 100, fresh]


def test_a_waiting_request_has_its_whole_ttl_again_and_a_paused_one_its_whole_pause():
    rig = held_rig(defaultRequestTTL=2, maxPause=5)
    adopt(rig, 100, age=8)
    adopt(rig, 200, age=90, was_paused=True, output_tokens=3)
    rig.wait(1.9)
    assert not rig.rejected
    rig.wait(3)
    assert rig.rejected == {100: Outcome.TTL_EXPIRED}
    rig.wait(0.2)
    assert rig.rejected[200] is Outcome.PAUSE_EXPIRED


def test_running_requests_pass_no_gate_and_fill_a_replica_that_is_not_yet_known():
    rig = Rig(replicas=())
    running = {"answer": endpoint("a"), "input_tokens": 10, "output_tokens": 5}
    for request in (100, 200):
        assert adopt(rig, request, **running) == []
    rig.set_replicas("a")
    assert (rig.replica("a").in_flight, rig.replica("a").tokens) == (2, 30)
    rig.send()
    assert not rig.running
    assert rig.event(ReplicaLost(MODEL, "a")) == [Revoke(100, 0), Revoke(200, 1)]


def test_a_request_that_is_reported_twice_has_one_place():
    rig = Rig()
    for _ in range(2):
        adopt(rig, 100, answer=endpoint("a"))
    assert rig.replica("a").in_flight == 1


def test_of_a_model_that_is_gone_only_the_running_go_on():
    rig = Rig()
    assert adopt(rig, 100, model="gone") == [Reject(100, Outcome.NO_ENDPOINTS, retry_after=5)]
    assert adopt(rig, 200, model="gone", answer=endpoint("a")) == []
    assert rig.core.snapshots.request(200) is None
