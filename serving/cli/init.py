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

from serving.cli.check import HOW_TO_GET_VLLM, has_vllm, machine_warnings
from serving.cli.client import exit_on_error, warn
from serving.config.file import ConfigError, parse_args, parse_documents

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ADDRESS = """\
# `sluice serve FILE` runs this, and `sluice apply FILE` changes the running app.
# `sluice check FILE` shows every setting.
http_options: {host: 127.0.0.1, port: 8000}
"""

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
Wrote {file}. Check this machine, and start it:

  {sluice} doctor {file}
  {sluice} serve {file}

Then, in another terminal:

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
    with exit_on_error():
        model_keys = _model_keys(model, endpoint or (), simulated)
        text = _ADDRESS + _APPLICATION + textwrap.indent(model_keys, " " * 10) + _OBJECTIVES
        data = text.encode(errors="surrogateescape")
        document = parse_documents(data, "the config")[0]
        config = parse_args(document["applications"][0]["args"])
        _write_new(file, data)
    sluice = shlex.quote(_command("sluice"))
    print(_NEXT_STEPS.format(file=shlex.quote(str(file)), sluice=sluice), flush=True)
    if model_keys == _SIMULATED_MODEL and not simulated:
        _note(f"vLLM is not installed, so the engine is simulated.\n{HOW_TO_GET_VLLM}")
    warn(machine_warnings(config))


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
