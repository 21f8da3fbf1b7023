import contextlib
import time

from router.config.routing import Retention
from router.usage.database import Selection, Totals, UsageRow, lines, reading
from router.usage.ledger import UsageLedger
from router.usage.report import group

DAY = 86_400


def row(tenant="search", ago=0, **fields):
    defaults = {"model": "chat", "input_tokens": 10, "output_tokens": 3}
    return UsageRow(**{"ended": time.time() - ago, "tenant": tenant} | defaults | fields)


def write(ledger, rows):
    for each in rows:
        ledger.record(each)
    ledger.flush()


def saved(path, rows, **retention):
    """A file as an app that has stopped leaves it."""
    ledger = UsageLedger(path)
    ledger.configure(Retention.model_validate({"keepDays": "none"} | retention), [])
    for each in rows:
        ledger.record(each)
    ledger.start()
    ledger.close()
    return path


def on_disk(path, *by):
    with reading(path) as db:
        totals = group(lines(db, Selection()), by)
    return totals if by else totals.get((), Totals())


def select(path, query):
    with reading(path) as db, contextlib.closing(db.execute(query)) as found:
        return found.fetchall()


def kept_rows(path):
    return select(path, "SELECT count(*) FROM requests")[0][0]
