"""Coding agents through a gateway: their sessions, their long waits and their refusals."""

import asyncio
import dataclasses
import json

import pytest

from router.config.keys import hash_of
from router.config.routing import Access
from router.flow.config import TenantLimits
from router.flow.core import FlowCore
from router.flow.events import Arrival
from router.relay.outbox import KEEP_ALIVE, KEEP_ALIVE_INTERVAL
from router.request.body import Body, Route
from router.request.prompt import BLOCK_TOKENS
from tests.router.agents import (
    ClaudeCode,
    Codex,
    claude_request,
    codex_request,
    path_of,
    run_turn,
)
from tests.router.rig import ADMIN, HELLO, ScaledClock, config, model, until
from tests.router.scripted import CONTEXT, after, hang, reply

CLAUDE = {"name": "claude-*", "targets": [{"model": "chat"}]}
KEY = "the-key"
TOO_LONG = "This model's maximum context length is 4096 tokens. However, your prompt contains more."

both_agents = pytest.mark.parametrize("agent", [ClaudeCode(), Codex()], ids=["claude", "codex"])


@pytest.fixture
def clock(rig):
    rig.clock = ScaledClock(1)
    return rig.clock


@pytest.fixture
def arrivals(rig):
    """Each `Arrival` that the flow core gets."""
    seen = []

    class Core(FlowCore):
        def handle(self, event, now):
            if isinstance(event, Arrival):
                seen.append(event)
            return super().handle(event, now)

    rig.core = Core(True)
    return seen


def refusing(message):
    return reply(400, json.dumps({"error": {"message": message}}))


def last_event(answer):
    return json.loads(answer.data.rpartition(b"data: ")[2])


async def send(rig, request):
    return await rig.request("POST", **request)


# Sessions.


def in_metadata(name):
    return {"user_id": json.dumps({"device_id": "d", "session_id": name}, separators=(",", ":"))}


WAYS_TO_NAME_A_SESSION = {
    "ours": lambda name: codex_request({"x-sluice-session": name, "thread-id": "same"}),
    "claude": lambda name: claude_request(headers={"x-claude-code-session-id": name}),
    "claude's sub-agent": lambda name: claude_request(
        headers={"x-claude-code-session-id": "same", "x-claude-code-agent-id": name}
    ),
    "claude's body": lambda name: claude_request(metadata=in_metadata(name)),
    "claude's old body": lambda name: claude_request(
        metadata={"user_id": f"user_1_account__session_{name}"}
    ),
    "codex's thread": lambda name: codex_request({"session-id": "same", "thread-id": name}),
    "old codex": lambda name: codex_request({"session_id": name}),
    "codex's body": lambda name: codex_request(prompt_cache_key=name),
    "opencode": lambda name: codex_request({"x-session-affinity": name}),
}


@pytest.mark.parametrize("way", WAYS_TO_NAME_A_SESSION)
async def test_a_client_names_its_session(rig, arrivals, way):
    await rig.start(await rig.simulated())
    for name in ("a-1", "a-1", "a-2"):
        assert (await send(rig, WAYS_TO_NAME_A_SESSION[way](name))).status == 200
    first, again, other = [arrival.session for arrival in arrivals]
    assert None not in (first, other)
    assert first == again != other


@pytest.mark.parametrize(
    "fields",
    [{}, {"metadata": {"user_id": "alice"}}, {"metadata": 7}, {"prompt_cache_key": None}],
)
async def test_a_user_or_a_field_of_another_shape_is_no_session(rig, arrivals, fields):
    await rig.start(await rig.simulated())
    assert (await send(rig, claude_request(**fields))).status == 200
    assert arrivals[0].session is None


async def test_a_handle_names_a_session_as_the_header_does(rig, arrivals):
    await rig.start(await rig.simulated())
    await rig.handle.chat({"model": "chat", "messages": HELLO}, session="mine")
    await rig.complete(headers={"x-sluice-session": "mine"})
    assert arrivals[0].session == arrivals[1].session is not None
    with pytest.raises(RuntimeError, match="session should be text"):
        await rig.handle.chat({"model": "chat", "messages": HELLO}, session=7)


def test_the_billing_block_breaks_no_match_and_hides_no_size():
    def prompt(billing):
        return Body(Route.MESSAGES, json.dumps(claude_request(billing)["json"]).encode()).prompt

    assert prompt("cch=1;").blocks
    assert prompt("cch=1;") == prompt("cch=22;")
    assert prompt("x" * 40_000).tokens > 10_000


async def test_a_second_turn_shows_as_a_cache_hit(rig):
    await rig.start(await rig.simulated())
    for number in (1, 2):
        await send(rig, claude_request(f"cch={number};", {"x-request-id": f"turn-{number}"}))
    await rig.at_rest()
    [turn] = (await rig.get("/admin/requests/turn-2", ADMIN)).json["requests"]
    assert turn["cachedTokens"] == await rig.metric("cached_tokens_total") > 1000
    assert turn["attempts"][0]["cachedTokens"] == pytest.approx(
        turn["cachedTokens"], abs=BLOCK_TOKENS
    )


async def test_the_router_learns_of_an_eviction_from_a_launched_engine(rig):
    """The long answer evicts the prompt, which the Router's own guess would not see."""
    await rig.start(await rig.simulated(num_gpu_blocks_override=40, max_model_len=640, speed=1000))
    reports = rig.router.engines.plugin("e0")
    await until(lambda: reports.state == "on")
    await rig.complete("word " * 300, max_tokens=1)
    await rig.complete("Hi", max_tokens=630)
    await until(lambda: any(share == 0 for share in reports._counted.evicted.values()))
    await rig.complete("word " * 300, {"x-request-id": "again"}, max_tokens=1)
    await rig.at_rest()
    [again] = (await rig.get("/admin/requests/again", ADMIN)).json["requests"]
    assert again["attempts"][0]["cachedTokens"] == again["cachedTokens"] == 0


# Long waits and refusals.


@pytest.mark.parametrize(
    ("request_", "sign"),
    [
        (claude_request(), b"event: ping\n"),
        (codex_request(), b"event: keepalive\n"),
        (codex_request() | {"headers": {}}, KEEP_ALIVE),
    ],
)
async def test_each_client_gets_the_keep_alive_that_it_counts(rig, clock, request_, sign):
    await rig.start(chat=model(defaultRequestTTL="1h"))
    request = dict(request_)
    opening = asyncio.ensure_future(rig.http.post(request.pop("path"), **request))
    await until(lambda: rig.open_requests)
    clock.advance(KEEP_ALIVE_INTERVAL)
    async with await opening as response:
        assert (await response.content.readuntil(b"\n\n")).startswith(sign)


async def start_full(rig, **flow_control):
    """Start an engine whose one place is taken. Return it, and the task that has the place."""
    engine = await rig.scripted(hang)
    await rig.start(engine, aliases=[CLAUDE], chat=model(limit=1, **flow_control))
    blocker = asyncio.create_task(rig.handle.completions({"model": "chat", "prompt": "Hello"}))
    rig._stack.callback(blocker.cancel)
    await until(lambda: engine.requests)
    return engine, blocker


async def expire_after_a_keep_alive(rig, clock):
    """Let the one waiting stream have a keep-alive, and then pass its TTL."""
    await until(lambda: rig.open_requests == 2)
    [waiting] = [each for each in rig.front._requests.values() if each.body.streamed]
    clock.advance(KEEP_ALIVE_INTERVAL)
    await until(lambda: waiting.outbox.opened)
    clock.advance(60)
    await until(lambda: waiting.record.rejection)


async def test_a_wait_that_expires_ends_in_an_event_that_claude_code_retries(rig, clock):
    await start_full(rig, defaultRequestTTL="30s")
    turn = asyncio.create_task(send(rig, claude_request()))
    await expire_after_a_keep_alive(rig, clock)
    assert last_event(await turn)["error"]["type"] == "overloaded_error"


async def test_a_wait_that_expires_ends_in_an_event_that_codex_retries(rig, clock):
    await start_full(rig, defaultRequestTTL="30s")
    turn = asyncio.create_task(send(rig, codex_request()))
    await expire_after_a_keep_alive(rig, clock)
    event = last_event(await turn)
    assert event["type"] == "response.failed"
    assert event["response"]["error"]["code"] == "rate_limit_exceeded"
    assert "Try again in" in event["response"]["error"]["message"]


async def test_codex_gets_503_where_others_get_429(rig):
    await start_full(rig, defaultRequestTTL="10ms")
    refused = await send(rig, codex_request())
    assert (refused.status, refused.error["code"]) == (503, "rejected-ttl-expired")
    assert "retry-after" in refused.headers
    assert (await send(rig, codex_request() | {"headers": {}})).status == 429


async def test_codex_is_not_told_to_retry_what_cannot_soon_succeed(rig):
    await rig.start(await rig.scripted(reply(429, **{"retry-after": "3600"})))
    refused = await send(rig, codex_request())
    assert refused.status == 429
    assert "retry-after" not in refused.headers


async def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_make_each_compact(rig):
    await rig.start(await rig.scripted(refusing(TOO_LONG)))
    claude = await send(rig, claude_request())
    assert (claude.status, claude.error["message"]) == (400, f"prompt is too long: {TOO_LONG}")
    codex = last_event(await send(rig, codex_request()))
    assert codex["response"]["error"] == {"code": "context_length_exceeded", "message": TOO_LONG}


async def test_claude_codes_max_tokens_is_lowered_to_what_the_engine_takes(rig):
    engine = await rig.scripted(ClaudeCode().says("Hi"))
    await rig.start(engine)
    for asked in (128_000, 50):
        await send(rig, claude_request(max_tokens=asked))
    await send(rig, claude_request(max_tokens=128_000) | {"headers": {}})
    assert [seen.body["max_tokens"] for seen in engine.requests] == [CONTEXT, 50, 128_000]


async def test_claude_codes_max_tokens_fills_no_rate_limit_and_passes_no_budget(rig):
    both_sent = asyncio.Event()
    engine = await rig.scripted(after(both_sent, ClaudeCode().says("Hi")))
    engine.models = reply(404)  # so that no context length lowers it
    await rig.start(engine)
    limits = TenantLimits.model_validate({"tokensPerMinute": 50_000, "tokensPerDay": 60_000})
    await publish(rig, engine, dataclasses.replace(config(), limits={"default": limits}))
    turns = asyncio.gather(*(send(rig, claude_request(max_tokens=128_000)) for _ in range(2)))
    await until(lambda: len(engine.requests) == 2)
    both_sent.set()
    assert [turn.status for turn in await turns] == [200, 200]
    assert sum(seen.body["max_tokens"] for seen in engine.requests) < 60_000


# Patterns.


async def test_an_alias_may_be_a_pattern(rig, arrivals):
    aliases = [
        {"name": "claude-haiku-*", "targets": [{"model": "small"}]},
        CLAUDE,
        {"name": "claude-own", "targets": [{"model": "small"}]},
        {"name": "a.[b]?*", "targets": [{"model": "small"}]},
    ]
    await rig.start(
        aliases=aliases, **dict.fromkeys(["chat", "small"], model(defaultRequestTTL="1ms"))
    )
    for name in ("claude-opus-5", "claude-haiku-4", "claude-own", "a.[b]?c"):
        await rig.complete(model=name)
    assert [arrival.model for arrival in arrivals] == ["chat", "small", "small", "small"]
    for name in ("my-claude-opus", "Claude-opus", "a.bxc"):
        assert (await rig.complete(model=name)).status == 404
    assert (await rig.get("/v1/models/claude-opus-5")).json["id"] == "claude-opus-5"


async def test_a_tenant_is_given_a_pattern_by_its_name(rig):
    engine = await rig.simulated()
    await rig.start(engine)
    settings = config([CLAUDE, {"name": "claude-own", "targets": [{"model": "chat"}]}])
    await publish(rig, engine, settings, models={"coder": ["claude-*"], "other": ["chat"]})
    coder, other = ({"x-sluice-tenant": tenant} for tenant in ("coder", "other"))
    assert (await rig.complete(model="claude-5", headers=coder)).json["model"] == "claude-5"
    assert (await rig.complete(model="claude-own", headers=coder)).status == 403
    assert (await rig.complete(model="claude-5", headers=other)).status == 403


async def publish(rig, engine, settings, **access):
    rig.offer([engine], dataclasses.replace(settings, access=Access(**access)))
    await rig.publish(engine)


# The real programs.


@both_agents
@pytest.mark.slow
async def test_a_real_agent_uses_a_tool_within_one_session(rig, arrivals, agent, tmp_path):
    path_of(agent)
    engine = await rig.scripted(agent.says("All done."))
    engine.next.append(agent.calls_a_tool())
    await rig.start(engine)
    await publish(rig, engine, config([CLAUDE]), owners={hash_of(KEY.encode()): "coder"})
    status, output = await run_turn(agent, rig.url, KEY, tmp_path)
    assert (status, "All done." in output) == (0, True), output
    first, second = arrivals
    assert (first.tenant, second.session) == ("coder", first.session)
    assert first.session is not None
    assert second.prefix_hashes[: len(first.prefix_hashes)] == first.prefix_hashes


@both_agents
@pytest.mark.slow
async def test_a_real_agent_streams_again_after_a_wait_that_expired(rig, clock, agent, tmp_path):
    path_of(agent)
    engine, blocker = await start_full(rig, defaultRequestTTL="30s")
    engine.script = agent.says("All done.")
    turn = asyncio.create_task(run_turn(agent, rig.url, KEY, tmp_path))
    await expire_after_a_keep_alive(rig, clock)
    blocker.cancel()
    status, output = await turn
    assert (status, "All done." in output) == (0, True), output
    assert engine.requests[-1].body["stream"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "words"), [(ClaudeCode(), "Prompt is too long"), (Codex(), "context window")]
)
async def test_a_real_agent_knows_a_prompt_that_is_too_long(rig, agent, words, tmp_path):
    path_of(agent)
    await rig.start(await rig.scripted(refusing(TOO_LONG)), aliases=[CLAUDE])
    _, output = await run_turn(agent, rig.url, KEY, tmp_path)
    assert words in output


@both_agents
@pytest.mark.long
async def test_a_real_agent_waits_for_longer_than_it_bears_silence(rig, arrivals, agent, tmp_path):
    path_of(agent)
    engine, blocker = await start_full(rig, defaultRequestTTL="1h")
    engine.script = agent.says("All done.")
    turn = asyncio.create_task(run_turn(agent, rig.url, KEY, tmp_path, timeout=420))
    await asyncio.wait([turn], timeout=340)  # each gives up after 300 s
    assert not turn.done()
    blocker.cancel()
    status, output = await turn
    assert (status, "All done." in output) == (0, True), output
    assert len(arrivals) == 2
