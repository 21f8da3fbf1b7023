"""Puts a model's replicas through the plugin chain, as one pass of the fleet does."""

from serving.config.file import parse_args
from serving.fleet.hooks import PluginPass
from serving.fleet.state import FleetState
from serving.plan.planner import plan
from serving.plan.records import Node

NODES = {"n": Node("n", "10.0.0.5", 64, 64, 64, 64, {"ray.io/accelerator-type": "H100"})}


def placed(device="gpu", **model):
    """Return the state of a fleet whose replicas are all placed, and have started nothing."""
    args = {"device": device, "models": [{"name": "chat", "model": "org/m", **model}]}
    state = FleetState("deploy", args)
    state.configure(args, parse_args(args), now=0)
    while actions := plan(state.servings.values(), NODES, (), now=0):
        for action in actions:
            action.apply(0)
    return state


def launches(device="gpu", **model):
    """Return the launch of each of a model's engine processes, by its name."""
    plugins = PluginPass(NODES)
    return {
        owner.name_of(replica, process): plugins.call("on_create", owner, replica, process).run()
        for owner, replica, process in placed(device, **model).all_processes()
    }
