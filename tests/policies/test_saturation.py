"""The simple built-in gates, run in the flow core."""

import pytest

from policies import Reading
from tests.router.flow.harness import Client, Load, Rig, endpoint, ref

# concurrency-limit, and none


def test_the_limit_is_hard_and_for_each_replica():
    rig = Rig("ab", slots=3)
    first, *_ = rig.send_many(50)
    rig.progress(first)
    rig.read("a", Reading(rig.now, waiting=0, kv_usage=0))
    assert (rig.replica("a").in_flight, rig.replica("b").in_flight) == (3, 3)
    rig.finish(first)
    assert len(rig.started) == 7


@pytest.mark.parametrize(
    ("slots", "engine_limit", "running"),
    [(None, None, 100), (None, 8, 8), (12, 8, 12), ("none", 8, 150)],
)
def test_an_unset_limit_follows_the_engines_own(slots, engine_limit, running):
    rig = Rig([endpoint("a", max_sequences=engine_limit)], slots=slots)
    rig.send_many(150)
    assert len(rig.running) == running


def test_saturation_is_the_mean_share_of_slots_and_full_with_no_replica():
    rig = Rig("ab", slots=4)
    rig.send_many(3)
    assert rig.model.pool.saturation(rig.now) == 3 / 8
    rig.set_replicas()
    assert rig.model.pool.saturation(rig.now) == 1


def test_with_no_gate_everything_goes_at_once():
    rig = Rig(saturationController=ref("none"))
    sent = rig.send_many(500)
    assert rig.started == sent


# static-threshold


@pytest.fixture
def rig():
    return Rig(saturationController=ref("static-threshold"))


def read(rig, waiting=0, kv_usage=0.0, kv_capacity=None):
    rig.wait(0.01)
    rig.read("a", Reading(rig.now, waiting, kv_usage, kv_capacity))


def test_a_burst_between_two_readings_stops_at_the_queue_threshold(rig):
    read(rig, waiting=2)
    rig.send_many(100)
    assert len(rig.running) == 3
    read(rig, waiting=0)
    assert len(rig.running) == 8


def test_a_burst_between_two_readings_stops_at_the_kv_threshold(rig):
    read(rig, kv_usage=0.5, kv_capacity=1000)
    rig.send_many(100, input_tokens=160)
    assert len(rig.running) == 2


def test_what_was_sent_while_a_reading_was_on_its_way_still_counts(rig):
    asked_at = rig.now
    rig.wait(0.01)
    rig.send_many(100)
    rig.read("a", Reading(asked_at, waiting=0, kv_usage=0))
    assert len(rig.running) == 5


def test_a_first_token_shows_that_a_request_has_left_the_engines_queue(rig):
    read(rig)
    first, *_ = rig.send_many(100)
    rig.progress(first)
    assert len(rig.running) == 6


@pytest.mark.parametrize("full", [{"waiting": 5}, {"kv_usage": 0.8}])
def test_a_full_reading_holds_traffic_only_while_it_is_fresh(rig, full):
    read(rig, **full)
    request = rig.send()
    rig.wait(0.1)
    rig.read("a", None)
    assert not rig.running
    rig.wait(0.2)
    rig.read("a", None)
    assert rig.started == [request]


def test_with_no_metrics_the_routers_own_counts_fallback(rig):
    rig.send_many(100)
    assert len(rig.running) == 5
    assert len(rig.drain()) == 100


def test_with_no_metrics_streams_are_not_held_to_the_queue_threshold(rig):
    Load(rig, Client("t", threads=40, output_tokens=100)).run(20)
    assert len(rig.running) == 40


def test_a_stale_reading_still_gives_the_size_of_the_cache(rig):
    read(rig, kv_capacity=1000)
    rig.wait(10)
    rig.send_many(100, input_tokens=400)
    assert len(rig.running) == 2
