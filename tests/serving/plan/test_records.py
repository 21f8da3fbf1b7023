"""Which changes of config give a model a new revision, and so restart its engines."""

import pytest

from serving.config.model import Model
from serving.plan.records import Revision
from tests.serving.plan.world import BY_ROLE, World, by_group, model, role

ADAPTER = {"name": "support", "source": "org/support"}
SPREAD = role(workerReplicas=1, engineArgs={"tp": 2}, resources={"cpus": 2})


def revision(spec, device="gpu"):
    return Revision.of(Model.model_validate(spec), device)


def tweak(**scope):
    return [{"name": "replica-tweaks", "config": {"env": {"A": "b"}}, "scope": scope}]


@pytest.mark.parametrize(
    ("spec", "device", "pinned"),
    [
        ({"name": "m", "model": "org/base"}, "gpu", "b0fda19898"),
        ({"name": "m", "model": "org/base"}, "cpu", "6ef340fccb"),
        ({"name": "m", "roles": [{"command": ["serve", "{port}"]}]}, "cpu", "2aa84f31fa"),
        (model(SPREAD, plugins=tweak(target="Worker"), adapters=[ADAPTER]), "gpu", "bb366e15af"),
    ],
)
def test_the_hash_is_the_same_in_every_release(spec, device, pinned):
    """If the hash changed, an upgrade would restart every engine."""
    assert revision(spec, device).hash == pinned


@pytest.mark.parametrize(
    "edited",
    [
        model(role(version="2")),
        model(role("other")),
        model(role(), role("more")),
        model(role(engineArgs={"max-model-len": 512})),
        model(role(resources={"gpus": 0.5})),
        model(role(resources={"acceleratorType": "H100"})),
        model(role(runtimeEnv={"pip": ["vllm==0.33"]})),
        model(model="org/other"),
        model(plugins=tweak()),
        model(plugins=tweak(roles=["server"], target="Entry")),
        model(adapters=[ADAPTER]),
        model(adapters=[]),
    ],
)
def test_a_change_of_launch_settings_changes_the_hash(edited):
    assert revision(edited).hash != revision(model()).hash


@pytest.mark.parametrize(
    "edited",
    [
        model(replicas=5),
        model(role(replicas=5), gangPolicy={"minRoleReplicas": {"server": 2}}),
        model(plugins=tweak(target="Worker")),
        model(flowControl={"maxRequests": 5}, objectives=[{"name": "o", "priority": 1}]),
        model(startupTimeout=5, drainTimeout=5, stallTimeout=5, recoveryPolicy="None"),
        model(networkTopology={"groupPolicy": {"highestTierName": "rack"}}),
        model(**by_group(maxSurge=3, partition=1)),
        model(role(maxSurge=3, maxUnavailable=0, partition=1), **BY_ROLE),
        model(role(engine="vllm", workerReplicas=0, engineArgs={}, runtimeEnv={}), plugins=[]),
        model(role(resources={"gpus": 1, "cpus": 0.01, "nodeLabels": {}})),
    ],
)
def test_counts_routing_and_spelled_out_defaults_keep_the_hash(edited):
    assert revision(edited).hash == revision(model()).hash


def test_a_plugin_changes_only_the_roles_in_its_scope():
    before = revision(model(role("a"), role("b"))).role_hashes
    after = revision(model(role("a"), role("b"), plugins=tweak(roles=["b"]))).role_hashes
    assert [name for name in before if before[name] != after[name]] == ["b"]


@pytest.mark.parametrize("worker", [{"resources": {"cpus": 0.01}}, {"env": {"A": "b"}}])
def test_a_workers_own_settings_change_the_hash(worker):
    assert revision(model(SPREAD | {"worker": worker})).hash != revision(model(SPREAD)).hash


def test_adapters_come_and_go_with_no_restart_once_lora_is_on():
    world = World(2).apply(model(adapters=[ADAPTER])).settle()
    before = world.ids()
    for keys in ({"adapters": [ADAPTER | {"name": "new"}]}, {}, {"adapters": [ADAPTER]}):
        world.apply(model(**keys)).restart_fleet()
        assert world.settle().ids() == before
        names = [adapter["name"] for adapter in keys.get("adapters", [])]
        assert world.status()["replicas"][0].get("adapters", []) == names
