"""The token ids of a stream so far, from which another attempt can continue it."""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw, Struct

from router.relay.body import Body, Fields, Route
from router.relay.seam import ENVELOPE, Seam

_NULL = Raw(b"null")
_EMPTY = (_NULL, Raw(b'""'), Raw(b"[]"))
_PLAIN_DELTA = ("role", "content")
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class _Usage(Struct):
    completion_tokens: int | None = None
    completion_tokens_details: object = None  # vLLM gives these when it has a reasoning parser


_read_choices = msgspec.json.Decoder(tuple[Fields]).decode
_read_delta = msgspec.json.Decoder(Fields).decode
_read_ids = msgspec.json.Decoder(list[int]).decode
_read_new_ids = msgspec.json.Decoder(list[int] | None).decode
_read_usage = msgspec.json.Decoder(_Usage).decode


class Transcript:
    def __init__(self, body: Body) -> None:
        self.output: list[int] = []
        self._is_chat = body.route is Route.CHAT
        self._shows_ids = body.wants_token_ids
        self._prompt = _NULL  # left as JSON, since most streams are never continued
        self._envelope: Fields = {}
        self._settled = 0  # leading output tokens whose text is known to have gone out in full
        self._faithful = True

    @property
    def can_continue(self) -> bool:
        """An id that the client has seen cannot be taken back."""
        seen_unsettled = self._shows_ids and self._settled < len(self.output)
        return self._faithful and self._prompt != _NULL and not seen_unsettled

    @property
    def prompt(self) -> list[int]:
        return _read_ids(self._prompt)

    def spoil(self) -> None:
        """Something has gone out that the ids do not account for."""
        self._faithful = False

    def record(self, chunk: Fields) -> None:
        """Also takes the ids out of the chunk, unless the client asked for them."""
        try:
            [choice] = _read_choices(chunk.get("choices", _NULL))
            self._record(chunk, choice)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.spoil()

    async def drop_half_character(self, decode: Callable[[list[int]], Awaitable[str]]) -> None:
        """Its tokens have shown no text, and vLLM would repeat a prompt that ended in them."""
        while unsettled := self.output[self._settled :]:
            if not (await decode(unsettled)).endswith(_HALF_A_CHARACTER):
                break
            self.output.pop()
        self._settled = len(self.output)

    def seam(self) -> Seam:
        return Seam(self._envelope, len(self.output), self._is_chat)

    def _record(self, chunk: Fields, choice: Fields) -> None:
        ids = choice.get("token_ids", _NULL)
        prompt = (chunk if self._is_chat else choice).get("prompt_token_ids", _NULL)
        if not self._shows_ids:
            _hide_ids(chunk, choice)
        if self._prompt is _NULL:
            self._prompt = prompt.copy()
            self._envelope = {name: chunk[name].copy() for name in ENVELOPE if name in chunk}
        if self._faithful:
            self._extend(_read_new_ids(ids) or [], self._has_text(choice))
            self._check(_read_usage(chunk.get("usage", _NULL)))

    def _extend(self, ids: list[int], has_text: bool) -> None:
        self.output += ids
        # Text is held back while it ends in half a character. Of several tokens, the last may.
        if has_text and len(ids) == 1:
            self._settled = len(self.output)

    def _has_text(self, choice: Fields) -> bool:
        if not self._is_chat:
            return choice.get("text", _NULL) not in _EMPTY
        delta = _read_delta(choice.get("delta", _NULL))
        if any(name not in _PLAIN_DELTA and value not in _EMPTY for name, value in delta.items()):
            self.spoil()  # a parser made that, and the completions route has none
        return delta.get("content", _NULL) not in _EMPTY

    def _check(self, usage: _Usage) -> None:
        if usage.completion_tokens != len(self.output) or usage.completion_tokens_details:
            self.spoil()


def _hide_ids(chunk: Fields, choice: Fields) -> None:
    chunk.pop("prompt_token_ids", None)
    hidden = choice.pop("prompt_token_ids", None), choice.pop("token_ids", None)
    if any(hidden):
        chunk["choices"] = Raw(msgspec.json.encode((choice,)))
