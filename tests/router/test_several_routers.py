"""An app whose models are divided among Routers, which looks like an app with one."""

import asyncio
import dataclasses

import pytest

from router.division import Division
from router.flow.config import TenantLimits
from tests.router.rig import ADMIN, backend, model, until
from tests.router.scripted import after

TWO = Division(2, {"chat": 0, "code": 1})


@pytest.fixture
async def engines(rig, tmp_path):
    """Start two Routers with a model each. Each engine answers once its `opened` is set."""
    rig.division = TWO
    rig.set_timings(peer_interval=0.01, peer_timeout=60, history_step=0.01)
    rig.ledger = tmp_path / "usage.db"
    engines = {}
    for name in TWO.placed:
        opened = asyncio.Event()
        engines[name] = await rig.scripted(after(opened))
        engines[name].opened = opened
    backends = [backend(engine, name) for name, engine in engines.items()]
    await rig.start(*backends, chat=model(limit=1), code=model(limit=1))
    return engines


def states(router, name):
    """Return whether each request that a Router has for a model is running."""
    if name not in router.snapshots.model_names():
        return None
    return sorted(each.running for each in router.snapshots.requests(name))


async def one_running_and_one_waiting(rig, engines, name):
    requests = [await rig.begin_at_gateway(model=name) for _ in range(2)]
    await until(lambda: engines[name].requests)
    return asyncio.gather(*requests)


def test_the_largest_models_are_spread_first_and_a_new_one_moves_none():
    division = Division.balanced(2, {"a": 1, "b": 8, "c": 4, "d": 3})
    assert division.placed == {"b": 0, "c": 1, "d": 1, "a": 1}
    assert {division.router_of(f"new-{n}") for n in range(20)} == {0, 1}
    assert Division.balanced(1, {"a": 1}) == Division()


async def test_each_router_queues_and_watches_only_its_own_models(rig, engines):
    answers = await one_running_and_one_waiting(rig, engines, "code")
    await until(lambda: states(rig.others[1], "code") == [False, True])
    assert states(rig.router, "code") is states(rig.others[1], "chat") is None
    assert [each.id for each in rig.others[1].engines] == [engines["code"].name]
    engines["code"].opened.set()
    assert [each.status for each in await answers] == [200, 200]


async def test_a_second_routers_death_costs_no_request_and_holds_up_no_other_model(rig, engines):
    answers = await one_running_and_one_waiting(rig, engines, "code")
    await rig.others.pop(1).close()
    engines["chat"].opened.set()
    assert (await rig.complete()).status == 200
    await rig.start_router(1)
    await until(lambda: states(rig.others[1], "code") == [False, True])
    engines["code"].opened.set()
    assert [each.status for each in await answers] == [200, 200]


async def test_the_first_routers_death_holds_up_no_other_routers_model(rig, engines):
    await rig.kill_router()
    engines["code"].opened.set()
    assert (await rig.complete(model="code")).status == 200


@pytest.mark.parametrize(
    "division", [Division(), Division(2, {"chat": 1, "code": 0}), Division(3, {"code": 2})]
)
async def test_a_deploy_moves_open_requests_once_every_old_router_has_gone(rig, engines, division):
    answers = await one_running_and_one_waiting(rig, engines, "code")
    old, rig.others, rig.division = rig.others[1], {}, division
    await rig.kill_router()
    await rig.start_routers()
    cable = rig.gateways[0].cable
    asked, cable.plugged_in = cable.lookups, True
    await until(lambda: cable.lookups > asked + 1)
    assert not rig.router.gateways.links

    await old.close()
    await rig.all_dispatching()
    new = {0: rig.router, **rig.others}[division.router_of("code")]
    assert states(new, "code") == [False, True]
    assert len(engines["code"].requests) == 1
    engines["code"].opened.set()
    assert [each.status for each in await answers] == [200, 200]


async def limit(rig, **limits):
    table = rig.fleet.table
    limited = {"default": TenantLimits.model_validate(limits)}
    rig.offer(table.backends, dataclasses.replace(table.config, limits=limited))
    await until(lambda: rig.router.config.limits and rig.others[1].config.limits)


def used(router, name):
    return router.snapshots.accounts(router.clock.now)[0].limits[name].used


@pytest.mark.parametrize(("first", "second"), [("chat", "code"), ("code", "chat")])
async def test_a_tenants_running_requests_count_at_every_router(rig, engines, first, second):
    await limit(rig, concurrency=1)
    other = {0: rig.router, **rig.others}[TWO.router_of(second)]
    running = await rig.begin_at_gateway(model=first)
    await until(lambda: used(other, "concurrency") == 1)
    held = await rig.begin_at_gateway(model=second)
    await until(lambda: states(other, second) == [False])
    await until(lambda: rig.router.snapshots.accounts(rig.router.clock.now)[0].throttled)
    status = (await rig.get("/admin/status", ADMIN)).json
    assert status["limits"]["default"]["held"] == await rig.metric("held") == 1
    assert [each["requests"] for each in status["gateways"]["connected"]] == [2]

    engines[first].opened.set()
    engines[second].opened.set()
    assert [each.status for each in await asyncio.gather(running, held)] == [200, 200]


@pytest.mark.parametrize(("first", "second"), [("chat", "code"), ("code", "chat")])
async def test_a_budget_spent_at_one_router_is_spent_at_the_other(rig, engines, first, second):
    await limit(rig, tokensPerDay=1000)
    engines[first].opened.set()
    assert (await rig.complete(model=first)).status == 200

    async def billed():
        usage = (await rig.get("/admin/usage", ADMIN)).json["tenants"].get("default")
        return usage and usage["inputTokens"] + usage["outputTokens"]

    while not (tokens := await billed()):
        await asyncio.sleep(0.01)
    routers = rig.router, rig.others[1]
    await until(lambda: all(used(each, "tokensPerDay") == tokens for each in routers))


async def test_a_dead_first_router_keeps_no_place_from_the_others(rig, engines):
    await limit(rig, concurrency=1)
    second = rig.others[1]
    running = await rig.begin_at_gateway()
    await until(lambda: engines["chat"].requests and used(second, "concurrency") == 1)
    second.timings = dataclasses.replace(second.timings, peer_timeout=0.05)
    second.peers.hear([])  # so that its wait begins again
    await rig.kill_router()
    for engine in engines.values():
        engine.opened.set()
    assert [(await running).status, (await rig.complete(model="code")).status] == [200, 200]


async def test_what_was_spent_with_no_first_router_counts_once_at_the_next(rig, engines):
    await limit(rig, tokensPerDay=1000)
    await rig.kill_router()
    engines["code"].opened.set()
    await rig.complete(model="code")
    await until(lambda: rig.others[1].usage.stored)
    await rig.replace_router()
    await until(lambda: rig.router.gateways._others.addresses)
    assert used(rig.router, "tokensPerDay") == used(rig.others[1], "tokensPerDay") > 0


async def test_an_admin_sees_one_app(rig, engines):
    for name, engine in engines.items():
        engine.opened.set()
        await rig.complete(model=name, headers={"x-request-id": name})
    await until(lambda: states(rig.others[1], "code") == states(rig.router, "chat") == [])
    await until(lambda: all(each.history.models for each in (rig.router, rig.others[1])))

    async def get(path):
        return (await rig.get(path, ADMIN)).json

    status = await get("/admin/status")
    assert {name: len(each["replicas"]) for name, each in status["models"].items()} == {
        "chat": 1,
        "code": 1,
    }
    assert [each["models"] for each in status["routers"]] == [["chat"], ["code"]]
    assert await get("/ready") == {"ready": {"chat": True, "code": True}}
    assert [*(await get("/admin/overview"))["models"]] == ["chat", "code"]
    assert (await get("/admin/requests/code"))["requests"][0]["model"] == "code"
    assert await rig.metric("requests_total") == 2
    page = (await rig.get("/metrics", ADMIN)).data.decode().splitlines()
    series = [line.rpartition(" ")[0] for line in page]
    assert len(series) == len(set(series))


async def test_a_router_that_does_not_answer_is_named_and_its_models_are_not_ready(rig, engines):
    await rig.others.pop(1).close()
    assert "Router 2 does not answer." in (await rig.get("/admin/status", ADMIN)).json["warnings"]
    assert (await rig.get("/ready", ADMIN)).json == {"ready": {"chat": True, "code": False}}
