"""`sluice usage`."""

import csv
import io
import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from router.usage import database
from router.usage.database import FILE_NAME, LedgerError, reading
from router.usage.report import DEFAULT_GROUPS, UsageQuery
from serving.cli.client import (
    AdminClient,
    AdminError,
    AppName,
    AsJson,
    ConfigFile,
    Url,
    admin_client,
    exit_on_error,
)
from serving.config.file import ConfigError

Json = dict[str, Any]

_HEADINGS = {
    "requests": "Requests",
    "cancelled": "Cancelled",
    "failed": "Failed",
    "refused": "Refused",
    "inputTokens": "Input",
    "cachedTokens": "Cached",
    "outputTokens": "Output",
    "redoneTokens": "Redone",
}

# Where a spreadsheet could begin a formula: in some locales a semicolon starts a cell, quoted or
# not. And before a name that it would turn into a different number.
_NOT_TEXT = re.compile(
    r"""(?:^|(?<=;))(?=[\s"]*[-=+@'\uff1d\uff0b\uff0d\uff20])|^(?=(?:0\d+|\d{16,}|\d+[eE]\d+)$)"""
)


def _when(text: str) -> object:
    return typer.Option(metavar="DATE", help=text)


def usage(
    on: Annotated[
        str | None, _when("One UTC day or month: 2024-03-01, 2024-03, yesterday.")
    ] = None,
    since: Annotated[str | None, _when("The first day or month; or 7d, for a week ago.")] = None,
    until: Annotated[str | None, _when("The last day or month, which is included.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    by: Annotated[
        str, typer.Option(help="A row for each of: day, tenant, model, objective.")
    ] = DEFAULT_GROUPS,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet.")] = False,
    file: Annotated[
        Path | None, typer.Option(help="Read this ledger, in place of asking the app.")
    ] = None,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Show requests and billed tokens by day, tenant and model."""
    asked = {"on": on, "since": since, "until": until, "tenant": tenant, "model": model, "by": by}
    with exit_on_error():
        if as_json and as_csv:
            raise ConfigError("choose one of --json and --csv")
        if file and (config or url or name):
            raise ConfigError(
                "--file names the ledger, so it goes with no --config, --url or --app"
            )
        try:
            query = UsageQuery.parse(asked)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        if file:
            report = _read(file, query)
        else:
            elsewhere = bool(url or (not config and os.environ.get("SLUICE_URL")))
            report = _ask(admin_client(config, url, name), query, elsewhere)
    if report.get("problem"):
        print(f"warning: the ledger is not being written: {report['problem']}", file=sys.stderr)
    if as_json:
        print(json.dumps(report, indent=2))
    elif as_csv:
        sys.stdout.buffer.write(as_spreadsheet(report, query.by))
    else:
        Console(width=None if sys.stdout.isatty() else 500).print(*_render(report, query), sep="\n")


def _ask(client: AdminClient, query: UsageQuery, elsewhere: bool) -> Json:
    """An app that is down has left its file, unless it runs `elsewhere`."""
    try:
        report: Json = client.call("GET", f"usage?{urlencode(query.parameters())}")
        return report
    except AdminError as error:
        file = client.token_file.with_name(FILE_NAME)
        if elsewhere or not error.passing:
            raise
        if not file.exists():
            raise AdminError(*error.problems, f"and there is no ledger at {file}") from None
        print(f"note: {error.problems[0]}; reading {file}", file=sys.stderr)
        return _read(file, query)


def _read(file: Path, query: UsageQuery) -> Json:
    try:
        with reading(file.expanduser()) as db:
            return query.report(database.lines(db, query.selection))
    except LedgerError as error:
        raise ConfigError(f"cannot read the ledger: {error}") from None


def as_spreadsheet(report: Json, by: tuple[str, ...]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*by, *report["total"]])
    for row in report["rows"]:
        names = [_NOT_TEXT.sub("'", row[key]) for key in by]
        writer.writerow([*names, *(row[key] for key in report["total"])])
    # Excel takes a file for UTF-8 only if it has the mark, which trips some programs.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _render(report: Json, query: UsageQuery) -> list[Table | Text]:
    if not report["rows"]:
        return [Text("No request was recorded for that choice.")]
    table, total = Table(box=None, pad_edge=False), report["total"]
    for key in query.by:
        table.add_column(key.capitalize(), overflow="fold", no_wrap=key == "day")
    shown = [key for key in _HEADINGS if total[key] or key in ("inputTokens", "outputTokens")]
    for key in shown:
        table.add_column(_HEADINGS[key], justify="right", overflow="fold")
    for row in [*report["rows"], total | {query.by[0]: "Total"}]:
        names = [Text(row.get(key, "")) for key in query.by]
        table.add_row(*names, *(f"{row[key]:,}" for key in shown))
    table.rows[-1].style = "bold"
    estimated = Text(f"Tokens are an estimate for {total['estimated']:,} of these requests.")
    return [table, estimated] if total["estimated"] else [table]
