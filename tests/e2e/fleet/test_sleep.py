"""Models that take turns on two counted GPUs, under `serve run`."""

import json
import time

import psutil
import pytest

from serving.replica.guard import KEY_VARIABLE
from tests.e2e.harness import App, ServeRun, example, wait_for

DEVELOPMENT_ROUTES = ("/sleep", "/wake_up", "/collective_rpc", "/reset_prefix_cache")


def serve(document, monkeypatch, **resources):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps(resources))
    return ServeRun(document)


def engines(app):
    models = app.status()["models"].values()
    return [replica for model in models for replica in model["replicas"]]


def env_of(replica):
    return psutil.Process(replica["pid"]).environ()


def is_sleeping(replica):
    key = {"authorization": f"Bearer {env_of(replica)[KEY_VARIABLE]}"}
    return App(replica["url"]).request("GET", "/is_sleeping", headers=key).json["is_sleeping"]


def take_turns(app, names, rounds):
    """Have each model start, and then answer in turn: with the same words, and the same engines."""

    def answer(name):
        began = time.monotonic()
        body = {"model": name, "prompt": "One, two, three,", "max_tokens": 4, "temperature": 0}
        reply = app.request("POST", "/v1/completions", body, timeout=480)
        assert reply.status == 200, reply.text
        print(f"{name} answered in {time.monotonic() - began:.1f} s")
        return reply.json["choices"][0]["text"]

    first = [answer(name) for name in names]
    started = {replica["id"] for replica in engines(app) if "pid" in replica}
    for _ in range(rounds):
        assert [answer(name) for name in names] == first
    assert started <= {replica["id"] for replica in engines(app)}
    assert not any(replica["failures"] for replica in engines(app))

    def at_rest():
        listed = engines(app)
        return {replica["state"] for replica in listed} == {"ready", "asleep"} and listed

    listed = wait_for(at_rest, explain=app.status)
    for replica in listed:
        assert is_sleeping(replica) == (replica["state"] == "asleep")
    for path in DEVELOPMENT_ROUTES:
        assert App(listed[0]["url"]).request("POST", path, {}).status == 401
        assert app.request("POST", path, {}).status == 404
    return listed


def gpus_of(replicas):
    return sorted(
        gpu for each in replicas for gpu in env_of(each)["CUDA_VISIBLE_DEVICES"].split(",")
    )


@pytest.mark.long
def test_five_models_share_two_gpus(monkeypatch):
    document = example("many-models.yaml")
    args = document["applications"][0]["args"]
    with serve(document, monkeypatch, GPU=2) as served:
        served.wait_until_ready()
        app = served.app
        listed = take_turns(app, [model["name"] for model in args["models"]], rounds=1)
        assert gpus_of(each for each in listed if each["state"] == "ready") == ["0", "1"]
        assert len({(each["sharedGpus"], *gpus_of([each])) for each in listed}) == 2
        assert "went to sleep for" in app.cli("status", "--all").stdout


def test_two_engines_of_two_gpus_each_take_turns_on_both(monkeypatch):
    document = example("many-models.yaml")
    args = document["applications"][0]["args"]
    quick = {"sleep-seconds": 0, "wake-seconds": 0}
    role = {"engine": "simulated", "engineArgs": quick, "resources": {"gpus": 2}}
    args["models"] = [args["models"][0] | {"name": name, "roles": [role]} for name in ("a", "b")]
    with serve(document, monkeypatch, GPU=2) as served:
        served.wait_until_ready()
        listed = take_turns(served.app, ["a", "b"], rounds=1)
        assert [gpus_of([each]) for each in listed] == [["0", "1"]] * 2


@pytest.mark.vllm
@pytest.mark.long
def test_two_real_engines_take_turns_on_a_cpu_where_sleep_only_pauses(monkeypatch):
    document = example("app.yaml")
    args = document["applications"][0]["args"]
    model = args["models"][0] | {"sleep": True, "autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
    model["roles"][0]["resources"] = {"cpus": 2}
    args |= {"device": "cpu", "models": [model | {"name": name} for name in ("a", "b")]}
    with serve(document, monkeypatch, CPU=3) as served:
        served.wait_until_ready()
        take_turns(served.app, ["a", "b"], rounds=2)
