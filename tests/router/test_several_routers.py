"""An app whose models are divided among Routers, which looks like an app with one."""

import asyncio

import pytest

from router.division import Division
from tests.router.rig import backend, model, until
from tests.router.scripted import after

TWO = Division(2, {"chat": 0, "code": 1})


@pytest.fixture
async def engines(rig):
    """Start two Routers with a model each. Each engine answers once its `opened` is set."""
    rig.division = TWO
    rig.set_timings(peer_interval=0.01)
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
