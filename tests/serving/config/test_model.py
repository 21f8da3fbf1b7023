"""A model's endpoints, and what its roles say of GPUs."""

import importlib.metadata

import pytest

from policies.registry import ALREADY_CHECKED
from serving.config.file import parse_args
from serving.config.model import Model


def model(context=None, **keys):
    return Model.model_validate({"name": "chat", "model": "org/m", **keys}, context=context)


@pytest.mark.parametrize(
    ("url", "base"),
    [
        ("http://h:1/v1/chat/completions", "http://h:1"),
        ("http://h:1/v1/completions/", "http://h:1"),
        ("http://h:1/v1/models", "http://h:1"),
        ("http://h:1/v1/audio/transcriptions", "http://h:1"),
        ("http://h:1/v2/rerank", "http://h:1"),
        ("https://h/team/v1/embeddings", "https://h/team"),
        ("https://h/team/chat/completions", "https://h/team"),
        ("https://h/v1/team/models", "https://h/v1/team/models"),
        ("https://h/serving/score", "https://h/serving/score"),
        ("http://v1", "http://v1"),
    ],
)
def test_an_endpoint_loses_the_route_that_it_was_pasted_with(url, base):
    assert model(endpoints=[url]).endpoints == [base]


@pytest.mark.parametrize(
    ("role", "asks"),
    [
        ({}, False),
        ({"resources": {"gpus": 0}}, False),
        ({"resources": {"gpus": 2}}, True),
        ({"resources": {"acceleratorType": "H100"}}, True),
        (
            {"workerReplicas": 1, "engineArgs": {"tp": 2}, "worker": {"resources": {"gpus": 1}}},
            True,
        ),
        ({"command": ["x"], "resources": {"gpus": 2}}, False),
    ],
)
def test_written_gpus_are_kept_on_a_head_with_no_vllm(monkeypatch, role, asks):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    config = parse_args({"models": [{"name": "chat", "model": "org/m", "roles": [role]}]})
    assert config.resolve_device() == ("gpu" if asks else "cpu")


def test_a_role_cannot_choose_its_gpus_but_one_that_already_runs_is_still_read():
    roles = [{"env": {"CUDA_VISIBLE_DEVICES": "1"}}]
    with pytest.raises(ValueError, match=r"set resources\.gpus"):
        model(roles=roles)
    assert model(ALREADY_CHECKED, roles=roles).roles[0].env == roles[0]["env"]


@pytest.mark.parametrize(
    ("args", "why"),
    [
        ({"dp": 2, "data-parallel-rank": 0}, "the entry takes the requests of every rank"),
        ({"dp": 2, "data_parallel_multi_port_external_lb": True}, "the entry takes the requests"),
        ({"dp": 3, "tp": 2}, "one of these must divide the other"),
    ],
)
def test_ranks_that_vllm_would_wait_for_in_vain_are_refused(args, why):
    role = {"workerReplicas": 1, "engineArgs": args}
    with pytest.raises(ValueError, match=why):
        model(roles=[role])
    assert model(roles=[role | {"command": ["x"]}])
    assert model(ALREADY_CHECKED, roles=[role])


SLEEPS = {"sleep": True, "autoscaling": {"minReplicas": 0, "maxReplicas": 2}}


def test_an_engine_of_several_gpus_on_one_node_may_sleep():
    assert model(**SLEEPS, roles=[{"engineArgs": {"tp": 4}, "resources": {"gpus": 4}}]).sleep


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"autoscaling": None}, "needs autoscaling with minReplicas: 0"),
        ({"autoscaling": {"maxReplicas": 2}}, "needs autoscaling with minReplicas: 0"),
        ({"endpoints": ["http://h"]}, "has no effect with `endpoints`"),
        ({"rolloutStrategy": {"type": "RoleRollingUpdate"}}, "cannot be RoleRollingUpdate"),
        ({"roles": [{"name": "prefill"}, {"name": "decode"}]}, "should be one role"),
        ({"roles": [{"command": ["x"]}]}, "only the built-in engines"),
        ({"roles": [{"workerReplicas": 1, "engineArgs": {"tp": 2}}]}, "on one node"),
        ({"roles": [{"replicas": 2}]}, "counts its engines"),
        ({"roles": [{"autoscaling": {"maxReplicas": 2}}]}, "counts its engines"),
        ({"roles": [{"resources": {"gpus": 0.5}}]}, "has whole GPUs"),
    ],
)
def test_a_model_that_could_not_sleep_is_refused(keys, why):
    with pytest.raises(ValueError, match=why):
        model(**SLEEPS | keys)


def test_a_quoted_sleep_does_not_get_past_those_rules():
    with pytest.raises(ValueError, match="sleep"):
        model(sleep="true")


def test_a_sleeper_must_leave_memory_for_its_neighbours():
    with pytest.raises(ValueError, match="no neighbour fits"):
        model(**SLEEPS, roles=[{"engineArgs": {"gpu_memory_utilization": 0.98}}])
    assert model(**SLEEPS, roles=[{"engineArgs": {"gpu_memory_utilization": 0.9}}])


@pytest.mark.parametrize(
    ("args", "why"),
    [
        ({"gpu-memory-utilization": 0.6}, "would take a neighbour's memory"),
        ({"gpu_memory_utilization": "0.9"}, "would take a neighbour's memory"),
        ({"tp": 2}, "need 2 GPUs for a process, which has 0.5"),
    ],
)
def test_an_engine_that_cannot_fit_its_fraction_of_a_gpu_is_refused(args, why):
    role = {"resources": {"gpus": 0.5}, "engineArgs": args}
    with pytest.raises(ValueError, match=why):
        model(roles=[role])
    assert model(ALREADY_CHECKED, roles=[role])
    assert model(roles=[role | {"engineArgs": {"gpu-memory-utilization": 0.5}}])
