"""`sluice ui`: opens the live page."""

import webbrowser
from typing import Annotated
from urllib.parse import quote

import typer

from router.api.token import find_token
from serving.cli.client import AdminClient
from serving.cli.options import AppName, ConfigFile, Url, admin_client, exit_on_error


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
