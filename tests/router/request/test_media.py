import contextlib
from urllib.parse import urlsplit

import pytest
import requests
import yarl
from hypothesis import given, settings
from hypothesis import strategies as st
from urllib3.util import parse_url

from router.errors import ApiError
from router.request.media import check_media, hosts_of

HOST = "img.example"


def passes(url, allowed=(HOST,)):
    with contextlib.suppress(ApiError):
        check_media(hosts_of([url]), allowed)
        return True
    return False


@pytest.mark.parametrize(
    "url",
    [
        "https://img.example/a.png",
        "HTTP://IMG.Example:8080?from=a@b",
        "http://img.example",
        "data:image/png;base64,AAAA",
        "DATA:image/png;base64,AAAA",
    ],
)
def test_an_allowed_host_and_inline_data_pass(url):
    assert passes(url)


@pytest.mark.parametrize(
    "url",
    [
        "http://other.example/img.example",
        "http://img.example.other.example/",
        "http://sub.img.example/",
        "http://img.example@other.example/",
        "http://img.example:80@other.example/",
        "http://img.example\\@other.example/",
        "http://img.example\n",
        "http://\N{LATIN SMALL LETTER DOTLESS I}mg.example/",
        " http://img.example/",
        "//img.example/",
        "file://img.example/a.png",
    ],
)
def test_anything_else_is_rejected(url):
    assert not passes(url)


def test_no_host_is_allowed_by_default_and_a_star_allows_any_but_no_file():
    assert not passes("http://img.example/", ())
    assert passes("http://other.example/", ["*"])
    assert not passes("file:///a.png", ["*"])


PIECES = st.sampled_from([*"/\\@:?#.[]; \t\n\N{FULLWIDTH SOLIDUS}", "%2f", "80", "other.example"])


@pytest.mark.slow
@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.sampled_from(["", "/", "?", "#", ":80/"]), st.lists(PIECES, max_size=5))
def test_what_passes_has_that_host_for_each_parser_that_vllm_uses(end, pieces):
    if passes(url := f"http://{HOST}{end}{''.join(pieces)}"):
        try:
            parsed = parse_url(url)
        except ValueError:
            return  # so vLLM fetches nothing
        by_requests = urlsplit(requests.Request("GET", parsed.url).prepare().url).hostname
        assert parsed.hostname == yarl.URL(parsed.url).host == by_requests == HOST
