"""An error in the form of the API that was called. Inside the router, all are in OpenAI's."""

import re
from typing import Any

import msgspec

from router.errors import ApiError
from router.relay.body import UNREADABLE
from router.relay.events import error_in, fields_of, frame
from router.relay.route import ANTHROPIC, Route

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
