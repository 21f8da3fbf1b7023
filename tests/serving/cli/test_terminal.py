"""The tables of `sluice status`. `--watch` is tested in tests/router/telemetry/test_commands.py."""

from rich.console import Console

from router.jobs import JobSummary
from router.telemetry.status import describe_jobs
from serving.cli.terminal import plain, render_status


def test_a_tenants_name_stays_text_in_the_table():
    load = {"queued": 1, "inFlight": 0}
    model = load | {"replicas": [], "bands": [load | {"priority": 0, "tenants": {"[/b]x": load}}]}
    console = Console(width=120, record=True)
    console.print(*render_status({"dataPath": "proxy", "models": {"[red]m": model}}))
    text = console.export_text()
    assert "[/b]x 1+0" in text and "[red]m" in text


def lines_of(reply, **options):
    console = Console(width=80, record=True)
    console.print(*render_status(reply, **options), sep="\n")
    return [" ".join(line.split()) for line in console.export_text().splitlines() if line.strip()]


def idle(name, state="ready", **fields):
    replica = {"name": f"{name}-0", "state": state} | fields
    return {name: {"queued": 0, "inFlight": 0, "bands": [], "replicas": [replica]}}


def test_an_idle_model_has_one_line_unless_something_is_wrong_or_all_is_asked_for():
    reply = {"dataPath": "proxy", "models": idle("a") | idle("b", "asleep")}
    assert lines_of(reply)[1:] == ["a: idle; 1 ready", "b: idle; 1 asleep"]
    assert "a-0 ready" in lines_of(reply, every=True)
    reply["models"] = idle("a", "failed", lastFailure="out of memory")
    assert "a-0 failed out of memory" in lines_of(reply)


def test_gpus_that_models_share_are_listed_once_with_who_holds_them():
    shared = {"gpus": 2, "node": "0123456789ab", "sharedGpus": "s"}
    models = idle("a", **shared) | idle("b", "asleep", **shared) | idle("cpu", gpus=0, node="f")
    models |= idle("c", "starting", gpus=0.5, node="f") | idle("unplaced", "pending", gpus=1)
    assert lines_of({"dataPath": "proxy", "models": models})[-3:] == [
        "Node GPUs Held by Asleep on them",
        "01234567 2 a-0 b-0",
        "f 0.5 c-0 (starting)",
    ]


def test_a_teams_status_shows_how_its_batches_stand():
    job = JobSummary("batch_1", "a", None, "chat", "in_progress", 2000, 900, 3, 0, 1, 75.0)
    lines = lines_of({"tenant": "a", "batches": describe_jobs([job], "a")})
    progress = "in_progress, 903 of 2,000 lines on chat, 3 failed, 0:01:15 left"
    assert " ".join(lines).endswith(f"batch_1 a {progress}")


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    with (console := Console(force_terminal=True)).capture() as shown:
        console.print(plain("a\x1b[2J\x9bé"))
    assert shown.get() == "a?[2J?é\n"
