"""Backends that come and go."""

import asyncio
import gc
import weakref

import pytest

from router.config.secrets import SecretRef
from tests.router.rig import ADMIN, backend, model, until
from tests.router.scripted import DONE, after, chunk, hang, reply, stream

KEY = "the-engines-key"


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
