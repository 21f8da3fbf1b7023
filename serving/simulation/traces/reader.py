"""What each column means."""

import re
from pathlib import Path

from router.config import check_name
from serving.simulation.errors import SimulationError
from serving.simulation.traces.dates import seconds_from_first
from serving.simulation.traces.ledger import WHOLE, Excerpt, is_ledger, read_ledger
from serving.simulation.traces.numbers import amounts, count
from serving.simulation.traces.rows import Cell, LineError, Row, read_rows, simplify
from serving.simulation.workload import MAX_SPAN, Request, merge

UNIX_TIME = 1e9  # seconds: 2001, or a trace of 31 years


def read_trace(path: Path, excerpt: Excerpt = WHOLE) -> list[Request]:
    """In order of arrival. A request with no tenant gets the file's name."""
    if is_ledger(path):
        return read_ledger(path, excerpt)
    try:
        rows = read_rows(path.read_text(encoding="utf-8-sig"))
        requests = _requests(rows, default_tenant=path.stem) if rows else []
    except OSError as error:
        raise SimulationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SimulationError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except LineError as error:
        raise SimulationError(f"{path}, {error}") from None
    if not requests:
        raise SimulationError(f"{path} has no requests")
    return merge(requests)


def _requests(rows: list[Row], default_tenant: str) -> list[Request]:
    columns = zip(rows, _arrivals(rows), _targets(rows), _prefixes(rows), strict=True)
    return [
        Request(
            arrival=arrival,
            input_tokens=max(1, count(row["input_tokens"])),
            output_tokens=max(1, count(row["output_tokens"])),
            tenant=_name(row, "tenant") or default_tenant,
            objective=_name(row, "objective"),
            ttft=target,
            max_tokens=count(limit) or None if (limit := _given(row, "max_tokens")) else None,
            prefix_ids=prefix_ids,
        )
        for row, arrival, target, prefix_ids in columns
    ]


def _arrivals(rows: list[Row]) -> list[float]:
    cells = [row["arrival"] for row in rows]
    if any(":" in cell.text for cell in cells):
        seconds = seconds_from_first(cells)
    else:
        seconds = [each / _per_second(row) for row, each in zip(rows, amounts(cells), strict=True)]
    start = min(seconds) if min(seconds) >= UNIX_TIME else 0
    for cell, each in zip(cells, seconds, strict=True):
        if each - start > MAX_SPAN:
            raise cell.error("that is over a year into the trace; check its unit")
    return [each - start for each in seconds]


def _per_second(row: Row) -> int:
    heading = simplify(row["arrival"].heading)
    if heading == "timestamp" and simplify(row["input_tokens"].heading) != "inputlength":
        raise row["arrival"].error("name the column arrival_s or arrival_ms, to give its unit")
    return 1000 if heading in ("arrivalms", "timestamp") else 1  # the latter is Mooncake's


def _targets(rows: list[Row]) -> list[float | None]:
    cells = [cell for row in rows if (cell := _given(row, "ttft_ms"))]
    targets = dict(zip(cells, amounts(cells), strict=True))
    for cell, milliseconds in targets.items():
        if not milliseconds / 1000:
            raise cell.error("for no target, leave it empty")
    return [targets[cell] / 1000 if (cell := _given(row, "ttft_ms")) else None for row in rows]


def _prefixes(rows: list[Row]) -> list[tuple[int, ...]]:
    """Ids mean nothing across files, so the first, which the rest hang on, is made the file's."""
    prefixes = [_ids(cell) if (cell := _given(row, "hash_ids")) else () for row in rows]
    file = hash(frozenset(prefixes))
    return [(hash((file, ids[0])), *ids[1:]) if ids else () for ids in prefixes]


def _ids(cell: Cell) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"[^\s,;\[\]']+", cell.text)))
    except ValueError:
        raise cell.error("write a list of whole numbers") from None


def _name(row: Row, column: str) -> str | None:
    if not (cell := _given(row, column)):
        return None
    try:
        return check_name(cell.text)
    except ValueError as error:
        raise cell.error(f"it {error}") from None


def _given(row: Row, column: str) -> Cell | None:
    return row[column] if column in row and row[column].text else None
