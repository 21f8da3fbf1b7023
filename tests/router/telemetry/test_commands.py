"""`sluice ui` and `sluice status`, against a real router."""

import asyncio
import re
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from router.config.admin_token import TOKEN_VARIABLE
from serving.cli.client import AdminClient, AdminError
from serving.cli.main import app
from serving.cli.terminal import watch
from tests.router.flow.harness import ref
from tests.router.rig import TOKEN, ScaledClock, model, until
from tests.router.scripted import hang, report_line, stream


@pytest.fixture
def sluice(rig, monkeypatch):
    rig.set_timings(history_step=0.02)
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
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
    monkeypatch.setenv(TOKEN_VARIABLE, "wrong")
    assert "token was refused" in (await sluice("ui")).stderr
    assert opened == [link]


async def test_status_shows_each_scheduler_plugin_and_warns_of_a_fault(rig, sluice):
    engines = on, _, failed = [await rig.scripted() for _ in range(3)]
    on.reports = stream(report_line(), hang)
    failed.reports = stream(report_line(fault="KeyError: 7"), hang)
    await rig.start(*engines)
    states = ["on", "off", "failed"]
    await until(lambda: [rig.router.engines.plugin(each.name).state for each in engines] == states)
    done = await sluice("status")
    assert [line.split()[-1] for line in done.stdout.splitlines()[-4:]] == ["Note", *states]
    assert "The scheduler plugin of e2 has failed: KeyError: 7" in done.stderr
    assert [await rig.metric("scheduler_plugins", state=state) for state in states] == [1, 1, 1]


async def test_status_and_explain_show_a_session_and_its_cache_hits(rig, sluice):
    rig.clock = ScaledClock(0.001)  # so that the session's pauses are short, and it stays held
    rig.set_timings(history_step=60)
    await rig.start(await rig.simulated(), chat=model(saturationController=ref("token-budget")))
    for turn in range(1, 5):
        headers = {"x-request-id": f"turn-{turn}", "x-sluice-session": "mine"}
        await rig.complete("word " * (5000 + 100 * turn), headers, max_tokens=1, stream=True)
    await rig.at_rest()
    status = (await sluice("status")).stdout
    assert "Sessions: 1 held (6," in status
    assert re.search(r"Cache hits: 7\d% of recent input", status)
    explanation = (await sluice("explain", "turn-4")).stdout
    assert "It was turn 4 of its session." in explanation
    assert "Tokens: 6750 in (6624 cached), 1 out." in explanation


async def test_watch_shows_who_waits_and_keeps_trying_while_the_app_is_away(
    rig, sluice, tmp_path, capsys
):
    await rig.start(await rig.simulated(speed=0.1), chat=model(limit=1))
    for _ in range(3):
        await rig.begin(headers={"x-sluice-tenant": "[red]x"}, max_tokens=50_000)
    before = len(points := rig.router.history.models["chat"].points)
    await until(lambda: len(points) > before or len(points) == rig.timings.history_points)
    real = AdminClient(rig.url, tmp_path / "unused")
    script = iter([AdminError("it is away", transient=True), None, None, AdminError("refused")])

    def call(*arguments):
        if error := next(script):
            raise error
        return real.call(*arguments)

    with pytest.raises(AdminError, match="refused"):
        await asyncio.to_thread(watch, SimpleNamespace(url=rig.url, call=call), interval=0)
    shown = capsys.readouterr().out

    assert "it is away. Trying again." in shown
    assert "chat: 2 requests waiting: every slot is taken." in shown
    row = next(line.split() for line in shown.splitlines() if line.startswith("  [red]x"))
    assert (row[3:5], row[-1]) == (["1", "2"], "Slots")


async def test_watch_exits_with_1_if_the_token_is_rejected(rig, sluice, monkeypatch):
    await rig.start()
    monkeypatch.setenv(TOKEN_VARIABLE, "wrong")
    done = await sluice("status", "--watch")
    assert done.exit_code == 1
    assert done.stderr.startswith("error: the admin token was refused")
