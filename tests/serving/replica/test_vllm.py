"""What is done around vLLM, checked without it."""

import os
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from fastapi import FastAPI
from starlette.testclient import TestClient

from serving.replica import mends
from serving.replica.actor import Adapters
from serving.replica.vllm_serve import interfaces, leave_threads_to_vllm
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
    assert interfaces(address) == expected


@pytest.mark.parametrize(
    ("device", "env", "threads"),
    [("gpu", {}, None), ("gpu", {"OMP_NUM_THREADS": "4"}, "4"), ("cpu", {}, "1")],
)
def test_on_a_gpu_vllm_chooses_its_threads_unless_the_role_does(monkeypatch, device, env, threads):
    (launch,) = launches(device, roles=[{"env": env}]).values()
    monkeypatch.setenv("OMP_NUM_THREADS", launch.env["OMP_NUM_THREADS"])
    leave_threads_to_vllm()
    assert os.environ.get("OMP_NUM_THREADS") == threads


async def test_an_adapter_is_loaded_in_place_only_over_an_earlier_one():
    in_place = []

    async def answer(request):
        in_place.append((await request.json()).get("load_inplace", "unloaded"))
        return web.Response()

    app, adapters = web.Application(), Adapters()
    app.router.add_post("/v1/{verb}", answer)
    async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("")) as engine:
        for adapters.wanted in ({"a": "one"}, {"a": "two"}, {}, {"a": "two"}):
            await adapters.converge(engine)
    assert in_place == [False, True, "unloaded", False]


def test_an_adapter_that_was_loaded_in_place_is_not_marked_to_be_loaded_again(monkeypatch):
    monkeypatch.setattr(mends, "_fail_aborted_answers", lambda: None)  # it would import vLLM
    app, kept = FastAPI(), {}
    app.state.openai_serving_models = SimpleNamespace(lora_requests=kept)
    app.post("/v1/load_lora_adapter")(lambda: kept.update(a=SimpleNamespace(load_inplace=True)))
    app.add_middleware(mends.Mends)
    with TestClient(app) as client:
        assert client.post("/v1/load_lora_adapter").status_code == 200
    assert kept["a"].load_inplace is False
