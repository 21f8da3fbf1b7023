"""The record of API keys, across starts of an app: what is revoked stays revoked."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.config.keys import KeyRecord, RecordError, hash_of, load_record, record_path
from serving.config.file import parse_args
from serving.keyring import Keyring, forbidden_new_keys
from tests.stored import STORED

A, B, C = (hash_of(key) for key in (b"a", b"b", b"c"))


def config(state_dir="unused", auth="auto", **keys):
    return parse_args(
        {
            "models": [{"name": "chat", "model": "m"}],
            "tenants": [{"name": name, "keys": listed} for name, listed in keys.items()],
            "stateDir": str(state_dir),
            "auth": auth,
        }
    )


@pytest.fixture
def start(tmp_path):
    """A function that starts the app with nothing in memory, and returns the keys that work."""

    def start(app="llm", **keys):
        written = config(tmp_path, **keys)
        record = Keyring(app, "127.0.0.1").update_record(written, KeyRecord.empty())
        return written.routing(record).access.owners

    return start


def test_an_old_file_does_not_bring_a_key_back(start):
    assert start(t=[A, B]) == {A: "t", B: "t"}
    assert start(t=[B]) == {B: "t"}
    assert start(t=[A, B]) == {B: "t"}
    assert start(t=[B], other=[A]) == {B: "t"}
    assert start(app="another", t=[A]) == {A: "t"}


def test_only_auth_none_opens_what_had_keys_and_only_while_it_is_there(start):
    start(t=[A])
    assert start() == {}
    assert start(auth="none") is None
    assert start() == {}
    assert start(t=[A]) == {}


def test_a_moved_key_does_not_return_to_the_tenant_that_it_left(start):
    start(premium=[A])
    assert start(free=[A]) == {A: "free"}
    assert start(premium=[A]) == {}


def test_an_app_that_never_had_keys_writes_nothing(start, tmp_path):
    assert start() is None
    assert not list(tmp_path.iterdir())


def test_the_record_is_private_and_has_a_version(start, tmp_path):
    start(t=[A])
    (path,) = (tmp_path / "llm").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    assert json.loads(path.read_text())["version"] == 2


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: b"", "truncated"),
        (lambda text: text[:-20], "truncated"),
        (lambda text: b"\xff" + text, "decode"),
        (lambda text: b'{"version": 1}', "missing"),
        (lambda text: text.replace(b'"revoked"', b'"revokd"'), "revokd"),
        (lambda text: b'{"version": 3, "new": true}', "format version 3.*upgrade Sluice"),
    ],
)
def test_a_damaged_record_stops_the_start_and_is_kept(start, tmp_path, damage, words):
    start(t=[A])
    path = record_path(tmp_path, "llm")
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(RecordError, match=f"cannot read .*keys.json: .*{words}"):
        start()
    assert path.read_bytes() == damaged


def test_a_record_of_version_1_is_read_whole_by_every_release(start, tmp_path):
    path = record_path(tmp_path, "llm")
    path.parent.mkdir()
    shutil.copy(STORED / "keys-1.json", path)
    assert load_record(path) == KeyRecord(1, True, {A: "free"}, {B: "ads"}, {A: ["premium"]})
    assert start(premium=[A], ads=[B, C]) == {C: "ads"}


def test_a_record_of_version_2_is_read_whole_by_every_release(start, tmp_path):
    path = record_path(tmp_path, "llm")
    path.parent.mkdir()
    shutil.copy(STORED / "keys-2.json", path)
    assert start(premium=[A], ads=[B]) == {C: "ads"}
    routing = config(ads=[]).routing(load_record(path))
    assert (routing.access.key_names, routing.access.expiries) == ({C: "carol"}, {C: 1898553600})
    assert routing.key_limits["ads", "carol"].tokens_per_day == 2_000_000


def test_a_record_that_an_editor_saved_is_read(start, tmp_path):
    start(t=[A])
    path = record_path(tmp_path, "llm")
    before = load_record(path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_record(path) == before


def test_a_failed_write_leaves_the_last_record_whole(start, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    start(t=[A])
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(RecordError, match=r"cannot write .*No space left"):
        start(t=[B])
    assert [load_record(path).in_force for path in (tmp_path / "llm").iterdir()] == [{A: "t"}]


def test_a_running_app_outlasts_a_lost_file_and_a_new_state_dir(tmp_path):
    keyring, record = Keyring("llm", "127.0.0.1"), KeyRecord.empty()
    for keys in [A], []:
        record = keyring.update_record(config(tmp_path, t=keys), record)
    shutil.rmtree(tmp_path / "llm")
    for folder in tmp_path, tmp_path / "new":
        assert not keyring.update_record(config(folder, t=[A]), record).in_force
        assert load_record(record_path(folder, "llm")).revoked == {A: "t"}


def test_only_a_change_that_adds_a_revoked_key_is_refused():
    record = config(t=[B]).keys_after(config(t=[A]).keys_after(KeyRecord.empty()))
    (problem,) = forbidden_new_keys(config(t=[B]), config(t=[A, B]), record)
    assert A[:15] in problem and "was revoked" in problem
    assert not forbidden_new_keys(config(t=[A, B]), config(t=[A, B, C]), record)


@pytest.mark.slow
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from([A, B, C]), st.sampled_from("xy")), max_size=8))
def test_whatever_the_configs_a_grant_that_has_ended_never_returns(history):
    records, ended = [KeyRecord.empty()], set()
    for listed in history:
        # The older copy stands for a file that was restored from a backup.
        record = records[-1].joined(records[len(records) // 2]).after(listed, bool(listed))
        ended |= records[-1].in_force.items() - record.in_force.items()
        assert not ended & record.in_force.items()
        assert record.in_force.items() <= listed.items()
        assert record.after(listed, bool(listed)) == record
        records.append(record)
