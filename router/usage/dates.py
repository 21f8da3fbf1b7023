"""The date parser of `sluice usage`, `/admin/usage`, `sluice simulate` and trace files.

A text is split into a day and a time of day. `strptime` reads the day in each of the usual
layouts, and `time.fromisoformat` reads the time. Where several layouts fit, as with 01/02/2024,
the parser never guesses: `parse_period` raises, and `parse_timestamp` returns every reading.
"""

import contextlib
import functools
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Self

# Every separator has been made a space before these are tried.
_DAY_LAYOUTS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
)
_MONTH_LAYOUTS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y")
_DAY_AND_TIME = re.compile(
    r"(?P<day>.+?)[\s,_t]+(?P<hour>\d\d?):(?P<past_hour>\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r"\s*(?P<am_pm>[ap]m)?\s*(?P<offset>[+-][\d:]+)?\s*(?P<utc>z|utc)?"
)
_DAYS_AGO = re.compile(r"(\d{1,4}) ?d(?:ays?)?(?: ago)?")
_MAX_LENGTH = 100  # characters, because `_DAY_AND_TIME` takes quadratic time

_ADVICE = "write it as 2024-03-01, 2024-03, today, yesterday, 7d, this month or last month"
_DAY = timedelta(days=1)
_EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST = datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class DateRange:
    """A span of time in UTC, from `start` up to but not including `end`. The default is all."""

    start: datetime = _EARLIEST
    end: datetime = _LATEST

    @classmethod
    def parse(cls, on: str | None, since: str | None, until: str | None) -> Self:
        """Return the span from the start of `since` to the end of `until`. `on` stands for both."""
        if on is not None:
            if since is not None or until is not None:
                raise ValueError("give either on, or since and until")
            since = until = on
        now = datetime.now(UTC)
        start = _EARLIEST if since is None else parse_period(since, now).start
        end = _LATEST if until is None else parse_period(until, now).end
        if start >= end:
            raise ValueError("the period is empty; since should be earlier than until")
        return cls(start, end)

    def days(self) -> tuple[date, date]:
        """Return the span's first and last day. Raises `ValueError` unless it is whole days."""
        if self.start.time() != time.min or self.end.time() != time.min:
            raise ValueError("totals are kept by UTC day; give a date with no time")
        return self.start.date(), (self.end - _DAY).date()


def parse_period(text: str, now: datetime) -> DateRange:
    """Return the day or month that a user typed, such as "2024-03" or "yesterday".

    With a time of day, the result is that one moment, which is in UTC unless it has an offset.
    """
    day, time_of_day = _split(text)
    periods = _periods_named(day, now)
    if not periods:
        raise ValueError(f"{text[:60]!r} is not a date; {_ADVICE}")
    if len(periods) > 1:
        raise ValueError(f"in {text!r} the day or the month could come first; {_ADVICE}")
    (period,) = periods
    if time_of_day is None:
        return period
    moment = datetime.combine(period.start, time_of_day, time_of_day.tzinfo or UTC).astimezone(UTC)
    return DateRange(moment, moment)


def parse_timestamp(text: str) -> dict[str, datetime]:
    """Return a date and time as each layout that fits reads it, keyed by the layout.

    The result is empty if the text is no date and time. A reading has a zone only if the text does.
    """
    day, time_of_day = _split(text)
    if time_of_day is None:
        return {}
    readings = _read(day, _DAY_LAYOUTS)
    return {layout: datetime.combine(start, time_of_day) for layout, start in readings.items()}


def _split(text: str) -> tuple[str, time | None]:
    """Return a text's day, as words, and its time of day if it has one. Nonsense gives no day."""
    if len(text) > _MAX_LENGTH:
        return "", None
    text = text.strip().lower()
    match = _DAY_AND_TIME.fullmatch(text)
    if not match:
        return _as_words(text.removesuffix("utc")), None
    day, hour, past_hour, am_pm, offset, utc = match.groups("")
    zone = offset or ("Z" if utc else "")
    try:
        hours = datetime.strptime(hour + am_pm, "%I%p").hour if am_pm else int(hour)
        return _as_words(day), time.fromisoformat(f"{hours:02}:{past_hour}{zone}")
    except ValueError:
        return "", None


def _as_words(day: str) -> str:
    """Make "13th-mar, 2024" into "13 mar 2024"."""
    spaced = re.sub(r"[-/.,_\s]+", " ", day).strip()
    without_ordinals = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", spaced)
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", without_ordinals)  # 20240313


@functools.lru_cache(maxsize=64)  # the many rows of a trace name only a few days
def _read(words: str, layouts: tuple[str, ...]) -> dict[str, datetime]:
    """Return the UTC midnight that `words` stand for in each layout that fits them."""
    readings = {}
    for layout in layouts:
        with contextlib.suppress(ValueError):
            readings[layout] = datetime.strptime(words, layout).replace(tzinfo=UTC)
    return readings


def _periods_named(words: str, now: datetime) -> set[DateRange]:
    """Return every day or month that `words` could mean."""
    today = datetime.combine(now, time.min, UTC)
    named = {
        "today": _day_from(today),
        "yesterday": _day_from(today - _DAY),
        "this month": _month_around(today),
        "last month": _month_around(today.replace(day=1) - _DAY),
    }
    if words in named:
        return {named[words]}
    if days_ago := _DAYS_AGO.fullmatch(words):
        return {_day_from(today - int(days_ago[1]) * _DAY)}
    return {
        period_of(start)
        for layouts, period_of in ((_DAY_LAYOUTS, _day_from), (_MONTH_LAYOUTS, _month_around))
        for start in _read(words, layouts).values()
        if _EARLIEST <= start < _LATEST
    }


def _day_from(midnight: datetime) -> DateRange:
    return DateRange(midnight, midnight + _DAY)


def _month_around(midnight: datetime) -> DateRange:
    start = midnight.replace(day=1)
    return DateRange(start, (start + 31 * _DAY).replace(day=1))
