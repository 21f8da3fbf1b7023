"""Ray's real autoscaler, over a provider whose nodes are processes on this machine."""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil
import ray
import yaml
from ray import serve
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)
from ray.cluster_utils import _TestClusterAuthMode

from serving.app import build
from tests.e2e.harness import BIN, ROOT, App, free_port, wait_for

SMALL_STORE = 100 * 2**20
IDLE_SECONDS = 15
_STEPS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)


def _cluster_file(port, max_nodes):
    gpu = {"CPU": 1, "GPU": 2, "object_store_memory": SMALL_STORE}
    return {
        "cluster_name": "fake",
        "max_workers": max_nodes,
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "provider": {
            "type": "external",  # as `fake_multinode` needs a file that Ray's wheel leaves out
            "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": gpu, "node_config": {}, "max_workers": max_nodes},
        },
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{step}_commands": [] for step in _STEPS},
    }


class FakeCloud:
    """A cluster whose head has no GPU, and which adds up to `max_nodes` nodes with two each."""

    def __init__(self, max_nodes):
        self._port = free_port()
        self._folder = Path.home()
        self._auth = _TestClusterAuthMode(True)  # a token, as on a real cluster
        self._auth.apply(None)
        self._log = self._folder / "ray-start.log"
        file = self._folder / "cluster.yaml"
        file.write_text(yaml.safe_dump(_cluster_file(self._port, max_nodes)))
        env = os.environ | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        env.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would allow no more GPUs than it lists
        flags = {"port": self._port, "autoscaling-config": file, "include-dashboard": "false"}
        flags |= {"num-cpus": 0, "num-gpus": 0, "object-store-memory": SMALL_STORE}
        with self._log.open("w") as log:
            self._head = psutil.Popen(
                [
                    BIN / "ray",
                    "start",
                    "--head",
                    "--block",
                    *(f"--{k}={v}" for k, v in flags.items()),
                ],
                cwd=ROOT,
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        started = self._head.children(recursive=True) if self._head.poll() is None else []
        ray.shutdown()
        for process in (self._head, *started):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # psutil refuses a process id that has been reused
        psutil.wait_procs([self._head, *started], timeout=30)
        self._auth.restore()

    def deploy(self, args):
        wait_for(lambda: "--block" in self._log.read_text(), explain=self._log.read_text)
        ray.init(f"127.0.0.1:{self._port}", log_to_driver=False)
        http = {"host": "127.0.0.1", "port": free_port()}
        serve.start(http_options=http)
        serve.run(build(args), name="sluice")
        return App(f"http://127.0.0.1:{http['port']}")

    def gpu_nodes(self):
        return sum(node["Alive"] and "GPU" in node["Resources"] for node in ray.nodes())
