"""The actor's class over real processes, with no Ray."""

import asyncio
import os
import socket
import sys
import uuid

import psutil
import pytest

from serving.replica import actor as actor_module
from serving.replica.process import BLOCK, SIDE_CHANNELS, PortBlock

SIMULATED = ["python", "-m", "serving.simulated", "--port", "{port}"]


async def until(actor, **expected):
    seen = None
    async with asyncio.timeout(60):
        while not seen or not expected.items() <= seen.items():
            seen = await actor.observe(seen)
            assert seen["phase"] != "failed" or expected.get("phase") == "failed", seen["message"]
    return seen


async def gone(processes):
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


async def test_an_engine_that_stops_answering_is_killed(start, monkeypatch):
    monkeypatch.setattr(actor_module, "HEALTH_INTERVAL", 0.01)
    actor = await start(SIMULATED)
    engine = psutil.Process((await until(actor, phase="ready"))["pid"])
    monkeypatch.setattr(actor_module, "HEALTH_TIMEOUT", actor_module.aiohttp.ClientTimeout(0.05))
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


async def test_a_worker_is_ready_while_it_runs(start):
    actor = await start(["sleep", "600"], entry=False)
    assert (await until(actor, phase="ready"))["url"] is None


def test_a_block_of_ports_is_not_given_twice_even_before_it_is_bound():
    first = PortBlock()
    assert PortBlock(preferred=first.base).base != first.base


def test_a_block_with_a_port_in_use_is_passed_over():
    base = PortBlock().base  # and released at once
    assert PortBlock(preferred=base).base == base
    with socket.create_server(("127.0.0.1", base + BLOCK - 1)):
        assert PortBlock(preferred=base).base != base


def test_a_restarted_engine_gets_its_block_back_past_closed_connections():
    base = PortBlock().base
    with socket.create_server(("127.0.0.1", base)) as server:
        client = socket.create_connection(("127.0.0.1", base))
        server.accept()[0].close()  # the side that closes first lingers in TIME_WAIT
        client.close()
    assert PortBlock(preferred=base).base == base


def test_the_side_channel_comes_back_to_the_same_port_and_is_never_shared():
    def side_channel(block):
        return block.placeholders(0)["side_channel_port"]

    first, second = PortBlock(), PortBlock()
    assert side_channel(first) == side_channel(first) != side_channel(second)
    # Engines of other tests hold some of the lowest.
    assert {side_channel(PortBlock()) for _ in range(10)} <= set(SIDE_CHANNELS[:40])


@pytest.mark.skipif(sys.platform != "linux", reason="so are vLLM's GPUs")
@pytest.mark.parametrize("end", ["ready", "crash", "stop"])
async def test_engines_that_share_a_gpu_load_one_at_a_time(start, monkeypatch, tmp_path, end):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid.uuid4().hex)
    os.mkfifo(loaded := tmp_path / "loaded")
    then = " ".join(SIMULATED) if end == "ready" else "false"
    first = await start(["sh", "-c", f"cat {loaded}; exec {then}"], loads_alone=True)
    second = await start(["sleep", "600"], entry=False, loads_alone=True)
    await asyncio.sleep(0)  # for both to ask
    await until(second, pid=None, message="waiting for another engine on its GPU to load")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid.uuid4().hex)
    await until(await start(["sleep", "600"], entry=False, loads_alone=True), phase="ready")
    assert (await second.observe(None))["pid"] is None

    await (first.stop() if end == "stop" else asyncio.to_thread(loaded.write_text, ""))
    await until(second, phase="ready", message="")
