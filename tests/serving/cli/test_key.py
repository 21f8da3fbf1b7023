import hashlib
import json

import pytest
import yaml
from typer.testing import CliRunner

from router.config.keys import KeyRecord, hash_of, record_path, save
from serving.cli.main import app

A = hash_of(b"a")


def sluice(*argv, stdin=None):
    return CliRunner().invoke(app, [str(word) for word in argv], stdin, catch_exceptions=False)


@pytest.fixture
def check(tmp_path):
    def check(host, **settings):
        model = {"name": "chat", "roles": [{"engine": "simulated"}]}
        args = {"models": [model], "stateDir": str(tmp_path)} | settings
        document = {
            "http_options": {"host": host} if host else {},
            "applications": [{"name": "llm", "import_path": "serving.app:build", "args": args}],
        }
        (tmp_path / "app.yaml").write_text(yaml.safe_dump(document))
        done = sluice("check", tmp_path / "app.yaml")
        assert done.exit_code == 0
        return done.stderr

    return check


def test_each_key_is_new_and_comes_with_its_hash():
    made = [yaml.safe_load(sluice("key").stdout), json.loads(sluice("key", "--json").stdout)]
    assert made[0]["key"] != made[1]["key"]
    for each in made:
        assert each["hash"] == f"sha256:{hashlib.sha256(each['key'].encode()).hexdigest()}"


@pytest.mark.parametrize("saved", [b"a", b"a\n", b"\xef\xbb\xbfa\r\n"])
def test_a_key_of_ones_own_is_hashed_however_it_was_saved(saved):
    assert sluice("key", "--stdin", stdin=saved).stdout == f"hash: {A}\n"


@pytest.mark.parametrize("saved", [b"", b"one\ntwo", "a".encode("utf-16")])
def test_what_could_not_be_sent_as_a_key_is_refused(saved):
    done = sluice("key", "--stdin", stdin=saved)
    assert (done.exit_code, done.stdout) == (1, "")


@pytest.mark.parametrize("host", [None, "0.0.0.0", "::", "192.0.2.1", "head.example"])
def test_check_warns_of_an_open_port_with_no_keys(check, host):
    assert "WARNING: NO KEYS" in check(host)
    assert "WARNING: NO KEYS" in check(host, auth="none")
    assert not check(host, tenants=[{"name": "t", "keys": [A]}])


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_warning(check, host):
    assert not check(host)


def test_check_reads_the_record_and_leaves_it_alone(check, tmp_path):
    path = record_path(tmp_path, "llm")
    save(path, KeyRecord.empty().after({A: "t"}, True))
    before = path.read_bytes()
    assert "revokes the key" in check("127.0.0.1")
    assert path.read_bytes() == before

    save(path, KeyRecord.empty().after({A: "t"}, True).after({}, False))
    assert "was revoked" in check("127.0.0.1", tenants=[{"name": "t", "keys": [A]}])

    path.write_text("{")
    assert f"cannot read the record of revoked keys, {path}" in check("127.0.0.1")
