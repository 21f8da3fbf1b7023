import asyncio
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from router.config.admin_token import metrics_token
from router.config.keys import hash_of
from router.config.routing import Access, Origin
from router.flow.config import TenantLimits
from router.request.record import Rejection, RequestRecord
from tests.router.rig import ADMIN, TOKEN, backend, model, until
from tests.router.scripted import CONTEXT, reply

KEY = {"authorization": "Bearer key"}
KEYS = {hash_of(b"key"): "search"}
PAGE = {"origin": "https://chat.example"}
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os,anthropic-version,x-api-key",
}


async def configure(rig, **fields):
    wanted = replace(rig.fleet.table.config, **fields)
    rig.offer(rig.fleet.table.backends, wanted)
    await until(lambda: rig.front.config == wanted)


async def test_health_and_readiness(rig):
    one, two = await rig.scripted(), await rig.scripted()
    await rig.start(one, chat=model(), **{"org/two": model()})
    paths = ["/health", "/ready/chat", "/ready/org/two", "/ready", "/ready/three"]
    assert [(await rig.get(path)).status for path in paths] == [200, 200, 503, 503, 404]
    await rig.publish(one, backend(two, "org/two"))
    assert [(await rig.get(path)).status for path in paths] == [200, 200, 200, 200, 404]


async def test_every_kind_of_route_works_under_a_prefix(rig):
    # Uvicorn puts the prefix in front of each path, which is how Serve hands requests over.
    await rig.start(await rig.scripted(), root_path="/llm")
    assert (await rig.complete()).status == 200
    paths = ["/v1/models", "/metrics", "/admin/status", "/v1/completions"]
    assert [(await rig.get(path, ADMIN)).status for path in paths] == [200, 200, 200, 405]


async def test_probes_and_paths_as_tools_send_them(rig):
    await rig.start(await rig.scripted())
    for call in ("HEAD /health", "HEAD /ready", "HEAD /ready/chat", "GET /ping", "POST /ping"):
        assert (await rig.request(*call.split())).status == 200
    assert (await rig.get("/v1/models/")).json == (await rig.get("/v1/models")).json
    body = {"model": "chat", "prompt": "Hello"}
    assert (await rig.request("POST", "/v1/completions/", json=body)).status == 200


async def test_with_keys_a_stranger_learns_no_name(rig):
    await rig.start(await rig.scripted(), chat=model(), secret=model())
    await configure(rig, access=Access(owners=KEYS))
    scraper = {"authorization": f"Bearer {metrics_token(TOKEN)}"}
    paths = ["/metrics", "/ready", "/ready/chat", "/ready/secret", "/ready/guess"]
    for stranger in (None, KEY):
        replies = [await rig.get(path, stranger) for path in paths]
        assert [each.status for each in replies] == [401, 503, 200, 503, 503]
        assert not any(b"chat" in each.data or b"secret" in each.data for each in replies)
    for trusted in (scraper, ADMIN):
        assert b'model="secret"' in (await rig.get("/metrics", trusted)).data
        assert (await rig.get("/ready", trusted)).json["ready"] == {"chat": True, "secret": False}
    assert (await rig.get("/admin/status", scraper)).status == 401


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/metrics", "/admin/status"])
async def test_a_page_of_many_tenants_is_made_a_little_at_a_time(rig, path):
    names = [f"tenant-{number}" for number in range(2000)]
    await rig.start(tenants=names)
    await configure(rig, limits=dict.fromkeys(names, TenantLimits(concurrency=1)))
    for name in names:
        rig.router.metrics.record(RequestRecord(1, "id", "chat", name, None, 0, True), ())
    each_account = rig.router.snapshots.each_account
    read = []
    rig.router.snapshots.each_account = lambda *arguments: (
        read.append(account) or account for account in each_account(*arguments)
    )
    page = asyncio.create_task(rig.get(path, ADMIN))
    most_in_a_turn = 0
    while not page.done():
        await asyncio.sleep(0)
        most_in_a_turn = max(most_in_a_turn, len(read))
        read.clear()
    assert 0 < most_in_a_turn <= len(names) / 5
    assert b"tenant-1999" in page.result().data


async def test_a_scrape_reaches_its_client_before_it_is_finished(rig):
    names = [f"tenant-{number}" for number in range(1000)]
    await rig.start(tenants=names)
    for name in names:
        rig.router.metrics.record(RequestRecord(1, "id", "chat", name, None, 0, True), ())
    async with rig.http.get("/metrics") as response:
        await response.content.readany()
        rig.router.metrics.count_early_rejection(Rejection(418, "late", ""))
        assert b'code="late"' in await response.read()


async def test_a_listed_origin_may_call_from_a_browser(rig):
    await rig.start(await rig.scripted())
    await configure(rig, access=Access(owners=KEYS, origins=frozenset(PAGE.values())))
    asked = await rig.request("OPTIONS", "/v1/messages", headers=PAGE | PREFLIGHT)
    allowed = asked.headers["access-control-allow-headers"]
    assert (asked.status, allowed) == (200, PREFLIGHT["access-control-request-headers"])
    answer = await rig.complete(headers=PAGE | KEY, stream=True)
    for each in (
        asked,
        answer,
        await rig.complete(headers=PAGE),
        await rig.get("/v1/models", PAGE),
    ):
        assert each.headers["access-control-allow-origin"] == PAGE["origin"]
    ours = {name.lower() for name in answer.headers if name.lower().startswith("x-")}
    exposed = answer.headers["access-control-expose-headers"].split(", ")
    assert ours - {"x-accel-buffering"} <= set(exposed)
    assert (
        "access-control-allow-origin" not in (await rig.get("/admin/status", PAGE | ADMIN)).headers
    )


@pytest.mark.parametrize("origins", [[], ["https://other.example"]])
async def test_any_other_page_can_neither_read_an_answer_nor_run_a_model(rig, origins):
    await rig.start(engine := await rig.scripted())
    await configure(rig, access=Access(origins=frozenset(origins)))
    asked = await rig.request("OPTIONS", "/v1/completions", headers=PAGE | PREFLIGHT)
    unasked = await rig.request("POST", "/v1/completions", data='{"prompt": "a"}', headers=PAGE)
    assert (asked.status, unasked.error["code"], engine.requests) == (403, "origin_not_allowed", [])
    extension = await rig.complete(headers=PAGE)  # it sends an origin, but is bound by no preflight
    assert extension.status == 200 and "access-control-allow-origin" not in extension.headers


@pytest.mark.parametrize(
    ("written", "origin"),
    [
        ("HTTPS://Chat.Example:443/", "https://chat.example"),
        ("http://[::1]:443", "http://[::1]:443"),
    ],
)
def test_an_origin_is_kept_as_a_browser_sends_it(written, origin):
    assert TypeAdapter(Origin).validate_python(written) == origin
    for wrong in ("chat.example", f"{origin}/app", "https://*.example"):
        with pytest.raises(ValueError, match="scheme and a host"):
            TypeAdapter(Origin).validate_python(wrong)


async def test_each_name_shows_the_shortest_context_that_may_answer_it(rig):
    long, short, mute = [await rig.scripted() for _ in range(3)]
    short.models = reply(200, b'{"data": [{"max_model_len": 99}]}')
    mute.models = reply(404)
    models = {"chat": model(adapters=["lora"]), "code": model(), "mute": model()}
    both = {"name": "both", "targets": [{"model": "chat"}, {"model": "code"}]}
    await rig.start(long, backend(short, "code"), backend(mute, "mute"), aliases=[both], **models)
    expected = {"chat": CONTEXT, "lora": CONTEXT, "code": 99, "both": 99, "mute": None}
    for _ in range(2):
        cards = (await rig.get("/v1/models")).json["data"]
        assert {card["id"]: card.get("max_model_len") for card in cards} == expected
        await rig.publish()  # as when every model has scaled to zero
    assert (await rig.get("/v1/models/code")).json["max_model_len"] == 99
