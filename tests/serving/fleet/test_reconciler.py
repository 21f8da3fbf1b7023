"""What the reconciler keeps across crashes and deploys, such as revoked keys, and how it stops."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from router.config.keys import hash_of, load_record
from serving.fleet.deployment import FleetDeployment
from tests.serving.fleet.fakes import FakeKeeper, reconciler_without_ray

A, B = hash_of(b"a"), hash_of(b"b")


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
    await app.start("first" if event == "crash" else "second", A, B)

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
    assert (await app.admin.get_config()).body == app.args(A)


async def test_an_open_port_with_no_keys_is_logged(app, caplog):
    await app.start("first")
    assert "NO KEYS, AND LISTENING ON 0.0.0.0" in caplog.text


async def test_the_fleet_can_be_stopped_at_any_point_of_its_start():
    await FleetDeployment.__del__(SimpleNamespace())
    watcher = Mock()
    not_started = reconciler_without_ray("llm", watcher=watcher)
    await FleetDeployment.__del__(SimpleNamespace(_reconciler=not_started))
    watcher.close.assert_called_once()
