"""`sluice check`: validates a config, and warns of what would stop it running on this machine."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated

import typer
import yaml

from router.config.keys import KeyRecord, RecordError
from serving.cli.client import AppName, AsJson, exit_on_error, warn
from serving.config.file import AppFile, read_app
from serving.config.root import Config
from serving.config.show import effective
from serving.keyring import Keyring

PACKAGES = ("policies", "router", "serving")
HAPROXY_FOLDER = Path("/tmp/haproxy-serve")  # Serve makes it, owned by the first user who needs it
HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"
HOW_TO_GET_VLLM = (
    "For an NVIDIA GPU: pip install 'sluice-serve[gpu]'. For a CPU: see docs/start.md."
)


def check(
    file: Annotated[Path, typer.Argument(help="The Ray Serve config file to check.")],
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Validate a config, and print it with its defaults."""
    with exit_on_error():
        app_file = read_app(file, name)
        settings = effective(app_file.config)
    if as_json:
        print(json.dumps(settings, indent=2))
    else:
        print(yaml.safe_dump(settings, sort_keys=False).strip())
    warn(_key_warnings(app_file))
    warn(machine_warnings(app_file.config, uses_haproxy(app_file.document)))


def _key_warnings(file: AppFile) -> Iterator[str]:
    """Yield warnings about API keys, such as an open port with none, or a revoked one listed.

    The record of keys is on the head node, so only there can this know of revoked ones.
    """
    keyring = Keyring(file.name, file.host)
    record = KeyRecord.empty()
    try:
        record = keyring.read(file.config, record)
    except RecordError as error:
        yield str(error)
    yield from keyring.warnings(file.config, record)


def machine_warnings(config: Config, with_haproxy: bool) -> Iterator[str]:
    """Yield what would stop a valid config from running on this machine, in this folder."""
    if with_haproxy and (why := haproxy_obstacle()):
        yield f"HAProxy cannot start here, as {why}. Leave out controller_options."
    names = ", ".join(_models_that_need_vllm(config))
    if names and not has_vllm():
        missing = f"vLLM is not installed here, and the nodes that run {names} need it."
        yield f"{missing} {HOW_TO_GET_VLLM}"
    for path in _shadowing_files():
        yield f"`serve run` in this folder would import {path} in place of Sluice's own package."


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def uses_haproxy(document: object) -> bool:
    """Return whether a Serve config turns on HAProxy."""
    for key in ("controller_options", "runtime_env", "env_vars", HAPROXY_VARIABLE):
        document = document.get(key) if isinstance(document, dict) else None
    return document == "1"


def haproxy_obstacle() -> str | None:
    """Return why Serve could not start HAProxy on this machine, or None if it could."""
    if sys.platform != "linux":
        return "it is for Linux only"
    if os.access(HAPROXY_FOLDER, os.F_OK) and not os.access(HAPROXY_FOLDER, os.W_OK | os.X_OK):
        return f"{HAPROXY_FOLDER} belongs to another user (`chmod 1777` would share it)"
    return None


def _models_that_need_vllm(config: Config) -> list[str]:
    """Return the models that run the node's vLLM. A role with a `runtimeEnv` may bring its own."""
    return [
        model.name
        for model in config.models
        if not model.endpoints
        if any(role.kind == "vllm" and not role.runtime_env for role in model.roles)
    ]


def _shadowing_files() -> Iterator[str]:
    """Yield each file in this folder that Python would import in place of a package of Sluice."""
    if Path("serving/cli/main.py").exists():
        return  # this is a checkout of Sluice, as after `pip install .`
    for name in PACKAGES:
        here = PathFinder.find_spec(name, [str(Path.cwd())])
        if here and here.origin and not Path(here.origin).samefile(str(sys.modules[name].__file__)):
            yield here.origin
