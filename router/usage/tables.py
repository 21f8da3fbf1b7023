"""Every read and write of the tables.

Many rows go in with one statement, and come out as one JSON text. Python's sqlite3 gives up the GIL
at each step, and beside a busy event loop it may wait 5 ms each time to get it back.
"""

import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import astuple

from router.usage.rows import OTHERS, Line, Totals, TotalsKey, UsageRow

BATCH = 5000  # the most rows in one transaction, so that none takes long

_LONGEST_RUN = 256
_ROW = UsageRow.__struct_fields__
_SUMS = Totals.__struct_fields__
_LINE = (*TotalsKey._fields, *_SUMS)
_ADDING = "ON CONFLICT (day, tenant, model, objective) DO UPDATE SET " + ", ".join(
    f"{column} = {column} + excluded.{column}" for column in _SUMS
)
_UNLISTED = f"tenant NOT IN listed AND tenant != '{OTHERS}'"


@dataclass(frozen=True)
class Selection:
    """The days are UTC, and both are included."""

    since: date = date.min
    until: date = date.max
    tenant: str | None = None
    model: str | None = None

    def __contains__(self, key: TotalsKey) -> bool:
        within = str(self.since) <= key.day <= str(self.until)
        return within and self.tenant in (None, key.tenant) and self.model in (None, key.model)


def add_rows(db: sqlite3.Connection, rows: Sequence[UsageRow]) -> None:
    _insert(db, f"requests ({', '.join(_ROW)})", [astuple(row) for row in rows])


def add_lines(db: sqlite3.Connection, lines: Iterable[Line]) -> None:
    values = [(*key, *astuple(totals)) for key, totals in lines]
    _insert(db, f"days ({', '.join(_LINE)})", values, _ADDING)


def add_listed(db: sqlite3.Connection, tenants: Iterable[str]) -> None:
    """For good, so that a tenant that leaves the config can still be billed."""
    _insert(db, "listed", [(tenant,) for tenant in tenants], "ON CONFLICT DO NOTHING")


def lines(db: sqlite3.Connection, selection: Selection) -> list[Line]:
    found = _one(
        db,
        f"SELECT json_group_array(json_array({', '.join(_LINE)})) FROM days"
        " WHERE day BETWEEN ? AND ? AND tenant = ifnull(?, tenant) AND model = ifnull(?, model)",
        *(str(selection.since), str(selection.until), selection.tenant, selection.model),
    )
    return [as_line(values) for values in msgspec.json.decode(found)]


def as_line(values: Sequence[Any]) -> Line:
    return TotalsKey(*values[: len(TotalsKey._fields)]), Totals(*values[len(TotalsKey._fields) :])


def unlisted_tenants(db: sqlite3.Connection, day: str) -> set[str]:
    query = f"SELECT json_group_array(tenant) FROM days WHERE day = ? AND {_UNLISTED}"
    return set(msgspec.json.decode(_one(db, query, day)))


def latest(db: sqlite3.Connection) -> set[tuple[float, str]]:
    """The end and the id of the last requests. Not through JSON, which would round the times."""
    query = "SELECT ended, request_id FROM requests WHERE request_id != '' AND id > ?"
    return set(db.execute(query, [_one(db, "SELECT ifnull(max(id), 0) FROM requests") - BATCH]))


def rows(db: sqlite3.Connection, start: float, end: float) -> Iterator[UsageRow]:
    """Those that arrived from `start` up to `end`. One at a time, so not for the router."""
    query = f"SELECT {', '.join(_ROW)} FROM requests WHERE ended - duration >= ?"
    return (UsageRow(*row) for row in db.execute(f"{query} AND ended - duration < ?", (start, end)))


def rolled_up_before(db: sqlite3.Connection) -> float | None:
    """When the oldest row ended, if there were requests before it."""
    if not _one(db, "SELECT (SELECT total(requests) FROM days) > (SELECT count(*) FROM requests)"):
        return None
    oldest = db.execute("SELECT ended FROM requests ORDER BY id LIMIT 1").fetchone()
    return float(oldest[0]) if oldest else time.time()


def drop_rows(db: sqlite3.Connection, before: float, keep: float) -> None:
    """The oldest, up to a batch. They have been in their days' totals from the start."""
    if (first := _one(db, "SELECT min(id) FROM requests")) is None:
        return
    last, limit = _one(db, "SELECT max(id) FROM requests"), first + 2 * BATCH
    query = "SELECT min(id) FROM requests WHERE id < ? AND ended >= ?"
    kept_from = max(_one(db, query, limit, before) or math.inf, last + 1 - keep)
    if kept_from > first:
        db.execute("DELETE FROM requests WHERE id < ?", [min(kept_from, limit)])


def fold_names(db: sqlite3.Connection, keep: int) -> None:
    """Gives unlisted tenants' totals to OTHERS, in the oldest days, until few enough are left."""
    query = f"SELECT day FROM days WHERE {_UNLISTED} ORDER BY day DESC LIMIT 1 OFFSET ?"
    if not (newest := db.execute(query, [keep]).fetchone()):
        return
    folded = f"FROM days WHERE day <= ? AND {_UNLISTED}"
    sums = ", ".join(f"sum({column})" for column in _SUMS)
    db.execute(
        f"INSERT INTO days ({', '.join(_LINE)}) SELECT day, '{OTHERS}', model, objective, {sums}"
        f" {folded} GROUP BY day, model, objective {_ADDING}",
        newest,
    )
    db.execute(f"DELETE {folded}", newest)


def _one(db: sqlite3.Connection, query: str, *parameters: object) -> Any:
    return db.execute(query, parameters).fetchone()[0]


def _insert(db: sqlite3.Connection, into: str, rows: list[tuple[Any, ...]], then: str = "") -> None:
    """In runs of a power of two, so that only a few statements are ever compiled."""
    done = 0
    while left := len(rows) - done:
        run = rows[done : done + min(_LONGEST_RUN, 2 ** (left.bit_length() - 1))]
        marks = ",".join([f"({','.join('?' * len(run[0]))})"] * len(run))
        db.execute(f"INSERT INTO {into} VALUES {marks} {then}", [*chain.from_iterable(run)])
        done += len(run)
