"""`sluice import`, and InferenceObjective documents for `sluice apply`."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from serving.cli.client import AsJson, exit_on_error
from serving.config.file import ConfigError
from serving.importing.epp import objectives
from serving.importing.source import Manifests, Note
from serving.importing.translate import Choices, translate

WIDTH = 120


def import_files(
    files: Annotated[list[Path], typer.Argument(help="Manifests, a picker config or Helm values.")],
    model: Annotated[
        str | None, typer.Option(help="What to serve, if no file has a ModelServing.")
    ] = None,
    endpoint: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A server that already runs --model.")
    ] = None,
    pool: Annotated[str | None, typer.Option(help="Which InferencePool, of several.")] = None,
    picker_config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Which EndpointPickerConfig, of several.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn EPP's and Kthena's files into a config. What differs is listed on stderr."""
    with exit_on_error():
        document, notes = translate(files, Choices(model, endpoint or (), pool, picker_config))
    if as_json:
        listed = [dataclasses.asdict(note) for note in notes]
        print(json.dumps({"config": document, "notes": listed}, indent=2))
    else:
        plain = json.loads(json.dumps(document))  # shared parts would be written as anchors
        print(yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=WIDTH), end="")
        show_notes(notes)


def show_notes(notes: Iterable[Note]) -> None:
    source = None
    for note in notes:
        if note.source != source:
            print(source := note.source, file=sys.stderr)
        print(f"  {dataclasses.replace(note, source='')}", file=sys.stderr)


def objectives_in(documents: list[Any], file: Path) -> dict[str, int]:
    """Each one's priority."""
    manifests = Manifests([file], read=lambda _: documents)
    if not (found := objectives(manifests, pool=None)):
        raise ConfigError(
            f"{file} is neither a Serve config nor InferenceObjectives; try sluice import"
        )
    show_notes(manifests.notes())
    return found


def with_objectives(args: dict[str, Any], priorities: dict[str, int]) -> dict[str, Any]:
    """One that exists keeps its other settings, which an InferenceObjective cannot give."""
    by_name = {str(each["name"]): each for each in args.get("objectives") or ()}
    for name, priority in priorities.items():
        by_name[name] = by_name.get(name, {"name": name}) | {"priority": priority}
    return args | {"objectives": list(by_name.values())}
