"""What is refused before a body is read, and the bodies that need decoding."""

import asyncio
import gc
import gzip
import io
import json
import tracemalloc
import zlib
from dataclasses import replace

import pytest

from router.flow.config import TenantLimits
from router.request.body import Route
from router.request.compression import zstd
from router.request.parser import QUICK_BYTES
from router.request.prompt import AUDIO_TOKENS_PER_SECOND
from tests.router.rig import ADMIN, HELLO, config, model, until
from tests.router.scripted import reply

PATH = "/v1/completions"
BODY = json.dumps({"model": "chat", "prompt": "Hello"}).encode()
JSON = {"content-type": "application/json"}
OBJECTIVES = [{"name": "batch"}, {"name": "live"}]


async def limit(rig, **limits):
    settings = config(chat=model(objectives=OBJECTIVES))
    limits = {"default": TenantLimits.model_validate(limits)}
    rig.offer(rig.fleet.table.backends, replace(settings, limits=limits))
    await until(lambda: rig.front.config.limits == limits)


async def first_line(rig, path=PATH, **headers):
    """Announce a large body, and return the status that comes before any of it is sent."""
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    headers = {"host": "a", "content-length": 30_000_000, "expect": "100-continue"} | headers
    lines = [f"POST {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
    writer.write("\r\n".join(lines).encode())
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("requestsPerMinute", 1, "rejected-rate-limit"),
        ("tokensPerMinute", 100, "rejected-rate-limit"),
        ("tokensPerDay", 513, "rejected-budget-spent"),
    ],
)
async def test_a_tenant_over_its_limit_is_refused_before_its_body_is_read(rig, key, value, code):
    await rig.start(await rig.scripted())
    await limit(rig, **{key: value})
    assert await first_line(rig) == 100
    assert (await rig.complete(max_tokens=5)).status == 200
    assert await first_line(rig, **{"x-request-id": "r"}) == 429
    assert await rig.metric("turned_away_total", status="429", code=code) == 1
    [explained] = (await rig.get("/admin/requests/r", ADMIN)).json["requests"]
    refusal = explained["refusal"]
    assert (refusal["setting"], refusal["value"]) == (f"tenants[name=default].limits.{key}", value)
    assert await first_line(rig, **{"x-sluice-tenant": "other"}) == 100
    assert await first_line(rig, "/tokenize") == 100
    await limit(rig, **{key: 10**6})
    assert await first_line(rig) == 100


async def test_an_objectives_limit_refuses_only_that_objective_early(rig):
    await rig.start(await rig.scripted())
    await limit(rig, objectives=[{"name": "batch", "requestsPerMinute": 1}])
    batch, live = ({"x-sluice-objective": each["name"]} for each in OBJECTIVES)
    assert (await rig.complete(headers=batch)).status == 200
    assert [await first_line(rig, **each) for each in (batch, live, {})] == [429, 100, 100]
    await rig.complete("x" * 2 * QUICK_BYTES, batch | {"x-request-id": "r"})
    [explained] = (await rig.get("/admin/requests/r", ADMIN)).json["requests"]
    assert "limits.objectives[name=batch].requestsPerMinute" in explained["refusal"]["setting"]


async def test_a_body_of_no_stated_length_or_a_small_slow_one_is_refused_unparsed(rig):
    async def unfinished():
        yield b" " * 2 * QUICK_BYTES
        await asyncio.Event().wait()

    await rig.start(await rig.scripted())
    await limit(rig, requestsPerMinute=1)
    await rig.complete()
    for data in (unfinished(), b"{" * 1000):
        refused = await rig.request("POST", PATH, data=data)
        assert (refused.status, refused.error["code"]) == (429, "rejected-rate-limit")
        assert 0 < int(refused.headers["retry-after"]) <= 60


def bare_deflate(data):
    return zlib.compress(data, wbits=-15)


ENCODERS = [
    ("gzip", gzip.compress),
    ("GZip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", bare_deflate),
    ("zstd", zstd.compress),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compress"), ENCODERS)
async def test_a_compressed_body_is_decoded_and_then_bounded(rig, name, compress):
    def send(data):
        return rig.request("POST", PATH, data=data, headers={"content-encoding": name})

    await rig.start(engine := await rig.scripted(), bounds={"maxBodyBytes": 10_000})
    assert (await send(compress(BODY.ljust(10_000)))).status == 200
    assert engine.requests[0].body["prompt"] == "Hello"
    for size in (10_001, 10**6):
        assert (await send(compress(BODY.ljust(size)))).error["code"] == "body_too_large"
    for broken in (BODY, compress(BODY)[:-9]):
        assert f"is not {name.lower()}" in (await send(broken)).error["message"]


async def test_an_unknown_encoding_is_named(rig):
    await rig.start()
    refused = await rig.request("POST", PATH, data=BODY, headers={"content-encoding": "br"})
    assert (refused.status, refused.headers["accept-encoding"]) == (415, "gzip, deflate, zstd")


async def test_a_body_with_no_model_means_the_only_one(rig):
    engine = await rig.scripted()
    await rig.start(engine, chat=model(adapters=["lora"]))
    for absent in ({}, {"model": None}, {"model": ""}):
        answer = await rig.request("POST", PATH, json={"prompt": "Hello"} | absent)
        assert answer.json["model"] == "chat"
    await rig.publish(engine, chat=model(), code=model())
    refused = await rig.request("POST", "/tokenize", json={"prompt": "Hello"})
    assert (refused.status, refused.error["param"]) == (400, "model")
    assert "chat, code" in refused.error["message"]


@pytest.mark.parametrize(
    ("route", "fields", "answer"),
    [
        (Route.CHAT_BATCH, {"messages": [HELLO]}, {"choices": [{}], "usage": {"prompt_tokens": 7}}),
        (Route.POOLING, {"input": "a"}, {"data": [{}], "usage": {"prompt_tokens": 7}}),
        (Route.CLASSIFY, {"input": "a"}, {"data": [{}], "usage": {"prompt_tokens": 7}}),
        (
            Route.DECISIONS,
            {"questions": {"a": {}}},
            {"answers": {"a": {}}, "usage": {"input_tokens": 7}},
        ),
        (
            Route.COHERE_EMBED,
            {"texts": ["a"]},
            {"embeddings": {"float": [[1]]}, "meta": {"billed_units": {"input_tokens": 7}}},
        ),
    ],
)
async def test_a_rarer_route_is_queued_and_billed(rig, route, fields, answer):
    await rig.start(await rig.scripted(reply(200, json.dumps(answer).encode())))
    assert (await rig.request("POST", route, json=fields)).json == answer
    assert await rig.metric("input_tokens_total") == 7


@pytest.mark.slow
async def test_openais_client_gets_a_transcription_and_is_billed_for_its_seconds(rig):
    answer = {"text": "Hello", "usage": {"type": "duration", "seconds": 3}}
    engine = await rig.scripted(reply(200, json.dumps(answer).encode(), **JSON))
    await rig.start(engine)
    heard = await rig.openai().audio.transcriptions.create(model="chat", file=("a.wav", b"RIFF"))
    assert heard.text == "Hello" and b"\r\n\r\nRIFF\r\n" in engine.requests[0].data
    assert await rig.metric("input_tokens_total") == 3 * AUDIO_TOKENS_PER_SECOND


@pytest.mark.slow
async def test_a_large_body_that_is_refused_is_freed_without_the_cycle_collector(rig):
    await rig.start()
    garbage = b"x" * 2**23
    gc.disable()
    tracemalloc.start()
    try:
        assert (await rig.request("POST", PATH, data=io.BytesIO(garbage))).status == 400
        await until(lambda: tracemalloc.get_traced_memory()[0] < len(garbage) / 2)
    finally:
        tracemalloc.stop()
        gc.enable()
