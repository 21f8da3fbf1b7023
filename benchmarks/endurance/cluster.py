"""A Ray cluster of three nodes on this machine, and an account of every process on it."""

import asyncio
import contextlib
import copy
import logging
import os
import string
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray import serve
from ray.cluster_utils import Cluster
from ray.util.placement_group import placement_group_table

from benchmarks.processes import BIN, ROOT, StartError, free_port, is_running, private_ray
from benchmarks.relay.systems import example

NODES = 2
GPUS_PER_NODE = 7  # Ray only counts them. They are too few for one node to hold every engine
ON_THE_HEAD = {"node": "head"}

_SMALL: dict[str, Any] = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
_HEAD: dict[str, Any] = {"num_gpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"}


class LocalCluster:
    """A head and two GPU nodes, each a set of processes on this machine."""

    def __init__(self, home: Path, data_path: str) -> None:
        self.data_path = data_path
        self.home = home
        self.nodes: dict[str, Any] = {}
        self._document = {
            "own-port": example("app.yaml"),
            "haproxy": example("shared.yaml"),
            "proxy": {"proxy_location": "HeadOnly"},
        }[data_path]
        port = free_port()
        self._document["http_options"] = {"host": "127.0.0.1", "port": port}
        self.url = f"http://127.0.0.1:{port}"
        self.apps: dict[str, object] = {}
        self._seen: set[psutil.Process] = set()
        self._deploying = asyncio.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would allow no more GPUs than it lists
        os.environ.update(private_ray(self.home), PYTHONPATH=str(ROOT), RAY_worker_niceness="0")
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        self._ray: Any = Cluster()
        try:
            self._ray.add_node(labels=ON_THE_HEAD, **_SMALL, **_HEAD)
            # The head dies with us, and the rest with it. Only the main thread can arrange that.
            self._ray._shutdown_at_exit = False
            ray.init(self._ray.address, namespace="endurance", log_to_driver=False)
            for _ in range(NODES):
                self.add_node()
            yield
        finally:
            left = self.processes()
            ray.shutdown()
            self._ray.shutdown()
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()  # psutil refuses a process id that has been reused

    def add_node(self, gpus: int = GPUS_PER_NODE, labels: Mapping[str, str] = {}) -> None:
        # Not the head's address, so that its engines need their keys.
        options = _SMALL | {"num_gpus": gpus, "node_ip_address": "127.0.0.2"}
        node = self._ray.add_node(wait=False, labels=dict(labels), **options)
        self.nodes[node.node_id] = node

    def kill_node(self, node: str) -> None:
        self._ray.remove_node(self.nodes.pop(node), allow_graceful=False)

    async def deploy(self, name: str, args: object) -> None:
        """Deploy an app beside the others, as `serve deploy` would if there were a dashboard."""
        app = {"import_path": "serving.app:build", "route_prefix": f"/{name}", "args": args}
        async with self._deploying:
            # A copy, or a live change to one app would restart it with the next deploy of another.
            self.apps[name] = copy.deepcopy({"name": name, **app})
            whole = {"applications": list(self.apps.values())}
            file = self.home / "app.yaml"
            file.write_text(yaml.safe_dump(self._document | whole))
            argv = [BIN / "serve", "run", "--non-blocking", "--address", self._ray.address, file]
            await asyncio.to_thread(_run, argv)

    async def delete(self, name: str) -> None:
        async with self._deploying:
            del self.apps[name]
            await asyncio.to_thread(serve.delete, name)

    def processes(self) -> set[psutil.Process]:
        """Return our live descendants, including those that have since lost their parent."""
        self._seen |= set(psutil.Process().children(recursive=True))
        self._seen = set(filter(is_running, self._seen))
        return self._seen

    def process(self, pid: int) -> psutil.Process | None:
        return next((process for process in self.processes() if process.pid == pid), None)

    def actors(self, app: str) -> dict[int, dict[str, Any]]:
        """Return an app's live actors by pid, each as Ray describes it and with a `Kind` added."""
        live = [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
        kinds = ((self._kind(actor, app), actor) for actor in live)
        return {actor["Pid"]: actor | {"Kind": kind} for kind, actor in kinds if kind}

    def controller(self) -> int:
        """Return the pid of Serve's controller, or 0 while it restarts."""
        actors = ray._private.state.actors().values()
        alive = (a for a in actors if a["State"] == "ALIVE")
        return next((a["Pid"] for a in alive if a["ActorClassName"] == "ServeController"), 0)

    def haproxies(self) -> list[int]:
        """Return the pids of HAProxy: the current one, and any that finish after a reload."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "haproxy":
                    found.append(process.pid)
        return found

    def census(self, app: str) -> Counter[str]:
        """Count the actors, placement groups and processes of an app that runs on the GPU nodes."""
        held = Counter(f"{actor['Kind']} actors" for actor in self.actors(app).values())
        for group in placement_group_table().values():
            if group["state"] != "REMOVED" and "GPU" in group["bundles"][0]:
                held["placement groups"] += 1
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if kind := self._process_kind(process, app):
                    held[f"{kind} processes"] += 1
        return held

    def _kind(self, actor: dict[str, Any], app: str) -> str | None:
        if actor["Name"] == f"keeper:{app}":
            return "keeper"
        if actor["ActorClassName"].startswith(f"ServeReplica:{app}:"):
            return str(actor["ActorClassName"].rpartition(":")[2]).rstrip(string.digits)  # Router2
        on_the_head = actor["Address"]["NodeID"] == self._ray.head_node.node_id
        return "replica" if actor["ActorClassName"] == "ReplicaActor" and not on_the_head else None

    def _process_kind(self, process: psutil.Process, app: str) -> str | None:
        command = " ".join(process.cmdline())
        if f"{app}-records" in command:
            return "engine"  # each has a watcher too
        if command.startswith(f"ray::ServeReplica:{app}:"):
            return "Serve replica"
        parent = process.parent()
        head = self._ray.head_node.all_processes["raylet"][0].process.pid
        off_the_head = not parent or parent.pid != head
        return "replica" if command.startswith("ray::ReplicaActor") and off_the_head else None


def _run(argv: list[Any]) -> None:
    done = subprocess.run(argv, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise StartError(done.stderr)
