"""Days, months and moments as people type them. All are UTC unless they name another zone."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Self

# With every separator made a space.
DAY_LAYOUTS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
)
LONGEST_DATE = 100  # characters; the patterns take quadratic time
_MONTH_LAYOUTS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y")
_TIMED = re.compile(r"(.+?)[\s,t]+(\d\d?):(\d\d(?::\d\d(?:\.\d+)?)?)\s*([ap]m)?\s*(z|[+-][\d:]+)?")
_AGO = re.compile(r"(\d{1,4}) ?d(?:ays?)?(?: ago)?")
_ADVICE = "write it as 2024-03-01, 2024-03, today, yesterday, 7d, this month or last month"
_DAY = timedelta(days=1)
_FIRST, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class DateRange:
    start: datetime = _FIRST
    end: datetime = _LAST  # not included

    @classmethod
    def chosen(cls, on: str | None, since: str | None, until: str | None) -> Self:
        """From the start of `since` to the end of `until`. `on` stands for both."""
        if on is not None:
            if since is not None or until is not None:
                raise ValueError("give either on, or since and until")
            since = until = on
        now = datetime.now(UTC)
        start = _FIRST if since is None else parse_period(since, now).start
        end = _LAST if until is None else parse_period(until, now).end
        if start >= end:
            raise ValueError("the period is empty; since should be earlier than until")
        return cls(start, end)

    def days(self) -> tuple[date, date]:
        """The first and the last."""
        if self.start.time() != time() or self.end.time() != time():
            raise ValueError("totals are kept by UTC day; give a date with no time")
        return self.start.date(), (self.end - _DAY).date()


def parse_period(text: str, now: datetime) -> DateRange:
    tidy = re.sub(r"\s*\butc$", "", text.strip().lower()) if len(text) <= LONGEST_DATE else ""
    timed = _TIMED.fullmatch(tidy)
    found = set(_readings(timed[1] if timed else tidy, now))
    if len(found) > 1:
        raise ValueError(f"in {text!r} the day or the month could come first; {_ADVICE}")
    with contextlib.suppress(ValueError):
        (period,) = found
        return _moment(period.start, *timed.groups("")[1:]) if timed else period
    raise ValueError(f"{text[:60]!r} is not a date; {_ADVICE}")


def _readings(text: str, now: datetime) -> Iterator[DateRange]:
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", re.sub(r"[-/.,_\s]+", " ", text)).strip()
    words = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", words)
    words = {"today": "0d", "yesterday": "1d"}.get(words, words)
    today = datetime.combine(now, time(), UTC)
    if ago := _AGO.fullmatch(words):
        yield _day(today - int(ago[1]) * _DAY)
    if words in ("this month", "last month"):
        yield _month(today if words == "this month" else today.replace(day=1) - _DAY)
    for layouts, whole in ((DAY_LAYOUTS, _day), (_MONTH_LAYOUTS, _month)):
        for layout in layouts:
            with contextlib.suppress(ValueError):
                if _FIRST <= (at := datetime.strptime(words, layout).replace(tzinfo=UTC)) < _LAST:
                    yield whole(at)


def _day(start: datetime) -> DateRange:
    return DateRange(start, start + _DAY)


def _month(within: datetime) -> DateRange:
    start = within.replace(day=1)
    return DateRange(start, (start + 31 * _DAY).replace(day=1))


def _moment(day: datetime, hour: str, rest: str, half: str, zone: str) -> DateRange:
    hours = datetime.strptime(hour + half, "%I%p").hour if half else int(hour)
    clock = time.fromisoformat(f"{hours:02}:{rest}{zone.upper() or 'Z'}")
    moment = datetime.combine(day, clock).astimezone(UTC)
    return DateRange(moment, moment)
