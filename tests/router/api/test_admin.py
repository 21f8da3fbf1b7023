import dataclasses

import pytest

from router.table import AdminReply
from tests.router.rig import ADMIN, TOKEN, config, model
from tests.router.scripted import hang

ROUTES = [
    ("GET", "/admin/status"),
    ("GET", "/admin/config"),
    ("PUT", "/admin/config"),
    ("PUT", "/admin/objectives/x"),
    ("DELETE", "/admin/objectives/x"),
    ("POST", "/admin/models/chat/rollback"),
    ("GET", "/admin/replicas/x/logs"),
]


async def test_every_route_needs_the_token(rig):
    await rig.start()
    wrong = [{}, *({"authorization": v} for v in ("Bearer", "Bearer é", TOKEN, f"Basic {TOKEN}"))]
    for method, path in ROUTES:
        for headers in wrong:
            got = await rig.request(method, path, json={}, headers=headers)
            assert (got.status, got.headers["www-authenticate"]) == (401, "Bearer")
    assert not rig.fleet.calls
    for method, path in ROUTES:
        assert (await rig.request(method, path, json={}, headers=ADMIN)).status == 200


async def test_status_adds_the_queues_to_the_fleets_list_of_replicas(rig):
    engine = await rig.scripted(hang)
    await rig.start(engine, chat=model(limit=1, objectives=[{"name": "low", "priority": -1}]))
    listed = [
        {"id": engine.name, "name": engine.name, "state": "ready"},
        {"id": "next", "name": "next", "state": "starting"},
    ]
    rig.fleet.reply = AdminReply(200, {"models": {"chat": {"replicas": listed}}})
    for _ in range(3):
        await rig.begin(headers={"x-sluice-tenant": "search"})
    status = (await rig.get("/admin/status", ADMIN)).json
    chat = status["models"]["chat"]
    assert (status["dataPath"], chat["queued"], chat["inFlight"]) == ("proxy", 2, 1)
    assert [band["priority"] for band in chat["bands"]] == [0, -1]
    assert chat["bands"][0]["tenants"] == {"search": {"queued": 2, "inFlight": 1}}
    added = {"inFlight": 1, "tokens": 2, "schedulerPlugin": "off"}
    assert chat["replicas"] == [listed[0] | added, listed[1]]


async def test_a_change_is_in_force_when_its_reply_comes(rig):
    await rig.start(await rig.scripted())
    changed = config(chat=model(objectives=[{"name": "new", "priority": -3}]))
    table = dataclasses.replace(rig.fleet.table, version=2, config=changed)
    rig.fleet.reply = AdminReply(200, {}, '"2"', table)
    got = await rig.request("PUT", "/admin/objectives/new", json={"priority": -3}, headers=ADMIN)
    assert got.headers["etag"] == '"2"'
    assert rig.fleet.calls == [("put_objective", "new", {"priority": -3})]
    assert (await rig.complete(headers={"x-sluice-objective": "new"})).status == 200


@pytest.mark.parametrize(("query", "data"), [("", b"{"), ("", b'"\xff"'), ("?dryRun=maybe", b"{}")])
async def test_a_bad_request_never_reaches_the_fleet(rig, query, data):
    await rig.start()
    got = await rig.request("PUT", f"/admin/config{query}", data=data, headers=ADMIN)
    assert (got.status, got.error["code"], rig.fleet.calls) == (400, "invalid_request", [])
