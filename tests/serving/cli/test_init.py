"""`sluice init`."""

from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from serving.cli.check import PACKAGES
from serving.config.file import read_app
from tests.serving.cli.commands import EXAMPLE, ROOT, fake_machine, sluice

FILE = Path("app.yaml")


@pytest.fixture(autouse=True)
def linux_with_vllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_machine(monkeypatch)


def written():
    """Return the document that `sluice init` wrote, and its model."""
    document = yaml.safe_load(FILE.read_bytes())
    ServeDeploySchema.model_validate(document)
    return document, read_app(FILE).config.models[0]


def test_by_default_it_writes_the_example_that_is_tested_on_vllm():
    done = sluice("init")

    assert (done.exit_code, done.stderr) == (0, "")
    assert "sluice serve app.yaml" in done.stdout
    example = yaml.safe_load(EXAMPLE.read_text())
    del example["proxy_location"]  # which `sluice serve` supplies
    assert written()[0] == example


def test_without_vllm_the_default_is_simulated_and_a_named_model_is_warned_of(monkeypatch):
    fake_machine(monkeypatch, vllm=False)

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


def test_it_never_overwrites_a_file_or_follows_a_link():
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


def test_a_users_module_with_the_name_of_one_of_ours_is_warned_of(monkeypatch):
    Path("policies.py").touch()
    Path("router").mkdir()  # not a package, so it hides nothing
    (warning,) = sluice("init").stderr.splitlines()
    assert "policies.py in place of" in warning

    monkeypatch.chdir(ROOT)
    assert sluice("check", EXAMPLE).stderr == ""


def test_a_checkout_that_pip_has_installed_a_copy_of_is_not_warned_of():
    for name in PACKAGES:
        Path(name).mkdir()
        Path(name, "__init__.py").touch()
    assert len(sluice("init").stderr.splitlines()) == 3

    # The names come from the real checkout, so that this fails if the file that marks one moves.
    Path("serving/cli").mkdir()
    for module in (ROOT / "serving/cli").glob("*.py"):
        Path("serving/cli", module.name).touch()
    assert sluice("check", FILE).stderr == ""
