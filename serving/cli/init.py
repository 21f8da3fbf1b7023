"""`sluice init`: writes a first config.

The config is put together from pieces of text, because a YAML writer would lose the comments.
"""

import json
import shlex
import shutil
import sys
import sysconfig
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.check import HOW_TO_GET_VLLM, haproxy_obstacle, has_vllm, machine_warnings
from serving.cli.client import exit_on_error, warn
from serving.config.file import ConfigError, parse_args, parse_documents

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ADDRESS = """\
# `sluice check FILE` shows every setting, and `sluice apply FILE` changes the running app.
http_options: {host: 127.0.0.1, port: 8000}
"""

_HAPROXY = r"""
# HAProxy, Serve's faster proxy (Linux only). Serve reads these only when it starts its controller.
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

_SIMULATED_MODEL = """\
# These answer with made-up words. For a real model, put `model: NAME` in place of `roles`.
roles:
  - {name: server, engine: simulated}
"""

_NEXT_STEPS = """\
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
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("app.yaml"),
    model: Annotated[
        str | None,
        typer.Option(
            help="Serve this model: a Hugging Face name, a path, or its name at --endpoint."
        ),
    ] = None,
    endpoint: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="Use a server that already runs --model. May be repeated."
        ),
    ] = None,
    simulated: Annotated[
        bool,
        typer.Option("--simulated", help="Use a simulated engine, which needs no model or GPU."),
    ] = False,
) -> None:
    """Write a first config, for a small model or, if vLLM is not installed, a simulated one."""
    why_no_haproxy = haproxy_obstacle()
    with exit_on_error():
        model_keys = _model_keys(model, endpoint or (), simulated)
        text = _config_text(model_keys, with_haproxy=not why_no_haproxy)
        data = text.encode(errors="surrogateescape")
        document = parse_documents(data, "the config")[0]
        config = parse_args(document["applications"][0]["args"])
        _write_new(file, data)
    commands = {name: shlex.quote(_command(name)) for name in ("serve", "sluice")}
    print(_NEXT_STEPS.format(file=shlex.quote(str(file)), **commands), flush=True)
    if model_keys == _SIMULATED_MODEL and not simulated:
        _note(f"vLLM is not installed, so the engine is simulated.\n{HOW_TO_GET_VLLM}")
    if why_no_haproxy:
        _note(f"HAProxy is left out, as {why_no_haproxy}.")
    warn(machine_warnings(config, with_haproxy=False))


def _config_text(model_keys: str, with_haproxy: bool) -> str:
    haproxy = _HAPROXY if with_haproxy else ""
    return _ADDRESS + haproxy + _APPLICATION + textwrap.indent(model_keys, " " * 10) + _OBJECTIVES


def _model_keys(model: str | None, endpoints: Sequence[str], simulated: bool) -> str:
    """Return the YAML that says how the model is served, for the options that were given."""
    if simulated and (model is not None or endpoints):
        raise ConfigError("--simulated needs no model, so it cannot go with --model or --endpoint")
    if model is not None:
        return _endpoint_model(model, endpoints) if endpoints else _vllm_model(model)
    if endpoints:
        raise ConfigError("--endpoint needs --model: the name that the server lists at /v1/models")
    if simulated or not has_vllm():
        return _SIMULATED_MODEL
    return _vllm_model(SMALL_MODEL)


def _vllm_model(model: str) -> str:
    flags = "{max-model-len: 2048}" if model == SMALL_MODEL else "{}"
    return f"""\
model: {_quoted(model)}
roles:
  - name: server
    engineArgs: {flags}  # the flags of `vllm serve`
"""


def _endpoint_model(model: str, urls: Sequence[str]) -> str:
    return f"""\
model: {_quoted(model)}  # what the servers call it
endpoints: [{", ".join(map(_quoted, urls))}]
# apiKey: {{fromEnv: UPSTREAM_API_KEY}}
"""


def _quoted(text: str) -> str:
    """Quote text so that YAML reads it unchanged. A JSON string is also a YAML one."""
    return json.dumps(text, ensure_ascii=False)


def _write_new(file: Path, data: bytes) -> None:
    try:
        with file.open("xb") as new:
            new.write(data)
    except FileExistsError:
        raise ConfigError(f"{file} already exists; `sluice init FILE` writes another") from None
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None


def _command(name: str) -> str:
    """Return how to run a program of this environment: by its path, unless its name finds it."""
    ours = str(Path(sysconfig.get_path("scripts"), name))
    return name if shutil.which(name) == ours else shutil.which(ours) or name


def _note(text: str) -> None:
    print(f"\n{text}", file=sys.stderr)
