"""The history of changes, going back to an entry, and files that would undo a later change."""

import json
import shutil

import pytest

from router.config.keys import hash_of, name_of
from router.config.state_files import StateError
from serving.fleet import history
from serving.fleet.history import History
from tests.serving.fleet.fakes import FakeKeeper
from tests.stored import STORED

A, B = hash_of(b"a"), hash_of(b"b")


async def entries(app):
    return (await app.admin.history()).body["entries"]


async def actions(app):
    return [entry["action"] for entry in await entries(app)]


async def apply(app, args, file="/ann/app.yaml", force=False, dry_run=False):
    return await app.admin.put_config(args, None, dry_run, (), file, force)


def launched(**env):
    return {"models": [{"name": "chat", "roles": [{"engine": "simulated", "env": env}]}]}


async def rolled_back_from(app, **env):
    """Start a model, apply a file that gives it these variables, and roll that back."""
    await app.start("first", **launched())
    model = app.fleet.state.servings["chat"]
    model.stable = model.target
    await apply(app, app.args(**launched(**env)))
    assert (await app.admin.rollback("chat")).status == 200


async def test_each_change_is_listed_once_through_restarts_deploys_and_a_lost_head(app):
    await app.start("first")
    await apply(app, app.args(maxBodyDepth=9))
    await apply(app, app.args(maxBodyDepth=9))
    await apply(app, app.args(maxBodyDepth=8), dry_run=True)
    await app.admin.put_objective("nightly", {"priority": -5})
    await app.start("first")
    await app.start("second")
    app.keeper = FakeKeeper()
    await app.start("third", maxBodyDepth=7)

    listed = await entries(app)
    assert [(e["number"], e["action"], e["file"]) for e in listed] == [
        (1, "deploy", None),
        (2, "apply", "/ann/app.yaml"),
        (3, "set objective", None),
        (4, "deploy", None),
    ]
    assert listed[1]["changes"] == ["maxBodyDepth: 128 -> 9"]
    assert sorted(listed[3]["changes"]) == ["maxBodyDepth: 9 -> 7", "objectives.nightly: removed"]


async def test_live_changes_from_before_there_was_a_history_are_its_second_entry(app, tmp_path):
    await app.start("first")
    await app.apply(maxBodyDepth=9)
    (tmp_path / "llm/history.json").unlink()
    await app.start("second")
    assert await actions(app) == ["deploy", "resume"]
    assert (await apply(app, app.args())).status == 409


async def test_no_entry_shows_a_secret_and_a_rollback_still_restores_it(app, tmp_path):
    await app.start("first", **launched(HF_TOKEN="s3cret-1"))
    await apply(app, app.args(**launched(HF_TOKEN="s3cret-2", db_password="s3cret-3")))
    await app.admin.rollback_to(1, None, False)

    assert "s3cret" not in json.dumps(await entries(app))
    assert await app.live_args() == app.args(**launched(HF_TOKEN="s3cret-1"))
    assert (tmp_path / "llm/history.json").stat().st_mode & 0o777 == 0o600


async def test_a_rollback_returns_to_any_entry_and_is_an_entry_itself(app):
    await app.start("first")
    await app.apply(maxBodyDepth=9)
    app.fleet.history.note("key add", ["t: ann"])
    await app.apply(maxBodyDepth=8)

    for number, depth in (1, 128), (4, 8), (3, 9), (5, 128):
        assert (await app.admin.rollback_to(number, None, False)).status == 200
        assert app.fleet.config.max_body_depth == depth
    assert (await actions(app))[-1] == "rollback --to 5"
    assert (await app.admin.rollback_to(2, None, True)).body["changes"]
    assert app.fleet.config.max_body_depth == 128
    assert (await app.admin.rollback_to(99, None, False)).status == 404


async def test_one_model_can_return_to_an_entry(app):
    await app.start("first", **launched(V="1"))
    await app.apply(maxBodyDepth=9, **launched(V="2"))
    await app.admin.rollback_to(1, "chat", False)
    assert await app.live_args() == app.args(maxBodyDepth=9, **launched(V="1"))
    assert (await app.admin.rollback_to(1, "other", False)).status == 404


async def test_a_rollback_brings_back_no_key_revokes_none_and_opens_nothing(app):
    await app.start("first", auth="none")
    await app.apply(A)
    newer = {"name": "newer", "keys": [B], "models": ["chat"]}
    await app.apply(tenants=[{"name": "t", "weight": 2}, newer, {"name": "keyless"}])

    for number in 2, 1:
        assert (await app.admin.rollback_to(number, None, False)).status == 200
        assert app.working == {B}
        assert (await app.live_args())["tenants"] == [{"name": "t"}, newer]


async def test_keys_changed_by_command_are_on_record_and_no_file_or_rollback_undoes_them(app):
    await app.start("first", A)
    await app.admin.add_key("t", "bob", {"hash": B})
    await app.admin.revoke_key("t", name_of(A))
    assert (await apply(app, app.args(A, maxBodyDepth=9))).status == 200
    assert (await app.admin.rollback_to(1, None, False)).status == 200

    assert app.working == {B}
    assert await actions(app) == ["deploy", "key add", "key revoke", "apply", "rollback --to 1"]


async def test_a_rollback_to_before_a_team_and_its_model_keeps_its_keys_and_widens_nothing(app):
    await app.start("first", A)
    models = [{"name": name, "endpoints": ["http://engine.invalid"]} for name in ("chat", "code")]
    tenants = [*app.args(A)["tenants"], {"name": "newer", "models": ["code"]}]
    await app.apply(models=models, tenants=tenants)
    await app.admin.add_key("newer", "bob", {"hash": B})

    assert (await app.admin.rollback_to(1, None, False)).status == 200
    assert app.working == {A, B}
    assert app.fleet.publisher.table.config.access.models == {"newer": []}


async def test_a_change_that_lists_a_tenant_again_names_the_keys_that_work_again(app):
    await app.start("first")
    await app.admin.add_key("t", "bob", {"hash": B})
    await app.apply(tenants=[])
    preview = await app.admin.rollback_to(1, None, dry_run=True)
    assert "tenants.t.keys: bob works again" in preview.body["changes"]


@pytest.mark.parametrize(
    ("deploys", "expected"),
    [([(), (), (A,), (A, B)], [False, False, True, False]), ([(A,)], [False])],
)
async def test_only_the_deploy_that_first_requires_keys_warns_of_callers_with_none(
    app, deploys, expected
):
    warned = []
    for number, keys in enumerate(deploys):
        await app.start(str(number), *keys)
        warned.append("callers who send none" in await app.warnings())
    assert warned == expected


async def test_the_history_has_the_terms_that_each_change_gave_a_key(app):
    await app.start("first")
    await app.admin.add_key("t", "bob", {"limits": {"concurrency": 2}})
    await app.admin.edit_key("t", "bob", {"expires": "2999-01-01", "limits": {"concurrency": 4}})
    assert [entry["changes"] for entry in await entries(app)][1:] == [
        ["tenants.t.keys: added bob (expires never, concurrency 2)"],
        ["tenants.t.keys: edited bob (expires 2999-01-01T00:00:00Z, concurrency 4)"],
    ]


async def test_a_rollback_leaves_what_only_a_deploy_changes(app):
    await app.start("first", maxBodyDepth=9)
    await app.start("second", gateways=2)
    await app.admin.rollback_to(1, None, False)
    assert await app.live_args() == app.args(maxBodyDepth=9, gateways=2)


async def test_adding_a_key_to_a_file_does_not_roll_out_again_what_was_rolled_back(app):
    await rolled_back_from(app, V="2")
    live, file = await app.live_args(), app.args(A, **launched(V="2"))

    refusal = (await apply(app, file)).body["error"]
    assert refusal["code"] == "stale_file" and await app.live_args() == live
    assert 'env.V: added "2" (undoes entry 3, rollback chat)' in refusal["message"]
    assert "keys" not in refusal["message"]

    assert (await apply(app, file, force=True)).status == 200
    assert (await app.live_args(), (await actions(app))[-1]) == (file, "apply --force")


async def test_a_lost_head_does_not_bring_back_an_applied_file_that_was_rolled_back(app):
    await rolled_back_from(app, V="2")
    live = await app.live_args()
    for deploy in "second", "third":
        app.keeper = FakeKeeper()
        await app.start(deploy, **launched(V="2"))
        assert await app.live_args() == live and "stay in force" in await app.warnings()
    assert (await actions(app))[3:] == ["deploy", "resume"]
    assert (await apply(app, app.args(A, **launched(V="2")))).status == 409
    assert (await apply(app, app.args(A, **launched(V="3")))).status == 200


async def test_a_corrected_revision_needs_no_force_after_a_rollback(app):
    await rolled_back_from(app, V="2", BAD="typo")
    assert (await apply(app, app.args(**launched(V="2", BAD="mended")))).status == 200


async def test_a_file_that_has_caught_up_may_try_the_same_revision_again(app):
    await rolled_back_from(app, V="2")
    assert (await apply(app, app.args(**launched()))).status == 200
    assert (await apply(app, app.args(**launched(V="2")))).status == 200


async def test_ones_own_file_may_go_back_and_forth_and_through_deploys(app):
    await app.start("first")
    for args in app.args(A, maxBodyDepth=9), app.args(), app.args(maxBodyDepth=9):
        assert (await apply(app, args)).status == 200
    await app.start("second", maxBodyDepth=7)
    assert (await apply(app, app.args(maxBodyDepth=9))).status == 200


@pytest.mark.parametrize("applied_before", [True, False])
async def test_a_colleagues_old_copy_is_refused_until_it_has_the_later_changes(app, applied_before):
    await app.start("first", A)
    if applied_before:
        await apply(app, app.args(A), "/bob/app.yaml")
    await apply(app, app.args(A, B, **launched(V="2")))

    refusal = await apply(app, app.args(A, maxBodyDepth=9), "/bob/app.yaml", dry_run=True)
    assert f"keys: removed {B[:15]}" in refusal.body["error"]["message"]
    assert "apply /ann/app.yaml" in refusal.body["error"]["message"]
    pulled = app.args(A, B, maxBodyDepth=9, **launched(V="3"))
    assert (await apply(app, pulled, "/bob/app.yaml")).status == 200


async def test_a_file_is_refused_for_an_objective_that_was_set_since_and_a_program_is_not(app):
    await app.start("first")
    await app.admin.put_objective("nightly", {"priority": -5})
    assert (await apply(app, app.args(maxBodyDepth=9))).status == 409
    assert (await app.apply(maxBodyDepth=9)).status == 200


@pytest.mark.parametrize(("bound", "value"), [("CONFIGS_KEPT", 3), ("MAX_BYTES", 3800)])
def test_old_entries_go_and_the_deploy_stays(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(history, bound, value)
    monkeypatch.setattr(history, "NOTES_KEPT", 4)
    kept = History(tmp_path)
    kept.record("deploy", [], {"n": 1})
    for number in range(2, 7):
        kept.record("apply", [], {"n": number, "padding": "x" * 900})
    for _ in range(6):
        kept.note("key add", [])

    kept = History(tmp_path)
    assert [entry.number for entry in kept.entries] == [1, 4, 5, 6, 9, 10, 11, 12]
    assert (kept.args_at(9)["n"], kept.args_at(3)) == (6, None)


async def test_a_history_that_cannot_be_written_says_so_and_catches_up(app, tmp_path):
    await app.start("first")
    path = tmp_path / "llm/history.json"
    path.unlink()
    path.mkdir()
    assert (await app.apply(maxBodyDepth=9)).status == 200
    assert "history.json" in await app.warnings()
    path.rmdir()
    await app.apply(maxBodyDepth=8)
    assert not await app.warnings() and len(History(path.parent).entries) == 3


@pytest.mark.parametrize(("text", "words"), [("{", "delete it"), ('{"version": 2}', "upgrade")])
async def test_an_unreadable_history_stops_a_deploy_before_it_takes_over(
    app, tmp_path, text, words
):
    await app.start("first")
    (tmp_path / "llm/history.json").write_text(text)
    with pytest.raises(StateError, match=words):
        await app.start("second")
    assert app.keeper.claims == 1


def test_version_1_is_read_by_every_release(tmp_path):
    shutil.copy(STORED / "history-1.json", tmp_path / "history.json")
    stored = History(tmp_path)
    assert [entry.action for entry in stored.entries] == ["deploy", "apply", "key add"]
    assert stored.args_at(3)["models"][0]["replicas"] == 3
