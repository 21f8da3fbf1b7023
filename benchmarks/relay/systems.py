"""The systems that are compared, each started in front of the paced engine."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import yaml

from benchmarks.processes import ROOT, Server, free_port, serve_run, started
from benchmarks.relay import peers
from serving.haproxy import FOLDER


@contextlib.contextmanager
def paced_engine() -> Iterator[Server]:
    port = free_port()
    with started([sys.executable, "-m", "benchmarks.relay.engine", port], port) as engine:
        engine.wait_for("/health")
        yield engine


def example(name: str) -> dict[str, Any]:
    document: dict[str, Any] = yaml.safe_load((ROOT / "configs" / name).read_text())
    return document


def shipped(**args: object) -> dict[str, Any]:
    """Return configs/app.yaml, with `args` in place of its own if any are given."""
    document = example("app.yaml")
    if args:
        document["applications"][0]["args"] = args
    return document


@contextlib.contextmanager
def sluice(engine: Server, **args: object) -> Iterator[Server]:
    with serve_run(shipped(models=[{"name": "chat", "endpoints": [engine.url]}], **args)) as server:
        server.wait_for("/ready")
        yield server


@contextlib.contextmanager
def vllm_router(engine: Server) -> Iterator[Server]:
    """Run vllm-router with its defaults, but with no log line for each request, like Sluice."""
    port = free_port()
    argv = [peers.VLLM_ROUTER / "bin/vllm-router", "--port", port, "--worker-urls", engine.url]
    argv += ["--prometheus-port", free_port(), "--log-level", "warning"]
    with started(argv, port) as server:
        server.wait_for("/health")
        yield server


@contextlib.contextmanager
def ray_llm(engine: Server, fastest: bool) -> Iterator[Server]:
    """Run Ray Serve LLM, with its defaults or with its fastest settings.

    It runs its engine inside a replica, so it is given the paced engine's code and not its port.
    """
    model: dict[str, Any] = {
        "model_loading_config": {"model_id": "chat"},
        "accelerator_config": {"kind": "cpu"},
    }
    app = {"import_path": "ray.serve.llm:build_openai_app", "args": {"llm_configs": [model]}}
    env = {
        "RAYLLM_VLLM_ENGINE_CLS": "benchmarks.relay.ray_llm:PacedEngine",
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 8}',  # its replicas reserve more CPUs than we may have
    }
    if fastest:
        model["experimental_configs"] = {"stream_batching_interval_ms": 0}
        app["logging_config"] = {"log_level": "WARNING", "enable_access_log": False}
        ours = example("shared.yaml")["controller_options"]["runtime_env"]["env_vars"]
        # Only Sluice's own code makes the private folder for HAProxy's files.
        private = ("serving.", FOLDER)
        env |= {name: value for name, value in ours.items() if not value.startswith(private)}
        env |= {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING": "1"}
    with serve_run({"applications": [app]}, peers.RAY_LLM / "bin", env) as server:
        server.wait_for("/v1/models")
        yield server


SYSTEMS: dict[str, Callable[[Server], AbstractContextManager[Server]]] = {
    "direct": contextlib.nullcontext,
    "sluice": sluice,
    "vllm-router": vllm_router,
    "ray-llm": functools.partial(ray_llm, fastest=False),
    "ray-llm-fastest": functools.partial(ray_llm, fastest=True),
}
# The virtual environment that each peer needs.
ENVIRONMENTS = {
    "vllm-router": peers.VLLM_ROUTER,
    "ray-llm": peers.RAY_LLM,
    "ray-llm-fastest": peers.RAY_LLM,
}
# These run the engine inside their own processes, so its CPU must be taken off theirs.
ENGINE_IN_PROCESS = ("ray-llm", "ray-llm-fastest")
