"""Answers that are none, endpoints that decline, and what clients are told about retrying."""

import asyncio
import contextlib
import json

import anthropic
import openai
import pytest
from aiohttp import web

from router.engines.health import MAX_REST
from router.errors import ApiError
from router.flow.events import Outcome, Reject
from router.request.body import Route
from tests.router.pausing import START
from tests.router.rig import HELLO, ScaledClock, backend, until
from tests.router.scripted import DONE, answer, chunk, drop, event, hang, reply, stream, usage

BODY = {"model": "chat", "prompt": "Hi", "messages": HELLO, "input": "Hi"}
BODY |= {"query": "Hi", "documents": ["Hi"]}
STREAMING = [Route.CHAT, Route.COMPLETIONS, Route.RESPONSES, Route.MESSAGES]
ROLE = event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
ERROR = event({"error": {"message": "Internal server error", "code": 500}})
USAGE = {"usage": usage(3, 1)}

NO_ANSWERS = [{}, USAGE, {"choices": []} | USAGE, {"error": {"code": 400}, "output": []}]
NO_STREAMS = [
    DONE,
    event({}) + DONE,
    event({"choices": []} | USAGE) + DONE,
    ROLE + DONE,
    event({"type": "message_start", "message": {}}) + event({"type": "message_stop"}),
    event({"type": "response.completed", "response": {}}),
    event({"type": "response.failed", "response": {"output": []} | USAGE}),
]


async def assert_failed_and_unbilled(rig, count):
    await rig.at_rest()
    assert await rig.metric("requests_total", outcome="engine-error") == count
    assert await rig.metric("input_tokens_total") == await rig.metric("output_tokens_total") == 0


@pytest.mark.parametrize("route", [*STREAMING, Route.EMBEDDINGS, Route.RERANK, Route.SCORE])
async def test_a_200_with_no_answer_is_a_failure_and_is_not_billed(rig, route):
    await rig.start(engine := await rig.scripted())
    for fields in NO_ANSWERS:
        engine.script = reply(200, json.dumps(fields))
        assert (await rig.request("POST", route, json=BODY)).status == 502, fields
    await assert_failed_and_unbilled(rig, len(NO_ANSWERS))


@pytest.mark.parametrize("route", STREAMING)
async def test_a_stream_with_no_answer_is_a_failure_and_is_not_billed(rig, route):
    await rig.start(engine := await rig.scripted())
    for data in NO_STREAMS:
        engine.script = stream(data)
        assert (await rig.request("POST", route, json=BODY | {"stream": True})).status == 502, data
    await assert_failed_and_unbilled(rig, len(NO_STREAMS))


async def test_a_role_that_has_gone_out_with_nothing_after_it_is_not_billed(rig):
    await rig.start(await rig.scripted(stream(ROLE, seen := asyncio.Event(), DONE)))
    async with rig.http.post(Route.CHAT, json=BODY | {"stream": True}) as response:
        assert b"assistant" in await response.content.readuntil(b"\n\n")
        seen.set()
        assert b"had no answer" in await response.content.read()
    await assert_failed_and_unbilled(rig, 1)


async def test_an_error_right_after_the_role_is_retried_with_one_role(rig):
    scripts = [stream(ROLE + chunk(finish="stop") + DONE), stream(ROLE + ERROR)]
    await rig.start(*[await rig.scripted(lambda r: scripts.pop()(r)) for _ in range(2)])
    got = await rig.request("POST", Route.CHAT, json=BODY | {"stream": True})
    assert (got.data.count(b"assistant"), got.events[-1]) == (1, "DONE")


async def test_an_empty_continuation_does_not_finish_an_answer(rig):
    scripts = [stream(DONE), stream(DONE), stream(START, drop)]
    await rig.start(*[await rig.scripted(lambda r: scripts.pop()(r)) for _ in range(2)])
    assert "had no answer" in (await rig.complete(stream=True)).events[-1]["error"]["message"]


async def test_an_answer_of_no_words_is_an_answer(rig):
    await rig.start(await rig.scripted(stream(ROLE + chunk("", "stop") + DONE)))
    assert (await rig.complete(stream=True)).events[-1] == "DONE"


async def test_bytes_are_relayed_as_they_came_and_billed_by_their_metadata(rig):
    async def script(request):
        metadata = json.dumps({"model": "served", "usage": {"prompt_tokens": 77}})
        return web.Response(body=b"\xff\x00", headers={"metadata": metadata})

    await rig.start(await rig.scripted(script))
    got = await rig.request("POST", Route.EMBEDDINGS, json=BODY | {"encoding_format": "bytes"})
    assert (got.data, json.loads(got.headers["metadata"])["model"]) == (b"\xff\x00", "chat")
    assert (await rig.request("POST", Route.EMBEDDINGS, json=BODY)).status == 502
    await rig.at_rest()
    assert await rig.metric("input_tokens_total") == 77


async def test_metadata_that_is_too_long_is_no_crash(rig):
    engines = [await rig.scripted(reply(200, b"\0", metadata="1" * 2**20)) for _ in range(2)]
    await rig.start(*engines)
    for _ in range(2):
        got = await rig.request("POST", Route.EMBEDDINGS, json=BODY | {"encoding_format": "bytes"})
        assert (got.status, "fewer inputs" in got.error["message"]) == (502, True)
    assert sum(len(engine.requests) for engine in engines) == 2


# Endpoints that decline.


async def endpoints(rig, *scripts):
    engines = [await rig.scripted(script) for script in scripts]
    await rig.start(*(backend(engine, external=True) for engine in engines))
    await until(lambda: all(rig.health(engine).reachable for engine in engines))
    return engines


@pytest.mark.parametrize(("status", "why"), [(429, "429"), (401, "apiKey"), (404, "address")])
async def test_an_endpoint_that_declines_fails_no_request_and_is_rested(rig, caplog, status, why):
    rig.clock = ScaledClock(0.001)
    *bad, _ = await endpoints(rig, reply(status), reply(status), answer)
    assert {(await rig.complete(str(n))).status for n in range(30)} == {200}
    assert [len(each.requests) for each in bad] == [1, 1]
    replica = (await rig.replicas())[bad[0].name]
    assert (replica["state"], why in replica["message"], why in caplog.text) == (
        "resting",
        True,
        True,
    )
    bad[0].script = answer
    rig.clock.advance(MAX_REST)
    await until(lambda: rig.health(bad[0]).usable)
    while len(bad[0].requests) < 2:
        await asyncio.gather(*(rig.complete(str(n)) for n in range(6)))
    await until(lambda: not rig.health(bad[0]).complaint)


async def test_a_caller_cannot_rest_endpoints_by_a_route_that_the_model_lacks(rig):
    async def chat_only(request):
        return await (reply(404) if request.path == Route.CLASSIFY else answer)(request)

    rig.clock = ScaledClock(0.001)
    await endpoints(rig, *[chat_only] * 3)
    assert (await rig.complete()).status == 200
    assert (await rig.request("POST", Route.CLASSIFY, json=BODY)).status == 404
    assert {each["state"] for each in (await rig.replicas()).values()} == {"ready"}


async def test_a_403_for_what_a_request_says_rests_no_endpoint(rig):
    async def moderated(request):
        return await (reply(403) if "rude" in await request.text() else answer)(request)

    rig.clock = ScaledClock(0.001)
    await endpoints(rig, *[moderated] * 3)
    for _ in range(2):
        got = await rig.complete("rude")
        assert (got.status, got.headers["x-should-retry"]) == (403, "false")
    assert {each["state"] for each in (await rig.replicas()).values()} == {"ready"}


async def test_a_403_for_every_request_rests_its_endpoint(rig):
    rig.clock = ScaledClock(0.001)
    bad, _ = await endpoints(rig, reply(403), answer)
    assert {(await rig.complete(str(n))).status for n in range(10)} == {200}
    assert (await rig.replicas())[bad.name]["state"] == "resting"


async def test_an_endpoint_rests_as_long_as_it_asks(rig):
    rig.clock = ScaledClock(0.001)
    bad, _ = await endpoints(rig, reply(429, **{"retry-after": "20"}), answer)
    while not bad.requests:
        await asyncio.gather(*(rig.complete(str(n)) for n in range(4)))
    assert rig.health(bad).resting_until == pytest.approx(rig.clock.now + 20, abs=0.1)


async def test_a_full_vllm_is_rested_and_not_ejected(rig):
    full = reply(503, b'{"error": {"message": "Try again later or on a different instance."}}')
    rig.clock = ScaledClock(0.001)
    bad, _ = await endpoints(rig, full, answer)
    assert {(await rig.complete(str(n))).status for n in range(10)} == {200}
    assert (await rig.replicas())[bad.name]["state"] == "resting"


async def test_what_a_model_cannot_do_is_not_tried_elsewhere(rig):
    engines = await endpoints(rig, reply(501), reply(501))
    assert (await rig.complete()).status == 501
    assert sum(len(engine.requests) for engine in engines) == 1


async def test_a_429_from_every_endpoint_is_passed_on(rig):
    engines = await endpoints(rig, *[reply(429, **{"retry-after": "7"})] * 3)
    got = await rig.complete()
    assert (got.status, got.headers["retry-after"]) == (429, "7")
    assert all(1 <= len(engine.requests) <= 2 for engine in engines)


@pytest.mark.parametrize(
    ("models", "why"),
    [
        (reply(403), "apiKey"),
        (reply(404), "address"),
        (reply(200, b'{"data": [{"id": "other"}]}'), "does not list the model 'served'"),
    ],
    ids=["key", "address", "model"],
)
async def test_status_says_why_an_endpoint_cannot_serve_before_any_request(rig, models, why):
    engine = await rig.scripted()
    engine.models = models
    await rig.start(backend(engine, external=True))
    await until(lambda: rig.health(engine).complaint)
    assert why in (await rig.replicas())[engine.name]["message"]
    assert (await rig.complete()).status == 200
    await until(lambda: not rig.health(engine).complaint)


async def test_status_says_why_the_last_endpoint_fails(rig):
    [engine] = await endpoints(rig, reply(500))
    await rig.complete()
    assert (await rig.replicas())[engine.name]["message"] == "it answered 500"


# What the official clients do next.


async def ask(rig, client):
    request = {"model": "chat", "messages": HELLO, "max_tokens": 1}
    with contextlib.suppress(openai.APIStatusError, anthropic.APIStatusError):
        if client == "openai":
            await rig.openai().with_options(max_retries=1).chat.completions.create(**request)
        else:
            async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="k", max_retries=1) as c:
                await c.messages.create(**request)


@pytest.mark.parametrize("client", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("script", "tries"),
    [
        pytest.param(reply(503), 2, marks=pytest.mark.slow),
        (reply(429, **{"retry-after": "3600"}), 1),
        (reply(401), 1),
        (reply(409), 1),
        (reply(501), 1),
        (stream(b"x" * 2000, hang), 1),
    ],
    ids=["busy", "a long wait", "our key", "conflict", "unsupported", "too long"],
)
async def test_a_client_retries_only_what_may_then_work(rig, client, script, tries):
    await rig.start(engine := await rig.scripted(script), bounds={"maxAnswerBytes": "1k"})
    await asyncio.wait_for(ask(rig, client), 20)
    assert len(engine.requests) == tries


@pytest.mark.parametrize(("wait", "retry"), [(60, "true"), (60.5, "false")])
def test_a_wait_that_a_client_would_not_follow_is_no_retry(wait, retry):
    error = ApiError.from_reject(Reject(1, Outcome.RATE_LIMITED, wait))
    assert error.headers["x-should-retry"] == retry
