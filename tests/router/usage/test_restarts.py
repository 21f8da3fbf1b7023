"""The bill when a gateway or the Router dies."""

import asyncio

import pytest

from tests.router.rig import until
from tests.router.scripted import chunk, hang, stream, usage
from tests.router.usage.test_billing import rows


@pytest.fixture
def gateways():
    return 2


async def test_a_record_that_two_routers_take_is_billed_once(rig, path):
    rig.set_timings(silent_heartbeats=10**6)
    rig.ledger = path
    opened = asyncio.Event()
    engine = await rig.scripted(stream(opened, chunk("a", "stop")))
    await rig.start(engine)
    request = await rig.begin(stream=True)
    await until(lambda: engine.requests)
    rig.gateways[0].cable.down.clear()  # so the gateway never hears that it was stored
    opened.set()
    await request
    assert await rig.at_rest()
    await rig.kill_router()
    await rig.replace_router()
    assert await rig.metric("requests_total") == 1
    assert len(await rows(rig, 1)) == 1


async def test_a_dead_gateways_stream_is_billed_by_an_estimate(rig, path):
    rig.ledger = path
    await rig.start(await rig.scripted(stream(chunk(usage=usage(3, 7)), hang)))
    await rig.begin(stream=True)
    await until(lambda: rig.router.snapshots.replica("chat", "e0").tokens == 10)
    rig.gateways[0].cable.cut()
    (row,) = await rows(rig.through(rig.gateways[1]), 1)
    assert (row.outcome, row.input_tokens, row.output_tokens) == ("cancelled", 3, 7)
    assert row.estimated
