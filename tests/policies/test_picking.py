from collections import Counter

import pytest

from policies.registry import PickerRef
from tests.router.flow.harness import Rig, ref


@pytest.mark.parametrize("picker", PickerRef.family.built_in)
def test_requests_sent_one_at_a_time_reach_every_replica(picker):
    rig, used = Rig("abc", replicaPicker=ref(picker)), Counter()
    for _ in range(9):
        used[rig.where(rig.send())] += 1
        rig.drain()
    assert used == {"a": 3, "b": 3, "c": 3}


@pytest.mark.parametrize(("picker", "used"), [("fewest-in-flight", "bbb"), ("round-robin", "bab")])
def test_only_fewest_in_flight_fills_a_new_replica_first(picker, used):
    rig = Rig(slots=10, replicaPicker=ref(picker))
    rig.send_many(3)
    rig.set_replicas("a", "b")
    assert "".join(map(rig.where, rig.send_many(3))) == used


def test_round_robin_passes_over_a_full_replica_and_comes_back_to_it():
    rig = Rig("abc", replicaPicker=ref("round-robin"))
    held, used = rig.send(), ""
    for step in range(6):
        if step == 4:
            rig.finish(held)
        used += rig.where(request := rig.send())
        rig.finish(request)
    assert used == "bcbcab"
