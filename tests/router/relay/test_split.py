"""Requests whose prefill runs on one engine, and whose decode on another."""

import asyncio
import json

import pytest

from router.engines.client import COMPUTE_HERE
from tests.router.rig import HELLO, backend, until
from tests.router.scripted import after, answer, drop, hang, reply, stream

PROMPT = "four" * 100


@pytest.fixture
async def prefiller(rig):
    return await rig.simulated(kv_transfer_config={"kv_role": "kv_producer"})


@pytest.fixture
async def decoder(rig):
    return await rig.simulated(kv_transfer_config={"kv_role": "kv_consumer"})


def group(prefiller, *decoders, name="g"):
    decoding = [backend(each, stage="decode", group=name) for each in decoders]
    return backend(prefiller, stage="prefill", group=name), *decoding


async def test_a_split_request_gives_the_answer_of_a_whole_one(rig, prefiller, decoder):
    await rig.start(*group(prefiller, decoder))
    chat = rig.openai().chat.completions
    request = {"model": "chat", "messages": HELLO, "max_completion_tokens": 5}
    whole = (await chat.create(**request)).choices[0].message.content
    chunks = await chat.create(**request, stream=True)
    assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == whole
    assert prefiller.scheduler.totals.generated_tokens == 2
    assert prefiller.scheduler.pool.usage == 0
    await rig.publish(await rig.simulated())
    assert (await chat.create(**request)).choices[0].message.content == whole


async def test_decode_is_reserved_first_and_prefills_slot_is_freed_when_done(rig):
    prefilled = asyncio.Event()
    handover = reply(200, b'{"kv_transfer_params": {"lease": 1}}')
    prefiller, decoder = await rig.scripted(after(prefilled, handover)), await rig.scripted(hang)
    await rig.start(*group(prefiller, decoder))
    await rig.begin(stream=True, max_tokens=9, kv_transfer_params={"forged": 1})
    assert (rig.load(prefiller).in_flight, rig.load(decoder).in_flight) == (1, 1)
    prefilled.set()
    await until(lambda: decoder.requests)
    assert rig.load(prefiller).in_flight == 0
    first, second = prefiller.requests[0].body, decoder.requests[0].body
    assert (first["max_tokens"], "stream" in first) == (1, False)
    assert (second["max_tokens"], second["kv_transfer_params"]) == (9, {"lease": 1})


async def test_what_cannot_be_split_is_computed_by_decode(rig, decoder):
    prefiller = await rig.scripted()
    await rig.start(*group(prefiller, decoder))
    assert len((await rig.complete(n=2)).json["choices"]) == 2
    assert len((await rig.complete(["a", "b"])).json["choices"]) == 2
    assert len((await rig.handle.embeddings({"model": "chat", "input": "a"}))["data"]) == 1
    assert not prefiller.requests


async def test_a_skipped_prefill_gives_up_its_slot_at_once(rig):
    prefiller, decoder = await rig.scripted(), await rig.scripted(hang)
    await rig.start(*group(prefiller, decoder))
    await rig.begin(n=2)
    await until(lambda: decoder.requests)
    assert rig.load(prefiller).in_flight == 0
    assert decoder.requests[0].body["kv_transfer_params"] == COMPUTE_HERE


async def test_decode_computes_a_prompt_whose_prefill_gave_no_params(rig, decoder):
    await rig.start(*group(await rig.scripted(), decoder))
    assert (await rig.complete()).status == 200


@pytest.mark.parametrize("script", [reply(500), reply(200, b"<html>"), drop])
async def test_a_failed_prefill_is_retried_in_another_group(rig, prefiller, decoder, script):
    bad, idle = await rig.scripted(script), await rig.scripted()
    await rig.start(*group(bad, idle, name="bad"), *group(prefiller, decoder))
    while not bad.requests:
        assert (await rig.complete()).status == 200
    assert not idle.requests
    assert await rig.at_rest()


@pytest.mark.parametrize("script", [reply(500), reply(400), drop])
async def test_a_failed_decode_leaves_nothing_held(rig, prefiller, decoder, script):
    bad = await rig.scripted(script)
    await rig.start(*group(prefiller, bad, decoder))
    while not bad.requests:
        await rig.complete(PROMPT)
    await until(lambda: prefiller.scheduler.pool.usage == 0)
    assert await rig.at_rest()


async def test_a_cancelled_decode_leaves_nothing_held(rig, prefiller, decoder):
    slow, stranger = await rig.scripted(stream(hang)), await rig.scripted()
    elsewhere = backend(stranger, stage="decode", group="other")
    await rig.start(elsewhere, *group(prefiller, slow))
    request = await rig.begin(PROMPT, stream=True)
    await until(lambda: slow.requests)
    await rig.publish(elsewhere, *group(prefiller, slow, decoder))
    assert prefiller.scheduler.pool.usage > 0
    request.cancel()
    await until(lambda: prefiller.scheduler.pool.usage == 0)
    assert await rig.at_rest()
    assert not stranger.probes


async def test_a_prefill_is_freed_once_a_decode_engine_is_back(rig, prefiller, decoder):
    bad = await rig.scripted(reply(500))
    await rig.start(*group(prefiller, bad))
    assert (await rig.complete(PROMPT)).status == 500
    await until(lambda: bad.probes)
    await rig.publish(*group(prefiller, decoder))
    await until(lambda: prefiller.scheduler.pool.usage == 0)


async def test_a_decode_that_answers_is_sent_nothing_more(rig, prefiller):
    decoder = await rig.scripted()
    await rig.start(*group(prefiller, decoder))
    for streamed in (True, False, True):
        await rig.complete(stream=streamed)
    assert (len(decoder.requests), decoder.probes) == (3, [])


def linked(broken):
    """Return the script of a decode engine that cannot fetch from these prefill engines."""

    async def script(request):
        params = (await request.json())["kv_transfer_params"]
        return await (reply(500) if params.get("from") in broken else answer)(request)

    return script


async def two_of_each(rig, *broken):
    prefillers = [
        await rig.scripted(reply(200, json.dumps({"kv_transfer_params": {"from": name}})))
        for name in "ab"
    ]
    decoders = [await rig.scripted(linked(each)) for each in broken]
    prefilling = [backend(each, stage="prefill") for each in prefillers]
    await rig.start(*prefilling, *(backend(each, stage="decode") for each in decoders))
    return [*prefillers, *decoders]


async def ejections(rig, engines):
    for _ in range(15):
        answers = await asyncio.gather(*(rig.complete(str(n), stream=n % 2 > 0) for n in range(4)))
        assert {each.status for each in answers} == {200}
    return [rig.health(engine).ejected_for for engine in engines]


async def test_a_prefill_with_a_broken_link_is_ejected_and_fails_no_request(rig):
    engines = await two_of_each(rig, {"a"}, {"a"})
    assert await ejections(rig, engines) == ["its KV transfers fail", None, None, None]


async def test_a_decode_with_a_broken_link_is_ejected_and_fails_no_request(rig):
    engines = await two_of_each(rig, set(), {"a", "b"})
    assert (await ejections(rig, engines))[2:] == [None, "its KV transfers fail"]
