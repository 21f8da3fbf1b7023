"""`sluice doctor`'s checks of weights, adapters, secrets and endpoints, against a stand-in Hub."""

import socket

import pytest

from tests.e2e.harness import free_port

FILE_HEADERS = (("x-repo-commit", "0" * 40), ("etag", '"1"'))


@pytest.fixture
def on_hub(doctor, server, monkeypatch):
    """A function that checks a model on a Hub that has `org/open`, `org/huge` and `org/gated`."""

    def answer(path, headers, _):
        if path.startswith("/api/models/"):
            size = 2**40 if "huge" in path else 1
            names = ("model.safetensors", "pytorch_model.bin", "original/model.safetensors")
            return 200, {"id": "x", "siblings": [{"rfilename": n, "size": size} for n in names]}
        if "/gated/" in path and headers.get("authorization") != "Bearer hf_secret":
            return 403, {}, ("x-error-code", "GatedRepo")
        if "/missing/" in path:
            return 404, {}, ("x-error-code", "RepoNotFound")
        return 200, {}, *FILE_HEADERS

    def on_hub(name, env=None, **model):
        roles = [{"env": {"HF_ENDPOINT": server.url, **(env or {})}}]
        return doctor(model={"model": name, "roles": roles, **model}, device="cpu")

    server.answer = answer
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    real_lookup = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request was about to go to {host}")
        return real_lookup(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return on_hub


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", "org/gated is gated"),
        ("org/missing", "org/missing is not found"),
        ("not/a/name", "not/a/name is not found"),
        ("org/huge", "16.0 GiB free and needs 1,024.0 GiB"),
        ("/no/such/folder", "is not there"),
        (".", "has no weights"),
    ],
)
def test_weights_that_cannot_be_had_are_a_fault(on_hub, name, words):
    found = on_hub(name)
    assert found.startswith("fault") and words in found


def test_the_roles_own_token_is_read_on_the_node(on_hub, monkeypatch):
    env = {"HF_TOKEN": {"fromEnv": "TEAM_TOKEN"}}
    assert "TEAM_TOKEN is not set" in on_hub("org/gated", env)
    monkeypatch.setenv("TEAM_TOKEN", "hf_secret")
    assert on_hub("org/gated", env) == ""
    monkeypatch.setenv("TEAM_TOKEN", "hf_secret\nmore")
    found = on_hub("org/gated", env)
    assert found and "hf_secret" not in found


def test_adapters_are_checked_too(on_hub):
    found = on_hub("org/open", adapters=[{"name": "Zoë", "source": "org/missing"}])
    assert found.startswith("fault: Zoë: org/missing is not found")


def test_a_hub_that_is_out_of_reach_is_named(on_hub):
    assert "cannot be fetched" in on_hub(
        "org/open", {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    )


def test_offline_only_a_cache_with_weights_will_do(doctor, tmp_path):
    repo = tmp_path / "hub/models--org--m"
    (repo / "snapshots/abc").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("abc")
    (repo / "snapshots/abc/config.json").touch()
    assert "hf download org/m" in doctor(model={"model": "org/m"}, device="cpu")
    (repo / "snapshots/abc/model.safetensors").touch()
    assert doctor(model={"model": "org/m"}, device="cpu") == ""


def test_a_command_must_exist(doctor):
    assert "there is no program sglang" in doctor(model={"roles": [{"command": ["sglang"]}]})
    assert doctor(model={"roles": [{"command": ["python", "-m", "x"]}]}) == ""


def test_an_endpoint_must_answer_take_the_key_and_list_the_model(doctor, server):
    def answer(path, headers, _):
        return 200 if headers.get("authorization") == "Bearer k" else 401, {"data": [{"id": "m"}]}

    server.answer = answer
    endpoint = {"endpoints": [server.url], "model": "m", "apiKey": "k"}
    assert doctor(model=endpoint) == ""
    assert "answers 401" in doctor(model=endpoint | {"apiKey": "wrong"})
    assert "does not list other, but m" in doctor(model=endpoint | {"model": "other"})
    assert "cannot be reached" in doctor(model={"endpoints": [f"http://127.0.0.1:{free_port()}"]})
