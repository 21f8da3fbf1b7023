"""How replicas drain, scale down, and restart after a failure."""

import itertools
import math

import pytest

from serving.plan.actions import LONGEST_BACK_OFF, RECOVERED_AFTER, Fail, Start, Stop
from tests.serving.plan.world import World, model, role

ENTRY = "m-0-server-0-0"
PAIRS = role(replicas=2, workerReplicas=1, engineArgs={"tp": 2})
WORKER = "m-0-server-1-1"
ROLE_REPLICA = {"m-0-server-1-0", WORKER}
GROUP = ROLE_REPLICA | {"m-0-server-0-0", "m-0-server-0-1"}


def states(world):
    return [replica["state"] for replica in world.status()["replicas"]]


@pytest.mark.parametrize(
    ("stream", "timeout", "stopped_after"), [(20, 60, 20), (math.inf, 60, 60), (700, "none", 700)]
)
def test_a_leaving_replica_finishes_its_streams_up_to_a_limit(stream, timeout, stopped_after):
    world = World(1).apply(model()).settle()
    start = world.now
    world.streams[world.ids()[ENTRY]] = start + stream
    world.apply(model(replicas=0, drainTimeout=timeout)).run(1).restart_fleet()
    assert states(world) == ["draining"]
    world.run(stopped_after + 5)
    assert world.times(Stop) == [start + stopped_after]
    assert not world.role_replicas()


def test_a_replica_on_a_draining_node_finishes_while_its_successor_starts():
    world = World(1, 1).apply(model()).settle()
    world.streams[world.ids()[ENTRY]] = world.now + 30
    world.cluster.machines["n0"].draining = True
    assert states(world.run(10)) == ["draining", "ready"]
    assert [replica.placement.nodes for replica in world.settle().role_replicas()] == [["n1"]]


def test_a_removed_model_drains_and_is_forgotten():
    kept = model(name="kept", replicas=0)
    world = World(1).apply(model(), kept).settle()
    world.streams[world.ids()[ENTRY]] = world.now + 10
    assert states(world.apply(kept).run(5)) == ["draining"]
    assert list(world.run(10).state.servings) == ["kept"]
    assert world.nodes["n0"].free_gpus == 1


@pytest.mark.parametrize(
    "spec",
    [lambda n: model(replicas=n), lambda n: model(role(replicas=n))],
    ids=["groups", "role replicas"],
)
class TestScaling:
    def test_starting_replicas_go_before_serving_ones(self, spec):
        world = World(3).apply(spec(3)).settle()
        world.kill(ENTRY)
        others = {name: key for name, key in world.ids().items() if name != ENTRY}
        assert world.run(2).apply(spec(2)).settle().ids() == others

    def test_three_to_one_to_three_keeps_the_first(self, spec):
        world = World(3).apply(spec(3)).settle()
        before, world.stream_length = world.ids(), 10
        world.run(1).apply(spec(1)).run(1).apply(spec(3)).settle()
        assert world.restarted_since(before) == set(before) - {ENTRY}
        assert world.versions() == "111"

    @pytest.mark.parametrize("passes", [0, 1, 2, 3])
    def test_four_to_none_to_four_without_waiting(self, spec, passes):
        world = World(4).apply(spec(4)).settle().apply(spec(0))
        for _ in range(passes):
            world.step()
        world.apply(spec(4)).settle()
        assert len(world.role_replicas()) == len(world.cluster.machines["n0"].held) == 4
        assert ENTRY in world.ready()


@pytest.mark.parametrize(
    ("policy", "restarted"),
    [("None", {WORKER}), ("RoleRecreate", ROLE_REPLICA), ("ServingGroupRecreate", GROUP)],
)
def test_a_failure_restarts_what_the_policy_says_where_it_was(policy, restarted):
    world = World(4, 4).apply(model(PAIRS, replicas=2, recoveryPolicy=policy)).settle()
    before, placements = world.ids(), [replica.placement.id for replica in world.role_replicas()]
    world.kill(WORKER)
    assert world.settle().restarted_since(before) == restarted
    assert [replica.placement.id for replica in world.role_replicas()] == placements


@pytest.mark.parametrize(
    ("grace", "restarted"), [(10, {"m-0-server-1-0"}), (3, GROUP)], ids=["in time", "too late"]
)
def test_in_the_grace_period_a_replica_restarts_alone(grace, restarted):
    spec = model(PAIRS, recoveryPolicy="ServingGroupRecreate", restartGracePeriodSeconds=grace)
    world = World(4).apply(spec).settle()
    before = world.ids()
    world.kill("m-0-server-1-0")
    assert world.settle().run(20).restarted_since(before) == restarted


def test_a_group_that_restarts_lets_its_healthy_replicas_finish_first():
    world = World(4).apply(model(PAIRS, recoveryPolicy="ServingGroupRecreate")).settle()
    world.streams[world.ids()[ENTRY]] = end = world.now + 30
    world.kill(WORKER)
    assert min(world.settle().times(Start)[4:]) > end


def test_the_back_off_doubles_up_to_a_cap():
    world = World(1).apply(model(role(bad="crash"))).run(400)
    pairs = zip(world.times(Fail), world.times(Start)[1:], strict=False)
    waits = [start - failure for failure, start in itertools.islice(pairs, 9)]
    assert waits == [0, 1, 3, 7, 15, 31, *[LONGEST_BACK_OFF] * 3]


def test_the_back_off_is_forgotten_once_a_replica_has_stayed_up():
    world = World(1).apply(model()).settle()
    for _ in range(4):
        world.kill(ENTRY)
        world.settle()
    assert world.times(Start)[-1] - world.times(Fail)[-1] == 7
    world.run(RECOVERED_AFTER).kill(ENTRY)
    assert world.settle().times(Start)[-1] == world.times(Fail)[-1]


@pytest.mark.parametrize(
    ("policy", "restarted"),
    [("None", ROLE_REPLICA), ("RoleRecreate", ROLE_REPLICA), ("ServingGroupRecreate", GROUP)],
)
def test_a_lost_node_moves_the_whole_replica(policy, restarted):
    world = World(1, 1, 1, 1, 1).apply(model(PAIRS, recoveryPolicy=policy)).settle()
    before = world.ids()
    world.lose(world.find(WORKER)[1].placement.nodes[1])
    assert world.run(1).settle().restarted_since(before) == restarted
    assert all(replica["node"] in world.nodes for replica in world.status()["replicas"])


def test_a_fleet_restart_restarts_no_engine():
    env = {"VERSION": "1", "TOKEN": {"fromEnv": "TOKEN"}}
    world = World(4).apply(model(PAIRS | {"env": env}, startupTimeout="none")).settle()
    passes = len(world.history)
    world.restart_fleet()
    assert len(world.run(10).history) == passes
