"""Engines that fail, hang and recover."""

import asyncio
import itertools

import pytest
from aiohttp import web

from router.engines import monitor
from router.engines.client import COMPUTE_HERE, DISTINCT_FAILURES
from tests.router.rig import backend, model, until
from tests.router.scripted import after, answer, chunk, hang, reply, stream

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


async def test_a_busy_engines_metrics_reach_the_ledger(rig):
    engine = await rig.simulated(speed=1, num_gpu_blocks_override=10_000, block_size=16)
    await rig.start(engine)
    await rig.begin(max_tokens=100_000)
    replica = rig.router.driver._core._models["chat"].pool.replicas[engine.name]
    await until(lambda: replica.reading and replica.reading.kv_usage > 0)
    assert replica.reading.kv_capacity == 160_000


async def test_a_watch_outlives_an_error(rig, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr(monitor, "parse_metrics", None)
        await rig.start(engine := await rig.simulated())
        await until(lambda: "Could not check on e0" in caplog.text)
    await until(lambda: rig.router.driver._core._models["chat"].pool.replicas[engine.name].reading)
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


async def test_a_second_tenant_bears_out_failures_that_no_retry_can(rig):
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


async def test_a_long_silent_answer_is_no_hang_while_trials_are_answered(rig, monkeypatch):
    trial = monitor.EngineMonitor._trial
    monkeypatch.setattr(monitor.EngineMonitor, "_trial", lambda self, _: trial(self, 20))
    finished, engine = asyncio.Event(), await rig.scripted()
    engine.next.append(after(finished))
    await rig.start(engine, chat=model(stall_timeout=0.05))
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
