"""Rollouts: their limits and partitions, and how a bad revision halts them."""

import pytest

from serving.plan.actions import Fetch, Halt, Start
from serving.plan.rollout import FETCHING
from tests.serving.plan.world import BY_ROLE, World, by_group, model, role

V2 = role(version="2")
REVISION = {"engineArgs": {"revision": "v2"}}


def rolled(world, *models):
    """Roll out, and return the fewest replicas ready and the most placed on the way."""
    ready = world.watch(lambda: len(world.ready()))
    placed = world.watch(lambda: len(world.placed()))
    world.stream_length = 4
    world.run(1).apply(*models).settle()
    return min(ready), max(placed)


def halted(world, *models):
    """Apply a config whose rollout halts, and return the reason that status gives."""
    world.apply(*models).until(lambda: world.rollout() == "stopped")
    return world.run(30).status()["rollout"]["message"]


LIMITS = [
    ({}, 4, 5),
    ({"maxUnavailable": 1}, 3, 4),
    ({"maxUnavailable": 3}, 1, 4),
    ({"maxUnavailable": 0, "maxSurge": 2}, 4, 6),
    ({"maxSurge": 1}, 3, 5),
    ({"maxUnavailable": "60%"}, 2, 4),
    ({"maxUnavailable": "10%"}, 3, 4),
    ({"maxUnavailable": "10%", "maxSurge": "30%"}, 4, 6),
]


@pytest.mark.parametrize(("limits", "fewest", "most"), LIMITS)
def test_groups_roll_up_to_their_limits_and_no_further(limits, fewest, most):
    world = World(16).apply(model(replicas=4)).settle()
    assert rolled(world, model(V2, replicas=4, **by_group(**limits))) == (fewest, most)
    assert world.ready() == {f"m-{index}-server-0-0": "2" for index in range(4)}


@pytest.mark.parametrize(("limits", "fewest", "most"), LIMITS)
def test_a_role_rolls_up_to_its_limits_and_no_further(limits, fewest, most):
    world = World(16).apply(model(role(replicas=4), **BY_ROLE)).settle()
    assert rolled(world, model(V2 | limits | {"replicas": 4}, **BY_ROLE)) == (fewest, most)
    assert world.ready() == {f"m-0-server-{index}-0": "2" for index in range(4)}


def test_one_replica_with_a_spare_gpu_serves_throughout():
    assert rolled(World(2).apply(model()).settle(), model(V2)) == (1, 2)


def test_with_no_spare_gpu_the_default_replaces_one_at_a_time_from_the_top():
    world = World(3).apply(model(replicas=3)).settle()
    versions = world.watch(world.versions)
    world.apply(model(V2, replicas=3)).settle()
    assert list(dict.fromkeys(versions)) == ["111", "11", "12", "22", "222"]


def test_the_default_waits_for_a_gpu_that_is_about_to_come_free():
    world = World(2).apply(model(replicas=2)).settle()
    assert rolled(world, model(V2)) == (1, 2)


def test_a_waiting_model_does_not_take_the_gpus_that_a_rollout_frees():
    other, old = model(name="other"), model(role("prefill"), role("decode"))
    world = World(2).apply(old).settle().apply(old, other).run(5)
    world.streams[world.ids()["m-0-decode-0-0"]] = world.now + 20
    world.apply(model(role("prefill", "2"), role("decode", "2")), other).run(60)
    assert (world.versions(), world.versions("other")) == ("22", "")


def test_the_old_replica_whose_node_fits_its_successor_goes_first():
    world = World(1).apply(model(replicas=2)).run(10)
    world.cluster.add(1)
    world.settle().cluster.machines["n0"].gpus = 2
    larger = role(version="2", resources={"gpus": 2})
    assert world.run(2).apply(model(larger, replicas=2)).run(30).versions() == "21"


@pytest.mark.parametrize("partition", [2, "40%"])
def test_groups_below_the_partition_keep_their_revision_also_when_rebuilt(partition):
    def spec(replicas, partition):
        return model(V2, replicas=replicas, **by_group(partition=partition))

    world = World(4, 8, 8).apply(model(replicas=4)).settle()
    assert world.apply(spec(4, partition)).settle().versions() == "1122"
    world.kill("m-0-server-0-0")
    assert world.settle().versions() == "1122"
    world.lose("n0")
    assert world.run(1).settle().versions() == "1122"
    world.cluster.machines["n1"].draining = True
    assert world.run(1).settle().versions() == "1122"
    assert world.apply(spec(0, partition)).settle().apply(spec(4, 2)).settle().versions() == "1122"
    assert world.apply(spec(4, 0)).settle().versions() == "2222"


def test_a_canary_that_the_partition_has_grown_over_keeps_its_revision_when_moved():
    world = World(4, 4).apply(model(replicas=2)).settle()
    world.apply(model(V2, replicas=2, **by_group(partition=1))).settle()
    world.apply(model(V2, replicas=2, **by_group(partition=2)))
    world.cluster.machines["n0"].draining = True
    assert world.run(1).settle().versions() == "12"


def test_a_roles_partition_holds_in_new_groups_too():
    world = World(8).apply(model(role(replicas=2), **BY_ROLE)).settle()
    world.apply(model(V2 | {"replicas": 2, "partition": 1}, replicas=2, **BY_ROLE))
    assert world.settle().versions() == "1212"


def test_by_role_only_the_changed_role_restarts_and_one_group_at_a_time():
    world = World(6).apply(model(role("prefill"), role("decode"), replicas=3, **BY_ROLE)).settle()
    before = world.ids()
    changed = model(role("prefill"), role("decode", "2"), replicas=3, **BY_ROLE)
    assert rolled(world, changed) == (5, 6)
    assert world.restarted_since(before) == {f"m-{index}-decode-0-0" for index in range(3)}
    assert world.status()["rollout"]["stableRevision"] == world.status()["rollout"]["revision"]


def test_by_group_every_role_restarts():
    world = World(4).apply(model(role("a"), role("b"))).settle()
    before = world.ids()
    world.apply(model(role("a"), role("b", "2"))).settle()
    assert world.restarted_since(before) == set(before)


@pytest.mark.parametrize("strategy", [{}, BY_ROLE])
def test_a_dropped_role_serves_until_the_new_ones_are_up(strategy):
    world = World(3).apply(model(**strategy)).settle()
    ready = world.watch(lambda: set(world.ready()))
    split = {"m-0-prefill-0-0", "m-0-decode-0-0"}
    world.apply(model(role("prefill"), role("decode"), **strategy)).settle()
    assert all(split <= names or "m-0-server-0-0" in names for names in ready)
    assert ready[-1] == split


def test_by_role_nothing_is_retired_while_an_added_role_leaves_its_gang_short():
    world = World(1).apply(model(startupTimeout=60, **BY_ROLE)).settle()
    ready = world.watch(world.versions)
    assert "not placed" in halted(world, model(V2, role("more"), startupTimeout=60, **BY_ROLE))
    assert set(ready) == {"1"}


@pytest.mark.parametrize("strategy", [{}, BY_ROLE])
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"bad": "crash"}, "exited with status 1"),
        ({"bad": "hang"}, "was not ready within startupTimeout"),
        ({"resources": {"gpus": 16}}, ": needs 16 GPUs"),
    ],
)
def test_a_bad_revision_stops_and_the_old_one_serves_on(strategy, keys, why):
    world = World(8).apply(model(replicas=2, **strategy)).settle()
    before = world.ids()
    bad = role(version="2", **keys)
    assert why in halted(world, model(bad, replicas=2, startupTimeout=60, **strategy))
    assert world.ids() == before
    world.kill("m-0-server-0-0")
    world.apply(model(bad, replicas=3, startupTimeout=60, **strategy)).restart_fleet()
    assert (world.run(20).versions(), world.rollout()) == ("111", "stopped")
    before = world.ids()
    assert world.apply(model(replicas=3, **strategy)).settle().ids() == before


def test_three_failed_starts_halt_a_rollout():
    world = World(2).apply(model()).settle()
    halted(world, model(role(bad="crash")))
    assert len(world.times(Start)) == 1 + 3
    assert world.times(Halt)[0] - world.times(Start)[1] < 20


def test_with_no_spare_gpu_the_stable_revision_gets_its_place_back():
    other = model(name="other")
    world = World(1).apply(model()).settle().apply(model(), other).run(5)
    halted(world, model(role(version="2", bad="crash")), other)
    assert world.versions() == "1"


def test_what_came_up_before_a_halt_stays_until_it_fails():
    world = World(2, 1).apply(model(replicas=2)).settle()
    world.apply(model(V2, replicas=2, startupTimeout=30)).until(lambda: world.versions() == "12")
    for machine in world.cluster.machines.values():
        machine.grants = False
    world.until(lambda: world.rollout() == "stopped")
    assert world.run(30).versions() == "12"
    for machine in world.cluster.machines.values():
        machine.grants = True
    world.kill("m-1-server-0-0")
    assert world.run(30).versions() == "11"


def test_a_stopped_rollout_is_tried_again_with_a_longer_startup_timeout():
    world = World(2).apply(model()).settle()
    halted(world, model(V2, startupTimeout=2))
    assert world.apply(model(V2, startupTimeout=20)).settle().versions() == "2"


def test_a_long_drain_does_not_count_against_the_successor():
    world = World(1).apply(model()).settle()
    world.streams[world.ids()["m-0-server-0-0"]] = world.now + 100
    assert world.apply(model(V2, startupTimeout=20)).settle().versions() == "2"


@pytest.mark.parametrize("strategy", [{}, BY_ROLE, by_group(partition=1)])
def test_a_first_revision_that_never_worked_gives_way_at_once(strategy):
    world = World(2).apply(model(role(bad="hang"), replicas=2, **strategy)).run(10)
    assert world.apply(model(V2, replicas=3, **strategy)).run(15).versions() == "22"


def test_an_edit_in_mid_rollout_abandons_the_revision_in_between():
    world = World(3).apply(model(replicas=2)).settle()
    world.apply(model(V2, replicas=2)).run(2)
    assert rolled(world, model(role(version="3"), replicas=2)) == (2, 3)
    assert world.versions() == "33"


def test_going_back_from_a_revision_that_turned_lora_on_restarts_nothing():
    world = World(2).apply(model()).settle()
    before = world.ids()
    halted(world, model(role(bad="crash"), adapters=[{"name": "a", "source": "org/a"}]))
    assert world.apply(model()).settle().ids() == before


def test_when_nothing_serves_one_failed_start_goes_back():
    world = World(1).apply(model()).settle()
    halted(world, model(role(version="2", bad="crash")))
    assert len(world.times(Start)) == 1 + 1 + 1 and world.versions() == "1"


def test_on_full_gpus_an_engine_serves_until_its_node_has_the_new_weights():
    world = World(1, 1).apply(model(replicas=2)).settle()
    before = world.ids()
    world.hub_answers = False
    world.apply(model(V2, replicas=2, model="org/next")).run(60).restart_fleet()
    assert world.run(5).ids() == before and world.versions() == "11"
    assert world.status()["rollout"]["message"] == FETCHING
    assert world.state.servings["m"].fetched.keys() == world.nodes.keys()
    world.hub_answers = True
    assert world.settle().versions() == "22"


@pytest.mark.parametrize(
    ("gpus", "edited", "fetches"),
    [
        (1, model(V2), False),
        (1, model(role(engineArgs={"revision": "v2"})), True),
        (1, model(plugins=[{"name": "replica-tweaks", "config": REVISION}]), True),
        (1, model(role(engine="simulated", resources={"gpus": 1}), model="org/next"), False),
        (2, model(model="org/next"), False),  # the new engine starts beside the old one
    ],
)
def test_weights_are_fetched_only_if_new_and_an_engine_must_stop(gpus, edited, fetches):
    world = World(gpus).apply(model()).settle().apply(edited).settle()
    assert bool(world.times(Fetch)) == fetches


def test_a_fetch_that_never_ends_halts_the_rollout_and_stops_no_engine():
    world = World(1).apply(model()).settle()
    before = world.ids()
    world.hub_answers = False
    assert FETCHING in halted(world, model(model="org/next", startupTimeout=30))
    assert world.ids() == before
