"""Isolates each module of end-to-end tests from any other Ray cluster on this machine."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from benchmarks.processes import private_ray
from tests.e2e.harness import free_port


@pytest.fixture(scope="module", autouse=True)
def home():
    """A home and a Ray folder of our own, so that no test can find or disturb another cluster."""
    # Not pytest's temporary folder, whose path is too long for Ray's sockets.
    folder = Path(tempfile.mkdtemp(prefix="sl", dir="/tmp"))
    env = {
        "HF_HOME": os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"),
        # Without what it has cached, vLLM imports itself once more at each start.
        "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", Path.home() / ".cache/vllm"),
        **private_ray(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # loopback only, as under `make serve`
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": 20,  # the other tests keep the machine busy
        "RAY_SERVE_HAPROXY_STATS_PORT": free_port(),
        "RAY_SERVE_HAPROXY_METRICS_PORT": free_port(),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, str(value))
        yield folder
    shutil.rmtree(folder, ignore_errors=True)
