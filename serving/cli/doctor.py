"""`sluice doctor`: checks a machine or a cluster, and says what to do about each fault."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from policies.settings import parse_duration
from router.config.state_files import StateError
from serving.cli.check import shadowing_warnings, start_warnings
from serving.cli.client import AdminClient, AdminError, AppName, AsJson, Url, exit_on_error
from serving.cli.smoke import SmokeTest
from serving.cli.terminal import plain
from serving.config.file import AppFile, ConfigError, read_app
from serving.doctor.findings import Finding, fault, ok, warning
from serving.doctor.machine import SLUICE, installed

DEFAULT_FILE = Path("app.yaml")

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}

Section = tuple[str, Iterable[Finding]]


def doctor(
    file: Annotated[
        Path | None, typer.Argument(help="The config to check for; app.yaml, if that is here.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Check every node of this Ray cluster, or of `auto`.")
    ] = None,
    smoke: Annotated[
        bool,
        typer.Option("--smoke", help="Send a request to each model, adapter and split pair too."),
    ] = False,
    timeout: Annotated[
        float,
        typer.Option(parser=parse_duration, metavar="DURATION", help="Wait this long for each."),
    ] = 900,
    url: Url = None,
    name: AppName = None,
    as_json: AsJson = False,
) -> None:
    """Check GPUs, versions, ports, disks and model access, and say what to do about each fault."""
    if not file and DEFAULT_FILE.exists():
        file = DEFAULT_FILE
    console = Console(quiet=as_json, soft_wrap=True)
    found = []
    with exit_on_error():
        app = read_app(file, name) if file else None
        admin = AdminClient.find(app, url, name)
        for where, findings in _sections(app, admin, address, timeout if smoke else None):
            for index, finding in enumerate(findings):
                if not index:
                    console.print(plain(where, "bold"))
                _print(console, finding)
                found.append({"where": where, **asdict(finding)})
    counts = Counter(finding["level"] for finding in found)
    if as_json:
        print(json.dumps({"findings": found}, indent=2, ensure_ascii=False))
    if not app:
        console.print("\nGive a config file to check its models, GPUs and port too.")
    console.print(plain(f"\nFaults: {counts['fault']}. Warnings: {counts['warning']}."))
    raise typer.Exit(1 if counts["fault"] else 0)


def _sections(
    app: AppFile | None, admin: AdminClient, address: str | None, smoke_timeout: float | None
) -> Iterator[Section]:
    # These import the Hub's client and Ray, which would make every other command slow to start.
    from serving.doctor.node import Task, check_this_machine

    if app:
        yield "The config", _check_config(app)
    task = Task(app, installed(SLUICE), running=bool(app) and _is_running(admin))
    if address and address != "local":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        from serving.doctor.cluster import check_cluster

        yield from check_cluster(task, address)
    else:
        yield "This machine", check_this_machine(task)
    if smoke_timeout is not None:
        yield f"The app at {admin.url}", _smoke(admin, smoke_timeout)


def _check_config(app: AppFile) -> Iterator[Finding]:
    try:
        warnings = [*start_warnings(app), *shadowing_warnings()]
    except (ConfigError, StateError) as error:
        yield fault("config", str(error), "The app does not start until this is mended.")
        return
    yield ok("config", "it is valid")
    for text in warnings:
        yield warning("config", text, "Check that this is what you intend.")


def _is_running(admin: AdminClient) -> bool:
    try:
        replace(admin, timeout=5).call("GET", "overview?since=inf")
    except AdminError:
        return False
    return True


def _smoke(admin: AdminClient, timeout: float) -> Iterator[Finding]:
    try:
        yield from SmokeTest(admin, None if timeout == math.inf else timeout).run()
    except AdminError as error:
        remedy = "Start the app with `sluice serve`, or give its address with --url."
        yield fault("smoke", "; ".join(error.problems), remedy)


def _print(console: Console, finding: Finding) -> None:
    level = plain(f"  {finding.level:<8}", _STYLES[finding.level])
    console.print(level + plain(f"{finding.check:<11}{finding.text}"))
    if finding.remedy:
        console.print(plain(f"{'':<21}{finding.remedy}"))
