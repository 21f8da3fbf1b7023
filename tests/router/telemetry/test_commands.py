"""`sluice ui` and `sluice status --watch`, against a real router."""

import asyncio
from urllib.parse import quote

import pytest
from rich.console import Console
from typer.testing import CliRunner

from router.config.admin_token import VARIABLE
from router.telemetry import history
from serving.cli import terminal
from serving.cli.client import AdminClient, AdminError
from serving.cli.main import app
from serving.cli.terminal import plain
from tests.router.rig import TOKEN, model, until


@pytest.fixture
def sluice(rig, monkeypatch):
    monkeypatch.setattr(history, "STEP", 0.02)
    monkeypatch.setenv(VARIABLE, TOKEN)
    return lambda *argv: asyncio.to_thread(
        CliRunner().invoke, app, [*argv, "--url", rig.url], catch_exceptions=False
    )


async def test_ui_gives_the_token_to_the_browser_and_prints_it_only_if_asked(
    rig, sluice, monkeypatch
):
    await rig.start()
    opened, link = [], f"{rig.url}/ui#token={quote(TOKEN)}"
    monkeypatch.setattr("webbrowser.open", lambda link: opened.append(link) or True)
    assert (await sluice("ui")).output == f"Opened {rig.url}/ui\n"
    assert (await sluice("ui", "--print")).output == f"{link}\n"
    monkeypatch.setenv(VARIABLE, "wrong")
    assert "token was refused" in (await sluice("ui")).stderr
    assert opened == [link]


async def test_watch_shows_who_waits_and_outlasts_the_app_but_not_a_refused_token(
    rig, sluice, monkeypatch
):
    await rig.start(await rig.simulated(speed=0.1), chat=model(limit=1))
    for _ in range(3):
        await rig.begin(headers={"x-sluice-tenant": "[red]x"}, max_tokens=50_000)
    before = len(points := rig.router.history.models["chat"].points)
    await until(lambda: len(points) > before or len(points) == history.POINTS)
    real = AdminClient.call
    script = iter([AdminError("it is away", passing=True), None, None, AdminError("refused")])

    def call(*arguments):
        if error := next(script):
            raise error
        return real(*arguments)

    monkeypatch.setattr(AdminClient, "call", call)
    monkeypatch.setattr(terminal, "INTERVAL", 0)
    done = await sluice("status", "--watch")

    assert "it is away. Trying again." in done.stdout
    assert "chat: 2 requests waiting: every slot is taken." in done.stdout
    row = next(line.split() for line in done.stdout.splitlines() if line.startswith("  [red]x"))
    assert (row[3:5], row[-1]) == (["1", "2"], "Slots")
    assert (done.exit_code, done.stderr) == (1, "error: refused\n")


def test_a_name_cannot_steer_the_terminal():
    with (console := Console(force_terminal=True)).capture() as shown:
        console.print(plain("a\x1b[2J\x9bé"))
    assert shown.get() == "a?[2J?é\n"
