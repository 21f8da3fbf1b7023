"""How a scaler's decisions, and its policy's failures, reach the records, status and metrics."""

import math

import numpy
import pytest
from prometheus_client import CollectorRegistry

from policies import ScalingPolicy
from router.flow.traffic import Traffic
from router.telemetry.metrics import ScalingMetrics
from serving.cli.terminal import render_status
from serving.fleet.publisher import FleetFaults, scales_of
from serving.fleet.scalers import Scalers
from tests.policies.unruly import NONSENSE, RAISES, name_of, unruly
from tests.serving.plan.world import World, model

BUSY = {"m": Traffic(seconds=0.5, busy=True)}


class Broken(ScalingPolicy):
    """A policy that always raises."""

    def desired(self, state, load, now):
        raise KeyError("oops")


class Odd(ScalingPolicy):
    """A policy whose figures JSON cannot hold as they are."""

    def desired(self, state, load, now):
        return 2

    def figures(self, state):
        return {"mean": numpy.float64(1.5), "ratio": math.nan, "wait": math.inf}


def test_a_policys_figures_cannot_spoil_the_saved_state():
    scaling = {"maxReplicas": 2, "scalingPolicy": {"pluginRef": f"{__name__}:Odd"}}
    world = World(1).apply(model(autoscaling=scaling))
    Scalers(FleetFaults()).update(world.state, BUSY, world.now)
    world.restart_fleet()
    assert world.status()["autoscaling"]["decisions"][0]["figures"] == {"needed": 2, "mean": 1.5}


def test_a_decision_shows_in_status_the_log_and_the_metrics(caplog):
    world = World(1).apply(model(autoscaling={"minReplicas": 0, "maxReplicas": 2}))
    with caplog.at_level("INFO", "sluice"):
        assert Scalers(FleetFaults()).update(world.state, BUSY, world.now)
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


@pytest.mark.parametrize(
    ("method", "ways"),
    [("new_state", RAISES), ("desired", [*RAISES, *NONSENSE, "negative", "absurd", "true"])],
)
def test_a_policy_that_fails_is_named_and_changes_nothing(method, ways):
    for way in ways:
        scaling = {"maxReplicas": 4, "scaleDownDelay": 0, **unruly("Scaling", method, way)}
        world, faults = World(1).apply(model(replicas=2, autoscaling=scaling)), FleetFaults()
        scalers = Scalers(faults)
        assert not any(scalers.update(world.state, BUSY, world.now) for _ in range(3))
        (fault,) = faults.to_publish({"m"}, now=0)
        assert (fault.policy, fault.method) == (name_of("Scaling"), method) and fault.count >= 3
        world.restart_fleet()
        assert world.status()["autoscaling"]["problem"] == fault.error


def test_a_decision_stands_without_its_figures():
    for way in [*RAISES, *NONSENSE, "text"]:
        scaling = {"minReplicas": 0, "maxReplicas": 2, **unruly("Scaling", "figures", way)}
        world, faults = World(1).apply(model(autoscaling=scaling)), FleetFaults()
        assert Scalers(faults).update(world.state, BUSY, world.now)
        assert world.status()["autoscaling"]["decisions"][0]["figures"] == {"needed": 1}
        assert [fault.method for fault in faults.of("m")] == ["figures"]


def test_a_count_that_keeps_rising_makes_a_new_table_only_now_and_then():
    faults, counts = FleetFaults(), set()
    for tick in range(20):
        faults.of("m").note("mine", "desired", KeyError())
        counts |= {fault.count for fault in faults.to_publish({"m"}, now=tick / 2)}
    assert counts == {1, 11} and not faults.to_publish({"other"}, now=10)


def test_a_request_is_worth_one_replica_even_if_the_policy_raises():
    policy = {"pluginRef": f"{__name__}:Broken"}
    scaling = {"minReplicas": 0, "maxReplicas": 2, "scalingPolicy": policy}
    world, scalers = World(2).apply(model(autoscaling=scaling)), Scalers(FleetFaults())
    assert not scalers.update(world.state, {"m": Traffic(seconds=0.5)}, world.now)
    assert scalers.update(world.state, BUSY, world.now)
    assert len(world.run(10).ready()) == 1 and world.state.servings["m"].in_use
