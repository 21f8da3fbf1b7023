"""The bill: costs, keys and GPU-hours, from one Router or several."""

import contextlib
import itertools
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from router.config.routing import Retention
from router.usage import database
from router.usage.billing import Selection
from router.usage.gpu_time import LONGEST_GAP
from router.usage.ledger import LedgerCaps
from router.usage.report import IDLE, UsageQuery
from tests.router.usage.ledgers import (
    DAY,
    KEEP_EVERY_ROW,
    kept_rows,
    on_disk,
    report,
    row,
    select,
    tariff,
    write,
)
from tests.router.usage.test_faults import locked

MARCH_1 = 1_709_251_200
HOUR = 3600
PRICED = {"chat": tariff(input=0.15, cachedInput=0.01875, output=0.6)}
# Each bills 300 requests of its own, and 100 that all of them bill.
ONE_OF_SEVERAL_ROUTERS = """
import os, sys, time
from pathlib import Path
from tests.router.usage.ledgers import Retention, UsageLedger, row, tariff, write

children = []
for number in range(1, 4):
    if child := os.fork():
        children.append(child)
        continue
    ledger = UsageLedger(Path(sys.argv[1]))
    ledger.configure(Retention(), ["search"], {"chat": tariff(input=1, output=2)})
    for step in range(20):
        ids = [*range(5 * step, 5 * step + 5), *(1000 * number + 15 * step + n for n in range(15))]
        write(ledger, [row(id=each, key=f"k{each % 3}") for each in ids])
    while ledger.stored < ledger.recorded:
        ledger.flush()
    os._exit(0)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""


class Clock:
    def __init__(self, now=MARCH_1):
        self.now = now

    def __call__(self):
        return self.now


def column(ledger, name, by, **asked):
    rows = report(ledger, by=by, **asked)["rows"]
    return {" ".join(each[field] for field in by.split(",")): each[name] for each in rows}


def test_a_row_keeps_the_cost_that_it_had_when_it_ended(open_ledger, path):
    ledger = open_ledger(tariffs=PRICED)
    used = {"input_tokens": 1000, "cached_tokens": 800, "output_tokens": 50}
    ledger.record(row(**used, key="ann", batch="b1", asked_for="smart"))
    ledger.configure(Retention(), [], {"chat": tariff({"output": 9}, input=2, output=8)})
    write(ledger, [row(**used), row(**used, model="unpriced")])
    assert select(
        path, "SELECT key, batch, asked_for, weighted_tokens, cost_nanos FROM requests"
    ) == [
        ("ann", "b1", "smart", 1050, 30_000 + 15_000 + 30_000),
        (None, None, None, 1450, 2_400_000),
        (None, None, None, 1050, 0),
    ]
    assert report(open_ledger())["total"]["cost"] == 0.002475


def test_an_absurd_count_from_an_endpoint_does_not_stop_the_ledger(open_ledger, path):
    ledger = open_ledger(tariffs={"chat": tariff({"input": 10**6}, input=10**6, output=0)})
    write(ledger, [row(input_tokens=10**15), row()])
    assert (ledger.problem, kept_rows(path)) == (None, 2)


def test_a_model_that_has_left_the_config_keeps_its_price_for_its_last_requests(open_ledger):
    ledger = open_ledger(tariffs=PRICED)
    ledger.configure(Retention(), [], {})
    write(ledger, [row()])
    assert report(ledger)["total"]["cost"] == 0.0000033


def test_a_true_record_takes_back_what_its_estimate_cost_at_the_price_of_then(open_ledger, path):
    write(open_ledger(tariffs=PRICED), [row(id=1, key="ann", provisional=True)])
    write(
        ledger := open_ledger(tariffs={"chat": tariff(input=1, output=1)}), [row(id=1, key="ann")]
    )
    assert column(ledger, "cost", "tenant,key") == {"search ann": 0.000013}


def test_usage_goes_by_month_and_by_key_and_outlasts_its_rows(open_ledger):
    ledger = open_ledger(["search", "ads"], {"maxRows": 1}, clock=Clock())
    days_and_keys = [(-1, "ann"), (0, "ann"), (1, "ann"), (1, "bo"), (2, None)]
    write(ledger, [row(ended=MARCH_1 + days * DAY, key=key) for days, key in days_and_keys])
    write(ledger, [row("ads", ended=MARCH_1, key="ann")])
    assert column(ledger, "requests", "month,tenant,key") == {
        "2024-02 search ann": 1,
        "2024-03 ads ann": 1,
        "2024-03 search ": 1,
        "2024-03 search ann": 2,
        "2024-03 search bo": 1,
    }
    by_key = report(ledger, by="key", since="2024-03-02")
    assert [(each["tenant"], each["key"]) for each in by_key["rows"]] == [
        ("search", key) for key in ("", "ann", "bo")
    ]
    assert report(ledger, by="key")["days"] == report(ledger)["days"]
    assert column(ledger, "requests", "day,key", on="2024-03", tenant="search") == {
        "2024-03-01 ann": 1,
        "2024-03-02 ann": 1,
        "2024-03-02 bo": 1,
        "2024-03-03 ": 1,
    }
    assert column(ledger, "requests", "tenant", key="ann") == {"ads": 1, "search": 3}
    assert ledger.last_uses("ads") == {("ads", "ann"): MARCH_1}
    assert ledger.last_uses()["search", "ann"] == MARCH_1 + DAY


def test_a_bill_has_the_rows_that_are_not_yet_written(open_ledger, path):
    ledger = open_ledger(tariffs=PRICED)
    write(ledger, [row(id=1, key="ann", provisional=True), row(key="bo")])
    with locked(path):
        write(ledger, [row(id=1, key="ann", output_tokens=7), row(key="cy"), row("ads")])
        during = report(ledger, by="key", tenant="search")
    assert [each["outputTokens"] for each in during["rows"]] == [7, 3, 3]
    assert report(ledger, by="key", tenant="search") == during


def test_a_cost_too_large_for_an_integer_still_gives_a_bill(open_ledger):
    ledger = open_ledger(tariffs={"chat": tariff(input=10**6, output=0)})
    write(ledger, [row(ago=n % 2 * DAY, input_tokens=10**6) for n in range(10_000)])
    assert report(ledger)["total"]["cost"] == 10**10


def test_a_report_of_too_many_rows_is_refused(open_ledger, monkeypatch):
    monkeypatch.setattr("router.usage.report.MAX_ROWS", 2)
    write(ledger := open_ledger(), [row(key=key) for key in "abc"])
    assert len(report(ledger)["rows"]) == 1
    with pytest.raises(ValueError, match="has over 2 rows"):
        report(ledger, by="key")


def test_rows_are_written_while_a_report_is_made(open_ledger, path):
    class Interrupted(UsageQuery):
        def report(self, *arguments):
            with ThreadPoolExecutor() as other_thread:
                other_thread.submit(write, ledger, [row()]).result()
            return super().report(*arguments)

    write(ledger := open_ledger(), [row()])
    assert b'"requests":1,' in bytes(ledger.report(Interrupted.parse({}))["total"])
    assert kept_rows(path) == 2


def test_a_lock_is_no_problem_while_other_routers_get_their_writes_done(
    open_ledger, path, monkeypatch
):
    write(ledger := open_ledger(), [row()])
    other = sqlite3.connect(path)
    other.execute("BEGIN IMMEDIATE")
    data_version, looks = database.data_version, itertools.count()

    def look_as_the_other_commits(db):
        if next(looks) == 1:  # the wait for the lock has just run out
            other.execute("INSERT INTO listed VALUES ('ads')")
            other.commit()
        return data_version(db)

    monkeypatch.setattr(database, "data_version", look_as_the_other_commits)
    with contextlib.closing(other):
        write(ledger, [row()])
    assert (ledger.problem, kept_rows(path)) == (None, 2)


def test_callers_with_no_key_are_counted_by_tenant(open_ledger):
    ledger = open_ledger()
    old = row("old", ago=100)
    write(ledger, [old, row(), row(), row("ads", key="ann"), row("ray", in_cluster=True)])
    assert ledger.keyless_callers(old.ended + 1) == {"search": 2}


def hold(ledger, clock, hours, **gpus):
    ledger.hold_gpus(gpus)
    clock.now += hours * HOUR
    ledger.flush()


def test_a_models_gpu_hours_are_shared_out_by_weighted_tokens(open_ledger):
    clock = Clock(MARCH_1 + 22 * HOUR)
    tariffs = {"chat": tariff({"output": 10}), "free": tariff({"input": 0, "output": 0})}
    ledger = open_ledger(["search", "ads"], tariffs=tariffs, clock=clock)
    write(ledger, [row(ended=clock.now, key="ann"), row("ads", ended=clock.now, model="free")])
    write(ledger, [row("ads", ended=clock.now, input_tokens=20, output_tokens=10)])
    hold(ledger, clock, 1, chat=2, spare=0.5, free=1)
    hold(ledger, clock, 2, chat=4)
    assert column(ledger, "gpuHours", "model") == {"chat": 10, "free": 1, "spare": 0.5}
    assert column(ledger, "gpuHours", "tenant,key") == {
        f"{IDLE} ": 0.5,
        "ads ": 7.5 + 1,
        "search ann": 2.5,
    }
    assert column(ledger, "gpuHours", "day,tenant", model="chat") == {
        "2024-03-01 ads": 4.5,
        "2024-03-01 search": 1.5,
        f"2024-03-02 {IDLE}": 4,
    }
    own = report(ledger, tenant="search", by="tenant,model")
    assert own["total"]["gpuHours"] == 2.5
    assert not any(name in str(own) for name in ("ads", IDLE, "spare"))


def test_gpu_time_counts_once_however_many_routers_see_it(open_ledger):
    clock = Clock()
    first, second = open_ledger(clock=clock), open_ledger(clock=clock)
    hold(first, clock, 1, chat=2)
    hold(first, clock, 1, chat=2)
    hold(second, clock, 1, chat=2)
    hold(first, clock, 1, chat=2)
    second.flush()
    assert report(first)["total"]["gpuHours"] == 2 * 4


@pytest.mark.parametrize(("gap", "counted"), [(36, 0.01), (LONGEST_GAP + 1, 0)])
def test_gpu_time_runs_on_through_a_short_restart_only(open_ledger, gap, counted):
    clock = Clock()
    hold(open_ledger(clock=clock), clock, 1, chat=1)
    clock.now += gap
    hold(ledger := open_ledger(clock=clock), clock, 1, chat=1)
    assert report(ledger)["total"]["gpuHours"] == 2 + counted


def test_a_new_router_reads_only_the_latest_rows_and_knows_how_far_back_they_go(open_ledger):
    ledger = open_ledger(clock=Clock(), caps=LedgerCaps(recent_rows=3))
    write(ledger, [row(id=ago, ended=MARCH_1 - ago) for ago in (50, 40, 30, 20, 10)])
    extract = ledger.extract(Selection(), with_recent=True)
    assert (set(extract.recent), extract.recent_seconds) == ({10, 20, 30}, 30)


@pytest.mark.slow
def test_routers_that_start_and_write_together_bill_each_request_once(path, open_ledger):
    command = [sys.executable, "-c", ONE_OF_SEVERAL_ROUTERS, path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    assert (kept_rows(path), on_disk(path).cost_nanos) == (1000, 1000 * 16_000)
    assert sum(column(open_ledger(), "requests", "key").values()) == 1000


def test_routers_that_share_a_corrupt_file_save_its_totals_once(path, open_ledger):
    clock = Clock()
    options = {"retention": KEEP_EVERY_ROW, "tariffs": PRICED, "clock": clock}
    first = open_ledger(**options)
    write(first, [row(ended=MARCH_1, key=key) for key in ("ann", None)])
    hold(first, clock, 1, chat=2)
    before = report(first, by="key"), first.last_uses()
    first.close()
    ((page,),) = select(path, "SELECT rootpage FROM sqlite_master WHERE name = 'requests'")
    with contextlib.closing(sqlite3.connect(path)) as db:
        (size,) = db.execute("PRAGMA page_size").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    routers = [open_ledger(**options) for _ in range(2)]
    routers[1].configure(None, [])  # so that it opens the file, and does no upkeep
    routers[1].flush()
    for ledger in routers:
        assert (report(ledger, by="key"), ledger.last_uses()) == before
        assert not ledger.is_whole
    assert len(list(path.parent.glob("*.corrupt-*[0-9]"))) == 1
