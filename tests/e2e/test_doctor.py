"""`sluice doctor` on a cluster of three nodes, two of which only declare their GPUs."""

import json

import pytest
import ray
import yaml
from ray import serve

from serving.app import build
from tests.e2e.fleet.cluster import GpuCluster
from tests.e2e.harness import App, run

ROLES = [{"name": name, "engine": "simulated", "replicas": 2} for name in ("prefill", "decode")]
ARGS = {"models": [{"name": "chat", "roles": ROLES, "adapters": [{"name": "a", "source": "/"}]}]}


@pytest.mark.long
def test_it_checks_every_node_and_tries_every_path(home):
    with GpuCluster() as cluster:
        serve.run(build(ARGS), name="sluice")
        App(cluster.url("")).settled()
        app = {"name": "sluice", "import_path": "serving.app:build", "args": ARGS}
        (home / "app.yaml").write_text(yaml.safe_dump({"applications": [app]}))
        options = "--address", ray.get_runtime_context().gcs_address, "--url", cluster.url("")
        done = run("sluice", "doctor", home / "app.yaml", "--smoke", "--json", *options)

    print(done.stdout, done.stderr)
    found = json.loads(done.stdout)["findings"]

    def places(words):
        return {each["where"] for each in found if words in each["text"]}

    assert len(places("Ray 2.")) == 3
    assert len(places("Ray counts 4 GPUs")) == len(places("the head can reach")) == 2
    smoke = [each for each in found if each["check"] == "smoke"]
    assert [each["level"] for each in smoke] == ["ok"] * 5  # four pairs, and the adapter
    assert len({each["text"] for each in smoke}) == 5
