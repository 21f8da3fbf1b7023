"""Calls the admin routes of a running app."""

import contextlib
import json
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from router.config.admin_token import VARIABLE, find_token, token_path
from serving.config.file import AppFile, ConfigError, read_app
from serving.config.root import DEFAULT_STATE_DIR

DEFAULT_URL = "http://127.0.0.1:8000"
TIMEOUT = 90

# The token can run commands, so it is not for whatever `http_proxy` names.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class AdminError(Exception):
    def __init__(self, *problems: str, passing: bool = False) -> None:
        self.problems = problems
        self.passing = passing  # the app may only be restarting


@dataclass(frozen=True)
class AdminClient:
    url: str
    token_file: Path

    @classmethod
    def find(cls, file: AppFile | None, url: str | None, app: str | None) -> Self:
        if file:
            return cls(url or file.url, token_path(file.config.state_dir, file.name))
        url = url or os.environ.get("SLUICE_URL") or DEFAULT_URL
        return cls(url, token_path(DEFAULT_STATE_DIR, app or "sluice"))

    def call(self, method: str, path: str, body: object = None) -> Any:
        return self.exchange(method, path, body)[0]

    def exchange(
        self, method: str, path: str, body: object = None, if_match: str = "*"
    ) -> tuple[Any, str]:
        """The reply, and its ETag."""
        try:
            request = urllib.request.Request(
                f"{self.url.rstrip('/')}/admin/{path}",
                data=None if body is None else json.dumps(body).encode(),
                headers={
                    "authorization": f"Bearer {find_token(self.token_file)}",
                    "if-match": if_match,
                },
                method=method,
            )
            with _DIRECT.open(request, timeout=TIMEOUT) as response:
                return json.load(response), response.headers.get("etag", "*")
        except urllib.error.HTTPError as error:
            raise AdminError(*self._explain(error), passing=error.code >= 500) from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise AdminError(f"cannot reach Sluice at {self.url}: {cause}", passing=True) from None

    def _explain(self, error: urllib.error.HTTPError) -> list[str]:
        if error.code == 401:
            return [
                f"the admin token was refused: set {VARIABLE}, or give --config so that it is read "
                f"from the app's stateDir (tried {self.token_file})"
            ]
        text = error.read().decode(errors="replace")
        try:
            details = json.loads(text)["error"]
            return list(details.get("problems") or [details["message"]])
        except (ValueError, KeyError, TypeError):
            return [f"{self.url} answered {error.code}: {text[:200]}"]


# MERGED options:
# MERGED What the commands that talk to an app have in common.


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
