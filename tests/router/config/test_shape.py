import json
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from router.config.bounds import Shape

TEXT = st.text('"\\[]{},:é\n', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)
ANY = Shape(math.inf, math.inf, math.inf, math.inf)


def measured(value):
    """Its depth, values and parts."""
    if not isinstance(value, list | dict):
        return 0, 1, int(isinstance(value, str))
    keys, inner = (len(value), value.values()) if isinstance(value, dict) else (0, value)
    depths, values, parts = zip((0, 0, keys), *map(measured, inner), strict=True)
    return 1 + max(depths), max(sum(values), 1), 1 + sum(parts)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON, st.booleans())
def test_each_measure_is_exact_whatever_the_strings_hold(value, escaped):
    value = [value]
    data = json.dumps(value, ensure_ascii=escaped).encode()
    exact = Shape(len(data), *measured(value))
    assert exact.passed_by_json(data) is exact.passed_by(value) is None
    for name, count in exact._asdict().items():
        lower = ANY._replace(**{name: count - 1})
        assert lower.passed_by_json(data) == name
        assert lower.passed_by(value) == name or name in ("size", "parts")
