"""Nothing that waits may stop the pool, or cost more than the room that it needs."""

import math

from policies import Reading
from router.flow.events import Outcome
from tests.router.flow.harness import Rig, budget_rig, decoding, endpoint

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
