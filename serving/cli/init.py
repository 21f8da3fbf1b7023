"""`sluice init`: writes a first config."""

import importlib.util
import json
import os
import shlex
import shutil
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.client import exit_on_error, warn
from serving.config.file import ConfigError, parse_args, parse_documents
from serving.config.root import Config

# MERGED starter:
# MERGED The text of a first config, with the comments that a YAML writer would lose.


SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ADDRESS = """\
# `sluice check FILE` shows every setting, and `sluice apply FILE` changes the running app.
http_options: {host: 127.0.0.1, port: 8000}
"""

_FAST_FRONT = r"""
# Serve's fast front, HAProxy (Linux only). Serve reads these only when it starts its controller.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      # With splicing, HAProxy misses a waiting client's departure, and needs more open files.
      # Serve has no flag for that alone.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n  no option splice-request\n  no option splice-response"
      RAY_SERVE_HAPROXY_MAXCONN: "0"  # as many connections as `ulimit -Hn` allows, not 4,096
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"  # or a reload would cut streams after 2 minutes
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"  # for HAProxy to reload; at 30, Ctrl-C is slow
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "20"  # or a busy machine fails to start
      RAY_worker_niceness: "0"  # at Ray's 15, any other busy process starves the relay
"""  # noqa: E501

_APPLICATION = """
applications:
  - name: sluice
    route_prefix: /
    import_path: serving.app:build
    args:
      models:
        - name: chat  # what clients send as "model"
"""

_OBJECTIVES = """\
      objectives:  # a request names one in its x-sluice-objective header
        - {name: interactive, priority: 10, ttft: 1s}
        - {name: batch, priority: -10, ttl: none}
"""

SIMULATED = """\
# These answer with made-up words. For a real model, put `model: NAME` in place of `roles`.
roles:
  - {name: server, engine: simulated}
"""


def on_vllm(model: str) -> str:
    flags = "{max-model-len: 2048}" if model == SMALL_MODEL else "{}"
    return f"""\
model: {_quoted(model)}
roles:
  - name: server
    engineArgs: {flags}  # the flags of `vllm serve`
"""


def at_endpoints(model: str, urls: Sequence[str]) -> str:
    return f"""\
model: {_quoted(model)}  # what the servers call it
endpoints: [{", ".join(map(_quoted, urls))}]
# apiKey: {{fromEnv: UPSTREAM_API_KEY}}
"""


def config_text(way_to_serve: str, fast_front: bool) -> str:
    front = _FAST_FRONT if fast_front else ""
    return _ADDRESS + front + _APPLICATION + textwrap.indent(way_to_serve, " " * 10) + _OBJECTIVES


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


# MERGED machine:
# MERGED What would stop a valid config from running on this machine, in this folder.


PACKAGES = ("policies", "router", "serving")
HAPROXY_FOLDER = Path("/tmp/haproxy-serve")  # Serve makes it, for the first user who needs it
FAST_FRONT = "RAY_SERVE_ENABLE_HA_PROXY"
GET_VLLM = "For an NVIDIA GPU: pip install 'sluice-serve[gpu]'. For a CPU: see docs/start.md."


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


NEXT_STEPS = """\
Wrote {file}. Start it:

  {serve} run {file}

If a Ray cluster is running, that joins it and takes over its Serve apps; add `--address local`
to keep apart. A new one opens Ray's own ports to the network, behind its token, unless you
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0. Then, in another terminal:

  curl localhost:8000/ready   # until it says so
  curl localhost:8000/v1/chat/completions -H 'x-sluice-tenant: search' \\
    -d '{{"model": "chat", "messages": [{{"role": "user", "content": "Say hello."}}]}}'
  {sluice} status"""


def init(
    file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("app.yaml"),
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face name, a path, or what --endpoint calls it."),
    ] = None,
    endpoint: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A server that already runs --model.")
    ] = None,
    simulated: Annotated[
        bool, typer.Option("--simulated", help="An engine that needs no model and no GPU.")
    ] = False,
) -> None:
    """Write a first config: by default a small model, or without vLLM a simulated one."""
    no_fast_front = fast_front_obstacle()
    with exit_on_error():
        way = _way_to_serve(model, endpoint or (), simulated)
        text = config_text(way, fast_front=not no_fast_front)
        data = text.encode(errors="surrogateescape")
        config = parse_args(parse_documents(data, "the config")[0]["applications"][0]["args"])
        _write_new(file, data)
    commands = {name: shlex.quote(_command(name)) for name in ("serve", "sluice")}
    print(NEXT_STEPS.format(file=shlex.quote(str(file)), **commands), flush=True)
    if way == SIMULATED and not simulated:
        _note(f"vLLM is not installed, so the engine is simulated.\n{GET_VLLM}")
    if no_fast_front:
        _note(f"Serve's fast front is left out, as {no_fast_front}.")
    warn(obstacles(config, fast_front=False))


def _way_to_serve(model: str | None, endpoints: Sequence[str], simulated: bool) -> str:
    if simulated and (model is not None or endpoints):
        raise ConfigError("--simulated needs no model, so it cannot go with --model or --endpoint")
    if model is not None:
        return at_endpoints(model, endpoints) if endpoints else on_vllm(model)
    if endpoints:
        raise ConfigError("--endpoint needs --model: the name that the server lists at /v1/models")
    if simulated or not has_vllm():
        return SIMULATED
    return on_vllm(SMALL_MODEL)


def _write_new(file: Path, data: bytes) -> None:
    try:
        with file.open("xb") as new:
            new.write(data)
    except FileExistsError:
        raise ConfigError(f"{file} already exists; `sluice init FILE` writes another") from None
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None


def _command(name: str) -> str:
    """By its whole path, unless this environment is the active one."""
    ours = str(Path(sysconfig.get_path("scripts"), name))
    return name if shutil.which(name) == ours else shutil.which(ours) or name


def _note(text: str) -> None:
    print(f"\n{text}", file=sys.stderr)
