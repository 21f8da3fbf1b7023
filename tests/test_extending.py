"""Follows docs/extending.md. tests/e2e/fleet has its plugin on a real cluster."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from serving.cli.main import app
from serving.config.file import read_app
from tests.serving.plugins.launches import launches

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_page_shows_the_examples_as_they_are():
    policy, _, plugin = blocks("python")
    assert policy == (ROOT / "examples/shortest_first.py").read_text()
    assert plugin == (ROOT / "examples/tracing_plugin.py").read_text()
    flow_control, plugins = map(yaml.safe_load, blocks("yaml"))
    assert flow_control.items() <= read_app(ROOT / "configs/own-policy.yaml").args.items()
    assert plugins.items() <= read_app(ROOT / "configs/own-plugin.yaml").args["models"][0].items()


def test_the_policy_keeps_its_contract_and_has_the_effect_that_the_page_gives(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(blocks("python")[1])
    (command,) = blocks("sh")
    printed = CliRunner().invoke(app, [*shlex.split(command)[1:], "--json"]).stdout
    medians = [each["total"]["ttftP50"] for each in json.loads(printed)["configs"].values()]
    assert medians == pytest.approx([0.1, 0.7], abs=0.05)


def test_the_plugin_reaches_the_launch():
    (model,) = read_app(ROOT / "configs/own-plugin.yaml").args["models"]
    (launch,) = launches(**model).values()
    assert launch.labels["team"] == "search"
    assert launch.env["OTEL_SERVICE_NAME"] == "search/chat-0-server-0-0"
