"""Two sleepers on one GPU, behind a real Router. The engines record who had the GPU."""

import asyncio
import contextlib
import os
import signal

import aiohttp
import pytest

from benchmarks.endurance.engine import FAULT_PATH
from benchmarks.endurance.gpu import read_takings
from tests.router.rig import ADMIN, Rig, until
from tests.serving.fleet.local import LocalFleet

pytestmark = pytest.mark.slow


def sleeper(name, folder, **keys):
    flags = {"speed": 10, "sleep-seconds": 0.2, "wake-seconds": 0.2}
    return {
        "name": name,
        "sleep": True,
        "replicas": 0,
        "autoscaling": {"minReplicas": 0, "maxReplicas": 1},
        "roles": [{"engine": "simulated", "engineArgs": flags, "resources": {"gpus": 1}}],
        "plugins": [{"name": "benchmarks.endurance.gpu:OnSharedGpu", "config": {"folder": folder}}],
        **keys,
    }


class Sharing(Rig):
    """Models `a` and `b`, which share the one GPU."""

    def offer(self, backends, settings):
        """Do nothing, as the table is the real Fleet's."""

    async def ask(self, model, **headers):
        reply = await self.complete(model=model, headers=headers)
        assert reply.status == 200, reply.data

    async def model(self, name):
        return (await self.get("/admin/status", ADMIN)).json["models"][name]

    @property
    def pids(self):
        return {name: self.fleet.replica(name).entry.pid for name in "ab"}

    async def until_turn(self, model, turn):
        await until(lambda: self.fleet.replica(model).turn == turn)


@pytest.fixture
async def rig(tmp_path):
    """An app in which `a` is asleep and `b` is awake. No two may ever have had the GPU at once."""
    async with contextlib.AsyncExitStack() as stack:
        rig = Sharing(stack)
        models = [sleeper(name, str(tmp_path)) for name in "ab"]
        rig.fleet = LocalFleet({"models": models, "stateDir": str(tmp_path / "state")})
        stack.push_async_callback(rig.fleet.close)
        await rig.fleet.start()
        await rig.start()
        await rig.ask("a")
        await rig.ask("b")
        yield rig
    assert {found for _, _, found in read_takings(tmp_path)} == {"free"}


async def test_a_request_wakes_its_model_and_all_can_see_why_it_waited(rig):
    pids = rig.pids
    await rig.ask("a", **{"x-request-id": "woken"})
    assert rig.pids == pids

    (request,) = (await rig.get("/admin/requests/woken", ADMIN)).json["requests"]
    assert {"asleep", "waking"} <= request["waitedOn"].keys()
    a, b = await rig.model("a"), await rig.model("b")
    assert [model["replicas"][0]["state"] for model in (a, b)] == ["ready", "asleep"]
    assert a["replicas"][0]["sharedGpus"] == b["replicas"][0]["sharedGpus"]
    assert [(each["to"], each["why"]) for each in b["handovers"]] == [("a", "idle")]
    assert await rig.metric("sleepers", model="b", state="asleep") == 1
    assert await rig.metric("gpu_handovers_total", reason="idle") == 2
    assert [engine.backend.model for engine in rig.router.engines] == ["a"]
    assert rig.fleet.reconciler.state.servings["b"].footprint.host > 2**20


async def test_a_fleet_that_restarts_in_any_step_of_a_swap_carries_it_on(rig):
    pids = rig.pids
    asking = asyncio.create_task(rig.ask("a"))
    for model, turn in [("b", "falling-asleep"), ("a", "waking")]:
        await rig.until_turn(model, turn)
        await rig.fleet.start()
    await asking
    assert rig.pids == pids


async def test_an_order_is_not_sent_before_it_is_saved(rig):
    """A change of config commits too, and a pass can give an order while the keeper saves that."""
    fleet = rig.fleet
    asking = asyncio.create_task(rig.ask("a"))
    await rig.until_turn("b", "falling-asleep")
    fleet.crash()
    replica = fleet.replica("a")

    async def give_order(_):
        replica.turn, replica.order = "waking", replica.order + 1

    fleet.keeper.before_saving = give_order
    actor = fleet.keeper.actor(replica.entry).actor
    taken = []
    take_order = actor.take_order
    actor.take_order = lambda *order: taken.append(order)
    await fleet.admin("put_objective", "new", {})
    assert taken == []

    fleet.keeper.before_saving, actor.take_order = None, take_order
    await fleet.start()
    await asking


@pytest.mark.parametrize(("model", "fault"), [("b", "sleep-frees-nothing"), ("a", "wake-fails")])
async def test_an_engine_that_fails_to_swap_is_replaced_and_no_request_is_lost(rig, model, fault):
    before = rig.pids
    async with aiohttp.request("POST", rig.fleet.replica(model).entry.url + FAULT_PATH, data=fault):
        pass
    await rig.ask("a")
    await rig.ask("b")
    assert {name for name, pid in rig.pids.items() if pid != before[name]} == {model}
    assert "failed to" in rig.fleet.replica(model).last_failure


@pytest.mark.long
async def test_an_engine_that_dies_asleep_is_started_again_in_its_turn(rig):
    pid = rig.pids["a"]
    os.kill(pid, signal.SIGKILL)
    await rig.ask("a")
    assert rig.pids["a"] != pid


@pytest.mark.long
async def test_a_sleeper_rolls_out(rig):
    before = rig.pids
    args = rig.fleet.args
    args["models"][0]["roles"][0]["env"] = {"REVISION": "2"}
    assert (await rig.fleet.admin("put_config", args, None, False)).body["unplaceable"] == []
    await rig.ask("a")
    async with asyncio.timeout(20):
        while (await rig.model("a"))["rollout"]["state"] != "complete":
            await asyncio.sleep(0.1)
    await rig.ask("b")
    assert {name for name, pid in rig.pids.items() if pid != before[name]} == {"a"}
