import math

import pytest
from pydantic import TypeAdapter, ValidationError

from policies.settings import Duration, Limit, TimeLimit, parse_duration, parse_quantity


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("9ms", 0.009), ("1m30s", 90), ("1h 1m", 3660), (".5s", 0.5), (90, 90), ("1.5", 1.5), (0, 0)],
)
def test_durations(written, seconds):
    assert parse_duration(written) == seconds


@pytest.mark.parametrize(
    "written", ["", "soon", "1m30", "1d", "-1s", -1, True, None, math.nan, math.inf, "nan", [1]]
)
def test_what_is_not_a_duration(written):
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
def test_quantities(written, amount):
    assert parse_quantity(written) == amount


@pytest.mark.parametrize("written", ["", "1.5", "1m", "10GB", -1, True, None, math.inf, "1e999"])
def test_what_is_not_a_quantity(written):
    with pytest.raises(ValueError, match="write one like 500"):
        parse_quantity(written)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("parse", [parse_duration, parse_quantity])
@pytest.mark.parametrize("written", ["9" * 30, 10**400, "9" * 10**5 + "!"], ids=range(3))
def test_an_absurd_amount_is_refused_at_once_and_never_taken_for_none(parse, written):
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
