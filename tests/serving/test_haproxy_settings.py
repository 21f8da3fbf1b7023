"""The variables that set HAProxy up, and the private folder for its files."""

import inspect
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from ray.serve._private import constants, controller, node_port_manager
from ray.serve._private.common import RequestProtocol

from serving import haproxy

ROOT = Path(__file__).parents[2]
HTTP = RequestProtocol.HTTP


def test_every_example_that_has_the_variables_has_them_all():
    documents = [yaml.safe_load(file.read_text()) for file in ROOT.glob("configs/*.yaml")]
    blocks = [each for each in map(haproxy.written_variables, documents) if haproxy.is_on(each)]
    assert blocks and all(block == haproxy.variables() for block in blocks)


def test_no_file_is_left_in_the_folder_that_serve_shares_between_users():
    source = inspect.getsource(constants)
    shared = re.findall(r'"(RAY_SERVE_\w+)",\s*"/tmp/haproxy-serve', source)
    assert len(shared) == source.count("/tmp/haproxy-serve") > 0
    assert all(haproxy.variables("/ours")[name].startswith("/ours") for name in shared)
    assert {name: getattr(constants, name) for name in haproxy.PORTS} == haproxy.PORTS


def test_serve_makes_the_folder_private_before_it_has_proxies():
    source = inspect.getsource(controller.ServeController.__init__)
    assert source.index("CONTROLLER_CALLBACK_IMPORT_PATH") < source.index("ProxyStateManager(")


def test_thousands_of_restarts_a_second_apart_exhaust_no_ports(monkeypatch):
    quarantine = float(haproxy.variables()["RAY_SERVE_PORT_QUARANTINE_S"])
    assert quarantine > 2 * constants.DEFAULT_UVICORN_KEEP_ALIVE_TIMEOUT_S
    monkeypatch.setattr(node_port_manager, "RAY_SERVE_PORT_QUARANTINE_S", quarantine)
    monkeypatch.setattr(node_port_manager.logger, "disabled", True)
    ports = node_port_manager.NodePortManager("node")
    for second in range(3000):
        monkeypatch.setattr(node_port_manager, "time", SimpleNamespace(monotonic=second.__float__))
        ports.release_port("gateway", ports.allocate_port("gateway", HTTP), HTTP)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, value in haproxy.variables(str(tmp_path / "ours")).items():
        monkeypatch.setenv(name, value)
    return tmp_path / "ours"


@pytest.mark.parametrize("existing_mode", [None, 0o777])
def test_the_folder_is_for_its_user_alone(folder, existing_mode):
    if existing_mode:
        folder.mkdir()
        folder.chmod(existing_mode)
    haproxy.make_private_folder()
    assert folder.stat().st_mode & 0o7777 == 0o700


@pytest.mark.parametrize("fault", ["another user", "link", "shared"])
def test_a_folder_that_others_control_is_refused_and_left_as_it_is(folder, fault, monkeypatch):
    if fault == "link":
        folder.symlink_to(folder.parent)
    else:
        folder.mkdir()
        folder.chmod(0o1777 if fault == "shared" else 0o755)
    if fault == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    mode = folder.stat().st_mode
    with pytest.raises(PermissionError, match=fault):
        haproxy.make_private_folder()
    assert folder.stat().st_mode == mode
