"""What `sluice serve` does before it starts Ray. The rest is in tests/e2e/test_sluice_serve.py."""

import socket

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from serving import haproxy
from serving.cli.serve import completed_document
from serving.config.file import read_app
from tests.serving.cli.commands import EXAMPLE, fake_machine, sluice


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.setattr("psutil.Popen", lambda *_, **__: pytest.fail("Ray would have started"))


@pytest.fixture
def write(tmp_path):
    def write(**top):
        args = {"models": [{"name": "c", "model": "m"}], "stateDir": str(tmp_path)}
        document = {"applications": [{"import_path": "serving.app:build", "args": args}], **top}
        (tmp_path / "app.yaml").write_text(yaml.safe_dump(document))
        return tmp_path / "app.yaml"

    return write


def completed(file):
    document = completed_document(read_app(file, "sluice" if file == SHARED else None), "/own")
    return ServeDeploySchema.model_validate(document), haproxy.written_variables(document)


def block(**variables):
    return {"runtime_env": {"env_vars": variables}}


SHARED = EXAMPLE.with_name("shared.yaml")


def test_a_bare_file_gets_loopback_and_no_proxy(write):
    config, variables = completed(write())
    assert (config.http_options.host, config.http_options.port) == ("127.0.0.1", 8000)
    assert (config.proxy_location, variables) == ("Disabled", {})


def test_haproxy_has_the_port_wherever_another_app_may_want_it(write):
    ours = yaml.safe_load(write().read_text())["applications"]
    other = {"name": "b", "route_prefix": "/b", "import_path": "b:app"}
    for keys in ({"applications": [*ours, other]}, {"proxy_location": "HeadOnly"}):
        config, variables = completed(write(**keys))
        assert config.proxy_location == "HeadOnly"
        assert variables.items() >= haproxy.variables("/own").items()
    assert completed_document(read_app(write()), None)["proxy_location"] == "HeadOnly"
    assert not completed(write(applications=[*ours, other | {"route_prefix": None}]))[1]
    refused = sluice("serve", write(applications=[*ours, other], proxy_location="Disabled"))
    assert "should be HeadOnly" in refused.stderr


def test_a_files_own_settings_stand_and_an_old_block_is_completed(write):
    old = block(RAY_SERVE_ENABLE_HA_PROXY="1", RAY_SERVE_HAPROXY_MAXCONN="99")
    config, variables = completed(write(http_options={"host": "::1"}, controller_options=old))
    assert (config.http_options.host, variables["RAY_SERVE_HAPROXY_MAXCONN"]) == ("::1", "99")
    assert variables["RAY_SERVE_HAPROXY_SOCKET_PATH"] == "/own/admin"
    assert completed(SHARED)[1]["RAY_SERVE_HAPROXY_SOCKET_PATH"] == "/own/admin"


def test_haproxy_is_off_if_the_file_says_so_or_it_cannot_run(write, monkeypatch):
    off = write(proxy_location="HeadOnly", controller_options=block(RAY_SERVE_ENABLE_HA_PROXY="0"))
    assert not haproxy.is_on(completed(off)[1])
    fake_machine(monkeypatch, platform="darwin")
    assert not haproxy.is_on(completed(SHARED)[1])


def test_serves_side_ports_give_way_to_those_in_use(write, monkeypatch):
    name = "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT"
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setitem(haproxy.PORTS, name, other.getsockname()[1])
        assert int(completed(write(proxy_location="HeadOnly"))[1][name]) != other.getsockname()[1]


def test_what_cannot_start_is_refused_before_ray_starts(write, tmp_path):
    def error(file):
        done = sluice("serve", file)
        assert done.exit_code == 1
        return done.stderr

    assert "`sluice init` writes" in error(tmp_path / "app.yaml")
    assert "there are no keys" in error(write(http_options={"host": "0.0.0.0"}))
    assert "from 1 to 65535" in error(write(http_options={"port": 70000}))
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert "already in use" in error(write(http_options={"port": other.getsockname()[1]}))
    (tmp_path / "default").mkdir()
    (tmp_path / "default/keys.json").write_text("{")
    assert "cannot read the record" in error(write())


def test_the_shells_otel_variables_go_with_the_app_to_a_cluster_that_is_running(write, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    (application,) = completed_document(read_app(write()), None)["applications"]
    assert application["runtime_env"]["env_vars"]["OTEL_SERVICE_NAME"] == "llm"
