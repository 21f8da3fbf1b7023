"""What the commands share: the client of an app's admin routes, its options, and error output."""

import contextlib
import http.client
import json
import os
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from router.config.admin_token import READ_TOKEN_VARIABLE, TOKEN_VARIABLE, find_token, token_path
from router.config.keys import TEAM_VIEWS
from router.config.state_files import StateError
from serving.config.file import AppFile, ConfigError, read_app
from serving.config.root import DEFAULT_STATE_DIR

DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "SLUICE_API_KEY"
TIMEOUT = 90  # seconds to wait for a reply

# The admin token can run commands on the cluster, so it is never sent through `http_proxy`.
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", "-c", help="Find the app's address and admin token from this config file."
    ),
]
Url = Annotated[
    str | None, typer.Option(help="Reach the app at this address, including its route prefix.")
]
AppName = Annotated[str | None, typer.Option("--app", help="Choose the Serve application by name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class AdminError(Exception):
    """A command on a running app failed, with one line for the user about each problem."""

    def __init__(self, *problems: str, transient: bool = False) -> None:
        self.problems = problems
        self.transient = transient  # trying again may work, as the app may be restarting


@dataclass(frozen=True)
class AdminClient:
    """Calls the admin routes of a running app, or with a team's key that team's view of them."""

    url: str
    token_file: Path
    timeout: float = TIMEOUT
    team_key: str = field(default="", repr=False)

    @classmethod
    def find(cls, file: AppFile | None, url: str | None, app: str | None) -> Self:
        """Return a client for the app in `file`, or else the default one. `url` overrides both."""
        if file:
            return cls(url or file.url, token_path(file.config.state_dir, file.name))
        url = url or os.environ.get("SLUICE_URL") or DEFAULT_URL
        return cls(url, token_path(DEFAULT_STATE_DIR, app or "sluice"))

    def credential(self, path: str) -> tuple[str, str]:
        """Return the prefix under which to ask for `path`, and the token or key to send.

        A view gets the weakest one given, so that a link to the page holds no more than was meant.
        """
        is_view = re.split("[/?]", path)[0] in TEAM_VIEWS
        if is_view and self.team_key:
            return "v1", self.team_key
        read_only = os.environ.get(READ_TOKEN_VARIABLE, "").strip()
        if is_view and read_only:
            return "admin", read_only
        return "admin", find_token(self.token_file) or read_only

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Send a request to `/admin/<path>`, and return the JSON of the reply."""
        return self.exchange(method, path, body)[0]

    def exchange(
        self, method: str, path: str, body: object = None, if_match: str = "*"
    ) -> tuple[Any, str]:
        """Do as `call` does, with an `If-Match` header, and return the reply's ETag as well."""
        try:
            prefix, secret = self.credential(path)
            if not (secret.isascii() and secret.isprintable()):  # http's error would show it
                raise AdminError("the token or key has a character that no header can carry")
            request = urllib.request.Request(
                f"{self.url.rstrip('/')}/{prefix}/{path}",
                data=None if body is None else json.dumps(body).encode(),
                headers={"authorization": f"Bearer {secret}", "if-match": if_match},
                method=method,
            )
            with NO_PROXY.open(request, timeout=self.timeout) as response:
                return json.load(response), response.headers.get("etag", "*")
        except urllib.error.HTTPError as error:
            problems = self._problems(error, as_admin=prefix == "admin")
            raise AdminError(*problems, transient=error.code >= 500) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise AdminError(
                f"cannot reach Sluice at {self.url}: {cause}", transient=True
            ) from None

    def _problems(self, error: urllib.error.HTTPError, as_admin: bool) -> list[str]:
        """Return what to tell the user about an error reply."""
        if error.code == 401 and as_admin:
            return [
                f"the admin token was refused: set {TOKEN_VARIABLE}, or give --config so that it "
                f"is read from the app's stateDir (tried {self.token_file}). With a team's key in "
                f"{KEY_VARIABLE}, the commands that show a team its own need none"
            ]
        text = error.read().decode(errors="replace")
        try:
            details = json.loads(text)["error"]
            return list(details.get("problems") or [details["message"]])
        except (ValueError, KeyError, TypeError):
            return [f"{self.url} answered {error.code}: {text[:200]}"]


def admin_client(config: Path | None, url: str | None, name: str | None) -> AdminClient:
    """Return a client for the app that `--config`, `--url` and `--app` point to.

    A team's key in the environment wins over the admin token's file, but not over its variable.
    """
    client = AdminClient.find(read_app(config, name) if config else None, url, name)
    if os.environ.get(TOKEN_VARIABLE, "").strip():
        return client
    return replace(client, team_key=os.environ.get(KEY_VARIABLE, "").strip())


def printable(line: str) -> str:
    """Return a line in which nobody's text can pass for another line, or command the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.rstrip())


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"WARNING: {warning}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an error that the user can mend into `error:` lines and exit status 1."""
    try:
        yield
    except (ConfigError, AdminError, StateError) as error:
        for problem in [error] if isinstance(error, StateError) else error.problems:
            print(f"error: {problem}", file=sys.stderr)
        raise typer.Exit(1) from None
