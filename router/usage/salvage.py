"""Sets a corrupt file aside, and reads what it can of its totals."""

import contextlib
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from router.usage.file import connect
from router.usage.rows import Totals, TotalsKey
from router.usage.tables import as_line

_COLUMNS = ", ".join((*TotalsKey._fields, *Totals.__struct_fields__))
_TYPES = [str] * len(TotalsKey._fields) + [int] * len(Totals.__struct_fields__)


def set_aside(path: Path) -> Path:
    aside = Path(f"{path}.corrupt-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
    for suffix in ("-wal", "-shm", "-journal", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


def salvage(path: Path) -> tuple[dict[TotalsKey, Totals], set[str]]:
    """The totals, and the tenants that were listed."""
    found = _from_both_ends(path, f"SELECT {_COLUMNS} FROM days", TotalsKey._fields)
    totals = dict(as_line(row) for row in found if list(map(type, row)) == _TYPES)
    listed = _from_both_ends(path, "SELECT tenant FROM listed", ("tenant",))
    return totals, {name for (name,) in listed if isinstance(name, str)}


def _from_both_ends(path: Path, query: str, key: tuple[str, ...]) -> Iterator[Any]:
    """A scan stops at the first bad page, so one from each end loses only what lies between."""
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{column} {direction}" for column in key)
        with contextlib.suppress(sqlite3.Error), contextlib.closing(connect(path, "ro")) as db:
            db.execute("PRAGMA writable_schema = ON")  # or a truncated file is refused whole
            yield from db.execute(f"{query} ORDER BY {order}")
