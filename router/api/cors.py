"""Lets the pages of the listed origins call the API from a browser, and no other page."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from router.errors import ApiError

# A page can read only these of an answer's headers, besides a few standard ones.
EXPOSED_HEADERS = (
    *("x-request-id", "x-sluice-replica", "x-sluice-queue-ms", "metadata"),
    *("x-llm-d-flow-queue-duration-ms", "x-llm-d-request-dropped-reason"),
    *("retry-after", "retry-after-ms", "x-should-retry"),
    *(
        f"x-ratelimit-{figure}-{kind}"
        for figure in ("limit", "remaining", "reset")
        for kind in ("requests", "tokens")
    ),
)


def with_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Return an app that answers preflights, and marks its answers for these origins.

    Any request header is allowed, since each release of the official clients adds some.
    """
    return CORSMiddleware(
        app,
        allow_origins=list(origins),
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=EXPOSED_HEADERS,
    )


def check_origin(scope: Scope, origins: Collection[str]) -> None:
    """Raise a 403 for a preflight from an origin that is not listed, or a POST that needs none.

    A browser lets any page send a form or plain text without asking, which would run a model.
    """
    headers = Headers(scope=scope)
    origin = headers["origin"]
    if origin in origins or "*" in origins or headers.get("sec-fetch-site") == "same-origin":
        return
    has_key = "authorization" in headers or "x-api-key" in headers
    is_json = headers.get("content-type", "").lower().startswith("application/json")
    if scope["method"] == "OPTIONS" or (scope["method"] == "POST" and not (has_key or is_json)):
        message = f"The origin {origin[:200]!r} is not in allowedOrigins."
        raise ApiError.of(403, "origin_not_allowed", message)
