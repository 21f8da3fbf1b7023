"""`sluice key`: adds, lists, edits and revokes a running app's keys, or makes one for a file."""

import codecs
import json
import re
import sys
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any
from urllib.parse import urlencode

import typer
from pydantic.alias_generators import to_camel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from router.config.keys import PLAIN_KEY, format_time, hash_of, new_key
from router.usage.dates import parse_period
from serving.cli.client import AppName, AsJson, ConfigFile, Url, admin_client, exit_on_error, warn
from serving.config.file import ConfigError

Json = dict[str, Any]

_FITS_IN_A_HEADER = re.compile(rb"[!-~]+")
_FROM_NOW = re.compile(r"(\d{1,4}) ?(h|hours?|d|days?|w|weeks?)")
_HOURS = {"h": 1, "d": 24, "w": 24 * 7}
_PIPE_WIDTH = 500  # columns, so that a table that is piped on is not folded

TenantName = Annotated[
    str, typer.Argument(metavar="TENANT", help="A tenant that the config lists.")
]
KeyName = Annotated[str, typer.Argument(metavar="NAME", help="Whose key it is, such as alice.")]
FromStdin = Annotated[
    bool, typer.Option("--stdin", help="Take an existing key, read from standard input.")
]
Expires = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN", help="When it stops working: 90d, 12h, 2030-03-01 (UTC) or never."
    ),
]
LimitOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--limit", metavar="NAME=VALUE", help="A limit, such as tokensPerDay=2M. May be repeated."
    ),
]

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def key(context: typer.Context, from_stdin: FromStdin = False, as_json: AsJson = False) -> None:
    """Add, list and revoke API keys. Alone, it prints a new key and its hash for a config."""
    if context.invoked_subcommand:
        if from_stdin or as_json:
            context.fail(f"Put the options after `{context.invoked_subcommand}`.")
        return
    if from_stdin:
        with exit_on_error():
            shown = {"hash": hash_of(_read_key())}
    else:
        made = new_key()
        shown = {"key": made, "hash": hash_of(made.encode())}
    if as_json:
        print(json.dumps(shown, indent=2))
        return
    print("\n".join(f"{name}: {value}" for name, value in shown.items()))
    if not from_stdin:
        print(
            "Give the key to its user; it is stored nowhere. Add the hash to a tenant's `keys`, "
            "then run `sluice apply`. `sluice key add` does both on a running app.",
            file=sys.stderr,
        )


@commands.command()
def add(
    tenant: TenantName,
    key_name: KeyName,
    expires: Expires = None,
    limits: LimitOptions = None,
    from_stdin: FromStdin = False,
    force: Annotated[
        bool, typer.Option("--force", help="Go on even if recent callers would be locked out.")
    ] = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Make a key that works at once, and print it."""
    with exit_on_error():
        fields = _terms(expires, limits) | ({"hash": hash_of(_read_key())} if from_stdin else {})
        path = f"{_path(tenant, key_name)}&force={force}"
        added = admin_client(config, url, name).call("POST", path, fields)
    if as_json:
        print(json.dumps(added, indent=2))
    elif from_stdin:
        print(f"Added {_summary(added)}.")
    else:
        print(added["key"], flush=True)
        print(f"Added {_summary(added)}. It cannot be shown again.", file=sys.stderr)
    warn(added["warnings"])


@commands.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="Only this tenant's keys.")] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Show each key's name, expiry, limits and last use."""
    with exit_on_error():
        query = "" if tenant is None else f"?{urlencode({'tenant': tenant})}"
        reply = admin_client(config, url, name).call("GET", f"keys{query}")
    if as_json:
        print(json.dumps(reply, indent=2))
    elif reply["keys"]:
        Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(_as_table(reply["keys"]))
    else:
        print("There are no keys. `sluice key add TENANT NAME` makes one.")
    warn(reply["warnings"])


@commands.command()
def edit(
    tenant: TenantName,
    key_name: KeyName,
    expires: Expires = None,
    limits: LimitOptions = None,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """Change a key's expiry or limits. A limit of `none` removes it."""
    with exit_on_error():
        client = admin_client(config, url, name)
        edited = client.call("PATCH", _path(tenant, key_name), _terms(expires, limits))
    print(f"Changed {_summary(edited)}.")
    warn(edited["warnings"])


@commands.command()
def revoke(
    tenant: TenantName,
    key_name: KeyName,
    config: ConfigFile = None,
    url: Url = None,
    name: AppName = None,
) -> None:
    """End a key at once. Requests that are open finish."""
    with exit_on_error():
        revoked = admin_client(config, url, name).call("DELETE", _path(tenant, key_name))
    print(f"Revoked the key {revoked['name']} of {revoked['tenant']}.")
    warn(revoked["warnings"])


def _path(tenant: str, key_name: str) -> str:
    if PLAIN_KEY.search(f"{tenant} {key_name}"):  # a URL may be logged
        raise ConfigError("give the key's name or its hash, which `sluice key --stdin` prints")
    return f"keys?{urlencode({'tenant': tenant, 'name': key_name})}"


def _read_key() -> bytes:
    given = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8).strip()
    if not _FITS_IN_A_HEADER.fullmatch(given):
        raise ConfigError("expected one key, in printable ASCII with no spaces")
    return given


def _terms(expires: str | None, limits: list[str] | None) -> Json:
    """Return those of a key's fields that the options give. The app checks the limits."""
    fields: Json = {} if expires is None else {"expires": _parse_expiry(expires)}
    for limit in limits or ():
        name, equals, value = (part.strip() for part in limit.partition("="))
        if not equals:
            raise ConfigError(f"--limit {limit!r} should be NAME=VALUE, such as tokensPerDay=2M")
        fields.setdefault("limits", {})[to_camel(name.replace("-", "_"))] = value
    return fields


def _parse_expiry(text: str) -> str | None:
    text, now = text.strip().lower(), datetime.now(UTC)
    if text in ("never", "none"):
        return None
    if span := _FROM_NOW.fullmatch(text):
        return format_time(now + timedelta(hours=int(span[1]) * _HOURS[span[2][0]]))
    try:
        return format_time(parse_period(text, now).start)
    except ValueError:
        raise ConfigError(
            f"--expires {text!r} should be like 90d, 12h, 2030-03-01, 2030-03-01T17:00 or never"
        ) from None


def _summary(key: Json) -> str:
    summary = f"the key {key['name']} of {key['tenant']}"
    if key["limits"]:
        summary += f", with {_limits(key)}"
    return summary + (f", until {_time(key['expires'])} UTC" if key["expires"] else "")


def _as_table(keys: list[Json]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("Tenant", "Name", "State", "From", "Last use (UTC)", "Expires", "Limits"):
        table.add_column(heading, overflow="fold")
    for key in keys:
        cells = [key[field] for field in ("tenant", "name", "state", "source")]
        cells += [_time(key["lastUsed"]), _time(key["expires"]), _limits(key) or "-"]
        table.add_row(*map(Text, cells))
    return table


def _time(written: str | None) -> str:
    return f"{datetime.fromisoformat(written):%Y-%m-%d %H:%M}" if written else "-"


def _limits(key: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in key["limits"].items())
