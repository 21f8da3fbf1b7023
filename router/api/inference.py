"""Serves an inference request over HTTP: reads it, and writes its answer or its error.

This is plain ASGI, with no framework, because every token passes through it.
"""

import asyncio
import contextlib
import re
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.config.bounds import Bounds, config_bounds, config_problem
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.relay.stream import error_in, fields_of, frame_event
from router.request.body import ANTHROPIC_ROUTES, JSON_ERRORS, Body, Route
from router.request.caller import Caller, id_from_headers

EPP_QUEUE_HEADER = b"x-llm-d-flow-queue-duration-ms"  # llm-d's name for `x-sluice-queue-ms`

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


async def infer(front: FrontEnd, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve one inference request, from its first byte to the last of its answer."""
    sink = _HttpSink(send, front.config.bounds.send_timeout)
    try:
        caller, body = await _read_request(front, route, scope, receive)
        with _UntilDisconnect(receive):
            await sink.end(await front.serve(body, caller, sink))
    except ApiError as error:
        await sink.fail(route, error)
    except ClientDisconnect:
        pass


# Reading the request.


async def _read_request(
    front: FrontEnd, route: Route, scope: Scope, receive: Receive
) -> tuple[Caller, Body]:
    """Identify the caller, and only then read the body. A rejection is reported to the Router."""
    bounds = front.config.bounds
    tenant = None
    try:
        check_header_size(scope, bounds)
        caller = front.identify(scope["headers"])
        tenant = caller.tenant
        return caller, Body(route, await read_body(scope, receive, bounds), bounds)
    except ApiError as error:
        front.reject_early(error, id_from_headers(scope["headers"]), tenant)
        raise


def check_header_size(scope: Scope, bounds: Bounds) -> None:
    """Raise a 431 if the path, query and headers together are over `maxHeaderBytes`."""
    size = len(scope["path"]) + len(scope["query_string"])
    size += sum([len(name) + len(value) for name, value in scope["headers"]])
    if size > bounds.max_header_bytes:
        raise bounds.error_for("maxHeaderBytes")


async def read_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    """Return an inference request's body, or raise ApiError if it is too large or too slow."""
    data = await _read_up_to(bounds.max_body_bytes, scope, receive, bounds)
    if data is None:
        raise bounds.error_for("maxBodyBytes")
    return data


async def read_admin_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    """Return an admin request's body, or raise ApiError if it is too large or too slow.

    Its size is bounded as a config's is, so that a low `maxBodyBytes` can always be raised again.
    """
    most = config_bounds()
    data = await _read_up_to(most.size, scope, receive, bounds)
    exceeded = "size" if data is None else most.exceeded_by_json(data)
    if exceeded:
        raise ApiError.of(413, "config_too_large", f"The body {config_problem(exceeded)}.")
    return data or b""


async def _read_up_to(limit: float, scope: Scope, receive: Receive, bounds: Bounds) -> bytes | None:
    """Return the body, or None as soon as it is known to be over `limit` bytes.

    The server then discards the rest of it, so the client can still read the error.
    """
    declared = dict(scope["headers"]).get(b"content-length", b"")
    if declared.isdigit() and float(declared) > limit:
        return None
    parts = []
    size = 0
    try:
        async with asyncio.timeout(bounds.upload_timeout):
            while (message := await receive())["type"] == "http.request":
                parts.append(message.pop("body", b""))  # popped, as Serve keeps the last message
                size += len(parts[-1])
                if size > limit:
                    return None
                if not message.get("more_body"):
                    return b"".join(parts)
    except TimeoutError:
        error = bounds.error_for("uploadTimeout")
        error.headers["connection"] = "close"
        raise error from None
    raise ClientDisconnect


# Writing the answer.


class _HttpSink:
    """Writes an answer, or an error in its place, to an HTTP client."""

    __slots__ = ("_last_events", "_send", "_send_timeout", "_started")

    def __init__(self, send: Send, send_timeout: float) -> None:
        self._send = send
        self._send_timeout = send_timeout
        self._started = False
        self._last_events = b""

    async def start(self, headers: dict[str, str], status: int = 200) -> None:
        encoded = [(key.encode(), text.encode(errors="replace")) for key, text in headers.items()]
        if "x-sluice-replica" in headers:
            encoded.append((EPP_QUEUE_HEADER, headers.get("x-sluice-queue-ms", "0").encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        self._started = True

    async def write(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": True})
        self._last_events = events

    async def end(self, rest: bytes, head: tuple[dict[str, str], int] | None = None) -> None:
        """Send the last bytes of the response, after the headers and status in `head`, if given.

        If the client does not take them in time, the server closes the unfinished response.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._send_timeout):
                if head:
                    await self.start(*head)
                await self._send({"type": "http.response.body", "body": rest})

    async def fail(self, route: Route, error: ApiError) -> None:
        """Send an error: as the whole response, or as the last event if a stream has begun."""
        if self._started:
            await self.end(_error_event(route, error, self._last_events))
        else:
            headers, body = error_reply(route, error)
            await self.end(body, (headers | {"content-length": str(len(body))}, error.status))


class _UntilDisconnect:
    """Cancels its `with` block when the client disconnects, and swallows that cancellation.

    Serve cancels such a request too, but a header can switch that off.
    """

    __slots__ = ("_cancelled", "_disconnect", "_task")

    def __init__(self, receive: Receive) -> None:
        self._task = asyncio.current_task()
        self._disconnect = asyncio.ensure_future(receive())  # the only message after the body
        self._cancelled = False

    def __enter__(self) -> None:
        self._disconnect.add_done_callback(self._cancel_task)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        self._disconnect.remove_done_callback(self._cancel_task)
        self._disconnect.cancel()
        if not (self._cancelled and task):
            return False
        other_cancellations = task.uncancel()
        return kind is asyncio.CancelledError and not other_cancellations

    def _cancel_task(self, _: object) -> None:
        self._cancelled = bool(self._task and self._task.cancel())


# Writing an error in the form of the API that was called. Until here, each is in OpenAI's form.


def error_reply(route: Route, error: ApiError) -> tuple[dict[str, str], bytes]:
    """Return the headers and the body of an error response on this route."""
    if route not in ANTHROPIC_ROUTES:
        return error.headers, error.body
    return error.headers | {"content-type": "application/json"}, _anthropic_error(error)


def _error_event(route: Route, error: ApiError, last_events: bytes) -> bytes:
    """Return the event that ends a stream with an error, which the official clients raise.

    No closing event follows it.
    """
    if route in ANTHROPIC_ROUTES:
        return frame_event(_anthropic_error(error), b"error")
    if route is Route.RESPONSES:
        return frame_event(_responses_error(error, last_events), b"error")
    return frame_event(_openai_error(error))


def _openai_error(error: ApiError) -> bytes:
    """Return an error event's data for a chat or a completion, always with an `error` field.

    Without that field, a client would take it for one more chunk, and the stream for finished.
    """
    if error_in(fields_of(error.body) or {}):
        return error.body.replace(b"\r", b"")  # a CR would end the event's line
    return msgspec.json.encode({"error": {"code": error.reason} | _error_details(error)})


def _responses_error(error: ApiError, last_events: bytes) -> bytes:
    """Return an error event's data for the Responses API, numbered to follow `last_events`."""
    details = _error_details(error)
    last_number = max(map(int, _SEQUENCE_NUMBER.findall(last_events)), default=-1)
    return msgspec.json.encode(
        {
            "type": "error",
            "code": error.reason,
            "message": details["message"],
            "param": details.get("param"),
            "sequence_number": last_number + 1,
            "error": details,  # the API's reference has no such field, but OpenAI's clients need it
        }
    )


def _anthropic_error(error: ApiError) -> bytes:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_ERROR_TYPES.get(error.status, other)
    details = {"type": kind, "message": _error_details(error)["message"]}
    return msgspec.json.encode({"type": "error", "error": details})


def _error_details(error: ApiError) -> dict[str, Any]:
    """Return an error's fields, with a `message` among them whatever an engine may have sent."""
    try:
        body = msgspec.json.decode(error.body, type=dict[str, Any])
    except JSON_ERRORS:
        body = {}
    details = body.get("error", body)
    if isinstance(details, dict) and isinstance(details.get("message"), str):
        return details
    return {"message": error.body.decode(errors="replace") or f"Status {error.status}."}
