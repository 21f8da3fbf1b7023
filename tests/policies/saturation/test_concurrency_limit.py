import pytest

from policies import Reading
from tests.router.flow.harness import Rig, endpoint, ref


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
def test_unset_it_follows_the_engine(slots, engine_limit, running):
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
