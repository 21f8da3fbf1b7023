"""`serve run` with two gateways, of which one is killed under load, then the Router, then all."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import yaml

from tests.e2e.harness import HELLO, ServeRun, example, run, wait_for
from tests.e2e.listening import open_to_others
from tests.e2e.stopping import ONE_PLACE, REASON, OpenRequests, last_billed

PLACES, CLIENTS = 4, 8
GATE = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": PLACES}}


def open_stream(app, tokens):
    connection = http.client.HTTPConnection(app.url.removeprefix("http://"), timeout=120)
    body = {"model": "chat", "messages": HELLO, "max_tokens": tokens, "stream": True}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    return connection


def is_answered(app):
    with contextlib.closing(open_stream(app, 100)) as connection:
        try:
            return connection.getresponse().read().endswith(b"data: [DONE]\n\n")
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def load(app):
    """Keep sending streams, and give a list of whether each was answered whole.

    There are twice as many clients as places, so half of them are always waiting.
    """
    answered, stop = [], threading.Event()

    def client():
        while not stop.is_set() and answered.count(False) < 100:
            answered.append(is_answered(app))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            app.until(lambda model: model["inFlight"] == PLACES and model["queued"])
            yield answered
        finally:
            stop.set()
    for each in clients:
        each.result()


def kill(pid):
    """Kill a process, which must be one of this test's descendants."""
    (ours,) = (each for each in psutil.Process().children(recursive=True) if each.pid == pid)
    ours.kill()


def gateways(app):
    """Return the number of open requests on each connected gateway, by its pid."""
    return {each["pid"]: each["requests"] for each in app.status()["gateways"]["connected"]}


def delete_while_busy(served, args):
    """Delete the app, and check that the Router stays to record its gateways' last usage."""
    app = served.app
    app.configure(args | {"models": [args["models"][0] | {"flowControl": ONE_PLACE}]})
    served.file.write_text(yaml.safe_dump(served.document | {"applications": []}))
    with OpenRequests(app, "chat") as busy:
        assert run("serve", "deploy", served.file, "--address", served.dashboard).returncode == 0
        busy.assert_queued_is_rejected()
        busy.assert_stream_is_cut_off()
    wait_for(lambda: last_billed(app, 2) == [(REASON, False), (REASON, True)], timeout=20)


def test_a_dead_gateway_frees_its_places_and_a_dead_router_loses_no_request():
    document = example("gateways.yaml")
    args = document["applications"][0]["args"]
    args["models"][0] |= {"replicas": 1, "flowControl": {"saturationController": GATE}}
    args["shutdownTimeout"] = "2s"
    with ServeRun(document) as served:
        served.wait_until_ready(timeout=240)
        app = served.app
        wait_for(lambda: len(gateways(app)) == 2)
        assert not open_to_others(served)
        assert app.admin("PUT", "config", args | {"gateways": 3}).status == 422

        with load(app) as answered:
            victim = wait_for(lambda: [pid for pid, held in gateways(app).items() if held])[0]
            kill(victim)
            wait_for(lambda: len(pids := gateways(app)) == 2 and victim not in pids)
        assert 0 < answered.count(False) < answered.count(True)
        app.until(lambda model: model["inFlight"] == model["queued"] == 0)

        engine = app.replicas()["chat-0-server-0-0"]["pid"]
        with contextlib.closing(open_stream(app, 100_000)) as endless:
            response = endless.getresponse()
            with load(app) as answered:
                kill(router := app.status()["gateways"]["routerPid"])
                wait_for(lambda: app.status()["gateways"]["routerPid"] != router)
                before = len(answered)
                wait_for(lambda: len(answered) > before + CLIENTS)
            assert all(answered)
            app.until(lambda model: (model["inFlight"], model["queued"]) == (1, 0))
            assert b'"error"' not in response.read(10_000)
        app.until(lambda model: model["inFlight"] == 0)
        assert app.replicas()["chat-0-server-0-0"]["pid"] == engine
        assert "sluice_gateways 2.0" in app.request("GET", "/metrics").text

        delete_while_busy(served, args)
