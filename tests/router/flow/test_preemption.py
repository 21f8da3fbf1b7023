"""How a higher band gets room: by pausing sheddable requests, and by headroom."""

from collections import Counter

import pytest
from pydantic import ValidationError

from policies import FairnessPolicy, Reading
from router.flow.config import FlowControl
from router.flow.events import Outcome, PauseDeclined
from tests.router.flow.harness import Client, Load, Rig, budget_rig, decoding, endpoint, ref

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


charges = Counter()


class RecordingFairness(FairnessPolicy):
    """Adds up in `charges` the tokens that each tenant is charged for, a prompt at its dispatch."""

    def select_queue(self, state, flows):
        return next(iter(flows.values()))

    def on_dispatched(self, state, flow, request):
        self.on_tokens(state, flow, request.input_tokens, 0)

    def on_tokens(self, state, flow, input_tokens, output_tokens):
        charges[flow.tenant, "input"] += input_tokens
        charges[flow.tenant, "output"] += output_tokens


@pytest.mark.parametrize("written", [0, 30])
def test_a_tenant_is_charged_once(written):
    charges.clear()
    rig = Rig(priorities=[-1], fairnessPolicy=ref(f"{__name__}:RecordingFairness"))
    rig.send("batch", input_tokens=100, **BATCH)
    if written:
        rig.progress(0, 100, written)
    rig.send()
    rig.pause()
    rig.finish(1)
    rig.progress(0, 100, 40)
    assert +charges == {("batch", "input"): 100, ("batch", "output"): 40}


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
    rig = Rig([endpoint("old", weights_id="1")], maxPause=100, defaultRequestTTL="none")
    begun = decoding(rig, 100, 30, resumable=True)
    rig.set_replicas(endpoint("new", weights_id="2"))
    rig.requeue(begun)
    rig.wait(99)
    assert begun not in rig.rejected
    rig.wait(2)
    assert rig.rejected[begun] is Outcome.NO_ENDPOINTS


def test_an_answer_continues_only_on_the_same_weights_and_blocks_nobody_meanwhile():
    old, new = endpoint("old", weights_id="1"), endpoint("new", weights_id="2")
    rig = Rig([old], slots=5, fairnessPolicy=ref("global-strict"))
    begun = decoding(rig, 100, 30, resumable=True)
    rig.set_replicas(new)
    rig.requeue(begun)
    assert rig.send() in rig.running and begun not in rig.running
    rig.set_replicas(new, endpoint("again", weights_id="1"))
    assert (rig.where(begun), rig.replica("again").tokens) == ("again", 130)


def filled(*seen, after=0, **settings):
    """How many of 20 slots band 0 takes, some time after these bands were seen."""
    rig = Rig(slots=20, **settings)
    for priority in seen:
        rig.finish(rig.send(priority=priority))
    rig.wait(after)
    rig.send_many(30)
    return len(rig.running)


def test_room_is_kept_only_while_higher_bands_have_lately_been_seen():
    assert [filled(), filled(-1), filled(1), filled(1, 2), filled(1, 2, 3)] == [20, 20, 17, 15, 15]
    assert [filled(1, after=29), filled(1, after=31)] == [17, 20]
    assert filled(1, headroom=False) == 20


def test_a_ceiling_holds_whatever_has_been_seen():
    assert filled(priorityBands=[{"priority": 0, "ceiling": 0.5}]) == 10
    assert filled(1, priorityBands=[{"priority": 0, "ceiling": 1}]) == 20


def test_an_idle_replica_takes_one_request_above_any_ceiling():
    assert filled(priorityBands=[{"priority": 0, "ceiling": 0.001}]) == 1


@pytest.mark.parametrize("priority", [0, -1], ids=["plain", "sheddable"])
@pytest.mark.parametrize("share", [None, 0.1, 0.4])
def test_min_share_is_what_a_band_gets_under_a_flood(share, priority):
    rig = Rig(slots=8, priorityBands=[{"priority": priority, "minShare": share}])
    shares = Load(rig, Client("high", priority=5), Client("low", priority=priority)).run(400)
    assert shares["low"] == pytest.approx(share or 0, abs=0.02)
    assert rig.pausing == []


def test_time_alone_in_the_pool_is_no_debt_against_min_share():
    rig = Rig(slots=8, priorityBands=[{"priority": 0, "minShare": 0.25}])
    load = Load(rig, Client("high", priority=5, start=300), Client("low"))
    load.run(320)
    assert load.run(200)["low"] == pytest.approx(0.25, abs=0.03)


def test_the_shares_cannot_exceed_the_whole():
    bands = [{"priority": priority, "minShare": 0.6} for priority in (0, 1)]
    with pytest.raises(ValidationError, match="add up to more than 1"):
        FlowControl.model_validate({"priorityBands": bands})
