"""Loading built-in policies and users' own from a `pluginRef`."""

import itertools
import pickle

import pytest
from pydantic import ValidationError

from policies.registry import FairnessRef, OrderingRef, PickerRef, SaturationRef
from policies.settings import describe
from tests.router.flow.harness import Client, Load, Rig, busy_rig, endpoint, ref

OWN = "tests.policies.own_policies"
KEYS = {
    "fairnessPolicy": FairnessRef,
    "orderingPolicy": OrderingRef,
    "saturationController": SaturationRef,
    "replicaPicker": PickerRef,
}
BUILT_IN = [(kind, name) for kind in KEYS.values() for name in kind.family.built_in]


@pytest.mark.parametrize(
    "names", list(itertools.product(*(r.family.built_in for r in KEYS.values()))), ids="+".join
)
def test_every_combination_serves_everyone_once(names):
    replicas = [endpoint(name, max_sequences=2) for name in "ab"]
    rig = Rig(replicas, **{key: ref(name) for key, name in zip(KEYS, names, strict=True)})
    shares = Load(rig, Client("x"), Client("y")).run(100)
    rig.drain()
    assert shares["x"] == pytest.approx(0.5, abs=0.15)
    assert sorted(rig.started) == list(rig.arrivals)


def test_a_users_own_classes_plug_in_by_import_path():
    rig = Rig(
        replicas=(),
        fairnessPolicy=ref(f"{OWN}:Alphabetical"),
        saturationController=ref(f"{OWN}:TokenCap", maxTokens=20),
        replicaPicker=ref(f"{OWN}:LastByName"),
    )
    for tenant in "zyxwv":
        rig.send(tenant, input_tokens=10)
    rig.set_replicas("a", "b")
    assert rig.tenants(rig.started) == "vwxy"
    assert "".join(map(rig.where, rig.started)) == "bbaa"


def test_an_ordering_needs_only_compare_even_across_tenants():
    rig = busy_rig(orderingPolicy=ref(f"{OWN}:ShortestFirst"), fairnessPolicy=ref("global-strict"))
    for tenant, size in [("a", 30), ("b", 20), ("a", 10), ("a", 20), ("b", 10)]:
        rig.send(tenant, input_tokens=size)
    assert rig.drain() == [0, 3, 5, 2, 4, 1]


def test_an_installed_package_plugs_in_by_entry_point(tmp_path, monkeypatch):
    (package := tmp_path / "own-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: own\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[sluice.fairness]\nabc = {OWN}:Alphabetical\n")
    monkeypatch.syspath_prepend(tmp_path)
    rig = busy_rig(fairnessPolicy=ref("abc"))
    for tenant in "cab":
        rig.send(tenant)
    assert rig.tenants(rig.drain()) == "_abc"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (ref("round-robbin"), "pluginRef: unknown plugin 'round-robbin'; did you mean 'round-r"),
        (ref("no_such_module:X"), "pluginRef: cannot load 'no_such_module:X': ModuleNotFound"),
        (ref(f"{OWN}:TokenCap"), "is not a subclass of FairnessPolicy"),
        (ref("policies:FairnessPolicy"), "does not define select_queue"),
        (ref("virtual-token-count", costPerInputTokens=1), "parameters.costPerInputTokens: unk"),
        (ref("virtual-token-count", costPerInputToken=0), "parameters.costPerInputToken: should"),
        ({}, "pluginRef: is required"),
    ],
)
def test_a_bad_reference_says_why(written, message):
    with pytest.raises(ValidationError) as caught:
        FairnessRef.model_validate(written)
    [line] = describe(caught.value)
    assert message in line


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_a_reference_written_out_or_pickled_gives_an_equal_policy(kind, name):
    reference = kind.named(name)
    assert kind.model_validate_json(reference.model_dump_json()).policy == reference.policy
    assert kind.model_validate(reference.model_dump()).policy == reference.policy
    assert pickle.loads(pickle.dumps(reference)) == kind.named(name)


def test_a_reference_is_written_out_with_its_defaults():
    assert SaturationRef.named("static-threshold").model_dump()["parameters"] == {
        "queueDepthThreshold": 5,
        "kvCacheUtilThreshold": 0.8,
        "metricsStalenessThreshold": "0.2s",
    }
