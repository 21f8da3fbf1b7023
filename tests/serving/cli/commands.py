"""Runs `sluice` commands in this process, and fakes what they see of the machine."""

import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

from typer.testing import CliRunner

from serving.cli.main import app

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "configs/app.yaml"


def sluice(*argv, stdin=None):
    return CliRunner().invoke(app, [str(word) for word in argv], stdin, catch_exceptions=False)


def sluice_on_pipe(command, data, *options):
    """Run a command whose file is a pipe, which can be read only once."""
    out, into = os.pipe()
    with os.fdopen(out, "rb"):
        with os.fdopen(into, "wb") as pipe:
            pipe.write(data)
        return sluice(command, f"/dev/fd/{out}", *options)


def fake_machine(monkeypatch, platform="linux", vllm=True):
    """Set the platform, and whether vLLM is installed."""
    monkeypatch.setattr(sys, "path", [*sys.path])  # each command adds its folder
    monkeypatch.setattr(sys, "platform", platform)
    installed = SimpleNamespace(__spec__=ModuleSpec("vllm", loader=None))
    monkeypatch.setitem(sys.modules, "vllm", installed if vllm else None)
