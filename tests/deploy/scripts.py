"""Runs a script of deploy/aws with shell functions in place of every program that it calls."""

import shutil
import subprocess
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "deploy/aws"


def run_script(name, argument, stand_ins, env):
    """Return the script's status and output."""
    done = subprocess.run(
        [shutil.which("bash"), "-c", f'{stand_ins}\n. "$0" "$1"', SCRIPTS / name, argument],
        env=env | {"PATH": "/nowhere"},  # so that nothing real can run
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=30,
    )
    return done.returncode, done.stdout
