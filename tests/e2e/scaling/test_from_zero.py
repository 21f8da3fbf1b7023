"""A model scales up from no GPU node and back to none, with Ray's own autoscaler."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e.fleet.cluster import Load, role
from tests.e2e.harness import wait_for
from tests.e2e.scaling.fake_cloud import FakeCloud

# The simulated engine, which loads for as long as the file that it is given exists.
SLOW_TO_LOAD = """
import os, runpy, sys, time
flag = sys.argv.pop(1)
while os.path.exists(flag): time.sleep(0.1)
runpy.run_module("serving.simulated", run_name="__main__")
"""


@pytest.fixture(scope="module")
def cloud(home):
    with FakeCloud(max_nodes=2) as cloud:
        yield cloud


def config(**scaling):
    engine = [sys.executable, "-c", SLOW_TO_LOAD, str(Path.home() / "loading")]
    command = [*engine, "--port", "{port}", "--served-model-name", "chat", "--speed", "0.15"]
    chat = {"name": "chat", "roles": [{"command": command, "resources": {"gpus": 1}}]}
    huge = {"name": "huge", "roles": [role(gpus=4)]}
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 2}}
    return {
        "models": [each | {"autoscaling": {"minReplicas": 0, **scaling}} for each in (chat, huge)],
        "flowControl": {"saturationController": gate, "defaultRequestTTL": "5m"},
        "objectives": [{"name": "hasty", "ttl": "1s"}],
    }


@pytest.fixture(scope="module")
def app(cloud):
    return cloud.deploy(config(maxReplicas=2))


def overload(app, clients):
    """Send ten more requests at each poll until a third replica is wanted. Return their futures."""
    answers = []

    def ordered():
        answers.extend(clients.submit(app.chat, max_tokens=12) for _ in range(10))
        return app.model()["groups"]["wanted"] == 3

    wait_for(ordered, timeout=30, explain=app.status)
    return answers


def states(model):
    return sorted(replica["state"] for replica in model["replicas"])


def test_gpus_that_no_node_type_has_are_reported(cloud, app):
    reply = app.chat("huge")
    assert (reply.status, reply.json["error"]["code"]) == (503, "rejected-no-endpoints")
    assert "needs 4 GPUs" in reply.text and "any node type" in reply.text
    assert cloud.gpu_nodes() == 0


def test_from_zero_nodes_and_back(cloud, app):
    assert (cloud.gpu_nodes(), app.replicas()) == (0, {})
    assert app.request("GET", "/ready/chat").status == 200

    # Its TTL is far shorter than the cold start.
    assert app.chat(headers={"x-sluice-objective": "hasty"}, max_tokens=12).status == 200
    assert cloud.gpu_nodes() == 1

    loading = Path.home() / "loading"
    loading.touch()
    with Load(app, clients=8):
        app.until(lambda model: states(model) == ["ready", "starting"])
    assert cloud.gpu_nodes() == 1, "the second replica is packed beside the first"

    app.configure(config(maxReplicas=3))
    with ThreadPoolExecutor(1000) as clients:
        answers = overload(app, clients)
        app.until(lambda model: states(model) == ["ready", "starting", "starting"])
        assert cloud.gpu_nodes() == 2
        loading.unlink()
        app.until(lambda model: states(model) == ["ready"] * 3)
    assert {answer.result().status for answer in answers} == {200}

    app.configure(config(maxReplicas=3, scaleDownDelay="1s"))
    wait_for(lambda: cloud.gpu_nodes() == 0, explain=app.status)
    scaling = app.model()["autoscaling"]
    reasons = [decision["reason"] for decision in scaling["decisions"]]
    assert reasons[:3] == ["first-request", "more-load", "more-load"] and reasons[-1] == "idle"
    assert scaling["roles"]["server"]["coldStart"] > 1
    metrics = app.request("GET", "/metrics").text
    assert 'sluice_scaling_desired_replicas{model="chat",role="server"} 0.0' in metrics
    assert 'decisions_total{model="chat",reason="first-request",role="server"} 1.0' in metrics
