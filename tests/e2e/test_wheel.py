"""What `make wheel` builds, used outside the checkout with only the packages that it declares."""

import ast
import importlib.metadata
import os
import re
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from serving.cli.check import PACKAGES
from tests.e2e.harness import ROOT, ServeRun, run

pytestmark = pytest.mark.skipif("WHEEL_ENV" not in os.environ, reason="`make test` runs these")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NAME = f"sluice_serve-{PROJECT['version']}"
BIN = Path(os.environ.get("WHEEL_ENV", ""), "bin")
OPTIONAL = {"vllm", "matplotlib", "compression"}  # the last is in Python from 3.14


def source_files(*folders):
    paths = (path.relative_to(ROOT) for name in folders for path in (ROOT / name).rglob("*"))
    hidden = re.compile(r"/(__pycache__/|\.)")
    return {str(p) for p in paths if (ROOT / p).is_file() and not hidden.search(str(p))}


def imported_by(file):
    for node in ast.walk(ast.parse((ROOT / file).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def distribution_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-").replace(".", "-")


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_wheel_has_the_three_packages_whole_and_both_licences():
    with zipfile.ZipFile(ROOT / f"dist/{NAME}-py3-none-any.whl") as wheel:
        files = set(wheel.namelist())
    about = {name for name in files if name.startswith(f"{NAME}.dist-info/")}

    assert files - about == source_files(*PACKAGES)
    assert {f"{name}/py.typed" for name in PACKAGES} <= files
    assert {Path(name).name for name in about} >= {"LICENSE", "uPlot.LICENSE"}


def test_the_sdist_has_what_make_needs_and_no_stray_file():
    with tarfile.open(ROOT / f"dist/{NAME}.tar.gz") as sdist:
        files = {name.removeprefix(f"{NAME}/") for name in sdist.getnames()}

    assert files >= {"Makefile", "LICENSE", *source_files("configs", "docs", "examples", "tests")}
    assert not [name for name in files if re.search(r"(^|/)(\.\w+|__pycache__|dist)/", name)]


def test_every_package_that_is_imported_is_declared_and_no_other():
    code = [file for file in source_files(*PACKAGES) if file.endswith(".py")]
    modules = {name for file in code for name in imported_by(file)}
    providers = importlib.metadata.packages_distributions()
    foreign = modules - sys.stdlib_module_names - {*PACKAGES} - OPTIONAL
    declared = {*map(distribution_name, PROJECT["dependencies"])}
    # Several distributions may share one name, as those of `opentelemetry` do.
    used = {name: declared & {*map(distribution_name, providers[name])} for name in foreign}
    assert [name for name in foreign if not used[name]] == []
    assert set().union(*used.values()) == declared


def test_a_new_users_first_commands(home):
    def sluice(*argv):
        done = run(BIN / "sluice", *argv, cwd=home)
        assert done.returncode == 0, done.stderr
        return done

    assert sluice("--version").stdout == f"sluice {PROJECT['version']}\n"
    engine = run(BIN / "python", "-m", "serving.replica.vllm_serve", cwd=home)
    assert (engine.returncode, engine.stderr[:21]) == (1, "vLLM is not installed")
    assert "the engine is simulated" in sluice("init").stderr
    with ServeRun(yaml.safe_load((home / "app.yaml").read_text()), BIN, home) as served:
        served.wait_until_ready()
        assert served.app.chat().json["usage"]["completion_tokens"] == 4
        assert re.search(
            "chat-0-server-0-0 +ready", sluice("status", "--all", "-c", served.file).stdout
        )
        assert "chat answered on" in sluice("doctor", served.file, "--smoke").stdout

        assert "page.js" in served.app.request("GET", "/ui").text
        for file in (ROOT / "router/telemetry/static").glob("*.*s"):  # scripts and styles
            assert served.app.request("GET", f"/ui/{file.name}").text == file.read_text()
