"""Reads a trace file into a workload."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from router.config.routing import check_name
from router.usage.dates import DAY_LAYOUTS, LONGEST_DATE
from serving.simulation.replay import WHOLE, Excerpt, is_ledger, read_ledger
from serving.simulation.workload import MAX_SPAN, Request, SimulationError, merge

# MERGED rows:
# MERGED A file's rows as text under our own column names, whether it is CSV or JSON lines.


# In order: ours, Mooncake's, Azure's, and those of OpenAI's usage.
_SPELLINGS = {
    "arrival": ("arrival_s", "arrival_ms", "arrival", "timestamp"),
    "input_tokens": ("input_tokens", "input_length", "ContextTokens", "prompt_tokens"),
    "output_tokens": ("output_tokens", "output_length", "GeneratedTokens", "completion_tokens"),
    **{name: (name,) for name in ("tenant", "objective", "max_tokens", "ttft_ms", "hash_ids")},
}
_REQUIRED = ("arrival", "input_tokens", "output_tokens")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines


class LineError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True, slots=True)
class Cell:
    line: int
    heading: str  # as written
    text: str

    def error(self, problem: str) -> LineError:
        return LineError(self.line, f"{self.heading} is {self.text[:60]!r}; {problem}")


Row = dict[str, Cell]


def simplify(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


_COLUMNS = {simplify(each): name for name, spellings in _SPELLINGS.items() for each in spellings}


def read_rows(text: str) -> list[Row]:
    return list(_json_rows(text) if text.lstrip().startswith(("{", "[")) else _csv_rows(text))


def _json_rows(text: str) -> Iterator[Row]:
    for line, written in enumerate(text.split("\n"), start=1):
        if not written.strip():
            continue
        try:
            record = json.loads(written)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise LineError(line, "should be one whole JSON object, as every line of this format")
        values = ["" if value is None else str(value) for value in record.values()]
        yield _row(line, _locate(line, list(record)), values)


def _csv_rows(text: str) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    skipped, separator = _find_header(lines)
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True)
    try:
        headings = next(reader)
        places = _locate(skipped + 1, headings)
        for values in reader:
            line = skipped + reader.line_num
            if "".join(values[len(headings) :]).strip():
                raise LineError(line, f"has {len(values)} values for {len(headings)} columns")
            if "".join(values).strip() and values != headings:  # joined files repeat the header
                yield _row(line, places, values + [""] * len(headings))
    except csv.Error as error:
        raise LineError(skipped + reader.line_num, f"is not valid CSV: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The line, and the separator, that give the most known columns. Titles may be above it."""
    known = {
        (index, separator): len(_known(line.split(separator)))
        for index, line in enumerate(lines[:_HEADER_WITHIN])
        for separator in _SEPARATORS
    }
    return max(known, key=known.__getitem__)


def _known(headings: Iterable[str]) -> set[str]:
    return {_COLUMNS[key] for key in map(simplify, headings) if key in _COLUMNS}


def _locate(line: int, headings: list[str]) -> dict[str, tuple[int, str]]:
    """Each known column's place and heading."""
    places: dict[str, tuple[int, str]] = {}
    for index, heading in enumerate(map(str.strip, headings)):
        if (name := _COLUMNS.get(simplify(heading))) in places:
            raise LineError(line, f"{places[name][1]} and {heading} are the same column; drop one")
        if name:
            places[name] = index, heading
    if missing := [_SPELLINGS[name][0] for name in _REQUIRED if name not in places]:
        found = ", ".join(headings)[:100]
        raise LineError(line, f"there is no column for {', '.join(missing)} among: {found}")
    return places


def _row(line: int, places: dict[str, tuple[int, str]], values: list[str]) -> Row:
    return {name: Cell(line, heading, values[i].strip()) for name, (i, heading) in places.items()}


# MERGED numbers:
# MERGED Numbers as people and spreadsheets write them.


_BLANKS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # between thousands
_WHOLE = re.compile(r"(\d{1,15})(?:[.,]0{1,2})?|([1-9]\d{0,2}(?:,\d{3}){1,4})(?:\.0+)?", re.ASCII)
_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")
_COMMA_MAY_GROUP = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?")


def count(cell: Cell) -> int:
    if _EXPONENT.fullmatch(cell.text) and float(cell.text).is_integer():
        return int(float(cell.text))
    if not (match := _WHOLE.fullmatch(_BLANKS.sub("", cell.text))):
        raise cell.error("write a whole number, in digits alone")
    return int(match[1] or match[2].replace(",", ""))


def amounts(cells: list[Cell]) -> list[float]:
    """A whole column, since only its other values can tell what the comma in 1,250 is."""
    with_comma = [cell for cell in cells if "," in cell.text]
    decimal_comma = any(not _COMMA_MAY_GROUP.fullmatch(cell.text) for cell in with_comma)
    if with_comma and not decimal_comma and not any("." in cell.text for cell in cells):
        raise with_comma[0].error("the comma could mark decimals or thousands; write it without")
    return [_amount(cell, decimal_comma) for cell in cells]


def _amount(cell: Cell, decimal_comma: bool) -> float:
    text = _BLANKS.sub("", cell.text)
    if decimal_comma and "." in text and not _POINT_GROUPS.fullmatch(text):
        raise cell.error("other rows have a decimal comma; use the same mark in all")
    thousands = "." if decimal_comma else ","
    try:
        value = float(text.replace(thousands, "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise cell.error("write a number, 0 or above")
    return value


# MERGED dates:
# MERGED Dates as people and spreadsheets write them. Only the time between them matters.


_ISO = "ISO 8601"
_TIMES = ("%H:%M:%S.%f", "%I:%M:%S.%f %p")
_LAYOUTS = (_ISO, *(f"{day} {time}" for day, time in itertools.product(DAY_LAYOUTS, _TIMES)))
_PARTS = re.compile(r"(.+?)[\s,T]+(\d\d?:\d\d)(:\d\d)?(?:[.,](\d{1,6})\d*)?\s*([AP]M)?", re.I)
_ADVICE = "write it as 2024-03-01 18:15:46.68"


def seconds_from_first(cells: list[Cell]) -> list[float]:
    """Every layout that fits the whole column must give the same answer."""
    readings: dict[str, list[datetime]] = {layout: [] for layout in _LAYOUTS}
    for cell in cells:
        parsed = {layout: date for layout in readings if (date := _parse(cell.text, layout))}
        if not parsed:
            raise cell.error(f"that is no date and time in the layout of the rest; {_ADVICE}")
        readings = {layout: readings[layout] for layout in parsed}
        for layout, date in parsed.items():
            readings[layout].append(date)
    first, *others = (_offsets(cells, dates) for dates in readings.values())
    for cell, offset, *alternatives in zip(cells, first, *others, strict=True):
        if any(alternative != offset for alternative in alternatives):
            raise cell.error(f"the day or the month could come first; {_ADVICE}")
    earliest = min(first)
    return [round(offset - earliest, 6) for offset in first]


def _offsets(cells: list[Cell], dates: list[datetime]) -> list[float]:
    for cell, date in zip(cells, dates, strict=True):
        if (date.tzinfo is None) != (dates[0].tzinfo is None):
            raise cell.error("give a time zone in every row or in none")
    return [(date - dates[0]).total_seconds() for date in dates]


def _parse(text: str, layout: str) -> datetime | None:
    if len(text) > LONGEST_DATE:
        return None
    with contextlib.suppress(ValueError):
        if layout == _ISO:
            return datetime.fromisoformat(re.sub(r"\s*UTC$", "Z", text)) if ":" in text else None
        if parts := _PARTS.fullmatch(text):
            day, minute, second, fraction, half = parts.groups("")
            tidy = f"{re.sub(r'[-/., ]+', ' ', day)} {minute}{second or ':00'}.{fraction or 0}"
            return datetime.strptime(f"{tidy} {half}".strip(), layout)
    return None


# MERGED reader:
# MERGED What each column means.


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
