"""Dates as users type them for `--on`, `--since` and `--until`."""

from datetime import UTC, date, datetime

import pytest

from router.usage.dates import DateRange, parse_period, parse_timestamp

NOW = datetime(2024, 3, 14, 0, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-13", "2024/3/13", "20240313", " 2024.03.13 ", "13/03/2024", "3/13/2024"),
        *("13.3.24", "13 Mar 2024", "13-MAR-24", "March 13, 2024", "13th March 2024"),
        *("2024-03-13 UTC", "yesterday", "Yesterday", "1d", "1 day ago"),
    ],
)
def test_a_day_is_read_however_it_is_typed(text):
    assert parse_period(text, NOW).days() == (date(2024, 3, 13), date(2024, 3, 13))


@pytest.mark.parametrize("text", ["2024-02", "2/2024", "feb 2024", "February 2024", "last-month"])
def test_a_month_is_all_its_days(text):
    assert parse_period(text, NOW).days() == (date(2024, 2, 1), date(2024, 2, 29))


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-13 18:05", "2024-03-13T18:05:00Z", "2024-03-13T20:05+02:00"),
        *("13 Mar 2024, 6:05 PM", "yesterday 18:05", "2024-03-13 13:05 -0500"),
        "2024-03-13 18:05:00 +0000 UTC",
    ],
)
def test_a_moment_is_utc_unless_it_says_otherwise(text):
    moment = datetime(2024, 3, 13, 18, 5, tzinfo=UTC)
    assert parse_period(text, NOW) == DateRange(moment, moment)


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (("01/03/2024", None, None), "the day or the month could come first"),
        (("2024-02-30", None, None), "is not a date; write it as 2024-03-01"),
        (("", None, None), "is not a date"),
        ((None, "0001-01-01", None), "is not a date"),
        ((None, None, "9999-12-31"), "is not a date"),
        ((None, "2024-03-01 25:00", None), "is not a date"),
        ((None, "2024-03-02", "2024-03-01"), "since should be earlier"),
        (("today", "7d", None), "either on, or since and until"),
        ((None, "2024-03-01 09:00", None), "kept by UTC day"),
    ],
)
def test_what_is_unclear_is_refused_with_the_cause(choice, cause):
    with pytest.raises(ValueError, match=cause):
        DateRange.parse(*choice).days()


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [("today", 14, 14), ("7d", 7, 7), ("1 Mar 2024", 1, 1), ("this month", 1, 31)],
)
def test_the_manuals_other_spellings_are_read(text, first, last):
    assert parse_period(text, NOW).days() == (date(2024, 3, first), date(2024, 3, last))


def test_a_timestamp_has_a_reading_for_each_layout_that_fits():
    readings = parse_timestamp("01/02/2024 10:00").values()
    assert sorted(readings) == [datetime(2024, 1, 2, 10), datetime(2024, 2, 1, 10)]


def test_since_and_until_take_in_all_that_they_name():
    days = DateRange.parse(None, "2023-12", "2024-01").days()
    assert days == (date(2023, 12, 1), date(2024, 1, 31))


@pytest.mark.timeout(60)
def test_a_long_text_is_refused_at_once():
    with pytest.raises(ValueError, match="is not a date"):
        DateRange.parse("a" + ", " * 10**6 + "b", None, None)
