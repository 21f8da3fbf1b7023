"""Ranks and reports from end to end, between a Router and a simulated engine with the plugin."""

import asyncio

import pytest

from router.config.routing import RoutedModel
from router.flow.config import FlowControl
from tests.router.pausing import text_of
from tests.router.rig import ADMIN, until

SLOTS = 4
ENDLESS = 100_000  # tokens
FLOOD, LIGHT = {"x-sluice-tenant": "flood"}, {"x-sluice-tenant": "light"}
UNRESUMABLE = {"stream": True, "presence_penalty": 0.5}


async def start(rig, plugin=True, speed=10):
    """Start the default flow control in front of one small engine, and return that engine."""
    engine = await rig.simulated(max_num_seqs=SLOTS, scheduler_plugin=plugin, speed=speed)
    await rig.start(engine, chat=RoutedModel(FlowControl(), {}, (), 600))
    await until(lambda: not plugin or rig.router.engines.plugin(engine.name).state == "on")
    return engine


async def until_full(engine):
    await until(lambda: sum(each.generated > 1 for each in engine.scheduler.running) == SLOTS)


async def streams(rig, tokens=ENDLESS):
    return [await rig.begin(str(n), FLOOD, max_tokens=tokens, **UNRESUMABLE) for n in range(SLOTS)]


async def list_of_prompts(rig):
    return [await rig.begin([str(n) for n in range(5 * SLOTS)], FLOOD, max_tokens=ENDLESS)]


either_flood = pytest.mark.parametrize("flood", [streams, list_of_prompts])


async def test_an_unstreamed_answer_shows_in_the_load_while_it_is_written(rig):
    engine = await start(rig)
    request = await rig.begin(max_tokens=ENDLESS)
    await until(lambda: rig.load(engine).updates)
    before = rig.load(engine).tokens
    await until(lambda: rig.load(engine).tokens > before)
    (sequence,) = engine.scheduler.running
    assert rig.load(engine).tokens <= sequence.length and not request.done()


@either_flood
async def test_a_light_tenant_passes_a_flood_that_holds_every_slot(rig, flood):
    engine = await start(rig)
    flooding = await flood(rig)
    await until_full(engine)
    async with asyncio.timeout(20):
        assert (await rig.complete(headers=LIGHT, stream=True)).events[-1] == "DONE"
    assert not any(request.done() for request in flooding)
    await until(lambda: rig.router.engines.plugin_totals["chat"].preemptions)
    assert await rig.metric("pauses_total") == 0


@either_flood
async def test_without_the_plugin_it_waits_for_the_flood(rig, flood):
    engine = await start(rig, plugin=False)
    flooding = await flood(rig)
    await until_full(engine)
    light = await rig.begin(headers=LIGHT, stream=True)
    totals = engine.scheduler.totals
    enough = totals.generated_tokens + 100 * SLOTS
    await until(lambda: totals.generated_tokens > enough)
    assert not light.done()
    for request in flooding:
        request.cancel()
    assert (await light).status == 200


@pytest.mark.slow
async def test_a_preempted_answer_is_unchanged_and_explained(rig):
    engine = await start(rig, speed=5)
    flooding = await streams(rig, tokens=1000)
    await until_full(engine)
    light = await rig.complete(headers=LIGHT, stream=True)
    disturbed = await asyncio.gather(*flooding)
    preemptions = engine.scheduler.totals.preemptions
    alone = await asyncio.gather(*await streams(rig, tokens=1000))
    assert engine.scheduler.totals.preemptions == preemptions > 0
    assert [text_of(each.events) for each in disturbed] == [text_of(each.events) for each in alone]

    async def attempt(reply):
        found = await rig.get(f"/admin/requests/{reply.headers['x-request-id']}", ADMIN)
        (only,) = found.json["requests"][0]["attempts"]
        return only

    assert (await attempt(light))["standing"] == "light"
    assert sum([(await attempt(each))["enginePreemptions"] for each in disturbed]) == preemptions
    assert await rig.metric("engine_preemptions_total") == preemptions
