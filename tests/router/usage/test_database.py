"""Users keep their files, so every release must read the first format."""

import contextlib
import sqlite3
from datetime import date

from router.usage import database
from router.usage.billing import Totals, UsageRow
from router.usage.database import reading
from tests.router.usage.ledgers import on_disk, row, spent_since, write
from tests.stored import STORED


def test_a_file_of_version_1_is_read_and_added_to(open_ledger, path):
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript((STORED / "usage-1.sql").read_text())
    with reading(path) as db:
        assert list(database.read_rows(db, 0, 2e9)) == [
            UsageRow(
                *(1709316946.5, "search", "chat", "batch", "completed", 310, 256, 42, False, 17),
                *(0.25, 0.5, 2.0, "abc", None, 310, 64, 1, None, True, True, False),
            )
        ]
    ledger = open_ledger()
    assert spent_since(ledger, date(2024, 3, 1)) == {
        ("search", "batch", "chat"): Totals(10, 4, 3, 2, 1, 5, 900, 256, 80, 17, 980)
    }
    write(ledger, [row()])
    assert (ledger.problem, on_disk(path).input_tokens) == (None, 910)
