"""The inference routes, in plain ASGI: they carry every token, so they skip the framework."""

import asyncio
import contextlib
import re
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.config.bounds import Bounds, config_problem, config_shape
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.relay.stream import error_in, fields_of, frame
from router.request.body import ANTHROPIC, UNREADABLE, Body, Route
from router.request.caller import Caller, id_among

# MERGED upload:
# MERGED Takes in an HTTP request, within its bounds.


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


# MERGED dialects:
# MERGED An error in the form of the API that was called. Inside the router, all are in OpenAI's.


_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


def error_reply(route: Route, error: ApiError) -> tuple[dict[str, str], bytes]:
    if route not in ANTHROPIC:
        return error.headers, error.body
    return error.headers | {"content-type": "application/json"}, _anthropic(error)


def error_event(route: Route, error: ApiError, last_events: bytes) -> bytes:
    """With no closing event after it. The official clients raise it."""
    if route in ANTHROPIC:
        return frame(_anthropic(error), b"error")
    if route is not Route.RESPONSES:
        return frame(_openai(error))
    # The API's reference has the fields at the top; OpenAI's clients look for `error`.
    details = _details(error)
    fields = {"code": error.reason, "message": details["message"], "param": details.get("param")}
    fields["sequence_number"] = 1 + max(map(int, _SEQUENCE_NUMBER.findall(last_events)), default=-1)
    return frame(msgspec.json.encode({"type": "error", **fields, "error": details}), b"error")


def _openai(error: ApiError) -> bytes:
    """A client takes an event with no `error` for one more chunk, and the stream for finished."""
    if error_in(fields_of(error.body) or {}):
        return error.body.replace(b"\r", b"")  # which would end the event's line
    return msgspec.json.encode({"error": {"code": error.reason} | _details(error)})


def _anthropic(error: ApiError) -> bytes:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_TYPES.get(error.status, other)
    details = {"type": kind, "message": _details(error)["message"]}
    return msgspec.json.encode({"type": "error", "error": details})


def _details(error: ApiError) -> dict[str, Any]:
    """An engine's own error may be anything."""
    try:
        body = msgspec.json.decode(error.body, type=dict[str, Any])
    except UNREADABLE:
        body = {}
    details = body.get("error", body)
    if isinstance(details, dict) and isinstance(details.get("message"), str):
        return details
    return {"message": error.body.decode(errors="replace") or f"Status {error.status}."}


EPP_QUEUE_MS = b"x-llm-d-flow-queue-duration-ms"


class _Response:
    __slots__ = ("_last", "_send", "_started", "_timeout")

    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._started, self._last = False, b""

    async def start(self, headers: dict[str, str], status: int = 200) -> None:
        encoded = [(key.encode(), text.encode(errors="replace")) for key, text in headers.items()]
        if "x-sluice-replica" in headers:
            encoded.append((EPP_QUEUE_MS, headers.get("x-sluice-queue-ms", "0").encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        self._started = True

    async def write(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": True})
        self._last = events

    async def end(self, rest: bytes, head: tuple[dict[str, str], int] | None = None) -> None:
        """If the reader never takes it, the server closes the connection on an unfinished body."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                if head:
                    await self.start(*head)
                await self._send({"type": "http.response.body", "body": rest})

    async def fail(self, route: Route, error: ApiError) -> None:
        if self._started:
            return await self.end(error_event(route, error, self._last))
        headers, body = error_reply(route, error)
        return await self.end(body, (headers | {"content-length": str(len(body))}, error.status))


async def infer(front: FrontEnd, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
    response = _Response(send, front.config.bounds.send_timeout)
    try:
        caller, body = await _read_request(front, route, scope, receive)
        with _UntilDeparture(receive):
            await response.end(await front.serve(body, caller, response))
    except ApiError as error:
        await response.fail(route, error)
    except ClientDisconnect:
        pass


class _UntilDeparture:
    """Ends its block when the client leaves. Serve does too, but a header can switch that off."""

    __slots__ = ("_departure", "_left", "_task")

    def __init__(self, receive: Receive) -> None:
        self._task = asyncio.current_task()
        self._departure = asyncio.ensure_future(receive())
        self._left = False

    def __enter__(self) -> None:
        self._departure.add_done_callback(self._leave)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        self._departure.remove_done_callback(self._leave)
        self._departure.cancel()
        return bool(self._left and task and not task.uncancel() and kind is asyncio.CancelledError)

    def _leave(self, _: object) -> None:
        self._left = bool(self._task and self._task.cancel())


async def _read_request(
    front: FrontEnd, route: Route, scope: Scope, receive: Receive
) -> tuple[Caller, Body]:
    tenant, bounds = None, front.config.bounds
    try:
        check_head(scope, bounds)
        tenant = (caller := front.identify(scope["headers"])).tenant
        return caller, Body(route, await read_body(scope, receive, bounds), bounds)
    except ApiError as error:
        front.turn_away(error, id_among(scope["headers"]), tenant)
        raise
