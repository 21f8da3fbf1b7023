"""The patches to vLLM, checked without it. `plugins/test_builtin.py` tries one on vLLM itself."""

import sys
from types import SimpleNamespace

from fastapi import FastAPI
from starlette.testclient import TestClient

from serving.replica import mends


def test_an_adapter_that_was_loaded_in_place_is_not_marked_to_be_loaded_again(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # as if not installed: it is slow to import
    app, kept = FastAPI(), {}
    app.state.openai_serving_models = SimpleNamespace(lora_requests=kept)
    app.post("/v1/load_lora_adapter")(lambda: kept.update(a=SimpleNamespace(load_inplace=True)))
    app.add_middleware(mends.Mends)
    with TestClient(app) as client:
        assert client.post("/v1/load_lora_adapter").status_code == 200
    assert kept["a"].load_inplace is False
