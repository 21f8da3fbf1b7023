"""`sluice check`. Its warnings about the machine, which `init` shares, are in test_init.py."""

import json
from pathlib import Path

import pytest
import yaml
from ray.serve._private import constants

from router.config.keys import KeyRecord, hash_of, record_path, save_record
from serving.cli.check import HAPROXY_FOLDER
from tests.serving.cli.commands import EXAMPLE, sluice, sluice_on_pipe

A = hash_of(b"a")


@pytest.fixture
def warnings_for(tmp_path):
    """A function that checks a config with this host and these settings, and returns stderr."""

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


def test_check_prints_the_effective_config():
    done = sluice("check", EXAMPLE)
    shown = yaml.safe_load(done.stdout)

    assert done.exit_code == 0
    assert shown["flowControl"]["defaultRequestTTL"] == "60s"
    assert shown == json.loads(sluice("check", EXAMPLE, "--json").stdout)


def test_check_lists_every_error_and_exits_with_1(tmp_path):
    text = EXAMPLE.read_text().replace("ttft: 1s", "ttft: 0").replace("engineArgs", "engineargs")
    (tmp_path / "bad.yaml").write_text(text)
    done = sluice("check", tmp_path / "bad.yaml")

    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr.splitlines() == [
        "error: models[0].roles[0].engineargs: unknown key; did you mean 'engineArgs'?",
        "error: objectives[0].ttft: 0 is not allowed here; for no limit, write none",
    ]


def test_check_reads_a_pipe():
    done = sluice_on_pipe("check", EXAMPLE.read_bytes())
    assert (done.exit_code, done.output) == (0, sluice("check", EXAMPLE).output)


def test_the_haproxy_folder_is_the_one_that_serve_uses():
    assert Path(constants.RAY_SERVE_HAPROXY_CONFIG_FILE_LOC).parent == HAPROXY_FOLDER


@pytest.mark.parametrize("host", [None, "0.0.0.0", "::", "192.0.2.1", "head.example"])
def test_check_warns_of_an_open_port_with_no_keys(warnings_for, host):
    assert "WARNING: NO KEYS" in warnings_for(host)
    assert "WARNING: NO KEYS" in warnings_for(host, auth="none")
    assert not warnings_for(host, tenants=[{"name": "t", "keys": [A]}])


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_warning(warnings_for, host):
    assert not warnings_for(host)


def test_check_reads_the_record_of_keys_and_does_not_change_it(warnings_for, tmp_path):
    path = record_path(tmp_path, "llm")
    save_record(path, KeyRecord.empty().after({A: "t"}, True))
    before = path.read_bytes()
    assert "revokes the key" in warnings_for("127.0.0.1")
    assert path.read_bytes() == before

    save_record(path, KeyRecord.empty().after({A: "t"}, True).after({}, False))
    assert "was revoked" in warnings_for("127.0.0.1", tenants=[{"name": "t", "keys": [A]}])

    path.write_text("{")
    assert f"cannot read the record of revoked keys, {path}" in warnings_for("127.0.0.1")
