"""The JSON Schema and the reference that are generated from the config's models."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from serving.cli.main import app
from serving.config.schema import generated_docs

ROOT = Path(__file__).parents[3]
SCHEMA = json.loads((ROOT / "docs/config.schema.json").read_text())


def errors(document):
    return [e.message for e in jsonschema.Draft202012Validator(SCHEMA).iter_errors(document)]


def with_args(**args):
    args = {"models": [{"name": "m", "model": "org/m"}], **args}
    return {"applications": [{"import_path": "serving.app:build", "args": args}]}


@pytest.mark.slow
def test_the_published_schema_and_reference_are_up_to_date():
    for path, text in generated_docs(ROOT / "docs").items():
        assert path.read_text() == text, "run `make docs`"
    assert json.loads(CliRunner().invoke(app, ["schema"]).stdout) == SCHEMA
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_every_example_passes(path):
    assert errors(yaml.safe_load(path.read_text())) == []


def test_the_schema_accepts_each_spelling_of_a_value():
    control = {"maxRequests": "1k", "maxBytes": 500, "defaultRequestTTL": 1.5, "maxPause": "none"}
    model = {"name": 7, "roles": [{"command": ["x", 1], "env": {"A": 1, "B": {"fromEnv": "C"}}}]}
    assert errors(with_args(flowControl=control, models=[model])) == []
    assert errors({"applications": [{"import_path": "other:app", "args": {"x": 1}}]}) == []


@pytest.mark.parametrize(
    "control",
    [
        {"maxRequest": 5},
        {"unlistedBands": "nearest"},
        {"saturationController": {"pluginRef": "none", "parameters": {"maxConcurrency": 1}}},
    ],
)
def test_the_schema_rejects_a_mistake(control):
    assert errors(with_args(flowControl=control))
