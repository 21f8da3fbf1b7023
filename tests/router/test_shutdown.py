"""A gateway that is told to stop."""

import asyncio
import dataclasses

import pytest

from router.flow.config import TenantLimits
from router.gateway import Gateway
from router.router import Router
from router.usage import database
from router.usage.database import reading
from tests.router.pausing import BATCH, URGENT, one_place, past_some_text
from tests.router.rig import Reply, config, model, until
from tests.router.scripted import DONE, after, chunk, drop, hang, stream, usage

REASON = "rejected-shutting-down"
LONG = 600

two_gateways = pytest.mark.parametrize("gateways", [2])


async def stopping(rig, timeout=LONG):
    """Begin to drain the front end, and return the task that does it."""
    draining = asyncio.create_task(rig.front.drain(timeout))
    await until(lambda: rig.front.stopping)
    return draining


def assert_rejected(reply):
    assert (reply.status, reply.error["code"]) == (503, REASON)
    assert reply.headers["x-llm-d-request-dropped-reason"] == REASON
    assert reply.headers["retry-after"] == "1"


def billed(rig):
    with reading(rig.ledger) as db:
        return sorted((row.outcome, row.output_tokens) for row in database.read_rows(db, 0, 2e10))


async def test_what_waits_or_comes_is_rejected_while_a_stream_finishes(rig):
    engine = await rig.scripted(
        stream(chunk(), finish := asyncio.Event(), chunk("b", "stop"), DONE)
    )
    await rig.start(engine, chat=model(limit=1))
    running = await rig.begin(stream=True)
    queued = [await rig.begin(stream=streamed) for streamed in (True, False)]

    draining = await stopping(rig)
    for reply in (*await asyncio.gather(*queued), await rig.complete()):
        assert_rejected(reply)
    assert not draining.done()

    finish.set()
    assert (await running).events[-1] == "DONE"
    await draining
    assert await rig.at_rest()
    assert len(engine.requests) == 1
    assert await rig.metric("requests_total", outcome=REASON) == 2
    assert await rig.metric("turned_away_total", code=REASON) == 1


async def test_a_draining_gateway_is_no_longer_ready(rig):
    await rig.start(await rig.scripted())
    assert (await rig.get("/ready")).status == 200
    await rig.front.drain(LONG)
    assert [(await rig.get(path)).status for path in ("/ready", "/health")] == [503, 200]


@pytest.mark.parametrize("limits", [{"concurrency": 1}, {"requestsPerMinute": 1}])
async def test_a_call_throttled_by_its_tenants_limit_is_rejected(rig, limits):
    engine = await rig.scripted(hang)
    await rig.start(engine)
    settings = config(chat=model(objectives=[{"name": "patient", "ttl": "none"}]))
    limited = {"default": TenantLimits.model_validate(limits)}
    rig.offer([engine], dataclasses.replace(settings, limits=limited))
    await until(lambda: rig.front.config.limits)
    await rig.begin()
    body = {"model": "chat", "prompt": "Hello"}
    call = asyncio.create_task(rig.handle.completions(body, objective="patient"))
    await until(lambda: rig.open_requests == 2)

    draining = await stopping(rig)
    with pytest.raises(RuntimeError) as caught:
        await call
    assert vars(caught.value) == {"status": 503, "reason": REASON, "retry_after": 1}
    draining.cancel()


async def test_a_paused_stream_ends_with_an_error_event(rig):
    await rig.start(await rig.simulated(speed=1), chat=one_place())
    long = {"max_tokens": 2000, "stream": True}
    body = {"model": "chat", "prompt": "Hello", **long}
    async with rig.http.post("/v1/completions", json=body, headers=BATCH) as response:
        data = await past_some_text(response.content)
        await rig.begin(headers=URGENT, **long)
        async with asyncio.timeout(20):
            while not await rig.metric("pauses_total"):
                pass
        draining = await stopping(rig)
        events = Reply(200, {}, data + await response.content.read()).events
    assert events[-1]["error"]["code"] == REASON
    assert not draining.done()
    draining.cancel()


async def test_what_outlasts_the_timeout_gets_an_error_and_is_billed_for_what_it_got(rig, tmp_path):
    rig.ledger = tmp_path / "usage.db"
    engine = await rig.scripted(hang)
    engine.next += [stream(chunk(usage=usage(3, 7)), hang)] * 2
    await rig.start(engine)
    by_handle = await rig.handle.stream_completions({"model": "chat", "prompt": "Hello"})
    await anext(by_handle)
    async with rig.open_stream() as response:
        whole = await rig.begin()
        await until(lambda: len(engine.requests) == 3)
        await rig.front.drain(0.01)
        first, last = Reply(200, {}, await response.read()).events

    assert (first["choices"][0]["finish_reason"], last["error"]["code"]) == (None, REASON)
    assert_rejected(await whole)
    with pytest.raises(RuntimeError, match=REASON):
        await anext(by_handle)
    await until(lambda: all(seen.aborted for seen in engine.requests))
    assert await rig.at_rest()
    await rig.router.close()
    assert billed(rig) == [(REASON, 0), (REASON, 7), (REASON, 7)]


async def test_a_reader_that_has_stalled_does_not_hold_the_shutdown_up(rig):
    sent = asyncio.Event()

    async def mark(request):
        sent.set()

    await rig.start(
        await rig.scripted(stream(chunk("a" * 2**19), mark, *[chunk("a" * 2**19)] * 64, hang))
    )
    async with rig.open_stream():
        await sent.wait()
        async with asyncio.timeout(20):
            await rig.front.drain(0.2)
        assert await rig.at_rest()


async def test_a_request_whose_engine_fails_meanwhile_does_not_wait_for_another(rig):
    engine = await rig.scripted(after(fail := asyncio.Event(), drop))
    await rig.start(engine)
    request = await rig.begin()
    await until(lambda: engine.requests)
    draining = await stopping(rig)
    fail.set()
    assert_rejected(await request)
    await draining


@two_gateways
async def test_another_gateway_keeps_its_queue_and_cannot_pause_a_last_stream(rig):
    await rig.start(await rig.simulated(speed=1), chat=one_place())
    body = {"model": "chat", "prompt": "Hello", "max_tokens": 2000, "stream": True}
    async with rig.http.post("/v1/completions", json=body, headers=BATCH) as response:
        await past_some_text(response.content)
        draining = await stopping(rig)
        urgent = await rig.through(rig.gateways[1]).begin(headers=URGENT, max_tokens=1)
        await until(lambda: b"PauseDeclined" in rig.gateways[0].cable.to_router)
        assert not draining.done()
    assert (await urgent).status == 200


@two_gateways
async def test_a_gateway_rejects_with_no_router_and_stays_until_one_has_its_usage(rig, tmp_path):
    rig.ledger = tmp_path / "usage.db"
    engine = await rig.scripted(after(finish := asyncio.Event()))
    await rig.start(engine)
    running = await rig.begin()
    await until(lambda: engine.requests)
    await rig.kill_router()
    waiting = await rig.begin_at_gateway()

    draining = asyncio.create_task(rig.gateways[0].owner.drain(LONG, leeway=LONG))
    assert_rejected(await waiting)
    finish.set()
    assert (await running).status == 200
    assert not (await asyncio.wait([draining], timeout=0.15))[0]

    await rig.replace_router()
    await draining
    await rig.router.close()
    assert billed(rig) == [("completed", 2), (REASON, 0)]


@two_gateways
async def test_a_gateway_does_not_wait_for_ever_for_a_router(rig, caplog):
    await rig.start(await rig.scripted())
    await rig.kill_router()
    waiting = await rig.begin_at_gateway()
    await rig.gateways[0].owner.drain(0.01, leeway=0.01)
    assert_rejected(await waiting)
    assert "No Router took the usage of 1 requests" in caplog.text


@two_gateways
async def test_the_last_router_outlasts_its_gateways_but_not_for_ever(rig):
    await rig.start(await rig.scripted())
    outlasting = asyncio.create_task(rig.router.gateways.outlast(LONG))
    await rig.gateways[0].owner.close()
    await rig.router.gateways.outlast(0.1)
    assert not outlasting.done()
    await rig.gateways[1].owner.close()
    await outlasting


async def test_a_router_and_a_gateway_can_be_stopped_before_they_have_started(rig, tmp_path):
    router, gateway = Router(rig.fleet, 2, tmp_path / "usage.db"), Gateway("g", asyncio.Future)
    await router.gateways.outlast(LONG)
    await gateway.drain(LONG, LONG)
    await router.close()
    await gateway.close()
    assert gateway.front.stopping
