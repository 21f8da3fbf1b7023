"""What would stop a valid config from running on this machine, in this folder."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from serving.config.root import Config

PACKAGES = ("policies", "router", "serving")
HAPROXY_FOLDER = Path("/tmp/haproxy-serve")  # Serve makes it, for the first user who needs it
FAST_FRONT = "RAY_SERVE_ENABLE_HA_PROXY"
GET_VLLM = "For an NVIDIA GPU: pip install 'sluice-serve[gpu]'. For a CPU: see docs/install.md."


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def fast_front_obstacle() -> str | None:
    if sys.platform != "linux":
        return "it is for Linux only"
    if HAPROXY_FOLDER.exists() and not os.access(HAPROXY_FOLDER, os.W_OK | os.X_OK):
        return f"{HAPROXY_FOLDER} belongs to another user (`chmod 1777` would share it)"
    return None


def wants_fast_front(document: object) -> bool:
    for key in ("controller_options", "runtime_env", "env_vars", FAST_FRONT):
        document = document.get(key) if isinstance(document, dict) else None
    return document == "1"


def obstacles(config: Config, fast_front: bool) -> Iterator[str]:
    if fast_front and (why := fast_front_obstacle()):
        yield f"Serve's fast front cannot start here, as {why}. Leave out controller_options."
    if (names := _need_vllm(config)) and not has_vllm():
        yield f"vLLM is not installed here, and the nodes that run {names} need it. {GET_VLLM}"
    for path in _shadows():
        yield f"`serve run` in this folder would import {path} in place of Sluice's own package."


def _need_vllm(config: Config) -> str:
    """A role's runtimeEnv may bring its own."""
    return ", ".join(
        model.name
        for model in config.models
        if not model.endpoints
        if any(role.kind == "vllm" and not role.runtime_env for role in model.roles)
    )


def _shadows() -> Iterator[str]:
    if Path("serving/cli/machine.py").exists():
        return  # a checkout, as after `pip install .`: its packages are Sluice's too
    for name in PACKAGES:
        here = PathFinder.find_spec(name, [str(Path.cwd())])
        if here and here.origin and not Path(here.origin).samefile(str(sys.modules[name].__file__)):
            yield here.origin
