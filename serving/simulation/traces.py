"""Reads a trace file into a workload: CSV, JSON lines, or an app's usage ledger.

A text file is first cut into rows of `_Cell`s under our own column names, whatever its format,
separator and headings. The cells are then read as numbers, dates and names. A file as a person or
a spreadsheet saves it gives the same requests as a clean one. Where a value is ambiguous, the
error names its line.
"""

import csv
import functools
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from router.config.routing import check_name
from router.usage.dates import parse_timestamp
from serving.simulation.replay import WHOLE_LEDGER, LedgerExcerpt, is_ledger, read_ledger
from serving.simulation.workload import MAX_SPAN, Request, SimulationError, merge

_OPTIONAL = (
    *("tenant", "objective", "max_tokens", "ttft_ms", "hash_ids", "block_size", "streamed"),
    *("session", "think_s", "model", "key"),
    "parent_chat_id",  # only tells Qwen-Bailian's layout from Mooncake's
)
# The headings that each column may have: ours, then Mooncake's, Azure's, OpenAI's and BurstGPT's.
_HEADINGS = {
    "arrival": ("arrival_s", "arrival_ms", "arrival", "timestamp"),
    "input_tokens": (
        *("input_tokens", "input_length", "ContextTokens", "prompt_tokens", "Request tokens"),
    ),
    "output_tokens": (
        *("output_tokens", "output_length", "GeneratedTokens", "completion_tokens"),
        "Response tokens",
    ),
    **{name: (name,) for name in _OPTIONAL},
}
_REQUIRED = ("arrival", "input_tokens", "output_tokens")
_TRUTH_VALUES = {
    **dict.fromkeys(("true", "yes", "1"), True),
    **dict.fromkeys(("false", "no", "0"), False),
}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50

# The tokens that one of `hash_ids` may stand for, where no column says.
_MOONCAKE_BLOCK, _BAILIAN_BLOCK = 512, 16
_BLOCK_SIZES = [2**power for power in range(10)]

_MIN_UNIX_TIME = 1e9  # seconds: the year 2001, or else a trace that lasts 31 years
_DATE_ADVICE = "write it as 2024-03-01 18:15:46.68"

_THOUSANDS_GAP = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # as in 1 200 and 1'200
# 1200, 1200.0 or 1,200. Not 1.200, whose point could mark decimals or thousands.
_WHOLE_NUMBER = re.compile(
    r"(\d{1,15})(?:[.,]0{1,2})?|([1-9]\d{0,2}(?:,\d{3}){1,4})(?:\.0+)?", re.ASCII
)
_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")
_MAYBE_COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?")


class _LineError(ValueError):
    """A mistake on one line of a trace file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True, slots=True)
class _Cell:
    """One value of a trace file, as text, with where it was found."""

    line: int
    heading: str  # as the file spells it
    text: str

    def error(self, problem: str) -> _LineError:
        return _LineError(self.line, f"{self.heading} is {self.text[:60]!r}; {problem}")


_Row = dict[str, _Cell]  # by our name for each column
_Columns = dict[str, tuple[int, str]]  # by our name: the column's index, and its heading


def read_trace(path: Path, excerpt: LedgerExcerpt = WHOLE_LEDGER) -> list[Request]:
    """Return a trace's requests in order of arrival. Raises `SimulationError` for a bad file.

    A request with no tenant gets the file's name. `excerpt` applies only to a usage ledger.
    """
    if is_ledger(path):
        return read_ledger(path, excerpt)
    try:
        rows = _read_rows(path.read_text(encoding="utf-8-sig"))
        requests = _requests(rows, file_name=path.stem) if rows else []
    except OSError as error:
        raise SimulationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SimulationError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except _LineError as error:
        raise SimulationError(f"{path}, {error}") from None
    if not requests:
        raise SimulationError(f"{path} has no requests")
    return merge(requests)


# What each column means


def _requests(rows: list[_Row], file_name: str) -> list[Request]:
    lengths = [max(1, _whole_number(row["input_tokens"])) for row in rows]
    prefixes = _prefix_ids(rows)
    block_sizes = _block_sizes(rows, lengths, prefixes)
    arrivals = _arrivals(rows, block_sizes)
    times = zip(arrivals, _ttft_targets(rows), _think_times(rows), strict=True)
    columns = zip(rows, times, lengths, prefixes, block_sizes, strict=True)
    return [
        Request(
            arrival=arrival,
            input_tokens=length,
            output_tokens=max(1, _whole_number(row["output_tokens"])),
            tenant=_name(row, "tenant") or file_name,
            objective=_name(row, "objective"),
            ttft=target,
            max_tokens=_max_tokens(row),
            prefix_ids=prefix_ids,
            tokens_per_id=block_size,
            streamed=_streamed(row),
            session=_session(row, file_name),
            think=think,
            model=cell.text if (cell := _optional(row, "model")) else None,
            key=_name(row, "key"),
        )
        for row, (arrival, target, think), length, prefix_ids, block_size in columns
    ]


def _arrivals(rows: list[_Row], block_sizes: list[int]) -> list[float]:
    """Return each row's arrival in seconds. Dates and Unix times count from the earliest.

    So do BurstGPT's times, since its later files begin months in.
    """
    cells = [row["arrival"] for row in rows]
    if any(":" in cell.text for cell in cells):
        seconds = _seconds_from_earliest(cells)
    else:
        numbers = zip(rows, _decimal_numbers(cells), block_sizes, strict=True)
        seconds = [number / _units_per_second(row, number, size) for row, number, size in numbers]
    start = min(seconds) if min(seconds) >= _MIN_UNIX_TIME or _is_burstgpt(rows[0]) else 0
    for cell, arrival in zip(cells, seconds, strict=True):
        if arrival - start > MAX_SPAN:
            raise cell.error("that is over a year into the trace; check its unit")
    return [arrival - start for arrival in seconds]


def _units_per_second(row: _Row, arrival: float, block_size: int) -> int:
    """Return 1000 if the row's arrival is in milliseconds, and 1 if it is in seconds.

    Under `timestamp`, only a known layout gives the unit. Others borrow Mooncake's headings and
    count seconds, so a row must be like Mooncake's in its values too.
    """
    heading = _simplify(row["arrival"].heading)
    if heading != "timestamp":
        return 1000 if heading == "arrivalms" else 1
    if _is_burstgpt(row) or _is_bailian(row):
        return 1
    may_be_unix_seconds = _MIN_UNIX_TIME <= arrival < _MIN_UNIX_TIME * 1000
    if (
        _simplify(row["input_tokens"].heading) == "inputlength"
        and block_size == _MOONCAKE_BLOCK
        and arrival.is_integer()
        and not may_be_unix_seconds
    ):
        return 1000
    raise row["arrival"].error("name the column arrival_s or arrival_ms, to give its unit")


def _is_burstgpt(row: _Row) -> bool:
    headings = (_simplify(row[column].heading) for column in ("arrival", "input_tokens"))
    return tuple(headings) == ("timestamp", "requesttokens")


def _is_bailian(row: _Row) -> bool:
    return "parent_chat_id" in row


def _block_sizes(
    rows: list[_Row], lengths: list[int], prefixes: list[tuple[int, ...]]
) -> list[int]:
    """Return how many tokens each of a row's `hash_ids` stands for."""
    prompts = [
        (row, length, len(ids))
        for row, length, ids in zip(rows, lengths, prefixes, strict=True)
        if ids and not _optional(row, "block_size")
    ]
    inferred = _infer_block_size(prompts) if prompts else _MOONCAKE_BLOCK
    return [_written_block_size(row) or inferred for row in rows]


def _written_block_size(row: _Row) -> int | None:
    cell = _optional(row, "block_size")
    if cell and not _whole_number(cell):
        raise cell.error("write a number of tokens above 0")
    return _whole_number(cell) if cell else None


def _infer_block_size(prompts: list[tuple[_Row, int, int]]) -> int:
    """Return the block size at which the ids cover every prompt.

    Each prompt is its row, its length and its number of ids. A last block that is not full may
    have an id or not.
    """
    first = prompts[0][0]
    usual = _BAILIAN_BLOCK if _is_bailian(first) else _MOONCAKE_BLOCK
    advice = "cannot tell how many tokens an id stands for; give that in a column block_size"
    sizes = _BLOCK_SIZES
    for row, length, count in prompts:
        sizes = [size for size in sizes if length // size <= count <= math.ceil(length / size)]
        if not sizes and _is_bailian(row):
            return usual  # its publishers state it, so an odd row casts no doubt
        if not sizes:
            raise row["hash_ids"].error(advice)
    if usual not in sizes and len(sizes) > 1:
        raise first["hash_ids"].error(advice)
    return usual if usual in sizes else sizes[0]


def _ttft_targets(rows: list[_Row]) -> list[float | None]:
    """Return each row's own TTFT target in seconds, or None where it has none."""
    cells = [_optional(row, "ttft_ms") for row in rows]
    given = [cell for cell in cells if cell]
    targets = {cell: ms / 1000 for cell, ms in zip(given, _decimal_numbers(given), strict=True)}
    for cell, target in targets.items():
        if target == 0:
            raise cell.error("for no target, leave it empty")
    return [targets[cell] if cell else None for cell in cells]


def _think_times(rows: list[_Row]) -> list[float | None]:
    """Return the pause before each turn of a session, or None for a row that keeps its arrival.

    If any row has a pause, a turn with an empty cell follows the one before it at once.
    """
    given = [cell for row in rows if (cell := _optional(row, "think_s"))]
    seconds = dict(zip(given, _decimal_numbers(given), strict=True))
    if given and not any(_optional(row, "session") for row in rows):
        raise given[0].error("a pause needs the column session, to say whose it is")
    for cell, pause in seconds.items():
        if pause > MAX_SPAN:
            raise cell.error("that is over a year; check its unit")
    return [
        (seconds.get(row["think_s"], 0.0) if "think_s" in row else 0.0)
        if given and _optional(row, "session")
        else None
        for row in rows
    ]


def _session(row: _Row, file_name: str) -> str | None:
    """Return the row's session, named so that it matches no other file's."""
    cell = _optional(row, "session")
    return f"{file_name}/{cell.text}" if cell else None


def _prefix_ids(rows: list[_Row]) -> list[tuple[int, ...]]:
    """Return each row's `hash_ids`, changed so that they match no other file's.

    It is enough to change the first id, since prompts share a prefix only from their start.
    """
    prefixes = [_hash_ids(row) for row in rows]
    file_id = hash(frozenset(prefixes))
    return [(hash((file_id, ids[0])), *ids[1:]) if ids else () for ids in prefixes]


def _hash_ids(row: _Row) -> tuple[int, ...]:
    cell = _optional(row, "hash_ids")
    if not cell:
        return ()
    try:
        return tuple(map(int, re.findall(r"[^\s,;\[\]']+", cell.text)))
    except ValueError:
        raise cell.error("write a list of whole numbers") from None


def _max_tokens(row: _Row) -> int | None:
    """Return the client's limit on the output. An empty cell and 0 both mean that it has none."""
    cell = _optional(row, "max_tokens")
    if not cell:
        return None
    return _whole_number(cell) or None


def _streamed(row: _Row) -> bool:
    """Return whether the answer is streamed. An empty cell means that it is."""
    cell = _optional(row, "streamed")
    if not cell:
        return True
    if cell.text.lower() not in _TRUTH_VALUES:
        raise cell.error("write true or false")
    return _TRUTH_VALUES[cell.text.lower()]


def _name(row: _Row, column: str) -> str | None:
    cell = _optional(row, column)
    if not cell:
        return None
    try:
        return check_name(cell.text)
    except ValueError as error:
        raise cell.error(f"it {error}") from None


def _optional(row: _Row, column: str) -> _Cell | None:
    """Return the row's cell in that column, or None if it is missing or empty."""
    return row[column] if column in row and row[column].text else None


# From a file's text to rows of cells


@functools.lru_cache
def _simplify(heading: str) -> str:
    """Make "Arrival (s)" and "arrival_s" alike, by dropping case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading).lower()


_COLUMN_BY_HEADING = {
    _simplify(heading): name for name, headings in _HEADINGS.items() for heading in headings
}


def _read_rows(text: str) -> list[_Row]:
    if not text.strip():
        return []
    is_json = text.lstrip().startswith(("{", "["))
    return list(_json_rows(text) if is_json else _csv_rows(text))


def _json_rows(text: str) -> Iterator[_Row]:
    for line, written in enumerate(text.split("\n"), start=1):
        if not written.strip():
            continue
        try:
            record = json.loads(written)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise _LineError(line, "should be one whole JSON object, as every line of this format")
        values = ["" if value is None else str(value) for value in record.values()]
        yield _row(line, _find_columns(line, list(record)), values)


def _csv_rows(text: str) -> Iterator[_Row]:
    lines = io.StringIO(text).readlines()
    skipped, separator = _find_header(lines)
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True)
    try:
        headings = next(reader)
        columns = _find_columns(skipped + 1, headings)
        for values in reader:
            line = skipped + reader.line_num
            if "".join(values[len(headings) :]).strip():
                raise _LineError(line, f"has {len(values)} values for {len(headings)} columns")
            if "".join(values).strip() and values != headings:  # joined files repeat the header
                yield _row(line, columns, values + [""] * len(headings))
    except csv.Error as error:
        raise _LineError(skipped + reader.line_num, f"is not valid CSV: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the header's index among the lines, and the separator. Titles may be above it.

    They are the pair that gives the most known columns.
    """
    known = {
        (index, separator): _count_known(line.split(separator))
        for index, line in enumerate(lines[:_HEADER_WITHIN_LINES])
        for separator in _SEPARATORS
    }
    return max(known, key=known.__getitem__)


def _count_known(headings: Iterable[str]) -> int:
    keys = map(_simplify, headings)
    return len({_COLUMN_BY_HEADING[key] for key in keys if key in _COLUMN_BY_HEADING})


def _find_columns(line: int, headings: list[str]) -> _Columns:
    """Find our columns among a file's headings. Raises if one is there twice, or is missing."""
    columns: _Columns = {}
    for index, heading in enumerate(map(str.strip, headings)):
        name = _COLUMN_BY_HEADING.get(_simplify(heading))
        if name in columns:
            _, earlier = columns[name]
            raise _LineError(line, f"{earlier} and {heading} are the same column; drop one")
        if name:
            columns[name] = index, heading
    if missing := [_HEADINGS[name][0] for name in _REQUIRED if name not in columns]:
        found = ", ".join(headings)[:100]
        raise _LineError(line, f"there is no column for {', '.join(missing)} among: {found}")
    return columns


def _row(line: int, columns: _Columns, values: list[str]) -> _Row:
    return {name: _Cell(line, heading, values[i].strip()) for name, (i, heading) in columns.items()}


# Numbers and dates, as people and spreadsheets write them


def _whole_number(cell: _Cell) -> int:
    if _EXPONENT.fullmatch(cell.text) and float(cell.text).is_integer():
        return int(float(cell.text))
    match = _WHOLE_NUMBER.fullmatch(_THOUSANDS_GAP.sub("", cell.text))
    if not match:
        raise cell.error("write a whole number, in digits alone")
    return int(match[1] or match[2].replace(",", ""))


def _decimal_numbers(cells: list[_Cell]) -> list[float]:
    """Read a whole column of numbers. Only the other values can tell what 1,250 means."""
    with_comma = [cell for cell in cells if "," in cell.text]
    decimal_comma = any(not _MAYBE_COMMA_THOUSANDS.fullmatch(cell.text) for cell in with_comma)
    if with_comma and not decimal_comma and not any("." in cell.text for cell in cells):
        raise with_comma[0].error("the comma could mark decimals or thousands; write it without")
    return [_decimal_number(cell, decimal_comma) for cell in cells]


def _decimal_number(cell: _Cell, decimal_comma: bool) -> float:
    text = _THOUSANDS_GAP.sub("", cell.text)
    if decimal_comma and "." in text and not _POINT_THOUSANDS.fullmatch(text):
        raise cell.error("other rows have a decimal comma; use the same mark in all")
    thousands = "." if decimal_comma else ","
    try:
        value = float(text.replace(thousands, "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise cell.error("write a number, 0 or above")
    return value


def _seconds_from_earliest(cells: list[_Cell]) -> list[float]:
    """Read a whole column of dates, and return the seconds from the earliest to each.

    Only the time between them matters. So several layouts may fit the column, as long as they all
    give the same answer.
    """
    readings = [parse_timestamp(cell.text) for cell in cells]
    layouts = list(readings[0])
    for cell, reading in zip(cells, readings, strict=True):
        layouts = [layout for layout in layouts if layout in reading]
        if not layouts:
            raise cell.error(f"that is no date and time in the layout of the rest; {_DATE_ADVICE}")
    offsets, *alternatives = (
        _seconds_from_first(cells, [reading[layout] for reading in readings]) for layout in layouts
    )
    for cell, offset, *other_offsets in zip(cells, offsets, *alternatives, strict=True):
        if any(other != offset for other in other_offsets):
            raise cell.error(f"the day or the month could come first; {_DATE_ADVICE}")
    earliest = min(offsets)
    return [round(offset - earliest, 6) for offset in offsets]


def _seconds_from_first(cells: list[_Cell], dates: list[datetime]) -> list[float]:
    for cell, date in zip(cells, dates, strict=True):
        if (date.tzinfo is None) != (dates[0].tzinfo is None):
            raise cell.error("give a time zone in every row or in none")
    return [(date - dates[0]).total_seconds() for date in dates]
