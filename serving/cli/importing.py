"""`sluice import`: prints the config that `serving.importing` makes, and the notes on it."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
import yaml

from serving.cli.client import AsJson, exit_on_error
from serving.importing.source import Note
from serving.importing.translate import Choices, translate

YAML_WIDTH = 120


def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(help="Kubernetes manifests, an EndpointPickerConfig or EPP's Helm values."),
    ],
    model: Annotated[
        str | None, typer.Option(help="Serve this model. Needed if no file has a ModelServing.")
    ] = None,
    endpoint: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="Use a server that already runs --model. May be repeated."
        ),
    ] = None,
    pool: Annotated[
        str | None, typer.Option(help="Import this InferencePool, if the files have several.")
    ] = None,
    picker_config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Import this EndpointPickerConfig, if the files have several."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn EPP's and Kthena's files into a config. What it changes or drops goes to stderr."""
    with exit_on_error():
        document, notes = translate(files, Choices(model, endpoint or (), pool, picker_config))
    if as_json:
        listed = [dataclasses.asdict(note) for note in notes]
        text = json.dumps({"config": document, "notes": listed}, indent=2, ensure_ascii=False)
        typer.echo(text.encode())
    else:
        plain = json.loads(json.dumps(document))  # shared parts would be written as anchors
        text = yaml.safe_dump(
            plain, sort_keys=False, default_flow_style=None, width=YAML_WIDTH, allow_unicode=True
        )
        typer.echo(text.encode(), nl=False)  # a config is UTF-8, whatever the locale
        show_notes(notes)


def show_notes(notes: Iterable[Note]) -> None:
    """Print the importer's notes on stderr, under the name of the document that each is about."""
    source = None
    for note in notes:
        if note.source != source:
            source = note.source
            print(source, file=sys.stderr)
        print(f"  {dataclasses.replace(note, source='')}", file=sys.stderr)
