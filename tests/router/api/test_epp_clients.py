"""What a client of llm-d's Endpoint Picker sends, and what it expects back."""

from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.config.routing import Access, Monitoring
from router.request.caller import from_headers
from tests.router.rig import ADMIN, backend, model, until
from tests.router.scripted import hang

REASON, QUEUED = "x-llm-d-request-dropped-reason", "x-llm-d-flow-queue-duration-ms"
TTL, REWRITE = "x-llm-d-inference-ttl", "x-llm-d-model-name-rewrite"
NEW = {
    "X-LLM-D-Inference-Objective": "urgent",
    "x-llm-d-inference-fairness-id": "search",
    REWRITE: "code",
    "x-llm-d-slo-ttft-ms": "500",
    "x-llm-d-slo-tpot-ms": "20",
}
OLD = {
    "x-gateway-inference-objective": "urgent",
    "x-gateway-inference-fairness-id": "search",
    "x-gateway-model-name-rewrite": "code",
    "x-slo-ttft-ms": "500",
    "x-slo-tpot-ms": "20",
}
OBJECTIVES = [{"name": "urgent", "priority": 5}, {"name": "batch", "priority": -1}]
ALIAS = {"name": "any", "targets": [{"model": "chat"}]}


@pytest.fixture
async def code(rig):
    """Start a router with the models `chat` and `code`, and return the engine of `code`."""
    chat, code = await rig.scripted(), await rig.scripted()
    models = {"chat": model(), "code": model(objectives=OBJECTIVES)}
    await rig.start(chat, backend(code, "code"), aliases=[ALIAS], **models)
    return code


async def change(rig, **fields):
    """Put a config in force that differs in these fields."""
    rig.offer(rig.fleet.table.backends, replace(rig.fleet.table.config, **fields))
    await until(lambda: rig.front.config == rig.fleet.table.config)


async def seen_as(rig, answer):
    """Return the tenant, model and priority that the router recorded for an answer."""
    found = (await rig.get(f"/admin/requests/{answer.headers['x-request-id']}", ADMIN)).json
    return [found["requests"][0][key] for key in ("tenant", "model", "priority")]


def caller(headers):
    return from_headers((name.lower().encode(), text.encode()) for name, text in headers.items())


async def test_old_and_new_headers_are_read_the_new_win_and_none_is_passed_on(rig, code):
    for headers in (NEW, OLD, NEW | dict.fromkeys(OLD, "7")):
        answer = await rig.complete(headers=headers)
        assert await seen_as(rig, answer) == ["search", "code", 5]
        assert caller(headers).ttft == 0.5
        assert not code.requests[-1].headers.keys() & map(str.lower, headers)


async def test_a_bad_value_is_no_error(rig, code):
    bad = {"x-llm-d-inference-objective": "unknown", "x-llm-d-slo-ttft-ms": "-1", TTL: "soon"}
    assert await seen_as(rig, await rig.complete(headers=bad)) == ["default", "chat", 0]
    assert caller(bad | OLD).ttft is None


async def test_a_rewritten_answer_shows_the_name_that_was_sent(rig, code):
    whole = await rig.complete(model="unlisted", headers={REWRITE: "code"})
    streamed = await rig.complete(model="unlisted", headers={REWRITE: "code"}, stream=True)
    assert whole.json["model"] == streamed.events[0]["model"] == "unlisted"
    assert len(code.requests) == 2


async def test_an_alias_beats_the_rewrite_header(rig, code):
    assert (await rig.complete(model="any", headers={REWRITE: "code"})).status == 200
    assert not code.requests


async def test_a_rewrite_stays_within_the_tenants_models(rig, code):
    await change(rig, access=Access(models={"default": ["chat"]}))
    for name, status in (("code", 403), ("any", 403), ("unknown", 404), ("chat", 200)):
        assert (await rig.complete(headers={REWRITE: name})).status == status
    assert not code.requests


def test_the_ttl_is_a_go_duration():
    good = {"200ms": 0.2, "1m30s": 90, "+1.5h": 5400, "250µs": 0.00025, ".5s": 0.5, "10ns": 1e-8}
    assert {text: caller({TTL: text}).max_wait for text in good} == pytest.approx(good)
    for bad in ("", "0", "0s", "-1s", "5", "1S", "1 s", "none", "1d", "1s2", "9" * 400 + "s"):
        assert caller({TTL: bad}).max_wait is None


async def test_every_served_answer_says_how_long_it_queued(rig):
    await rig.start(await rig.simulated())
    answers = [await rig.complete(stream=streamed, max_tokens=1) for streamed in (False, True)]
    answers.append(await rig.request("POST", "/tokenize", json={"model": "chat", "prompt": "Hi"}))
    for answer in answers:
        assert answer.status == 200 and answer.headers[QUEUED].isdecimal()
        assert answer.headers[QUEUED] == answer.headers.get("x-sluice-queue-ms", "0")


async def epp_samples(rig, name):
    families = text_string_to_metric_families((await rig.get("/metrics")).data.decode())
    return [s for family in families for s in family.samples if s.name.endswith(f"control_{name}")]


async def start_counting(rig, *engines, prefix="llm_d_epp", **flow_control):
    await rig.start(*engines, chat=model(1, OBJECTIVES, **flow_control))
    await change(rig, monitoring=Monitoring.model_validate({"eppMetrics": prefix}))


@pytest.mark.parametrize(
    ("ready", "limit", "ttl", "status", "reason", "outcome"),
    [
        (True, {"maxBytes": 1}, "", 429, "rejected-saturated", "RejectedCapacity"),
        (True, {"maxBytesPerFlow": 1}, "", 429, "rejected-flow-limit", "RejectedCapacity"),
        (True, {"defaultRequestTTL": "10ms"}, "1h", 429, "rejected-ttl-expired", "EvictedTTL"),
        (True, {}, "10ms", 429, "rejected-ttl-expired", "EvictedTTL"),
        (False, {"maxBytes": 1}, "", 503, "rejected-no-endpoints", "RejectedNoEndpoints"),
        (
            False,
            {"defaultRequestTTL": 0.01},
            "",
            503,
            "rejected-no-endpoints",
            "EvictedNoEndpoints",
        ),
    ],
)
async def test_a_rejection_has_epps_status_reason_and_outcome(
    rig, ready, limit, ttl, status, reason, outcome
):
    engines = [await rig.scripted(hang)] if ready else []
    await start_counting(rig, *engines, **limit)
    if ready:
        await rig.begin()
    answer = await rig.complete(headers={TTL: ttl})
    assert (answer.status, answer.headers[REASON]) == (status, reason)
    (counted,) = await epp_samples(rig, "requests_total")
    assert counted.labels == {"outcome": outcome, "priority": "0", "inference_pool": "chat"}


async def test_a_queue_is_measured_and_a_client_that_leaves_it_is_counted(rig):
    await start_counting(rig, await rig.scripted(hang), prefix="inference_extension", maxRequests=4)
    await rig.begin()
    waiting = await rig.begin(model="sent", headers={REWRITE: "chat"})
    (queued,) = (each for each in await epp_samples(rig, "queue_size") if each.value)
    flow = {"fairness_id": "default-flow", "priority": "0", "inference_pool": "chat"}
    assert (queued.name, queued.value) == ("inference_extension_flow_control_queue_size", 1)
    assert queued.labels == flow | {"model_name": "sent", "target_model_name": "chat"}
    assert (await epp_samples(rig, "global_capacity_utilization_requests"))[0].value == 0.25
    waiting.cancel()
    await until(lambda: rig.open_requests == 1)
    (counted,) = await epp_samples(rig, "requests_total")
    assert counted.labels["outcome"] == "EvictedContextCancelled"


async def test_where_epp_would_evict_a_request_it_is_paused_and_then_answered(rig):
    await start_counting(rig, engine := await rig.scripted())
    engine.next.append(hang)
    low = await rig.begin(headers={"x-llm-d-inference-objective": "batch"})
    await until(lambda: engine.requests)
    await rig.complete()
    assert (await low).status == 200
    assert [each.value for each in await epp_samples(rig, "revocations_issued_total")] == [1]
    outcomes = {each.labels["outcome"] for each in await epp_samples(rig, "requests_total")}
    assert outcomes == {"Dispatched"}


async def test_a_body_with_no_model_gets_400_and_epps_names_are_off_by_default(rig, code):
    answer = await rig.request("POST", "/v1/completions", json={"prompt": "Hi"})
    assert answer.status == 400 and REASON not in answer.headers
    assert not await epp_samples(rig, "queue_size")
