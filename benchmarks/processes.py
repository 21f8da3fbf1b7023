"""Starts servers as child processes in sessions of their own, and ends only those."""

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
START_TIMEOUT = 240  # seconds

# Serve's settings for where HAProxy keeps its files. By default all clusters share one place.
_HAPROXY_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SOCKET_PATH": "admin.sock",
    "SERVER_STATE_BASE": "",
    "SERVER_STATE_FILE": "server-state",
    "EXPORTER_SOCKET_PATH": "exporter.sock",
    "METRICS_SOCKET_PATH": "metrics.sock",
}


class StartError(Exception):
    """A server did not answer in time. The message has the end of its log."""


@dataclass(frozen=True)
class Server:
    """A running child process that serves HTTP on a loopback port."""

    process: psutil.Popen
    port: int
    log: Path
    env: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_for(self, path: str) -> None:
        """Wait until a GET of `path` succeeds. Raise StartError if the server ends or is late."""
        deadline = time.monotonic() + START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(self.url + path, timeout=5):
                return
            time.sleep(0.1)
        raise StartError(f"{path} did not answer:\n{self.log.read_text(errors='replace')[-6000:]}")


def prepare_to_run_servers() -> None:
    """Raise the limit on open files, and make SIGTERM a clean exit that ends the servers too."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def started(argv: Sequence[object], port: int, env: Mapping[str, str] = {}) -> Iterator[Server]:
    """Run a command for as long as the block lasts, then kill it and its descendants."""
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
    """Run a Serve config on a Ray cluster of its own, whose files are in a temporary folder."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="sb", ignore_cleanup_errors=True) as home:
        file = Path(home, "app.yaml")
        file.write_text(yaml.dump(document | {"http_options": {"host": "127.0.0.1", "port": port}}))
        own = {**private_ray(Path(home)), **env}
        with started([programs / "serve", "run", "--address", "local", file], port, own) as server:
            yield server


def private_ray(home: Path) -> dict[str, str]:
    """Return the environment of a Ray cluster that keeps all of its files in `home`."""
    # Without this file, Ray asks the clouds' metadata servers where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **{f"RAY_SERVE_HAPROXY_{key}": f"{home}/{name}" for key, name in _HAPROXY_FILES.items()},
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_raylet_start_wait_time_s": str(START_TIMEOUT),
    }


def is_running(process: psutil.Process) -> bool:
    """Return whether a process is alive and is not a zombie."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill_tree(root: psutil.Popen) -> None:
    tree = [root, *root.children(recursive=True)] if root.poll() is None else []
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()  # psutil refuses a process id that has been reused
    root.wait()
