"""The tables of `sluice status`. `--watch` is tested in tests/router/telemetry/test_commands.py."""

from rich.console import Console

from serving.cli.terminal import plain, render_status


def test_a_tenants_name_stays_text_in_the_table():
    load = {"queued": 1, "inFlight": 0}
    model = load | {"replicas": [], "bands": [load | {"priority": 0, "tenants": {"[/b]x": load}}]}
    console = Console(width=120, record=True)
    console.print(*render_status({"dataPath": "proxy", "models": {"[red]m": model}}))
    text = console.export_text()
    assert "[/b]x 1+0" in text and "[red]m" in text


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    with (console := Console(force_terminal=True)).capture() as shown:
        console.print(plain("a\x1b[2J\x9bé"))
    assert shown.get() == "a?[2J?é\n"
