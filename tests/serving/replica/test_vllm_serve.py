"""The environment that `vllm_serve` prepares for vLLM, checked without vLLM."""

import os
from types import SimpleNamespace

import psutil
import pytest

from serving.replica.vllm_serve import interface_variables, leave_threads_to_vllm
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
