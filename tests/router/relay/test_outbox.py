"""Streams whose clients do not read them, and streams that have nothing to say for long."""

import asyncio

import anthropic
import openai
import pytest

from router.errors import ApiError
from router.relay.outbox import KEEP_ALIVE, KEEP_ALIVE_INTERVAL
from router.request.body import Body, Route
from router.request.caller import Caller
from tests.router.pausing import BATCH, START, URGENT, one_place, rest, text_of
from tests.router.rig import HELLO, Reply, ScaledClock, model, until
from tests.router.scripted import DONE, after, chunk, hang, stream

STREAMED = b'{"model": "chat", "prompt": "Hello", "stream": true}'
TEXTS = [f"{n:1000}" for n in range(300)]


class Reader:
    """A client that takes nothing until it `reads`."""

    def __init__(self, rig, **caller):
        self.data, self.reads = b"", asyncio.Event()
        body = Body(Route.COMPLETIONS, STREAMED)
        self.served = asyncio.create_task(rig.front.serve(body, Caller("id", **caller), self))

    async def start(self, headers):
        pass

    async def write(self, events):
        await self.reads.wait()
        self.data += events


async def test_unread_streams_free_their_places_and_lose_nothing(rig):
    engine = await rig.scripted(stream(*map(chunk, TEXTS), DONE))
    await rig.start(engine, chat=model(limit=2))
    readers = [Reader(rig), Reader(rig)]
    await until(lambda: len(engine.requests) == 2)
    assert (await rig.complete(stream=True)).events[-1] == "DONE"
    assert await rig.at_rest()
    assert await rig.metric("requests_total", outcome="completed") == 3
    for reader in readers:
        reader.reads.set()
        last = await reader.served
        assert text_of(Reply(200, {}, reader.data + last).events) == "".join(TEXTS)
    assert rig.front.backlogs.size == 0


async def test_a_client_that_never_reads_its_socket_holds_no_place(rig):
    engine = await rig.scripted(stream(*[chunk("x" * 100_000)] * 200, DONE))
    await rig.start(engine, chat=model(limit=1))
    async with rig.open_stream():
        assert await rig.at_rest()
        assert rig.front.backlogs.size > 0
    await until(lambda: rig.front.backlogs.size == 0)


@pytest.mark.parametrize("bound", ["max_size", "max_size_each"])
async def test_a_backlog_over_its_bound_ends_its_stream(rig, bound):
    engine = await rig.scripted(stream(*[chunk("x" * 10_000)] * 2000, hang))
    await rig.start(engine)
    backlogs = rig.front.backlogs
    backlogs.patience = 0.05
    setattr(backlogs, bound, 100_000)
    reader, largest = Reader(rig), 0
    while not reader.served.done():
        largest = max(largest, backlogs.size)
        await asyncio.sleep(0)
    with pytest.raises(ApiError, match="too far behind"):
        await reader.served
    assert (100_000 < largest < 2**21, backlogs.size) == (True, 0)
    assert await rig.at_rest() and rig.health(engine).usable


@pytest.mark.slow
async def test_one_tenants_unread_streams_get_no_other_tenants_slow_reader_cut(rig):
    texts = ["x" * 20_000] * 200  # each stream takes many reads
    engine = await rig.scripted(stream(*map(chunk, texts), DONE))
    await rig.start(engine)
    backlogs = rig.front.backlogs
    unread = [Reader(rig, tenant="flood") for _ in range(3)]
    await until(lambda: len(engine.requests) == 3 and not rig.open_requests)
    backlogs.patience, backlogs.max_size = 0, backlogs.size
    slow = Reader(rig, tenant="other")
    await until(lambda: len(engine.requests) == 4 and not rig.open_requests)
    with pytest.raises(ApiError, match="too far behind"):
        await Reader(rig, tenant="flood").served
    for reader in (slow, *unread):
        reader.reads.set()
        last = await reader.served
        assert text_of(Reply(200, {}, reader.data + last).events) == "".join(texts)
    assert not backlogs.by_tenant


async def test_a_full_backlog_waits_for_a_client_that_is_only_a_little_late(rig):
    await rig.start(await rig.scripted(stream(*map(chunk, TEXTS), DONE)))
    rig.front.backlogs.max_size_each = 1000
    reader = Reader(rig)
    await until(lambda: rig.front.backlogs.size > 1000)
    reader.reads.set()
    last = await reader.served
    assert text_of(Reply(200, {}, reader.data + last).events) == "".join(TEXTS)


@pytest.fixture
def clock(rig):
    rig.clock = ScaledClock(1)
    return rig.clock


async def text_from(rig, api):
    """Stream an answer with an official client."""
    if api == "messages":
        async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="k") as client:
            request = {"model": "chat", "messages": HELLO, "max_tokens": 3}
            async with client.messages.stream(**request) as events:
                return await events.get_final_text()
    if api == "responses":
        events = await rig.openai().responses.create(model="chat", input="Hello", stream=True)
        return "".join([each.delta async for each in events if each.type.endswith("text.delta")])
    chunks = await rig.openai().chat.completions.create(model="chat", messages=HELLO, stream=True)
    return "".join([each.choices[0].delta.content async for each in chunks])


async def kept_alive(rig, api):
    """Start a stream that has no replica, and return its task once it has had a keep-alive."""
    await rig.start(chat=model(defaultRequestTTL="100s"))
    text = asyncio.create_task(text_from(rig, api))
    await until(lambda: rig.open_requests)
    rig.clock.advance(KEEP_ALIVE_INTERVAL)
    await asyncio.wait([text], timeout=0.15)  # the clock's timers look every 50 ms
    return text


every_api = pytest.mark.parametrize("api", ["chat", "responses", "messages"])


@every_api
@pytest.mark.slow
async def test_the_official_clients_ignore_a_keep_alive(rig, clock, api):
    text = await kept_alive(rig, api)
    await rig.publish(await rig.simulated())
    assert await text == await text_from(rig, api) != ""


@every_api
async def test_the_official_clients_raise_a_refusal_that_follows_a_keep_alive(rig, clock, api):
    text = await kept_alive(rig, api)
    clock.advance(100)
    with pytest.raises((openai.APIError, anthropic.APIError), match="No replica") as raised:
        await text
    assert getattr(raised.value, "status_code", 200) == 200
    await rig.at_rest()
    assert await rig.metric("input_tokens_total") == 0


async def test_a_waiting_stream_hears_something_again_and_again(rig, clock):
    await rig.start(chat=model(defaultRequestTTL="1h"))
    opening = asyncio.ensure_future(rig.open_stream())
    await until(lambda: rig.open_requests)
    clock.advance(KEEP_ALIVE_INTERVAL)
    async with await opening as response:
        assert response.headers["x-accel-buffering"] == "no"
        for _ in range(3):
            assert await response.content.readuntil(b"\n\n") == KEEP_ALIVE
            clock.advance(KEEP_ALIVE_INTERVAL)


async def test_a_paused_stream_is_kept_alive(rig, clock):
    engine, finish = await rig.scripted(), asyncio.Event()
    engine.next.extend([stream(START, hang), after(finish), rest])
    await rig.start(engine, chat=one_place())
    async with rig.http.post("/v1/completions", data=STREAMED, headers=BATCH) as response:
        assert response.headers["x-accel-buffering"] == "no"
        await rig.begin(headers=URGENT)
        await until(lambda: len(engine.requests) == 2)
        clock.advance(KEEP_ALIVE_INTERVAL)
        await response.content.readuntil(KEEP_ALIVE)
        finish.set()
        assert text_of(Reply(200, {}, await response.read()).events) == "z"


@pytest.mark.parametrize(("streamed", "ttl"), [(True, 10), (False, 100)])
async def test_an_early_or_unstreamed_refusal_keeps_its_status(rig, clock, streamed, ttl):
    await rig.start(chat=model(defaultRequestTTL=f"{ttl}s"))
    request = await rig.begin(stream=streamed)
    clock.advance(ttl - 2)
    await asyncio.wait([request], timeout=0.15)
    clock.advance(2)
    assert (await request).status == 503
