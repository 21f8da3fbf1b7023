import pytest

from policies import Reading
from router.flow.events import (
    Outcome,
    PauseDeclined,
)
from tests.router.flow.harness import Rig, budget_rig, decoding, endpoint, ref

BATCH = {"priority": -1, "resumable": True}


def paused_rig(**fields):
    """Request 0 has written 30 tokens and is paused; request 1 runs in its place."""
    rig = Rig(maxPause=100, defaultRequestTTL=5, maxRequests=1)
    decoding(rig, 100, 30, **BATCH | fields)
    rig.send()
    assert rig.pause() == [0]
    return rig


def test_a_paused_request_holds_its_place_until_the_driver_confirms():
    rig = Rig(slots=2)
    _, newest = (decoding(rig, 10, **BATCH) for _ in range(2))
    urgent, _ = rig.send_many(2)
    assert rig.pausing == [newest] and urgent not in rig.running
    assert len(rig.pause()) == 2 and urgent in rig.running


def test_a_resumed_attempt_reads_the_output_so_far_and_may_write_only_the_rest():
    rig = paused_rig(max_output_tokens=50)
    rig.finish(1)
    [attempt] = rig.replica("a").attempts
    assert (attempt.input_tokens, attempt.request.max_output_tokens) == (130, 20)
    rig.progress(0, 100, 35)
    assert (rig.replica("a").tokens, attempt.output_tokens) == (135, 5)


@pytest.mark.parametrize("written", [0, 30])
def test_a_tenant_is_charged_once(written):
    rig = Rig(priorities=[-1])
    rig.send("batch", input_tokens=100, **BATCH)
    if written:
        rig.progress(0, 100, written)
    rig.send()
    rig.pause()
    rig.finish(1)
    rig.progress(0, 100, 40)
    assert rig.bands[-1]._state.by_tenant["batch"].service == 100 + 2 * 40


def test_a_paused_request_is_not_expired_shed_or_displaced_but_has_its_own_limit():
    rig = paused_rig(ttft=1, sheds_on_miss=True)
    rig.send_many(3, priority=5)
    rig.wait(99)
    assert 0 not in rig.rejected
    rig.wait(2)
    assert rig.rejected[0] is Outcome.PAUSE_EXPIRED


def test_a_request_with_no_ttl_has_no_pause_limit():
    rig = paused_rig(ttl=float("inf"))
    rig.wait(10_000)
    rig.finish(1)
    assert 0 in rig.running


@pytest.mark.parametrize(
    ("settings", "victim", "arrival"),
    [
        ({"preemption": False}, BATCH, 0),
        ({}, BATCH, -1),
        ({}, BATCH | {"priority": 0}, 9),
        ({}, BATCH | {"resumable": False}, 0),
    ],
    ids=["switched-off", "same-band", "not-sheddable", "not-resumable"],
)
def test_who_is_never_paused(settings, victim, arrival):
    rig = Rig(**settings)
    decoding(rig, 10, **victim)
    rig.send(priority=arrival)
    assert rig.pausing == []


def test_a_request_that_has_shown_nothing_is_restarted_but_only_twice():
    rig, pauses = Rig(), 0
    rig.send(priority=-1, streamed=False)
    for _ in range(4):
        urgent = rig.send()
        pauses += len(rig.pause())
        rig.finish(urgent)
        rig.wait(1)
    assert pauses == 2 and 0 in rig.running


def test_a_victim_that_keeps_running_is_not_picked_again():
    rig = Rig(slots=2)
    oldest, newest = (decoding(rig, 10, **BATCH) for _ in range(2))
    rig.send_many(2)
    rig.event(PauseDeclined(rig.pausing.pop()))
    assert rig.pause() == [oldest] and newest in rig.running


def test_the_lowest_band_is_paused_first():
    rig = Rig("ab")
    lowest = decoding(rig, 500, priority=-9, resumable=True)
    decoding(rig, 10, **BATCH)
    rig.send()
    assert rig.pause() == [lowest]


def test_one_large_victim_is_paused_in_place_of_several_small():
    rig = budget_rig(headroom=False)
    large, *_ = (decoding(rig, size, max_output_tokens=2, **BATCH) for size in [4000] + [500] * 11)
    urgent = rig.send(input_tokens=3000, max_output_tokens=2)
    assert rig.pause() == [large] and urgent in rig.running


def test_an_engine_that_has_overflowed_loses_its_newest():
    rig = budget_rig(headroom=False)
    large, *small = (decoding(rig, n, max_output_tokens=2, **BATCH) for n in [4000] + [500] * 11)
    rig.progress(large, 4000, 1000)
    rig.read("a", Reading(0, 1, 1.0, 10_000))
    rig.send(input_tokens=100, max_output_tokens=2)
    assert rig.pause() == [small[-1], small[-2]]


def test_nobody_is_paused_in_vain():
    rig = budget_rig()
    decoding(rig, 500, max_output_tokens=2, **BATCH)
    decoding(rig, 8000, max_output_tokens=2)
    rig.wait(1)
    blocked = rig.send(input_tokens=2000, max_output_tokens=2)
    assert blocked not in rig.running and rig.pausing == []
    assert rig.replica("a").tokens == 8502


def test_a_split_request_is_paused_on_both_its_replicas():
    rig = Rig([endpoint("p", stage="prefill"), endpoint("d", stage="decode")])
    rig.send(**BATCH)
    urgent = rig.send()
    assert rig.pause() == [0] and urgent in rig.running


def test_an_answer_with_no_ttl_does_not_wait_for_ever_for_weights_that_are_gone():
    rig = Rig([endpoint("old", weights="1")], maxPause=100, defaultRequestTTL="none")
    begun = decoding(rig, 100, 30, resumable=True)
    rig.set_replicas(endpoint("new", weights="2"))
    rig.requeue(begun)
    rig.wait(99)
    assert begun not in rig.rejected
    rig.wait(2)
    assert rig.rejected[begun] is Outcome.NO_ENDPOINTS


def test_an_answer_continues_only_on_the_same_weights_and_blocks_nobody_meanwhile():
    old, new = endpoint("old", weights="1"), endpoint("new", weights="2")
    rig = Rig([old], slots=5, fairnessPolicy=ref("global-strict"))
    begun = decoding(rig, 100, 30, resumable=True)
    rig.set_replicas(new)
    rig.requeue(begun)
    assert rig.send() in rig.running and begun not in rig.running
    rig.set_replicas(new, endpoint("again", weights="1"))
    assert (rig.where(begun), rig.replica("again").tokens) == ("again", 130)
