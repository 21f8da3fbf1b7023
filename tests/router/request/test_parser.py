"""Bodies that are slow to parse cost this process little, and other tenants nothing."""

import asyncio
import json
import math
import time

import psutil
import pytest

from router.config.bounds import DEFAULT_BOUNDS
from router.errors import ApiError
from router.relay.whole import WholeAnswer
from router.request.body import Body, Route
from router.request.parser import MODERATE_BYTES, BodyParser, SentBytes
from tests.router.rig import HELLO
from tests.router.scripted import reply

pytestmark = pytest.mark.slow


def saying(parts, model="chat"):
    return {"model": model, "messages": [{"role": "user", "content": parts}]}


def sent(body):
    return SentBytes(Route.CHAT, json.dumps(body).encode(), DEFAULT_BOUNDS)


async def test_a_slow_body_is_parsed_elsewhere_by_http_and_by_handle(rig):
    await rig.start()
    slow = saying([{}] * 100_000, "absent")
    data = json.dumps(slow).encode()
    began = time.process_time()
    Body(Route.CHAT, data)
    here = time.process_time() - began
    began = time.process_time()
    assert (await rig.request("POST", Route.CHAT, data=data)).status == 404
    with pytest.raises(RuntimeError, match="404"):
        await rig.handle.chat(slow)
    assert time.process_time() - began < here / 2


@pytest.mark.parametrize(
    "fields",
    [
        saying([{}] * 200),
        saying([""] * 2000),
        saying("x" * 200_000),
        saying("a") | {"stream_options": dict.fromkeys(map(str, range(1024)))},
    ],
    ids=["objects", "strings", "bytes", "keys"],
)
async def test_a_body_is_the_same_wherever_it_is_parsed(fields):
    body = sent(fields | {"stream": True})
    assert not body.is_quick
    here, apart = body.parse(), await BodyParser().parse_apart(body, "a")
    assert vars(apart) == vars(here)


async def test_a_large_field_is_the_same_if_its_first_bytes_also_come_earlier_or_were_mended():
    first, second = ("x" * 5000 + end for end in "ab")
    for fields in ({"a": first, "b": second}, {"a": "\ud83d" + first, "b": second}):
        body = sent(saying("a") | fields)
        assert (await BodyParser().parse_apart(body, "a")).fields == body.parse().fields


async def test_a_large_answer_is_rewritten_and_counted_elsewhere(rig, monkeypatch):
    choices = [{"text": "four"}] * 100_000  # with no usage, so that each must be read
    answer = json.dumps({"id": "an-id", "model": "served", "choices": choices}).encode()
    await rig.start(await rig.scripted(reply(200, answer)))
    monkeypatch.delattr(WholeAnswer, "parse")  # so that this process could not
    got = await rig.complete()
    assert got.json == {"id": "an-id", "model": "chat", "choices": choices}
    assert await rig.at_rest()
    assert await rig.metric("output_tokens_total") == 100_000


async def test_a_tenant_waits_for_none_of_anothers_slow_bodies():
    parser = BodyParser()
    order = []

    async def parse(tenant, parts):
        await parser.parse_apart(sent(saying([{}] * parts)), tenant)
        order.append(tenant)

    await asyncio.gather(parse("a", 1), parse("b", 1))  # so that two processes have started
    await asyncio.gather(*(parse("a", 30_000) for _ in range(8)), parse("b", 1))
    assert order[-4:] == ["a"] * 4


@pytest.mark.parametrize(
    ("content", "is_moderate"),
    [
        ('if (a[0], "b") {\n' * 10_000, True),
        (["word, " * 500] * 100, True),
        ([{}] * 1000, False),
        ("\n" * 100_000, False),
        ("x" * MODERATE_BYTES, False),
    ],
    ids=["code", "turns", "objects", "escapes", "bytes"],
)
def test_a_large_body_is_parsed_here_only_if_it_is_mostly_long_texts(content, is_moderate):
    body = sent(saying(content))
    assert (body.is_quick, body.is_moderate) == (False, is_moderate)


def test_the_tools_of_many_chats_are_counted_for_each_but_read_once():
    def parse(chats):
        body = sent({"messages": [[]] * chats, "tools": ["x" * 400_000]})
        began = time.process_time()
        return body.parse().prompt.tokens, time.process_time() - began

    (tokens, seconds), (all_tokens, all_seconds) = parse(1), parse(500)
    assert all_tokens == 500 * tokens
    assert all_seconds < 50 * seconds


async def test_the_loop_turns_between_two_moderate_bodies_of_one_tenant():
    parser = BodyParser()
    body = saying("x" * 200_000)
    tasks = [asyncio.create_task(parser.parse_bytes(sent(body), tenant)) for tenant in "aab"]
    await asyncio.sleep(0)
    assert [task.done() for task in tasks] == [True, False, True]
    assert (await tasks[1]).prompt.tokens > 50_000


async def test_a_tenant_that_leaves_still_takes_its_turn():
    parser = BodyParser()
    left = asyncio.create_task(parser.parse_apart(sent(saying([{}] * 30_000)), "a"))
    await asyncio.sleep(0)
    left.cancel()
    turns = []

    async def check():
        turns.append(True)

    later = asyncio.create_task(parser.parse_bytes(sent(saying("a" * 200_000)), "a", check))
    for _ in range(5):
        await asyncio.sleep(0)
    assert left.cancelled() and not turns
    assert (await later).model == "chat"


async def test_a_parser_that_has_died_is_replaced():
    parser = BodyParser()
    await parser.parse_apart(sent(saying("a")), "a")
    ours = [p for p in psutil.Process().children() if p.cmdline()[-1:] == [BodyParser.__module__]]
    assert ours
    for process in ours:
        process.kill()
        process.wait()
    assert (await parser.parse_apart(sent(saying("a")), "a")).model == "chat"


@pytest.mark.parametrize(
    "odd", [lambda: None, math, b"x".decode], ids=["lambda", "module", "method"]
)
async def test_a_large_call_that_is_not_json_is_refused_and_harms_no_other(odd):
    parser = BodyParser()
    body = {"model": "chat", "messages": HELLO * 2000}
    with pytest.raises(ApiError) as raised:
        await parser.parse_object(Route.CHAT, body | {"odd": odd}, False, DEFAULT_BOUNDS, "a")
    assert raised.value.status == 400
    assert await parser.parse_object(Route.CHAT, body, False, DEFAULT_BOUNDS, "a")
