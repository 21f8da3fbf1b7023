"""The bill when a gateway or the Router dies."""

import asyncio
from dataclasses import replace

import pytest

from router.clock import now
from router.config.routing import Retention
from router.flow.config import TenantLimits
from tests.router.rig import config, model, until
from tests.router.scripted import chunk, hang, stream, usage
from tests.router.usage.ledgers import kept_rows, on_disk
from tests.router.usage.test_billing import rows
from tests.router.usage.test_faults import locked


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
    await until(lambda: not rig.open_requests)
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


async def start_limited(rig, path, engine, retention=None, **limits):
    rig.ledger = path
    await rig.start(engine)
    limited = {"default": TenantLimits.model_validate(limits)}
    rig.offer([engine], replace(config(), limits=limited, usage=Retention(**retention or {})))
    await rig.publish(engine)


def used(rig, name):
    return rig.router.snapshots.accounts(now())[0].limits[name].used


async def until_stored(rig):
    await until(lambda: not any(each.owner.control.unstored_records for each in rig.gateways))


async def test_a_record_is_kept_by_its_gateway_for_as_long_as_the_ledger_cannot_take_it(
    rig, path, caplog
):
    rig.set_timings(heartbeat_interval=0.01, silent_heartbeats=10**6)
    rig.ledger = path
    await rig.start(await rig.scripted())
    with locked(path):
        await rig.complete()
        await until(lambda: rig.router.usage.problem)
        assert rig.gateways[0].owner.control.unstored_records == 1
        await rig.kill_router()
    await rig.replace_router()
    await until_stored(rig)
    assert kept_rows(path) == on_disk(path).completed == 1
    assert "cannot be written" in caplog.text
    caplog.clear()


async def test_a_gateway_that_was_taken_for_dead_and_returns_is_billed_once(rig, path):
    opened = asyncio.Event()
    script = stream(chunk(usage=usage(3, 7)), opened, chunk("a", "stop", usage=usage(3, 9)))
    await start_limited(rig, path, await rig.scripted(script), tokensPerMonth=10**9)
    request = await rig.begin(stream=True)
    await until(lambda: rig.router.snapshots.replica("chat", "e0").tokens == 10)
    rig.gateways[0].cable.cut()
    await until(lambda: rig.router.usage.stored)
    await rig.reconnect(rig.gateways[0])
    opened.set()
    await request
    await until_stored(rig)
    (row,) = await rows(rig, 1)
    assert (row.outcome, row.output_tokens, row.estimated) == ("completed", 9, False)
    assert (on_disk(path).requests, used(rig, "tokensPerMonth")) == (1, 12)


@pytest.mark.parametrize("retention", [None, {"maxRows": 1}])
async def test_a_restart_refills_no_allowance_and_counts_nothing_twice(rig, path, retention):
    rig.set_timings(silent_heartbeats=10**6)
    engine = await rig.scripted()
    await start_limited(rig, path, engine, retention, requestsPerMinute=6)
    for _ in range(2):  # these are only in the ledger
        await rig.complete()
    await until_stored(rig)
    opened = asyncio.Event()
    engine.next.extend([stream(opened, chunk("a", "stop")), hang])
    ends_meanwhile = await rig.begin(stream=True)
    await until(lambda: len(engine.requests) == 3)
    await rig.begin("runs on")
    await until(lambda: len(engine.requests) == 4)
    await rig.complete()  # this one is in the ledger, and also still with its gateway
    await rig.in_step()

    await rig.kill_router()
    opened.set()
    await ends_meanwhile
    waiting = [await rig.begin_at_gateway() for _ in range(3)]
    await rig.replace_router()
    assert [(await each).status for each in waiting] == [200, 429, 429]


async def test_a_tenant_that_was_ahead_of_its_share_stays_behind_after_a_restart(rig, path):
    rig.ledger = path
    engine = await rig.scripted()
    await rig.start(engine, tenants=["a", "b"], chat=model(limit=1))
    engine.next.append(stream(opened := asyncio.Event(), chunk("a", "stop", usage=usage(3, 900))))
    requests = [
        await rig.begin(tenant, {"x-sluice-tenant": tenant}, stream=True) for tenant in "aabb"
    ]
    await rig.kill_router()
    opened.set()
    await requests[0]
    await rig.replace_router()
    await asyncio.gather(*requests)
    assert "".join(engine.prompts) == "abba"
