"""`sluice init`, and what it and `sluice check` say about this machine."""

import sys
from pathlib import Path

import pytest
import yaml
from ray.serve._private import constants
from ray.serve.schema import ServeDeploySchema

from serving.cli import init
from serving.config.file import read_app
from tests.serving.cli.test_main import EXAMPLE, sluice

ROOT = Path(__file__).parents[3]
FILE = Path("app.yaml")


@pytest.fixture(autouse=True)
def linux_with_vllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # each command adds its folder
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(init, "has_vllm", lambda: True)
    monkeypatch.setattr(init, "HAPROXY_FOLDER", tmp_path / "haproxy-serve")


def written():
    document = yaml.safe_load(FILE.read_bytes())
    ServeDeploySchema.model_validate(document)
    return document, read_app(FILE).config.models[0]


def test_by_default_it_writes_the_example_that_is_tested_on_vllm():
    done = sluice("init")

    assert (done.exit_code, done.stderr) == (0, "")
    assert "serve run app.yaml" in done.stdout
    assert written()[0] == yaml.safe_load(EXAMPLE.read_text())


def test_every_copy_of_the_fast_front_is_the_same():
    sluice("init", "--simulated")
    documents = [yaml.safe_load(file.read_text()) for file in ROOT.glob("configs/*.yaml")]
    copies = [each["controller_options"] for each in documents if init.wants_fast_front(each)]
    assert len(copies) > 1
    assert copies == [written()[0]["controller_options"]] * len(copies)


def test_without_vllm_the_default_is_simulated_and_a_named_model_is_warned_of(monkeypatch):
    monkeypatch.setattr(init, "has_vllm", lambda: False)

    assert "vLLM is not installed, so the engine is simulated" in sluice("init").stderr
    assert written()[1].roles[0].kind == "simulated"
    assert sluice("check", FILE).stderr == ""
    assert sluice("init", "a.yaml", "--endpoint", "http://127.0.0.1:1", "--model", "m").stderr == ""
    for done in (sluice("init", "b.yaml", "--model", "org/m"), sluice("check", "b.yaml")):
        assert done.exit_code == 0
        assert "the nodes that run chat need it" in done.stderr


@pytest.mark.parametrize("name", ["org/m", "3.10", "no", "/my models/é 🙂", 'a: {b} #"c\\', "a\nb"])
def test_a_models_name_stays_text(name):
    sluice("init", "--model", name)
    assert written()[1].model == name


def test_endpoints_take_the_place_of_roles():
    urls = ["http://127.0.0.1:9001", "http://[::1]:9002"]
    sluice("init", "--model", "m", "--endpoint", urls[0] + "/v1", "--endpoint", urls[1])
    assert (written()[1].model, written()[1].endpoints) == ("m", urls)


def test_it_writes_over_no_file_and_through_no_link():
    FILE.write_text("mine")
    Path("link.yaml").symlink_to("elsewhere")
    for name in (FILE, "link.yaml", "."):
        done = sluice("init", name)
        assert (done.exit_code, done.stdout) == (1, "")
        assert "already exists" in done.stderr
    assert FILE.read_text() == "mine"
    assert not Path("elsewhere").exists()


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--endpoint", "http://127.0.0.1:9001"], "--endpoint needs --model"),
        (["--endpoint", "localhost:9001", "--model", "m"], "should be a URL"),
        (["--simulated", "--model", "m"], "cannot go with"),
        (["--model", ""], "models[0].model"),
        (["missing/app.yaml"], "cannot write missing/app.yaml"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(argv, words):
    done = sluice("init", *argv)
    assert done.exit_code == 1
    assert words in done.stderr
    assert not list(Path().iterdir())


def on_macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    return "for Linux only"


def after_another_user(monkeypatch):
    init.HAPROXY_FOLDER.mkdir()
    monkeypatch.setattr(init.os, "access", lambda path, _: path != init.HAPROXY_FOLDER)
    return "belongs to another user"


@pytest.mark.parametrize("situation", [on_macos, after_another_user])
def test_where_the_fast_front_cannot_start_it_is_left_out_or_warned_of(situation, monkeypatch):
    why = situation(monkeypatch)

    assert why in sluice("init").stderr
    assert "controller_options" not in written()[0]
    assert sluice("check", FILE).stderr == ""
    assert why in sluice("check", EXAMPLE).stderr


def test_the_folder_that_is_checked_is_serves(monkeypatch):
    monkeypatch.undo()
    assert Path(constants.RAY_SERVE_HAPROXY_CONFIG_FILE_LOC).parent == init.HAPROXY_FOLDER


def test_a_users_module_with_the_name_of_one_of_ours_is_warned_of(monkeypatch):
    Path("policies.py").touch()
    Path("router").mkdir()  # not a package, so it hides nothing
    (warning,) = sluice("init").stderr.splitlines()
    assert "policies.py in place of" in warning

    monkeypatch.chdir(ROOT)
    assert sluice("check", EXAMPLE).stderr == ""


def test_a_checkout_that_pip_has_installed_a_copy_of_is_not_warned_of():
    for name in init.PACKAGES:
        Path(name).mkdir()
        Path(name, "__init__.py").touch()
    assert len(sluice("init").stderr.splitlines()) == 3

    Path("serving/cli").mkdir()
    Path("serving/cli/machine.py").touch()
    assert sluice("check", FILE).stderr == ""
