"""Endpoints that refuse the fields that Sluice adds, and the limit that a budget adds."""

import dataclasses
import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from router.config.routing import Access
from router.flow.events import Dispatch
from router.request.body import Route
from tests.router.pausing import BATCH, START, URGENT, one_place, rest
from tests.router.rig import HELLO, backend, until
from tests.router.scripted import CONTEXT, answer, hang, reply, stream, vllm_defaults

BODIES = {
    Route.CHAT: {"messages": HELLO},
    Route.COMPLETIONS: {"prompt": "Hello"},
    Route.RESPONSES: {"input": "Hello"},
    Route.MESSAGES: {"messages": HELLO},
}
OPENAIS = {"model", "prompt", "input", "stream", "stream_options", "include_usage"}


def strict(known, says_which=True):
    async def script(request):
        body = await request.json()
        if unknown := {*body, *body.get("stream_options", ())} - known:
            message = f"Unknown: {min(unknown)}" if says_which else "Bad request"
            return web.json_response({"error": {"message": message}}, status=400)
        return await answer(request)

    return script


async def start_salting(rig, engine):
    await rig.start(backend(engine, external=True))
    access = Access(isolate_prefix_caches=True)
    rig.offer(rig.fleet.table.backends, dataclasses.replace(rig.fleet.table.config, access=access))
    await until(lambda: rig.front.config.access.isolate_prefix_caches)


@pytest.mark.parametrize("says_which", [True, False])
@pytest.mark.parametrize("known", [OPENAIS, OPENAIS - {"stream_options"}], ids=["usage", "less"])
async def test_what_works_on_a_strict_endpoint_works_through_sluice(rig, known, says_which):
    engine = await rig.scripted(strict(known, says_which))
    await start_salting(rig, engine)
    assert (await rig.complete(stream=True)).events[-1] == "DONE"
    engine.requests.clear()
    assert (await rig.complete(stream=True)).events[-1] == "DONE"
    [seen] = engine.requests
    assert ("stream_options" in seen.body) == ("stream_options" in known)
    body = {"model": "chat", "input": "Hello"}
    assert (await rig.request("POST", Route.RESPONSES, json=body)).status == 200


async def test_an_endpoint_is_still_sent_the_fields_that_it_takes(rig):
    engine = await rig.scripted(strict(OPENAIS | {"cache_salt"}))
    await start_salting(rig, engine)
    for _ in range(2):
        assert (await rig.complete(stream=True)).status == 200
    assert "cache_salt" in engine.requests[-1].body


async def test_a_callers_own_bad_field_is_refused_and_teaches_nothing(rig):
    ours = {"cache_salt", "return_token_ids", "continuous_usage_stats"}
    engine = await rig.scripted(strict(OPENAIS | ours))
    await start_salting(rig, engine)
    assert (await rig.complete(stream=True, odd=None)).error["message"] == "Unknown: odd"
    await rig.complete(stream=True)
    assert {"cache_salt", "return_token_ids"} <= engine.requests[-1].body.keys()
    engine.requests.clear()
    assert ((await rig.complete(stream=True, odd=None)).status, len(engine.requests)) == (400, 1)


def allow(rig, tokens):
    """Have every dispatch allow this much output, as the end of a budget does."""
    deliver = rig.front.deliver
    rig.front.deliver = lambda command: deliver(
        replace(command, max_output_tokens=tokens) if isinstance(command, Dispatch) else command
    )


@pytest.mark.parametrize(
    ("route", "given", "allowed", "sent"),
    [
        (Route.CHAT, {}, 10, {"max_completion_tokens": 10}),
        (Route.CHAT, {}, CONTEXT, {}),
        (Route.CHAT, {"max_tokens": 50, "n": 4}, 10, {"max_tokens": 2}),
        (Route.CHAT, {"max_tokens": 5}, 10, {"max_tokens": 5}),
        (Route.CHAT, {"max_tokens": 50, "min_tokens": 20}, 9, {"max_tokens": 9, "min_tokens": 9}),
        (Route.CHAT, {"max_completion_tokens": 50}, 10, {"max_completion_tokens": 10}),
        (Route.COMPLETIONS, {}, 10, {"max_tokens": 10}),
        (Route.COMPLETIONS, {}, 100, {}),
        (Route.RESPONSES, {}, 10, {"max_output_tokens": 10}),
        (Route.MESSAGES, {"max_tokens": 50}, 10, {"max_tokens": 10}),
    ],
)
async def test_a_budget_lowers_the_routes_own_limit(rig, route, given, allowed, sent):
    await rig.start(engine := await rig.scripted())
    allow(rig, allowed)
    await rig.request("POST", route, json={"model": "chat"} | BODIES[route] | given)
    [seen] = engine.requests
    assert {name: value for name, value in seen.body.items() if name.endswith("_tokens")} == sent


async def test_a_budget_never_raises_a_models_own_limit(rig):
    await rig.start(engine := await rig.scripted())
    engine.traits = vllm_defaults(max_new_tokens=50)
    allow(rig, 100)
    await rig.request("POST", Route.CHAT, json={"model": "chat", "messages": HELLO})
    assert "max_completion_tokens" not in engine.requests[0].body


@pytest.mark.parametrize(
    ("lists_context", "message", "status"),
    [
        (True, "This model's maximum context length is 4096 tokens.", 200),
        (False, "max_completion_tokens is too large", 200),
        (True, "truncate_prompt_tokens leaves no room for max_completion_tokens", 400),
    ],
)
async def test_a_budgets_limit_is_lifted_only_if_the_engines_is_lower(
    rig, lists_context, message, status
):
    engine = await rig.scripted()
    engine.models = engine.models if lists_context else reply(404)
    engine.next.append(reply(400, json.dumps({"error": {"message": message}})))
    await rig.start(engine)
    allow(rig, 4000)
    got = await rig.request("POST", Route.CHAT, json={"model": "chat", "messages": HELLO})
    lifted = "max_completion_tokens" not in engine.requests[-1].body
    assert (got.status, lifted) == (status, status == 200)


async def test_a_budget_covers_all_the_attempts_at_an_answer(rig):
    engine = await rig.scripted()
    engine.next.extend([stream(START, hang), answer, rest])
    await rig.start(engine, chat=one_place())
    allow(rig, 7)
    body = {"model": "chat", "prompt": "Hello", "stream": True, "max_tokens": 99}
    async with rig.http.post(Route.COMPLETIONS, json=body, headers=BATCH) as response:
        await rig.complete(headers=URGENT)
        await response.read()
    assert [engine.requests[n].body["max_tokens"] for n in (0, 2)] == [7, 5]
