"""Server-sent events, and the shapes in which they are read."""

import codecs
from typing import Literal, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from router.relay.token_count import Usage
from router.request.body import UNREADABLE, Fields, Size, read_fields

Shape = TypeVar("Shape", bound=Struct)

ABSENT = Raw(b"null")

_FIELDS = (b"data", b"event", b"id", b"retry", b"")  # a comment has no name


class Scanner:
    """Finds the events in a stream, wherever it is split and however its lines end."""

    __slots__ = ("_after_cr", "partial")

    def __init__(self) -> None:
        self.partial = bytearray()
        self._after_cr = False

    def events(self, data: bytes) -> list[bytes]:
        """Those that `data` completes, with LF between their lines and nothing after."""
        if self._after_cr and data:
            data, self._after_cr = data.removeprefix(b"\n"), False
        if b"\r" in data:
            self._after_cr = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if partial := self.partial:
            unsearched = len(partial) - 1
            partial += data
            if partial.find(b"\n\n", unsearched) < 0:
                return []
            data = bytes(partial)
            partial.clear()
        *events, rest = data.split(b"\n\n")
        partial += rest
        return [each.removeprefix(codecs.BOM_UTF8).lstrip(b"\n") for each in events if each]


def is_well_formed(event: bytes) -> bool:
    """A client would skip a line that is no field, and with it what that line once was."""
    return is_text(event) and all(line.partition(b":")[0] in _FIELDS for line in event.split(b"\n"))


def is_text(data: bytes) -> bool:
    """The JSON decoders do not check what they skip."""
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def frame(payload: bytes, name: bytes = b"") -> bytes:
    data = b"data: " + payload.replace(b"\n", b"\ndata: ") + b"\n\n"
    return b"event: %b\n%b" % (name, data) if name else data


def payload_of(event: bytes) -> bytes | None:
    """The data of one event. A comment has none."""
    data = [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(data) if data else None


class Choice(Struct):
    index: int = 0
    finish_reason: str | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None


class TotalsChunk(Struct):
    usage: Usage | None = None


class Named(Struct):
    """An event of the Responses API or of Anthropic's."""

    type: str = ""


class Ending(Struct):
    """How a whole answer ends, or one of the last events of a stream, in any of the APIs."""

    type: str = ""
    choices: list[Choice] | None = None
    status: str | None = None
    stop_reason: str | None = None
    delta: "Ending | None" = None
    response: "Ending | None" = None

    @property
    def aborted(self) -> bool:
        if self.type in ("message", "message_delta"):  # Anthropic's API has no word for it
            return (self.delta or self).stop_reason is None
        return (self.response or self).status == "cancelled" or any_aborted(self.choices)


def any_aborted(choices: list[Choice] | None) -> bool:
    """A vLLM that is told to stop ends each answer where it stands, with a 200 and a `[DONE]`."""
    return any(choice.finish_reason == "abort" for choice in choices or ())


_DECODERS = {
    shape: msgspec.json.Decoder(shape).decode for shape in (Chunk, TotalsChunk, Named, Ending)
}


def read_as(shape: type[Shape], payload: bytes | Raw) -> Shape:
    """Nothing is counted from an event of an odd shape."""
    try:
        read: Shape = _DECODERS[shape](payload)  # type: ignore[assignment,index]
    except UNREADABLE:
        return shape()
    return read


def fields_of(payload: bytes | Raw) -> Fields | None:
    """None if it is not a JSON object."""
    try:
        return read_fields(payload)
    except UNREADABLE:
        return None


def error_in(fields: Fields) -> object:
    """Read apart from the rest, so that no odd field beside it can hide it."""
    try:
        return msgspec.json.decode(fields["error"]) if "error" in fields else None
    except UNREADABLE:
        return True


class RunningUsage(Struct, gc=False):
    prompt_tokens: Size
    completion_tokens: Size
    completion_tokens_details: object = None


class TokenChoice(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True, gc=False):
    index: Literal[0]
    delta: Fields | UnsetType = UNSET
    text: Raw = ABSENT
    logprobs: Raw = ABSENT
    finish_reason: None
    stop_reason: Raw = ABSENT
    prompt_token_ids: UnsetType | None = UNSET
    token_ids: list[int] | UnsetType | None = UNSET


class Token(Struct, forbid_unknown_fields=True, gc=False):
    """vLLM's chunk in the middle of an only choice, which is nearly every chunk.

    It is read and written in one step each. Any other chunk fails to be read as this.
    """

    id: Raw
    object: Raw
    created: Raw
    model: Raw
    choices: tuple[TokenChoice]
    usage: RunningUsage | UnsetType


read_token = msgspec.json.Decoder(Token).decode
