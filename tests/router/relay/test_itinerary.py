"""Aliases that skip a dead target, and models with `fallbacks`, through a Router and a gateway."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from router.config.routing import Access, Fallback
from router.flow.config import TenantLimits
from router.flow.events import Outlook
from router.table import Scale
from tests.router.rig import ScaledClock, backend, config, model, until
from tests.router.scripted import after, chunk, drop, hang, reply, stream

COLD = Outlook(patience=600)
PATIENT = {"defaultRequestTTL": "1h"}  # so that a test fails if a request waits for its TTL
SPLIT = [{"name": "any", "targets": [{"model": "chat", "weight": 99}, {"model": "spare"}]}]


def falling_back(*fallbacks, **settings):
    """Return a model's config. A fallback is a name, or a name and then its cases."""
    named = (each.split() for each in fallbacks)
    listed = [Fallback(model=name, **{"when": when} if when else {}) for name, *when in named]
    return replace(model(**PATIENT | settings), fallbacks=tuple(listed))


async def start(rig, up, *, chat=None, aliases=(), cold=(), spare=None, **fields):
    """Serve `chat`, `spare` and `last`. Return an engine for each of those that are `up`."""
    engines = {name: await rig.scripted() for name in up}
    models = {"chat": chat or falling_back("spare"), "spare": spare or falling_back()}
    rig.settings = replace(config(aliases, **models, last=falling_back()), **fields)
    await rig.start()
    await publish(rig, engines, cold)
    return engines


async def publish(rig, engines, cold=()):
    rig.offer([backend(engine, name) for name, engine in engines.items()], rig.settings)
    scales = tuple(Scale(name, "server", 0, {}, {}) for name in cold)
    outlooks = dict.fromkeys(cold, COLD)
    rig.fleet.table = replace(rig.fleet.table, outlooks=outlooks, scales=scales)
    await until(lambda: rig.fleet.report.version == rig.fleet.table.version)
    await rig.router.gateways.until_applied()


async def waiting_at(rig, name):
    """Wait until the one open request has settled in this model's queue."""
    await until(lambda: rig.router.snapshots.requests(name))
    for _ in range(3):  # each is a round trip, in which it could move once
        await rig.in_step()
    assert [record.model for record in rig.front.open_records] == [name]


async def test_an_alias_skips_a_target_that_is_down(rig):
    engines = await start(rig, ["spare"], chat=falling_back(), aliases=SPLIT)
    replies = await asyncio.gather(*(rig.complete(model="any") for _ in range(20)))
    assert {each.json["model"] for each in replies} == {"any"}
    assert len(engines["spare"].requests) == 20
    assert (await rig.get("/ready/any")).status == 200


async def test_an_alias_with_every_target_down_waits_and_is_not_ready(rig):
    await start(rig, [], chat=falling_back(defaultRequestTTL="20ms"), aliases=SPLIT,
                spare=falling_back(defaultRequestTTL="20ms"))  # fmt: skip
    assert (await rig.complete(model="any")).error["code"] == "rejected-no-endpoints"
    assert (await rig.get("/ready/any")).status == 503


async def test_the_answer_and_the_one_row_name_the_fallback_and_limits_count_once(rig, tmp_path):
    rig.ledger = tmp_path / "usage.db"
    limits = {"default": TenantLimits.model_validate({"requestsPerMinute": 1})}
    await start(rig, ["last"], chat=falling_back("spare", "last"), limits=limits)
    assert (await rig.complete()).json["model"] == "last"
    assert (await rig.complete()).error["code"] == "rejected-rate-limit"
    assert await rig.at_rest()
    await rig.router.close()
    with closing(sqlite3.connect(rig.ledger)) as ledger:
        rows = ledger.execute("SELECT model, outcome, output_tokens FROM requests").fetchall()
    assert sorted(rows) == [("chat", "rejected-rate-limit", 0), ("last", "completed", 2)]


async def test_a_model_that_is_up_keeps_its_requests(rig):
    engines = await start(rig, ["chat", "spare"])
    assert (await rig.complete()).json["model"] == "chat"
    assert not engines["spare"].requests


async def test_requests_that_wait_or_run_when_their_model_goes_down_move(rig):
    engines = await start(rig, ["chat", "spare"], chat=falling_back("spare down", limit=1))
    engines["chat"].script = hang
    running, queued = await rig.begin(stream=True), await rig.begin()
    await publish(rig, {"spare": engines["spare"]})
    assert {event["model"] for event in (await running).events[:-1]} == {"spare"}
    assert (await queued).json["model"] == "spare"
    assert await rig.at_rest()


async def test_a_cold_model_is_still_asked_for_so_that_it_starts(rig):
    await start(rig, ["spare"], cold=["chat"])
    reports = []
    sync = rig.fleet.sync
    rig.fleet.sync = lambda report: reports.append(report.traffic["chat"]) or sync(report)
    assert (await rig.complete()).json["model"] == "spare"
    await until(lambda: any(each.busy and each.firm.arrivals for each in reports))


async def test_a_fallback_only_for_down_leaves_requests_to_wait_for_a_cold_start(rig):
    engines = await start(rig, ["spare"], chat=falling_back("spare down"), cold=["chat"])
    request = await rig.begin()
    await waiting_at(rig, "chat")
    await publish(rig, engines | {"chat": await rig.scripted()})
    assert (await request).json["model"] == "chat"


@pytest.mark.parametrize("cold", [[], ["chat"]])
async def test_models_that_name_each_other_do_not_loop_and_the_request_waits_for_its_own(rig, cold):
    await start(rig, [], spare=falling_back("chat", "last"), cold=cold)
    request = await rig.begin()
    await until(lambda: rig.front.open_records[0].passed_over == (("spare", "down"),))
    await waiting_at(rig, "chat")
    await publish(rig, {"chat": await rig.scripted(), "last": await rig.scripted()})
    assert (await request).json["model"] == "chat"


async def test_a_request_leaves_a_full_model_only_when_it_would_miss_its_target(rig):
    rig.clock = ScaledClock(1e-9)
    engines = await start(rig, ["chat", "spare"], chat=falling_back("spare late", limit=1))
    engines["chat"].script = hang
    await rig.begin()
    relaxed = await rig.begin(headers={"x-sluice-ttft-ms": "600000"})
    urgent = await rig.begin(headers={"x-sluice-ttft-ms": "2000"})
    assert not engines["spare"].requests
    rig.clock.advance(2)
    assert (await urgent).json["model"] == "spare"
    assert not relaxed.done() and len(engines["spare"].requests) == 1


async def test_a_request_that_finds_the_queue_full_is_late(rig):
    chat = falling_back("last down", "spare late", limit=1, maxRequests=1)
    engines = await start(rig, ["chat", "spare", "last"], chat=chat)
    engines["chat"].script = hang
    await rig.begin(), await rig.begin()
    assert (await rig.complete()).json["model"] == "spare"


async def test_a_request_that_its_tenants_own_limit_holds_is_not_late(rig):
    rig.clock = ScaledClock(1e-9)
    limits = {"default": TenantLimits.model_validate({"concurrency": 1})}
    engines = await start(rig, ["chat", "spare"], limits=limits)
    engines["chat"].script = after(gate := asyncio.Event())
    await rig.begin()
    held = await rig.begin(headers={"x-sluice-ttft-ms": "2000"})
    rig.clock.advance(3)
    gate.set()
    assert (await held).json["model"] == "chat"


@pytest.mark.parametrize("status", [429, 500])
async def test_a_request_that_its_engines_fail_goes_to_the_fallback(rig, status):
    engines = await start(rig, ["chat", "spare"])
    engines["chat"].script = reply(status)
    assert (await rig.complete()).json["model"] == "spare"
    assert await rig.at_rest()


async def test_a_failure_is_not_hidden_behind_a_wait_for_a_dead_fallback(rig):
    engines = await start(rig, ["chat"])
    engines["chat"].script = reply(500)
    assert (await rig.complete()).status == 500


async def test_a_request_that_its_own_model_refuses_goes_nowhere_else(rig):
    engines = await start(rig, ["chat", "spare"])
    engines["chat"].script = reply(400)
    assert (await rig.complete()).status == 400
    assert not engines["spare"].requests


async def test_a_request_that_the_fallback_refuses_waits_for_its_own_model(rig):
    engines = await start(rig, ["spare"], cold=["chat"])
    engines["spare"].script = reply(400)  # as for a shorter context
    request = await rig.begin()
    await until(lambda: rig.front.open_records[0].passed_over == (("spare", "failed"),))
    await publish(rig, engines | {"chat": await rig.scripted()})
    assert (await request).json["model"] == "chat"


@pytest.mark.parametrize(("prompt", "moves"), [([1, 2], False), ([[1]], False), (["1"], True)])
async def test_a_prompt_of_token_ids_goes_to_no_fallback(rig, prompt, moves):
    engines = await start(rig, ["chat", "spare"])
    engines["chat"].script = reply(500, b"{}")
    answer = await rig.complete(prompt)
    assert (answer.status == 200) == bool(engines["spare"].requests) == moves


async def test_an_answer_that_has_begun_never_moves(rig):
    engines = await start(rig, ["chat", "spare"])
    engines["chat"].script = stream(chunk("a"), sent := asyncio.Event(), drop)
    async with rig.open_stream() as response:
        assert b'"a"' in await response.content.readline()
        sent.set()
        assert b'"error"' in await response.read()
    assert not engines["spare"].requests


async def test_a_tenant_goes_only_to_fallbacks_that_it_may_use(rig):
    access = Access(models={"bound": ["chat", "last"]})
    await start(rig, ["spare", "last"], chat=falling_back("spare", "last"), access=access)
    assert (await rig.complete(headers={"x-sluice-tenant": "bound"})).json["model"] == "last"
    assert (await rig.complete()).json["model"] == "spare"


async def test_a_right_that_is_withdrawn_while_a_request_waits_holds_for_it(rig):
    chat = falling_back("spare down", "last down")
    engines = await start(rig, ["spare", "last"], chat=chat, cold=["chat"])
    request = await rig.begin()
    rig.settings = replace(rig.settings, access=Access(models={"default": ["chat", "last"]}))
    await publish(rig, engines, cold=["chat"])
    await publish(rig, engines)
    assert (await request).json["model"] == "last"


@pytest.mark.parametrize(("when", "status"), [("down", 200), ("late", 503)])
async def test_a_dead_model_is_ready_if_a_fallback_would_take_its_requests(rig, when, status):
    await start(rig, ["spare"], chat=falling_back(f"spare {when}"))
    assert (await rig.get("/ready/chat")).status == status


@pytest.mark.slow
async def test_a_conversation_that_a_fallback_stored_is_continued_there(rig):
    engines = {"spare": await rig.simulated()}
    await start(rig, [])
    await publish(rig, engines)
    client = rig.openai()
    first = await client.responses.create(model="chat", input="Hi", max_output_tokens=16)
    await publish(rig, engines | {"chat": await rig.simulated()})
    second = await client.responses.create(
        model="chat", input="More", previous_response_id=first.id, max_output_tokens=16
    )
    assert (first.model, second.model) == ("spare", "spare")
