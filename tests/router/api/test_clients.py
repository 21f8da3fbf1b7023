"""OpenAI's and Anthropic's own clients, on the routes beyond chat and completions."""

import asyncio
import json
import time

import anthropic
import openai
import pytest

from router.relay.response_id import ResponseId
from router.relay.unqueued import (
    MAX_TOKENIZER_BYTES,
    MAX_TOKENIZER_CALLS,
    MAX_TOKENIZER_CALLS_EACH,
    MAX_UNQUEUED_BYTES,
)
from router.request.body import SCORING_ROUTES, Route
from tests.engines import backend_at
from tests.router.rig import HELLO, backend, model, until
from tests.router.scripted import after, drop, hang, reply, stream

ALIAS = {"name": "any", "targets": [{"model": "chat", "weight": 1}]}
MESSAGE = {"model": "any", "messages": HELLO, "max_tokens": 4, "extra_body": {"temperature": 0}}
RESPONSE = {"model": "any", "input": "Hello", "max_output_tokens": 4, "temperature": 0}
OTHER_TENANT = {"x-sluice-tenant": "other"}


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode()


MESSAGE_START = named("message_start", message={"model": "served", "usage": {"input_tokens": 7}})
TEXT = named("content_block_delta", index=0, delta={"type": "text_delta", "text": "a"})
CREATED = named("response.created", response={"model": "served"})
WORD = named("response.output_text.delta", delta="a")


@pytest.fixture
async def claude(rig):
    """A function that returns Anthropic's client. Call it once the rig has started."""
    async with anthropic.DefaultAsyncHttpxClient(trust_env=False, verify=False) as http:
        yield lambda retries=0: anthropic.AsyncAnthropic(
            base_url=rig.url, api_key="the-callers-key", max_retries=retries, http_client=http
        )


@pytest.fixture
async def served(rig, engine_url):
    await rig.start(backend_at(engine_url), aliases=[ALIAS])
    await until(lambda: rig.router.snapshots.can_serve("chat", None))


async def charged(rig):
    return [await rig.metric(f"{kind}_tokens_total") for kind in ("input", "output")]


async def test_a_message_is_the_same_streamed_or_not(rig, served, claude):
    counted = await claude().messages.count_tokens(model="any", messages=HELLO, system="Be brief.")
    assert await rig.metric("requests_total") == 0
    whole = await claude().messages.create(**MESSAGE, system="Be brief.")
    async with claude().messages.stream(**MESSAGE, system="Be brief.") as events:
        streamed = await events.get_final_message()
    assert (whole.model, streamed.model) == ("any", "any")
    assert streamed.content[0].text == whole.content[0].text != ""
    assert await charged(rig) == [2 * counted.input_tokens, 2 * whole.usage.output_tokens]


async def test_a_response_is_the_same_streamed_or_not(rig, served):
    whole = await rig.openai().responses.create(**RESPONSE)
    async with rig.openai().responses.stream(**RESPONSE) as stream:
        events = [event async for event in stream]
    words = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(words) == whole.output_text != ""
    assert {whole.model, events[0].response.model, events[-1].response.model} == {"any"}
    assert await charged(rig) == [2 * whole.usage.input_tokens, 2 * whole.usage.output_tokens]


async def test_a_stored_response_is_its_tenants_alone(rig, served):
    responses = rig.openai().responses
    first = await responses.create(**RESPONSE, background=True)
    stored = await responses.retrieve(first.id)
    assert (stored.model, stored.output_text) == ("any", first.output_text)
    second = await responses.create(**RESPONSE, previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens

    mine, theirs = ResponseId.owned(first.id, "default"), ResponseId.new("other", "engine", "any")
    await responses.create(
        **RESPONSE, extra_body={"request_id": first.id}, extra_headers=OTHER_TENANT, store=True
    )
    assert (await responses.retrieve(first.id)) == stored
    for name in (first.id, str(theirs), first.id.replace(mine.owner, theirs.owner), "resp_1"):
        with pytest.raises(openai.NotFoundError):
            await responses.retrieve(name, extra_headers=OTHER_TENANT)
        with pytest.raises(openai.NotFoundError):
            await responses.create(
                **RESPONSE, previous_response_id=name, extra_headers=OTHER_TENANT
            )


async def test_the_tokenizer_passes_unbilled(rig, served):
    ids = await rig.request("POST", "/tokenize", json={"model": "any", "prompt": "Hello you"})
    text = await rig.request("POST", "/detokenize", json={"model": "any", **ids.json})
    assert (text.json, await rig.metric("requests_total")) == ({"prompt": "Hello you"}, 0)


async def test_an_engines_refusal_is_raised_by_each_client(rig, served, claude):
    too_long = [{"role": "user", "content": "Hello you. " * 3000}]
    with pytest.raises(anthropic.BadRequestError, match="context length") as raised:
        await claude().messages.create(**MESSAGE | {"messages": too_long}, stream=True)
    assert raised.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="length"):
        await rig.openai().responses.create(**RESPONSE | {"input": too_long}, stream=True)
    assert await charged(rig) == [0, 0]


async def test_a_conversation_stays_with_its_replica_and_ends_with_it(rig):
    engines = [await rig.simulated() for _ in range(3)]
    targets = [{"model": name, "weight": 1} for name in ("chat", "two")]
    backends = [*engines[:2], backend(engines[2], "two")]
    models = dict.fromkeys(("chat", "two"), model(replicaPicker={"pluginRef": "round-robin"}))
    await rig.start(*backends, aliases=[{"name": "any", "targets": targets}], **models)
    body, replicas = RESPONSE | {"model": "chat"}, set()
    for _ in range(8):
        got = await rig.request("POST", Route.RESPONSES, json=body)
        replicas.add(got.headers["x-sluice-replica"])
        body = RESPONSE | {"previous_response_id": got.json["id"]}
    assert len(replicas) == 1
    assert (await rig.get(f"/v1/responses/{got.json['id']}")).json["model"] == "any"
    assert (await rig.request("POST", Route.RESPONSES, json=body | {"model": "two"})).status == 400
    await rig.publish(*[engine for engine in engines[:2] if engine.name not in replicas])
    await rig.complete()  # which follows the new table to the gateway
    assert (await rig.request("POST", Route.RESPONSES, json=body)).status == 404


@pytest.mark.parametrize("route", [Route.MESSAGES, Route.RESPONSES])
async def test_a_split_request_gives_what_a_whole_one_does(rig, route):
    whole, prefill, decode = [await rig.simulated() for _ in range(3)]
    stages = backend(prefill, "split", "prefill"), backend(decode, "split", "decode")
    await rig.start(whole, *stages, chat=model(), split=model())
    body = {"messages": HELLO, "input": HELLO, "max_tokens": 5, "max_output_tokens": 5}
    one, two = [
        (await rig.request("POST", route, json=body | {"model": name})).json
        for name in ("chat", "split")
    ]
    said = "content" if route is Route.MESSAGES else "output"
    assert (two[said], two["usage"]["output_tokens"]) == (one[said], 5)


@pytest.mark.parametrize("route", sorted(SCORING_ROUTES))
async def test_scores_are_queued_and_charged(rig, route):
    scores = {"model": "served", "results": [], "usage": {"prompt_tokens": 9, "total_tokens": 9}}
    await rig.start(await rig.scripted(reply(200, json.dumps(scores))))
    body = {"model": "chat", "query": "a", "queries": "a", "documents": ["b", "c"]}
    assert (await rig.request("POST", route, json=body)).json == scores | {"model": "chat"}
    assert await charged(rig) == [9, 0]


def tokenize(rig, tenant, prompt="a"):
    body, headers = {"model": "chat", "prompt": prompt}, {"x-llm-d-inference-fairness-id": tenant}
    return asyncio.create_task(rig.request("POST", "/tokenize", json=body, headers=headers))


@pytest.mark.parametrize(
    ("tenants", "passed"), [(1, MAX_TOKENIZER_CALLS_EACH), (20, MAX_TOKENIZER_CALLS)]
)
async def test_tokenizer_calls_pass_a_full_pool_until_they_are_a_flood(rig, tenants, passed):
    engine = await rig.scripted(hang)
    await rig.start(engine, chat=model(limit=1))
    await rig.begin()
    calls = asyncio.gather(*(tokenize(rig, f"t{n % tenants}") for n in range(passed + 2)))
    await until(lambda: (len(engine.requests), rig.open_requests) == (1 + passed, 3))
    calls.cancel()
    await asyncio.wait([calls])
    calls.exception()


async def test_a_tenants_large_tokenizer_calls_reach_an_engine_one_at_a_time(rig):
    done, large = asyncio.Event(), "a" * MAX_UNQUEUED_BYTES
    engine = await rig.scripted(after(done, reply(200, b'{"count": 1, "tokens": [1]}')))
    await rig.start(engine, chat=model(limit=8))
    calls = [tokenize(rig, "flood", large) for _ in range(4)]
    await until(lambda: rig.open_requests == 4 and engine.requests)
    calls.append(tokenize(rig, "other", large))
    await until(lambda: rig.open_requests == 5 and len(engine.requests) > 1)
    assert (await tokenize(rig, "flood", "a" * MAX_TOKENIZER_BYTES)).status == 413
    assert len(engine.requests) == 2
    done.set()
    assert [each.status for each in await asyncio.gather(*calls)] == [200] * 5


async def test_a_tokenizer_call_waits_for_a_replica_and_is_not_billed(rig):
    await rig.start()
    body = {"model": "chat", "messages": HELLO}
    call = asyncio.create_task(rig.request("POST", Route.COUNT_TOKENS, json=body))
    await until(lambda: rig.open_requests)
    await rig.publish(await rig.simulated())
    assert ((await call).json["input_tokens"] > 0, await charged(rig)) == (True, [0, 0])


async def test_our_rejections_are_in_anthropics_form(rig):
    await rig.start(bounds={"maxBodyBytes": 200}, chat=model(defaultRequestTTL="1ms"))
    good = {"model": "chat", "messages": HELLO, "max_tokens": 1}
    bodies = [{}, good | {"model": "none"}, good | {"system": "a" * 200}, good]
    replies = [await rig.request("POST", Route.MESSAGES, json=body) for body in bodies]
    assert [(each.status, each.json["type"], each.error["type"]) for each in replies] == [
        (400, "error", "invalid_request_error"),
        (404, "error", "not_found_error"),
        (413, "error", "request_too_large"),
        (503, "error", "overloaded_error"),
    ]
    assert "No replica" in replies[-1].error["message"]
    assert replies[-1].headers["retry-after"] == "5"
    assert await rig.metric("requests_total", outcome="rejected-no-endpoints") == 1


ERROR = named("error", error={"type": "internal_error", "message": "out of memory"})


@pytest.mark.parametrize("ending", [drop, b"", ERROR], ids=["drop", "cut", "error"])
async def test_a_failure_midway_is_raised_by_each_client_and_charged(rig, claude, ending):
    engine = await rig.scripted()
    await rig.start(engine, aliases=[ALIAS])
    engine.next.append(stream(MESSAGE_START + TEXT * 2, ending))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        _ = [event async for event in await claude().messages.create(**MESSAGE, stream=True)]
    assert await charged(rig) == [7, 2]
    engine.next.append(stream(CREATED + WORD * 3, ending))
    with pytest.raises(openai.APIError, match=r"The engine|out of memory"):
        _ = [event async for event in await rig.openai().responses.create(**RESPONSE, stream=True)]
    assert await rig.metric("output_tokens_total") == 5


async def test_a_response_that_was_only_announced_is_retried(rig):
    bad, good = await rig.scripted(stream(CREATED, drop)), await rig.simulated()
    await rig.start(bad, good, aliases=[ALIAS])
    while not bad.requests:
        events = await rig.openai().responses.create(**RESPONSE, stream=True)
        kinds = [event.type async for event in events]
        assert (kinds.count("response.created"), kinds[-1]) == (1, "response.completed")


@pytest.mark.slow
async def test_both_clients_wait_as_long_as_our_retry_after_says(rig, claude):
    await rig.start(aliases=[ALIAS])
    await rig.front.drain(0)  # so ours says 1 s; their own first wait is 0.5 s

    async def seconds_until_rejected_again(call):
        start = time.monotonic()
        with pytest.raises((openai.InternalServerError, anthropic.APIStatusError)):
            await call
        return time.monotonic() - start

    calls = (
        rig.openai().with_options(max_retries=1).responses.create(**RESPONSE),
        claude(retries=1).messages.create(**MESSAGE),
    )
    assert min(await asyncio.gather(*map(seconds_until_rejected_again, calls))) >= 0.99
    assert await rig.metric("turned_away_total", code="rejected-shutting-down") == 4
