"""A launched engine works only for whoever has its key."""

import argparse
from pkgutil import resolve_name

import aiohttp
import msgspec
import psutil
import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from serving.replica import vllm_serve
from serving.replica.actor import Observation
from serving.replica.guard import KEY_VARIABLE
from serving.simulated.engine import TAKE_PATH
from serving.simulated.server import Options, create_app
from tests.serving.replica.test_actor import SIMULATED, until

KEY = "the-routers-key"
SHOW_KEYS = "import os; print(os.getenv('SLUICE_ENGINE_KEY'), os.getenv('VLLM_API_KEY'))"


async def test_an_engine_serves_only_with_its_key_even_on_loopback(start):
    actor = await start([*SIMULATED, "--host", "{host}"], adapters={"a": "org/a"})
    seen = await until(actor, phase="ready")
    assert seen["adapters"] == {"a": "org/a"}
    assert (await actor.observe(None))["key"] == seen["key"]  # as a new Fleet asks
    assert seen["key"] not in " ".join(psutil.Process(seen["pid"]).cmdline())
    assert seen["key"] not in repr(msgspec.convert(seen, Observation))

    routes = {(r.method, r.resource.canonical) for r in create_app(Options()).router.routes()}
    # An engine that is asleep would hold the requests that came after.
    routes = sorted(routes, key=lambda route: (route[1] == "/sleep", route))
    async with aiohttp.ClientSession(seen["url"]) as engine:

        async def closed(key):
            headers = {"authorization": f"Bearer {key}"}
            replies = {route: await engine.request(*route, headers=headers) for route in routes}
            return {path for (_, path), reply in replies.items() if reply.status == 401}

        assert await closed("wrong") == {path for _, path in routes} - {"/health", TAKE_PATH}
        assert await closed(seen["key"]) == set()


async def test_each_command_gets_a_key_of_its_own_which_its_log_hides(start):
    actors = [await start(["python", "-c", SHOW_KEYS]) for _ in range(2)]
    first, second = [await until(actor, phase="failed") for actor in actors]
    assert first["key"] != second["key"]
    assert first["message"].endswith("\n<hidden> <hidden>")
    assert await actors[0].logs() == ["<hidden> <hidden>"]


async def test_a_worker_gets_no_key(start, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    actor = await start(["python", "-c", SHOW_KEYS], entry=False)
    assert (await until(actor, phase="failed"))["key"] is None
    assert await actor.logs() == ["None None"]


async def test_an_adapters_error_does_not_show_the_key(start):
    garbles_posts = "import http.server as h\n" + (
        "class H(h.BaseHTTPRequestHandler):\n"
        "    def do_GET(s): s.send_response(200); s.end_headers()\n"
        "    def do_POST(s):\n"
        "        s.rfile.read(int(s.headers['content-length'])); s.wfile.write(b'?\\r\\n\\r\\n')\n"
        "h.HTTPServer(('{host}', {port}), H).serve_forever()"
    )
    actor = await start(["python", "-c", garbles_posts], adapters={"a": "org/a"})
    seen = await until(actor, phase="ready")
    assert "ClientResponseError" in seen["adapter_errors"]["org/a"]
    assert seen["key"] not in seen["adapter_errors"]["org/a"]


async def test_an_engine_with_no_sluice_installed_can_import_the_middleware(start):
    code = "import sys; sys.modules['serving'] = None; from sluice_middleware import Guard, Mends"
    actor = await start(["python", "-c", code], env={"PYTHONPATH": "/their/own"})
    assert (await until(actor, phase="failed"))["message"] == "exited with 0"


def middleware_of_vllm():
    args = argparse.Namespace(middleware=["their.Own"])
    vllm_serve.add_guard(args)
    return args.middleware


@pytest.fixture
def guarded(monkeypatch):
    """An application with any route, and the middleware that vLLM is given."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    app = FastAPI()
    app.add_api_route("/{path:path}", lambda: "done", methods=["GET", "POST", "OPTIONS"])

    @app.websocket("/v1/realtime")
    async def realtime(socket: WebSocket):
        await socket.accept()
        await socket.send_text("done")

    app.add_middleware(resolve_name(middleware_of_vllm()[-1]))
    with TestClient(app) as client:
        yield client


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
@pytest.mark.parametrize("path", ["/v1/completions", "/invocations", "/metrics", "/health/x"])
def test_the_guard_closes_every_route_of_vllm(guarded, method, path):
    def status(authorization):
        return guarded.request(method, path, headers={"authorization": authorization}).status_code

    assert guarded.request(method, path).json() == {"error": "Unauthorized"}
    assert {status(a) for a in ("Bearer wrong", "Bearer", f"Basic {KEY}", b"Bearer \xff")} == {401}
    assert status(f"Bearer {KEY}") == 200


def test_the_guard_leaves_health_open(guarded):
    assert guarded.get("/health").json() == "done"


def test_the_guard_closes_websockets(guarded):
    with pytest.raises(WebSocketDisconnect), guarded.websocket_connect("/v1/realtime"):
        pass
    with guarded.websocket_connect("/v1/realtime", headers={"authorization": f"Bearer {KEY}"}) as s:
        assert s.receive_text() == "done"


def test_vllm_is_left_alone_with_no_key_and_refused_where_it_cannot_be_guarded(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert middleware_of_vllm() == ["their.Own"]
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with pytest.raises(SystemExit, match="VLLM_USE_RUST_FRONTEND"):
        middleware_of_vllm()
