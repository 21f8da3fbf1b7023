"""`sluice apply` and `sluice rollback`: change a running app, and wait for the change to finish."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from policies.settings import parse_duration
from router.config.keys import PLAIN_KEY
from serving.cli.client import (
    AdminClient,
    AdminError,
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
    warn,
)
from serving.cli.importing import show_notes
from serving.cli.terminal import WORKING_STATES, replica_note, rollout_summary
from serving.config.file import ConfigError, app_in, is_serve_config, read_app, read_documents
from serving.importing.epp import read_objectives
from serving.importing.source import Manifests
from serving.plan.rollout import FAILED_STARTS

POLL_INTERVAL = 0.5  # seconds

Json = dict[str, Any]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Show progress until the change has taken effect.")
]
Timeout = Annotated[
    float,
    typer.Option(parser=parse_duration, metavar="DURATION", help="Give up --wait after this long."),
]


def apply(
    file: Annotated[
        Path, typer.Argument(help="A Ray Serve config file, or a file of InferenceObjectives.")
    ],
    dry_run: DryRun = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Go on even if it undoes later changes or locks callers out."),
    ] = False,
    restore_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HASH", help="Put back a revoked key that the file lists. May be repeated."
        ),
    ] = None,
    wait: Wait = False,
    timeout: Timeout = 3600,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Change a running app to match a config, without dropping any request."""
    with exit_on_error():
        if any(PLAIN_KEY.match(each) for each in restore_key or ()):  # a URL may be logged
            raise ConfigError("--restore-key takes a key's hash, which `sluice key --stdin` prints")
        query = {"dryRun": dry_run, "force": force, "restoreKey": restore_key or []}
        path = f"config?{urlencode(query, doseq=True)}"
        documents = read_documents(file)
        if any(map(is_serve_config, documents)):
            app_file = app_in(documents, file, name)
            client = AdminClient.find(read_app(config, name) if config else app_file, url, name)
            # The app knows a file by its path. Resolved, a pipe would have a new one each time.
            origin = urlencode({"file": os.fsencode(os.path.normpath(file.absolute()))})
            effects = client.call("PUT", f"{path}&{origin}", app_file.args)
        else:
            priorities = _objective_priorities(documents, file)
            client = admin_client(config, url, name)
            live_args, etag = client.exchange("GET", "config")
            effects, _ = client.exchange("PUT", path, _with_priorities(live_args, priorities), etag)
        if as_json:
            print(json.dumps(effects, indent=2))
        else:
            _print_effects(effects, dry_run)
        warn(effects.get("warnings", ()))
        if wait and not dry_run:
            _wait(client, timeout)


def rollback(
    model: Annotated[str | None, typer.Argument(help="Take only this model back.")] = None,
    to: Annotated[
        int | None,
        typer.Option(min=1, metavar="ENTRY", help="Return to this entry of `sluice history`."),
    ] = None,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: Timeout = 3600,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Take a model back to the last revision that worked, or the config to an earlier entry."""
    with exit_on_error():
        if to:
            query = {"dryRun": dry_run} | ({"model": model} if model else {})
            path = f"history/{to}/rollback?{urlencode(query)}"
        elif model:
            path = f"models/{quote(model, safe='')}/rollback?dryRun={dry_run}"
        else:
            raise ConfigError("name a model, or an entry of `sluice history` with --to")
        client = admin_client(config, url, name)
        effects = client.call("POST", path)
        _print_effects(effects, dry_run)
        warn(effects.get("warnings", ()))
        if wait and not dry_run:
            _wait(client, timeout, only=model)


def _objective_priorities(documents: list[Any], file: Path) -> dict[str, int]:
    """Return the priority of each InferenceObjective, and print notes on what is left out."""
    manifests = Manifests([file], read=lambda _: documents)
    priorities = read_objectives(manifests, pool=None)
    if not priorities:
        raise ConfigError(
            f"{file} is neither a Serve config nor InferenceObjectives; try sluice import"
        )
    show_notes(manifests.notes())
    return priorities


def _with_priorities(args: Json, priorities: dict[str, int]) -> Json:
    """Return `args` with these objectives added or given their new priority.

    An existing objective keeps its other settings, which an InferenceObjective cannot give.
    """
    by_name = {str(each["name"]): each for each in args.get("objectives") or ()}
    for name, priority in priorities.items():
        by_name[name] = by_name.get(name, {"name": name}) | {"priority": priority}
    return args | {"objectives": list(by_name.values())}


def _print_effects(effects: Json, dry_run: bool) -> None:
    """Print the settings that differ, the engines that restart, and what is down or has no room."""
    print("\n".join(effects["changes"]) or "No setting differs.")
    verb = "Would restart" if dry_run else "Restarting"
    print(f"{verb}: {', '.join(effects['restarts']) or 'no engine'}")
    for model in effects.get("downtime", ()):
        print(f"{'Would' if dry_run else 'Will'} be down: {model}")
    for shortage in effects["unplaceable"]:
        print(f"Cannot be placed now: {shortage}")


def _wait(client: AdminClient, timeout: float, only: str | None = None) -> None:
    as_admin = replace(client, team_key="")  # a team's view of the status has no rollouts
    for line in follow_rollouts(as_admin, timeout, only):
        print(line, file=sys.stderr, flush=True)


def follow_rollouts(
    client: AdminClient, timeout: float, only: str | None = None, interval: float = POLL_INTERVAL
) -> Iterator[str]:
    """Yield each new line of progress until the rollouts of all models, or of `only`, are complete.

    Raises `AdminError` if a rollout stops, a new replica keeps failing, or time runs out.
    """
    deadline = time.monotonic() + timeout
    shown: list[str] = []
    while time.monotonic() < deadline:
        models = _launched_models(client, only)
        if models is not None:
            lines = [
                line for name, model in models.items() for line in _progress_lines(name, model)
            ]
            yield from (line for line in lines if line not in shown)
            shown = lines
            failures = [each for name, model in models.items() for each in _failures(name, model)]
            if failures:
                raise AdminError(*failures)
            if all(model["rollout"]["state"] == "complete" for model in models.values()):
                return
        time.sleep(interval)
    raise AdminError(f"not settled after {timeout:g} s; the change goes on")


def _launched_models(client: AdminClient, only: str | None) -> dict[str, Json] | None:
    """Return the status of the models that Sluice launches, or None if the app is away for now."""
    try:
        status = client.call("GET", "status")
    except AdminError as error:
        if error.transient:
            return None
        raise
    if status.get("fleet") == "unreachable":
        return None
    return {
        name: model
        for name, model in status["models"].items()
        if "rollout" in model and only in (None, name)
    }


def _progress_lines(name: str, model: Json) -> Iterator[str]:
    for replica in model["replicas"]:
        if replica["state"] not in WORKING_STATES:
            why = replica_note(replica) if replica["state"] != "starting" else ""
            yield f"  {replica['name']} is {replica['state']}" + (f": {why}" if why else "")
    blocked = model["rollout"]["message"] if model["rollout"]["state"] == "progressing" else None
    yield f"{name}: {rollout_summary(model)}" + (f": {blocked}" if blocked else "")


def _failures(name: str, model: Json) -> Iterator[str]:
    """Yield each reason to stop waiting for this model."""
    if model["rollout"]["state"] == "stopped":
        yield f"the rollout of {name} has stopped: {model['rollout']['message']}"
    for replica in model["replicas"]:
        if replica.get("adapterErrors"):
            yield f"{replica['name']} could not load {replica_note(replica)}"
        elif _keeps_failing(replica):
            yield f"it keeps failing: {replica['lastFailure']}"


def _keeps_failing(replica: Json) -> bool:
    """Return whether a replica of the new revision is down and has failed too often.

    An outdated replica does not count: its failures may be what the change is meant to end.
    """
    down = replica["state"] not in WORKING_STATES and not replica["outdated"]
    return down and int(replica["failures"]) > FAILED_STARTS
