import asyncio
import io

import openai
import pytest

from router.config.keys import KeyRecord, hash_of
from router.request.body import AUDIO_ROUTES, Route
from serving.config.file import parse_args
from tests.router.rig import ADMIN, HELLO, backend, model, until
from tests.router.scripted import after, hang

OBJECTIVES = [
    {"name": "interactive", "priority": 10},
    {"name": "standard", "ttft": "20s"},
    {"name": "batch", "priority": -10},
]
TENANTS = {
    "search": {"objectives": ["standard", "interactive"]},
    "research": {"objectives": ["batch"], "models": ["chat", "any"]},
    "plain": {},
    "coder": {"objectives": ["own"]},
}
SERVES_HEADERS = {
    "x-request-timeout-seconds": "0",
    "x-request-disconnect-disabled": "?1",
    "serve_multiplexed_model_id": "chat",
    "x-session-id": "session",
    "x-request-id": "same",
}


def key(tenant):
    return {"authorization": f"Bearer key-of-{tenant}"}


def config(keyed=TENANTS, fairness="virtual-token-count", **settings):
    tenants = [
        {"name": name, "keys": [hash_of(f"key-of-{name}".encode())] if name in keyed else []}
        | rights
        for name, rights in TENANTS.items()
    ]
    gate = {"pluginRef": "concurrency-limit", "parameters": {"maxConcurrency": 1}}
    args = {
        "models": [
            {"name": "chat", "model": "m", "adapters": [{"name": "tuned", "source": "s"}]},
            {"name": "code", "model": "m", "objectives": [{"name": "own", "priority": -5}]},
        ],
        "aliases": [{"name": "any", "targets": [{"model": "code"}]}],
        "flowControl": {"saturationController": gate, "fairnessPolicy": {"pluginRef": fairness}},
        "objectives": OBJECTIVES,
        "tenants": tenants,
    }
    return parse_args(args | settings)


@pytest.fixture
async def engine(rig):
    engine, other = await rig.scripted(), await rig.scripted()
    backends = backend(engine, adapters=["tuned"]), backend(other, "code")
    await rig.start(*backends, chat=model(), code=model())
    return engine


@pytest.fixture
async def configure(rig, engine):
    """Put the default config in force, and return a function that changes it as the fleet would."""
    record = KeyRecord.empty()

    async def configure(**settings):
        nonlocal record
        record = (written := config(**settings)).keys_after(record)
        rig.offer(rig.fleet.table.backends, written.routing(record))
        await until(lambda: rig.front.config == rig.fleet.table.config)

    await configure()
    return configure


pytestmark = pytest.mark.usefixtures("configure")


async def served_as(rig):
    """Return the tenant and priority of the one request that has been served."""
    (sample,) = await rig.samples("requests_total")
    return sample.labels["tenant"], int(sample.labels["priority"])


async def order_served(rig, engine, *requests):
    """Queue requests behind a running one, and return their indices in the order served.

    Each request is given as its headers and its extra fields.
    """
    engine.next.append(after(gate := asyncio.Event()))
    tasks = [await rig.begin("first", key("plain"))]
    await until(lambda: engine.requests)
    for number, (headers, fields) in enumerate(requests):
        tasks.append(await rig.begin(str(number), headers, **fields))
    gate.set()
    assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}
    return [int(prompt) for prompt in engine.prompts[1:]]


async def test_every_route_that_is_not_known_to_be_open_needs_a_key(rig, engine):
    routes = [("POST", route.value) for route in Route]
    routes += [("GET", "/v1/models"), ("GET", "/v1/models/chat"), ("GET", "/v1/models/nothing")]
    routes += [("GET", "/v1/responses/resp_0")]
    for method, path in routes:
        reply = await rig.request(method, path, json={"model": "chat", "messages": HELLO})
        assert (path, reply.status, reply.error["type"]) == (path, 401, "authentication_error")
        assert reply.headers["www-authenticate"] == "Bearer"
    assert not engine.requests
    for path in "/health", "/ready/chat":
        assert (await rig.get(path)).status == 200


@pytest.mark.parametrize(
    "path", ["/v1/load_lora_adapter", "/reset_prefix_cache", "/sleep", "/v1/completions/x"]
)
async def test_a_key_does_not_reach_an_engines_other_routes(rig, engine, path):
    reply = await rig.request("POST", path, json={"model": "chat"}, headers=key("search"))
    assert (reply.status, engine.requests) == (404, [])


async def test_what_is_not_a_key_gets_401_and_is_not_repeated(rig):
    for headers in (
        {"authorization": "Bearer s3cret"},
        {"authorization": "Bearer "},
        {"authorization": "Basic key-of-search"},
        {"authorization": "Bearer KEY-OF-SEARCH"},
        {"x-api-key": hash_of(b"key-of-search")},
        {"x-api-key": "s3crét"},
        {"x-sluice-tenant": "search"},
        ADMIN,
    ):
        reply = await rig.complete(headers=headers)
        assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
        assert b"s3cr" not in reply.data
    assert (await rig.get("/admin/status", key("search"))).status == 401


@pytest.mark.parametrize(
    "headers",
    [
        key("plain"),
        {"authorization": "bearer  key-of-plain"},
        {"x-api-key": "key-of-plain"},
        {"x-api-key": "key-of-plain", "authorization": "Bearer for-a-proxy"},
        key("plain") | {"x-sluice-tenant": "search"},
        key("plain") | {"x-llm-d-inference-fairness-id": "search"},
    ],
)
async def test_the_key_alone_decides_the_tenant_and_goes_no_further(rig, engine, caplog, headers):
    caplog.set_level("DEBUG", "sluice")
    assert (await rig.complete("a private prompt", headers, user="search")).status == 200
    assert await served_as(rig) == ("plain", 0)
    assert "key-of" not in str(engine.requests)
    shown = [(await rig.get(path, ADMIN)).data for path in ("/metrics", "/admin/status")]
    for secret in "key-of", "private", hash_of(b"key-of-plain"):
        assert secret not in f"{shown} {caplog.text}"


async def test_the_key_is_checked_before_the_body_is_read(rig):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n")
    assert b" 401 " in await asyncio.wait_for(reader.readline(), 20)
    writer.close()


async def test_a_key_that_is_revoked_while_its_body_is_awaited_is_rejected(rig, configure):
    body = b'{"model": "chat", "prompt": "Hello"}'
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: key-of-plain\r\n")
    writer.write(b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(body))
    assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
    await configure(keyed=["search"])
    writer.write(body)
    assert b" 401 " in await reader.readline()
    writer.close()


async def test_keys_are_revoked_live_and_revoking_the_last_does_not_open_the_router(rig, configure):
    async def statuses():
        callers = key("search"), key("plain"), {}
        return [(await rig.complete(headers=headers)).status for headers in callers]

    assert await statuses() == [200, 200, 401]
    await configure(keyed=["search"])
    assert await statuses() == [200, 401, 401]
    await configure(keyed=[])
    assert await statuses() == [401, 401, 401]
    await configure(keyed=[], auth="none")
    assert await statuses() == [200, 200, 200]


async def test_openais_client_raises_its_own_errors(rig):
    with pytest.raises(openai.AuthenticationError):
        await rig.openai().models.list()
    client = rig.openai().with_options(api_key="key-of-research")
    with pytest.raises(openai.PermissionDeniedError):
        await client.chat.completions.create(model="code", messages=HELLO)


@pytest.mark.parametrize(
    ("tenant", "headers", "priority"),
    [
        ("research", {}, -10),
        ("search", {}, 0),
        ("search", {"x-sluice-objective": "interactive"}, 10),
        ("search", {"x-gateway-inference-objective": "interactive"}, 10),
        ("research", {"x-llm-d-inference-objective": "unknown"}, -10),
    ],
)
async def test_a_tenant_gets_a_listed_objective_or_its_first(rig, tenant, headers, priority):
    await rig.complete(headers=key(tenant) | headers)
    assert await served_as(rig) == (tenant, priority)


@pytest.mark.parametrize(
    ("tenant", "headers"),
    [
        ("research", {"x-sluice-objective": "interactive"}),
        ("research", {"x-llm-d-inference-objective": "interactive"}),
        ("plain", {"x-sluice-objective": "interactive"}),
        ("coder", {}),  # its only objective is another model's, and below 0
    ],
)
async def test_any_other_objective_gets_403(rig, tenant, headers):
    reply = await rig.complete(headers=key(tenant) | headers)
    assert (reply.status, reply.error["code"]) == (403, "objective_not_allowed")


async def test_a_tenant_sees_and_uses_only_its_listed_models(rig):
    async def names(tenant):
        return [card["id"] for card in (await rig.get("/v1/models", key(tenant))).json["data"]]

    assert await names("research") == ["chat", "any"]
    assert await names("plain") == ["chat", "code", "tuned", "any"]
    for name, status in {"chat": 200, "any": 200, "code": 403, "tuned": 403, "no": 404}.items():
        assert (await rig.get(f"/v1/models/{name}", key("research"))).status == status
        reply = await rig.complete(model=name, headers=key("research"))
        assert reply.status == status
    assert "code" not in reply.error["message"]


async def test_the_lists_apply_on_every_route(rig):
    body = {"model": "code", "messages": HELLO, "prompt": "a", "input": "a", "query": "a"}
    body |= {"documents": ["a"], "items": ["a"], "texts": ["a"], "questions": {"a": {}}}
    for route in Route:
        form = {"data": {"model": "code", "file": io.BytesIO(b"sound")}}
        sent = form if route in AUDIO_ROUTES else {"json": body}
        reply = await rig.request("POST", route.value, **sent, headers=key("research"))
        assert (route, reply.status) == (route, 403), reply.data


async def test_a_handle_needs_no_key_but_its_tenants_lists_apply(rig):
    body = {"model": "chat", "prompt": "Hello"}
    await rig.handle.completions(body, tenant="research")
    assert await served_as(rig) == ("research", -10)
    await rig.handle.completions(body, objective="interactive")
    for fields, who in ({"model": "code"}, {}), ({}, {"objective": "interactive"}):
        with pytest.raises(RuntimeError) as raised:
            await rig.handle.completions(body | fields, tenant="research", **who)
        assert raised.value.status == 403


@pytest.mark.parametrize("fairness", ["virtual-token-count", "round-robin", "global-strict"])
async def test_no_header_or_field_overtakes_another_tenant(rig, engine, configure, fairness):
    await configure(fairness=fairness, objectives=[*OBJECTIVES[::2], {"name": "standard"}])
    pushy = key("plain") | SERVES_HEADERS | {"x-sluice-ttft-ms": "1", "x-vllm-priority": "-100"}
    requests = [
        (key("search"), {}),
        (pushy, {"priority": -100}),
        (key("plain") | {"x-slo-ttft-ms": "1"}, {}),
    ]
    assert (await order_served(rig, engine, *requests))[0] == 0
    assert "priority" not in str(engine.requests)


@pytest.mark.parametrize(
    ("fairness", "targets"),
    [("virtual-token-count", (20_000, 1)), ("global-strict", (50_000, 20_000))],
)
async def test_a_target_still_orders_a_tenants_own_requests(
    rig, engine, configure, fairness, targets
):
    await configure(fairness=fairness)
    requests = [(key("search") | {"x-sluice-ttft-ms": str(ms)}, {}) for ms in targets]
    assert await order_served(rig, engine, *requests) == [1, 0]


async def test_serves_headers_hold_no_place_for_a_client_that_has_left(rig, engine):
    engine.script = hang
    tasks = [await rig.begin(headers=key("plain") | SERVES_HEADERS) for _ in range(2)]
    await until(lambda: engine.requests)
    for task in tasks:
        task.cancel()
    assert await rig.at_rest()


async def test_media_comes_only_from_allowed_hosts(rig, engine, configure):
    async def status(url):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        body = {"model": "chat", "messages": messages}
        return (await rig.request("POST", Route.CHAT, json=body, headers=key("plain"))).status

    assert await status("https://img.example/a.png") == 403
    assert not engine.requests
    assert await status("data:image/png;base64,AAAA") == 200
    await configure(allowedMediaDomains=["IMG.example"])
    assert await status("https://img.example/a.png") == 200
    assert await status("https://other.example/a.png") == 403


async def test_prefix_caches_are_kept_apart_on_request(rig, engine, configure):
    async def salt(tenant, **fields):
        await rig.complete(headers=key(tenant), **fields)
        return engine.requests[-1].body.get("cache_salt")

    await configure(isolatePrefixCaches=False)
    assert await salt("search") is None
    await configure(isolatePrefixCaches=True)
    theirs = await salt("search")
    assert theirs and theirs == await salt("search")
    assert theirs != await salt("search", cache_salt="one user's")
    for guess in None, theirs, "search":
        assert theirs != await salt("plain", cache_salt=guess)
