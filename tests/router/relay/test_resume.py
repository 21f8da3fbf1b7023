"""Streams that are paused, or whose replica dies, and go on."""

import asyncio
import json

import pytest

from router.engines.health import DISTINCT_FAILURES
from router.request.body import Body, Route
from router.request.caller import Caller
from tests.router.pausing import (
    BATCH,
    PROMPT_IDS,
    START,
    URGENT,
    counts,
    interrupted,
    one_place,
    rest,
    text_of,
    tokens,
)
from tests.router.rig import ADMIN, HELLO, Reply, backend, model, until
from tests.router.scripted import (
    CONTEXT,
    DONE,
    after,
    answer,
    drop,
    event,
    hang,
    reply,
    stream,
    usage,
    vllm_defaults,
)

PROMPTS = {Route.CHAT: {"messages": HELLO}, Route.COMPLETIONS: {"prompt": "Hello"}}

both_routes = pytest.mark.parametrize("route", PROMPTS)


async def batch_stream(rig, **fields):
    """Begin a batch stream, and return its response once the first bytes have gone out."""
    body = {"model": "chat", "prompt": "Hello", "stream": True} | fields
    return await rig.http.post("/v1/completions", json=body, headers=BATCH)


async def events_of(response):
    return Reply(response.status, response.headers, await response.read()).events


async def engine_that_is_paused(rig, start=START, urgent=answer, then=(rest,), **flow_control):
    engine = await rig.scripted()
    engine.next.extend([stream(start, hang), urgent, *then])
    await rig.start(engine, chat=one_place(**flow_control))
    return engine


async def status(rig):
    return (await rig.get("/admin/status", ADMIN)).json["models"]["chat"]


@both_routes
@pytest.mark.slow
async def test_a_stream_that_is_paused_again_and_again_equals_an_undisturbed_one(rig, route):
    engine = await rig.simulated(speed=3)
    await rig.start(engine, chat=one_place())
    body = PROMPTS[route] | {"max_tokens": 200}
    calm, disturbed = [await interrupted(rig, route, body, times) for times in (0, 3)]

    assert await rig.metric("pauses_total", priority="-10") == 3
    assert await rig.metric("resumes_total", priority="-10") == 3
    assert [each["choices"] for each in disturbed[:-1]] == [each["choices"] for each in calm[:-1]]
    assert counts(disturbed) == counts(calm)
    assert len({(e["id"], e["created"], e["object"], e["model"]) for e in disturbed[:-1]}) == 1
    assert "token_ids" not in json.dumps(disturbed)
    charged = [await rig.metric(f"{k}_tokens_total", priority="-10") for k in ("input", "output")]
    assert charged == [2 * counts(calm)[0], 2 * 200]
    assert await rig.at_rest()


@both_routes
@pytest.mark.slow
async def test_a_stream_with_no_max_tokens_ends_where_it_would_have(rig, route):
    await rig.start(await rig.simulated(speed=0.1), chat=one_place())
    calm, disturbed = [await interrupted(rig, route, PROMPTS[route], times) for times in (0, 1)]
    assert (text_of(disturbed), counts(disturbed)) == (text_of(calm), counts(calm))
    assert await rig.metric("resumes_total") == 1


@pytest.mark.slow
async def test_a_split_request_is_continued_through_prefill_and_decode(rig):
    prefill, decode = await rig.simulated(), await rig.simulated(speed=3)
    stages = backend(prefill, stage="prefill"), backend(decode, stage="decode")
    await rig.start(*stages, chat=one_place())
    body = {"messages": HELLO, "max_tokens": 200}
    calm, disturbed = [await interrupted(rig, Route.CHAT, body, times) for times in (0, 1)]
    assert (text_of(disturbed), counts(disturbed)) == (text_of(calm), counts(calm))
    assert await rig.metric("resumes_total") == 1


async def test_a_handle_stream_is_continued_too(rig):
    await engine_that_is_paused(rig)
    body = {"model": "chat", "prompt": "Hello"}
    chunks = await rig.handle.stream_completions(body, objective="batch")
    first = await anext(chunks)
    await rig.complete(headers=URGENT)
    assert text_of([first] + [each async for each in chunks]) == "abz"


async def test_the_continuation_asks_for_what_is_left(rig):
    engine = await engine_that_is_paused(rig)
    response = await batch_stream(rig, max_tokens=9, min_tokens=5, top_k=4, cache_salt="s")
    await rig.complete(headers=URGENT)
    assert text_of(await events_of(response)) == "abz"
    first, _, second = engine.requests
    changed = {"prompt": [1, 2, 3, 10, 11], "max_tokens": 7, "min_tokens": 3}
    assert (first.aborted, second.body) == (True, first.body | changed)


async def test_a_pause_is_not_reported_as_a_failure(rig):
    engine = await rig.scripted()
    await rig.start(engine, chat=one_place())
    engine.next.append(stream(START, hang))
    for count in range(4):
        more = tokens(("c", [12]), prompt=[*PROMPT_IDS, 10, 11] + [12] * count)
        engine.next.extend([answer, stream(more, hang)])
    response = await batch_stream(rig)
    for _ in range(4):
        await rig.complete(headers=URGENT)
        await response.content.readuntil(b'"c"')
    assert (await status(rig))["inFlight"] == 1
    for ingress in rig.gateways:  # whose cable shows every notice that the front end sends
        assert b"Paused" in ingress.cable.to_router
        assert b"EngineFailed" not in ingress.cable.to_router


async def test_a_pause_does_not_count_against_the_engines_health(rig):
    engine = await engine_that_is_paused(rig, urgent=hang)  # an answer would clear any failure
    async with await batch_stream(rig):
        await rig.begin(headers=URGENT)
        await until(lambda: len(engine.requests) == 2)
        assert await rig.metric("pauses_total") == 1
        health = rig.health(engine)
        for fingerprint in range(DISTINCT_FAILURES):  # it still takes the full number
            assert not health.failing
            health.failed(fingerprint, f"tenant {fingerprint}")
        assert health.failing


async def test_a_client_that_asks_for_ids_gets_each_once(rig):
    await engine_that_is_paused(rig)
    response = await batch_stream(rig, return_token_ids=True)
    await rig.complete(headers=URGENT)
    choices = [each["choices"][0] for each in (await events_of(response))[:-1]]
    assert [choice["token_ids"] for choice in choices] == [[10], [11], [99]]
    assert [choice.get("prompt_token_ids") for choice in choices] == [PROMPT_IDS, None, None]


@pytest.mark.parametrize(
    "start", [[("a", [10]), ("b", [11]), ("", [12])], [("a", [10]), ("b", [11, 12])]], ids=str
)
async def test_half_a_character_is_written_again(rig, start):
    async def script(request):
        if request.path != "/detokenize":
            return await answer(request)
        ids = (await request.json())["tokens"]
        text = "".join({11: "b", 12: "\N{REPLACEMENT CHARACTER}"}[each] for each in ids)
        return await reply(200, json.dumps({"prompt": text}))(request)

    engine = await engine_that_is_paused(rig, tokens(*start))
    engine.script = script
    response = await batch_stream(rig, stream_options={"include_usage": True})
    await rig.complete(headers=URGENT)
    events = await events_of(response)
    assert (text_of(events), events[-2]["usage"]) == ("abz", usage(3, 3))
    assert engine.prompts[-1] == [1, 2, 3, 10, 11]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_request_that_has_shown_nothing_is_sent_again_as_it_was(rig, streamed):
    engine = await rig.scripted()
    engine.next.append(hang)
    await rig.start(engine, chat=one_place())
    batch = await rig.begin(headers=BATCH, stream=streamed, stop=["."])
    await until(lambda: engine.requests)
    await rig.complete("urgent", headers=URGENT)
    assert (await batch).status == 200
    first, _, again = engine.requests
    assert (first.aborted, again.data) == (True, first.data)


@pytest.mark.parametrize(
    ("fields", "start"),
    [({"stop": ["."]}, START), ({}, event({"choices": [{"text": "ab"}]}))],
    ids=["by its request", "by its engine"],
)
async def test_a_stream_that_is_not_resumable_is_left_to_finish(rig, fields, start):
    finish, engine = asyncio.Event(), await rig.scripted()
    engine.next.append(stream(start, finish, DONE))
    await rig.start(engine, chat=one_place())
    response = await batch_stream(rig, **fields)
    urgent = await rig.begin(headers=URGENT)
    assert (await status(rig))["queued"] == 1
    finish.set()
    assert (text_of(await events_of(response)), (await urgent).status) == ("ab", 200)
    assert await rig.metric("pauses_total") == 0


async def test_a_pause_does_not_wait_for_a_slow_reader_and_loses_nothing(rig):
    class SlowReader:
        data, waiting, reads = b"", False, asyncio.Event()

        async def start(self, headers):
            assert headers["content-type"] == "text/event-stream"

        async def write(self, events):
            self.waiting = True
            await self.reads.wait()
            self.data += events

    await engine_that_is_paused(rig)
    body = Body(Route.COMPLETIONS, b'{"model": "chat", "prompt": "Hello", "stream": true}')
    reader, caller = SlowReader(), Caller("id", objective="batch")
    served = asyncio.create_task(rig.front.serve(body, caller, reader))
    await until(lambda: reader.waiting)
    assert (await rig.complete(headers=URGENT)).status == 200
    reader.reads.set()
    last = await served
    assert text_of(Reply(200, {}, reader.data + last).events) == "abz"


async def test_a_client_that_leaves_while_paused_frees_its_place(rig):
    finish = asyncio.Event()
    engine = await engine_that_is_paused(rig, urgent=after(finish))
    response = await batch_stream(rig)
    urgent = await rig.begin(headers=URGENT)
    await until(lambda: len(engine.requests) == 2)
    assert (await status(rig))["paused"] == 1
    response.close()
    await until(lambda: rig.open_requests == 1)
    finish.set()
    await urgent
    assert await rig.at_rest()
    assert (len(engine.requests), (await status(rig))["paused"]) == (2, 0)


async def test_the_pause_limit_is_an_error_event(rig):
    await engine_that_is_paused(rig, urgent=hang, maxPause="50ms")
    response = await batch_stream(rig)
    await rig.begin(headers=URGENT)
    *text, last = await events_of(response)
    assert (text_of(text), last["error"]["code"]) == ("ab", "rejected-pause-expired")


async def dying_replica(rig, ending, successor):
    die = asyncio.Event()
    dying = await rig.scripted(reply(500))
    dying.next.append(stream(START, die, ending))
    await rig.start(dying, chat=one_place())
    response = await batch_stream(rig)
    await rig.publish(dying, successor)
    die.set()
    return await events_of(response)


@pytest.mark.parametrize(
    "ending", [drop, event({"error": {"code": 500}}), b'data: {"cho'], ids=["drop", "error", "cut"]
)
async def test_a_stream_whose_replica_fails_goes_on_elsewhere(rig, ending):
    events = await dying_replica(rig, ending, await rig.scripted(rest))
    assert (text_of(events), events[-1]) == ("abz", "DONE")
    assert {(each["id"], each["created"]) for each in events[:-1]} == {("cmpl-3", 3)}


@pytest.mark.parametrize(
    "script",
    [drop, reply(400), reply(200, b"{}"), reply(404, b'{"detail": "No"}'), reply(503, b"")],
    ids=["drop", "refusal", "whole", "another form", "empty"],
)
async def test_a_continuation_that_fails_is_an_error_event(rig, script):
    *text, last = await dying_replica(rig, drop, await rig.scripted(script))
    assert (text_of(text), list(last)) == ("ab", ["error"]) and last["error"]["message"]
    assert await rig.at_rest()


async def test_an_answer_that_is_past_its_limit_cannot_be_continued(rig):
    engines = [await rig.scripted(stream(START, drop)) for _ in range(2)]
    await rig.start(*engines, chat=one_place())
    *text, last = await events_of(await batch_stream(rig, max_tokens=1))
    assert text_of(text) == "ab" and "no room for the rest" in last["error"]["message"]
    assert await rig.at_rest()


async def test_a_continuation_is_not_held_to_the_default_bounds(rig):
    scripts = [rest, stream(START, drop)]
    engines = [await rig.scripted(lambda request: scripts.pop()(request)) for _ in range(2)]
    await rig.start(*engines, chat=one_place(), bounds={"maxBodyDepth": "none"})
    response = await batch_stream(rig, user=json.loads("[" * 200 + "]" * 200))
    assert text_of(await events_of(response)) == "abz"


async def test_a_stream_whose_replica_is_withdrawn_waits_for_the_next(rig):
    await rig.start(await rig.scripted(stream(START, hang)), chat=one_place())
    response = await batch_stream(rig)
    await rig.publish()
    await rig.publish(await rig.scripted(rest))
    assert text_of(await events_of(response)) == "abz"


async def test_a_missed_target_is_shed_with_a_retry_after(rig):
    objectives = [{"name": "hasty", "ttft": "50ms", "onMiss": "shed"}]
    await rig.start(await rig.scripted(hang), chat=model(limit=1, objectives=objectives))
    await rig.begin()
    got = await rig.complete(headers={"x-sluice-objective": "hasty"})
    assert (got.status, got.error["code"]) == (429, "rejected-deadline")
    assert int(got.headers["retry-after"]) >= 1


async def chat_on(rig, traits, peer=None, **fields):
    """Ask for room while a batch chat runs. Return the continuation's body, or None if none."""
    finish, engine = asyncio.Event(), await rig.scripted()
    engine.traits = traits
    start = {"index": 0, "delta": {"content": "a"}, "token_ids": [10]}
    first = event({"choices": [start], "prompt_token_ids": PROMPT_IDS, "usage": usage(3, 1)})
    engine.next.extend([stream(first, finish, DONE), answer, rest])
    await rig.start(backend(engine, external=True), chat=one_place())
    body = {"model": "chat", "messages": HELLO, "stream": True} | fields
    response = await rig.http.post(Route.CHAT, json=body, headers=BATCH)
    if peer:
        peer.health = reply(503)  # so that it takes no request
        await rig.publish(backend(engine, external=True), backend(peer, external=True))
    urgent = await rig.begin(headers=URGENT)
    await until(lambda: urgent.done() or b"PauseDeclined" in rig.gateways[0].cable.to_router)
    finish.set()
    assert ((await events_of(response))[-1], (await urgent).status) == ("DONE", 200)
    return engine.requests[2].body if len(engine.requests) > 2 else None


@pytest.mark.parametrize(
    ("defaults", "fields", "left"),
    [
        ({}, {}, CONTEXT - 4),
        ({"max_new_tokens": 50}, {}, 49),
        ({"max_new_tokens": 50}, {"max_tokens": 90}, 89),
        ({"max_new_tokens": 50, "ceiling": True}, {"max_tokens": 90}, 49),
    ],
)
async def test_a_models_own_limit_covers_the_whole_answer(rig, defaults, fields, left):
    assert (await chat_on(rig, vllm_defaults(**defaults), **fields))["max_tokens"] == left


@pytest.mark.parametrize(
    "defaults",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.1},
        {"lacks": ["/detokenize"]},
        {"lacks": ["/v1/responses"]},
    ],
    ids=str,
)
async def test_a_stream_that_might_not_resume_as_it_was_is_not_paused(rig, defaults):
    assert await chat_on(rig, vllm_defaults(**defaults)) is None


async def test_a_stream_is_not_paused_if_another_endpoint_could_not_resume_it(rig):
    peer = await rig.scripted()
    peer.traits = vllm_defaults(lacks=["/detokenize"])
    assert await chat_on(rig, vllm_defaults(), peer) is None


async def test_a_penalty_that_the_request_switched_off_stays_off(rig):
    continued = await chat_on(rig, vllm_defaults(presence_penalty=1.5), presence_penalty=0)
    assert continued["presence_penalty"] == 0


async def test_a_failed_stream_is_not_continued_under_other_penalties(rig):
    successor = await rig.scripted(rest)
    successor.traits = vllm_defaults(presence_penalty=1.5)
    *_, last = await dying_replica(rig, drop, successor)
    assert "sample the rest" in last["error"]["message"]
