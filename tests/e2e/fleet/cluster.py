"""A Ray cluster of several nodes whose GPUs are only counted, with Serve's default settings."""

import os
import threading
from pathlib import Path

import ray
import yaml
from ray import serve
from ray.cluster_utils import Cluster
from ray.util.placement_group import placement_group_table

from tests.e2e.harness import HELLO, App, free_port, run, wait_for

SMALL_STORE = 100 * 2**20


class GpuCluster:
    """A head with no GPU, and two nodes with four each."""

    def __enter__(self):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would allow no more GPUs than it lists
        head = {"num_cpus": 1, "num_gpus": 0, "include_dashboard": False}
        # So that a lost node is noticed within seconds, and a busy one is not taken for lost.
        head["_system_config"] = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        self._cluster = Cluster(True, head_node_args=head | {"object_store_memory": SMALL_STORE})
        try:
            ray.init(self._cluster.address, namespace="tests")
            self.nodes = {}
            self.add_node("a")
            self.add_node("b", **{"ray.io/accelerator-type": "H100"})
            self._http = {"host": "127.0.0.1", "port": free_port()}
            serve.start(proxy_location="HeadOnly", http_options=self._http)
        except BaseException:
            self.__exit__()
            raise
        self._apps = {}
        return self

    def __exit__(self, *failure):
        ray.shutdown()
        self._cluster.shutdown()

    def add_node(self, rack, **labels):
        node = self._cluster.add_node(
            num_cpus=1,
            num_gpus=4,
            labels={"rack": rack, **labels},
            object_store_memory=SMALL_STORE,
            node_ip_address="127.0.0.2",  # not the head's, so that its engines need their keys
        )
        self.nodes[node.node_id] = node
        return node.node_id

    def remove_node(self, node_id):
        self._cluster.remove_node(self.nodes.pop(node_id), allow_graceful=False)

    def url(self, prefix):
        return f"http://127.0.0.1:{self._http['port']}{prefix}"

    def file(self, **apps):
        """Write a Serve config with these applications, and return its path."""
        applications = [
            {
                "name": name,
                "route_prefix": f"/{name}",
                "import_path": "serving.app:build",
                "args": a,
            }
            for name, a in apps.items()
        ]
        document = {"http_options": self._http, "proxy_location": "HeadOnly"}
        path = Path.home() / "app.yaml"
        path.write_text(yaml.safe_dump(document | {"applications": applications}))
        return path

    def deploy(self, **apps):
        """Deploy applications on the running Serve, each with its name as its route prefix."""
        done = run(
            "serve", "run", "--non-blocking", "--address", self._cluster.address, self.file(**apps)
        )
        assert done.returncode == 0, done.stderr
        return [App(self.url(f"/{name}"), name) for name in apps]

    def placements(self):
        return [group for group in placement_group_table().values() if group["state"] != "REMOVED"]

    def actors(self, class_name):
        return [
            actor
            for actor in ray._private.state.actors().values()
            if actor["State"] != "DEAD" and actor["ActorClassName"] == class_name
        ]

    def gpus_in_use(self):
        return self.gpus_of("CREATED")

    def gpus_of(self, state):
        groups = [group for group in self.placements() if group["state"] == state]
        return sum(b.get("GPU", 0) for group in groups for b in group["bundles"].values())


class Load:
    """Sends streams during a `with` block, and at its end asserts that every answer was whole."""

    def __init__(self, app, model="chat", clients=2, tokens=12):
        self.answers, self.failures = [], []
        self._ask = lambda: app.openai.chat.completions.create(
            model=model, messages=HELLO, max_tokens=tokens, stream=True
        )
        self._stopping = threading.Event()
        self._clients = [threading.Thread(target=self._run) for _ in range(clients)]

    def __enter__(self):
        for client in self._clients:
            client.start()
        self.keeps_flowing()
        return self

    def __exit__(self, kind, *failure):
        try:
            if not kind:
                self.keeps_flowing()
        finally:
            self._stopping.set()
            for client in self._clients:
                client.join()
        if not kind:
            assert self.failures == []
            assert len(set(self.answers)) == 1
            assert self.answers[0][1] == "length"

    def keeps_flowing(self):
        enough = len(self.answers) + 2 * len(self._clients)
        wait_for(lambda: self.failures or len(self.answers) >= enough)

    def _run(self):
        while not self._stopping.is_set() and not self.failures:
            try:
                choices = [chunk.choices[0] for chunk in self._ask()]
                text = "".join(choice.delta.content or "" for choice in choices)
                self.answers.append((text, choices[-1].finish_reason))
            except Exception as error:
                self.failures.append(error)


def role(name="server", gpus=1, **keys):
    """Return a simulated role. It is slow, as each token costs Serve's own proxy 1 ms of CPU."""
    return {
        "name": name,
        "engine": "simulated",
        "engineArgs": {"speed": 0.15},
        "resources": {"gpus": gpus},
        **keys,
    }


def args(*roles, name="chat", **keys):
    """Return a config with one model. Its requests wait as long as a busy machine may need."""
    model = {"name": name, "roles": list(roles) or [role()], **keys}
    return {"models": [model], "flowControl": {"defaultRequestTTL": "3m"}}


def pids(replicas):
    return {name: replica["pid"] for name, replica in replicas.items()}


def restarted(before, after):
    """Return the names of the replicas that were started again between two statuses."""
    return {name for name in before if before[name]["id"] != after[name]["id"]}
