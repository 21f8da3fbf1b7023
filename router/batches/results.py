"""A line's result, written as in OpenAI's output and error files."""

from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from router.batches.records import Problem, Usage
from router.errors import ApiError
from router.relay.stream import fields_of, is_utf8
from router.request.body import JSON_ERRORS
from router.request.record import RequestRecord

# A reader would end the line at any of these. JSON has the first two only between its values.
_LINE_ENDS = {b"\n": b" ", b"\r": b" "} | {
    end.encode(): b"\\u%04x" % ord(end) for end in "\x85\u2028\u2029"
}


@dataclass(frozen=True, slots=True)
class Result:
    """What came of one line, until it is on the disk."""

    text: bytes
    answered: bool
    record: RequestRecord | None  # by which it is billed, if it reached a queue
    reasoning_tokens: int = 0

    @property
    def usage(self) -> Usage:
        if not (record := self.record):
            return Usage()
        return Usage(
            record.input_tokens, record.cached_tokens, record.output_tokens, self.reasoning_tokens
        )


def result_of(
    request_id: str,
    custom_id: str,
    outcome: bytes | ApiError | Problem,
    record: RequestRecord | None,
) -> Result:
    """Return the result of a line that got an answer or an error, or that its job has given up."""
    response = error = None
    if isinstance(outcome, Problem):
        error = {"code": outcome.code, "message": outcome.message}
    elif isinstance(outcome, ApiError):
        body, message = _read_error(outcome)
        response = {"status_code": outcome.status, "request_id": request_id, "body": body}
        error = {"code": outcome.reason, "message": message}
    else:
        response = {"status_code": 200, "request_id": request_id, "body": Raw(outcome)}
    fields = {"id": request_id, "custom_id": custom_id, "response": response, "error": error}
    text = msgspec.json.encode(fields)
    for end, harmless in _LINE_ENDS.items():
        text = text.replace(end, harmless)
    reasoning = _reasoning_tokens(outcome) if isinstance(outcome, bytes) else 0
    return Result(text + b"\n", not error, record, reasoning)


class _Details(Struct):
    reasoning_tokens: int | None = None


class _Usage(Struct):
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Answer(Struct):
    usage: _Usage | None = None


class _Error(Struct):
    message: str = ""
    error: "_Error | None" = None


def _reasoning_tokens(answer: bytes) -> int:
    try:
        usage = msgspec.json.decode(answer, type=_Answer).usage or _Usage()
    except JSON_ERRORS:
        return 0
    details = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    return details.reasoning_tokens or 0


def _read_error(error: ApiError) -> tuple[object, str]:
    """Return an error's body as JSON, and its message, whatever an engine may have sent."""
    text = error.body.decode(errors="replace")
    if not is_utf8(error.body) or fields_of(error.body) is None:
        return {"error": {"message": text}}, text
    try:
        read = msgspec.json.decode(error.body, type=_Error)
    except JSON_ERRORS:
        read = _Error()
    return Raw(error.body), (read.error or read).message or text
