"""`sluice history` and `sluice config`: what has changed in a running app, and what is live."""

import json
from datetime import datetime
from typing import Annotated

import typer
import yaml

from serving.cli.client import (
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
    printable,
)
from serving.config.secrets import without_secrets


def history(
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Show only the last N entries.")
    ] = None,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """List what changed in a running app and when, oldest first."""
    with exit_on_error():
        entries = admin_client(config, url, name).call("GET", "history")["entries"]
    entries = entries[-last:] if last else entries
    if as_json:
        print(json.dumps({"entries": entries}, indent=2))
        return
    for entry in entries:
        when = f"{datetime.fromisoformat(entry['at']):%Y-%m-%d %H:%M:%S} UTC"
        print(printable(f"{entry['number']:<4} {when}  {entry['action']} {entry['file'] or ''}"))
        for change in entry["changes"]:
            print(printable(f"       {change}"))


def live_config(
    config: ConfigFile = None, url: Url = None, name: AppName = None, as_json: AsJson = False
) -> None:
    """Print a running app's live `args` as they were written, with secrets hidden."""
    with exit_on_error():
        args = without_secrets(admin_client(config, url, name).call("GET", "config"))
    if as_json:
        print(json.dumps(args, indent=2, ensure_ascii=False))
    else:
        print(yaml.safe_dump(args, sort_keys=False, allow_unicode=True).strip())
