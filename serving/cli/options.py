"""What the commands that talk to an app have in common."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.client import AdminClient, AdminError
from serving.config.file import ConfigError, read_app

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The app's file, for its address and admin token."),
]
Url = Annotated[
    str | None,
    typer.Option(help="The app's address, with its route prefix."),
]
AppName = Annotated[str | None, typer.Option("--app", help="The Serve application's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def admin_client(config: Path | None, url: str | None, name: str | None) -> AdminClient:
    return AdminClient.find(read_app(config, name) if config else None, url, name)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"WARNING: {warning}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (ConfigError, AdminError) as error:
        for problem in error.problems:
            print(f"error: {problem}", file=sys.stderr)
        raise typer.Exit(1) from None
