"""Engines that answer oddly, fail or abort, and the retries that follow."""

import asyncio
import json

import openai
import pytest

from router.request.body import Body, Route
from router.request.caller import Caller
from tests.router.pausing import START, rest, tokens
from tests.router.rig import HELLO, Reply, model, until
from tests.router.scripted import (
    DONE,
    after,
    answer,
    chunk,
    drop,
    event,
    hang,
    reply,
    stream,
    usage,
)

ERROR = event({"error": {"message": "out of memory", "code": 500}})
EARLY_FAULTS = {
    "5xx": reply(500),
    "redirect": reply(307, location="/v1/completions"),
    "not-json": reply(200, b"<html>"),
    "dropped": drop,
    "empty": stream(),
    "dropped-after-200": stream(b": ping\n\n", drop),
    "error-event": stream(ERROR),
}


async def test_an_engine_with_no_metrics_usage_or_done_still_works(rig):
    events = (chunk() * 2 + chunk(finish="stop")).replace(b"\n", b"\r\n")
    await rig.start(await rig.scripted(stream(events)))
    *chunks, last = (await rig.complete(stream=True)).events
    assert ([each["model"] for each in chunks], last) == (["chat"] * 3, "DONE")
    assert await rig.metric("output_tokens_total") == 3


@pytest.mark.parametrize("ending", [DONE, b""])
async def test_totals_given_on_the_last_choice_get_an_event_of_their_own(rig, ending):
    await rig.start(await rig.scripted(stream(chunk(finish="stop", usage=usage(3, 9)) + ending)))
    got = await rig.complete(stream=True, stream_options={"include_usage": True})
    text, total, _ = got.events
    assert ("usage" in text, total["choices"], total["usage"]) == (False, [], usage(3, 9))


@pytest.mark.parametrize("then", [hang, drop])
async def test_a_request_is_completed_before_its_client_sees_done(rig, then):
    await rig.start(await rig.scripted(stream(chunk(finish="stop") + DONE, then)))
    async with rig.open_stream() as response:
        await response.content.readuntil(DONE)
        assert not rig.front.open_records
    await rig.in_step()
    assert await rig.metric("requests_total", outcome="completed") == 1


async def test_a_header_that_is_not_text_is_survived(rig):
    async def script(request):
        request.transport.write(
            b"HTTP/1.1 400 No\r\ncontent-type: \xff\r\ncontent-length: 0\r\n\r\n"
        )
        await hang(request)

    await rig.start(await rig.scripted(script))
    assert (await rig.complete()).status == 400


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("fault", EARLY_FAULTS)
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(rig, fault, streamed):
    bad, good = await rig.scripted(EARLY_FAULTS[fault]), await rig.scripted()
    await rig.start(bad, good)
    while not bad.requests:
        got = await rig.complete(stream=streamed)
        assert (got.status, got.headers["x-sluice-replica"]) == (200, good.name)
    assert await rig.at_rest()


async def test_a_request_is_retried_only_once(rig):
    engines = [await rig.scripted(reply(503, b"busy")) for _ in range(3)]
    await rig.start(*engines)
    got = await rig.complete()
    assert (got.status, got.data) == (503, b"busy")
    assert sorted(len(engine.requests) for engine in engines) == [0, 1, 1]
    assert await rig.metric("requests_total", outcome="engine-error") == 1


async def test_a_retry_keeps_its_place_in_the_queue(rig):
    fail, free = asyncio.Event(), asyncio.Event()
    bad, good = await rig.scripted(after(fail, drop)), await rig.scripted(after(free))
    await rig.start(good, chat=model(limit=1))
    requests = [await rig.begin("running")]
    await rig.publish(good, bad)
    requests += [await rig.begin("retried"), await rig.begin("later")]
    bad.health = reply(503)
    fail.set()
    await until(lambda: not rig.health(bad).reachable)
    free.set()
    assert [each.status for each in await asyncio.gather(*requests)] == [200] * 3
    assert good.prompts == ["running", "retried", "later"]


@pytest.mark.parametrize("ending", [drop, ERROR, b'data: {"cho'], ids=["drop", "error", "cut"])
async def test_a_failure_in_a_stream_that_cannot_be_resumed_is_an_error_event(rig, ending):
    seen = asyncio.Event()
    engines = [await rig.scripted(stream(chunk(), seen, ending)) for _ in range(2)]
    await rig.start(*engines)
    async with rig.open_stream() as response:
        await response.content.readuntil(b"\n\n")
        seen.set()
        rest = await response.content.read()
    assert rest.startswith(b'data: {"error"') and rest.count(b"data:") == 1
    assert sum(len(engine.requests) for engine in engines) == 1
    assert await rig.at_rest()


async def test_the_openai_client_raises_an_error_event(rig):
    await rig.start(await rig.scripted(stream(chunk(), ERROR)))
    chunks = await rig.openai().chat.completions.create(model="chat", messages=HELLO, stream=True)
    with pytest.raises(openai.APIError, match="out of memory"):
        _ = [each async for each in chunks]


async def test_a_4xx_in_the_first_event_becomes_the_status(rig):
    engine = await rig.scripted(answer)
    engine.next.append(stream(event({"error": {"message": "too long", "code": 400}})))
    await rig.start(engine)
    got = await rig.complete(stream=True)
    assert (got.status, got.error["message"], len(engine.requests)) == (400, "too long", 1)


async def test_what_comes_while_a_reader_is_slow_goes_out_once_and_in_one_write(rig):
    class Reader:
        writes, tries, ready = [], 0, asyncio.Event()

        async def start(self, headers):
            self.ready.set()

        async def write(self, events):
            self.tries += 1
            await self.ready.wait()
            self.writes.append(events)

    slow, more, end = asyncio.Event(), asyncio.Event(), asyncio.Event()
    steps = chunk("a"), slow, chunk("b"), more, chunk("c") + chunk("d"), end, chunk("e") + DONE
    await rig.start(await rig.scripted(stream(*steps)))
    reader = Reader()
    body = Body(Route.COMPLETIONS, b'{"model": "chat", "prompt": "Hello", "stream": true}')
    served = asyncio.create_task(rig.front.serve(body, Caller("id"), reader))
    await until(lambda: reader.writes)
    reader.ready.clear()
    slow.set()
    await until(lambda: reader.tries > 1)
    more.set()
    reader.ready.set()
    await until(lambda: len(reader.writes) == 3)
    end.set()
    *writes, last = [Reply(200, {}, data).events for data in [*reader.writes, await served]]
    texts = ["".join(each["choices"][0]["text"] for each in events) for events in writes]
    assert (texts, last[0]["choices"][0]["text"], last[1]) == (["a", "b", "cd"], "e", "DONE")


@pytest.mark.parametrize("status", [401, 403])
async def test_an_engine_that_rejects_our_key_does_not_blame_the_clients(rig, status):
    await rig.start(await rig.scripted(reply(status, b'{"error": "Wrong key: sk-engine"}')))
    got = await rig.complete()
    assert (got.status, b"sk-engine" in got.data) == (502, False)
    assert f"refused the router's key with {status}".encode() in got.data


# On SIGTERM, vLLM ends each answer where it stands, in the form of one that is finished.

BODY = {"model": "chat", "prompt": "Hello", "messages": HELLO, "input": "Hello"}
USAGE = {"input_tokens": 3, "output_tokens": 1}

WHOLE = {
    Route.COMPLETIONS: {"choices": [{"finish_reason": "stop"}, {"finish_reason": "abort"}]},
    Route.RESPONSES: {"status": "cancelled"},
    Route.MESSAGES: {"type": "message", "content": []},
}
STREAMED = {
    Route.COMPLETIONS: chunk() + chunk("", finish="abort") + DONE,
    Route.RESPONSES: event({"type": "response.output_text.delta", "delta": "a"})
    + event({"type": "response.completed", "response": {"status": "cancelled"}}),
    Route.MESSAGES: event({"type": "content_block_delta", "delta": {"text": "a"}})
    + event({"type": "message_delta", "delta": {"stop_reason": None}, "usage": USAGE})
    + event({"type": "message_stop"}),
}


@pytest.mark.parametrize("route", WHOLE)
async def test_an_aborted_answer_is_a_failure_and_is_not_billed(rig, route):
    await rig.start(await rig.scripted(reply(200, json.dumps(WHOLE[route] | {"usage": USAGE}))))
    assert (await rig.request("POST", route, json=BODY)).status == 502
    assert await rig.metric("input_tokens_total") == 0


@pytest.mark.parametrize("route", STREAMED)
async def test_an_aborted_stream_ends_in_an_error(rig, route):
    await rig.start(await rig.scripted(stream(STREAMED[route])))
    got = await rig.request("POST", route, json=BODY | {"stream": True})
    _, last, _ = got.data.split(b"\n\n")
    assert b"The engine aborted the answer." in last
    assert await rig.metric("requests_total", outcome="engine-error") == 1


async def test_an_aborted_stream_is_continued_on_another_replica(rig):
    async def script(request):
        if isinstance((await request.json())["prompt"], list):
            return await rest(request)
        return await stream(START, tokens(("", []), finish="abort"), DONE)(request)

    await rig.start(await rig.scripted(script), await rig.scripted(script))
    *chunks, last = (await rig.complete(stream=True)).events
    choices = [(each["choices"][0]["text"], each["choices"][0]["finish_reason"]) for each in chunks]
    assert (choices, last) == ([("a", None), ("b", None), ("z", "stop")], "DONE")


@pytest.mark.parametrize("route", STREAMED)
async def test_a_stream_with_a_cut_event_ends_in_an_error_whatever_follows(rig, route):
    first = STREAMED[route].partition(b"\n\n")[0] + b"\n\n"
    await rig.start(await rig.scripted(stream(first, first[:20] + b"\n\n", first, DONE)))
    got = await rig.request("POST", route, json=BODY | {"stream": True})
    _, last, _ = got.data.split(b"\n\n")
    assert b"garbled" in last
    assert await rig.metric("requests_total", outcome="engine-error") == 1
