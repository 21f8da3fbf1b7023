"""Checks that Sluice starts nearly as fast as an empty Serve app."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import serve_run
from benchmarks.relay.report import Finding, median_and_range
from benchmarks.relay.systems import shipped

MAX_RATIO = 1.5


def measure(rounds: int) -> Finding:
    """Start Sluice and the empty app in turn, and compare their median times."""
    empty = {"applications": [{"import_path": "benchmarks.relay.empty:app"}]}
    ours: list[float] = []
    theirs: list[float] = []
    for number in range(rounds):
        for times, document in [(ours, shipped()), (theirs, empty)][:: -1 if number % 2 else 1]:
            times.append(_seconds_to_health(document))
    ratio = statistics.median(ours) / statistics.median(theirs)
    text = (
        f"Start-up: {median_and_range(ours)} s "
        f"against an empty app's {median_and_range(theirs)} s, {ratio:.2f}x"
    )
    return Finding(text, ratio <= MAX_RATIO)


def _seconds_to_health(document: dict[str, Any]) -> float:
    """Return the seconds from `serve run` to the first answer from `/health`."""
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    began = time.monotonic()
    with serve_run(document, env={"HF_HOME": models}) as server:
        server.wait_for("/health")
        return time.monotonic() - began
