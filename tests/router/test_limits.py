"""Tenants' limits and budgets, through HTTP and the handle."""

import asyncio
import re
from dataclasses import replace

import aiohttp
import openai
import pytest
from rich.console import Console

from router.errors import rate_limit_headers
from router.flow.config import TenantLimits, TokenWeights
from router.flow.events import Allowance, Allowances
from serving.cli.terminal import render_status
from tests.router.rig import ADMIN, HELLO, config, model, until
from tests.router.scripted import after, chunk, hang, reply, stream, usage

BODY = {"model": "chat", "prompt": "Hello", "max_tokens": 2}
OBJECTIVES = [{"name": "batch", "ttl": "none"}, {"name": "brief", "ttl": "50ms"}]


def limited(weights=None, **limits):
    chat = replace(model(objectives=OBJECTIVES), token_weights=TokenWeights(**weights or {}))
    return replace(config(chat=chat), limits={"default": TenantLimits.model_validate(limits)})


async def change(rig, engine, settings):
    rig.offer([engine], settings)
    await until(lambda: rig.fleet.report.version == rig.fleet.table.version)


async def start(rig, **limits):
    await rig.start(engine := await rig.scripted())
    await change(rig, engine, limited(**limits))
    await until(lambda: rig.front.config.limits)
    return engine


async def restart(rig):
    await rig.router.close()
    await rig.start_router()
    await until(lambda: rig.router.gateways.load_known)


async def uses(rig):
    await rig.at_rest()
    return (await rig.get("/admin/status", ADMIN)).json["limits"]["default"]


async def over_http(rig, body, objective=None):
    headers = {"x-sluice-objective": objective} if objective else None
    return (await rig.request("POST", "/v1/completions", json=body, headers=headers)).status


async def by_handle(rig, body, objective=None):
    try:
        await rig.handle.completions(body, objective=objective)
    except Exception as error:
        return error.status
    return 200


@pytest.mark.parametrize("call", [over_http, by_handle])
async def test_a_limit_of_one_still_works_after_every_way_of_ending_badly(rig, call):
    engine = await start(rig, concurrency=1)

    engine.next.append(hang)
    running = asyncio.create_task(call(rig, BODY))
    await until(lambda: engine.requests)
    waiting = asyncio.create_task(call(rig, BODY))
    await until(lambda: rig.open_requests == 2)
    assert await rig.metric("held", tenant="default") == 1
    assert await call(rig, BODY, "brief") == 429
    assert (await rig.complete(headers={"x-sluice-tenant": "another"})).status == 200
    waiting.cancel()
    await until(lambda: rig.open_requests == 1)
    running.cancel()
    await rig.at_rest()

    assert await call(rig, BODY | {"model": 7}) == 400
    engine.next.extend([reply(400), reply(500)])
    assert [await call(rig, BODY), await call(rig, BODY)] == [400, 500]
    engine.next.append(stream(chunk(), hang))
    async with rig.open_stream() as response:
        await response.content.readline()
        with pytest.raises((TimeoutError, aiohttp.ClientError)):
            await asyncio.wait_for(response.content.read(), 0.01)
    assert (await uses(rig))["concurrency"] == {"limit": 1, "used": 0, "left": 1}

    before, engine.script = len(engine.requests), after(gate := asyncio.Event())
    calls = asyncio.gather(call(rig, BODY), call(rig, BODY))
    await until(lambda: rig.open_requests == 2 and len(engine.requests) > before)
    assert await rig.metric("in_flight") == 1
    gate.set()
    assert await calls == [200, 200]


@pytest.mark.parametrize("streamed", [False, True])
async def test_answers_and_rejections_show_the_allowance(rig, streamed):
    await start(rig, requestsPerMinute=1, tokensPerMinute="6k")
    first, second = [await rig.complete(max_tokens=48, stream=streamed) for _ in range(2)]
    shown = {name.removeprefix("x-ratelimit-"): value for name, value in first.headers.items()}
    assert (shown["limit-requests"], shown["remaining-requests"]) == ("1", "0")
    assert shown["limit-tokens"] == "6000" and 5900 < int(shown["remaining-tokens"]) <= 6000
    assert (second.status, second.error["code"]) == (429, "rejected-rate-limit")
    assert "requestsPerMinute limit of 1" in second.error["message"]
    assert 30 < int(second.headers["retry-after"]) <= 60
    assert second.headers["x-ratelimit-remaining-requests"] == "0"


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (0.0191, "20ms"), (1.5, "1.5s"), (360, "6m0s")]
)
def test_a_reset_is_written_as_openai_writes_it(seconds, text):
    headers = rate_limit_headers(Allowances(tokens=Allowance(1, 1, seconds)))
    assert headers["x-ratelimit-reset-tokens"] == text


async def test_what_the_engine_refuses_uses_no_quota(rig):
    engine = await start(rig, requestsPerMinute=1, tokensPerDay=100)
    engine.next.append(reply(400))
    assert await over_http(rig, BODY) == 400
    assert (await uses(rig))["tokensPerDay"]["used"] == 0
    assert await over_http(rig, BODY) == 200


async def test_an_objective_has_limits_of_its_own(rig):
    await start(rig, objectives=[{"name": "batch", "requestsPerMinute": 1}])
    statuses = [await over_http(rig, BODY, objective) for objective in ("batch", "batch", None)]
    assert statuses == [200, 429, 200]
    assert await rig.metric("limit", objective="batch", limit="requestsPerMinute") == 1
    console = Console(width=120, record=True)
    console.print(*render_status((await rig.get("/admin/status", ADMIN)).json | {"models": {}}))
    assert re.search("default +objective batch +0 +requestsPerMinute 1 of 1", console.export_text())


async def test_a_batch_call_by_handle_waits_for_its_rate(rig):
    engine = await start(rig, requestsPerMinute=1)
    assert await by_handle(rig, BODY, "batch") == 200
    waiting = asyncio.create_task(by_handle(rig, BODY, "batch"))
    await until(lambda: rig.router.driver.timer_set)
    await change(rig, engine, limited(requestsPerMinute=2))
    assert await waiting == 200


async def test_a_spent_budget_survives_a_restart_and_is_not_retried(rig, tmp_path):
    rig.ledger = tmp_path / "usage.sqlite"
    await start(rig, weights={"output": 10}, tokensPerMonth=50)
    assert [await over_http(rig, BODY) for _ in range(2)] == [200, 200]
    assert (await uses(rig))["tokensPerMonth"]["used"] == 46

    await restart(rig)
    assert (await uses(rig))["tokensPerMonth"]["used"] == 46
    client = rig.openai()
    client.max_retries = 2
    with pytest.raises(openai.RateLimitError) as refused:
        await client.chat.completions.create(model="chat", messages=HELLO, max_tokens=2)
    assert refused.value.code == "rejected-budget-spent"
    assert refused.value.response.headers["x-should-retry"] == "false"
    assert await rig.metric("requests_total", outcome="rejected-budget-spent") == 1


async def test_a_new_budget_counts_what_was_spent_before_it(rig, tmp_path):
    rig.ledger = tmp_path / "usage.sqlite"
    engine = await start(rig, concurrency=1)
    await over_http(rig, BODY)
    await rig.at_rest()
    await change(rig, engine, limited(tokensPerDay=100))
    assert (await uses(rig))["tokensPerDay"]["used"] == 5


@pytest.mark.parametrize("asked", [{}, {"max_tokens": 1000}, {"stream": True}])
async def test_answers_end_where_the_budget_does(rig, asked):
    await rig.start(engine := await rig.simulated())
    await change(rig, engine, limited(weights={"input": 0}, tokensPerDay=40))
    await rig.router.gateways.until_applied()
    body = {"model": "chat", "messages": HELLO, "ignore_eos": True} | asked
    replies = await asyncio.gather(
        *(rig.request("POST", "/v1/chat/completions", json=body) for _ in range(3))
    )
    answered, *refused = sorted(replies, key=lambda each: each.status)
    assert b'"length"' in answered.data
    assert [each.error["code"] for each in refused] == ["rejected-budget-spent"] * 2
    assert (await uses(rig))["tokensPerDay"]["used"] == 40


async def test_a_client_is_told_not_to_retry_into_a_long_debt(rig):
    engine = await start(rig, tokensPerMinute=100)
    engine.next.append(stream(chunk("a", "stop", usage=usage(3, 1000))))
    await rig.complete(stream=True)
    await rig.at_rest()
    refused = await rig.complete()
    assert int(refused.headers["retry-after"]) > 120
    assert refused.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("script", [reply(200, b"{}"), stream(b"data: [DONE]\n\n")])
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_answer_that_is_no_answer_is_not_billed(rig, tmp_path, script, streamed):
    rig.ledger = tmp_path / "usage.db"
    engine = await start(rig, tokensPerDay=100)
    engine.next.append(script)
    assert (await rig.complete(stream=streamed)).status == 502
    assert (await uses(rig))["tokensPerDay"]["used"] == 0
    total = (await rig.get("/admin/usage", ADMIN)).json["total"]
    assert (total["failed"], total["inputTokens"], total["outputTokens"]) == (1, 0, 0)
