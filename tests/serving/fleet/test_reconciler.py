"""What the reconciler keeps across crashes and deploys, such as revoked keys, and how it stops."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from router.config.keys import hash_of, load_record
from serving.config.file import ConfigError
from serving.fleet.deployment import FleetDeployment
from tests.serving.fleet.fakes import FakeKeeper, reconciler_without_ray

A, B, C = (hash_of(key) for key in (b"a", b"b", b"c"))


@pytest.mark.parametrize("event", ["crash", "redeploy", "new cluster", "redeploy, file lost"])
async def test_a_key_that_was_revoked_live_stays_revoked(app, event, caplog):
    await app.start("first", A, B)
    reply = await app.apply(B)
    assert reply.table.config.access.owners == {B: "t"}
    assert load_record(app.record).revoked == {A: "t"}

    if event == "new cluster":
        app.keeper = FakeKeeper()
    if "lost" in event:
        app.record.unlink()
    edit = {} if event == "crash" else {"maxBodyDepth": 9}
    await app.start("first" if event == "crash" else "second", A, B, **edit)

    assert app.working == {B}
    told = caplog.text, str((await app.admin.status()).body["warnings"])
    assert ["was revoked" in text for text in told] == [event != "crash"] * 2
    assert (await app.admin.put_objective("other", {})).status == 200


async def test_applying_an_old_file_is_refused_and_costs_no_new_key(app):
    await app.start("first", A)
    await app.apply(B)
    reply = await app.apply(A)
    assert (reply.status, app.working) == (422, {B})
    assert "was revoked" in reply.body["error"]["message"]


async def test_a_dry_run_says_what_it_would_revoke(app):
    await app.start("first", A)
    revokes, closes = (await app.apply(dry_run=True)).body["warnings"]
    assert A[:15] in revokes and "auth: none" in closes
    assert app.working == set(load_record(app.record).in_force) == {A}


async def test_a_change_that_cannot_be_recorded_is_not_made(app):
    await app.start("first", A)
    app.record.unlink()
    app.record.mkdir()
    reply = await app.apply(B)
    assert (reply.status, app.working) == (503, {A})
    assert str(app.record) in reply.body["error"]["message"]
    assert await app.live_args() == app.args(A)
    app.record.rmdir()
    await app.start("second", A)
    assert app.working == {A}


@pytest.mark.parametrize("listed_again_by", ["apply", "deploy"])
async def test_a_key_that_was_left_out_by_mistake_is_put_back_when_asked(app, listed_again_by):
    await app.start("first", A, B, C)
    await app.apply(C)
    if listed_again_by == "deploy":
        await app.start("second", A, C)
    else:
        assert f"--restore-key {A[:15]}" in (await app.apply(A, C)).body["error"]["message"]
    assert (await app.apply(A, C, restore=[A], dry_run=True)).status == 200
    assert app.working == {C}

    reply = await app.apply(A, C, restore=[A[:15]])
    assert f"tenants.t.keys: restored {A[:15]}..." in reply.body["changes"]
    assert (app.working, reply.body["warnings"]) == ({A, C}, [])
    assert (await app.apply(A, B, C, restore=[A])).status == 422  # B was not asked for

    app.keeper = FakeKeeper()
    await app.start("third", A, B, C, maxBodyDepth=9)
    assert app.working == {A, C}


async def test_a_key_is_put_back_with_the_tenant_that_it_left(app):
    await app.start("first", A)
    await app.apply(tenants=[{"name": "typo", "keys": [A]}])
    assert (await app.apply(A)).status == 422
    assert (await app.apply(A, restore=[A[7:15]])).table.config.access.owners == {A: "t"}


@pytest.mark.parametrize("given", ["", "sha256:", A[:10], B])
async def test_a_key_to_restore_must_be_named_and_listed(app, given):
    await app.start("first", A, B)
    await app.apply()
    assert ((await app.apply(A, restore=[given])).status, app.working) == (422, set())


async def test_an_open_port_with_no_keys_is_refused_and_the_running_fleet_stays_in_charge(app):
    await app.start("first", host="0.0.0.0", auth="none")
    assert "auth: none" in (await app.apply()).body["error"]["problems"][0]
    with pytest.raises(ConfigError, match="there are no keys"):
        await app.start("second", host="0.0.0.0")
    assert app.keeper.claims == 1
    await app.start("third", A, host="0.0.0.0")
    assert app.working == {A}


async def test_the_fleet_can_be_stopped_at_any_point_of_its_start():
    await FleetDeployment.__del__(SimpleNamespace())
    watcher = Mock()
    not_started = reconciler_without_ray("llm", watcher=watcher)
    await FleetDeployment.__del__(SimpleNamespace(_reconciler=not_started))
    watcher.close.assert_called_once()
