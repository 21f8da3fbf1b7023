import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.config.bounds import JsonBounds

TEXT = st.text('"\\[]{},:é\n', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)
ANY = JsonBounds(math.inf, math.inf, math.inf, math.inf)


def measured(value):
    """Return the depth, values and parts of a value, counted the slow and obvious way."""
    if not isinstance(value, list | dict):
        return 0, 1, int(isinstance(value, str))
    keys, inner = (len(value), value.values()) if isinstance(value, dict) else (0, value)
    depths, values, parts = zip((0, 0, keys), *map(measured, inner), strict=True)
    return 1 + max(depths), max(sum(values), 1), 1 + sum(parts)


@pytest.mark.slow
@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON, st.booleans())
def test_each_measure_is_exact_whatever_the_strings_hold(value, escaped):
    assert_measured_exactly([value], escaped)


def test_marks_and_escapes_inside_strings_are_not_counted():
    assert_measured_exactly([{'a"[': ["{,\\", 1, []]}, None], escaped=True)


def assert_measured_exactly(value, escaped):
    data = json.dumps(value, ensure_ascii=escaped).encode()
    exact = JsonBounds(len(data), *measured(value))
    assert exact.exceeded_by_json(data) is exact.exceeded_by(value) is None
    for name, count in exact._asdict().items():
        lower = ANY._replace(**{name: count - 1})
        assert lower.exceeded_by_json(data) == name
        assert lower.exceeded_by(value) == name or name in ("size", "parts")
