import json
from collections import Counter

import anthropic.types
import openai
import openai.types
import pytest
from openai.types.responses import ResponseErrorEvent

from router.api.reply import error_reply
from router.errors import ApiError
from router.relay.stream import payload_of
from router.request.body import STEERING_FIELDS, Route
from tests.router.api.test_clients import named
from tests.router.rig import HELLO, backend, model
from tests.router.scripted import drop, reply, stream


@pytest.fixture
async def client(rig):
    await rig.start(await rig.simulated())
    return rig.openai()


@pytest.fixture
async def engine(rig):
    engine = await rig.scripted()
    await rig.start(engine, bounds={"maxBodyBytes": 500_000})
    return engine


async def test_chat_is_the_same_streamed_or_not(client):
    whole = await client.chat.completions.create(model="chat", messages=HELLO, max_tokens=5)
    stream = await client.chat.completions.create(
        model="chat", messages=HELLO, max_tokens=5, stream=True
    )
    chunks = [chunk async for chunk in stream]
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert {whole.model, *(chunk.model for chunk in chunks)} == {"chat"}
    assert whole.usage.completion_tokens == 5


async def test_a_completion_is_the_same_streamed_or_not(client):
    whole = await client.completions.create(model="chat", prompt="Hello")
    stream = await client.completions.create(model="chat", prompt="Hello", stream=True)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == whole.choices[0].text


async def test_embeddings(client):
    answer = await client.embeddings.create(model="chat", input=["a", "b"], dimensions=4)
    assert (answer.model, [len(each.embedding) for each in answer.data]) == ("chat", [4, 4])


@pytest.mark.parametrize(
    ("options", "with_usage"),
    [
        (None, []),
        ({"include_usage": False, "continuous_usage_stats": True}, []),
        ({"include_usage": True}, [3]),
        ({"include_usage": True, "continuous_usage_stats": True}, [1, 2, 3, 3]),
    ],
)
async def test_usage_is_shown_as_asked(rig, client, options, with_usage):
    events = (await rig.complete(stream=True, max_tokens=3, stream_options=options)).events
    assert [e["usage"]["completion_tokens"] for e in events if "usage" in e] == with_usage
    assert await rig.metric("output_tokens_total") == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "prompts"), [([1, 2, 3], 1), ([[1, 2, 3], [4, 5, 6]], 2)])
async def test_tokens_are_counted_over_every_sequence(rig, client, stream, prompt, prompts):
    await rig.complete(prompt, n=3, max_tokens=4, stream=stream)
    assert await rig.metric("input_tokens_total") == prompts * 3
    assert await rig.metric("output_tokens_total") == prompts * 12


async def test_several_models_share_one_address(rig):
    one, two = await rig.scripted(), await rig.scripted()
    await rig.start(one, backend(two, "org/two"), chat=model(), **{"org/two": model()})
    client = rig.openai()
    assert [each.id async for each in client.models.list()] == ["chat", "org/two"]
    assert (await client.models.retrieve("org/two")).id == "org/two"
    for name in ("chat", "org/two"):
        await client.completions.create(model=name, prompt=name)
    assert (one.prompts, two.prompts) == (["chat"], ["org/two"])
    with pytest.raises(openai.NotFoundError, match="Known: chat, org/two"):
        await client.completions.create(model="three", prompt="Hello")


async def test_an_alias_splits_by_weight_and_keeps_its_name(rig):
    engines = {name: await rig.scripted() for name in "abc"}
    weights = {"a": 3, "b": 1, "c": 0}
    alias = {"name": "any", "targets": [{"model": m, "weight": w} for m, w in weights.items()]}
    backends = [backend(engine, name, served_name=f"{name}!") for name, engine in engines.items()]
    await rig.start(*backends, aliases=[alias], **{name: model() for name in engines})
    assert (await rig.complete(model="any")).json["model"] == "any"
    assert (await rig.complete(model="any", stream=True)).events[0]["model"] == "any"
    for name, engine in engines.items():
        assert all(seen.body["model"] == f"{name}!" for seen in engine.requests)
    drawn = Counter(rig.front.catalog.draw("any").model for _ in range(10_000))
    assert (drawn["a"], drawn["c"]) == (pytest.approx(7500, abs=400), 0)


async def test_an_adapter_goes_by_its_own_name_to_a_replica_that_has_it(rig):
    plain, loaded = await rig.scripted(), await rig.scripted()
    await rig.start(plain, backend(loaded, adapters=["lora"]), chat=model(adapters=["lora"]))
    assert [(await rig.complete(model="lora")).json["model"] for _ in range(3)] == ["lora"] * 3
    assert [seen.body["model"] for seen in loaded.requests] == ["lora"] * 3


async def test_fields_pass_through_byte_for_byte(rig, engine):
    fields = [
        b'"messages":[ {"role":"user","content":[{"image_url":{"url":"data:"}}]}]',
        b'"tools":[{"type": "function", "function": {"name": "caf\\u00e9"}}]',
        b'"response_format":{"type":"json_schema","json_schema":{"schema":{"z":1,"a":2}}}',
        '"unheard_of":[1.10, 1e400, 123456789012345678901234567890, "é"]'.encode(),
    ]
    data = b'{"model":"chat",%b}' % b",".join(fields)
    assert (await rig.request("POST", "/v1/chat/completions", data=data)).status == 200
    assert engine.requests[0].data == data.replace(b'"chat"', b'"served"')


async def test_steering_fields_and_the_callers_headers_do_not_reach_the_engine(rig, engine):
    headers = {"authorization": "Bearer mine", "cookie": "a=b", "x-data-parallel-rank": "1"}
    headers["x-sluice-tenant"] = "search"
    await rig.complete(
        headers=headers | {"x-request-id": "r1"}, **dict.fromkeys(STEERING_FIELDS, 1)
    )
    (seen,) = engine.requests
    assert seen.body == {"model": "served", "prompt": "Hello"}
    assert not seen.headers.keys() & headers.keys()
    assert seen.headers["x-request-id"] != "r1"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_names_its_replica_and_its_wait(rig, engine, stream):
    headers = (await rig.complete(stream=stream)).headers
    assert headers["x-sluice-replica"] == engine.name
    assert headers["x-sluice-queue-ms"].isdecimal()


async def test_a_bad_body_gets_400(rig, engine):
    start = b'{"model":"chat","messages":[{"role":"user","content":"a"}],'
    bodies = [
        *(b"", b"{", b"[]", b"null", b"{}", b'{"model":1}', b'{"model":"chat"}'),
        *(b'{"model":"chat","messages":%b}' % m for m in (b"[]", b'"a"', b'[{"content":1}]')),
        *(start + f for f in (b'"n":0}', b'"stream":"huh"}', b'"max_tokens":-1}', b'"a":NaN}')),
        start + b'"stream_options":[]}',
        start + b'"a":"\xff"}',
        start + b'"\xff":1}',
    ]
    for data in bodies:
        refused = await rig.request("POST", "/v1/chat/completions", data=data)
        assert (refused.status, refused.error["type"]) == (400, "invalid_request_error"), data[:99]
    assert not engine.requests


async def test_a_bad_value_in_our_headers_gets_400(rig, engine):
    bad = [("x-sluice-ttft-ms", value) for value in ("abc", "-1", "nan", "0", "inf", "")]
    bad += [("x-sluice-tenant", "x" * 129), ("x-sluice-objective", "unheard-of")]
    for name, value in bad:
        assert (await rig.complete(headers={name: value})).status == 400, (name, value)
    assert not engine.requests


@pytest.mark.parametrize(
    ("tenant", "objective", "ttft"),
    [
        ("x-llm-d-inference-fairness-id", "x-llm-d-inference-objective", "x-llm-d-slo-ttft-ms"),
        ("x-gateway-inference-fairness-id", "x-gateway-inference-objective", "x-slo-ttft-ms"),
    ],
)
async def test_epps_headers_are_read_and_a_bad_value_ignored(rig, tenant, objective, ttft):
    await rig.start(await rig.scripted(), chat=model(objectives=[{"name": "hot", "priority": 7}]))
    await rig.complete(headers={tenant: "a", objective: "hot", ttft: "250"})
    await rig.complete(headers={tenant: "b", objective: "unheard-of", ttft: "nan"})
    await rig.complete(headers={tenant: "b", "x-sluice-tenant": "c", "x-sluice-objective": "hot"})
    flows = [s.labels for s in await rig.samples("requests_total")]
    assert [(f["tenant"], f["priority"]) for f in flows] == [("a", "7"), ("b", "0"), ("c", "7")]


async def test_a_wrong_route_method_or_size_gets_an_openai_error(rig, engine):
    replies = [
        await rig.get("/v1/nothing"),
        await rig.get("/v1/models/nothing"),
        await rig.get("/v1/completions"),
        await rig.complete("x" * 500_000),
    ]
    assert [each.status for each in replies] == [404, 404, 405, 413]
    assert all(each.error["message"] for each in replies)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engines_4xx_comes_back_as_it_is_and_is_not_retried(rig, stream):
    refuse = reply(400, b"too  long", **{"content-type": "text/plain", "retry-after": "7"})
    engines = [await rig.scripted(refuse) for _ in range(2)]
    await rig.start(*engines)
    for number in range(8):
        got = await rig.complete(json.dumps(number), stream=stream)
        assert (got.status, got.data, got.headers["retry-after"]) == (400, b"too  long", "7")
        assert got.headers["content-type"] == "text/plain"
    assert sum(len(engine.requests) for engine in engines) == 8
    assert all(rig.health(engine).usable for engine in engines)


# What the router writes itself is read by the official clients' types, with no leniency.


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 408, 429, 500, 502, 503, 504])
def test_an_error_is_valid_for_openais_client_and_for_anthropics(status):
    error = ApiError.of(status, "a_code", "Words.")
    _, body = error_reply(Route.CHAT, error)
    assert openai.types.ErrorObject.model_validate(json.loads(body)["error"]).code == "a_code"
    _, body = error_reply(Route.MESSAGES, error)
    assert anthropic.types.ErrorResponse.model_validate_json(body).error.message == "Words."


async def test_an_error_in_a_responses_stream_takes_the_next_number(rig):
    delta = 'it says "sequence_number": 99'
    words = [named("response.output_text.delta", sequence_number=n, delta=delta) for n in (0, 1)]
    await rig.start(await rig.scripted(stream(*words, drop)))
    body = {"model": "chat", "input": "Hello", "stream": True}
    *_, last, _ = (await rig.request("POST", Route.RESPONSES, json=body)).data.split(b"\n\n")
    assert ResponseErrorEvent.model_validate_json(payload_of(last)).sequence_number == 2


async def test_a_model_card_has_openais_type(rig):
    await rig.start()
    [card] = (await rig.request("GET", "/v1/models")).json["data"]
    assert openai.types.Model.model_validate(card).id == "chat"
