import subprocess
import sys
from pathlib import Path

from tests.floods import FLOODS


def test_each_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", "tests.floods", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n")) == (0, len(FLOODS)), done.stdout + done.stderr
