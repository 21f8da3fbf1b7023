"""Fetching a model's weights, with the real client of the Hub and a stand-in on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from serving.replica.weights import fetch

COMMIT = "c" * 40
FILES = ["config.json", "model.safetensors", "pytorch_model.bin", "original/model.safetensors"]


class Hub(BaseHTTPRequestHandler):
    """Has the one repository `org/m`, in which each file holds its own name."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/org/m/" not in f"{path}/" or self.headers["authorization"] != "Bearer t0ken":
            return self.reply(b"", 404)
        if "/resolve/" in path:
            return self.reply(path.split("/", 5)[5].encode())
        tree = [{"type": "file", "path": f, "size": len(f), "oid": digest(f)} for f in FILES]
        about = {"id": "org/m", "sha": COMMIT, "siblings": [{"rfilename": f} for f in FILES]}
        return self.reply(json.dumps(tree if "/tree/" in path else about).encode())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("etag", digest(body.decode()))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def env(tmp_path):
    """An engine's variables, which name the stand-in and give its token by reference."""
    (tmp_path / "token").write_text("t0ken")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": {"fromFile": str(tmp_path / "token")},
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()


@pytest.mark.slow
def test_only_the_files_that_vllm_loads_come_to_the_engines_cache(env):
    assert fetch("org/m", "", "", "", env) == ""
    snapshot = Path(env["HF_HUB_CACHE"], "models--org--m/snapshots", COMMIT)
    assert {file.name: file.read_text() for file in snapshot.iterdir()} == {
        "model.safetensors": "model.safetensors"
    }


@pytest.mark.slow
def test_a_name_that_the_hub_lacks_fails_unless_the_node_has_it(env):
    assert "404" in fetch("org/typo", "", "", "", env)
    cached = Path(env["HF_HUB_CACHE"], "models--org--typo/snapshots", COMMIT)
    cached.mkdir(parents=True)
    (cached / "config.json").touch()
    assert fetch("org/typo", COMMIT, "", "", env) == ""


def test_a_path_is_only_looked_for_and_a_bucket_is_left_to_the_engine(tmp_path, env):
    assert fetch(str(tmp_path), "", "", "", env) == fetch("s3://b/m", "", "", "", env) == ""
    assert "has no" in fetch(str(tmp_path / "gone"), "", "", "", env)
    assert "UNSET" in fetch("org/m", "", "", "", env | {"HF_TOKEN": {"fromEnv": "UNSET"}})
