"""How a section of the config reports errors, and how it reads durations and quantities."""

import math

import pytest
from pydantic import TypeAdapter, ValidationError

from policies.settings import (
    Count,
    Duration,
    Limit,
    Settings,
    TimeLimit,
    describe,
    parse_duration,
    parse_quantity,
    repeats,
    suggest,
)


class Shelf(Settings):
    name: str
    max_books: Limit = 10


class Room(Settings):
    doors: Count = 1
    shelves: list[Shelf] = []

    @classmethod
    def conflicts(cls, written):
        return repeats(written, "shelves")


def errors(written):
    with pytest.raises(ValidationError) as caught:
        Room.model_validate(written)
    return describe(caught.value)


def test_every_error_comes_at_once_with_its_path():
    shelves = [{"name": "a", "maxBoks": 1}, {"name": "a", "maxBooks": 0}, {}, "shelf"]
    assert errors({"doors": True, "shelves": shelves, "zzz": None}) == [
        "doors: should be a valid integer",
        "shelves[0].maxBoks: unknown key; did you mean 'maxBooks'?",
        "shelves[1].maxBooks: 0 is not allowed here; for no limit, write none",
        "shelves[2].name: is required",
        "shelves[3]: should be a mapping of keys to values",
        "zzz: unknown key; expected one of: doors, shelves",
        "shelves[1].name: 'a' is listed twice",
    ]


def test_keys_are_camel_case_only():
    assert errors({"shelves": [{"name": "a", "max_books": 1}]}) == [
        "shelves[0].max_books: unknown key; did you mean 'maxBooks'?"
    ]


def test_a_root_that_is_not_a_mapping_is_rejected():
    assert errors([1]) == ["should be a mapping of keys to values"]


def test_a_key_left_empty_means_its_default():
    assert Room.model_validate({"doors": None, "shelves": None}) == Room()


def test_suggestions_ignore_case():
    assert suggest("MAXBOOKS", ["name", "maxBooks"]) == "did you mean 'maxBooks'?"
    assert suggest("anything", []) == "none is expected"


# Durations and quantities


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("9ms", 0.009), ("1m30s", 90), ("1h 1m", 3660), (".5s", 0.5), (90, 90), ("1.5", 1.5), (0, 0)],
)
def test_a_duration_is_read_as_seconds(written, seconds):
    assert parse_duration(written) == seconds


@pytest.mark.parametrize(
    "written", ["", "soon", "1m30", "1d", "-1s", -1, True, None, math.nan, math.inf, "nan", [1]]
)
def test_a_bad_duration_is_rejected_with_an_example(written):
    with pytest.raises(ValueError, match="write one like 200ms"):
        parse_duration(written)


@pytest.mark.parametrize(
    ("written", "amount"),
    [
        (500, 500),
        ("1k", 1000),
        ("1.1k", 1100),
        ("2M", 2e6),
        ("10Gi", 10 * 2**30),
        ("1e3", 1000),
        (2**53 + 1, 2**53 + 1),
    ],
)
def test_a_quantity_is_read_with_its_suffix(written, amount):
    assert parse_quantity(written) == amount


@pytest.mark.parametrize("written", ["", "1.5", "1m", "10GB", -1, True, None, math.inf, "1e999"])
def test_a_bad_quantity_is_rejected_with_an_example(written):
    with pytest.raises(ValueError, match="write one like 500"):
        parse_quantity(written)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("parse", [parse_duration, parse_quantity])
@pytest.mark.parametrize("written", ["9" * 30, 10**400, "9" * 10**5 + "!"], ids=range(3))
def test_an_absurd_amount_is_rejected_at_once_and_never_taken_for_none(parse, written):
    with pytest.raises(ValueError, match="write"):
        parse(written)


@pytest.mark.parametrize("kind", [Limit, TimeLimit])
def test_no_limit_is_none_and_never_zero(kind):
    assert TypeAdapter(kind).validate_python("none") == math.inf
    with pytest.raises(ValidationError, match="for no limit, write none"):
        TypeAdapter(kind).validate_python(0)


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        *((Limit, written) for written in ("10Gi", "none")),
        *((TimeLimit, written) for written in ("100s", "200ms", "none", 1e-7, 1 / 3)),
        (Duration, 0),
    ],
)
def test_what_is_written_out_reads_back_the_same(kind, written):
    adapter = TypeAdapter(kind)
    value = adapter.validate_python(written)
    assert adapter.validate_json(adapter.dump_json(value)) == value
