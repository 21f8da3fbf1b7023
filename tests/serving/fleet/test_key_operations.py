"""What becomes of keys that are added or revoked live, through applies, deploys and restarts."""

import asyncio
import shutil

import pytest

from router.config.keys import hash_of
from tests.serving.fleet.fakes import App, FakeKeeper

A, B, C = (hash_of(key) for key in (b"a", b"b", b"c"))


@pytest.fixture
async def app(tmp_path):
    """An app whose config lists the key A, and to which B has been added as bob."""
    app = App(tmp_path)
    await app.start("first", A)
    assert (await add(app, "bob", B)).status == 200
    return app


async def add(app, name, key):
    return await app.admin.add_key("t", name, {"hash": key})


async def test_an_added_key_outlasts_an_apply_a_rollback_a_deploy_and_the_cluster(app):
    assert (await app.apply(A, maxSequences=5)).status == 200
    assert app.working == {A, B}
    assert (await app.admin.rollback_to(1, None, False)).status == 200
    assert app.working == {A, B}
    await app.start("second", C)
    assert app.working == {B, C}
    app.keeper = FakeKeeper()
    await app.start("third", host="0.0.0.0")
    assert app.working == {B}


async def test_revoked_keys_stay_revoked_under_an_old_file_and_an_old_record(app, tmp_path):
    shutil.copy(app.record, backup := tmp_path / "backup")
    for name in ("bob", A[7:19]):
        assert (await app.admin.revoke_key("t", name)).status == 200
    assert app.working == set()
    shutil.copy(backup, app.record)
    await app.start("second", A, B)
    assert app.working == set()
    app.keeper = FakeKeeper()
    await app.start("third", A, B)
    assert app.working == set()
    assert (await add(app, "bob", C)).status == 200  # the name is free again


async def test_added_keys_work_only_while_their_tenant_is_listed(app):
    reply = await app.apply(tenants=[{"name": "renamed", "keys": [A]}])
    assert "does not list tenant 't'" in reply.body["warnings"][0] and app.working == {A}
    await app.apply(tenants=[{"name": "renamed", "keys": [A]}, {"name": "t"}])
    assert app.working == {A, B}


async def test_a_budget_of_money_needs_a_model_with_prices(app):
    budget = {"limits": {"costPerMonth": 5}}
    for refused in (app.admin.add_key("t", "cy", budget), app.admin.edit_key("t", "bob", budget)):
        assert "would never be spent" in (await refused).body["error"]["message"]
    priced = app.args()["models"][0] | {"prices": {"input": 1, "output": 2}}
    assert not (await app.apply(A, models=[priced])).body["warnings"]
    assert (await app.admin.edit_key("t", "bob", budget)).status == 200
    assert "costPerMonth of tenant 't'" in (await app.apply(A)).body["warnings"][0]
    assert (await app.admin.edit_key("t", "bob", {"expires": "2999-01-01"})).status == 200


async def test_a_config_that_lists_an_added_key_takes_it_over(app):
    await app.apply(A, {"name": "bob", "hash": B})
    listed = (await app.admin.list_keys("t")).body["keys"]
    assert [key["source"] for key in listed] == ["config", "config"]
    await app.apply(A)
    assert app.working == {A}


async def test_a_config_cannot_give_an_added_keys_name_to_another(app):
    other = {"name": "bob", "hash": C}
    assert (await app.apply(A, other)).status == 422
    await app.start("second", A, other)  # a deploy is never refused
    assert "would count as one" in await app.warnings()
    assert (await app.admin.revoke_key("t", "bob")).status == 409
    assert (await app.admin.revoke_key("t", C)).status == 200 and app.working == {A, B}


async def test_changes_made_at_once_are_all_kept(app):
    keys = {f"k{number}": hash_of(bytes([number + 1])) for number in range(5)}
    adds = (add(app, name, key) for name, key in keys.items())
    await asyncio.gather(*adds, app.admin.revoke_key("t", "bob"))
    assert app.working == {A, *keys.values()}


async def test_a_change_that_cannot_be_saved_is_not_made(app):
    app.record.write_text("{")
    replies = await add(app, "carol", C), await app.admin.revoke_key("t", "bob")
    assert [reply.status for reply in replies] == [503, 503] and app.working == {A, B}
