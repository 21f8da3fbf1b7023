"""Dates as people and spreadsheets write them. Only the time between them matters."""

import contextlib
import itertools
import re
from datetime import datetime

from router.usage.periods import DAY_LAYOUTS, LONGEST_DATE
from serving.simulation.traces.rows import Cell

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
