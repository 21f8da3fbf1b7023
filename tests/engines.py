"""Fixtures for any test: engine processes that start once, on first use, and serve the whole run.

`engine_url` runs a test against the simulated engine and against vLLM. `vllm_url` gives only the
latter, to a test marked `vllm`. Both engines serve the model `chat`, two requests at a time, and
ask for `API_KEY`. `backend_at(url)` is what `Rig.start` needs to put a router in front of one.
"""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from router.flow.events import Endpoint
from router.table import Backend
from serving.replica.process import PortBlock

MAX_MODEL_LEN = 2048
API_KEY = "contract-key"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = f"""--served-model-name chat --host 127.0.0.1
    --max-model-len {MAX_MODEL_LEN} --max-num-seqs 2""".split()
# Slowed, so that a long request outlasts the wait for its abort.
SIMULATED = f"serving.simulated --model {MODEL} --speed 0.2"
VLLM = f"""serving.replica.vllm_serve {MODEL}
    --enforce-eager --dtype float32 --enable-prompt-tokens-details --max-num-batched-tokens 512"""
ENVIRONMENT = {
    "VLLM_API_KEY": API_KEY,
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # On a CPU, runs the model in the engine's core: one process less to start, and to spin idle.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session")
def simulated_url():
    with running(SIMULATED) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_url():
    with running(VLLM) as url:
        yield url


@pytest.fixture(scope="module", params=["simulated", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine_url(request):
    return request.getfixturevalue(f"{request.param}_url")


def backend_at(url):
    return Backend(Endpoint("engine", "engine"), "chat", url, "chat", API_KEY)


@contextmanager
def running(module, *overrides):
    """Run an engine's module as a process, and give its URL once it is healthy."""
    ports = PortBlock()
    command = [sys.executable, "-m", *module.split(), *FLAGS, *overrides, "--port", str(ports.base)]
    process = subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True)
    url = f"http://127.0.0.1:{ports.base}"
    try:
        while not _is_healthy(url):
            assert process.poll() is None, "the engine exited before it was ready"
            time.sleep(0.1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
