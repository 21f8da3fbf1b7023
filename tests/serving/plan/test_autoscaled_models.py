"""Planning for autoscaled models: eviction, demand for nodes, and what a request should expect."""

import pytest

from router.flow.events import Outlook
from serving.plan.actions import Drain
from serving.plan.eviction import NODE_PATIENCE
from serving.plan.lifecycle import GRANT_TIMEOUT
from tests.serving.plan.world import BY_ROLE, ENTRY_START, Cloud, by_group, model, role


def scaled(name, gpus=1, least=0, **keys):
    scaling = {"minReplicas": least, "maxReplicas": 16}
    return model(role(resources={"gpus": gpus}), name=name, autoscaling=scaling, **keys)


def test_a_waiting_model_evicts_one_replica_of_another_models_surplus():
    world = Cloud(4).apply(scaled("a"), scaled("b")).scale("a", 6).run(20)
    world.stream_length = 10
    world.run(1).scale("b", 3).run(60)
    assert world.counts("a", "b") == [3, 1]
    assert len(world.times(Drain)) == 1


def test_a_model_of_fixed_size_is_all_minimum():
    world = Cloud(4).apply(scaled("a")).scale("a", 4).run(20)
    world.apply(scaled("a"), model(name="b", replicas=3)).run(60)
    assert world.counts("a", "b") == [1, 3]


@pytest.mark.parametrize(("least", "in_use", "left"), [(0, False, 0), (0, True, 1), (1, False, 1)])
def test_only_what_is_beyond_a_minimum_is_taken(least, in_use, left):
    world = Cloud(1).apply(scaled("a", least=least), scaled("b")).scale("a", 1, in_use).run(20)
    world.scale("b", 1).run(60)
    assert world.counts("a", "b") == [left, 1 - left]
    if left:
        assert world.outlook("b") == Outlook(
            why="The cluster has no room for one, and no node can be added."
        )


def test_gpus_that_come_free_one_by_one_are_held_for_the_gang():
    world = Cloud(4, 4).apply(scaled("a"), scaled("gang", gpus=4)).scale("a", 12).run(20)
    for later, replica in enumerate(world.placed("a")):
        world.streams[replica.entry.id] = world.now + 10 + 5 * later
    world.scale("gang", 1).run(8)
    assert world.outlook("gang").patience
    assert "held for it" in world.status("gang")["replicas"][0]["message"]
    world.run(90)
    assert world.counts("a", "gang") == [4, 1]
    assert len(world.times(Drain)) == 4


def test_nothing_is_drained_if_that_would_not_be_enough():
    world = Cloud(4).apply(scaled("a"), scaled("gang", gpus=4)).scale("a", 4).run(20)
    world.scale("gang", 1).run(60)
    assert world.counts("a", "gang") == [4, 0] and not world.times(Drain)


def test_the_longest_wait_gets_what_a_scale_down_frees():
    models = scaled("a"), model(role(resources={"gpus": 2}), name="old"), model(name="young")
    world = Cloud(2, full=False).apply(models[0]).scale("a", 2).run(20)
    world.apply(*models[:2]).run(1).apply(*models).run(1)
    world.streams[world.placed("a")[0].entry.id] = world.now + 30
    world.scale("a", 0, in_use=False).run(60)
    assert world.counts("old", "young") == [1, 0]


def test_surplus_is_left_alone_while_a_node_may_come():
    world = Cloud(2, full=False).apply(scaled("a"), scaled("b")).scale("a", 2).run(20)
    world.scale("b", 1).run(NODE_PATIENCE - 10, tick=5)
    assert world.counts("a", "b") == [2, 0] and world.asked() == [[1]]
    assert world.outlook("b").patience
    assert world.run(40).counts("a", "b") == [1, 1]


def test_a_roles_extra_replicas_are_surplus_too():
    split = [role(n, autoscaling={"maxReplicas": 4}) for n in ("prefill", "decode")]
    world = Cloud(4).apply(model(*split, name="a"), scaled("b")).scale("a", 1, decode=3).run(20)
    world.scale("b", 1).run(40)
    assert [replica.role for replica in world.placed("a")].count("decode") == 2
    assert world.counts("a", "b") == [3, 1]


def test_scaling_down_empties_whole_nodes():
    world = Cloud(4, 4).apply(scaled("a"), scaled("b")).scale("b", 2).run(10).scale("a", 6).run(10)
    world.scale("b", 0, in_use=False).run(10).scale("a", 4).run(10)
    assert world.nodes_of("a") == ["n1"] * 4


def test_each_waiting_gang_is_demand_until_it_is_placed():
    gang = role(workerReplicas=1, engineArgs={"tensor-parallel-size": 4})
    world = Cloud(full=False).apply(model(gang, autoscaling={"minReplicas": 2, "maxReplicas": 2}))
    assert world.run(30).asked() == [[2, 2], [2, 2]]
    world.cluster.add(4)
    assert world.run(10).asked() == [[2, 2]]
    assert world.state.servings["m"].cold_starts["server"] == pytest.approx(30 + ENTRY_START, abs=1)


def test_a_granted_stand_in_is_withdrawn_and_is_repeated_ever_less_often():
    world = Cloud(full=False).apply(scaled("a")).scale("a", 1).run(1)
    rests = []
    for _ in range(3):
        world.demand.note_granted(list(world.demand.stand_ins), world.now)
        assert world.run(0.5).asked() == []
        rests.append(world.until(world.asked))
    assert rests == sorted(set(rests))


def test_a_rollout_that_may_only_surge_is_demand():
    surge = by_group(maxUnavailable=0, maxSurge=1)
    world = Cloud(1, full=False).apply(model(**surge)).settle()
    assert world.apply(model(role(version="2"), **surge)).run(5).asked() == [[1]]


def test_what_no_node_type_can_hold_is_hopeless():
    world = Cloud(4).apply(scaled("a", gpus=8))
    assert world.outlook("a") == Outlook(patience=1800)
    outlook = world.scale("a", 1).run(5).outlook("a")
    assert outlook.hopeless and "needs 8 GPUs" in outlook.why and "any node type" in outlook.why


def test_an_engine_that_keeps_failing_is_hopeless():
    world = Cloud(1).apply(model(role(bad="crash"), autoscaling={"maxReplicas": 1})).run(3)
    assert world.outlook("m").patience
    outlook = world.run(20).outlook("m")
    assert outlook == Outlook(hopeless=True, why="m-0-server-0-0 exited with status 1.")


def test_the_count_outlasts_a_restart_and_a_new_config():
    world = Cloud(8).apply(scaled("a", replicas=1)).scale("a", 5).run(10)
    world.restart_fleet()
    assert world.apply(scaled("a", replicas=1, drainTimeout=5)).run(5).counts("a") == [5]
    assert world.apply(scaled("a", replicas=7)).run(10).counts("a") == [7]
    assert world.apply(model(name="a", replicas=2)).run(10).counts("a") == [2]
    assert world.apply(scaled("a")).run(10).counts("a") == [2]
    assert len(world.times(Drain)) == 5, "no engine was restarted"


def test_a_model_that_wants_more_than_fits_still_rolls_out_and_settles():
    scaling = {"autoscaling": {"maxReplicas": 8}}
    world = Cloud(3).apply(model(**scaling)).scale("m", 6).settle()
    ready = world.watch(lambda: len(world.ready()))
    world.apply(model(role(version="2"), **scaling)).settle()
    assert world.versions() == "222" and min(ready) == 2


def test_a_role_that_wants_more_than_fits_still_rolls_out():
    def version(number):
        return model(role(version=number, autoscaling={"maxReplicas": 8}), **BY_ROLE)

    world = Cloud(3).apply(version("1")).scale("m", 1, server=6).settle()
    assert world.apply(version("2")).settle().versions() == "222"


def test_a_model_short_of_its_minimum_has_not_settled():
    world = Cloud(1).apply(scaled("m", least=2)).run(30)
    assert world.rollout() == "progressing"


def test_growing_into_a_second_group_takes_nothing_from_the_first_until_it_is_up():
    both = model(role(autoscaling={"maxReplicas": 6}), autoscaling={"maxReplicas": 2})
    world = Cloud(16).apply(both).scale("m", 1, server=6).settle()
    ready = world.watch(lambda: len(world.ready()))
    assert world.scale("m", 2, server=4).settle().counts("m") == [8]
    assert min(ready) == 6


def test_the_first_request_waits_for_the_revision_that_worked_if_a_new_one_fails():
    scaling = {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
    world = Cloud(1).apply(model(**scaling)).scale("m", 1).settle().scale("m", 0).settle()
    world.apply(model(role(version="2", bad="crash"), **scaling)).settle()
    patience = world.watch(lambda: world.outlook("m").patience)
    assert world.scale("m", 1).run(40).versions() == "1" and all(patience)


@pytest.mark.parametrize(
    "stopped",
    [
        model(role(autoscaling={"maxReplicas": 2}), replicas=0),
        model(role("prefill", replicas=0), role("decode"), autoscaling={"maxReplicas": 2}),
    ],
)
def test_no_request_waits_for_a_cold_start_that_the_config_rules_out(stopped):
    assert Cloud(4).apply(stopped).run(10).outlook("m") == Outlook()


def test_gangs_that_can_never_fit_do_not_starve_a_later_one():
    large = [model(role(resources={"gpus": 4}), name=f"large{n}") for n in range(5)]
    world = Cloud(4).apply(scaled("a")).scale("a", 4).run(20)
    world.apply(scaled("a"), scaled("b"), *large).run(5).scale("b", 1).run(40)
    assert world.counts("a", "b") == [3, 1]


def test_a_hold_lasts_while_its_model_is_busy_with_another_group():
    gang = model(role(resources={"gpus": 2}), name="gang", replicas=2)
    world = Cloud(2, 2).apply(scaled("a"), gang | {"replicas": 1}).scale("a", 2).run(20)
    world.streams[world.placed("a")[0].entry.id] = world.now + 60
    world.apply(scaled("a"), gang).scale("a", 2, in_use=False).run(20)
    placed = world.watch(lambda: len(world.placed("a")))
    world.kill(next(iter(world.ready("gang"))))
    assert world.run(60).counts("a", "gang") == [0, 2] and max(placed) == 1


def test_a_successor_that_needs_more_than_its_predecessor_left_gets_its_minimum():
    world = Cloud(4).apply(scaled("a"), model(role(bad="crash"))).scale("a", 3).run(20)
    world.apply(scaled("a"), model(role(resources={"gpus": 2}))).run(60)
    assert world.counts("a", "m") == [2, 1]


def test_an_outage_of_the_cloud_is_no_cold_start():
    world = Cloud(full=False).apply(scaled("a")).scale("a", 1).run(7200, tick=600)
    world.cluster.add(1)
    assert world.run(10).state.servings["a"].cold_starts == {"server": ENTRY_START}


def test_a_placement_that_ray_never_grants_is_demand_and_hides_no_other():
    world = Cloud(1, full=False)
    world.cluster.machines["n0"].grants = False
    world.apply(scaled("a"), scaled("b", gpus=4)).scale("a", 1).scale("b", 1).run(GRANT_TIMEOUT + 5)
    seen = world.watch(world.asked)
    world.run(4 * GRANT_TIMEOUT)
    assert all(asked == [[1], [4]] for asked in seen)
    world.cluster.add(1)
    assert world.run(2 * GRANT_TIMEOUT).counts("a") == [1] and world.asked() == [[4]]
