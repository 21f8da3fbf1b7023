"""Writes an answer to an HTTP client, or an error in the form of the API that it called."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from starlette.types import Send

from router.errors import ApiError
from router.relay.outbox import STREAM_HEADERS
from router.relay.stream import error_in, fields_of, frame_event
from router.request.agents import Agent
from router.request.body import ANTHROPIC_ROUTES, JSON_ERRORS, Route

EPP_QUEUE_HEADER = b"x-llm-d-flow-queue-duration-ms"  # llm-d's name for `x-sluice-queue-ms`
# The server keeps whatever it is given for as long as the connection lasts, read or not.
LARGEST_WRITE = 2**20

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# vLLM's ways to say that a prompt is longer than the model's context.
_PAST_CONTEXT = re.compile(r"maximum (context|model) length|exceeds the max_model_len")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class HttpSink:
    """Writes an answer, or an error in its place, to an HTTP client."""

    __slots__ = ("_last_events", "_send", "_send_timeout", "_started", "write_now")

    def __init__(
        self, send: Send, send_timeout: float, write_now: Callable[[bytes], bool] | None = None
    ) -> None:
        self.write_now = write_now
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
            for at in range(0, len(rest) or 1, LARGEST_WRITE):
                piece, more = rest[at : at + LARGEST_WRITE], at + LARGEST_WRITE < len(rest)
                async with asyncio.timeout(self._send_timeout):
                    if head and not at:
                        await self.start(*head)
                    await self._send(
                        {"type": "http.response.body", "body": piece, "more_body": more}
                    )
                if more:  # a client that keeps up would otherwise have the loop to itself
                    await asyncio.sleep(0)

    async def fail(self, route: Route, error: ApiError, agent: Agent | None = None) -> None:
        """Send an error: as the whole response, or as the last event if a stream has begun."""
        if agent is Agent.CLAUDE_CODE:
            error = _for_claude_code(error, self._started)
        elif agent is Agent.CODEX and route is Route.RESPONSES:
            if self._started or _is_past_context(error):  # it knows the latter only as an event
                head = None if self._started else (STREAM_HEADERS, 200)
                return await self.end(_failed_event(error), head)
            error = _for_codex(error)
        if self._started:
            return await self.end(_error_event(route, error, self._last_events))
        headers, body = error_reply(route, error)
        return await self.end(body, (headers | {"content-length": str(len(body))}, error.status))


# Coding agents decide by an error's form whether to retry, to compact, or to end the turn.


def _for_claude_code(error: ApiError, in_stream: bool) -> ApiError:
    """Return an error as Claude Code needs it.

    It compacts on Anthropic's own words. After any event but `overloaded_error` it asks again
    without streaming, and then gets no keep-alive.
    """
    if _is_past_context(error):
        message = f"prompt is too long: {_error_details(error)['message']}"
        return replace(error, body=ApiError.bad_request(message).body)
    return replace(error, status=503) if in_stream and error.is_transient else error


def _for_codex(error: ApiError) -> ApiError:
    """Return an error response as Codex needs it.

    It ignores `x-should-retry`. It retries a 503 best, and a 429 only if that has `Retry-After`.
    """
    if error.status != 429:
        return error
    if error.is_transient:
        return replace(error, status=503)
    return replace(error, headers={k: v for k, v in error.headers.items() if k != "retry-after"})


def _failed_event(error: ApiError) -> bytes:
    """Return the event that ends Codex's stream. It reads the wait out of the message."""
    message = _error_details(error)["message"]
    if _is_past_context(error):
        code = "context_length_exceeded"
    elif not error.is_transient:
        code = "invalid_prompt"  # it shows the message, and does not retry
    elif error.retry_after:
        code, message = "rate_limit_exceeded", f"{message} Try again in {error.retry_after}s."
    else:
        code = "server_error"
    response = {"status": "failed", "error": {"code": code, "message": message}}
    event = {"type": "response.failed", "response": response}
    return frame_event(msgspec.json.encode(event), b"response.failed")


def _is_past_context(error: ApiError) -> bool:
    return error.status == 400 and bool(_PAST_CONTEXT.search(_error_details(error)["message"]))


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
