"""What a request is charged, however it ends."""

import asyncio
import json
from collections import namedtuple

import pytest

from router.request.body import Route
from router.usage import database
from tests.router.pausing import BATCH, URGENT, interrupted, one_place
from tests.router.rig import HELLO, until
from tests.router.scripted import DONE, WHOLE, answer, chunk, drop, hang, reply, stream, usage

PROMPT = "four" * 10

Bill = namedtuple("Bill", "input_tokens cached_tokens output_tokens redone_tokens estimated")


@pytest.fixture
def bills(rig, tmp_path):
    """A function that reads each request's `Bill` from the usage ledger, in order of arrival."""
    rig.ledger = tmp_path / "usage.db"

    async def bills():
        assert await rig.at_rest()
        await asyncio.to_thread(rig.router.usage.flush)
        with database.reading(rig.ledger) as db:
            rows = sorted(database.read_rows(db, 0, 2e10), key=lambda row: row.ended - row.duration)
        return [Bill(*(getattr(row, field) for field in Bill._fields)) for row in rows]

    return bills


@pytest.mark.slow
async def test_a_paused_stream_is_billed_as_an_undisturbed_one(rig, bills):
    await rig.start(await rig.simulated(speed=3), chat=one_place())
    for times in (0, 2):
        await interrupted(rig, Route.CHAT, {"messages": HELLO, "max_tokens": 150}, times)
    (read, _, written, redone, estimated), disturbed = (await bills())[:2]
    assert (written, redone, estimated) == (150, 0, False)
    assert (disturbed[0], disturbed[2], disturbed[4]) == (read, 150, False)
    assert disturbed[3] > 2 * read


async def test_a_retry_is_billed_once(rig, bills):
    bad, good = await rig.scripted(drop), await rig.scripted()
    await rig.start(bad, good)
    while not bad.requests:
        await rig.complete(PROMPT)
    assert (await bills())[-1] == (3, 0, 2, 10, False)


async def test_an_unstreamed_request_that_is_started_again_is_billed_once(rig, bills):
    engine = await rig.scripted()
    engine.next.append(hang)
    await rig.start(engine, chat=one_place())
    batch = await rig.begin(PROMPT, headers=BATCH, max_tokens=1)
    await until(lambda: engine.requests)
    await rig.complete(headers=URGENT)
    await batch
    assert (await bills())[0] == (3, 0, 2, 10, False)


@pytest.mark.parametrize("script", [reply(400), reply(500), drop])
async def test_a_request_that_gets_nothing_costs_nothing(rig, bills, script):
    await rig.start(await rig.scripted(script))
    await rig.complete(PROMPT)
    assert [bill[:3] for bill in await bills()] == [(0, 0, 0)]


async def test_a_request_that_leaves_the_queue_costs_nothing(rig, bills):
    await rig.start()
    (await rig.begin(PROMPT)).cancel()
    assert await bills() == [(0, 0, 0, 0, False)]


async def test_a_cancelled_stream_is_charged_to_its_last_token(rig, bills):
    gates = [asyncio.Event() for _ in range(3)]
    steps = [(gate, chunk(usage=usage(7, count))) for count, gate in enumerate(gates, start=2)]
    script = stream(chunk(usage=usage(7, 1)), *(each for step in steps for each in step), hang)
    await rig.start(await rig.scripted(script))
    async with rig.open_stream() as response:
        for gate in gates:
            await response.content.readuntil(b"\n\n")
            gate.set()
        await response.content.readuntil(b"\n\n")
    assert await bills() == [(7, 0, 4, 0, False)]
    assert await rig.metric("output_tokens_total") == 4


@pytest.mark.parametrize(("limit", "each"), [(50, 50), (None, 16)])
async def test_a_cancelled_unstreamed_request_is_charged_by_the_engines_pace(
    rig, bills, limit, each
):
    engine = await rig.scripted(hang)
    engine.next.append(reply(200, json.dumps(WHOLE | {"usage": usage(1, 10**9)})))
    await rig.start(engine)
    await rig.complete()
    request = await rig.begin(PROMPT, max_tokens=limit, n=2)
    await until(lambda: len(engine.requests) == 2)
    request.cancel()
    assert (await bills())[1] == (10, 0, 2 * each, 0, True)


async def test_an_answer_with_no_usage_is_estimated(rig, bills):
    engine = await rig.scripted(answer)
    whole = {"choices": [{"message": {"role": "assistant", "content": "four" * 3}}]}
    engine.next.extend([reply(200, json.dumps(whole)), stream(chunk() * 3, DONE)])
    await rig.start(engine)
    for streamed in (False, True):
        await rig.complete(PROMPT, stream=streamed)
    assert await bills() == [(10, 0, 3, 0, True)] * 2


async def test_the_same_work_costs_the_same_on_every_route_streamed_or_not(rig, bills):
    await rig.start(await rig.simulated())
    messages = [{"role": "user", "content": "four" * 100}]
    body = {"model": "chat", "messages": messages, "input": messages}
    body |= {"max_tokens": 9, "max_output_tokens": 9}
    await rig.request("POST", Route.CHAT, json=body)
    for route in (Route.CHAT, Route.RESPONSES, Route.MESSAGES):
        for streamed in (False, True):
            await rig.request("POST", route, json=body | {"stream": streamed})
    first, *others = await bills()
    assert (first, others) == ((104, 0, 9, 0, False), [(104, 96, 9, 0, False)] * 6)
