"""Which URLs in a prompt an engine may fetch.

vLLM reads a URL with urllib3, and then fetches it with aiohttp or requests. Parsers disagree on
odd URLs, so only a host written plainly is accepted: no user name, escape or backslash.
"""

import re
from collections.abc import Collection, Iterable
from typing import Annotated

from pydantic import AfterValidator

from router.errors import ApiError

ANY_HOST = "*"

_HOST = r"[a-z0-9_.-]+|\[[0-9a-f:]+\]"
_URL = re.compile(rf"https?://({_HOST})(:[0-9]{{1,5}})?([/?#]|\Z)", re.ASCII | re.IGNORECASE)


def host_of(url: str) -> str | None:
    return match[1].lower() if (match := _URL.match(url)) else None


def check_media(urls: Iterable[str], allowed: Collection[str]) -> None:
    for url in urls:
        if url[:5].lower() == "data:":
            continue
        if not (host := host_of(url)):
            raise _refusal("A media URL should begin with data:, or with http(s):// and a host.")
        if host not in allowed and ANY_HOST not in allowed:
            raise _refusal(
                f"Media is not fetched from {host[:253]}, which is not in allowedMediaDomains. "
                "Send it as a data: URL."
            )


def _refusal(message: str) -> ApiError:
    return ApiError.of(403, "media_not_allowed", message)


def _check_host(written: str) -> str:
    if (host := written.strip().lower()) != ANY_HOST and not re.fullmatch(_HOST, host):
        raise ValueError(
            "should be one host in ASCII, such as images.example.com, with no scheme, port or "
            'path; or "*" alone, for any host'
        )
    return host


MediaHost = Annotated[str, AfterValidator(_check_host)]
