"""Helpers that run `sluice import`, and that build Kubernetes resources for it to read."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml
from typer.testing import CliRunner

from serving.cli.main import app
from serving.config.file import parse_args

SERVED = ("--model", "base", "--endpoint", "http://127.0.0.1:9001")


@dataclass
class Imported:
    """The result of an import: the application's `args`, and the notes."""

    args: dict
    notes: list

    @property
    def model(self):
        return self.args["models"][0]

    @property
    def role(self):
        return self.model["roles"][0]

    @property
    def aliases(self):
        aliases = parse_args(self.args).aliases
        return {alias.name: {t.model: t.weight for t in alias.targets} for alias in aliases}

    def noted(self, path, words=""):
        """Return whether a note on a path that ends with `path` has `words` in its reason."""
        return any(note["path"].endswith(path) and words in note["reason"] for note in self.notes)


def invoke(*given):
    """Run `sluice import`. Each dict is a document, all in one file; the rest are arguments."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "given.yaml"
        file.write_text(yaml.safe_dump_all([each for each in given if isinstance(each, dict)]))
        words = [str(each) for each in given if not isinstance(each, dict)]
        files = [str(file)] if len(words) < len(given) else []
        return CliRunner().invoke(app, ["import", *files, *words], catch_exceptions=False)


def imported(*given):
    """Run an import that must succeed."""
    done = invoke(*given, "--json")
    assert done.exit_code == 0, done.stderr
    result = json.loads(done.stdout)
    return Imported(result["config"]["applications"][0]["args"], result["notes"])


def refusal(*given):
    """Run an import that must fail, and return its error output."""
    done = invoke(*given)
    assert (done.exit_code, done.stdout) == (1, "")
    return done.stderr


def resource(kind, name, **spec):
    return {"apiVersion": "example/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def pod(*containers, **spec):
    return {"spec": {"containers": list(containers), **spec}}


def vllm(*command, **fields):
    """Return a container of vLLM's image."""
    return {"name": "engine", "image": "vllm-openai", "command": list(command), **fields}


def shell(script, **fields):
    return vllm("bash", "-ec", args=[script], **fields)


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def model_serving(*roles, name="chat", **spec):
    """Return a ModelServing. A container may be given in place of a role."""
    roles = [
        r if "entryTemplate" in r else {"name": "server", "entryTemplate": pod(r)} for r in roles
    ]
    return resource(
        "ModelServing", name, template={"roles": roles} | spec.pop("template", {}), **spec
    )
