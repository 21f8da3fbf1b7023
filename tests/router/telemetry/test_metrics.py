"""The metrics of requests and queues, as `/metrics` serves them."""

import asyncio

import pytest

from router.flow.core import FlowCore
from router.flow.events import Outcome
from router.request.record import RequestRecord
from router.telemetry.metric_families import MAX_UNLISTED_VALUES
from router.telemetry.metrics import Metrics
from tests.router.rig import model, until
from tests.router.scripted import hang, report_line, stream


async def test_answered_requests_are_counted(rig):
    await rig.start(await rig.simulated())
    for streamed in (False, True):
        await rig.complete([1, 2, 3], {"x-sluice-tenant": "a"}, max_tokens=5, stream=streamed)
    expected = {
        "requests_total": 2,
        "input_tokens_total": 6,
        "output_tokens_total": 10,
        "queue_wait_seconds_count": 2,
        "ttft_seconds_count": 1,
        "request_duration_seconds_count": 2,
        "token_gap_seconds_count": 1,
    }
    flow = {"model": "chat", "tenant": "a", "priority": "0"}
    assert {name: await rig.metric(name, **flow) for name in expected} == expected


def test_the_gap_between_tokens_is_each_choices_own_and_fallbacks_are_counted():
    metrics = Metrics(FlowCore().snapshots, open_records=list)
    record = RequestRecord(
        1, "r", "chat", "a", None, 0, True, Outcome.COMPLETED, ttft=1, duration=6
    )
    record.output_tokens, record.sequences, record.passed_over = 22, 2, (("big", "down"),)
    metrics.record(record, ())
    value = metrics.registry.get_sample_value
    flow = {"model": "chat", "tenant": "a", "priority": "0"}
    assert value("sluice_token_gap_seconds_sum", flow) == 0.5
    assert value("sluice_request_duration_seconds_sum", flow) == 6
    assert value("sluice_fallbacks_total", {"model": "big", "reason": "down", "fallback": "chat"})


async def test_an_engines_own_figures_are_served_by_replica(rig):
    engine = await rig.simulated()
    await rig.start(engine, await rig.scripted())
    await rig.complete([1, 2, 3], max_tokens=5)
    await until(lambda: b'"} 5.0' in rig.router.engines.metrics_page(engine.name))
    (written,) = await rig.samples("replica_output_tokens_total")
    assert (written.labels, written.value) == ({"model": "chat", "replica": "e0"}, 5)
    for name in ("running", "waiting", "kv_usage", "preemptions_total", "cache_hit_tokens_total"):
        assert await rig.samples(f"replica_{name}")


async def test_gauges_follow_the_queue_and_return_to_zero(rig):
    await rig.start(await rig.scripted(hang), chat=model(limit=1))
    requests = [await rig.begin() for _ in range(3)]
    gauges = ("queue_size", "in_flight", "saturation", "ready_replicas")
    assert [await rig.metric(name) for name in gauges] == [2, 1, 1, 1]
    assert await rig.metric("queue_bytes") == 2 * len('{"model": "chat", "prompt": "Hello"}')
    for request in requests:
        request.cancel()
    await rig.at_rest()
    assert [(await rig.samples(name))[0].value for name in gauges] == [0, 0, 0, 1]


async def test_what_a_plugin_does_from_now_on_is_counted_and_outlasts_its_engine(rig):
    engine, later = await rig.scripted(), asyncio.Event()
    old, new = (
        report_line(preemptions=5, paced_steps=70),
        report_line(preemptions=7, paced_steps=99),
    )
    engine.reports = stream(old, later, new, hang)
    await rig.start(engine)
    await until(lambda: rig.router.engines.plugin(engine.name).state == "on")
    names = ("engine_preemptions_total", "engine_paced_steps_total")
    assert [(await rig.samples(name))[0].value for name in names] == [0, 0]
    later.set()
    await until(lambda: rig.router.engines.plugin_totals["chat"].preemptions)
    await rig.publish()
    await until(lambda: not list(rig.router.engines))
    assert [await rig.metric(name, model="chat") for name in names] == [2, 29]
    await rig.publish(other=model())
    await until(lambda: not rig.router.engines.plugin_totals)


@pytest.mark.slow
async def test_tenant_labels_are_bounded_but_listed_tenants_keep_their_names(rig):
    await rig.start(await rig.scripted(), tenants=["listed"])
    for name in [*map(str, range(MAX_UNLISTED_VALUES + 5)), "listed", "default"]:
        await rig.complete(headers={"x-sluice-tenant": name})
    counts = {each.labels["tenant"]: each.value for each in await rig.samples("requests_total")}
    assert len(counts) == MAX_UNLISTED_VALUES + 3
    assert (counts["other"], counts["listed"], counts["default"]) == (5, 1, 1)


async def test_a_hostile_tenant_name_stays_text(rig):
    await rig.start(await rig.scripted())
    name = 'a"} 1\\nsluice_forged{é="\\'
    await rig.complete(headers={"x-sluice-tenant": name})
    assert [each.labels["tenant"] for each in await rig.samples("requests_total")] == [name]
