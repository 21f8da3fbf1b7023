"""What `preview` foretells and `status` tells."""

import msgspec
import pytest

from tests.serving.plan.world import BY_ROLE, World, by_group, model, role

V2 = role(version="2")


def names(*groups, role="server"):
    return [f"m-{group}-{role}-0-0" for group in groups]


@pytest.mark.parametrize(
    ("edited", "restarts"),
    [
        (model(replicas=3, flowControl={"maxRequests": 5}), []),
        (model(replicas=1), []),
        (model(name="other"), []),
        (model(V2, replicas=3), names(0, 1, 2)),
        (model(V2, replicas=2), names(0, 1)),
        (model(V2, replicas=3, **by_group(partition=2)), names(2)),
        (model(role(), role("more"), replicas=3), names(0, 1, 2)),
        (model(role(), role("more"), replicas=3, **BY_ROLE), []),
        (model(V2, replicas=2, **BY_ROLE), names(0, 1)),
        (model(V2 | {"partition": 1}, replicas=3, **BY_ROLE), []),
    ],
)
def test_a_preview_names_just_what_then_restarts(edited, restarts):
    world = World(8).apply(model(replicas=3)).settle()
    before, saved = world.ids(), msgspec.json.encode(world.state)
    effects = world.preview(edited)
    assert (effects["restarts"], effects["unplaceable"]) == (restarts, [])
    assert msgspec.json.encode(world.state) == saved
    assert world.apply(edited).run(90).restarted_since(before) & set(before) == set(restarts)


def test_a_preview_counts_on_the_gpus_that_would_be_given_back():
    world = World(4).apply(model(replicas=4)).settle()
    larger = role(resources={"gpus": 2})
    assert world.preview(model(larger, replicas=2))["unplaceable"] == []
    assert world.preview(model(larger, name="other", replicas=2))["unplaceable"] == []
    assert world.preview(model(larger, replicas=3))["unplaceable"] == [
        "m: 1 of 3 groups; each needs 2 GPUs, up to 2 on one node; "
        "0 are free, at most 0 in one piece"
    ]


@pytest.mark.parametrize("grown", [model(replicas=2), model(role(replicas=2))])
def test_a_preview_blames_the_model_that_grows_and_not_one_that_runs(grown):
    other = model(name="other")
    world = World(2).apply(model(), other).settle()
    assert [lack[:7] for lack in world.preview(grown, other)["unplaceable"]] == ["m: 1 of"]


@pytest.mark.parametrize(
    "edited",
    [
        model(V2, replicas=2),
        model(V2, replicas=2, **BY_ROLE),
        model(role(resources={"gpus": 16}), replicas=2),
        model(replicas=1),
        model(replicas=3),
        model(role(replicas=2), replicas=2),
        model(role(), role("more"), replicas=2, **BY_ROLE),
        model(role("renamed"), replicas=2, **BY_ROLE),
        model(name="other"),
    ],
)
def test_a_rollout_is_not_complete_right_after_a_change(edited):
    world = World(8).apply(model(replicas=2)).settle()
    assert world.apply(edited).rollout() == "progressing"


@pytest.mark.parametrize("gpus", [2, 3])
@pytest.mark.parametrize("strategy", [{}, BY_ROLE])
def test_a_rollout_is_complete_only_at_its_end(gpus, strategy):
    world = World(gpus).apply(model(replicas=2, **strategy)).settle()
    world.apply(model(V2, replicas=2, **strategy))
    seen = world.watch(lambda: (world.rollout(), world.versions(), len(world.units())))
    world.settle()
    assert {tuple(rest) for state, *rest in seen if state == "complete"} == {("22", 2)}


def test_a_rollout_is_complete_at_once_after_a_change_that_touches_no_engine():
    world = World(1).apply(model()).settle()
    assert world.apply(model(drainTimeout=5)).rollout() == "complete"


def test_a_rollout_is_not_complete_until_adapters_are_loaded():
    world = World(1).apply(model(adapters=[])).settle()
    assert world.apply(model(adapters=[{"name": "a", "source": "a"}])).rollout() == "progressing"
    world.settle()
    assert world.apply(model(adapters=[{"name": "a", "source": "b"}])).rollout() == "progressing"
    assert world.run(1).rollout() == "complete"


def test_status_says_what_holds_a_rollout_up():
    world = World(1).apply(model()).settle().apply(model(role(resources={"gpus": 2}))).run(5)
    assert world.rollout() == "progressing"
    assert world.status()["rollout"]["message"].startswith("needs 2 GPUs")
    assert world.status()["groups"] == {"wanted": 1, "ready": 1}


def test_status_follows_a_replica_through_its_life():
    world = World(1).apply(model())
    seen = world.watch(lambda: [replica["state"] for replica in world.status()["replicas"]])
    world.settle().apply(model(replicas=0)).settle()
    states = dict.fromkeys(state for states in seen for state in states)
    assert list(states) == ["pending", "starting", "ready", "draining", "stopping"]
