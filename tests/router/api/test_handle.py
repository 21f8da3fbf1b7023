import asyncio
import json
import pickle

import pytest

from tests.router.rig import HELLO, model, until
from tests.router.scripted import DONE, WHOLE, after, chunk, hang, reply, stream

CHAT = {"model": "chat", "messages": HELLO, "max_tokens": 3}
TEXT = {"model": "chat", "prompt": "Hello", "max_tokens": 3}


async def collect(call):
    return [each async for each in await call]


async def failure(call):
    """Return a failed call's status, reason and retry time, after pickling as Ray would."""
    with pytest.raises(RuntimeError) as caught:
        await call
    pickled = pickle.dumps(caught.value)
    assert b"router." not in pickled
    error = pickle.loads(pickled)
    return error.status, error.reason, error.retry_after


async def test_each_method_gives_plain_dicts_whatever_the_body_says_of_streaming(rig):
    await rig.start(await rig.simulated())
    handle, streamed = rig.handle, {"stream": True, "stream_options": {"include_usage": True}}
    chat = (await handle.chat(CHAT | streamed))["choices"][0]["message"]["content"]
    chunks = await collect(handle.stream_chat(CHAT | {"stream": False}))
    assert "".join(each["choices"][0]["delta"]["content"] for each in chunks) == chat
    text = (await handle.completions(TEXT))["choices"][0]["text"]
    *chunks, total = await collect(handle.stream_completions(TEXT | streamed))
    assert "".join(each["choices"][0]["text"] for each in chunks) == text
    assert (type(total), total["usage"]["completion_tokens"]) == (dict, 3)
    assert (await handle.embeddings({"model": "chat", "input": "a"}))["model"] == "chat"


async def test_a_caller_names_its_tenant_and_objective(rig):
    await rig.start(await rig.scripted(), chat=model(objectives=[{"name": "hot", "priority": 7}]))
    await rig.handle.completions(TEXT, tenant="search", objective="hot", ttft_ms=250)
    await rig.handle.completions(TEXT | {"prompt": "x" * 10_000_000})
    assert await rig.metric("requests_total", tenant="search", priority="7") == 1
    assert await rig.metric("requests_total", tenant="default", priority="0") == 1


async def test_an_error_can_be_unpickled_without_sluice(rig):
    await rig.start(chat=model(defaultRequestTTL="1ms"))
    handle, invalid = rig.handle, (400, "invalid_request", None)
    assert await failure(handle.chat(CHAT)) == (503, "rejected-no-endpoints", 5)
    assert await failure(collect(handle.stream_chat(CHAT))) == (503, "rejected-no-endpoints", 5)
    assert await failure(handle.chat(CHAT | {"model": "none"})) == (404, "model_not_found", None)
    for body in (None, "text", {}, CHAT | {"a": object()}, CHAT | {"a": "\ud800"}):
        assert await failure(handle.chat(body)) == invalid
    for who in ({"tenant": 1}, {"objective": "none"}, {"ttft_ms": float("nan")}):
        assert await failure(handle.chat(CHAT, **who)) == invalid


@pytest.mark.parametrize("ending", [b"", b"data: <html>\n\n"], ids=["cut", "garbage"])
async def test_a_broken_stream_raises_after_the_chunks_that_came(rig, ending):
    await rig.start(await rig.scripted(stream(chunk(), ending)))
    chunks = await rig.handle.stream_completions(TEXT)
    assert (await anext(chunks))["model"] == "chat"
    assert await failure(anext(chunks)) == (502, "engine-error", None)
    assert await rig.at_rest()


async def test_an_engine_that_cannot_stream_gives_one_chunk(rig):
    await rig.start(await rig.scripted(reply(200, json.dumps(WHOLE))))
    assert await collect(rig.handle.stream_completions(TEXT)) == [WHOLE | {"model": "chat"}]


async def test_an_abandoned_stream_frees_its_place_at_its_own_end(rig):
    finish = asyncio.Event()
    await rig.start(await rig.scripted(stream(chunk(), finish, chunk() * 1000, DONE)))
    chunks = await rig.handle.stream_completions(TEXT)
    await anext(chunks)
    assert rig.open_requests == 1
    finish.set()
    assert await rig.at_rest()


async def test_a_closed_stream_stops_the_engine(rig):
    await rig.start(engine := await rig.scripted(stream(chunk(), hang)))
    chunks = await rig.handle.stream_completions(TEXT)
    await anext(chunks)
    await chunks.aclose()
    assert await rig.at_rest()
    await until(lambda: engine.requests[0].aborted)


async def test_with_no_ttl_a_call_waits_for_room_where_others_are_rejected(rig):
    opened, batch = asyncio.Event(), {"name": "batch", "ttl": "none"}
    engine = await rig.scripted(after(opened))
    await rig.start(engine, chat=model(limit=1, maxRequests=1, objectives=[batch]))
    calls = asyncio.gather(*(rig.handle.completions(TEXT, objective="batch") for _ in range(5)))
    await until(lambda: rig.open_requests == 5)
    await rig.begin()
    assert await failure(rig.handle.completions(TEXT)) == (429, "rejected-saturated", 1)
    assert (await rig.complete(headers={"x-sluice-objective": "batch"})).status == 429
    opened.set()
    assert await calls == [WHOLE | {"model": "chat"}] * 5
