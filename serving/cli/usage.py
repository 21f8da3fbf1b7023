"""`sluice usage`: shows what the usage ledger has billed, as a table, as JSON or as CSV."""

import csv
import io
import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from router.flow.config import format_money, to_nanos
from router.usage.database import FILE_NAME, LedgerError, reading
from router.usage.report import DEFAULT_GROUPS, ReportTooLong, UsageQuery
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

_PIPE_WIDTH = 500  # columns, so that a table that is piped on is not folded
_HEADINGS = {
    "requests": "Requests",
    "cancelled": "Cancelled",
    "failed": "Failed",
    "refused": "Refused",
    "inputTokens": "Input",
    "cachedTokens": "Cached",
    "outputTokens": "Output",
    "redoneTokens": "Redone",
    "cost": "Cost",
    "gpuHours": "GPU-hours",
}

# The places in a name that need a ' to keep a spreadsheet from changing it. One is wherever a
# formula could begin: at the start, or after a semicolon, which in some locales starts a cell even
# inside quotes. The other is before a name that would become a different number, such as 007.
_NEEDS_QUOTE = re.compile(
    r"""(?:^|(?<=;))(?=[\s"]*[-=+@'\uff1d\uff0b\uff0d\uff20])|^(?=(?:0\d+|\d{16,}|\d+[eE]\d+)$)"""
)


def _date_option(text: str) -> object:
    return typer.Option(metavar="DATE", help=text)


def usage(
    on: Annotated[
        str | None, _date_option("One UTC day or month: 2024-03-01, 2024-03, yesterday.")
    ] = None,
    since: Annotated[
        str | None, _date_option("The first day or month; or 7d, for a week ago.")
    ] = None,
    until: Annotated[str | None, _date_option("The last day or month, which is included.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    key: Annotated[str | None, typer.Option(help="Only the keys of this name.")] = None,
    by: Annotated[
        str, typer.Option(help="A row for each of: month, day, tenant, key, model, objective.")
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
    """Show requests, tokens, cost and GPU-hours by day, tenant and model."""
    asked = {"on": on, "since": since, "until": until, "by": by}
    asked |= {"tenant": tenant, "model": model, "key": key}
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
            report = _read_file(file, query)
        else:
            is_remote = bool(url or (not config and os.environ.get("SLUICE_URL")))
            report = _ask_app(admin_client(config, url, name), query, is_remote)
    if report.get("problem"):
        print(f"warning: the ledger is not being written: {report['problem']}", file=sys.stderr)
    if as_json:
        print(json.dumps(report, indent=2))
    elif as_csv:
        sys.stdout.buffer.write(_as_csv(report, query.by))
    else:
        console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
        console.print(*_as_table(report, query), sep="\n")


def _ask_app(client: AdminClient, query: UsageQuery, is_remote: bool) -> Json:
    """Ask the app for the report. If a local app is down, read the ledger that it left."""
    try:
        report: Json = client.call("GET", f"usage?{urlencode(query.parameters())}")
        return report
    except AdminError as error:
        file = client.token_file.with_name(FILE_NAME)
        if is_remote or client.team_key or not error.transient:
            raise
        if not file.exists():
            raise AdminError(*error.problems, f"and there is no ledger at {file}") from None
        print(f"note: {error.problems[0]}; reading {file}", file=sys.stderr)
        return _read_file(file, query)


def _read_file(file: Path, query: UsageQuery) -> Json:
    try:
        with reading(file.expanduser()) as db:
            db.execute("BEGIN")
            return {name: msgspec.json.decode(part) for name, part in query.report(db).items()}
    except ReportTooLong as error:
        raise ConfigError(str(error)) from None
    except LedgerError as error:
        raise ConfigError(f"cannot read the ledger: {error}") from None


class _Decimals(float):
    """A number that CSV leaves unquoted, and writes with no exponent."""

    def __str__(self) -> str:
        return format_money(to_nanos(float(self)))


def _as_csv(report: Json, by: tuple[str, ...]) -> bytes:
    """Return the report's rows as CSV in which a spreadsheet takes every name for text."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*by, *report["total"]])
    for row in report["rows"]:
        names = [_NEEDS_QUOTE.sub("'", row[key]) for key in by]
        figures = (row[key] for key in report["total"])
        writer.writerow([*names, *(_Decimals(f) if isinstance(f, float) else f for f in figures)])
    # Excel reads UTF-8 only after a BOM. That trips some programs, so plain ASCII gets none.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _as_table(report: Json, query: UsageQuery) -> list[Table | Text]:
    """Lay the report out for a terminal. A column of zeros is left out, unless it is billed."""
    if not report["rows"]:
        return [Text("No request was recorded for that choice.")]
    table = Table(box=None, pad_edge=False)
    total = report["total"]
    for key in query.by:
        table.add_column(key.capitalize(), overflow="fold", no_wrap=key in ("day", "month"))
    shown = [key for key in _HEADINGS if total.get(key) or key in ("inputTokens", "outputTokens")]
    for key in shown:
        table.add_column(_HEADINGS[key], justify="right", overflow="fold")
    rows = [*report["rows"], total | {query.by[0]: "Total"}]
    # Costs show in full, so that they add up to the total and agree with a budget.
    costs = (format_money(to_nanos(row.get("cost", 0))) for row in rows)
    decimals = {"cost": max(len(cost.partition(".")[2]) for cost in costs), "gpuHours": 3}
    for row in rows:
        names = [Text(row.get(key, "")) for key in query.by]
        table.add_row(*names, *(f"{row[key]:,.{decimals.get(key, 0)}f}" for key in shown))
    table.rows[-1].style = "bold"
    estimated = Text(f"Tokens are an estimate for {total['estimated']:,} of these requests.")
    return [table, estimated] if total["estimated"] else [table]
