"""Takes in an HTTP request, within its bounds."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from router.bounds import Bounds, config_problem, config_shape
from router.errors import ApiError


def check_head(scope: Scope, bounds: Bounds) -> None:
    size = len(scope["path"]) + len(scope["query_string"])
    size += sum([len(name) + len(value) for name, value in scope["headers"]])
    if size > bounds.max_header_bytes:
        raise bounds.refusal("maxHeaderBytes")


async def read_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    if (data := await _read(scope, receive, bounds.max_body_bytes, bounds)) is None:
        raise bounds.refusal("maxBodyBytes")
    return data


async def read_admin_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    """It has a config's limits, so that a low `maxBodyBytes` can always be raised again."""
    most = config_shape()
    data = await _read(scope, receive, most.size, bounds)
    if excess := "size" if data is None else most.passed_by_json(data):
        raise ApiError.of(413, "config_too_large", f"The body {config_problem(excess)}.")
    return data or b""


async def _read(scope: Scope, receive: Receive, limit: float, bounds: Bounds) -> bytes | None:
    """None if it is over the limit. The server drops the rest, so the client can read our reply."""
    declared = dict(scope["headers"]).get(b"content-length", b"")
    if declared.isdigit() and float(declared) > limit:
        return None
    parts, size = [], 0
    try:
        async with asyncio.timeout(bounds.upload_timeout):
            while (message := await receive())["type"] == "http.request":
                parts.append(message.pop("body", b""))  # Serve holds on to the last message
                if (size := size + len(parts[-1])) > limit:
                    return None
                if not message.get("more_body"):
                    return b"".join(parts)
    except TimeoutError:
        error = bounds.refusal("uploadTimeout")
        error.headers["connection"] = "close"
        raise error from None
    raise ClientDisconnect
