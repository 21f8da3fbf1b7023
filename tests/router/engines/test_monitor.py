"""Which engines the Router uses, as they come, go, fail, hang and recover."""

import asyncio
import gc
import itertools
import weakref
from typing import ClassVar

import pytest
from aiohttp import web

from policies.saturation import ConcurrencyLimit
from router.config.secrets import SecretRef
from router.engines.client import COMPUTE_HERE
from router.engines.health import DISTINCT_FAILURES
from tests.router.rig import ADMIN, ScaledClock, backend, model, until
from tests.router.scripted import DONE, after, answer, chunk, hang, reply, stream

KEY = "the-engines-key"

# Backends that come and go.


async def test_a_draining_backend_finishes_its_stream_and_gets_nothing_new(rig):
    finish = asyncio.Event()
    old, new = await rig.scripted(stream(chunk(), finish, DONE)), await rig.scripted()
    await rig.start(old)
    streaming = await rig.begin(stream=True)
    await rig.publish(backend(old, draining=True), new)
    assert rig.fleet.report.busy == {old.name}
    assert {(await rig.complete()).headers["x-sluice-replica"] for _ in range(3)} == {new.name}
    finish.set()
    assert (await streaming).events[-1] == "DONE"
    await until(lambda: not rig.fleet.report.busy)


async def test_requests_on_a_vanished_backend_move_and_it_is_forgotten(rig):
    old, new = await rig.scripted(hang), await rig.scripted()
    await rig.start(old)
    request = await rig.begin()
    await rig.publish(new)
    assert (await request).headers["x-sluice-replica"] == new.name
    await until(lambda: len(list(rig.router.engines)) == 1)


async def test_a_backend_that_has_gone_is_freed_without_a_collection(rig):
    old, new = await rig.scripted(), await rig.scripted()
    await rig.start(old)
    client = weakref.ref(rig.router.engines[old.name])
    gc.disable()  # a Router's full collections are many minutes apart
    try:
        await rig.publish(new)
        await until(lambda: client() is None)
    finally:
        gc.enable()


async def test_a_backend_that_is_listed_again_at_once_is_used_again(rig, quick_trials):
    engine = await rig.scripted()
    engine.next.append(hang)
    await rig.start(engine)
    request = await rig.begin()
    await until(lambda: engine.requests)
    for backends in ([], [engine]):
        rig.offer(backends, rig.fleet.table.config)
        rig.router.apply(rig.fleet.table)
    assert (await request).status == 200


@pytest.mark.parametrize("models", ["chat", "other"], ids=["backend", "model"])
async def test_a_removed_external_backend_finishes_and_is_forgotten(rig, models):
    finish = asyncio.Event()
    engine = await rig.scripted(after(finish))
    await rig.start(backend(engine, external=True))
    request = await rig.begin()
    await until(lambda: engine.requests)
    await rig.publish(**{models: model()})
    finish.set()
    assert (await request).status == 200
    await until(lambda: not list(rig.router.engines))


async def test_an_external_backend_may_come_up_late(rig):
    engine = await rig.scripted()
    engine.health = reply(503)
    await rig.start(backend(engine, external=True))
    request = await rig.begin()
    await until(lambda: rig.router.engines[engine.name].problem)
    replica = (await rig.replicas())[engine.name]
    assert (replica["state"], replica["message"]) == ("unreachable", "/health answers 503")
    engine.health = reply(404)
    assert (await request).status == 200


async def test_a_backend_that_takes_no_connection_is_passed_over(rig):
    dead, alive = await rig.scripted(), await rig.scripted()
    await dead.site.stop()
    await rig.start(dead, alive)
    assert {(await rig.complete()).status for _ in range(3)} == {200}
    await until(lambda: not rig.health(dead).reachable)


@pytest.mark.parametrize("source", ["literal", "fromEnv", "fromFile"])
async def test_an_api_key_is_sent_and_never_shown(rig, source, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_KEY", KEY)
    (tmp_path / "key").write_text(KEY + "\n")
    where = {"fromEnv": "ENGINE_KEY", "fromFile": str(tmp_path / "key")}
    key = SecretRef.model_validate({source: where[source]}) if source in where else KEY
    await rig.start(backend(await rig.simulated(api_key=KEY), external=True, api_key=key))
    assert (await rig.complete()).status == 200
    assert KEY.encode() not in (await rig.get("/admin/status", ADMIN)).data


async def test_a_key_file_may_come_late_and_change(rig, tmp_path):
    engine, file = await rig.scripted(), tmp_path / "key"
    await rig.start(backend(engine, api_key=SecretRef.model_validate({"fromFile": str(file)})))
    await until(lambda: rig.router.engines[engine.name].problem)
    for key in ("first", "second"):
        file.write_text(key)
        async with asyncio.timeout(20):
            while not engine.requests or key not in engine.requests[-1].headers["authorization"]:
                assert (await rig.complete()).status == 200


# Engines that fail, hang and recover.

_prompts = (str(number) for number in itertools.count())

either_failure = pytest.mark.parametrize(
    "script", [reply(500), stream(chunk())], ids=["at-once", "mid-stream"]
)


async def send_until(rig, condition, headers=None):
    for _ in range(100):
        if condition():
            return
        await rig.complete(next(_prompts), headers, stream=True)
    pytest.fail("The condition never held.")


class SpyGate(ConcurrencyLimit):
    """A gate that keeps the readings that it is shown, and can make the monitor raise."""

    readings: ClassVar[list] = []
    broken: ClassVar[bool] = False

    @property
    def metrics_interval(self):
        return 1 / 0 if SpyGate.broken else 1.0

    def saturation(self, state, replica, now):
        if replica.reading:
            SpyGate.readings.append(replica.reading)
        return super().saturation(state, replica, now)


@pytest.fixture
def spied_model():
    SpyGate.readings.clear()
    yield model(saturationController={"pluginRef": f"{__name__}:SpyGate"})
    SpyGate.broken = False


def latest_reading(rig):
    rig.router.snapshots.models(rig.router.clock.now)  # which asks the gate for the saturation
    return SpyGate.readings[-1] if SpyGate.readings else None


async def test_a_busy_engines_metrics_reach_the_gate(rig, spied_model):
    engine = await rig.simulated(
        speed=1, num_gpu_blocks_override=10_000, block_size=16, scheduler_plugin=False
    )
    await rig.start(engine, chat=spied_model)
    await rig.begin(max_tokens=100_000)
    await until(lambda: (reading := latest_reading(rig)) and reading.kv_usage > 0)
    assert latest_reading(rig).kv_capacity == 160_000


async def test_a_monitor_outlives_an_error(rig, spied_model, caplog):
    SpyGate.broken = True
    await rig.start(await rig.simulated(scheduler_plugin=False), chat=spied_model)
    await until(lambda: "Could not check on e0" in caplog.text)
    assert not latest_reading(rig)
    SpyGate.broken = False
    await until(lambda: latest_reading(rig))
    caplog.clear()


async def test_one_poisonous_request_ejects_nothing(rig):
    engines = [await rig.scripted(reply(500)) for _ in range(2)]
    await rig.start(*engines)
    assert {(await rig.complete("poison")).status for _ in range(10)} == {500}
    assert all(rig.health(engine).usable for engine in engines)


@either_failure
async def test_one_tenants_poisonous_requests_eject_nothing(rig, script):
    engines = [await rig.scripted(script) for _ in range(3)]
    await rig.start(*engines, tenants=["careless", "other"])
    headers = {"x-sluice-tenant": "careless"}
    await asyncio.gather(*(rig.complete(next(_prompts), headers, stream=True) for _ in range(20)))
    assert await rig.at_rest()
    assert min(len(engine.requests) for engine in engines) >= DISTINCT_FAILURES
    assert [rig.health(engine).strikes for engine in engines] == [0, 0, 0]


async def test_a_second_tenant_confirms_failures_that_no_retry_can(rig):
    bad, good = await rig.scripted(stream(chunk())), await rig.scripted()
    await rig.start(bad, good)
    bad.next.append(answer)
    await send_until(rig, lambda: bad.requests, {"x-sluice-tenant": "unlisted"})
    bad.requests.clear()
    await send_until(rig, lambda: len(bad.requests) > DISTINCT_FAILURES)
    assert rig.health(bad).usable
    await send_until(rig, lambda: rig.health(bad).ejected_for, {"x-sluice-tenant": "unlisted"})


@either_failure
async def test_an_engine_that_fails_distinct_requests_is_ejected(rig, script):
    bad, good = await rig.scripted(script), await rig.scripted()
    await rig.start(bad, good)
    await send_until(rig, lambda: rig.health(bad).ejected_for)
    assert {(await rig.complete()).status for _ in range(5)} == {200}
    assert len(bad.requests) == DISTINCT_FAILURES
    assert (await rig.replicas())[bad.name]["state"] == "ejected"


async def test_errors_never_take_out_the_last_replica(rig):
    first, second = [await rig.scripted(reply(500)) for _ in range(2)]
    await rig.start(first, second)
    tenants = [{"x-sluice-tenant": name} for name in "ab" * 5]
    assert {(await rig.complete(next(_prompts), each)).status for each in tenants} == {500}
    (ejected,) = [each for each in (first, second) if rig.health(each).ejected_for]
    await rig.publish(ejected)
    ejected.script = answer
    assert (await rig.complete()).status == 200


async def test_a_bad_engine_is_condemned_and_a_good_trial_reinstates_it(rig, quick_trials):
    bad, good = await rig.scripted(reply(500)), await rig.scripted()
    await rig.start(bad, good)
    await send_until(rig, lambda: rig.health(bad).ejected_for)
    await until(lambda: rig.fleet.report.condemned)
    assert rig.fleet.report.condemned == {bad.name: "it fails its requests"}
    bad.script = answer
    await until(lambda: not rig.fleet.report.condemned)
    await send_until(rig, lambda: rig.health(bad).strikes == 0)


async def test_a_hang_behind_a_good_health_check_is_noticed(rig, quick_trials):
    hung, good = await rig.scripted(hang), await rig.scripted()
    await rig.start(hung, chat=model(stall_timeout=0.2))
    request = await rig.begin()
    await until(lambda: rig.fleet.report.condemned)
    assert rig.fleet.report.condemned == {hung.name: "it hangs"}
    assert hung.requests[0].aborted
    await rig.publish(hung, good, chat=model())
    assert (await request).headers["x-sluice-replica"] == good.name


async def test_a_hang_mid_stream_ends_in_an_error_event(rig):
    engine = await rig.scripted(hang)
    engine.next.append(stream(chunk(), hang))
    await rig.start(engine)
    async with rig.open_stream() as response:
        await rig.publish(engine, chat=model(stall_timeout=0.2))
        assert b"has stopped answering" in await response.read()
    assert await rig.at_rest()


async def test_an_engine_that_is_already_out_can_still_be_found_hung(rig):
    engine = await rig.scripted(hang)
    await rig.start(engine)
    request = await rig.begin()
    await until(lambda: engine.requests)
    engine.health = reply(503)
    rig.health(engine).reachable = False
    await rig.publish(engine, chat=model(stall_timeout=0.2))
    await until(lambda: engine.requests[0].aborted)
    await rig.publish(await rig.scripted(), chat=model())
    assert (await request).status == 200


async def test_a_long_silent_answer_is_no_hang_while_trials_are_answered(rig):
    rig.clock = ScaledClock(1000)  # so a stall is soon noticed, but a trial has 20 real seconds
    finished, engine = asyncio.Event(), await rig.scripted()
    engine.next.append(after(finished))
    await rig.start(engine, chat=model(stall_timeout=40), bounds={"silenceTimeout": "none"})
    request = await rig.begin()
    await until(lambda: len(engine.probes) >= 3)
    finished.set()
    assert ((await request).status, len(engine.requests)) == (200, 1)


async def test_a_long_silent_answer_is_no_hang_while_the_metrics_move(rig):
    finished, readings = asyncio.Event(), []

    async def metrics(request):
        readings.append(request)
        return web.Response(text=f"vllm:generation_tokens_total {len(readings)}\n")

    engine = await rig.scripted(after(finished))
    engine.metrics = metrics
    await rig.start(engine, chat=model(stall_timeout=0.05))
    request = await rig.begin()
    await until(lambda: len(readings) > 6)
    finished.set()
    assert ((await request).status, engine.probes) == (200, [])


async def test_a_trial_makes_a_decode_engine_do_real_work(rig):
    engine = await rig.scripted()
    await rig.start(backend(engine, stage="decode"))
    assert await rig.router.engines[engine.name].trial() == 200
    assert engine.probes[0].body["kv_transfer_params"] == COMPUTE_HERE
