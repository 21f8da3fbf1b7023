import pytest

from serving.config.file import parse_args
from serving.fleet.operations import rolled_back
from serving.fleet.state import FleetState

FIRST = {"name": "chat", "model": "org/m", "roles": [{"env": {"KEY": {"fromEnv": "K"}}}]}
ADAPTERS = [{"name": "a", "source": "org/a"}]
BY_ROLE = {"rolloutStrategy": {"type": "RoleRollingUpdate"}, "roles": [{"maxSurge": 1}]}


def there_and_back(first, second):
    state = FleetState("deploy", {})

    def apply(model):
        args = {"device": "gpu", "models": [model]}
        state.configure(args, parse_args(args), now=0)
        return state.servings["chat"]

    serving = apply(first)
    serving.stable = serving.target
    assert apply(second).target != serving.stable
    back = rolled_back(second, serving, serving.stable)
    assert apply(back).target == serving.stable
    return parse_args({"models": [back]})


@pytest.mark.parametrize(
    "edit",
    [
        {"model": "org/other"},
        {"plugins": [{"name": "replica-labels"}]},
        {"adapters": ADAPTERS},
        {"roles": [{"name": "b"}], "gangPolicy": {"minRoleReplicas": {"b": 1}}},
        BY_ROLE,
    ],
)
def test_restores_the_launch_settings_and_keeps_the_rest(edit):
    rest = {"replicas": 3, "flowControl": {"maxRequests": 5}}
    assert there_and_back(FIRST, FIRST | edit | rest) == parse_args({"models": [FIRST | rest]})


def test_adapters_added_since_stay_if_they_needed_no_restart():
    first = FIRST | {"adapters": []}
    second = first | {"adapters": ADAPTERS, "roles": [{"env": {"V": "2"}}]}
    assert there_and_back(first, second) == parse_args({"models": [FIRST | {"adapters": ADAPTERS}]})


def test_a_scale_up_since_is_kept():
    gang = {"gangPolicy": {"minRoleReplicas": {"server": 2}}}
    (model,) = there_and_back(FIRST, FIRST | gang | {"roles": [{"replicas": 4}]}).models
    assert (model.roles[0].replicas, model.gang_policy.min_role_replicas) == (4, {"server": 2})
    assert list(model.roles[0].env) == ["KEY"]


def test_a_role_goes_on_following_the_models_autoscaling():
    scaled = {"autoscaling": {"maxReplicas": 2, "scaleDownDelay": "1m"}}
    first = FIRST | scaled | {"roles": [{"autoscaling": {"maxReplicas": 3}}]}
    (model,) = there_and_back(first, first | {"model": "org/other"}).models
    scaling = model.roles[0].autoscaling
    assert (scaling.scale_down_delay, scaling.model_fields_set) == (60, {"max_replicas"})
