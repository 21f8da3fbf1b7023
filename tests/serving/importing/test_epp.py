"""Importing EPP's picker config, objectives and rewrites."""

import pytest
import yaml

from tests.serving.importing.importer import SERVED, imported, refusal, resource

CONCURRENCY = {"type": "concurrency-detector", "name": "d", "parameters": {"maxConcurrency": 7}}


def picker(*plugins, **flow_control):
    config = {"kind": "EndpointPickerConfig", "featureGates": ["flowControl"]}
    return config | {"plugins": list(plugins), "flowControl": flow_control}


def objective(name, priority, pool="pool"):
    return resource("InferenceObjective", name, priority=priority, poolRef={"name": pool})


def rewrite(name, *targets, match="ask"):
    matches = [{"model": {"value": match}}] if match else []
    rules = [{"matches": matches, "targets": list(targets)}]
    return resource("InferenceModelRewrite", name, rules=rules)


def control(*given):
    """Return the `flowControl` that these documents are imported as."""
    return imported(*given, *SERVED).args["flowControl"]


def bands(*given):
    return {band.pop("priority"): band for band in control(*given)["priorityBands"]}


def test_zero_means_no_limit_overall_and_the_default_in_a_band():
    band = {"priority": 5, "maxRequests": 0, "maxBytes": "0", "defaultRequestTTL": "0s"}
    config = picker(maxRequests=0, maxBytes="0", defaultRequestTTL="1m30s", priorityBands=[band])
    shared = control(config)
    assert [shared[k] for k in ("maxRequests", "maxBytes", "defaultRequestTTL")] == [
        "none",
        "none",
        "90s",
    ]
    assert bands(config)[5] == {"maxRequests": 5000, "maxBytes": "1G", "defaultRequestTTL": "none"}


def test_default_bands_apply_only_to_unlisted_priorities():
    config = picker(
        {"type": "round-robin-fairness-policy", "name": "turns"},
        defaultPriorityBand={"maxRequests": 10, "fairnessPolicyRef": "turns"},
        defaultNegativePriorityBand={"maxRequests": 3},
        priorityBands=[{"priority": 9}],
    )
    found = bands(config, objective("a", 4), objective("b", -2))
    assert {p: band["maxRequests"] for p, band in found.items()} == {9: 5000, 4: 10, 0: 10, -2: 3}
    assert control(config)["fairnessPolicy"] == {"pluginRef": "round-robin"}
    assert [p for p, band in found.items() if "fairnessPolicy" in band] == [9, -2]


@pytest.mark.parametrize(
    ("kind", "parameters", "expected"),
    [
        ("static-usage-limit-policy", {"threshold": 0.9}, [0.9, 0.9, 0.9]),
        ("priority-holdback-policy", {"minCeiling": 0.5}, [None, 0.75, 0.5]),
        ("priority-holdback-policy", {"minCeiling": 0, "domain": "value"}, [None, 0.1, 0.01]),
        ("soft-reflective-ceiling-policy", {}, [None, 0.667, 0.5]),
    ],
)
def test_each_usage_limit_policy_becomes_ceilings(kind, parameters, expected):
    config = picker({"type": kind, "parameters": parameters}, usageLimitPolicyPluginRef=kind)
    found = bands(config, objective("a", 90), objective("b", -10))
    assert [band.get("ceiling") for band in found.values()] == expected


def test_the_detector_is_read_in_each_of_its_spellings():
    limit = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 7}}
    old, top = {"queueDepthThreshold": 9}, {"pluginRef": "d"}
    assert (
        control(picker(CONCURRENCY) | {"saturationDetector": top})["saturationController"] == limit
    )
    both = picker(CONCURRENCY, saturationDetector=top) | {"saturationDetector": old}
    assert control(both)["saturationController"] == limit
    thresholds = control(picker() | {"saturationDetector": old})["saturationController"][
        "parameters"
    ]
    assert (thresholds["queueDepthThreshold"], thresholds["kvCacheUtilThreshold"]) == (9, 0.8)


def test_eviction_and_weights_are_translated_with_a_note():
    fair = {"type": "weighted-fair-share-fairness-policy", "name": "f"}
    fair["parameters"] = {"flowWeights": {"a": 6}, "defaultFlowWeight": 2, "costPerRequest": 5}
    config = picker(fair, enableEviction=True, defaultPriorityBand={"fairnessPolicyRef": "f"})
    done = imported(config, *SERVED)
    assert done.args["flowControl"]["preemption"] and done.noted("enableEviction", "resumed")
    assert done.args["tenants"] == [{"name": "a", "weight": 3}] and done.noted("costPerRequest")


def test_with_the_gate_off_the_section_is_left_out_with_a_note():
    done = imported(picker(maxRequests=5) | {"featureGates": ["flowControl=false"]}, *SERVED)
    assert "flowControl" not in done.args and done.noted("flowControl", "gate is off")


def test_an_unknown_field_is_listed():
    done = imported(picker(priorityBands=[{"priority": 1, "future": {"x": 1}}]), *SERVED)
    assert done.noted("flowControl.priorityBands[0].future", "no such setting")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (picker(saturationDetector={"pluginRef": "e"}), "pluginRef: no plugin is named 'e'"),
        (picker(CONCURRENCY, usageLimitPolicyPluginRef="d"), "'d' is a concurrency-detector"),
        (picker(CONCURRENCY, CONCURRENCY), "plugins[1]: the name 'd' is given twice"),
        (picker(priorityBands=[{"priority": 1}] * 2), "1 is listed twice"),
        (picker(maxBytes="-1"), "flowControl.maxBytes: '-1' is not a whole quantity"),
        (picker(defaultRequestTTL="soon"), "is not a duration"),
        (picker(priorityBands={"priority": 1}), "priorityBands: should be a list"),
        ({"some": "values"}, "has no kind"),
        ({"kind": "inferenceObjective"}, "kind: should be written InferenceObjective"),
    ],
)
def test_what_cannot_be_read_is_refused(config, words):
    assert words in refusal(config, *SERVED)


def test_without_a_model_serving_the_model_option_is_required():
    assert "--model NAME" in refusal(picker())


def test_of_several_configs_that_differ_one_must_be_chosen():
    files = {f"{n}.yaml": yaml.safe_dump(picker(maxRequests=n)) for n in (1, 2)}
    config_map = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": files}
    assert "--picker-config" in refusal(config_map, *SERVED)
    assert control(config_map, "--picker-config", "2.yaml")["maxRequests"] == 2
    values = {"pluginsConfigFile": "1.yaml", "pluginsCustomConfig": files}
    assert control({"inferenceExtension": values})["maxRequests"] == 1
    assert (
        control({"router": {"epp": {"pluginsConfig": picker(maxRequests=3)}}})["maxRequests"] == 3
    )


def test_objectives_of_another_pool_are_left_out():
    pool = resource("InferencePool", "pool", selector={"app": "x"})
    pool["metadata"]["labels"] = {"tier": "gold"}
    gold = {"matchExpressions": [{"key": "tier", "operator": "In", "values": ["gold"]}]}
    listed = [
        objective("mine", 1),
        objective("theirs", 2, pool="other"),
        resource("InferenceObjective", "selected", poolSelector=gold),
        resource("InferenceObjective", "passed-over", poolSelector={"matchLabels": {"a": "b"}}),
    ]
    done = imported(pool, {"kind": "List", "items": listed}, *SERVED)
    assert done.args["objectives"] == [
        {"name": "mine", "priority": 1},
        {"name": "selected", "priority": 0},
    ]
    assert sum("not for the pool" in note["reason"] for note in done.notes) == 2
    assert "--pool" in refusal(pool, resource("InferencePool", "other"), *SERVED)


def test_the_oldest_rewrite_wins_and_an_unweighted_target_gets_no_requests():
    old = rewrite("old", {"modelRewrite": "a", "weight": 3}, {"modelRewrite": "b"})
    old["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    catch_all = rewrite("all", {"modelRewrite": "a"}, match=None)
    done = imported(rewrite("new", {"modelRewrite": "a"}), old, catch_all, *SERVED)
    assert done.aliases == {"ask": {"a": 3, "b": 0}}
    assert done.noted("targets", "an earlier rule") and done.noted("rules[0]", "every model")


def test_a_canary_of_the_models_own_name_keeps_that_name_for_clients():
    targets = {"modelRewrite": "base", "weight": 9}, {"modelRewrite": "next", "weight": 1}
    done = imported(rewrite("r", *targets, match="base"), *SERVED)
    assert done.aliases == {"base": {"base-direct": 9, "next": 1}}
    assert (done.model["name"], done.model["model"]) == ("base-direct", "base")


def test_an_earlier_rule_wins_even_if_it_changes_nothing():
    same = rewrite("first", {"modelRewrite": "base"}, match="base")
    done = imported(same, rewrite("second", {"modelRewrite": "new"}, match="base"), *SERVED)
    assert not done.aliases and done.noted("targets", "an earlier rule")


def test_a_kind_that_only_sounds_like_a_list_is_noted():
    assert imported(picker(), resource("AccessList", "a", of=1), *SERVED).noted("", "no use")
