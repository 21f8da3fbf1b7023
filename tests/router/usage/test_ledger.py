"""What the ledger keeps, what it drops, and that it bills each request once."""

import random
import time
from datetime import timedelta

import pytest

from router.usage import database
from router.usage.billing import OTHERS, Selection, Totals, UsageRow, sum_by
from router.usage.database import day_of, reading
from router.usage.ledger import LedgerCaps
from tests.router.usage.ledgers import (
    DAY,
    KEEP_EVERY_ROW,
    kept_rows,
    on_disk,
    row,
    select,
    spent_since,
    write,
)


def test_a_row_comes_back_as_it_went_in(open_ledger, path):
    full = UsageRow(
        *(1e10 + 0.25, 'O\'Neil "研究" \\ ;--', "chat", "batch", "cancelled", 10, 4, 3, True, 7),
        *(0.5, 0.75, 2.0, "id-1", "support", 11, 64, 2, 1.5, True, True, True),
    )
    write(open_ledger(), [full, bare := UsageRow(1e10, "007", "1e3")])
    with reading(path) as db:
        assert list(database.read_rows(db, 0, 2e10)) == [full, bare]
    assert path.stat().st_mode & 0o777 == 0o600


def test_totals_count_each_outcome_and_keep_redone_work_apart(open_ledger, path):
    outcomes = ["completed", "cancelled", "invalid", "engine-error", "rejected-saturated"]
    rows = [row(outcome=each, estimated=each == "cancelled") for each in outcomes]
    write(open_ledger(), [*rows, row(cached_tokens=8, redone_tokens=50)])
    assert on_disk(path) == Totals(6, 2, 1, 2, 1, 1, 60, 8, 18, 50, 78)


def test_a_new_ledger_knows_what_was_spent_since_a_day(open_ledger):
    midnight = time.time() // DAY * DAY
    rows = [
        row(ended=midnight - 0.001),
        row(ended=midnight, cached_tokens=4),
        row(ended=midnight + 1),
        row(ended=midnight + 1, objective="batch", model="big"),
    ]
    write(open_ledger(), rows)
    later = open_ledger()
    today = day_of(midnight)
    spent = spent_since(later, today)
    assert {
        key: (t.input_tokens, t.cached_tokens, t.output_tokens) for key, t in spent.items()
    } == {
        ("search", "", "chat"): (20, 4, 6),
        ("search", "batch", "big"): (10, 0, 3),
    }
    assert spent_since(later, today - timedelta(1))["search", "", "chat"].input_tokens == 30


def test_a_query_has_the_request_that_has_just_ended(open_ledger):
    ledger = open_ledger()
    ledger.record(row())
    ledger.record(row("other"))
    assert [key.tenant for key, _ in ledger.daily_totals(Selection(tenant="search"))] == ["search"]


def test_the_thread_writes_by_itself_and_once_more_as_it_closes(open_ledger, path):
    ledger = open_ledger()
    ledger.flush()
    ledger.start()
    ledger.record(row())
    deadline = time.monotonic() + 20
    while not kept_rows(path):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    ledger.record(row())
    ledger.close()
    assert kept_rows(path) == 2


def test_two_routers_of_a_redeploy_add_up(open_ledger, path):
    old, new = open_ledger(), open_ledger()
    for ledger in (old, new, old):
        write(ledger, [row()])
    assert (kept_rows(path), on_disk(path).input_tokens) == (3, 30)


def test_rows_are_dropped_by_age_and_by_count_and_their_totals_stay(open_ledger, path):
    write(
        open_ledger(retention={"keepDays": 2}),
        [row(ago=days * DAY + 60) for days in (40, 3, 2, 1, 0)],
    )
    assert (kept_rows(path), len(on_disk(path, "day"))) == (2, 5)
    write(open_ledger(retention={"maxRows": 3}), [row(request_id=str(n)) for n in range(10)])
    assert select(path, "SELECT request_id FROM requests") == [("7",), ("8",), ("9",)]
    assert on_disk(path).input_tokens == 150


def test_a_retention_of_none_keeps_every_row(open_ledger, path):
    write(open_ledger(retention=KEEP_EVERY_ROW), [row(ago=900 * DAY), row()])
    assert kept_rows(path) == 2


def test_a_lower_limit_shrinks_the_file_of_an_idle_app(open_ledger, path):
    write(open_ledger(), [row()] * 25_000)
    before = path.stat().st_size
    ledger = open_ledger(retention={"maxRows": 10})
    for _ in range(3):
        ledger.flush()
    assert kept_rows(path) == 10
    assert path.stat().st_size < before / 10


def test_the_size_is_bounded_when_every_request_has_a_new_tenant(open_ledger, path):
    caps = LedgerCaps(unlisted_tenants_per_day=100, unlisted_totals=300)
    ledger = open_ledger(retention={"maxRows": 500}, caps=caps, upkeep_interval=0)
    draw = random.Random(1)
    sizes = []
    expected = Totals()
    noon = time.time() // DAY * DAY + DAY / 2
    for ago in range(20, 0, -1):
        names = [*(f"{ago:02}-{n:03}" for n in range(500)), "search"]
        rows = [row(n, ended=noon - ago * DAY, output_tokens=draw.randrange(99)) for n in names]
        write(ledger, rows)
        sizes.append(path.stat().st_size)
        for each in rows:
            expected.add_request(each)
    tenants = on_disk(path, "tenant")
    assert on_disk(path) == expected
    assert (len(tenants), tenants["search",].requests) == (302, 20)
    assert tenants[OTHERS,].requests == 20 * 500 - 300
    assert {totals.requests for totals in on_disk(path, "day").values()} == {501}
    assert sizes[-1] <= sizes[5] * 1.1


def test_a_tenant_that_was_ever_listed_keeps_its_name(open_ledger, path):
    write(open_ledger(listed=["left"]), [row(n, ago=DAY) for n in ("left", "joined", "passing")])
    open_ledger(listed=["joined"], caps=LedgerCaps(unlisted_totals=0)).flush()
    assert list(on_disk(path, "tenant")) == [(OTHERS,), ("joined",), ("left",)]


def test_the_daily_cap_on_unlisted_tenants_holds_across_a_restart(open_ledger):
    now = time.time()
    options = {"clock": lambda: now, "caps": LedgerCaps(unlisted_tenants_per_day=2)}
    write(open_ledger(**options), [row("a", ended=now), row("b", ended=now)])
    ledger = open_ledger(**options)
    ledger.flush()
    write(ledger, [row("c", ended=now), row("a", ended=now)])
    totals = sum_by(ledger.daily_totals(Selection()), ["tenant"])
    assert {key: each.requests for (key,), each in totals.items()} == {OTHERS: 1, "a": 2, "b": 1}


def test_a_record_that_is_offered_to_the_next_router_too_is_billed_once(open_ledger, path):
    write(open_ledger(), [again := row(id=7, request_id="same")])
    (ledger := open_ledger()).flush()
    write(ledger, [again, row(id=8, request_id="same", ended=again.ended)])
    assert on_disk(path).requests == kept_rows(path) == 2


@pytest.mark.parametrize("first", ["old", "new"])
def test_a_record_is_billed_once_even_if_both_routers_have_the_file_open(open_ledger, path, first):
    """In a redeploy, the old Router's last write may come after the new one has started."""
    ledgers = {"old": open_ledger(), "new": open_ledger()}
    for ledger in ledgers.values():
        write(ledger, [row()])
    again = row(id=7)
    for ledger in ledgers.pop(first), *ledgers.values():
        write(ledger, [again])
    assert on_disk(path).requests == kept_rows(path) == 3


def test_a_record_is_billed_once_even_if_it_comes_before_the_file_is_open(open_ledger, path):
    write(open_ledger(), [again := row(id=7)])
    write(open_ledger(), [again])
    assert on_disk(path).requests == kept_rows(path) == 1


@pytest.mark.parametrize("retention", [{}, {"maxRows": 1}])
def test_a_record_is_billed_once_however_often_and_however_late_it_comes(
    open_ledger, path, retention
):
    rows = [row(id=2**62 + each) for each in range(database.BATCH_ROWS + 2)]
    write(ledger := open_ledger(retention=retention), [*rows, rows[-1]])
    write(ledger, rows[:1])
    next_day = open_ledger(retention=retention, clock=lambda: time.time() + DAY)
    next_day.flush()
    write(next_day, rows[:1])
    assert on_disk(path).requests == len(rows)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("order", ["estimate true", "true estimate", "estimate later true later"])
def test_the_true_record_of_a_gateway_that_returns_replaces_the_estimate(
    open_ledger, path, order, at_once
):
    guess = {"id": 7, "outcome": "cancelled", "estimated": True, "provisional": True}
    rows = {
        "estimate": row(ago=2, output_tokens=1, **guess),
        "later": row(ago=1, output_tokens=2, **guess),
        "true": row(id=7, output_tokens=50),
    }
    write(ledger := open_ledger(), [row(id=6)])
    for name in order.split():
        ledger.record(rows[name])
        if not at_once:
            ledger.flush()
    ledger.flush()
    assert on_disk(path) == Totals(2, 2, input_tokens=20, output_tokens=53, weighted_tokens=73)
    assert select(path, "SELECT output_tokens FROM requests") == [(3,), (50,)]


def test_a_batchs_line_that_comes_again_after_its_receipt_has_gone_is_billed_once(
    open_ledger, path
):
    times = [time.time()]
    ledger = open_ledger(clock=lambda: times[-1], upkeep_interval=0)
    lines = [row(id=n, batch="job", request_id=f"job-{n}") for n in (1, 2)]
    write(ledger, [lines[0], row(id=3, request_id="job-2")])
    times.append(times[0] + DAY)
    assert not ledger.extract(Selection(), with_recent=True).recent
    write(ledger, lines)
    assert on_disk(path).requests == 3


def test_receipts_go_once_they_are_of_no_more_use(open_ledger, path):
    times = [time.time()]
    ledger = open_ledger(clock=lambda: times[-1], upkeep_interval=0)
    write(ledger, [row(id=1), row(id=2, provisional=True), row(id=3, input_tokens=100_000)])
    for seconds, kept in (600, [1, 2, 3]), (1000, [2, 3]), (7000, [2]), (2 * DAY, []):
        times.append(times[0] + seconds)
        assert sorted(ledger.extract(Selection(), with_recent=True).recent) == kept
    assert kept_rows(path) == 3
