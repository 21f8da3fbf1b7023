"""The built-in pickers, run in the flow core."""

from collections import Counter

import pytest

from policies import Reading
from policies.contracts import footprint
from policies.registry import PickerRef
from tests.router.flow.harness import Rig, decoding, endpoint, ref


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


# least-work


BLOCK = 256


def prompt(name, blocks, shared=0):
    """Return a request's fields for a prompt whose first `shared` blocks are common to all."""
    hashes = (*range(shared), *(name * 1000 + block for block in range(shared, blocks)))
    return {
        "input_tokens": blocks * BLOCK + 20,
        "prefix_hashes": hashes,
        "prefix_block_tokens": BLOCK,
    }


def served_by(rig, **fields):
    """Run one request to its end, and return the name of the replica that took it."""
    where = rig.where(request := rig.send(**fields))
    rig.finish(request)
    return where


def test_a_follow_up_returns_to_its_replica():
    rig = Rig("abcd", slots=99)
    homes = {name: served_by(rig, **prompt(name, 8)) for name in range(1, 5)}
    assert len(set(homes.values())) == 4
    assert {name: served_by(rig, **prompt(name, 10)) for name in (3, 1, 4, 2)} == homes


def test_one_shared_system_prompt_still_spreads():
    rig = Rig("abcd", slots=999)
    used = Counter(rig.where(decoding(rig, **prompt(n, 8, shared=8))) for n in range(80))
    assert len(used) == 4 and max(used.values()) < 1.5 * min(used.values())


def test_a_long_prefix_is_worth_a_busier_replica_but_a_popular_one_still_spreads():
    rig = Rig("ab", slots=999)
    home = served_by(rig, **prompt(0, 40, shared=40))
    used = [rig.where(decoding(rig, **prompt(n, 60, shared=40))) for n in range(1, 41)]
    assert used[:6] == [home] * 6 and used.count(home) < 24


def test_a_cache_hit_is_given_up_for_a_much_shorter_queue():
    rig = Rig("ab", slots=99)
    rig.send(**prompt(1, 100))
    assert served_by(rig, **prompt(1, 2)) == "b"


def test_a_restarted_replica_has_an_empty_cache():
    rig = Rig("ab", slots=99)
    home = served_by(rig, **prompt(1, 8))
    rig.set_replicas("b")
    rig.set_replicas(home, "b")
    assert rig.replica(home).cached_tokens(rig.model.tickets[rig.send()].request) == 0
    assert served_by(rig, **prompt(1, 8)) == "b"


def test_the_prefix_index_holds_no_more_than_the_engine_and_drops_tails_first():
    rig, sizes = Rig(slots=99), []
    rig.read("a", Reading(0, 0, 0.0, 10 * BLOCK))
    for name in range(1, 200):
        served_by(rig, **prompt(name, 8))
        sizes.append(footprint(rig.replica("a")))
    assert sizes[-1] == sizes[5]
    rig.send(**prompt(198, 8))
    assert rig.replica("a").prefill_tokens == 6 * BLOCK + 20


def test_a_replica_that_has_the_adapter_loaded_is_preferred():
    rig = Rig([endpoint(name, adapters=frozenset("xy")) for name in "abc"], slots=99)
    used = {(adapter, rig.where(decoding(rig, 50, adapter=adapter))) for adapter in "xyxyyx"}
    assert used == {("x", "a"), ("y", "b")}
