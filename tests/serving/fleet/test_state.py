"""The keeper outlives an upgrade, so a Fleet may be handed the records of another release."""

import json

import msgspec
import pytest

from serving.config.file import parse_args
from serving.fleet.state import FleetState
from serving.plan.planner import plan
from serving.plan.records import Node
from tests.stored import STORED

VERSION_1 = (STORED / "fleet-1.json").read_bytes()


def is_kept(saved, read):
    """Return whether every saved value is still in what was read, which may have more fields."""
    if isinstance(saved, dict):
        return all(is_kept(value, read[key]) for key, value in saved.items())
    if isinstance(saved, list):
        return all(is_kept(*pair) for pair in zip(saved, read, strict=True))
    return saved == read


def test_records_of_version_1_are_read_whole_and_restart_nothing():
    state, now = FleetState.decode(VERSION_1), 2000.0
    assert is_kept(json.loads(VERSION_1), json.loads(msgspec.json.encode(state)))
    state.configure(state.args, parse_args(state.args), now)
    nodes = {"n0": Node("n0", "n0", cpus=64, gpus=2, free_cpus=63, free_gpus=0, labels={})}
    assert [replica.ready for _, replica in state.all_replicas()] == [True, True]
    assert plan(state.models, nodes, (), now) == []


def test_records_of_a_newer_release_are_refused():
    with pytest.raises(RuntimeError, match=r"format version 2.*upgrade Sluice"):
        FleetState.decode(b'{"version": 2, "servings": []}')
