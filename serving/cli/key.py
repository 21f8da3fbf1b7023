"""`sluice key`."""

import codecs
import json
import re
import sys
from typing import Annotated

import typer

from router.access.keys import hash_of, new_key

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
