"""Two gateways and one Router, while all three live."""

import asyncio
import dataclasses

import pytest

from router.table import AdminReply
from tests.router.cable import Cable
from tests.router.pausing import URGENT
from tests.router.rig import ADMIN, backend, config, model, until
from tests.router.scripted import DONE, after, chunk, hang, stream, usage


async def test_a_limit_holds_in_total_and_either_gateway_shows_it_all(rig):
    await rig.start(engine := await rig.scripted(hang), chat=model(limit=3, maxRequests=3))
    for ingress in rig.gateways * 3:
        await rig.through(ingress).begin()
    await until(lambda: len(engine.requests) == 3)
    for ingress in rig.gateways:
        assert (await rig.through(ingress).complete()).status == 429
        assert [await rig.metric(n) for n in ("in_flight", "queue_size", "gateways")] == [3, 3, 2]
        status = (await rig.get("/admin/status", ADMIN)).json
        assert [each["requests"] for each in status["gateways"]["connected"]] == [3, 3]
    assert len(engine.requests) == 3


async def test_a_flood_on_one_gateway_does_not_hold_up_a_tenant_on_the_other(rig):
    engine = await rig.scripted(after(opened := asyncio.Event()))
    await rig.start(engine, chat=model(limit=1))
    requests = [await rig.begin("flood", {"x-sluice-tenant": "flood"}) for _ in range(10)]
    requests.append(await rig.through(rig.gateways[1]).begin("other", {"x-sluice-tenant": "other"}))
    opened.set()
    assert {each.status for each in await asyncio.gather(*requests)} == {200}
    assert engine.prompts.index("other") <= 2


async def test_neither_bodies_nor_tokens_reach_the_router(rig):
    rig.set_timings(gateway_progress_interval=600)
    events = [chunk("said", usage=usage(3, count)) for count in range(1, 500)]
    steps = (step for event in events for step in (event, lambda _: asyncio.sleep(0)))
    last = chunk(finish="stop", usage=usage(3, 500))
    await rig.start(await rig.scripted(stream(*steps, last, DONE)))
    assert (await rig.complete("asked", stream=True)).status == 200
    assert (await rig.request("PUT", "/admin/config", data=b"asked")).status == 401
    assert (await rig.request("POST", "/elsewhere", data=b"asked")).status == 404
    assert await rig.metric("output_tokens_total") == 500
    sent = rig.gateways[0].cable.to_router
    assert (b"asked" in sent, b"said" in sent, sent.count(b"Progressed")) == (False, False, 2)


async def test_a_change_is_in_force_on_every_gateway_when_its_reply_comes(rig):
    rig.set_timings(silent_heartbeats=10**6)
    await rig.start(await rig.scripted())
    (slow := rig.gateways[1]).cable.down.clear()
    changing = asyncio.create_task(add_objective(rig))
    await until(lambda: "urgent" in rig.front.config.models["chat"].objectives)
    assert (await rig.complete(headers=URGENT)).status == 200
    assert not changing.done()
    slow.cable.thaw()
    assert (await changing).status == 200
    assert (await rig.through(slow).complete(headers=URGENT)).status == 200


async def test_a_frozen_gateway_does_not_hold_a_change_up_for_ever(rig):
    await rig.start(await rig.scripted())
    rig.gateways[1].cable.freeze()
    assert (await add_objective(rig)).status == 200


async def add_objective(rig):
    changed = config(chat=model(objectives=[{"name": "urgent", "priority": 3}]))
    table = dataclasses.replace(rig.fleet.table, version=2, config=changed)
    rig.fleet.reply = AdminReply(200, {}, '"2"', table)
    return await rig.request("PUT", "/admin/objectives/urgent", json={}, headers=ADMIN)


async def test_a_dispatch_may_arrive_just_as_its_engine_is_unlisted(rig):
    engine = await rig.scripted()
    await rig.start(backend(engine, external=True))
    await until(lambda: rig.router.snapshots.can_serve("chat", None))
    (cable := rig.gateways[0].cable).down.clear()
    request = await rig.begin()
    for backends in ([], [await rig.scripted()]):
        rig.offer(backends, rig.fleet.table.config)
        await until(lambda: rig.fleet.report.version == rig.fleet.table.version)
    cable.thaw()
    assert ((await request).status, len(engine.requests)) == (200, 1)


@pytest.mark.parametrize("greeting", [b"x" * 32, b""], ids=["wrong", "none"])
async def test_a_stranger_is_told_nothing(rig, greeting):
    await rig.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.router_address.port)
    writer.write(greeting)
    assert await reader.read() == b""
    writer.close()
    assert len(rig.router.gateways.links) == 2


async def test_a_gateway_takes_no_config_from_a_stranger(rig):
    await rig.start()
    rig.router_address = dataclasses.replace(rig.router_address, routers_password=b"x" * 32)
    cable = Cable()
    joining = asyncio.create_task(rig.add_gateway(cable))
    await until(lambda: cable.connections > 3)
    assert not joining.done()
    joining.cancel()
