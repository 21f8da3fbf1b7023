"""Sleeping and waking, against an engine whose GPU is only a number, and under the actor."""

import os
from contextlib import AsyncExitStack

import aiohttp
import psutil
import pytest
from aiohttp import test_utils, web

from serving.replica.sleep import Sleeper, SwapError, used_shares
from tests.serving.replica.test_actor import SIMULATED, gone, until

QUICK = [*SIMULATED, "--sleep-seconds", "0", "--wake-seconds", "0"]


class Engine:
    """An engine on two GPUs, which it shares with sleeping neighbours."""

    def __init__(self):
        self.neighbours = 0.1
        self.own = [0, 0]
        self.keeps = [0.03, 0.02]
        self.asleep = False
        self.obeys = True
        self.status = 200

    def gauge(self):
        return [self.neighbours + own for own in self.own]

    async def handle(self, request):
        if request.method == "POST" and self.obeys:
            self.asleep = request.path == "/sleep"
            self.own = self.keeps if self.asleep else [0.8, 0.8]
        return web.json_response({"is_sleeping": self.asleep}, status=self.status)


@pytest.fixture
async def swapping():
    """An engine that has loaded, its `Sleeper`, and a client for it."""
    engine = Engine()
    sleeper = Sleeper(engine.gauge, room_timeout=0.3)
    engine.own = [0.8, 0.8]
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(test_utils.RawTestServer(engine.handle))
        client = await stack.enter_async_context(aiohttp.ClientSession(server.make_url("")))
        yield engine, sleeper, client


async def test_what_a_sleeper_keeps_is_told_from_its_neighbours_as_they_come_and_go(swapping):
    engine, sleeper, client = swapping
    for while_awake, while_asleep in [(0.1, 0.15), (0.05, 0.05), (0.05, 0)]:
        engine.neighbours = while_awake
        await sleeper.sleep(client)
        assert (engine.asleep, sleeper.gpu_kept) == (True, pytest.approx(0.03))
        engine.neighbours = while_asleep
        await sleeper.wake(client)
        assert not engine.asleep


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"keeps": [0.02, 0.8]}, "it kept 80% of a GPU's memory"),
        ({"obeys": False}, "answered 200, but is still awake"),
        ({"status": 500}, "it answered 500"),
    ],
)
async def test_a_sleep_that_frees_nothing_fails(swapping, fault, why):
    engine, sleeper, client = swapping
    vars(engine).update(fault)
    with pytest.raises(SwapError, match=why):
        await sleeper.sleep(client)


async def test_an_engine_is_not_woken_into_memory_that_another_holds(swapping):
    engine, sleeper, client = swapping
    await sleeper.sleep(client)
    engine.neighbours = 0.8
    with pytest.raises(SwapError, match="another process holds"):
        await sleeper.wake(client)
    assert engine.asleep


async def test_a_wake_that_does_not_wake_fails(swapping):
    engine, sleeper, client = swapping
    await sleeper.sleep(client)
    engine.obeys = False
    with pytest.raises(SwapError, match="still asleep"):
        await sleeper.wake(client)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """A file whose rows a stand-in for `nvidia-smi` prints."""
    rows = tmp_path / "rows"
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat {rows}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return rows


def test_memory_is_unknown_unless_the_driver_gives_it_for_every_gpu(gpus):
    assert used_shares(["0"]) == []  # it fails
    gpus.write_text("0, L4, 580, 8.9, 1000, 250\n1, GB10, 580, 12.1, [N/A], [N/A]\n")
    assert [used_shares(each) for each in (["0"], ["0", "1"], ["7"])] == [[0.25], [], []]


@pytest.mark.slow
async def test_an_engine_that_keeps_its_gpu_is_ended_before_it_is_reported(start, gpus):
    gpus.write_text("0, L4, 580, 8.9, 1000, 0\n1, L4, 580, 8.9, 1000, 0\n")
    actor = await start(
        ["sh", "-c", "exec " + " ".join(QUICK)],  # so the flag does not reach the simulated engine
        engine_args={"enable-sleep-mode": True},
        env={"CUDA_VISIBLE_DEVICES": "1"},
    )
    pid = (await until(actor, phase="ready"))["pid"]
    engine = psutil.Process(pid)
    gpus.write_text("0, L4, 580, 8.9, 1000, 0\n1, L4, 580, 8.9, 1000, 800\n")
    actor.take_order(1, True)
    seen = await until(actor, phase="failed")
    assert seen["message"].startswith("failed to sleep: it kept 80%")
    assert (seen["order_done"], engine.is_running()) == (0, False)
    assert await gone([engine])


@pytest.mark.slow
async def test_an_actor_follows_the_latest_order_and_loads_adapters_only_while_awake(start):
    actor = await start(QUICK)
    ready = await until(actor, phase="ready")
    headers = {"authorization": f"Bearer {ready['key']}"}
    async with aiohttp.ClientSession(ready["url"]) as client:

        async def is_sleeping():
            async with client.get("/is_sleeping", headers=headers) as reply:
                return (await reply.json())["is_sleeping"]

        async with client.post("/sleep") as reply:
            assert (reply.status, await is_sleeping()) == (401, False)

        actor.take_order(1, True)
        await actor.set_adapters({"a": "org/a"})
        asleep = await until(actor, order_done=1)
        assert await is_sleeping() and asleep["host_kept"] > 2**20 and not asleep["adapters"]

        actor.take_order(2, False)
        actor.take_order(1, True)  # late, from a Fleet that has been replaced
        await until(actor, order_done=2, adapters={"a": "org/a"})
        assert not await is_sleeping()
