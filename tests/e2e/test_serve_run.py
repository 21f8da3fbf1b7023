"""`serve run` with no proxy, as in configs/app.yaml, over simulated engines."""

import http.client
import json
import os
import re
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from router.config.keys import hash_of
from serving.simulated import protocol
from tests.e2e.flood import QUEUE, SMALL_QUEUE, Flood
from tests.e2e.harness import HELLO, ServeRun, engine_processes, example, is_running, run, wait_for
from tests.e2e.listening import open_to_others
from tests.e2e.stopping import ONE_PLACE, REASON, OpenRequests, last_billed

SECRET = "hf_never_to_be_shown"
BROKEN_ENGINE = "import os, sys; print('token', os.environ['HF_TOKEN']); sys.exit('out of memory')"
MODELS = [
    {
        "name": "chat",
        "roles": [{"engine": "simulated"}],
        "plugins": [{"name": "replica-labels"}],
    },
    {"name": "narrow", "roles": [{"engine": "simulated"}], "flowControl": ONE_PLACE},
    {"name": "off", "replicas": 0, "roles": [{"engine": "simulated"}]},
]


@pytest.fixture(scope="module")
def served(home):
    (home / "token").write_text(SECRET + "\n")
    document = example("app.yaml")
    args = document["applications"][0]["args"]
    args["models"], args["shutdownTimeout"] = MODELS, "2s"
    args["objectives"].append({"name": "hasty", "ttl": "100ms"})
    with ServeRun(document) as served:
        served.wait_until_ready("/ready/chat")
        served.wait_until_ready("/ready/narrow")
        yield served


@pytest.fixture
def app(served):
    yield served.app
    served.app.configure(served.document["applications"][0]["args"])


def hold(app, model="narrow", stream=True, headers=None):
    """Sends a request that would run for minutes, and returns its open connection."""
    connection = http.client.HTTPConnection(app.url.removeprefix("http://"), timeout=60)
    body = {"model": model, "messages": HELLO, "max_tokens": 100_000, "stream": stream}
    headers = {"content-length": str(len(json.dumps(body))), **(headers or {})}
    connection.request("POST", "/v1/chat/completions", headers=headers)
    # The body comes in a later packet, as from most clients.
    app.request("GET", "/health")
    connection.send(json.dumps(body).encode())
    return connection


def running_in_engine(app, model):
    (replica,) = app.model(model)["replicas"]
    key = psutil.Process(replica["pid"]).environ()["SLUICE_ENGINE_KEY"]
    headers = {"authorization": f"Bearer {key}"}
    lines = type(app)(replica["url"]).request("GET", "/metrics", None, headers).text.splitlines()
    return float(next(x for x in lines if x.startswith("vllm:num_requests_running")).split()[-1])


def test_an_answer_comes_from_the_gateways_own_port_with_our_headers(app):
    reply = app.chat(headers={"x-request-id": "mine"})

    assert app.status()["dataPath"] == "own-port"
    assert reply.json["usage"]["completion_tokens"] == 4
    assert reply.headers.get_all("x-request-id") == ["mine"]
    assert reply.headers["x-sluice-replica"] == "chat-0-server-0-0"
    assert int(reply.headers["x-sluice-queue-ms"]) >= 0
    assert app.chat("nope").headers["x-request-id"]


def test_readiness_is_by_model(app):
    paths = ("/health", "/ready/chat", "/ready/off", "/ready", "/ready/nope")
    assert [app.request("GET", path).status for path in paths] == [200, 200, 503, 503, 404]


def test_nothing_of_ours_listens_beyond_loopback(served):
    assert not open_to_others(served)


def test_the_admin_routes_need_the_private_token(app):
    assert app.request("GET", "/admin/status").status == 401
    assert stat.S_IMODE(app.token_file.stat().st_mode) == 0o600


def test_all_waiting_is_in_our_queues(app):
    # Serve's own default would let in 5.
    connections = [hold(app, "off", headers={"x-sluice-objective": "batch"}) for _ in range(300)]
    app.until(lambda model: model["queued"] == 300, "off")
    for connection in connections:
        connection.close()
    app.until(lambda model: model["queued"] == 0, "off")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("headers", [{}, {"x-request-disconnect-disabled": "?1"}])
def test_a_client_that_leaves_frees_its_place_and_stops_the_engine(app, stream, headers):
    connection = hold(app, stream=stream, headers=headers)
    wait_for(lambda: running_in_engine(app, "narrow") == 1)
    connection.close()
    wait_for(lambda: running_in_engine(app, "narrow") == 0, timeout=30)
    assert app.model("narrow")["inFlight"] == 0


def test_objectives_change_live_and_lose_no_queued_request(app):
    def priorities():
        return [band["priority"] for band in app.model("narrow")["bands"]]

    def ask(objective):
        status = app.chat("narrow", headers={"x-sluice-objective": objective}).status
        ended.append((objective, status))

    ended, blocker = [], hold(app)
    app.until(lambda model: model["inFlight"] == 1, "narrow")
    with ThreadPoolExecutor(2) as pool:
        for count, (name, priority) in enumerate([("low", -77), ("high", 77)], start=1):
            assert app.admin("PUT", f"objectives/{name}", {"priority": priority}).status == 200
            pool.submit(ask, name)
            app.until(lambda model, count=count: model["queued"] == count, "narrow")
        assert app.admin("DELETE", "objectives/low").status == 200
        assert priorities() == [77, 10, 0, -10, -77]
        blocker.close()

    assert ended == [("high", 200), ("low", 200)]
    assert priorities() == [77, 10, 0, -10]
    assert app.chat(headers={"x-sluice-objective": "low"}).status == 400
    assert app.admin("DELETE", "objectives/low").status == 404
    assert app.admin("PUT", "objectives/x", {"priority": "top"}).status == 422


def test_a_bad_or_outdated_config_changes_nothing(app):
    before = app.admin("GET", "config")
    bad = app.admin("PUT", "config", {"models": [{"name": "a"}], "tenant": []})
    moved = app.admin("PUT", "config", before.json | {"stateDir": "/elsewhere"})
    stale = app.admin("PUT", "config", before.json | {"tenants": []}, {"if-match": '"old"'})

    assert (bad.status, moved.status, stale.status) == (422, 422, 412)
    assert len(bad.json["error"]["problems"]) == 2
    assert app.admin("GET", "config").json == before.json
    assert (
        app.admin("PUT", "config", before.json, {"if-match": before.headers["etag"]}).status == 200
    )


def test_the_handle_serves_a_driver_and_a_task_that_have_nothing_of_ours(served):
    seen = served.run_driver("driver_and_task.py")

    assert seen["router"] == "the caller"
    for call in ("chat", "completions", "task", "large", "after_abandoned", "after_cancelled"):
        assert seen[call]["usage"]["completion_tokens"] == 3
    assert len(seen["embeddings"]["data"]) == 2
    for call in ("stream_chat", "stream_completions"):
        assert seen[call][-1]["choices"][0]["finish_reason"] == "length"
    assert seen["unknown"] == [404, "model_not_found", None]
    assert seen["expired"] == seen["expired_stream"] == [503, "rejected-no-endpoints", 5]


def test_the_handle_serves_another_serve_app(served):
    seen = served.run_driver("second_app.py")
    assert seen["whole"]["usage"]["completion_tokens"] == 6
    assert 'tenant="second-app"' in served.app.request("GET", "/metrics").text


def simulated_answer(question, tokens):
    words = protocol.continuation(f"user:{question}\nassistant:".encode())
    return "".join(next(words) for _ in range(tokens))


def test_the_ray_data_example_answers_every_row_during_an_interactive_flood(served, app, home):
    questions = [f"What comes after {number}?" for number in range(48)]
    tokens = 64  # seconds of work in all, so that even a late burst finds some of it running
    source, answers = home / "questions.jsonl", home / "answers"
    source.write_text("".join(json.dumps({"question": each}) + "\n" for each in questions))
    models = [MODELS[0] | {"flowControl": SMALL_QUEUE}, *MODELS[1:]]
    app.configure(served.document["applications"][0]["args"] | {"models": models})

    flood = Flood(app)
    with ThreadPoolExecutor() as background:
        flooding = background.submit(flood.run)
        try:
            options = "--address", served.ray_address, "--max-tokens", tokens
            job = run("python", "examples/ray_data_batch.py", source, answers, *options)
        finally:
            flood.over.set()
        flooding.result()

    assert job.returncode == 0, job.stdout + job.stderr
    rows = [json.loads(line) for f in answers.iterdir() for line in f.read_text().splitlines()]
    assert sorted((row["question"], row["answer"]) for row in rows) == sorted(
        (question, simulated_answer(question, tokens)) for question in questions
    )
    assert flood.statuses.keys() == {200, 429}
    assert flood.most_queued > QUEUE
    assert re.search(r'sluice_pauses_total{.*model="chat"', app.request("GET", "/metrics").text)


def test_sluice_status_shows_replicas_and_their_labels(served):
    table = run("sluice", "status", "--all", "--config", served.file).stdout
    status = json.loads(served.app.cli("status", "--json").stdout)

    assert "chat-0-server-0-0  ready" in table
    assert status["models"]["chat"]["replicas"][0]["labels"]["group-index"] == "0"


def test_a_dead_engine_is_replaced_and_a_request_waits_for_it(app):
    before = app.replicas()["chat-0-server-0-0"]
    os.kill(before["pid"], signal.SIGKILL)

    assert app.chat().status == 200
    after = app.settled()["chat-0-server-0-0"]
    assert after["pid"] != before["pid"]
    assert "was killed by SIGKILL" in after["lastFailure"]


def test_a_failing_engine_shows_its_last_lines_and_never_its_secret(served, app, home):
    role = {
        "command": ["python", "-c", BROKEN_ENGINE],
        "env": {"HF_TOKEN": {"fromFile": "~/token"}},
    }
    args = served.document["applications"][0]["args"]
    app.configure(args | {"models": [*MODELS, {"name": "broken", "roles": [role]}]})
    model = app.until(lambda m: any(r.get("failures") for r in m["replicas"]), "broken")
    logs = app.cli("logs", "broken-0-server-0-0").stdout
    wait_for(lambda: "| out of memory" in served.output)

    assert "exited with 1\ntoken <hidden>\nout of memory" in logs
    assert SECRET not in served.output + json.dumps(model) + logs


def test_the_page_and_an_explanation_come_through_serve(app):
    assert "uPlot" in app.request("GET", "/ui").text
    assert app.admin("GET", "overview").status == 200
    [request_id] = app.chat().headers.get_all("x-request-id")
    assert "completed" in app.cli("explain", request_id, "--json").stdout


def still_listens(gateway, app):
    listening = (each for each in gateway.net_connections() if each.status == psutil.CONN_LISTEN)
    return any(app.url.endswith(f":{each.laddr.port}") for each in listening)


def are_all_replaced(old, new):
    """Return whether a deploy has left none of the Router and gateways of an earlier status."""
    pids = [old["routerPid"], *(each["pid"] for each in old["connected"])]
    return new["loadKnown"] and not any(map(psutil.pid_exists, pids))


def test_serve_deploy_restarts_no_engine_costs_no_request_and_begins_from_the_file(served, app):
    engines = {name: replica["pid"] for name, replica in app.replicas().items()}
    app.admin("PUT", "objectives/live", {"priority": 3})
    args = served.document["applications"][0]["args"]
    args["models"] = [*MODELS[:2], MODELS[1] | {"name": "added"}]
    args["flowControl"] = {"fairnessPolicy": {"pluginRef": "round-robin"}}
    served.file.write_text(yaml.safe_dump(served.document))

    def gateways():
        return app.status()["gateways"]

    old = gateways()
    old_gateway = psutil.Process(old["connected"][0]["pid"])
    with OpenRequests(app, "narrow") as busy:
        deployed = run("serve", "deploy", served.file, "--address", served.dashboard)
        assert deployed.returncode == 0, deployed.stderr
        wait_for(lambda: (now := gateways())["routerPid"] != old["routerPid"] and now["loadKnown"])
        wait_for(lambda: not still_listens(old_gateway, app))
        past_shutdown_timeout = time.monotonic() + 3
        wait_for(lambda: time.monotonic() > past_shutdown_timeout)
        narrow = app.model("narrow")
        assert (narrow["inFlight"], narrow["queued"]) == (1, 1)
        busy.assert_stream_goes_on()
        busy.assert_queued_is_answered_once_the_stream_leaves()
    wait_for(lambda: are_all_replaced(old, gateways()))
    app.settled("added")

    assert {name: replica["pid"] for name, replica in app.replicas().items()} == engines
    assert app.admin("GET", "config").json == args
    assert app.chat().status == 200


def test_a_revoked_key_stays_revoked_through_a_deploy_of_an_old_file(served, app):
    def let_in():
        return [app.chat(headers={"x-api-key": key}).status for key in ("old", "new", "")]

    document = yaml.safe_load(served.file.read_text())
    args = document["applications"][0]["args"]
    args["tenants"] = [{"name": "a", "keys": [hash_of(b"old"), hash_of(b"new")]}]
    assert app.admin("PUT", "config?force=true", args).status == 200  # earlier callers had no key
    assert let_in() == [200, 200, 401]
    added = app.cli("key", "add", "a", "alice").stdout.strip()
    app.configure(args | {"tenants": [{"name": "a", "keys": [hash_of(b"new")]}]})
    assert let_in() == [401, 200, 401]

    file = served.file.with_name("old.yaml")
    file.write_text(yaml.safe_dump(document))
    old = app.status()["gateways"]
    assert run("serve", "deploy", file, "--address", served.dashboard).returncode == 0
    wait_for(lambda: are_all_replaced(old, app.status()["gateways"]))
    assert app.admin("GET", "config").json == args
    assert let_in() == [401, 200, 401]
    assert app.chat(headers={"x-api-key": added}).status == 200
    usage = json.loads(app.cli("usage", "--json").stdout)
    assert usage["tenants"]["a"]["requests"] >= 4


def test_ctrl_c_answers_every_request_and_leaves_no_engine_process(served):
    engines = engine_processes()
    assert engines
    served.app.configure(served.document["applications"][0]["args"] | {"auth": "none"})
    with OpenRequests(served.app, "added") as busy:
        interrupted = busy.meanwhile(served.interrupt)
        busy.assert_queued_is_rejected()
        busy.assert_stream_is_cut_off()
    interrupted.result()
    assert last_billed(served.app, 2) == [(REASON, False), (REASON, True)]
    wait_for(lambda: not any(map(is_running, engines)), timeout=10)
