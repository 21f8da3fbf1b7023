"""Durations and quantities are read exactly or rejected, whatever is written."""

import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from policies.settings import Duration, Limit, parse_duration, parse_quantity
from tests.fuzz.budget import examples
from tests.fuzz.mutations import ODD_VALUES

PARTS = [*"0159.eE+-_ smhkKMGi\n\u0663\u00b2", "ms", "none", "9" * 200]
WRITTEN = st.one_of(
    st.lists(st.sampled_from(PARTS), max_size=6).map("".join),
    st.floats(),
    st.integers(),
    st.sampled_from(ODD_VALUES),
)
KINDS = [TypeAdapter(Duration), TypeAdapter(Limit)]


@pytest.mark.slow
@examples(400)
@given(WRITTEN)
def test_anything_is_rejected_or_reads_back_the_same(written):
    for kind in KINDS:
        try:
            value = kind.validate_python(written)
        except ValidationError:
            continue
        assert 0 <= value < 2**63 or (value == math.inf and "none" in written)
        assert kind.validate_python(kind.dump_python(value)) == value


@examples(100)
@given(st.tuples(*[st.integers(0, 9999)] * 4))
def test_a_duration_is_the_sum_of_its_parts(parts):
    hours, minutes, seconds, ms = parts
    exact = 3600 * hours + 60 * minutes + seconds + Fraction(ms, 1000)
    assert parse_duration(f"{hours}h{minutes}m{seconds}s{ms}ms") == float(exact)


@examples(100)
@given(st.integers(0, 2**62))
def test_a_quantity_is_exact(amount):
    thousands = f"{amount // 1000}.{amount % 1000:03}k"
    assert parse_quantity(amount) == parse_quantity(thousands) == amount
