import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.errors import ApiError
from router.request.body import Body, Route
from router.request.outline import LEAST_BYTES, LONG_STRING, MAX_BACKSLASHES, MAX_QUOTES, outline_of

PADDING = "x" * LEAST_BYTES
SHORT = st.text('"\\[]{},:é\n', max_size=6)
TEXT = SHORT | st.builds(lambda start, end: start + "x" * LONG_STRING + end, SHORT, SHORT)
JSON = st.recursive(
    st.none() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(SHORT, inner, max_size=4),
    max_leaves=10,
)


def emptied(value):
    if isinstance(value, dict):
        return {key: emptied(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(emptied, value))
    return "" if value and len(value) >= LONG_STRING else value


@settings(derandomize=True, max_examples=150, deadline=None)
@given(JSON, st.booleans())
def test_only_long_strings_are_emptied_whatever_they_hold(value, escaped):
    data = json.dumps([value, PADDING], ensure_ascii=escaped).encode()
    assert json.loads(outline_of(data)) == emptied([value, PADDING])


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([PADDING, "\\" * 20]).encode(),
        json.dumps([PADDING, *[""] * MAX_QUOTES]).encode(),
        json.dumps([PADDING, "\n" * 2 * MAX_BACKSLASHES]).encode(),
        json.dumps([PADDING]).encode("utf-16"),
        json.dumps([PADDING]).encode()[:-2],
    ],
    ids=["backslashes", "quotes", "escapes", "utf-16", "cut short"],
)
def test_a_text_that_cannot_be_outlined_quickly_is_its_own_outline(data):
    assert outline_of(data) == data


def test_no_long_text_hides_a_url_or_a_depth():
    text = {"type": "text", "text": PADDING + '"\\'}
    picture = {"image_url": {"url": f"http://example.com/{PADDING}"}}
    fields = {"messages": [{"content": [text, picture]}]}
    assert Body(Route.CHAT, json.dumps(fields).encode()).media_hosts == ("example.com",)
    fields["deep"] = json.loads("[" * 200 + "]" * 200)
    with pytest.raises(ApiError) as refusal:
        Body(Route.CHAT, json.dumps(fields).encode())
    assert refusal.value.reason == "body_too_deep"
