"""`sluice init`: writes a first config."""

import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from serving.cli import machine, starter
from serving.cli.options import exit_on_error, warn
from serving.config.documents import ConfigError, parse_documents
from serving.config.file import parse_args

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
    no_fast_front = machine.fast_front_obstacle()
    with exit_on_error():
        way = _way_to_serve(model, endpoint or (), simulated)
        text = starter.config_text(way, fast_front=not no_fast_front)
        data = text.encode(errors="surrogateescape")
        config = parse_args(parse_documents(data, "the config")[0]["applications"][0]["args"])
        _write_new(file, data)
    commands = {name: shlex.quote(_command(name)) for name in ("serve", "sluice")}
    print(NEXT_STEPS.format(file=shlex.quote(str(file)), **commands), flush=True)
    if way == starter.SIMULATED and not simulated:
        _note(f"vLLM is not installed, so the engine is simulated.\n{machine.GET_VLLM}")
    if no_fast_front:
        _note(f"Serve's fast front is left out, as {no_fast_front}.")
    warn(machine.obstacles(config, fast_front=False))


def _way_to_serve(model: str | None, endpoints: Sequence[str], simulated: bool) -> str:
    if simulated and (model is not None or endpoints):
        raise ConfigError("--simulated needs no model, so it cannot go with --model or --endpoint")
    if model is not None:
        return starter.at_endpoints(model, endpoints) if endpoints else starter.on_vllm(model)
    if endpoints:
        raise ConfigError("--endpoint needs --model: the name that the server lists at /v1/models")
    if simulated or not machine.has_vllm():
        return starter.SIMULATED
    return starter.on_vllm(starter.SMALL_MODEL)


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
