"""A gateway that dies or freezes, and a Router that is replaced."""

import asyncio
import dataclasses

import pytest

from router.clock import now
from router.flow.config import TenantLimits
from router.table import Scale
from tests.router.pausing import BATCH, URGENT, one_place
from tests.router.rig import ADMIN, backend, config, model, until
from tests.router.scripted import DONE, after, chunk, hang, stream, usage


def tokens(count, **fields):
    return chunk(usage=usage(3, count), **fields)


def until_opened(gate):
    """Return a script that writes seven tokens, waits for `gate`, and ends with nine."""
    return stream(tokens(7), gate, tokens(9, finish="stop"), DONE)


def offer(rig, *backends, **settings):
    rig.offer(backends, config(**settings) if settings else rig.fleet.table.config)


async def test_a_dead_gateways_room_is_freed_and_its_requests_recorded(rig):
    engine = await rig.scripted()
    engine.next.append(stream(tokens(7), hang))
    await rig.start(engine, chat=model(limit=1))
    doomed, other = rig.gateways
    await rig.begin("running", stream=True)
    await rig.begin("waiting")
    await until(lambda: rig.load(engine).tokens == 10)
    unaffected = await rig.through(other).begin("unaffected")
    doomed.cable.cut()
    assert (await unaffected).status == 200
    assert await rig.at_rest()
    assert engine.prompts == ["running", "unaffected"]
    assert await rig.metric("requests_total", outcome="cancelled") == 2
    assert (await rig.metric("output_tokens_total"), await rig.metric("gateways")) == (7 + 2, 1)


@pytest.mark.parametrize("thaws", [True, False])
async def test_a_frozen_gateways_room_is_freed_and_each_request_is_recorded_once(rig, thaws):
    engine = await rig.scripted()
    engine.next.append(until_opened(opened := asyncio.Event()))
    await rig.start(engine, chat=model(limit=1))
    frozen, other = rig.gateways
    requests = [await rig.begin(stream=True), await rig.begin()]
    await until(lambda: engine.requests)
    frozen.cable.freeze()
    requests.append(await rig.begin_at_gateway())
    assert (await rig.through(other).complete()).status == 200
    assert await rig.metric("requests_total") == 1
    if thaws:
        frozen.cable.thaw()
        await until(lambda: rig.open_requests == 3)
        assert (await rig.metric("in_flight"), await rig.metric("queue_size")) == (1, 2)
        opened.set()
        assert {each.status for each in await asyncio.gather(*requests)} == {200}
        assert await rig.at_rest()
    else:
        frozen.cable.cut()
        await until(lambda: len(rig.router.gateways.links) == 1)
    assert await rig.metric("requests_total") == (4 if thaws else 3)


async def limit(rig, engine, **limits):
    tenants = {"default": TenantLimits.model_validate(limits)}
    rig.offer([engine], dataclasses.replace(rig.fleet.table.config, limits=tenants))
    await until(lambda: rig.front.config.limits)


@pytest.mark.slow
async def test_a_budget_counts_a_stream_once_however_often_its_gateway_is_given_up_on(rig):
    await rig.start(engine := await rig.scripted(until_opened(opened := asyncio.Event())))
    await limit(rig, engine, tokensPerMonth=1000)
    request, cable = await rig.begin(stream=True), rig.gateways[0].cable
    await until(lambda: rig.load(engine).tokens == 10)
    for _ in range(2):
        cable.freeze()
        await until(lambda: not rig.open_requests)
        cable.thaw()
        await until(lambda: rig.open_requests)
    opened.set()
    assert ((await request).status, await rig.at_rest()) == (200, True)
    assert await rig.metric("limit_used") == 3 + 9


async def test_a_budget_counts_what_ended_while_its_gateway_was_given_up_on(rig, tmp_path):
    rig.ledger = tmp_path / "usage.db"
    await rig.start(engine := await rig.scripted(until_opened(opened := asyncio.Event())))
    await limit(rig, engine, tokensPerMonth=1000)
    request, cable = await rig.begin(stream=True), rig.gateways[0].cable
    await until(lambda: rig.load(engine).tokens == 10)
    cable.freeze()
    await until(lambda: not rig.open_requests)
    opened.set()
    await request
    cable.thaw()
    accounts = rig.router.snapshots.accounts
    await until(lambda: accounts(now())[0].limits["tokensPerMonth"].used == 3 + 9)
    assert len(rig.router.snapshots.budget_identities()) == 1


async def test_no_request_is_lost_with_the_router(rig):
    early, late = asyncio.Event(), asyncio.Event()
    engine = await rig.scripted()
    engine.next.extend([until_opened(early), until_opened(late)])
    await rig.start(engine, chat=model(limit=2))
    ends_meanwhile = await rig.begin("ends meanwhile", stream=True)
    await until(lambda: engine.requests)
    requests = [await rig.begin("runs on", stream=True), await rig.begin("waits")]
    leaves = await rig.through(rig.gateways[1]).begin("leaves")
    await until(lambda: rig.load(engine).tokens == 20)

    await rig.kill_router()
    early.set()
    assert (await ends_meanwhile).events[-1] == "DONE"
    leaves.cancel()
    await until(lambda: not rig.front.open_records)
    requests.append(await rig.begin_at_gateway("comes meanwhile"))
    offer(rig, engine, chat=model(limit=1))
    await rig.replace_router()

    assert (await rig.metric("in_flight"), await rig.metric("queue_size")) == (1, 2)
    assert rig.load(engine).tokens == 10
    late.set()
    assert {each.status for each in await asyncio.gather(*requests)} == {200}
    assert engine.prompts == ["ends meanwhile", "runs on", "waits", "comes meanwhile"]
    assert await rig.at_rest()
    assert await rig.metric("requests_total", outcome="completed") == 4
    assert await rig.metric("requests_total", outcome="cancelled") == 1
    assert await rig.metric("output_tokens_total") == 9 + 9 + 2 + 2


async def test_a_dispatch_or_a_record_that_dies_with_the_router_is_made_up_for(rig):
    rig.set_timings(silent_heartbeats=10**6)
    engine = await rig.scripted()
    engine.next.append(after(opened := asyncio.Event()))
    await rig.start(engine)
    assert (await rig.through(rig.gateways[1]).get("/health")).status == 200
    unrecorded = await rig.begin()
    await until(lambda: engine.requests)
    (cable := rig.gateways[1].cable).down.clear()
    undispatched = await rig.begin()
    cable.freeze()
    opened.set()
    await unrecorded
    await rig.kill_router()
    await rig.replace_router()
    assert (await undispatched).status == 200
    assert (await rig.metric("requests_total"), len(engine.requests)) == (2, 2)


async def test_a_record_that_was_stored_is_not_sent_again(rig):
    await rig.start(await rig.scripted())
    await rig.complete()
    await until(lambda: not rig.gateways[0].owner.control.unstored_records)
    await rig.kill_router()
    await rig.replace_router()
    assert await rig.metric("requests_total") == 0


async def test_load_is_unknown_until_every_gateway_has_reported(rig):
    engine, idle = await rig.scripted(hang), await rig.scripted()
    await rig.start(engine, chat=model(limit=1, maxRequests=1))
    first, second = rig.gateways
    await rig.through(second).begin("running")
    await until(lambda: engine.requests)
    await rig.kill_router()
    await rig.through(first).begin_at_gateway("waiting")
    offer(rig, engine, backend(idle, draining=True))
    rig.fleet.table = dataclasses.replace(rig.fleet.table, scales=(Scale("chat", "r", 1, {}, {}),))

    await rig.start_router()
    await rig.reconnect(first)
    await until(lambda: rig.fleet.report.version == rig.fleet.table.version)
    assert (rig.fleet.report.busy, rig.fleet.report.traffic) == ({engine.name, idle.name}, {})
    assert not (await rig.get("/admin/status", ADMIN)).json["gateways"]["loadKnown"]

    await rig.reconnect(second)
    await until(lambda: rig.fleet.report.traffic)
    assert rig.fleet.report.busy == {engine.name}
    assert (engine.prompts, await rig.metric("queue_size")) == (["running"], 1)


async def test_a_new_router_does_not_wait_for_ever_and_adopts_a_latecomer(rig):
    engine = await rig.scripted()
    engine.next.append(hang)
    await rig.start(engine)
    first, late = rig.gateways
    await rig.through(late).begin()
    await until(lambda: engine.requests)
    await rig.kill_router()
    rig.set_timings(gateway_wait=0.05)
    await rig.start_router()
    await rig.reconnect(first)
    assert (await rig.through(first).complete()).status == 200
    await rig.reconnect(late)
    assert await rig.metric("in_flight") == 1


async def test_a_new_router_can_pause_a_request_that_the_last_one_began(rig):
    await rig.start(engine := await rig.scripted(), chat=one_place())
    await rig.complete("first")  # so that the two Routers number the next attempt differently
    engine.next.append(hang)
    batch = await rig.begin("batch", BATCH)
    await until(lambda: len(engine.requests) == 2)
    await rig.kill_router()
    await rig.replace_router()
    await rig.through(rig.gateways[1]).complete("urgent", URGENT)
    assert ((await batch).status, await rig.metric("pauses_total")) == (200, 1)
    assert engine.prompts == ["first", "batch", "urgent", "batch"]


async def test_a_request_leaves_an_engine_that_stopped_while_there_was_no_router(rig):
    await rig.start(stopped := await rig.scripted(hang))
    request = await rig.begin()
    await until(lambda: stopped.requests)
    await rig.kill_router()
    offer(rig, successor := await rig.scripted())
    await rig.replace_router()
    assert ((await request).status, len(successor.requests)) == (200, 1)


async def test_an_engine_of_a_removed_model_stays_busy_until_its_stream_ends(rig):
    engine = await rig.scripted(until_opened(opened := asyncio.Event()))
    await rig.start(engine)
    request = await rig.begin(stream=True)
    await until(lambda: engine.requests)
    await rig.kill_router()
    offer(rig, backend(engine, draining=True), other=model())
    await rig.replace_router()
    rig.fleet.report = None
    await until(lambda: rig.fleet.report)
    assert rig.fleet.report.busy == {engine.name}
    opened.set()
    assert (await request).events[-1] == "DONE"
    await until(lambda: not rig.fleet.report.busy)


async def test_with_no_router_a_gateway_holds_a_bounded_queue_for_a_bounded_time(rig):
    rig.set_timings(admin_router_wait=0)
    await rig.start(await rig.scripted(), chat=model(maxRequests=1))
    await rig.kill_router()
    held = await rig.begin_at_gateway()
    assert (await rig.complete()).error["code"] == "rejected-saturated"
    paths = ("/health", "/v1/models", "/ready", "/metrics")
    assert [(await rig.get(path)).status for path in paths] == [200, 200, 503, 503]
    gateway = rig.gateways[0].owner
    gateway.timings = dataclasses.replace(rig.timings, router_wait_heartbeats=0)
    assert ((await held).status, (await rig.get("/health")).status) == (503, 503)
    gateway.timings = rig.timings
    await rig.replace_router()
    assert (await rig.complete()).status == 200
    assert await rig.metric("requests_total") == 3


@pytest.mark.parametrize("method", ["GET", "PUT"])
async def test_an_admins_request_waits_for_the_next_router(rig, method):
    rig.set_timings(admin_router_wait=60)
    await rig.start()
    await rig.kill_router()
    asked = asyncio.create_task(rig.request(method, "/admin/config", json={}, headers=ADMIN))
    assert (await rig.get("/health")).json == {"status": "waiting-for-router"}
    await rig.replace_router()
    assert (await asked).status == 200


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("PUT", 503)])
async def test_only_a_read_is_sent_again_if_the_router_dies_with_it(rig, method, status):
    rig.set_timings(admin_router_wait=60)
    await rig.start()
    answer, heard = rig.fleet.admin, asyncio.Event()
    rig.fleet.admin = lambda *call: heard.set() or asyncio.Future()
    asked = asyncio.create_task(rig.request(method, "/admin/config", json={}, headers=ADMIN))
    await heard.wait()
    rig.fleet.admin = answer
    await rig.kill_router()
    await rig.replace_router()
    assert (await asked).status == status


async def test_a_router_that_hangs_does_not_hang_the_health_check(rig):
    await rig.start()
    rig.gateways[0].cable.freeze()
    assert (await rig.get("/health")).json == {"status": "waiting-for-router"}


@pytest.mark.parametrize("wakes", [True, False])
async def test_what_comes_while_the_router_hangs_is_bounded_and_then_limited(rig, wakes):
    await rig.start(engine := await rig.scripted(), chat=model(maxRequests=2))
    await limit(rig, engine, requestsPerMinute=1)
    ingress = rig.gateways[0]
    ingress.cable.down.clear()
    await until(lambda: not ingress.owner.connected)
    held = [await rig.begin_at_gateway() for _ in range(2)]
    async with asyncio.timeout(20):
        assert (await rig.complete()).error["code"] == "rejected-saturated"
        if wakes:
            ingress.cable.thaw()
        else:
            await rig.kill_router()
            await rig.replace_router()
        assert [each.status for each in await asyncio.gather(*held)] == [200, 429]


async def test_a_new_router_explains_what_it_has_taken_over(rig):
    await rig.start(engine := await rig.scripted(hang))
    await rig.begin(headers={"x-request-id": "r"})
    await until(lambda: engine.requests)
    await rig.router.close()
    await rig.start_router()
    await until(lambda: rig.router.gateways.load_known)
    (found,) = (await rig.get("/admin/requests/r", ADMIN)).json["requests"]
    assert found["outcome"] == "running"
    assert found["attempts"] == [{"after": "restart", "waitedOn": {}, "replica": "e0"}]
