"""Dispatch, expiry, a blocked request, changes of config, and requests from an earlier Router."""

import math
from unittest.mock import ANY

import pytest

from policies import Reading
from router.flow.config import FlowControl, PoolSettings
from router.flow.events import (
    Arrival,
    AttemptFailed,
    Configured,
    Finished,
    LoadKnown,
    LoadUnknown,
    MetricsSeen,
    Outcome,
    Prefilled,
    Progressed,
    RecoveredRequest,
    Reject,
    ReplicaLost,
    ReplicasChanged,
    Revoke,
)
from tests.router.flow.harness import MODEL, Rig, budget_rig, busy_rig, decoding, endpoint, ref

TOKEN_CAP = ref("tests.policies.own_policies:TokenCap", maxTokens=100)


def test_a_request_expires_at_its_own_ttl_else_its_bands_else_the_default():
    rig = busy_rig(defaultRequestTTL=30, priorityBands=[{"priority": 1, "defaultRequestTTL": 20}])
    due = [rig.send(priority=1, ttl=10), rig.send(priority=1), rig.send()]
    patient = rig.send(ttl=math.inf)
    for count in (1, 2, 3):
        assert rig.core.next_timer == 10 * count
        rig.wait(10)
        assert rig.rejected == dict.fromkeys(due[:count], Outcome.TTL_EXPIRED)
    assert rig.core.next_timer == math.inf
    assert rig.drain() == [0, patient]


def test_an_expired_request_is_not_dispatched_when_the_timer_is_late():
    rig = busy_rig()
    late = rig.send(ttl=1)
    rig.now = 1
    assert rig.finish(0) == [Reject(late, Outcome.TTL_EXPIRED, rule=ANY)]


def test_no_timer_frees_a_running_requests_place():
    rig = busy_rig()
    rig.wait(10**6)
    rig.send()
    assert (rig.started, rig.rejected) == ([0], {})


def test_nothing_passes_a_head_that_does_not_fit_until_it_expires():
    rig = Rig(saturationController=TOKEN_CAP, orderingPolicy=ref("fcfs"))
    first = rig.send(input_tokens=50)
    rig.send(input_tokens=60, ttl=5)
    small, lower = rig.send(input_tokens=1), rig.send(input_tokens=1, priority=-1)
    assert rig.started == [first]
    rig.wait(5)
    assert rig.started == [first, small, lower]


def test_a_token_that_passes_the_turn_to_a_request_that_fits_dispatches_it():
    rig = Rig(saturationController=TOKEN_CAP)
    rig.finish(rig.send("b", input_tokens=13))  # a little more service than "a" is about to have
    stream = rig.send("a", input_tokens=10)
    rig.progress(stream, 10, 1)
    rig.send("a", input_tokens=100)
    small = rig.send("b", input_tokens=1)
    assert list(rig.running) == [stream]
    rig.progress(stream, 10, 2)
    assert list(rig.running) == [stream, small]


def test_with_no_replica_requests_wait_and_that_is_why_they_are_rejected():
    rig = Rig(replicas=(), maxRequests=2)
    expires, waits, no_room = rig.send(ttl=1), rig.send(), rig.send()
    rig.wait(5)
    assert rig.rejected == dict.fromkeys([no_room, expires], Outcome.NO_ENDPOINTS)
    rig.set_replicas("a")
    assert rig.started == [waits]


def test_events_about_what_has_ended_or_never_was_are_ignored():
    rig = Rig()
    rig.finish(ended := rig.send())
    rig.send_many(2)
    events = [
        Finished(ended),
        Progressed(ended, 1, 1),
        Prefilled(ended),
        AttemptFailed(ended, "a"),
        ReplicaLost(MODEL, "unknown"),
        MetricsSeen("unknown", "a", Reading(0, 0, 0)),
        ReplicasChanged("unknown", [endpoint("a")]),
    ]
    assert [rig.event(event) for event in events] == [[]] * len(events)
    assert rig.replica("a").in_flight == 1


def test_a_retry_takes_its_old_place_on_another_replica():
    rig = Rig("ab")
    failed, other, later = rig.send_many(3)
    rig.requeue(failed)
    assert list(rig.running) == [other]
    rig.finish(other)
    assert (rig.where(failed), rig.where(later)) == ("b", "a")
    assert rig.started[2:] == [failed, later]


def test_a_retry_is_rejected_when_only_the_replica_that_failed_it_is_ready():
    rig = busy_rig()
    assert rig.requeue(0) == [Reject(0, Outcome.ENGINE_ERROR)]


def test_a_retry_waits_for_a_replica_with_what_was_left_of_its_ttl():
    rig = Rig(replicas=())
    request = rig.send(ttl=10)
    rig.wait(4)
    rig.set_replicas("a")
    rig.wait(100)
    rig.set_replicas()
    rig.requeue(request)
    assert rig.core.next_timer == 110
    rig.set_replicas("a")
    assert rig.where(request) == "a"


def test_a_retrys_input_is_charged_once():
    rig = Rig(replicas=())
    failed, _ = rig.send_many(2, "a", input_tokens=100)
    rig.send_many(3, "b", input_tokens=60)
    rig.set_replicas("r")
    rig.set_replicas("s")
    rig.requeue(failed)
    rig.drain()
    assert rig.tenants(rig.started) == "ab" + "abab"


def test_a_lost_replicas_attempts_are_revoked_but_hold_their_place_until_reported():
    rig = Rig("ab", slots=2)
    lost = [request for request in rig.send_many(4) if rig.where(request) == "a"]
    rig.set_replicas("b")
    revoked = rig.event(ReplicaLost(MODEL, "a"))
    assert revoked == [Revoke(request, rig.running[request].answer.attempt) for request in lost]
    assert rig.replica("a").in_flight == 2
    rig.requeue(lost[0])
    rig.finish(lost[1])
    assert rig.replica("a").in_flight == 0


def test_models_share_no_queue():
    rig = busy_rig()
    control = FlowControl.model_validate({"maxRequests": 1})
    rig.event(Configured(dict.fromkeys([MODEL, "other"], PoolSettings(control)), {}))
    rig.event(Arrival(100, "other", "t"))
    request = rig.send()
    assert (rig.started, rig.rejected) == ([0, request], {})


def test_removing_a_model_rejects_what_waits_and_lets_the_rest_finish():
    rig = busy_rig()
    waiting = rig.send()
    rig.event(Configured({}, {}))
    late = rig.send()
    assert rig.rejected == dict.fromkeys([waiting, late], Outcome.NO_ENDPOINTS)
    rig.progress(0, 3, 4)
    assert rig.replica("a").tokens == 7


@pytest.mark.parametrize("end", [Rig.finish, Rig.requeue])
def test_a_removed_model_is_forgotten_with_its_last_request(end):
    rig = busy_rig()
    rig.event(Configured({}, {}))
    end(rig, 0)
    assert not rig.snapshots.model_names()


def test_a_model_that_is_put_back_still_counts_what_is_running():
    rig = busy_rig()
    rig.event(Configured({}, {}))
    rig.configure()
    rig.set_replicas("a")
    request = rig.send()
    assert rig.started == [0]
    assert rig.drain() == [0, request]


WITH_ADAPTER = endpoint("a", adapters=frozenset({"x"}))
PATIENT = {"adapter": "x", "ttl": math.inf, "waits_for_room": True}


def test_a_request_with_no_ttl_keeps_none_once_its_adapter_is_back():
    rig = Rig([WITH_ADAPTER, "b"], maxPause=100)
    rig.send(adapter="x")
    rig.send_many(3, **PATIENT)
    rig.set_replicas("b")
    rig.wait(1)
    rig.set_replicas(WITH_ADAPTER, "b")
    rig.wait(500)
    assert (rig.rejected, rig.drain()) == ({}, [0, 1, 2, 3])


def test_other_changes_do_not_prolong_the_wait_for_an_adapter_that_is_gone():
    rig = Rig(["b"], maxPause=100)
    stranded = rig.send(**PATIENT)
    for _ in range(3):
        rig.wait(40)
        rig.set_replicas("b")
    assert rig.rejected == {stranded: Outcome.NO_ENDPOINTS}


def test_a_request_that_is_shed_as_it_is_parked_ends_once():
    rig = Rig()
    rig.now = 1e6  # so that its deadline rounds to now
    request = rig.send(adapter="x", ttft=1e-12, sheds_on_miss=True)
    assert rig.rejected == {request: Outcome.NO_ENDPOINTS}


def test_a_band_that_is_owed_and_at_its_ceiling_does_not_hold_back_a_higher_one():
    band = {"priority": -10, "ceiling": 0.7, "minShare": 0.1}
    rig = budget_rig([endpoint("a", max_sequences=10)], kv=10**6, priorityBands=[band])
    running = [decoding(rig, 100, priority=10) for _ in range(7)]
    owed = rig.send(priority=-10, input_tokens=100)
    rig.progress(running[0], 100, 2)
    assert {owed, rig.send(priority=10, input_tokens=100)} <= rig.running.keys()


def test_a_ceiling_holds_for_unstreamed_requests_on_an_engine_with_no_metrics():
    rig = budget_rig(kv=0, priorityBands=[{"priority": -10, "ceiling": 0.5}])
    rig.send_many(200, priority=-10, streamed=False, input_tokens=100)
    assert len(rig.running) == 50


def test_unstreamed_victims_are_known_to_free_their_unseen_output():
    rig = budget_rig(kv=100_000)
    rig.send_many(90, priority=-10, streamed=False, input_tokens=30, max_output_tokens=1050)
    rig.wait(20)
    rig.read("a", Reading(rig.now, 0, 0.95, 100_000))
    rig.send(priority=10, input_tokens=6000, max_output_tokens=100)
    assert len(rig.pausing) == 3  # each holds 1,056 tokens, and 3,100 are lacking


def test_a_request_with_a_huge_output_does_not_block_the_pool():
    rig = budget_rig("abcd", kv=100_000)
    for _ in range(4):
        decoding(rig, 10)
    rig.send("wide", input_tokens=10, sequences=128, max_output_tokens=1000)
    others = rig.send_many(3, "other", input_tokens=10)
    rig.wait(3)
    rig.read("a", Reading(rig.now, 0, 0, 100_000))
    assert set(others) <= rig.running.keys()


def full_engine(kv_usage):
    """Four streams run, and readings show a fifth waiting in the engine."""
    rig = budget_rig(kv=100_000)
    running = [decoding(rig, 10, priority=-10, resumable=True) for _ in range(4)]
    rig.send(priority=-10, input_tokens=10, resumable=True)
    for second in (2, 3):
        rig.wait(1)
        for request in running:
            rig.progress(request, 10, second)
        rig.read("a", Reading(rig.now, 1, kv_usage, 100_000))
    return rig


def test_an_engines_sequence_limit_is_learned_so_that_a_pause_frees_a_real_slot():
    rig = full_engine(kv_usage=0.01)
    urgent = rig.send(priority=10, input_tokens=10)
    assert sorted(rig.pause()) == [3, 4]
    assert urgent in rig.running


def test_a_learned_limit_ages_and_is_not_learned_from_a_full_cache():
    aged = full_engine(kv_usage=0.01)
    aged.wait(61)
    for rig in (aged, full_engine(kv_usage=0.95)):
        assert rig.send(priority=10, input_tokens=10) in rig.running
        assert not rig.pausing


def adopt(rig, request, model=MODEL, **fields):
    return rig.event(RecoveredRequest(Arrival(request, model, "t"), **fields))


def held_rig(**settings):
    rig = Rig(**settings)
    rig.event(LoadUnknown())
    return rig


def test_waiting_requests_go_by_age_whatever_their_ids_and_the_capacities():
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
