"""What reaches the ledger from real requests, with and without a gateway."""

import asyncio
import time

import aiohttp
import pytest
from aiohttp import web

from router.usage import database
from router.usage.database import reading
from tests.router.pausing import URGENT, one_place
from tests.router.rig import ADMIN, model, until
from tests.router.scripted import chunk, drop, hang, reply, stream, usage
from tests.router.usage.test_faults import locked

PROMPT = "Käse, 寿司 and a secret recipe. " * 4
WORK = {
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": PROMPT}]}),
    "completions": ("/v1/completions", {"prompt": PROMPT}),
}
WAYS = ("streamed", "streamed with usage", "unstreamed", "handle", "handle stream")
FAULTS = ("none", "error", "dropped", "paused")


@pytest.fixture(autouse=True)
def ledger(rig, path):
    rig.ledger = path


async def rows(rig, count):
    """Return the usage ledger's rows, once there are at least `count`."""
    async with asyncio.timeout(20):
        while (await report(rig))["total"]["requests"] < count:
            await asyncio.sleep(0.005)
    with reading(rig.ledger) as db:
        return list(database.read_rows(db, 0, 2e10))


async def report(rig, query=""):
    return (await rig.get(f"/admin/usage{query}", ADMIN)).json


def breaking_off(engine, then=None, events=5):
    """Return a script that passes the engine's answer on. `then` takes over after a few events."""

    async def script(request):
        call = aiohttp.request("POST", engine.url + request.path, json=await request.json())
        async with call as answer:
            if answer.content_type != "text/event-stream":
                data = await answer.read()
                return await then(request) if then else web.json_response(body=data)
            sent = (await answer.read()).split(b"\n\n")[:-1]
        steps = [each + b"\n\n" for each in sent]
        return await stream(*([*steps[:events], then] if then else steps))(request)

    return script


async def send(rig, kind, way, tenant, begun):
    path, body = WORK[kind]
    body = body | {"model": "chat", "max_tokens": 30}
    if way == "handle":
        return await getattr(rig.handle, kind)(body, tenant=tenant, objective="batch")
    if way == "handle stream":
        chunks = await getattr(rig.handle, f"stream_{kind}")(body, tenant=tenant, objective="batch")
        return [begun.set() async for _ in chunks]
    body["stream"] = way != "unstreamed"
    if way == "streamed with usage":
        body["stream_options"] = {"include_usage": True}
    headers = {"x-sluice-tenant": tenant, "x-sluice-objective": "batch"}
    async with rig.http.post(path, json=body, headers=headers) as response:
        begun.set()
        return await response.read()


@pytest.mark.parametrize("kind", WORK)
@pytest.mark.slow
async def test_the_same_work_is_billed_the_same_whatever_happens_to_it(rig, kind, quick_trials):
    engine, held = await rig.simulated(speed=1000), asyncio.Event()
    path, body = WORK[kind]
    async with aiohttp.request("POST", engine.url + path, json=body | {"max_tokens": 30}) as direct:
        truth = (await direct.json())["usage"]

    async def hold(request):
        held.set()
        await hang(request)

    scripts = {
        "none": breaking_off(engine),
        "error": reply(500),
        "dropped": breaking_off(engine, drop),
        "paused": breaking_off(engine, hold),
    }
    proxy, spare = proxies = [await rig.scripted(scripts["none"]) for _ in range(2)]
    spare.next = proxy.next  # a fault is for whichever is tried first
    await rig.start(*proxies, chat=one_place())
    cases = [(way, fault) for fault in FAULTS for way in WAYS]
    for way, fault in cases:
        await rig.at_rest()  # by when any ejection has happened
        await until(lambda: all(rig.health(each).usable for each in proxies))
        if fault == "paused" and spare in proxies:
            proxies.remove(spare)
            await rig.publish(proxy)
        held.clear()
        proxy.next.append(scripts[fault])
        sent = asyncio.create_task(
            send(rig, kind, way, f"{way}, {fault}", begun := asyncio.Event())
        )
        if fault == "paused":
            await (held if way in ("unstreamed", "handle") else begun).wait()
            assert (await rig.complete(headers=URGENT, max_tokens=1)).status == 200
        await sent

    found = {row.tenant: row for row in await rows(rig, len(cases) + len(WAYS))}
    billed = {
        tenant: (row.outcome, row.input_tokens, row.output_tokens, row.estimated)
        for tenant, row in found.items()
        if row.objective == "batch"
    }
    expected = "completed", truth["prompt_tokens"], truth["completion_tokens"], False
    assert billed == {f"{way}, {fault}": expected for way, fault in cases}
    for way, fault in cases:
        assert bool(found[f"{way}, {fault}"].redone_tokens) == (fault != "none"), (way, fault)
    assert await rig.metric("pauses_total") == len(WAYS)


async def test_a_row_says_who_asked_for_what_and_holds_no_prompt_or_key(rig):
    await rig.start(await rig.simulated(), chat=one_place())
    headers = URGENT | {"x-sluice-tenant": "search", "x-request-id": "abc"}
    headers |= {"x-sluice-ttft-ms": "9000", "authorization": "Bearer sk-private"}
    before = time.time()
    for _ in range(2):
        answer = await rig.complete(PROMPT * 4, headers, stream=True, max_tokens=5)
    first, second = await rows(rig, 2)
    assert answer.events[-1] == "DONE"
    assert (first.tenant, first.model, first.objective) == ("search", "chat", "urgent")
    assert (first.request_id, first.max_tokens, first.ttft_target) == ("abc", 5, 9)
    assert (first.streamed, first.resumable, first.in_cluster) == (True, True, False)
    assert before < first.ended < second.ended < time.time() + 0.1
    assert 0 <= first.wait < first.ttft <= first.duration
    assert first.cached_tokens == 0 < second.cached_tokens <= second.input_tokens
    stored = b"".join(each.read_bytes() for each in rig.ledger.parent.iterdir())
    assert b"search" in stored and b"recipe" not in stored and b"sk-private" not in stored


async def test_a_cancelled_request_counts_what_it_used(rig):
    engine = await rig.scripted(hang)
    engine.next.extend([stream(chunk(usage=usage(12, 7)), hang), stream(chunk(), chunk(), hang)])
    await rig.start(engine, chat=model(limit=1))
    for events in (1, 2):
        async with rig.open_stream() as response:
            for _ in range(events):
                await response.content.readuntil(b"\n\n")
    running = await rig.begin(PROMPT)
    await until(lambda: len(engine.requests) == 3)
    (await rig.begin(PROMPT)).cancel()
    await rows(rig, 3)
    running.cancel()

    exact, no_usage, waiting, unstreamed = found = await rows(rig, 4)
    assert {row.outcome for row in found} == {"cancelled"}
    assert (exact.input_tokens, exact.output_tokens, exact.estimated) == (12, 7, False)
    assert (no_usage.output_tokens, no_usage.estimated) == (2, True)
    assert (waiting.input_tokens, waiting.output_tokens, waiting.estimated) == (0, 0, False)
    assert unstreamed.estimated and unstreamed.input_tokens == waiting.prompt_tokens > 20


async def test_a_request_that_got_nothing_is_billed_nothing(rig):
    engine = await rig.scripted(hang)
    engine.next.extend([reply(400), reply(500)])
    await rig.start(engine, chat=one_place(defaultRequestTTL="200ms", maxPause="50ms"))
    statuses = [(await rig.complete()).status for _ in range(2)]
    paused = await rig.begin(headers={"x-sluice-objective": "batch"})
    await until(lambda: len(engine.requests) == 3)
    await rig.begin(headers=URGENT)
    statuses += [(await paused).status, (await rig.complete(headers=URGENT)).status]

    outcomes = ["invalid", "engine-error", "rejected-pause-expired", "rejected-ttl-expired"]
    assert (statuses, [row.outcome for row in await rows(rig, 4)]) == (
        [400, 500, 429, 429],
        outcomes,
    )
    used = {name: count for name, count in (await report(rig))["total"].items() if count}
    assert used == {"requests": 4, "failed": 2, "refused": 2}


async def test_a_stream_that_fails_is_billed_for_what_went_out(rig):
    await rig.start(await rig.scripted(stream(chunk(usage=usage(12, 7)), drop)))
    await rig.complete(stream=True)
    (row,) = await rows(rig, 1)
    assert (row.outcome, row.input_tokens, row.output_tokens) == ("engine-error", 12, 7)


async def test_the_admin_route_has_the_request_that_has_just_ended(rig):
    await rig.start(await rig.scripted())
    for count in range(1, 11):
        await rig.complete(headers={"x-sluice-tenant": "研究"})
        totals = (await report(rig))["tenants"]["研究"]
        assert (totals["requests"], totals["inputTokens"]) == (count, 3 * count)
    assert (await report(rig, "?since=yesterday&by=model"))["rows"] == [{"model": "chat"} | totals]
    assert (await report(rig, "?until=2024-03"))["tenants"] == {}
    assert (await rig.get("/admin/usage")).status == 401
    for query, cause in {
        "from=today": "no parameter 'from'",
        "on=1/2/2024": "could come first",
        "model=a&model=b": "only once",
    }.items():
        refusal = await rig.get(f"/admin/usage?{query}", ADMIN)
        assert refusal.status == 400 and cause in refusal.error["message"]


async def test_serving_goes_on_while_the_file_cannot_be_written(rig, caplog):
    await rig.start(await rig.scripted())
    await report(rig)
    with locked(rig.ledger):
        assert (await rig.complete()).status == 200
        assert "locked" in (during := await report(rig))["problem"]
        assert "locked" in (await rig.get("/admin/status", ADMIN)).json["usage"]["problem"]
        assert await rig.metric("usage_ledger_failing") == during["total"]["requests"] == 1
    assert len(await rows(rig, 1)) == 1 and "serving goes on" in caplog.text
    caplog.clear()
