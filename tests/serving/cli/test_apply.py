"""`sluice apply`, and its `--wait`."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import yaml

from router.config.admin_token import TOKEN_VARIABLE
from serving.cli.apply import follow_rollouts
from serving.cli.client import AdminError
from tests.serving.cli.commands import EXAMPLE, sluice, sluice_on_pipe
from tests.serving.importing.importer import resource

OBJECTIVE = b"{kind: InferenceObjective, metadata: {name: a}, spec: {priority: 7}}"


class ConfigRoute(BaseHTTPRequestHandler):
    """Answers a GET with the server's `live_args`, and records each PUT in its `puts`."""

    def do_GET(self):
        self.reply(self.server.live_args)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.puts.append((json.loads(body), self.headers["if-match"]))
        self.reply({"changes": [], "restarts": [], "unplaceable": []})

    def reply(self, body):
        self.send_response(200)
        self.send_header("etag", "v1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def admin(monkeypatch):
    """A stand-in for a running app's admin routes."""
    monkeypatch.setenv(TOKEN_VARIABLE, "token")
    with HTTPServer(("127.0.0.1", 0), ConfigRoute) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.live_args = {"models": []}
        server.puts = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("kind", "priority"), [("config", 10), ("objective", 7)])
def test_apply_reads_a_pipe(admin, kind, priority):
    data = EXAMPLE.read_bytes() if kind == "config" else OBJECTIVE
    assert sluice_on_pipe("apply", data, "--url", admin.url).exit_code == 0
    [(args, _)] = admin.puts
    assert args["objectives"][0]["priority"] == priority


def test_inference_objectives_are_merged_into_the_live_config_that_was_read(admin, tmp_path):
    admin.live_args["objectives"] = [{"name": "a", "priority": 1, "ttft": "1s"}, {"name": "b"}]
    file = tmp_path / "objectives.yaml"
    documents = [resource("InferenceObjective", name, priority=7) for name in "ac"]
    file.write_text(yaml.safe_dump_all(documents))

    assert sluice("apply", file, "--url", admin.url).exit_code == 0

    objectives = [
        {"name": "a", "priority": 7, "ttft": "1s"},
        {"name": "b"},
        {"name": "c", "priority": 7},
    ]
    assert admin.puts == [(admin.live_args | {"objectives": objectives}, "v1")]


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
        assert "complete" in list(follow_rollouts(client, timeout=60, interval=0))[-1]
