"""Huge inputs are rejected before they cost much. `floods` tries each in a capped process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.floods import FLOODS


@pytest.mark.slow
def test_each_flood_is_rejected_under_a_cap_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", "tests.floods", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n")) == (0, len(FLOODS)), done.stdout + done.stderr
