"""A short fault run, with each of the quick faults once. `fleet/` has the slow ones."""

from tests.e2e.harness import run

FAULTS = [
    "kill an engine",
    "kill a replica actor",
    "kill a gateway",
    "kill the Router",
    "kill the Fleet",
    "kill Batches",
    "kill the keeper",
    "freeze an engine, and thaw it",
    "garble an engine's metrics",
    "cut streams mid-chunk",
]


def test_the_engines_records_agree_with_every_request_and_nothing_leaks():
    size = ["--faults", len(FAULTS), "--requests", 500, "--rate", 20]
    argv = ["python", "-m", "benchmarks.endurance", "faults", *size, "--only", *FAULTS]
    done = run(*argv, timeout=540)
    assert done.returncode == 0, done.stdout + done.stderr[-8000:]
    assert all(fault[1:] in done.stdout for fault in FAULTS)
