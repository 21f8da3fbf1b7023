"""Where replicas are placed: gangs, labels, fractions of a GPU, racks, and refusals by Ray."""

import pytest

from serving.plan.actions import Start, Unplace
from serving.plan.lifecycle import GRANT_TIMEOUT
from tests.serving.plan.world import World, model, role

SPLIT = role("prefill"), role("decode")


def gpus(amount, **keys):
    return role(resources={"gpus": amount}, **keys)


def messages(world, name="m"):
    return {r["message"] for r in world.status(name)["replicas"] if r["state"] == "pending"}


def racks(*sizes):
    world = World()
    for rack, size in sizes:
        world.cluster.add(size, rack=rack)
    return world


def racks_of(world, replicas):
    return {
        world.nodes[node].labels["rack"] for replica in replicas for node in replica.placement.nodes
    }


def topology(policy, mode="hard"):
    return {"networkTopology": {policy: {"highestTierName": "rack", "mode": mode}}}


def test_a_gang_is_placed_whole_or_not_at_all_and_says_what_it_lacks():
    world = World(2).apply(model(role(replicas=3))).run(30)
    assert not world.placed()
    assert messages(world) == {
        "needs 3 GPUs, up to 1 on one node; 2 are free, at most 2 in one piece"
    }
    world.cluster.add(1)
    assert world.settle().versions() == "111"


def test_an_entry_and_its_workers_are_placed_together():
    spread = role(workerReplicas=1, engineArgs={"tensor-parallel-size": 4})
    world = World(2, 1).apply(model(spread)).run(30)
    assert not world.placed()
    node = world.cluster.add(2)
    assert set(world.settle().role_replicas()[0].placement.nodes) == {"n0", node}


def test_two_groups_do_not_share_out_the_gpus_that_one_needs():
    world = World(3).apply(model(*SPLIT, replicas=2)).run(30)
    assert {(replica.group_index, replica.ready) for replica in world.placed()} == {(0, True)}


def test_two_groups_broken_by_a_lost_node_make_one_whole():
    world = World(1, 1, 1, 1).apply(model(*SPLIT, replicas=2)).settle()
    before = world.ids()
    for replica in world.role_replicas():
        if replica.role == "decode":
            world.lose(replica.placement.nodes[0])
    world.run(60)
    assert sorted(world.ready()) == ["m-0-decode-0-0", "m-0-prefill-0-0"]
    assert len(world.placed()) == 2
    assert "m-0-prefill-0-0" not in world.restarted_since(before)


def test_a_group_that_can_still_answer_outlives_a_part_of_its_gang():
    world = World(1, 1).apply(model(role(replicas=2))).settle()
    ready = world.watch(lambda: len(world.ready()))
    world.lose("n0")
    world.run(60)
    assert min(ready) == ready[-1] == 1


def test_a_gang_that_loses_a_node_before_it_has_worked_gives_the_rest_back():
    world = World(1, 1).apply(model(role(replicas=2))).run(1)
    world.lose("n0")
    assert not world.run(60).placed()


def test_a_gang_does_not_start_as_a_part_of_it_loses_its_node():
    world = World(1, 1).apply(model(role(bad="crash", replicas=2))).run(4.5)
    starts = len(world.times(Start))
    assert not any(replica.started for replica in world.run(0.5).role_replicas())
    world.lose("n0")
    assert len(world.run(10).times(Start)) == starts


def test_a_group_starts_with_its_minimum_and_grows_when_it_can():
    least = {"minRoleReplicas": {"server": 2}}
    world = World(1).apply(model(role(replicas=4), gangPolicy=least)).run(30)
    assert not world.placed()
    world.cluster.add(2)
    assert world.settle().versions() == "111"
    world.cluster.add(2)
    assert world.run(10).versions() == "1111"


def test_every_gang_comes_before_any_replica_beyond_a_gang():
    least = {"minRoleReplicas": {"server": 1}}
    world = World(3).apply(model(role(replicas=3), replicas=3, gangPolicy=least)).settle()
    assert sorted(replica.group_index for replica in world.placed()) == [0, 1, 2]


def test_a_split_group_needs_both_roles_whatever_its_minimum():
    least = {"minRoleReplicas": {"prefill": 0}}
    assert not World(1).apply(model(*SPLIT, gangPolicy=least)).run(30).placed()


@pytest.mark.parametrize(
    ("resources", "label"),
    [
        ({"acceleratorType": "H100"}, "ray.io/accelerator-type"),
        ({"nodeLabels": {"pool": "H100"}}, "pool"),
    ],
)
def test_a_role_waits_for_a_node_with_its_labels(resources, label):
    world = World(8).apply(model(role(resources=resources))).run(10)
    assert messages(world) == {f"no node has {label}=H100"}
    node = world.cluster.add(8, **{label: "H100"})
    assert world.settle().role_replicas()[0].placement.nodes == [node]


def test_cpus_are_counted_too():
    world = World(8).apply(model(role(engine="simulated", resources={"cpus": 40}), replicas=2))
    assert world.run(10).versions() == "1"
    assert messages(world) == {
        "needs 40 CPUs, up to 40 on one node; 24 are free, at most 24 in one piece"
    }


@pytest.mark.parametrize(("share", "fit"), [(0.25, 8), (0.3, 6), (0.5, 4), (0.6, 2)])
def test_a_fraction_comes_from_one_gpu(share, fit):
    world = World(2).apply(model(gpus(share), replicas=9)).run(10)
    assert len(world.placed()) == len(world.ready()) == fit


def test_what_is_left_of_two_gpus_does_not_add_up():
    first = model(gpus(0.6), replicas=2)
    world = World(2).apply(first).settle()
    world.apply(first, model(gpus(0.8), name="large"), model(gpus(0.4), name="small", replicas=2))
    world.step()
    world.step()
    assert messages(world, "large") == {
        "needs 0.8 GPUs, up to 0.8 on one node; 0.8 are free, at most 0.4 in one piece"
    }
    assert world.run(10).versions("small") == "11"


def test_fractions_stay_on_their_gpus_when_their_neighbours_go():
    a, b, c, d = (model(gpus(0.5), name=name) for name in "abcd")
    world = World(2).apply(a, b, c, d).settle()
    world.apply(a, c, model()).run(10)
    assert not world.placed()


@pytest.mark.parametrize(
    ("device", "keys", "expected"),
    [
        ("gpu", {}, [1]),
        ("gpu", {"engineArgs": {"tp": 2, "pp": 2}}, [4]),
        ("gpu", {"engineArgs": {"tp": 2, "dp": 2}, "workerReplicas": 1}, [2, 2]),
        ("gpu", {"workerReplicas": 1, "engine": "simulated"}, [0, 0]),
        ("gpu", {"command": ["serve"], "resources": {"gpus": 2}}, [2]),
        ("cpu", {"engineArgs": {"tp": 2}, "resources": {"gpus": 2}}, [0]),
    ],
)
def test_gpus_follow_the_device_and_the_parallel_sizes(device, keys, expected):
    world = World(8).apply(model(role(**keys)), device=device).settle()
    assert [replica["gpus"] for replica in world.status()["replicas"]] == expected
    assert world.nodes["n0"].free_gpus == 8 - sum(expected)


def test_a_hard_group_policy_waits_for_one_rack():
    world = racks(("a", 1), ("b", 1)).apply(model(*SPLIT, **topology("groupPolicy"))).run(10)
    assert not world.placed()
    assert "within one rack" in messages(world).pop()
    world.cluster.add(1, rack="b")
    assert racks_of(world.settle(), world.role_replicas()) == {"b"}


@pytest.mark.parametrize(("last", "expected"), [("b", {"b"}), ("c", {"a", "b"})])
def test_a_soft_policy_spreads_only_if_it_must(last, expected):
    world = racks(("a", 1), ("b", 1), (last, 1))
    world.apply(model(*SPLIT, **topology("groupPolicy", "soft"))).settle()
    assert racks_of(world, world.role_replicas()) == expected


def test_a_role_policy_keeps_each_replica_in_a_rack_of_its_own_choice():
    spread = role(replicas=2, workerReplicas=1, engineArgs={"tp": 2})
    world = racks(("a", 1), ("b", 1), ("a", 1), ("b", 1))
    world.apply(model(spread, **topology("rolePolicy"))).settle()
    assert [racks_of(world, [replica]) for replica in world.role_replicas()] == [{"a"}, {"b"}]


def test_a_group_grows_only_in_its_own_rack():
    world = racks(("a", 2), ("b", 8)).apply(model(**topology("groupPolicy"))).settle()
    world.apply(model(role(replicas=3), **topology("groupPolicy"))).run(30)
    assert len(world.placed()) == 2
    assert racks_of(world, world.placed()) == {"a"}


def test_gpus_that_others_hold_are_left_alone():
    world = World(4)
    world.cluster.machines["n0"].reserve(("theirs", 0), 1, 3)
    world.run(2).apply(model(replicas=2)).run(60)
    assert len(world.placed()) == len(world.ready()) == 1


def test_a_gang_that_is_not_granted_whole_starts_nothing_and_tries_elsewhere():
    world = World(1, 1, 4)
    world.cluster.machines["n1"].grants = False
    world.apply(model(*SPLIT)).run(GRANT_TIMEOUT)
    assert not world.times(Start)
    world.settle()
    assert len(world.times(Unplace)) == 2
    assert "n1" not in {replica.placement.nodes[0] for replica in world.role_replicas()}


def test_a_grant_that_never_comes_is_shown_and_stops_a_rollout():
    world = World(1, 1).apply(model(startupTimeout=60)).settle()
    world.cluster.machines["n1"].grants = False
    world.apply(model(role(version="2"), startupTimeout=60)).run(40)
    assert messages(world) == {"Ray has not granted the room that it counts as free"}
    assert "not granted" in world.run(30).status()["rollout"]["message"]
    assert world.versions() == "1"
