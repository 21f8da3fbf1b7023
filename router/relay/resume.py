"""The token ids of a stream so far, from which another attempt can continue it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from router.relay.stream import RunningUsage, TokenChoice
from router.relay.token_count import Usage
from router.request.body import UNREADABLE, Body, Fields, Route

# MERGED seam:
# MERGED Makes the events of a continuation read as the rest of the stream that it continues.


ENVELOPE = ("id", "object", "created")

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Seam:
    envelope: Fields
    carried: int  # output tokens that the continuation takes for part of its prompt
    is_chat: bool

    def mend(self, payload: bytes) -> bytes:
        """An error, or an event of an odd shape, is left as it came."""
        try:
            event = msgspec.json.decode(payload)
            for choice in event["choices"]:
                self._mend_choice(choice)
            if event.get("usage"):
                self._mend_usage(event["usage"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return payload
        return msgspec.json.encode(event | self.envelope)

    def _mend_choice(self, choice: Json) -> None:
        choice.pop("prompt_token_ids", None)
        if self.is_chat:
            choice["delta"] = {"content": choice.pop("text")}

    def _mend_usage(self, usage: Json) -> None:
        usage["prompt_tokens"] -= self.carried
        usage["completion_tokens"] += self.carried
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])


_NULL = Raw(b"null")
_EMPTY = (_NULL, Raw(b'""'), Raw(b"[]"))
_PLAIN_DELTA = ("role", "content")
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_PROMPT_IDS = b'"prompt_token_ids":['

_read_choices = msgspec.json.Decoder(tuple[Fields]).decode
_read_delta = msgspec.json.Decoder(Fields).decode
_read_ids = msgspec.json.Decoder(list[int]).decode
_read_new_ids = msgspec.json.Decoder(list[int] | None).decode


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

    def take_prompt(self, data: bytes) -> bytes:
        """Cuts the prompt's ids out unread, as they can be a megabyte of numbers."""
        if self._shows_ids or (key := data.find(_PROMPT_IDS)) < 0:
            return data
        start = key + len(_PROMPT_IDS) - 1
        if not (end := data.find(b"]", start) + 1):
            return data
        if self._prompt == _NULL:
            self._prompt = Raw(data[start:end])
        return b"%bnull%b" % (data[:start], data[end:])

    def record(self, chunk: Fields, usage: Usage | None) -> None:
        """Also takes the ids out of the chunk, unless the client asked for them."""
        try:
            [choice] = _read_choices(chunk.get("choices", _NULL))
            self._record(chunk, choice, usage or Usage())
        except UNREADABLE:
            self.spoil()

    def record_token(self, choice: TokenChoice, usage: RunningUsage) -> None:
        if self._faithful:
            text = self._content(choice.delta or {}) if self._is_chat else choice.text
            self._extend(choice.token_ids or [], text, usage)
        if not self._shows_ids:
            choice.token_ids = choice.prompt_token_ids = UNSET

    async def drop_half_character(self, decode: Callable[[list[int]], Awaitable[str]]) -> None:
        """Its tokens have shown no text, and vLLM would repeat a prompt that ended in them."""
        while unsettled := self.output[self._settled :]:
            if not (await decode(unsettled)).endswith(_HALF_A_CHARACTER):
                break
            self.output.pop()
        self._settled = len(self.output)

    def seam(self) -> Seam:
        return Seam(self._envelope, len(self.output), self._is_chat)

    def _record(self, chunk: Fields, choice: Fields, usage: Usage) -> None:
        ids = choice.get("token_ids", _NULL)
        if not self._envelope:
            self._envelope = {name: chunk[name].copy() for name in ENVELOPE if name in chunk}
        if self._prompt is _NULL:
            self._prompt = (
                (chunk if self._is_chat else choice).get("prompt_token_ids", _NULL).copy()
            )
        if not self._shows_ids:
            _hide_ids(chunk, choice)
        if self._faithful:
            text = choice.get("text", _NULL)
            if self._is_chat:
                text = self._content(_read_delta(choice.get("delta", _NULL)))
            self._extend(_read_new_ids(ids) or [], text, usage)

    def _extend(self, ids: list[int], text: Raw, usage: Usage | RunningUsage) -> None:
        self.output += ids
        count = len(self.output)
        # Text is held back while it ends in half a character. Of several tokens, the last may.
        if len(ids) == 1 and text not in _EMPTY:
            self._settled = count
        if usage.completion_tokens != count or usage.completion_tokens_details:
            self.spoil()

    def _content(self, delta: Fields) -> Raw:
        for name in delta:
            if name not in _PLAIN_DELTA and delta[name] not in _EMPTY:
                self.spoil()  # a parser made that, and the completions route has none
        return delta.get("content", _NULL)


def _hide_ids(chunk: Fields, choice: Fields) -> None:
    chunk.pop("prompt_token_ids", None)
    hidden = choice.pop("prompt_token_ids", None), choice.pop("token_ids", None)
    if any(hidden):
        chunk["choices"] = Raw(msgspec.json.encode((choice,)))
