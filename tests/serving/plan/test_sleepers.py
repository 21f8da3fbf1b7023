"""Models with `sleep`: where they live, how they take turns, and what becomes of a failed swap.

In every pass, `World` itself checks that no two engines are awake on one GPU.
"""

from itertools import pairwise

import pytest

from serving.plan.actions import Start, Wake
from serving.plan.records import Footprint
from serving.plan.turns import LONGEST_WAIT_IN_SWAPS, SUCCESSOR_PATIENCE, SWAP_TIMEOUT
from tests.serving.plan.world import ENTRY_START, SWAP_STEP, Town, model, on_demand, role

SWAP = 2 * SWAP_STEP
REPORT = 0.5


def sleepers(names, **keys):
    return [on_demand(name, sleep=True, **{"replicas": 0} | keys) for name in names]


def warmed(town, names):
    for name in names:
        town.ask(name)
    return town.run(15)


def neighbours(town):
    """Return the models that live on each set of GPUs, such as ["ab", "c"]."""
    homes = {}
    for model_state, replica in town.state.all_replicas():
        if replica.placement:
            homes[replica.placement.id] = homes.get(replica.placement.id, "") + model_state.name
    return sorted(homes.values())


@pytest.mark.parametrize("gpus", [1, 2])
def test_five_models_on_two_sets_of_gpus_answer_within_a_swap_and_ask_for_no_node(gpus):
    town = Town(2 * gpus, full=False).apply(*sleepers("abcde", gpus=gpus))
    asked = town.watch(town.asked)
    ids = warmed(town, "abcde").ids()
    assert max(town.ask(name) for name in "abcdeedcba") <= SWAP + 2 * REPORT
    assert not town.restarted_since(ids) and not any(asked)
    assert {town.rollout(name) for name in "abcde"} == {"complete"}


def test_an_idle_model_stays_awake_until_another_needs_its_gpu():
    town = warmed(Town(1).apply(*sleepers("ab")), "ab")
    assert town.run(300, tick=5).awake() == ["b"] and town.outlook("a").patience
    town.ask("a")
    assert town.handovers() == [("a", "b", "idle"), ("b", "a", "idle")]


def test_the_delay_ends_an_engine_for_good_and_the_last_one_frees_the_gpu():
    town = Town(1).apply(*sleepers("ab", autoscaling={"scaleDownDelay": 60}))
    warmed(town, "ab").run(30).ask("b")
    assert neighbours(town.run(30)) == ["b"]
    assert not town.run(45).cluster.machines["n0"].held


def test_a_newcomer_lives_beside_the_least_busy():
    town = Town(2).apply(*sleepers("abcd"))
    town.steady["a"] = {}
    assert neighbours(warmed(town.run(60), "bcd")) == ["a", "bcd"]


def test_two_busy_models_have_a_least_stay_and_neither_starves():
    town = warmed(Town(1).apply(*sleepers("ab")), "ab")
    town.steady = {"a": {}, "b": {}}
    town.run(120)
    wakes = town.times(Wake)
    assert min(later - sooner for sooner, later in pairwise(wakes)) >= 2 * SWAP
    assert max(town.waits["a"] + town.waits["b"]) < 4 * SWAP and len(wakes) > 8


def test_a_lower_band_has_its_turn_after_the_longest_wait_unless_it_is_sheddable():
    town = warmed(Town(1).apply(*sleepers("abc")), "bca")
    town.steady["a"] = {"priority": 10}
    town.run(5).send("c", priority=-1)
    assert town.ask("b") == pytest.approx((LONGEST_WAIT_IN_SWAPS + 1) * SWAP, abs=2)
    assert town.run(90).awake() == ["a"] and len(town.waits["c"]) == 1


def test_an_urgent_request_does_not_wait_out_the_stay_of_sheddable_work():
    town = warmed(Town(1).apply(*sleepers("ab")), "ab").run(60, tick=5)
    town.steady["a"] = {"priority": -1}
    town.until(lambda: town.awake() == ["a"])
    assert town.ask("b") <= SWAP + 2
    assert town.handovers()[-1] == ("a", "b", "priority")


def test_a_long_answer_is_finished_before_its_engine_sleeps():
    town = warmed(Town(1).apply(*sleepers("ab")), "ba")
    assert town.send("a", length=50).run(1).ask("b") > 50


def test_models_that_grow_busy_on_one_gpu_get_a_node_and_part():
    town = warmed(Town(1, full=False).apply(*sleepers("ab")), "ab")
    town.steady = {"a": {}, "b": {}}
    town.until(town.asked)
    town.cluster.add(1)
    before = len(town.run(90).times(Wake))
    assert town.awake() == ["a", "b"] and len(town.run(60).times(Wake)) == before


def test_a_spare_gives_a_model_another_gpu_and_goes_when_it_has_had_no_use():
    town = Town(2).apply(*sleepers("abc", autoscaling={"scaleDownDelay": 200}))
    assert neighbours(warmed(town, "abc")) == ["ac", "b"]
    town.steady["a"] = {}
    town.run(5).ask("c")
    assert neighbours(town.run(40)) == ["ac", "bc"]
    town.ask("b")
    assert town.ask("c") <= SWAP + 2 * REPORT and town.awake() == ["a", "c"]
    for _ in range(5):
        town.run(45, tick=1).ask("c")
    assert len(town.placed("c")) == 1


def test_one_request_wakes_one_replica_whatever_the_policy_wants():
    town = Town(2).apply(*sleepers("a", wants=2, replicas=2), *sleepers("bc")).run(10)
    warmed(town, "bc").ask("a")
    assert town.run(10).awake().count("a") == 1


def test_a_busy_model_wakes_as_many_replicas_as_it_needs():
    town = warmed(Town(2).apply(*sleepers("a", wants=2), *sleepers("bc")), "bc")
    town.steady["a"] = {}
    assert town.run(60).awake() == ["a", "a"]
    assert town.ask("b") < 4 * SWAP
    assert town.run(30).awake() == ["a", "a"]


def test_when_the_gpus_memory_is_full_the_least_likely_sleeper_is_ended():
    greedy = {"engineArgs": {"gpu-memory-utilization": 0.94}}
    town = warmed(Town(1).apply(*sleepers("abcd", role=greedy)), "aaabccc")
    town.ask("d")
    assert neighbours(town.run(30)) == ["acd"] and ("b", "d", "memory") in town.handovers()
    assert town.rollout("b") == "complete" and not town.asked()


def test_the_nodes_ram_limits_its_sleepers_once_they_have_been_measured():
    town = warmed(Town(1).apply(*sleepers("abc")), "aaabccc")
    town.cluster.machines["n0"].memory = 40e9
    town.state.servings["a"].footprint = Footprint(gpu=0.01, host=16e9)
    assert neighbours(town.run(30)) == ["ac"]
    town.ask("b")
    assert len(neighbours(town)[0]) == 2


def test_a_minimum_takes_a_whole_share_and_its_sleepers_move():
    town = warmed(Town(2).apply(*sleepers("abcd")), "abcd")
    town.apply(*sleepers("abcd"), model(name="F")).run(60)
    assert neighbours(town) == ["F", "abcd"]


def test_a_sleep_that_never_ends_is_replaced_by_a_cold_start():
    town = warmed(Town(1).apply(*sleepers("a", bad="stuck"), *sleepers("b")), "a")
    assert SWAP_TIMEOUT < town.ask("b") < SWAP_TIMEOUT + 3 * ENTRY_START
    assert "did not fall asleep" in town.role_replicas("a")[0].last_failure
    assert town.ask("a") < SWAP + 2 * ENTRY_START


@pytest.mark.parametrize("turn", ["draining", "falling-asleep", "asleep", "waking"])
@pytest.mark.parametrize("fault", ["restart", "kill"])
def test_a_fault_at_any_step_of_a_swap_loses_no_request(turn, fault):
    town = warmed(Town(1).apply(*sleepers("ab")), "ba").send("a", length=8).run(1).send("b")
    name = "b" if turn in ("asleep", "waking") else "a"
    town.until(lambda: town.role_replicas(name)[0].turn == turn)
    ids = town.ids()
    town.restart_fleet() if fault == "restart" else town.kill(f"{name}-0-server-0-0")
    town.until(lambda: not town.requests, limit=40)
    warmed(town, "ab")
    assert town.restarted_since(ids) == ({f"{name}-0-server-0-0"} if fault == "kill" else set())


def test_sleepers_roll_out_on_a_full_cluster_and_a_bad_revision_is_given_up():
    town = warmed(Town(1).apply(*sleepers("abc")), "abc")
    town.apply(*sleepers("ab", version="2"), *sleepers("c", version="2", bad="crash")).run(120)
    assert [town.versions(name) for name in "abc"] == ["2", "2", "1"]
    assert town.state.servings["c"].halted and neighbours(town) == ["abc"]
    starts = len(town.times(Start))
    assert len(warmed(town, "abc").times(Start)) == starts


def test_a_sleeper_that_is_never_idle_still_rolls_out():
    town = Town(1).apply(*sleepers("a"))
    town.steady["a"] = {}
    town.run(10).apply(*sleepers("a", version="2", startupTimeout=30))
    assert town.run(SUCCESSOR_PATIENCE + 30, tick=2).versions("a") == "2"


@pytest.mark.parametrize("gpus", [1, 2])
def test_sleep_can_be_turned_on_and_off(gpus):
    plain = [on_demand("a"), *sleepers("b")]
    town = warmed(Town(gpus).apply(*plain), "a")
    warmed(town.apply(*sleepers("ab")).settle(), "ab")
    assert town.ask("a") <= SWAP + 2 * REPORT
    town.apply(*plain).run(30).ask("a")
    assert bool(town.state.servings["a"].blocked) == (gpus == 1), "it needs a GPU of its own"
    town.cluster.add(1)
    assert neighbours(town.settle()) == ["a", "b"]


def test_a_sleeper_serves_on_while_a_rollout_to_a_fixed_size_waits_for_gpus():
    town = warmed(Town(1).apply(*sleepers("ab")), "ab")
    town.apply(model(role(replicas=3), name="a"), *sleepers("b"))
    assert town.run(15).awake() == ["a"]
    assert town.ask("b") < 2 * LONGEST_WAIT_IN_SWAPS * SWAP
    town.cluster.add(4)
    assert town.run(60).counts("a") == [3] and town.rollout("a") == "complete"
