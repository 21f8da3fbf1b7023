"""The environment that `vllm_serve` prepares for vLLM, checked without vLLM."""

import os
from types import SimpleNamespace

import psutil
import pytest

from serving.replica.vllm_serve import (
    STORE_VARIABLE,
    interface_variables,
    keep_one_response_store,
    leave_threads_to_vllm,
)
from tests.serving.plugins.launches import launches


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("127.0.0.1", {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}),
        ("192.0.2.7", {"GLOO_SOCKET_IFNAME": "ens5"}),
        ("192.0.2.99", {}),
    ],
)
def test_torch_listens_on_the_interface_of_the_engines_address(monkeypatch, address, expected):
    known = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "ens5": "192.0.2.7"}
    entries = {name: [SimpleNamespace(address=each)] for name, each in known.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    assert interface_variables(address) == expected


@pytest.mark.parametrize(
    ("device", "env", "threads"),
    [("gpu", {}, None), ("gpu", {"OMP_NUM_THREADS": "4"}, "4"), ("cpu", {}, "1")],
)
def test_on_a_gpu_vllm_chooses_its_threads_unless_the_role_does(monkeypatch, device, env, threads):
    (launch,) = launches(device, roles=[{"env": env}]).values()
    monkeypatch.setenv("OMP_NUM_THREADS", launch.env["OMP_NUM_THREADS"])
    leave_threads_to_vllm()
    assert os.environ.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("store", "headless", "count"), [("1", False, 1), ("1", True, None), ("0", False, None)]
)
def test_an_engine_that_stores_responses_has_one_api_process(monkeypatch, store, headless, count):
    monkeypatch.setenv(STORE_VARIABLE, store)
    args = SimpleNamespace(headless=headless, api_server_count=None)
    keep_one_response_store(args)
    assert args.api_server_count == count


def test_several_api_processes_cannot_store_responses(monkeypatch):
    monkeypatch.setenv(STORE_VARIABLE, "1")
    with pytest.raises(SystemExit, match="api-server-count must be 1"):
        keep_one_response_store(SimpleNamespace(headless=False, api_server_count=2))
