"""The replica actor as a plain object, over real processes and with no Ray."""

import asyncio
import os
import sys
import uuid
from pkgutil import resolve_name

import psutil
import pytest

from serving.replica.actor import ReplicaActor

SIMULATED = ["python", "-m", "serving.simulated", "--port", "{port}"]


async def until(actor, **expected):
    """Wait until the actor's observation has the expected fields, and return it."""
    seen = None
    async with asyncio.timeout(60):
        while not seen or not expected.items() <= seen.items():
            seen = await actor.observe(seen)
            assert seen["phase"] != "failed" or expected.get("phase") == "failed", seen["message"]
    return seen


async def gone(processes):
    """Wait until all the processes have exited."""

    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    async with asyncio.timeout(30):
        while any(map(running, processes)):
            await asyncio.sleep(0.02)
    return True


async def test_an_entry_is_ready_with_its_adapters_and_follows_their_changes(start):
    actor = await start(SIMULATED, adapters={"a": "org/a"})
    assert (await until(actor, phase="ready"))["adapters"] == {"a": "org/a"}
    for wanted in ({"a": "org/a2"}, {"b": "org/b"}):
        await actor.set_adapters(wanted)
        assert (await until(actor, adapters=wanted))["adapter_errors"] == {}


async def test_an_adapter_that_cannot_load_is_reported_and_the_engine_serves_on(start):
    no_such_route = "import http.server as h\n" + (
        "class H(h.BaseHTTPRequestHandler):\n"
        "    def do_GET(s): s.send_response(200); s.end_headers()\n"
        "h.HTTPServer(('127.0.0.1', {port}), H).serve_forever()"
    )
    actor = await start(["python", "-c", no_such_route], adapters={"a": "org/a"})
    seen = await until(actor, phase="ready")
    assert (seen["adapters"], list(seen["adapter_errors"])) == ({}, ["org/a"])


async def test_starting_twice_starts_one_engine(start):
    actor = await start(SIMULATED)
    first = await until(actor, phase="ready")
    await actor.start({"command": ["false"]}, "127.0.0.1", 0, True)
    assert await actor.observe(None) == first


async def test_an_engine_that_stops_answering_is_killed(start):
    actor = await start(SIMULATED, actor=ReplicaActor(health_interval=0.01, health_timeout=0.4))
    engine = psutil.Process((await until(actor, phase="ready"))["pid"])
    engine.suspend()
    assert "health checks" in (await until(actor, phase="failed"))["message"]
    assert await gone([engine])


@pytest.mark.parametrize("end", ["stop", "crash"])
async def test_an_engines_children_end_with_it(start, end):
    actor = await start(["sh", "-c", "sleep 600 & exec " + " ".join(SIMULATED)])
    engine = psutil.Process((await until(actor, phase="ready"))["pid"])
    family = [engine, *engine.children()]
    assert "sleep" in {process.name() for process in family}
    if end == "stop":
        await actor.stop()
    else:
        engine.kill()
    assert await gone(family)


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ({"command": ["no-such-program"]}, "cannot run no-such-program"),
        ({"command": ["true"]}, "exited with 0"),
        ({"command": ["true"], "env": {"A": {"fromEnv": "NOT_SET"}}}, "NOT_SET is not set"),
        ({"command": ["true"], "env": {"A": {"fromFile": "/no/such"}}}, "/no/such"),
    ],
)
async def test_a_failure_says_why(start, launch, words):
    assert words in (await until(await start(**launch), phase="failed"))["message"]


async def test_arguments_stay_text_and_secrets_stay_hidden(start, monkeypatch):
    monkeypatch.setenv("SOURCE", "pw")
    monkeypatch.setenv("SLUICE_ADMIN_TOKEN", "for the admin alone")
    show = "import os, sys; print(sys.argv[1:], os.environ['A'], os.getenv('SLUICE_ADMIN_TOKEN'))"
    actor = await start(
        ["python", "-c", show, "$(id); {host}"],
        engine_args={"json": {"x": "{y}"}},
        env={"A": {"fromEnv": "SOURCE"}},
    )
    await until(actor, phase="failed")
    assert await actor.logs() == [
        """['$(id); 127.0.0.1', '--json', '{"x": "{y}"}'] <hidden> None"""
    ]


async def test_a_kubernetes_service_named_vllm_does_not_reach_the_engine(start, monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "tcp://192.0.2.1:8000")
    actor = await start(["sh", "-c", "echo ${VLLM_PORT-unset}"])
    await until(actor, phase="failed")
    assert await actor.logs() == ["unset"]


async def test_a_worker_is_ready_while_it_runs(start):
    actor = await start(["sleep", "600"], entry=False)
    assert (await until(actor, phase="ready"))["url"] is None


@pytest.mark.skipif(
    sys.platform != "linux", reason="the lock is for Linux only, as vLLM on a GPU is"
)
@pytest.mark.parametrize("end", ["ready", "crash", "stop"])
async def test_engines_that_share_a_gpu_load_one_at_a_time(start, monkeypatch, tmp_path, end):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid.uuid4().hex)
    os.mkfifo(loaded := tmp_path / "loaded")
    then = " ".join(SIMULATED) if end == "ready" else "false"
    first = await start(["sh", "-c", f"cat {loaded}; exec {then}"], loads_alone=True)
    second = await start(["sleep", "600"], entry=False, loads_alone=True)
    await asyncio.sleep(0)  # so that both try the lock
    await until(second, pid=None, message="waiting for another engine on its GPU to load")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid.uuid4().hex)
    await until(await start(["sleep", "600"], entry=False, loads_alone=True), phase="ready")
    assert (await second.observe(None))["pid"] is None

    await (first.stop() if end == "stop" else asyncio.to_thread(loaded.write_text, ""))
    await until(second, phase="ready", message="")


def test_what_a_running_keeper_refers_to_is_still_there():
    """Ray stores an actor's class as references by name, which outlive an upgrade of Sluice."""
    stored = {
        "serving.fleet.keeper:Keeper": "claim commit _create _outlive _release",
        "serving.replica.actor:ReplicaActor": """claim_ports logs observe set_adapters start stop
            _converge_adapters _end_turn _fail _keep_adapters _serve _supervise""",
        "serving.replica:process": "EngineProcess",
        "serving.plugins:interface": "Launch",
    }
    for owner, names in stored.items():
        assert set(names.split()) <= set(dir(resolve_name(owner)))
