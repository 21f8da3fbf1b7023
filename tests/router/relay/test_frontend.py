"""Queueing, rejections, and clients that leave or lag."""

import asyncio

import pytest
from aiohttp import web

from router.request.body import Body, Route
from router.request.caller import Caller
from tests.router.rig import model, until
from tests.router.scripted import SSE, after, chunk, hang


@pytest.fixture
async def engine(rig):
    """An engine that holds its first request for ever, and answers the rest."""
    engine = await rig.scripted()
    engine.next.append(hang)
    return engine


def assert_rejected(got, status, reason):
    assert (got.status, got.error["code"]) == (status, reason)
    assert got.headers["x-llm-d-request-dropped-reason"] == reason
    assert int(got.headers["retry-after"]) > 0


@pytest.mark.parametrize(
    ("bound", "reason"),
    [("maxRequests", "rejected-saturated"), ("maxRequestsPerFlow", "rejected-flow-limit")],
)
async def test_a_full_queue_rejects(rig, engine, bound, reason):
    await rig.start(engine, chat=model(limit=1, **{bound: 1}))
    await rig.begin()
    await rig.begin()
    assert_rejected(await rig.complete(stream=True), 429, reason)
    assert await rig.metric("requests_total", outcome=reason) == 1


async def test_a_request_waits_no_longer_than_its_ttl(rig, engine):
    await rig.start(engine, chat=model(limit=1, defaultRequestTTL="20ms"))
    await rig.begin()
    assert_rejected(await rig.complete(), 429, "rejected-ttl-expired")
    await rig.publish()
    assert_rejected(await rig.complete(), 503, "rejected-no-endpoints")


async def test_a_request_waits_for_a_first_replica(rig):
    await rig.start()
    waiting = await rig.begin()
    await rig.publish(await rig.scripted())
    assert (await waiting).status == 200


async def test_removing_a_model_rejects_its_queue(rig):
    await rig.start()
    waiting = await rig.begin()
    await rig.publish(other=model())
    assert_rejected(await waiting, 503, "rejected-no-endpoints")


async def test_a_client_that_leaves_the_queue_never_reaches_the_engine(rig, engine):
    await rig.start(engine, chat=model(limit=1))
    running, leaving, staying = [
        await rig.begin(name) for name in ("running", "leaving", "staying")
    ]
    await until(lambda: engine.requests)
    leaving.cancel()
    await until(lambda: rig.open_requests == 2)
    running.cancel()
    assert (await staying).status == 200
    assert engine.prompts == ["running", "staying"]
    assert await rig.metric("requests_total", outcome="cancelled") == 2


@pytest.mark.parametrize("turns", range(-1, 8))
async def test_a_client_that_leaves_around_its_dispatch_frees_its_place(rig, turns):
    engine = await rig.scripted(hang)
    await rig.start(engine, chat=model(limit=1))
    body = Body(Route.COMPLETIONS, b'{"model": "chat", "prompt": "a"}')
    first, second = (
        asyncio.create_task(rig.front.serve(body, Caller("id"), None)) for _ in range(2)
    )
    await until(lambda: engine.requests)
    first.cancel()
    for _ in range(turns + 1):
        await asyncio.sleep(0)
    second.cancel()
    assert await rig.at_rest()
    await until(lambda: all(seen.aborted for seen in engine.requests))


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_client_that_leaves_stops_the_engine(rig, streamed):
    engine = await rig.simulated(speed=1)
    await rig.start(engine)
    request = await rig.begin(stream=streamed, max_tokens=100_000)
    await until(lambda: engine.scheduler.totals.generated_tokens > 5)
    request.cancel()
    assert await rig.at_rest()
    await until(lambda: not engine.scheduler.running)
    assert engine.scheduler.totals.finished == 0


async def test_a_client_that_leaves_mid_body_is_never_queued(rig, engine):
    await rig.start(engine)
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    body = b'{"model": "chat", "prompt": "a"}'
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 99\r\n\r\n" + body)
    writer.write_eof()
    await reader.read()
    writer.close()
    assert (await rig.metric("requests_total"), rig.open_requests, engine.requests) == (0, 0, [])


async def test_a_slow_reader_slows_only_itself(rig):
    blocked = asyncio.Event()

    async def endless(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for _ in range(2000):  # far more than the sockets on the way can hold
            writing = asyncio.ensure_future(response.write(chunk("x" * 100_000)))
            if not (await asyncio.wait([writing], timeout=0.2))[0]:
                blocked.set()
                await writing
        return response

    engine = await rig.scripted()
    engine.next.append(endless)
    await rig.start(engine)
    async with rig.open_stream():
        await until(blocked.is_set)
        assert (await rig.complete(stream=True)).events[-1] == "DONE"
        await until(lambda: rig.open_requests == 1)
    assert await rig.at_rest()
    await until(lambda: engine.requests[0].aborted)


async def test_a_flood_does_not_hold_up_another_tenant(rig):
    opened = asyncio.Event()
    engine = await rig.scripted(after(opened))
    await rig.start(engine, chat=model(limit=1))
    tenants = ["flood"] * 20 + ["other"]
    requests = [await rig.begin(name, {"x-sluice-tenant": name}) for name in tenants]
    opened.set()
    assert {each.status for each in await asyncio.gather(*requests)} == {200}
    assert engine.prompts.index("other") <= 2


async def test_priority_and_then_the_ttft_target_order_the_queue(rig):
    opened = asyncio.Event()
    engine = await rig.scripted(after(opened))
    await rig.start(engine, chat=model(limit=1, objectives=[{"name": "hot", "priority": 1}]))
    requests = [
        await rig.begin("running"),
        await rig.begin("plain"),
        await rig.begin("soon", {"x-sluice-ttft-ms": "1"}),
        await rig.begin("hot", {"x-sluice-objective": "hot"}),
    ]
    opened.set()
    await asyncio.gather(*requests)
    assert engine.prompts == ["running", "hot", "soon", "plain"]
