"""The Router and the tables that the fleet sends it."""

import asyncio

from router.router import Router
from tests.router.rig import ADMIN, model, until
from tests.router.scripted import hang


async def test_traffic_outlives_the_fleet(rig, caplog):
    await rig.start(engine := await rig.scripted())
    rig.fleet.down = True
    await until(lambda: "Could not hear from the fleet" in caplog.text)
    assert (await rig.complete()).status == 200
    assert (await rig.get("/admin/config", ADMIN)).status == 503
    assert (await rig.replicas())[engine.name]["state"] == "ready"
    rig.fleet.down = False
    await rig.publish()
    assert (await rig.get("/ready")).status == 503


async def test_an_older_table_is_ignored(rig):
    await rig.start()
    older = rig.fleet.table
    await rig.publish(await rig.scripted())
    rig.router.apply(older)
    assert rig.router.snapshots.can_serve("chat", None)


async def test_a_new_limit_applies_to_the_requests_that_wait(rig):
    await rig.start(engine := await rig.scripted(hang), chat=model(limit=1))
    for _ in range(3):
        await rig.begin()
    await rig.publish(engine, chat=model(limit=2))
    assert (await rig.metric("in_flight"), await rig.metric("queue_size")) == (2, 1)


async def test_a_router_that_never_got_a_table_can_be_closed(rig):
    router = Router(rig.fleet)
    starting = asyncio.create_task(router.start())
    await until(lambda: rig.fleet.report)
    assert not starting.done()
    starting.cancel()
    await router.close()
