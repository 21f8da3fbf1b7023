"""The deployments that a config becomes, and how Serve scales the gateways among them."""

from types import SimpleNamespace

import pytest
from ray.serve._private.build_app import build_app
from ray.serve.autoscaling_policy import _apply_autoscaling_config

from router.gateway_scaling import LoadMeter
from serving.app import build
from serving.config.file import ConfigError

MODELS = [{"name": name, "roles": [{"engine": "simulated"}]} for name in "abc"]


def deployments(**args):
    app = build({"models": MODELS} | args)
    built = build_app(app, name="sluice", make_deployment_handle=lambda each, _: each.name)
    return {each.name: each for each in built.deployments}


def test_by_default_one_router_and_one_gateway_run_on_the_head():
    built = deployments()
    assert [name for name in built if name.startswith("Router")] == ["Router"]
    assert built["Gateway"].num_replicas == 1
    assert all(each.ray_actor_options["resources"] for each in built.values())


def test_the_first_router_is_given_the_others():
    built = deployments(routers=3)
    assert built["Router"].init_args[-2:] == ("Router2", "Router3")
    assert built["Router3"].init_args[-1].has("c")


def test_gateways_elsewhere_reserve_a_cpu_on_a_node_with_the_labels():
    options = deployments(gatewayNodeLabels={"role": "front"})["Gateway"].ray_actor_options
    assert (options["num_cpus"], options["label_selector"]) == (1, {"role": "front"})
    assert "resources" not in options


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"gateways": 3, "maxGateways": 2}, "maxGateways: should be at least gateways"),
        (
            {
                "gatewayNodeLabels": {},
                "models": [{"name": "a", "endpoints": ["http://localhost:9001"]}],
            },
            "gateways on other nodes cannot reach",
        ),
    ],
)
def test_gateways_that_could_not_work_are_refused(args, problem):
    with pytest.raises(ConfigError, match=problem):
        deployments(**args)


@pytest.mark.parametrize(
    ("loads", "count"), [([0.5, 0.6], 2), ([0.9, 0.8], 3), ([0.1, 0.1], 1), ([], 2)]
)
def test_serve_scales_the_gateways_by_their_share_of_a_core(loads, count):
    config = deployments(maxGateways=8)["Gateway"]._deployment_config.autoscaling_config
    policy = _apply_autoscaling_config(config.policy.get_policy())
    meters = [LoadMeter(iter([0, load * 2]).__next__, iter([5, 7]).__next__) for load in loads]
    context = SimpleNamespace(
        aggregated_metrics={"load": dict(enumerate(each.take()["load"] for each in meters))},
        config=config.model_copy(update={"upscale_delay_s": 0, "downscale_delay_s": 0}),
        current_num_replicas=2,
        target_num_replicas=2,
        policy_state={},
        current_time=0,
    )
    assert policy(context)[0] == count
