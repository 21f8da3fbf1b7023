"""Reads and writes server-sent events, and defines the structs into which their JSON is read."""

from codecs import BOM_UTF8
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from router.relay.token_count import Usage
from router.request.body import JSON_ERRORS, Fields, read_fields

MAX_ID_BYTES = 200  # of an answer's id, if it is to be remembered

_LF = ord("\n")  # as a number, which is quicker to search for
_ABSENT = Raw(b"null")
_EVENT_FIELDS = (b"data", b"event", b"id", b"retry", b"")  # a comment is a line with no name
# An unstreamed answer has one of these, on whatever route. Only `_MAY_BE_EMPTY` may hold nothing.
_MAY_BE_EMPTY = frozenset(
    {"output", "content", "text", "results", "prompt", "tokens", "input_tokens"}
)
_ANSWER_FIELDS = _MAY_BE_EMPTY | {"choices", "data", "embeddings", "answers"}
_ABORTS = frozenset({"abort", "error"})
_EMPTY_VALUES = (b"null", b'""', b"[]", b"{}")
_OPENING_FIELDS = frozenset(
    {"index", "role", "delta", "prompt_token_ids", "content_filter_results"}
)
_read_choices = msgspec.json.Decoder(list[Fields]).decode

Payload = TypeVar("Payload", bound=Struct)


class EventSplitter:
    """Finds the events in a stream of bytes, wherever it is split and however its lines end."""

    __slots__ = ("_after_cr", "partial")

    def __init__(self) -> None:
        self.partial = bytearray()  # the start of an event whose end has not come
        self._after_cr = False  # whether the last piece ended in CR, which may be half of CRLF

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that `data` completes, with LF between their lines and none after."""
        if self._after_cr and data:
            data = data.removeprefix(b"\n")
            self._after_cr = False
        if b"\r" in data:
            self._after_cr = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        unsearched = max(len(self.partial) - 1, 0)
        pending: bytes | bytearray = data
        if self.partial:
            pending = self.partial
            pending += data
        events = []
        start = 0
        with memoryview(pending) as view:  # so that a large event is copied only once
            while (end := _find_end(pending, max(start, unsearched))) >= 0:
                if end > start:
                    events.append(bytes(view[start:end]).removeprefix(BOM_UTF8).lstrip(b"\n"))
                start = end + 2
            if start or pending is data:
                self.partial = bytearray(view[start:])
        return events


def _find_end(data: bytes | bytearray, start: int) -> int:
    """Find the blank line after an event. One byte is found twenty times as fast as two."""
    line_end = data.find(_LF, start)
    return line_end if line_end < 0 else data.find(b"\n\n", line_end)


def frame_event(payload: bytes, name: bytes = b"") -> bytes:
    """Return the event that carries `payload` as its data, ready to send."""
    data = b"data: " + payload.replace(b"\n", b"\ndata: ") + b"\n\n"
    return b"event: %b\n%b" % (name, data) if name else data


def payload_of(event: bytes) -> bytes | None:
    """Return an event's data, or None if it has none, as with a comment."""
    if _LF not in event:
        return event[5:].strip() if event.startswith(b"data:") else None
    data = [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(data) if data else None


def is_well_formed(event: bytes) -> bool:
    """Return whether an event is UTF-8, and each of its lines is a known field or a comment.

    A client would silently skip any other line, and so lose whatever was garbled into it.
    """
    if not is_utf8(event):
        return False
    if _LF not in event and event.startswith(b"data:"):
        return True
    return all(line.partition(b":")[0] in _EVENT_FIELDS for line in event.split(b"\n"))


def is_utf8(data: bytes) -> bool:
    """Return whether bytes are UTF-8. The JSON decoders do not check the parts that they skip."""
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def fields_of(payload: bytes | Raw) -> Fields | None:
    """Return the fields of a JSON object, left unparsed, or None if the payload is not one."""
    try:
        return read_fields(payload)
    except JSON_ERRORS:
        return None


def error_in(fields: Fields) -> object:
    """Return the value of a payload's `error` field: None if it has none, True if it is unreadable.

    The field is read by itself, so that no odd field beside it can hide it.
    """
    try:
        return msgspec.json.decode(fields["error"]) if "error" in fields else None
    except JSON_ERRORS:
        return True


def is_answer(fields: Fields) -> bool:
    """Return whether a JSON object holds what a model or its tokenizer gives, and no error."""
    return not error_in(fields) and any(
        fields[name] != _ABSENT if name in _MAY_BE_EMPTY else not _is_empty(fields[name])
        for name in _ANSWER_FIELDS & fields.keys()
    )


def usage_in(answer: Fields) -> Usage:
    """Return an unstreamed answer's usage, which Cohere's API gives as `meta.billed_units`."""
    usage = answer.get("usage") or (fields_of(answer.get("meta", _ABSENT)) or {}).get(
        "billed_units"
    )
    return read_as(WithUsage, msgspec.json.encode({"usage": usage})).usage or Usage()


def id_in(fields: Fields) -> str | None:
    """Return the id of an answer or a chunk, unless it has none or a very long one."""
    sent = fields.get("id", b"")
    if len(sent) > MAX_ID_BYTES:
        return None
    return bytes(sent).strip(b'"').decode(errors="replace") or None


def has_content(chunk: Fields) -> bool:
    """Return whether a chunk has more of an answer in it than the role that opens a chat."""
    try:
        for choice in _read_choices(chunk.get("choices", b"[]")):
            said = choice | (fields_of(choice.pop("delta", _ABSENT)) or {})
            if any(not _is_empty(said[name]) for name in said.keys() - _OPENING_FIELDS):
                return True
    except JSON_ERRORS:
        pass
    return False


def _is_empty(value: Raw) -> bool:
    return len(value) < 16 and b"".join(bytes(value).split()) in _EMPTY_VALUES


class Choice(Struct):
    """One of the sequences in a chat or a completion."""

    index: int = 0
    finish_reason: str | None = None


class Chunk(Struct):
    """An event of a streamed chat or completion."""

    choices: list[Choice] | None = None
    usage: Usage | None = None


class NamedEvent(Struct):
    """An event of the Responses API or of Anthropic's, in which each event names its type."""

    type: str = ""


class WithUsage(Struct):
    """Any answer or event, read only for its usage."""

    usage: Usage | None = None


class Ending(Struct):
    """A whole answer or one of a stream's last events, in any API, read for how the answer ends."""

    type: str = ""
    choices: list[Choice] | None = None
    status: str | None = None
    stop_reason: str | None = None
    delta: "Ending | None" = None
    response: "Ending | None" = None

    @property
    def aborted(self) -> bool:
        if self.type in ("message", "message_delta"):  # Anthropic's API has no reason for an abort
            return (self.delta or self).stop_reason is None
        return (self.response or self).status in ("cancelled", "failed") or any_aborted(
            self.choices
        )


def any_aborted(choices: list[Choice] | None) -> bool:
    """Return whether the engine aborted one of these choices.

    A vLLM that is told to stop ends each answer where it stands, with a 200 and a `[DONE]`.
    """
    return not _ABORTS.isdisjoint([choice.finish_reason for choice in choices or ()])


_DECODERS = {
    kind: msgspec.json.Decoder(kind).decode for kind in (Chunk, WithUsage, NamedEvent, Ending)
}


def read_as(kind: type[Payload], payload: bytes | Raw) -> Payload:
    """Read JSON into a struct. If it does not fit, return an empty one, so nothing is counted."""
    try:
        read: Payload = _DECODERS[kind](payload)  # type: ignore[assignment,index]
    except JSON_ERRORS:
        return kind()
    return read
