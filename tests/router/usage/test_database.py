"""Users keep their files, so every release must read every earlier format."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest

from router.usage import database
from router.usage.billing import Totals, UsageRow
from router.usage.database import reading
from tests.router.usage.ledgers import (
    KEEP_EVERY_ROW,
    on_disk,
    report,
    row,
    select,
    spent_since,
    tariff,
    write,
)
from tests.stored import STORED

WEIGHTED = {"chat": tariff({"output": 4}, input=1, output=2), "it's big": tariff({"input": 3})}
# Upgrades copy 0 and is killed at its first statement, then copy 1 at its second, and so on.
KILLED_AT_EACH_STATEMENT = """
import itertools, os, shutil, signal, sqlite3, sys
from pathlib import Path
from router.usage.database import open_for_writing

old, connect = Path(sys.argv[1]), sqlite3.connect

def connect_to_die(*args, **options):
    db = connect(*args, **options)
    db.execute("PRAGMA cache_size = 1")  # so that changes reach the disk before their commit
    db.set_trace_callback(lambda _: next(run) == last and os.kill(os.getpid(), signal.SIGKILL))
    return db

for last in itertools.count():
    copy = shutil.copy(old, old.with_name(f"copy-{last}.db"))
    if not os.fork():
        run, sqlite3.connect = itertools.count(), connect_to_die
        open_for_writing(copy, 1, {})
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def restore(path, sample):
    path.parent.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript((STORED / sample).read_text(encoding="utf-8"))


def format_1_part(path):
    """Return all that a file holds in the columns of format 1."""
    widths = {"requests": 23, "days": 14, "listed": 1}
    return {t: [r[:n] for r in select(path, f"SELECT * FROM main.{t}")] for t, n in widths.items()}


def version(path):
    return select(path, "PRAGMA user_version")[0][0]


def test_a_file_of_version_1_is_read_and_added_to(open_ledger, path):
    restore(path, "usage-1.sql")
    with reading(path) as db:
        assert list(database.read_rows(db, 0, 2e9)) == [
            UsageRow(
                *(1709316946.5, "search", "chat", "batch", "completed", 310, 256, 42, False, 17),
                *(0.25, 0.5, 2.0, "abc", None, 310, 64, 1, None, True, True, False),
            )
        ]
    assert (on_disk(path).weighted_tokens, version(path)) == (980, 1)
    ledger = open_ledger()
    assert spent_since(ledger, date(2024, 3, 1)) == {
        ("search", "batch", "chat"): Totals(10, 4, 3, 2, 1, 5, 900, 256, 80, 17, 980)
    }
    write(ledger, [row()])
    assert (ledger.problem, on_disk(path).input_tokens) == (None, 910)


def test_an_upgrade_keeps_every_row_and_weighs_the_past_once_and_for_all(open_ledger, path):
    restore(path, "usage-1-in-use.sql")
    before = format_1_part(path)
    ledger = open_ledger(retention=KEEP_EVERY_ROW, tariffs=WEIGHTED)
    ledger.flush()
    assert (ledger.problem, version(path), format_1_part(path)) == (None, 2, before)
    models = report(open_ledger(tariffs={"chat": tariff({"output": 100})}))["models"]
    chat, big = models["chat"], models["it's big"]
    assert chat["weightedTokens"] == chat["inputTokens"] + 4 * chat["outputTokens"]
    assert big["weightedTokens"] == 3 * big["inputTokens"] + big["outputTokens"]
    assert (chat["cost"], chat["requests"] + big["requests"]) == (0, 15)


def test_the_router_that_a_deploy_replaces_goes_on_billing_after_the_upgrade(open_ledger, path):
    restore(path, "usage-1-in-use.sql")
    with contextlib.closing(sqlite3.connect(path)) as old_router:
        old_router.execute("SELECT * FROM days").fetchall()
        ledger = open_ledger(retention=KEEP_EVERY_ROW, tariffs=WEIGHTED)
        write(ledger, [row(key="ann")])
        before = on_disk(path)
        old_router.executescript((STORED / "usage-1-next-write.sql").read_text())
    write(ledger, [row(key="ann")])
    added = on_disk(path) - before
    assert (ledger.problem, added.requests, added.input_tokens) == (None, 2, 700 + 10)
    assert added.weighted_tokens == 700 + 4 * 30 + 10 + 4 * 3


@pytest.mark.slow
def test_an_upgrade_that_is_killed_at_any_point_loses_nothing(tmp_path):
    restore(old := tmp_path / "old.db", "usage-1-in-use.sql")
    command = [sys.executable, "-c", KILLED_AT_EACH_STATEMENT, shutil.copy(old, tmp_path / "a.db")]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    copies = list(tmp_path.glob("copy-*.db"))
    assert len(copies) > 15 and {version(copy) for copy in copies} == {1, 2}
    for copy in copies:
        database.open_for_writing(copy, 1, {}).close()
        assert (version(copy), select(copy, "PRAGMA integrity_check")) == (2, [("ok",)])
        assert (format_1_part(copy), on_disk(copy)) == (format_1_part(old), on_disk(old))


def test_a_file_that_cannot_be_upgraded_yet_still_gives_budgets_their_past(open_ledger, path):
    restore(path, "usage-1-in-use.sql")
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        ledger = open_ledger(retention=KEEP_EVERY_ROW, tariffs=WEIGHTED)
        meanwhile = report(ledger, by="key")
        assert "locked" in ledger.problem
    assert (report(ledger, by="key"), version(path)) == (meanwhile, 2)


def test_a_file_of_version_2_is_read_and_added_to(open_ledger, path):
    restore(path, "usage-2.sql")
    ledger = open_ledger(retention=KEEP_EVERY_ROW, tariffs=WEIGHTED)
    write(ledger, [row(key="ann", ended=1709316950.0)])
    (line,) = report(ledger, by="month,key")["rows"]
    assert line == line | {"month": "2024-03", "key": "ann", "cost": 0.000282, "gpuHours": 0.5}
    assert ledger.last_uses() == {("search", "ann"): 1709316950.0}
