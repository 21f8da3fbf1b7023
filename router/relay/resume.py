"""Lets a new attempt continue a stream that was paused, or whose engine failed.

A `Transcript` keeps the stream's token ids as they pass. `router.request.resumable` makes the
request for the rest from them, and a `Splicer` makes its answer read as the same stream.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from router.relay.token_count import Usage
from router.request.body import JSON_ERRORS, Body, Fields, Route

Json = dict[str, Any]

_NULL = Raw(b"null")
_EMPTY_VALUES = (_NULL, Raw(b'""'), Raw(b"[]"))
_ENVELOPE_FIELDS = ("id", "object", "created")  # the same in every chunk of a stream
_PLAIN_DELTA_FIELDS = ("role", "content")
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_PROMPT_IDS_START = b'"prompt_token_ids":['

_read_only_choice = msgspec.json.Decoder(tuple[Fields]).decode
_read_delta = msgspec.json.Decoder(Fields).decode
_read_ids = msgspec.json.Decoder(list[int]).decode
read_ids_or_null = msgspec.json.Decoder(list[int] | None).decode


class Transcript:
    """The token ids of a stream's prompt, and of its output so far.

    Recording a chunk also removes the ids from it, unless the client asked for them.
    """

    def __init__(self, body: Body) -> None:
        self._is_chat = body.route is Route.CHAT
        self.client_sees_ids = body.wants_token_ids
        self.clear()

    def clear(self) -> None:
        """Forget all that is recorded, for a stream that starts again."""
        self.output: list[int] = []
        self._prompt = _NULL  # left as JSON, since most streams are never continued
        self._envelope: Fields = {}
        self._settled = 0  # leading output tokens whose text is known to have gone out in full
        self._faithful = True  # until something goes out that the ids do not account for

    @property
    def can_continue(self) -> bool:
        """Whether the ids are enough to continue the stream exactly where the client is."""
        # An unsettled token may have to be dropped, which cannot be done once its id has been seen.
        seen_unsettled = self.client_sees_ids and self._settled < len(self.output)
        return self._faithful and self._prompt != _NULL and not seen_unsettled

    @property
    def prompt(self) -> list[int]:
        return _read_ids(self._prompt)

    def take_prompt_ids(self, event: bytes) -> bytes:
        """Keep the prompt's ids if this event has them, and return the event without them.

        They are cut out unparsed, as they can be a megabyte of numbers.
        """
        if self.client_sees_ids:
            return event
        key = event.find(_PROMPT_IDS_START)
        if key < 0:
            return event
        start = key + len(_PROMPT_IDS_START) - 1
        last = event.find(b"]", start)
        if last < 0:
            return event
        if self._prompt == _NULL:
            self._prompt = Raw(memoryview(event)[start : last + 1])
        return b"%bnull%b" % (event[:start], event[last + 1 :])

    def record_chunk(self, chunk: Fields, usage: Usage | None) -> None:
        """Record the ids in a chunk of any kind."""
        try:
            [choice] = _read_only_choice(chunk.get("choices", _NULL))
            self._record_choice(chunk, choice, usage or Usage())
        except JSON_ERRORS:
            self._faithful = False

    def record_ids(
        self, ids: list[int] | None, has_text: bool, engines_count: int | None, is_plain: bool
    ) -> None:
        """Add a chunk's ids to the output, and check them against the engine's own count.

        A stream cannot continue after a chunk that is not plain. Reasoning and tool calls come from
        a parser, and the completions route has none.
        """
        self._faithful = self._faithful and is_plain
        if not self._faithful:
            return
        if ids:
            self.output += ids
            # vLLM holds text back while it ends in half a character. So a lone token that shows
            # text is settled, while the last of several may not be.
            if has_text and len(ids) == 1:
                self._settled = len(self.output)
        self._faithful = engines_count == len(self.output)

    async def drop_half_character(self, decode: Callable[[list[int]], Awaitable[str]]) -> None:
        """Drop the last tokens if they end in half a character, so that they are written again.

        The client has had no text for them, and vLLM would repeat a prompt that ended in them.
        """
        while unsettled := self.output[self._settled :]:
            if not (await decode(unsettled)).endswith(_HALF_A_CHARACTER):
                break
            self.output.pop()
        self._settled = len(self.output)

    def splicer(self) -> "Splicer":
        """Return the splicer for an attempt that continues the stream from here."""
        return Splicer(self._envelope, len(self.output), self._is_chat)

    def _record_choice(self, chunk: Fields, choice: Fields, usage: Usage) -> None:
        ids = choice.get("token_ids", _NULL)
        if not self._envelope:
            self._envelope = {key: chunk[key].copy() for key in _ENVELOPE_FIELDS if key in chunk}
        if self._prompt is _NULL:
            holder = chunk if self._is_chat else choice
            self._prompt = holder.get("prompt_token_ids", _NULL).copy()
        if not self.client_sees_ids:
            _hide_ids(chunk, choice)
        text, is_plain = choice.get("text", _NULL), not usage.completion_tokens_details
        if self._is_chat:
            delta = _read_delta(choice.get("delta", _NULL))
            text = delta.get("content", _NULL)
            others = delta.keys() - _PLAIN_DELTA_FIELDS
            is_plain = is_plain and all(delta[name] in _EMPTY_VALUES for name in others)
        has_text = text not in _EMPTY_VALUES
        self.record_ids(read_ids_or_null(ids), has_text, usage.completion_tokens, is_plain)


def _hide_ids(chunk: Fields, choice: Fields) -> None:
    """Remove the token ids from a chunk and from its one choice."""
    chunk.pop("prompt_token_ids", None)
    hidden = choice.pop("prompt_token_ids", None), choice.pop("token_ids", None)
    if any(hidden):
        chunk["choices"] = Raw(msgspec.json.encode((choice,)))


@dataclass(frozen=True, slots=True)
class Splicer:
    """Makes the events of a continuation read as the rest of the stream that it continues."""

    envelope: Fields  # the first attempt's `id`, `object` and `created`
    earlier_output: int  # tokens, which the continuation counts as part of its prompt
    is_chat: bool

    def splice(self, payload: bytes) -> bytes:
        """Return a chunk as the first attempt would have sent it. Anything else is unchanged."""
        try:
            chunk = msgspec.json.decode(payload)
            for choice in chunk["choices"]:
                self._splice_choice(choice)
            if chunk.get("usage"):
                self._splice_usage(chunk["usage"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return payload
        return msgspec.json.encode(chunk | self.envelope)

    def _splice_choice(self, choice: Json) -> None:
        choice.pop("prompt_token_ids", None)
        if self.is_chat:
            choice["delta"] = {"content": choice.pop("text")}

    def _splice_usage(self, usage: Json) -> None:
        usage["prompt_tokens"] -= self.earlier_output
        usage["completion_tokens"] += self.earlier_output
        details = usage.get("prompt_tokens_details")
        if details and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
