"""`sluice check`. Its warnings about the machine, which `init` shares, are in test_init.py."""

import json

import pytest
import yaml

from router.config.keys import KeyRecord, hash_of, record_path, save_record
from serving.live_config import LiveConfig
from tests.serving.cli.commands import EXAMPLE, fake_machine, sluice, sluice_on_pipe

A = hash_of(b"a")


@pytest.fixture
def warnings_for(tmp_path):
    """A function that checks a config with this host and these settings, and returns stderr."""

    def check(host, status=0, **settings):
        model = {"name": "chat", "roles": [{"engine": "simulated"}]}
        args = {"models": [model], "stateDir": str(tmp_path)} | settings
        document = {
            "http_options": {"host": host} if host else {},
            "applications": [{"name": "llm", "import_path": "serving.app:build", "args": args}],
        }
        (tmp_path / "app.yaml").write_text(yaml.safe_dump(document))
        done = sluice("check", tmp_path / "app.yaml")
        assert done.exit_code == status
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


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_name_is_printed_as_written(tmp_path, options):
    (tmp_path / "app.yaml").write_text(EXAMPLE.read_text().replace("name: chat", "name: Zoë模型"))
    assert "Zoë模型" in sluice("check", tmp_path / "app.yaml", *options).stdout


def test_check_warns_of_a_haproxy_block_that_serve_run_cannot_use(tmp_path, monkeypatch):
    shared = EXAMPLE.with_name("shared.yaml").read_text()
    lines = [line for line in shared.splitlines() if "SOCKET_PATH" not in line]
    (tmp_path / "old.yaml").write_text("\n".join(lines))
    assert "lacks RAY_SERVE_HAPROXY_SOCKET_PATH" in sluice("check", tmp_path / "old.yaml").stderr
    fake_machine(monkeypatch, platform="darwin")
    assert "for Linux only" in sluice("check", tmp_path / "old.yaml").stderr


def test_check_tells_of_live_changes_that_a_start_would_resume(warnings_for, tmp_path):
    assert not warnings_for("::1")
    args = yaml.safe_load((tmp_path / "app.yaml").read_text())["applications"][0]["args"]
    LiveConfig("llm", args).save(args | {"tenants": [{"name": "Zoë"}]})
    assert 'tenants.Zoë: added {"name": "Zoë"' in warnings_for("::1")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "head.example"])
def test_an_open_port_needs_keys_or_auth_none(warnings_for, host):
    assert "error: auth: there are no keys" in warnings_for(host, status=1)
    assert not warnings_for(host, auth="none")
    assert not warnings_for(host, tenants=[{"name": "t", "keys": [A]}])
    assert "every HTTP request gets 401" in warnings_for(host, auth="keys")


def test_a_file_with_no_host_and_no_keys_is_only_for_sluice_serve(warnings_for):
    assert "`sluice serve` uses loopback" in warnings_for(None)
    assert not warnings_for(None, auth="none")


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
