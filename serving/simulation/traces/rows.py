"""A file's rows as text under our own column names, whether it is CSV or JSON lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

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
