"""Sluice's middleware, for a vLLM in a Python environment that does not have Sluice.

Every engine has this folder on its `PYTHONPATH`. Sluice's whole environment there would hide the
engine's own packages, so the two files, which need only Starlette, are loaded by their paths.
"""

import importlib.util
from pathlib import Path
from types import ModuleType


def _load(name: str) -> ModuleType:
    path = Path(__file__).parent.with_name(f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"sluice_{name}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


Guard = _load("guard").Guard
Mends = _load("mends").Mends
