"""The reconciler and the admin operations, over a keeper that is only a string of bytes."""

from unittest.mock import Mock

import msgspec
import pytest

from router.config.keys import hash_of, load, record_path
from serving.fleet import reconciler
from serving.fleet.operations import Admin
from serving.fleet.state import FleetState
from serving.keyring import Keyring

A, B = hash_of(b"a"), hash_of(b"b")


class Keeper:
    saved = b""

    async def claim(self):
        return FleetState.decode(self.saved) if self.saved else None

    async def commit(self, state, *more):
        self.saved = msgspec.json.encode(state)


class App:
    def __init__(self, state_dir):
        self.keeper, self.fleet = Keeper(), None
        self.record = record_path(state_dir, "llm")
        self._state_dir = str(state_dir)

    def args(self, *keys):
        return {
            "models": [{"name": "chat", "endpoints": ["http://engine.invalid"]}],
            "tenants": [{"name": "t", "keys": list(keys)}],
            "stateDir": self._state_dir,
        }

    async def start(self, deploy, *keys):
        self.fleet = reconciler.Reconciler("llm", Keyring("llm", "0.0.0.0"))
        self.admin = Admin(self.fleet)
        await self.fleet.start(deploy, self.args(*keys))
        self.fleet.close()  # no engine is launched, so its passes have nothing to do

    async def apply(self, *keys, dry_run=False):
        return await self.admin.put_config(self.args(*keys), None, dry_run)

    @property
    def working(self):
        return set(self.fleet.publisher.table.config.access.owners)


@pytest.fixture
async def app(tmp_path, monkeypatch):
    app = App(tmp_path)
    monkeypatch.setattr(reconciler, "Holdings", lambda *_: app.keeper)
    monkeypatch.setattr(reconciler, "Followers", lambda *_: Mock())
    monkeypatch.setattr(reconciler.cluster, "read_nodes", dict)
    return app


@pytest.mark.parametrize("event", ["crash", "redeploy", "new cluster", "redeploy, file lost"])
async def test_a_key_that_was_revoked_live_stays_revoked(app, event, caplog):
    await app.start("first", A, B)
    reply = await app.apply(B)
    assert reply.table.config.access.owners == {B: "t"}
    assert load(app.record).revoked == {A: "t"}

    if event == "new cluster":
        app.keeper = Keeper()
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
    assert app.working == set(load(app.record).in_force) == {A}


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


async def test_an_objective_changes_with_no_placement_preview(app, monkeypatch):
    await app.start("first", A)
    monkeypatch.delattr("serving.fleet.operations.preview")
    put = await app.admin.put_objective("nightly", {"priority": -5})
    assert put.table.config.models["chat"].objectives["nightly"].priority == -5
    assert put.body["changes"] and put.body["restarts"] == put.body["unplaceable"] == []
    assert not (await app.admin.delete_objective("nightly")).table.config.models["chat"].objectives
