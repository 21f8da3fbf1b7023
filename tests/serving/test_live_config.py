"""What becomes of live changes at a deploy, a restart and a start on a new cluster."""

import shutil

import pytest

from router.config.keys import hash_of
from router.config.state_files import StateError
from serving.config.file import read_app
from serving.live_config import LiveConfig
from tests.serving.fleet.fakes import App, FakeKeeper
from tests.stored import STORED

A, B = hash_of(b"a"), hash_of(b"b")


@pytest.fixture
def app(tmp_path):
    return App(tmp_path)


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "llm/config.json"


@pytest.mark.parametrize("event", ["deploy", "lost head"])
async def test_live_changes_outlast_an_unchanged_file_and_say_so(app, event, saved, caplog):
    await app.start("first", A)
    await app.apply(A, B, maxBodyDepth=9)
    assert saved.stat().st_mode & 0o777 == 0o600
    assert not await app.warnings()

    if event == "lost head":
        app.keeper = FakeKeeper()
    await app.start("second", A)

    assert (await app.live_args(), app.working) == (app.args(A, B, maxBodyDepth=9), {A, B})
    for told in caplog.text, await app.warnings():
        assert "stay in force" in told and "maxBodyDepth: 128 -> 9" in told


async def test_applying_the_file_goes_back_to_it_for_good(app, saved):
    await app.start("first")
    await app.apply(maxBodyDepth=9)
    await app.start("second")
    await app.apply()
    assert not await app.warnings() and not saved.exists()


async def test_a_changed_file_wins_and_names_and_keeps_what_it_replaced(app, saved):
    await app.start("first")
    await app.apply(maxBodyDepth=9, maxSequences=7)
    await app.start("second", maxSequences=7, maxBodyParts=5)

    assert await app.live_args() == app.args(maxSequences=7, maxBodyParts=5)
    heading, *changes = (await app.warnings()).splitlines()
    assert "replaces the live changes" in heading and changes == ["  maxBodyDepth: 9 -> 128"]
    assert read_app(saved.with_name("replaced.json")).args == app.args(
        maxBodyDepth=9, maxSequences=7
    )

    await app.start("third")  # the first file again does not bring them back
    assert await app.live_args() == app.args()


async def test_a_file_that_was_edited_and_applied_starts_with_nothing_to_say(app, saved):
    await app.start("first")
    await app.apply(maxBodyDepth=9)
    await app.start("second", maxBodyDepth=9)
    assert not await app.warnings() and [*saved.parent.iterdir()] == [
        saved.with_name("history.json")
    ]


async def test_a_dry_run_saves_nothing(app, saved):
    await app.start("first")
    await app.apply(maxBodyDepth=9, dry_run=True)
    assert not saved.exists()


async def test_a_restarted_fleet_saves_again_what_was_lost_from_the_disk(app, saved):
    await app.start("first")
    await app.apply(maxBodyDepth=9)
    saved.unlink()
    await app.start("first")
    await app.start("second")
    assert await app.live_args() == app.args(maxBodyDepth=9)


async def test_a_change_that_cannot_be_saved_is_not_made(app, saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    await app.start("first", A)
    await app.apply(A, maxBodyDepth=9)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        reply = await app.apply(B)
    assert (reply.status, reply.body["error"]["code"]) == (503, "state_unavailable")
    await app.start("second", A)
    assert (await app.live_args(), app.working) == (app.args(A, maxBodyDepth=9), {A})


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-20], "delete it to start from the file"),
        (lambda text: text.replace("maxBodyDepth", "gone"), "gone: unknown key"),
        (lambda text: '{"version": 2}', "format version 2.*upgrade Sluice"),
    ],
)
async def test_a_damaged_file_is_kept_and_stops_a_deploy_before_it_takes_over(
    app, saved, damage, words
):
    await app.start("first")
    await app.apply(maxBodyDepth=9)
    damaged = damage(saved.read_text())
    saved.write_text(damaged)
    with pytest.raises(StateError, match=words):
        await app.start("second")
    assert (saved.read_text(), app.keeper.claims) == (damaged, 1)


def test_a_file_is_unchanged_whatever_its_order(tmp_path):
    args = {"models": [{"name": "chat", "model": "m"}], "stateDir": str(tmp_path)}
    LiveConfig("llm", args).save(args | {"maxBodyDepth": 9})
    assert LiveConfig("llm", dict(reversed(args.items()))).start().config.max_body_depth == 9


def test_version_1_is_read_by_every_release(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    live = LiveConfig("llm", {"models": [{"name": "chat", "model": "m"}]})
    live.folder.mkdir(parents=True)
    shutil.copy(STORED / "config-1.json", live.folder / "config.json")
    assert live.start().config.models[0].replicas == 3
    assert "2026-12-30 09:30 UTC" in live.start().notice
