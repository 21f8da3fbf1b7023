"""On SIGTERM, vLLM ends each answer where it stands, in the form of one that is finished."""

import json

import pytest

from router.request.body import Route
from tests.router.relay.test_resume import START, rest, tokens
from tests.router.rig import HELLO
from tests.router.scripted import DONE, chunk, event, reply, stream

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
