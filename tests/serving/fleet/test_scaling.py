import math

import numpy
from prometheus_client import CollectorRegistry

from policies import ScalingPolicy
from router.flow.traffic import Traffic
from router.scaling_metrics import ScalingMetrics
from serving.cli.tables import render_status
from serving.fleet.scaling import Scalers, scales_of
from tests.serving.plan.world import World, model

BUSY = {"m": Traffic(seconds=0.5, busy=True)}


class Broken(ScalingPolicy):
    def desired(self, state, load, now):
        raise KeyError("oops")


class Odd(ScalingPolicy):
    def desired(self, state, load, now):
        return 2

    def figures(self, state):
        return {"mean": numpy.float64(1.5), "ratio": math.nan, "wait": math.inf}


def test_a_policys_figures_cannot_spoil_the_saved_state():
    scaling = {"maxReplicas": 2, "scalingPolicy": {"pluginRef": f"{__name__}:Odd"}}
    world = World(1).apply(model(autoscaling=scaling))
    Scalers().hear(world.state.servings, BUSY, world.now)
    world.restart_fleet()
    assert world.status()["autoscaling"]["decisions"][0]["figures"] == {"needed": 2, "mean": 1.5}


def test_a_decision_shows_in_status_the_log_and_the_metrics(caplog):
    world = World(1).apply(model(autoscaling={"minReplicas": 0, "maxReplicas": 2}))
    with caplog.at_level("INFO", "sluice"):
        assert Scalers().hear(world.state.servings, BUSY, world.now)
    world.restart_fleet()
    text = "server from 0 to 1, first-request (needed 1, offered 0, queued 0)"
    assert caplog.messages == [f"Scaling m: {text}"]
    status = world.run(10).status() | {"queued": 0, "inFlight": 0, "bands": []}
    assert status["groups"] == {"wanted": 1, "ready": 1}
    shown = render_status({"dataPath": "proxy", "models": {"m": status}})
    assert any(str(line).endswith(text) for line in shown)
    registry, metrics = CollectorRegistry(), ScalingMetrics()
    registry.register(metrics)
    metrics.scales = tuple(scales_of(world.state.servings["m"]))
    labels = {"model": "m", "role": "server", "figure": "needed"}
    assert registry.get_sample_value("sluice_scaling_figure", labels) == 1


def test_a_policy_that_raises_is_reported_once_and_changes_nothing(caplog):
    scaling = {"maxReplicas": 2, "scalingPolicy": {"pluginRef": f"{__name__}:Broken"}}
    world, scalers = World(1).apply(model(autoscaling=scaling)), Scalers()
    assert not any(scalers.hear(world.state.servings, BUSY, world.now) for _ in range(3))
    assert len(caplog.records) == 1
    assert world.status()["autoscaling"]["problem"] == "KeyError: 'oops'"


def test_a_request_is_worth_one_replica_even_if_the_policy_raises():
    policy = {"pluginRef": f"{__name__}:Broken"}
    scaling = {"minReplicas": 0, "maxReplicas": 2, "scalingPolicy": policy}
    world, scalers = World(2).apply(model(autoscaling=scaling)), Scalers()
    assert not scalers.hear(world.state.servings, {"m": Traffic(seconds=0.5)}, world.now)
    assert scalers.hear(world.state.servings, BUSY, world.now)
    assert len(world.run(10).ready()) == 1 and world.state.servings["m"].in_use
