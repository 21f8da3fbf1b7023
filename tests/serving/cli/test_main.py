import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from rich.console import Console
from typer.testing import CliRunner

from serving.cli.client import AdminError
from serving.cli.main import app
from serving.cli.terminal import follow, render_status
from tests.e2e.harness import free_port, run

EXAMPLE = Path(__file__).parents[3] / "configs/app.yaml"


def sluice(*argv):
    return CliRunner().invoke(app, [str(word) for word in argv], catch_exceptions=False)


def test_check_prints_the_effective_config():
    done = sluice("check", EXAMPLE)
    shown = yaml.safe_load(done.stdout)

    assert done.exit_code == 0
    assert shown["flowControl"]["defaultRequestTTL"] == "60s"
    assert shown == json.loads(sluice("check", EXAMPLE, "--json").stdout)


def test_check_lists_every_error_and_exits_with_1(tmp_path):
    text = EXAMPLE.read_text().replace("ttft: 1s", "ttft: 0").replace("engineArgs", "engineargs")
    (tmp_path / "bad.yaml").write_text(text)
    done = sluice("check", tmp_path / "bad.yaml")

    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr.splitlines() == [
        "error: models[0].roles[0].engineargs: unknown key; did you mean 'engineArgs'?",
        "error: objectives[0].ttft: 0 is not allowed here; for no limit, write none",
    ]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["check", "missing.yaml"], "cannot read missing.yaml"),
        (["status", "--url", f"http://127.0.0.1:{free_port()}"], "cannot reach Sluice"),
        (["status", "--url", "nonsense"], "cannot reach Sluice"),
    ],
)
def test_what_is_not_there_is_a_plain_error(argv, words):
    done = sluice(*argv)
    assert done.exit_code == 1
    assert words in done.stderr


def test_check_imports_no_ray():
    script = (
        "import sys; from serving.cli.main import app;"
        f"app(['check', {str(EXAMPLE)!r}], standalone_mode=False); sys.exit('ray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_a_tenants_name_stays_text_in_the_table():
    load = {"queued": 1, "inFlight": 0}
    model = load | {"replicas": [], "bands": [load | {"priority": 0, "tenants": {"[/b]x": load}}]}
    console = Console(width=120, record=True)
    console.print(*render_status({"dataPath": "proxy", "models": {"[red]m": model}}))
    text = console.export_text()
    assert "[/b]x 1+0" in text and "[red]m" in text


def test_the_token_goes_to_the_files_app_and_never_to_a_proxy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        address = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        port = free_port()
        (tmp_path / "app.yaml").write_text(EXAMPLE.read_text().replace("8000", str(port)))
        env = os.environ | {"http_proxy": address, "no_proxy": "", "SLUICE_URL": address}
        done = run("sluice", "apply", tmp_path / "app.yaml", env=env, timeout=60)
    assert f"cannot reach Sluice at http://127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize(("outdated", "fails"), [(True, False), (False, True)])
def test_waiting_gives_up_only_on_the_new_revisions_failures(outdated, fails):
    def status(progress, **replica):
        rollout = {"state": progress, "revision": "r", "message": None}
        groups = {"ready": 0, "wanted": 1}
        replicas = [{"name": "x", "outdated": outdated, "failures": 9, **replica}]
        return {"models": {"chat": {"rollout": rollout, "groups": groups, "replicas": replicas}}}

    replies = [
        status("progressing", state="failed", lastFailure="OOM"),
        status("complete", state="ready"),
    ]
    client = SimpleNamespace(call=lambda *request: replies.pop(0))
    with pytest.raises(AdminError) if fails else contextlib.nullcontext():
        assert "complete" in list(follow(client, timeout=60))[-1]
