"""The commands."""

import codecs
import importlib.metadata
import json
import re
import sys
import webbrowser
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer
import yaml
from rich.console import Console

from policies.settings import parse_duration
from router.config.admin_token import find_token
from router.config.keys import KeyRecord, RecordError, hash_of, new_key
from serving.cli import init as machine
from serving.cli.client import (
    AdminClient,
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
    warn,
)
from serving.cli.importing import import_files, objectives_in, with_objectives
from serving.cli.init import init
from serving.cli.simulate import simulate
from serving.cli.terminal import effect_lines, explain, follow, render_status, watch
from serving.cli.usage import usage
from serving.config.file import AppFile, app_in, is_serve_config, read_app, read_documents
from serving.config.schema import file_schema
from serving.config.show import effective
from serving.keyring import Keyring

# MERGED key:
# MERGED `sluice key`.


_SENDABLE = re.compile(rb"[!-~]+")


def key(
    from_stdin: Annotated[
        bool, typer.Option("--stdin", help="Hash a key that you have, read from standard input.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Make an API key, and print it with the hash that goes in the config."""
    if from_stdin:
        shown = {"hash": hash_of(_read_key())}
    else:
        shown = {"key": (made := new_key()), "hash": hash_of(made.encode())}
    if as_json:
        print(json.dumps(shown, indent=2))
        return
    print("\n".join(f"{name}: {value}" for name, value in shown.items()))
    if not from_stdin:
        print(
            "Give the key to its user; it is stored nowhere. Add the hash to a tenant's `keys`, "
            "then run `sluice apply`.",
            file=sys.stderr,
        )


def _read_key() -> bytes:
    given = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8).strip()
    if not _SENDABLE.fullmatch(given):
        print("error: expected one key, in printable ASCII with no spaces", file=sys.stderr)
        raise typer.Exit(1)
    return given


# MERGED ui:
# MERGED `sluice ui`: opens the live page.


def ui(
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Only print the link, which holds the admin token.")
    ] = False,
) -> None:
    """Open the live page of a running app: who waits, and why."""
    with exit_on_error():
        client = admin_client(config, url, name)
        client.call("GET", "overview?since=inf")  # a wrong address or token is best told here
    link = page_link(client)
    if only_print:
        print(link)
    elif webbrowser.open(link):
        print(f"Opened {link.partition('#')[0]}")
    else:
        print("There is no browser here. `sluice ui --print` gives a link to open elsewhere.")
        raise typer.Exit(1)


def page_link(client: AdminClient) -> str:
    """A browser never sends a fragment, so the token reaches no log."""
    return f"{client.url.rstrip('/')}/ui#token={quote(find_token(client.token_file), safe='')}"


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

File = Annotated[Path, typer.Argument(help="A Ray Serve config file.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it has taken effect.")]
Timeout = Annotated[
    float,
    typer.Option(parser=parse_duration, metavar="DURATION", help="How long --wait may take."),
]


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
    sys.path.append(str(Path.cwd()))  # `serve run` finds a user's plugins there, so we must too


app.command()(init)


@app.command()
def check(file: File, name: AppName = None, as_json: AsJson = False) -> None:
    """Validate a config, and print it with its defaults."""
    with exit_on_error():
        shown = effective((app_file := read_app(file, name)).config)
    print(
        json.dumps(shown, indent=2) if as_json else yaml.safe_dump(shown, sort_keys=False).strip()
    )
    warn(_access_warnings(app_file))
    warn(machine.obstacles(app_file.config, machine.wants_fast_front(app_file.document)))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    print(json.dumps(file_schema(), indent=1))


@app.command()
def status(
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
    live: Annotated[bool, typer.Option("--watch", help="Keep showing who waits and why.")] = False,
) -> None:
    """Show the queues and replicas of a running app."""
    if live and as_json:
        raise typer.BadParameter("--watch has no JSON form; GET /admin/overview has its figures")
    with exit_on_error():
        if live:
            watch(admin_client(config, url, name))
            return
        reply = admin_client(config, url, name).call("GET", "status")
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        Console().print(*render_status(reply), sep="\n")
    warn(reply.get("warnings", ()))


@app.command()
def apply(
    file: Annotated[Path, typer.Argument(help="A Ray Serve config, or InferenceObjectives.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would happen.")
    ] = False,
    wait: Wait = False,
    timeout: Timeout = 3600,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Change a running app to match a config, keeping every request."""
    with exit_on_error():
        path = f"config?dryRun={dry_run}"
        if any(map(is_serve_config, documents := read_documents(file))):
            app_file = app_in(documents, file, name)
            client = AdminClient.find(read_app(config, name) if config else app_file, url, name)
            effects = client.call("PUT", path, app_file.args)
        else:
            priorities, client = objectives_in(documents, file), admin_client(config, url, name)
            live, etag = client.exchange("GET", "config")
            effects, _ = client.exchange("PUT", path, with_objectives(live, priorities), etag)
        print(
            json.dumps(effects, indent=2) if as_json else "\n".join(effect_lines(effects, dry_run))
        )
        warn(effects.get("warnings", ()))
        if wait and not dry_run:
            _show(follow(client, timeout))


@app.command()
def rollback(
    model: str,
    wait: Wait = False,
    timeout: Timeout = 3600,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Take a model back to the last revision that worked before this one."""
    with exit_on_error():
        client = admin_client(config, url, name)
        effects = client.call("POST", f"models/{quote(model, safe='')}/rollback")
        print("\n".join(effect_lines(effects, dry_run=False)))
        if wait:
            _show(follow(client, timeout, only=model))


@app.command()
def logs(replica: str, config: ConfigFile = None, url: Url = None, name: AppName = None) -> None:
    """Print the end of an engine's output."""
    with exit_on_error():
        reply = admin_client(config, url, name).call(
            "GET", f"replicas/{quote(replica, safe='')}/logs"
        )
    if reply["lastFailure"]:
        print(f"--- last failure: {reply['lastFailure']}\n--- since then:")
    print("\n".join(reply["lines"]))


app.command()(explain)
app.command()(simulate)
app.command("import")(import_files)
app.command()(key)
app.command()(usage)
app.command()(ui)


def _access_warnings(file: AppFile) -> Iterator[str]:
    """The record of keys is on the head node, so only there can this know of revoked ones."""
    keyring, record = Keyring(file.name, file.host), KeyRecord.empty()
    try:
        record = keyring.read(file.config, record)
    except RecordError as error:
        yield str(error)
    yield from keyring.warnings(file.config, record)


def _show(lines: Iterator[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)
