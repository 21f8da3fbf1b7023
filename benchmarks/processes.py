"""Starts servers as children in sessions of their own, and ends those and nothing else."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
START_TIMEOUT = 240

_HAPROXY_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SOCKET_PATH": "admin.sock",
    "SERVER_STATE_BASE": "",
    "SERVER_STATE_FILE": "server-state",
    "EXPORTER_SOCKET_PATH": "exporter.sock",
    "METRICS_SOCKET_PATH": "metrics.sock",
}


class StartError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    process: psutil.Popen
    port: int
    log: Path
    env: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_for(self, path: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(self.url + path, timeout=5):
                return
            time.sleep(0.1)
        raise StartError(f"{path} did not answer:\n{self.log.read_text(errors='replace')[-6000:]}")


def prepare_to_run_servers() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that they are ended too


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def started(argv: Sequence[object], port: int, env: Mapping[str, str] = {}) -> Iterator[Server]:
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    with tempfile.NamedTemporaryFile(prefix="sluice-bench-", suffix=".log") as log:
        process = psutil.Popen(
            list(map(str, argv)),
            cwd=ROOT,
            env=env,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield Server(process, port, Path(log.name), env)
        finally:
            _kill_tree(process)


@contextlib.contextmanager
def serve_run(
    document: dict[str, Any], programs: Path = BIN, env: Mapping[str, str] = {}
) -> Iterator[Server]:
    """On a Ray cluster of its own, which keeps all its files in one temporary folder."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="sb", ignore_cleanup_errors=True) as home:
        file = Path(home, "app.yaml")
        file.write_text(yaml.dump(document | {"http_options": {"host": "127.0.0.1", "port": port}}))
        own = {**private_ray(Path(home)), **env}
        with started([programs / "serve", "run", "--address", "local", file], port, own) as server:
            yield server


def private_ray(home: Path) -> dict[str, str]:
    """The environment of a cluster that keeps all its files in this folder."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata
    return {
        **{f"RAY_SERVE_HAPROXY_{key}": f"{home}/{name}" for key, name in _HAPROXY_FILES.items()},
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_raylet_start_wait_time_s": str(START_TIMEOUT),
    }


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill_tree(root: psutil.Popen) -> None:
    tree = [root, *root.children(recursive=True)] if root.poll() is None else []
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()  # psutil refuses a process id that has been reused
    root.wait()
