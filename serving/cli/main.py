"""The list of `sluice` commands, and those that are too small for a module of their own."""

import importlib.metadata
import json
import sys
import webbrowser
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from serving.cli import batch, keys
from serving.cli.apply import apply, rollback
from serving.cli.check import check
from serving.cli.client import (
    AdminClient,
    AppName,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
)
from serving.cli.doctor import doctor
from serving.cli.explanation import explain, requests
from serving.cli.history import history, live_config
from serving.cli.importing import import_files
from serving.cli.init import init
from serving.cli.serve import serve
from serving.cli.simulate import simulate
from serving.cli.terminal import status
from serving.cli.usage import usage
from serving.config.schema import file_schema

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print("sluice", importlib.metadata.version("sluice-serve"))
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Share a pool of GPUs that serve LLMs."""
    sys.path.append(str(Path.cwd()))  # a running app looks there for a user's plugins too


def schema() -> None:
    """Print the JSON Schema of a config file, for completion in an editor."""
    print(json.dumps(file_schema(), indent=1))


def logs(
    replica: Annotated[
        str, typer.Argument(help="The replica's name, as `sluice status` shows it.")
    ],
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Print the last lines of an engine's output, and its last failure."""
    with exit_on_error():
        client = admin_client(config, url, name)
        reply = client.call("GET", f"replicas/{quote(replica, safe='')}/logs")
    if reply["lastFailure"]:
        print(f"--- last failure: {reply['lastFailure']}\n--- since then:")
    print("\n".join(reply["lines"]))


def ui(
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the link instead. It holds your token or key.")
    ] = False,
) -> None:
    """Open a running app's live page, which shows who is waiting and why."""
    with exit_on_error():
        client = admin_client(config, url, name)
        client.call("GET", "overview?since=inf")  # report a wrong address or token here
    link = page_link(client)
    if only_print:
        print(link)
    elif webbrowser.open(link):
        print(f"Opened {link.partition('#')[0]}")
    else:
        print("There is no browser here. `sluice ui --print` gives a link to open elsewhere.")
        raise typer.Exit(1)


def page_link(client: AdminClient) -> str:
    """Return the link to the live page, with the token or the team's key in its fragment.

    A browser never sends the fragment to the server, so the token reaches no log.
    """
    _, secret = client.credential("overview")
    return f"{client.url.rstrip('/')}/ui#token={quote(secret, safe='')}"


# `sluice --help` lists them in this order.
app.command()(init)
app.command()(serve)
app.command()(check)
app.command()(doctor)
app.command()(schema)
app.command()(status)
app.command()(apply)
app.command("config")(live_config)
app.command()(history)
app.command()(rollback)
app.command()(logs)
app.command()(explain)
app.command()(requests)
app.command()(simulate)
app.command("import")(import_files)
app.add_typer(keys.commands, name="key")
app.add_typer(batch.app, name="batch")
app.command()(usage)
app.command()(ui)
