"""Finds the hosts from which an engine would fetch a request's media, and checks them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated

import msgspec
from msgspec import Raw
from pydantic import AfterValidator

from router.errors import ApiError

ANY_HOST = "*"
ODD_URL = ""  # stands for the host of a URL that is not written plainly
MAX_HOSTS = 1024  # in one request
MAX_HOST_LENGTH = 253

# The fields of a body that can hold content parts, on any route.
_PROMPT_FIELDS = frozenset(
    """
    messages system input inputs previous_input_messages
    query queries documents items text_1 text_2 data_1 data_2
    """.split()  # noqa: SIM905
)
_LIST_FIELDS = frozenset({"images", "audio", "videos"})  # on some routes, lists of bare URLs
_PLUGIN_FIELD = "data"  # only the engine's input plugin knows its layout
MEDIA_FIELDS = _PROMPT_FIELDS | _LIST_FIELDS | {_PLUGIN_FIELD}

# vLLM takes these with or without a `type`, as a string or as an object with a `url`.
_URL_FIELDS = frozenset({"image_url", "audio_url", "video_url", "source"})
_NESTING_FIELDS = frozenset({"content", "output"})

# vLLM reads a URL with urllib3, and then fetches it with aiohttp or requests. Parsers disagree on
# odd URLs, so only a host written plainly is accepted: no user name, escape or backslash.
_HOST = r"[a-z0-9_.-]++|\[[0-9a-f:]++\]"
_URL = re.compile(rf"https?://({_HOST})(:[0-9]{{1,5}})?([/?#]|\Z)", re.ASCII | re.IGNORECASE)
_ANY_URL = re.compile(r"\s*+[a-z][a-z0-9+.-]{0,30}://", re.IGNORECASE)


def find_media_hosts(outline: bytes, fields: Mapping[str, Raw], in_lists: bool) -> tuple[str, ...]:
    """Return each host from which an engine would fetch, for a body's outline and fields.

    `in_lists` says that its route also takes lists of bare URLs.
    """
    urls: list[str] = []
    if _may_have_urls(outline):
        for name in _PROMPT_FIELDS & fields.keys():
            urls += _urls_in_parts(msgspec.json.decode(fields[name]))
    for name in _LIST_FIELDS & fields.keys() if in_lists else ():
        urls += msgspec.json.decode(fields[name], type=list[str] | None) or ()
    if _PLUGIN_FIELD in fields:
        urls += _urls_anywhere(msgspec.json.decode(fields[_PLUGIN_FIELD]))
    return hosts_of(urls)


def hosts_of(urls: Iterable[str]) -> tuple[str, ...]:
    """Return each host once. Only `data:` URLs are left out, so no odd scheme passes unseen."""
    matches = (_URL.match(url) for url in urls if url and url[:5].lower() != "data:")
    hosts = {m[1].lower() if m and len(m[1]) <= MAX_HOST_LENGTH else ODD_URL for m in matches}
    if len(hosts) > MAX_HOSTS:
        raise _rejection(f"The request has media from over {MAX_HOSTS:,} hosts.")
    return tuple(sorted(hosts))


def check_media(hosts: Iterable[str], allowed: Collection[str]) -> None:
    """Raise if a prompt would make an engine fetch from a host that is not `allowed`."""
    for host in hosts:
        if host == ODD_URL:
            raise _rejection("A media URL should begin with data:, or with http(s):// and a host.")
        if host not in allowed and ANY_HOST not in allowed:
            raise _rejection(
                f"Media is not fetched from {host}, which is not in allowedMediaDomains. "
                "Send it as a data: URL."
            )


def _rejection(message: str) -> ApiError:
    return ApiError.of(403, "media_not_allowed", message)


def _may_have_urls(data: bytes) -> bool:
    """Return False if no content part can hold a URL, which is far quicker than parsing them.

    Each URL is under a key that ends in `url`, whose letters JSON may also write as escapes.
    """
    return b'url"' in data or (b"\\" in data and (b"\\u007" in data or b"\\u006" in data))


def _urls_in_parts(node: object) -> Iterator[str]:
    if isinstance(node, list):
        for each in node:
            yield from _urls_in_parts(each)
    elif isinstance(node, dict):
        for name, value in node.items():
            if name in _NESTING_FIELDS:
                yield from _urls_in_parts(value)
            elif name in _URL_FIELDS:
                url = _url_of_field(name, value)
                if isinstance(url, str):
                    yield url


def _url_of_field(name: str, value: object) -> object:
    if isinstance(value, dict):
        return value.get("url")
    return None if name == "source" else value


def _urls_anywhere(node: object) -> Iterator[str]:
    if isinstance(node, list | dict):
        for each in node.values() if isinstance(node, dict) else node:
            yield from _urls_anywhere(each)
    elif isinstance(node, str) and _ANY_URL.match(node):
        yield node


def _check_host(written: str) -> str:
    host = written.strip().lower()
    if host != ANY_HOST and not re.fullmatch(_HOST, host):
        raise ValueError(
            "should be one host in ASCII, such as images.example.com, with no scheme, port or "
            'path; or "*" alone, for any host'
        )
    return host


MediaHost = Annotated[str, AfterValidator(_check_host)]  # an entry of `allowedMediaDomains`
