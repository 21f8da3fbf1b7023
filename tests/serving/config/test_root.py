"""The keys of `args`, of a model and of a role: their defaults, and the rules between them."""

import importlib.metadata
import math
from types import SimpleNamespace

import pytest

from serving.config.file import ConfigError, parse_args
from serving.config.show import effective


def problems(args):
    with pytest.raises(ConfigError) as raised:
        parse_args(args)
    return dict(problem.split(": ", 1) for problem in raised.value.problems)


def with_model(**keys):
    return {"models": [{"name": "chat", "model": "org/m", **keys}]}


def with_role(**keys):
    return with_model(roles=[keys])


def test_a_name_and_a_way_to_serve_it_are_enough():
    (model,) = parse_args(with_model()).models
    assert [(role.name, role.kind, role.replicas) for role in model.roles] == [
        ("server", "vllm", 1)
    ]


def test_every_error_comes_at_once_with_its_path():
    found = problems(
        {
            "models": [
                {"name": "a", "replica": 2, "plugins": [{"name": "replica-lables"}]},
                {"name": "a", "model": "m", "roles": [{"replicas": -1}], "drainTimeout": "soon"},
            ],
            "flowControl": {"maxRequests": 0},
            "objectives": [{"name": "x", "priority": 2**31}],
        }
    )
    assert set(found) == {
        "models[0].replica",
        "models[0].model",
        "models[0].plugins[0].name",
        "models[1].name",
        "models[1].roles[0].replicas",
        "models[1].drainTimeout",
        "flowControl.maxRequests",
        "objectives[0].priority",
    }
    assert "did you mean 'replicas'?" in found["models[0].replica"]
    assert "did you mean 'replica-labels'?" in found["models[0].plugins[0].name"]
    assert "write none" in found["flowControl.maxRequests"]


TWEAK = {"name": "replica-tweaks"}
BY_ROLE = {"type": "RoleRollingUpdate"}


@pytest.mark.parametrize(
    ("args", "path", "words"),
    [
        ({}, "models", "is required"),
        (with_model() | {"gateways": -1}, "gateways", "equal to 0"),
        (with_model(autoscale={}), "models[0].autoscale", "'autoscaling'"),
        (with_model() | {"tenants": [{"name": "t", "key": []}]}, "tenants[0].key", "unknown key"),
        (with_model() | {"tenants": [{"name": "t", "weight": 0}]}, "tenants[0].weight", "than 0"),
        (with_model(replicas=True), "models[0].replicas", "integer"),
        (with_model(replicas=10**9), "models[0].replicas", "less than or equal"),
        (with_model(apiKey="k"), "models[0].apiKey", "without `endpoints`"),
        (with_model(endpoints=["http://h"], replicas=2), "models[0].replicas", "no effect"),
        (with_model(endpoints=["localhost:9001"]), "models[0].endpoints[0]", "a URL"),
        (with_model(endpoints=["http://me:pw@h"]), "models[0].endpoints[0]", "use apiKey"),
        (with_model(roles=[{}, {}]), "models[0].roles[1].name", "twice"),
        (with_model(roles=[{"name": "prefill"}]), "models[0].roles", "decode"),
        (with_role(engine="vllm", command=["x"]), "models[0].roles[0].command", "only one"),
        (with_role(command="python app.py"), "models[0].roles[0].command", "a list"),
        (with_role(worker={"env": {"A": "b"}}), "models[0].roles[0].worker", "workerReplicas"),
        (with_role(workerReplicas=1), "models[0].roles[0].engineArgs", "shared evenly"),
        (with_role(engineArgs={"--port": 1}), "models[0].roles[0].engineArgs.--port", "free one"),
        (with_role(resources={"gpus": 1.5}), "models[0].roles[0].resources.gpus", "whole number"),
        (with_role(env={"A": {"fromenv": "B"}}), "models[0].roles[0].env.A.fromenv", "'fromEnv'"),
        (with_role(env={"VLLM_API_KEY": "k"}), "models[0].roles[0].env.VLLM_API_KEY", "lock"),
        (with_role(engineArgs={"hf_token": "k"}), "models[0].roles[0].engineArgs.hf_token", "env"),
        (
            with_role(runtimeEnv={"envVars": {}}),
            "models[0].roles[0].runtimeEnv.envVars",
            "env_vars",
        ),
        (
            with_role(runtimeEnv={"env_vars": ["A=b"]}),
            "models[0].roles[0].runtimeEnv.env_vars",
            "names to text",
        ),
        (
            with_role(engine="simulated", engineArgs={"help": True}),
            "models[0].roles[0].engineArgs.help",
            "would exit",
        ),
        (with_role(maxSurge=1), "models[0].roles[0].maxSurge", "RoleRollingUpdate"),
        (
            with_role(engine="simulated", engineArgs={"max-num-seq": 1}),
            "models[0].roles[0].engineArgs.max-num-seq",
            "'max-num-seqs'",
        ),
        (
            with_role(engine="simulated", engineArgs={"speed": 0}),
            "models[0].roles[0].engineArgs.speed",
            "invalid",
        ),
        (
            with_model(plugins=[TWEAK | {"scope": {"roles": ["sever"]}}]),
            "models[0].plugins[0].scope.roles[0]",
            "'server'",
        ),
        (
            with_model(plugins=[TWEAK | {"scope": {"target": "entry"}}]),
            "models[0].plugins[0].scope.target",
            "'Entry'",
        ),
        (
            with_model(plugins=[TWEAK | {"config": {"envs": {}}}]),
            "models[0].plugins[0].config.envs",
            "'env'",
        ),
        (
            with_model(plugins=[TWEAK | {"config": {"engineArgs": {"tp": 2}}}]),
            "models[0].plugins[0].config.engineArgs",
            "belongs on the role",
        ),
        (
            with_model(plugins=[{"name": "no.such:Thing"}]),
            "models[0].plugins[0].name",
            "cannot load",
        ),
        (
            with_model(gangPolicy={"minRoleReplicas": {"server": 2}}),
            "models[0].gangPolicy.minRoleReplicas.server",
            "more than",
        ),
        (
            with_model(rolloutStrategy={"rollingUpdateConfiguration": {"maxUnavailable": 0}}),
            "models[0].rolloutStrategy.rollingUpdateConfiguration.maxUnavailable",
            "maxSurge",
        ),
        (
            with_model(rolloutStrategy=BY_ROLE, recoveryPolicy="ServingGroupRecreate"),
            "models[0].recoveryPolicy",
            "cannot go with",
        ),
        (
            with_model(adapters=[{"name": "chat", "source": "s"}]),
            "models[0].adapters[0].name",
            "already names",
        ),
        (
            with_model() | {"aliases": [{"name": "a", "targets": [{"model": "chatt"}]}]},
            "aliases[0].targets[0].model",
            "'chat'",
        ),
        (with_model(fallbacks=[{"model": "chatt"}]), "models[0].fallbacks[0].model", "'chat'"),
        (with_model(fallbacks=[{"model": "chat"}]), "models[0].fallbacks[0].model", "itself"),
    ],
)
def test_a_mistake_is_refused_at_its_path(args, path, words):
    assert words in problems(args)[path]


@pytest.mark.parametrize(
    "junk", [None, 3, "text", [], [1], [[]], [{"name": []}], {"a": {}}, {1: 2}]
)
def test_junk_under_any_key_is_an_error_and_never_a_crash(junk):
    full = effective(parse_args(with_model(plugins=[TWEAK])))
    sections = [
        full,
        full["models"][0],
        full["models"][0]["roles"][0],
        full["models"][0]["plugins"][0],
    ]
    refused = 0
    for section in sections:
        for key, kept in list(section.items()):
            section[key] = junk
            try:
                parse_args(full)
            except ConfigError:
                refused += 1
            section[key] = kept
    assert refused


def test_an_engine_argument_left_empty_gives_no_flag():
    config = parse_args(with_role(engineArgs={"quantization": None}))
    assert config.models[0].roles[0].engine_args == {}


def test_a_model_overrides_flow_control_by_key_and_objectives_by_name():
    args = with_model(flowControl={"maxRequests": 5}, objectives=[{"name": "a", "priority": 2}])
    args["flowControl"] = {"maxRequests": 9, "defaultRequestTTL": "none"}
    args["objectives"] = [{"name": "a", "priority": 1}, {"name": "b", "priority": -1}]
    routed = parse_args(args).routing().models["chat"]

    assert (routed.flow_control.max_requests, routed.flow_control.default_request_ttl) == (
        5,
        math.inf,
    )
    assert {name: o.priority for name, o in routed.objectives.items()} == {"a": 2, "b": -1}


@pytest.mark.parametrize("url", ["http://h:1", "http://h:1/", " http://h:1/v1 ", "http://h:1/v1/"])
def test_an_endpoint_is_read_as_people_paste_it(url):
    assert parse_args(with_model(endpoints=[url])).models[0].endpoints == ["http://h:1"]


@pytest.mark.parametrize(
    ("installed", "device"), [([], "cpu"), (["0.32.0"], "gpu"), (["0.32.0+cpu"], "cpu")]
)
def test_the_auto_device_follows_the_installed_build_of_vllm(monkeypatch, installed, device):
    found = [SimpleNamespace(version=version) for version in installed]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: found)
    assert parse_args(with_model()).resolve_device() == device


@pytest.mark.parametrize(
    ("role", "device", "gpus"),
    [
        ({}, "gpu", [1]),
        ({"engineArgs": {"tp": 2, "data_parallel_size": 2}}, "gpu", [4]),
        ({"engineArgs": {"tp": 8, "pp": 2}, "workerReplicas": 1}, "gpu", [8, 8]),
        ({"resources": {"gpus": 1}}, "cpu", [0]),
        ({"engine": "simulated"}, "gpu", [0]),
        ({"command": ["x"], "resources": {"gpus": 2}}, "cpu", [2]),
        (
            {"command": ["x"], "workerReplicas": 1, "worker": {"resources": {"gpus": 1}}},
            "gpu",
            [0, 1],
        ),
    ],
)
def test_gpus_follow_the_device_and_the_parallel_sizes(role, device, gpus):
    bundles = parse_args(with_role(**role)).models[0].roles[0].bundles(device)
    assert [bundle.gpus for bundle in bundles] == gpus
    assert all(bundle.cpus > 0 for bundle in bundles)
