"""`sluice check`: validates a config, and warns of what would stop it running on this machine."""

import importlib.util
import json
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated

import typer
import yaml

from router.config.keys import KeyRecord
from router.config.state_files import StateError
from serving import haproxy
from serving.cli.client import AppName, AsJson, exit_on_error, warn
from serving.config.file import LOOPBACK, AppFile, ConfigError, read_app
from serving.config.root import Config
from serving.config.show import effective
from serving.fleet.history import History
from serving.fleet.stale_files import start_of
from serving.keyring import Keyring
from serving.live_config import LiveConfig

PACKAGES = ("policies", "router", "serving")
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
        try:
            warnings = start_warnings(app_file)
        except StateError as error:  # this may not be the machine that holds the state
            warnings = [str(error)]
    if as_json:
        print(json.dumps(settings, indent=2, ensure_ascii=False))
    else:
        print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).strip())
    warn(warnings)
    warn(_serve_run_warnings(app_file))
    warn(machine_warnings(app_file.config))


def start_warnings(file: AppFile) -> list[str]:
    """Return what a start of this file would warn of, or raise the error that would stop it.

    The state folder is on the head node, so only there can this know of live changes and old keys.
    """
    live = LiveConfig(file.name, file.args)
    start = start_of(live, History(live.folder))
    keyring = Keyring(file.name, file.host or LOOPBACK)
    record = keyring.read(start.config, KeyRecord.empty())
    keyring.check_closed(start.config, record)
    return [*filter(None, [start.notice]), *keyring.warnings(start.config, record)]


def _serve_run_warnings(file: AppFile) -> Iterator[str]:
    """Yield what `sluice serve` would see to by itself, and Ray's own commands would not."""
    if not file.host:
        try:
            Keyring(file.name, "0.0.0.0").check_closed(file.config, KeyRecord.empty())
        except ConfigError:
            yield (
                "with no http_options.host, `serve run` and `serve deploy` listen on every "
                "address, where Sluice does not start without keys. `sluice serve` uses loopback."
            )
    written = haproxy.written_variables(file.document)
    if haproxy.is_on(written):
        if why := haproxy.obstacle():
            yield f"`serve run` cannot start HAProxy here, as {why}. Use `sluice serve`."
        if missing := [name for name in haproxy.variables() if name not in written]:
            yield (
                f"controller_options lacks {', '.join(missing)}, which `serve run` and `serve "
                "deploy` need. Copy the block from configs/app.yaml."
            )


def machine_warnings(config: Config) -> Iterator[str]:
    """Yield what would stop a valid config from running on this machine, in this folder."""
    names = ", ".join(_models_that_need_vllm(config))
    if names and not has_vllm():
        missing = f"vLLM is not installed here, and the nodes that run {names} need it."
        yield f"{missing} {HOW_TO_GET_VLLM}"
    yield from shadowing_warnings()


def shadowing_warnings() -> Iterator[str]:
    for path in _shadowing_files():
        yield f"An app started in this folder would import {path} in place of Sluice's own package."


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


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
