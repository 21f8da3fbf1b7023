"""The admin operations: the preview of a config, status, rollback and live changes."""

import json
from dataclasses import replace

import msgspec
import pytest

from serving.config.file import ConfigError, parse_args
from serving.fleet.operations import describe_model
from serving.fleet.rollback import rolled_back
from serving.fleet.state import FleetState
from serving.plan.actions import Start
from serving.plan.records import groups_of
from tests.serving.plan.world import BY_ROLE, World, by_group, model, role
from tests.serving.plugins.launches import NODES, placed

V2 = role(version="2")
FIRST = {"name": "chat", "model": "org/m", "roles": [{"env": {"KEY": {"fromEnv": "K"}}}]}
ADAPTERS = [{"name": "a", "source": "org/a"}]
SURGE_BY_ROLE = {"rolloutStrategy": {"type": "RoleRollingUpdate"}, "roles": [{"maxSurge": 1}]}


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


SPLIT = role("prefill"), role("decode")


@pytest.mark.parametrize(
    ("gpus", "first", "edited", "down"),
    [
        (1, model(), model(V2), True),
        (1, model(), model(model="org/next"), True),
        (2, model(), model(V2), False),
        (1, model(), model(drainTimeout=5), False),
        (2, model(), model(V2, **by_group(maxUnavailable=1)), True),
        (2, model(), model(role(resources={"gpus": 2})), True),
        (1, model(), model(role(resources={"gpus": 2})), False),  # it never makes way
        (2, model(replicas=2), model(V2, replicas=2), False),
        (2, model(replicas=2), model(V2, replicas=1), False),
        (2, model(replicas=2), model(V2, replicas=2, **by_group(maxUnavailable=2)), True),
        (2, model(*SPLIT, **BY_ROLE), model(SPLIT[0], role("decode", "2"), **BY_ROLE), True),
    ],
)
def test_a_preview_says_whether_a_model_then_goes_down(gpus, first, edited, down):
    world = World(gpus).apply(first).settle()
    foretold = world.preview(edited)["downtime"]
    up = world.watch(lambda: any(g.available for g in groups_of(world.state.servings["m"])))
    world.apply(edited).run(40)
    assert bool(foretold) == (not all(up)) == down
    assert all(line.startswith("m, ") and "about 5 s" in line for line in foretold)


def test_a_preview_does_not_count_on_a_gpu_that_someone_else_has():
    world = World(2).apply(model()).settle()
    world.nodes = {key: replace(node, free_gpus=0) for key, node in world.nodes.items()}
    assert world.preview(model(V2))["downtime"]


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
    seen = world.watch(lambda: (world.rollout(), world.versions(), len(world.role_replicas())))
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


def there_and_back(first, second):
    """Go from one config of a model to another, roll back, and return the resulting config."""
    state = FleetState("deploy", {})

    def apply(spec):
        args = {"device": "gpu", "models": [spec]}
        state.configure(args, parse_args(args), now=0)
        return state.servings["chat"]

    model_state = apply(first)
    model_state.stable = model_state.target
    assert apply(second).target != model_state.stable
    back = rolled_back(second, model_state, model_state.stable)
    assert apply(back).target == model_state.stable
    return parse_args({"models": [back]})


@pytest.mark.parametrize(
    "edit",
    [
        {"model": "org/other"},
        {"plugins": [{"name": "replica-labels"}]},
        {"adapters": ADAPTERS},
        {"roles": [{"name": "b"}], "gangPolicy": {"minRoleReplicas": {"b": 1}}},
        SURGE_BY_ROLE,
    ],
)
def test_a_rollback_restores_the_launch_settings_and_keeps_the_rest(edit):
    rest = {"replicas": 3, "flowControl": {"maxRequests": 5}}
    assert there_and_back(FIRST, FIRST | edit | rest) == parse_args({"models": [FIRST | rest]})


def test_a_rollback_keeps_newer_adapters_that_needed_no_restart():
    first = FIRST | {"adapters": []}
    second = first | {"adapters": ADAPTERS, "roles": [{"env": {"V": "2"}}]}
    assert there_and_back(first, second) == parse_args({"models": [FIRST | {"adapters": ADAPTERS}]})


def test_a_rollback_keeps_a_scale_up():
    gang = {"gangPolicy": {"minRoleReplicas": {"server": 2}}}
    (spec,) = there_and_back(FIRST, FIRST | gang | {"roles": [{"replicas": 4}]}).models
    assert (spec.roles[0].replicas, spec.gang_policy.min_role_replicas) == (4, {"server": 2})
    assert list(spec.roles[0].env) == ["KEY"]


def test_after_a_rollback_a_role_goes_on_following_the_models_autoscaling():
    scaled = {"autoscaling": {"maxReplicas": 2, "scaleDownDelay": "1m"}}
    first = FIRST | scaled | {"roles": [{"autoscaling": {"maxReplicas": 3}}]}
    (spec,) = there_and_back(first, first | {"model": "org/other"}).models
    scaling = spec.roles[0].autoscaling
    assert (scaling.scale_down_delay, scaling.model_fields_set) == (60, {"max_replicas"})


async def test_an_objective_changes_with_no_placement_preview(app):
    await app.start("first")
    args = app.args()
    args["models"].append({"name": "launched", "roles": [{"engine": "simulated"}]})
    for _ in range(2):  # there is no node, so every preview finds the model unplaceable
        assert (await app.admin.put_config(args, None, False)).body["unplaceable"]
    put = await app.admin.put_objective("nightly", {"priority": -5})
    assert put.table.config.models["chat"].objectives["nightly"].priority == -5
    assert put.body["changes"] and put.body["restarts"] == put.body["unplaceable"] == []
    assert not (await app.admin.delete_objective("nightly")).table.config.models["chat"].objectives


async def test_shutdown_timeout_changes_only_by_a_deploy_and_must_be_finite(app):
    await app.start("first")
    reply = await app.admin.put_config(app.args() | {"shutdownTimeout": "1m"}, None, False)
    assert reply.status == 422
    assert reply.body["error"]["problems"][0].startswith("shutdownTimeout: cannot be changed live")
    with pytest.raises(ConfigError, match=r"shutdownTimeout.*should be a duration"):
        parse_args(app.args() | {"shutdownTimeout": "none"})


def test_status_hides_a_secret_that_an_engine_has_printed():
    state = placed(roles=[{"engine": "simulated"}])
    ((model_state, replica),) = state.all_replicas()
    Start(model_state, replica, 0).apply(0)
    replica.entry.message = "+ serve --api-key s3cret-1"
    replica.last_failure = model_state.halted = "exited\ncannot reach https://me:s3cret-2@hub"

    shown = json.dumps(describe_model(model_state, NODES))
    assert "s3cret" not in shown and "+ serve --api-key" in shown and "cannot reach" in shown
