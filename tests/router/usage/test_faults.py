"""The ledger through a killed process, and a disk or a file that fails."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from router.usage.billing import Selection, sum_by
from router.usage.database import LedgerError
from router.usage.ledger import LedgerCaps
from tests.router.usage.ledgers import DAY, KEEP_EVERY_ROW, kept_rows, on_disk, row, select, write

BUSY_ROUTER = """
import os, sys, time
from pathlib import Path
from router.usage.ledger import UsageLedger
from router.usage.billing import UsageRow
from router.config.routing import Retention

ledger = UsageLedger(Path(sys.argv[1]))
ledger.configure(Retention(), [])
ledger.flush()
ledger.start()
while True:
    for _ in range(20):
        ledger.record(UsageRow(time.time(), "search", "chat", input_tokens=7))
    os.write(1, b".")
    time.sleep(0.005)
"""


@pytest.fixture
def connections(monkeypatch):
    """Every SQLite connection that is opened during the test, in order."""
    opened = []
    connect = sqlite3.connect

    def connect_and_keep(*args, **options):
        opened.append(connect(*args, **options))
        return opened[-1]

    monkeypatch.setattr(sqlite3, "connect", connect_and_keep)
    return opened


def metric(ledger, name):
    samples = (sample for family in ledger.collect() for sample in family.samples)
    return next(s.value for s in samples if s.name == f"sluice_usage_ledger_{name}")


def requests(ledger):
    return sum_by(ledger.daily_totals(Selection()), ())[()].requests


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full_disk(db):
    """Make a connection fail as on a full disk, through SQLite's own limit on the file's size."""
    db.execute("PRAGMA max_page_count = 1")
    yield
    db.execute("PRAGMA max_page_count = 1000000")


@pytest.mark.slow
def test_a_sigkill_loses_at_most_the_last_second_and_corrupts_nothing(path, open_ledger):
    command = [sys.executable, "-c", BUSY_ROUTER, path]
    root = Path(__file__).parents[3]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as child:
        try:
            assert len(child.stdout.read(300)) == 300
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    assert select(path, "PRAGMA integrity_check") == [("ok",)]
    kept = kept_rows(path)
    # A second is counted as 190 of the child's steps, since a busy machine stretches real time.
    assert kept >= 20 * (300 - 190)
    assert on_disk(path).input_tokens == 7 * kept
    write(open_ledger(), [row()])
    assert on_disk(path).requests == kept + 1


@pytest.mark.parametrize("cause", ["disk is full", "is locked"])
def test_an_outage_is_reported_once_and_loses_nothing(
    open_ledger, path, connections, caplog, cause
):
    caplog.set_level("INFO", "sluice")
    write(ledger := open_ledger(), [row()])
    with full_disk(connections[-1]) if "full" in cause else locked(path):
        write(ledger, [row()] * 500)
        write(ledger, [row()] * 500)
        assert cause in ledger.status()["problem"]
        assert (metric(ledger, "failing"), metric(ledger, "unwritten")) == (1, 1000)
        assert (requests(ledger), on_disk(path).requests) == (1001, 1)
        assert (ledger.recorded, ledger.stored) == (1001, 1)
    ledger.flush()
    assert ledger.stored == 1001
    assert (ledger.problem, metric(ledger, "failing"), metric(ledger, "unwritten")) == (None, 0, 0)
    assert (kept_rows(path), on_disk(path).input_tokens) == (1001, 10_010)
    failed, recovered = caplog.messages
    assert cause in failed and "written again" in recovered


def test_each_commit_waits_for_the_disk(open_ledger, connections):
    write(open_ledger(), [row()])
    assert connections[-1].execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "read-only", "read-only-file"])
def test_a_real_folder_that_is_unwritable_from_the_start_loses_nothing(tmp_path, fault):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    probe = [*private_mounts, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, check=False).returncode:
        pytest.skip("this system does not let a test mount a small file system of its own")
    script = [sys.executable, "-m", "tests.router.usage.unwritable", tmp_path, fault]
    subprocess.run([*private_mounts, *script], cwd=Path(__file__).parents[3], check=True)


def test_a_long_outage_drops_rows_but_bills_them_all(open_ledger, path):
    ledger = open_ledger(caps=LedgerCaps(waiting_rows=50))
    ledger.flush()
    with locked(path):
        for _ in range(4):
            write(ledger, [row()] * 50)
    ledger.flush()
    assert (kept_rows(path), on_disk(path).input_tokens) == (50, 2000)
    assert metric(ledger, "dropped_rows_total") == 150


def test_a_disk_that_hangs_holds_up_no_request_and_fills_no_memory(open_ledger, monkeypatch):
    hanging, released = threading.Event(), threading.Event()

    def hang(*args, **options):
        hanging.set()
        released.wait()
        raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr(sqlite3, "connect", hang)
    ledger = open_ledger(caps=LedgerCaps(waiting_rows=50))
    ledger.start()
    try:
        assert hanging.wait(20)
        for _ in range(80):
            ledger.record(row())
        assert "does not answer" in ledger.status()["problem"]
        assert (metric(ledger, "unwritten"), metric(ledger, "lost_requests_total")) == (50, 30)
    finally:
        released.set()
        ledger.close()


def test_a_folder_that_cannot_be_made_is_tried_again(open_ledger, path):
    path.parent.write_text("a file in its way")
    write(ledger := open_ledger(), [row()])
    assert "File exists" in ledger.problem
    assert requests(ledger) == 1
    path.parent.unlink()
    ledger.flush()
    assert (ledger.problem, kept_rows(path)) == (None, 1)


def test_a_file_that_is_deleted_is_begun_again(open_ledger, path):
    write(ledger := open_ledger(), [row("before")])
    path.unlink()
    write(ledger, [row("after")])
    assert (ledger.problem, list(on_disk(path, "tenant"))) == (None, [("after",)])


def test_a_file_of_garbage_is_set_aside_and_serving_is_recorded(open_ledger, path, caplog):
    path.parent.mkdir()
    path.write_bytes(garbage := b"not a database" * 500)
    write(ledger := open_ledger(), [row()])
    (aside,) = ledger.status()["corruptFiles"]
    assert Path(aside).read_bytes() == garbage
    assert (ledger.problem, kept_rows(path), metric(ledger, "corrupt_files_total")) == (None, 1, 1)
    assert "is corrupt" in caplog.text


@pytest.mark.parametrize("damage", ["a page of totals", "the end"])
def test_the_totals_of_a_damaged_file_are_carried_over(open_ledger, path, damage):
    first = open_ledger(retention=KEEP_EVERY_ROW)
    write(first, [row(ago=days * DAY) for days in range(999, -1, -1)])
    first.close()
    data = path.read_bytes()
    if damage == "the end":
        os.truncate(path, len(data) - 8192)
    else:
        day = time.strftime("%F", time.gmtime(time.time() - 500 * DAY))
        page = data.rindex(f"{day}search".encode()) // 4096 * 4096
        path.write_bytes(data[:page] + b"\xff" * 4096 + data[page + 4096 :])
    (ledger := open_ledger()).record(row())
    assert requests(ledger) > 850 if damage == "a page of totals" else requests(ledger) == 1001
    ledger.flush()
    assert select(path, "PRAGMA integrity_check") == [("ok",)]
    assert len(ledger.status()["corruptFiles"]) == 1
    assert max(on_disk(path, "day").items())[1].requests == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [("user_version = 3", "format version 3"), ("application_id = 5", "not a usage ledger")],
)
def test_a_file_that_is_newer_or_foreign_is_left_untouched(open_ledger, path, change, cause):
    write(first := open_ledger(), [row()])
    first.close()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA {change}")
    before = path.read_bytes()
    write(ledger := open_ledger(), [row(), row()])
    assert cause in ledger.problem
    with pytest.raises(LedgerError, match=cause):
        ledger.daily_totals(Selection())
    assert path.read_bytes() == before
    path.rename(path.with_name("elsewhere.db"))
    ledger.flush()
    assert (ledger.problem, on_disk(path).requests) == (None, 2)
