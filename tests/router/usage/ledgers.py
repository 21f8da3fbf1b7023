"""Helpers that write usage ledgers and read them back."""

import contextlib
import time

import msgspec

from router.config.routing import Retention
from router.flow.config import Prices, Tariff, TokenWeights
from router.usage.billing import Selection, Totals, UsageRow, sum_by
from router.usage.database import read_totals, reading
from router.usage.ledger import UsageLedger
from router.usage.report import UsageQuery

DAY = 86_400
KEEP_EVERY_ROW = {"keepDays": "none", "maxRows": "none"}


def row(tenant="search", ago=0, **fields):
    """Return the row of a completed request that ended `ago` seconds ago."""
    defaults = {"model": "chat", "input_tokens": 10, "output_tokens": 3}
    return UsageRow(**{"ended": time.time() - ago, "tenant": tenant} | defaults | fields)


def tariff(weights=None, **prices):
    return Tariff.of(TokenWeights(**weights or {}), Prices(**prices) if prices else None)


def report(ledger, **asked):
    return msgspec.json.decode(msgspec.json.encode(ledger.report(UsageQuery.parse(asked))))


def write(ledger, rows):
    for each in rows:
        ledger.record(each)
    ledger.flush()


def saved(path, rows, **retention):
    """Write the rows to a ledger at `path`, and leave it as an app that has stopped does."""
    ledger = UsageLedger(path)
    ledger.configure(Retention.model_validate({"keepDays": "none"} | retention), [])
    for each in rows:
        ledger.record(each)
    ledger.start()
    ledger.close()
    return path


def on_disk(path, *by):
    """Return the file's totals grouped by the fields in `by`, or with none, their sum."""
    with reading(path) as db:
        totals = sum_by(read_totals(db, Selection()), by)
    return totals if by else totals.get((), Totals())


def spent_since(ledger, day):
    return sum_by(ledger.daily_totals(Selection(since=day)), ("tenant", "objective", "model"))


def select(path, query):
    with reading(path) as db, contextlib.closing(db.execute(query)) as found:
        return found.fetchall()


def kept_rows(path):
    return select(path, "SELECT count(*) FROM requests")[0][0]
