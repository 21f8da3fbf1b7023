"""What the router reads from a prompt: its size and its prefix hashes.

The router has no tokeniser, so a size is an estimate and a hash is of a block of characters.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4  # for the chat template's markers
TOKENS_PER_MEDIA_PART = 512  # fixed, since the bytes of a picture say nothing of its tokens
AUDIO_TOKENS_PER_SECOND = 50  # as Whisper's encoder has

BLOCK_TOKENS = 256  # each prefix hash covers this many more tokens than the one before
MAX_BLOCKS = 1024  # enough for a coding agent's whole context

_HASH_TYPECODE = "I"  # 4 bytes a hash while a request waits; a collision costs only a wrong guess
_MEDIA_CHARACTERS = TOKENS_PER_MEDIA_PART * CHARACTERS_PER_TOKEN
_NULL = Raw(b"null")


class Part(Struct):
    """A message, or a piece of one, in any of the APIs."""

    role: Raw = Raw()
    text: str | None = None
    content: "Content" = None
    output: "Content" = None
    # The other fields that a chat template writes into the prompt.
    name: Raw = Raw()
    tools: Raw = Raw()
    tool_calls: Raw = Raw()
    function_call: Raw = Raw()
    arguments: Raw = Raw()
    input: Raw = Raw()
    thinking: Raw = Raw()
    reasoning: Raw = Raw()
    reasoning_content: Raw = Raw()
    summary: Raw = Raw()
    refusal: Raw = Raw()
    # These are read only to tell one piece of media from another.
    image_url: Raw = Raw()
    video_url: Raw = Raw()
    audio_url: Raw = Raw()
    input_audio: Raw = Raw()
    source: Raw = Raw()


Content = str | Part | list[Part | str] | None
Prompts = str | list[str | int | list[int]]  # a text, a list of token ids, or a list of either

_other_text_fields = attrgetter(
    *("name", "tools", "tool_calls", "function_call", "arguments", "input"),
    *("thinking", "reasoning", "reasoning_content", "summary", "refusal"),
)
_media_fields = attrgetter("image_url", "video_url", "audio_url", "input_audio", "source")


@dataclass(frozen=True, slots=True)
class Prompt:
    """The estimated size of a request's prompt, or prompts, and the hashes of its start."""

    tokens: int  # of all its prompts together
    count: int = 1  # of prompts
    blocks: Sequence[int] = ()  # chained hashes of the first prompt's leading full blocks
    has_media: bool = False

    @classmethod
    def of_chat(cls, messages: Iterable[Part], tools: Raw) -> Self:
        """Measure a conversation.

        It is laid out as a chat template would do it, so that the hashes of a follow-up turn
        extend those of the turn before.
        """
        tokens = 0
        has_media = False
        start = []
        for piece in _chat_pieces(messages, tools):
            is_media = isinstance(piece, _MediaHash)
            if tokens < 2 * MAX_BLOCKS * BLOCK_TOKENS:  # well past all that is hashed
                start.append(piece.ljust(_MEDIA_CHARACTERS) if is_media else piece)
            tokens += _piece_tokens(piece)
            has_media = has_media or is_media
        return cls(tokens, 1, _hash_blocks("".join(start)), has_media)

    @classmethod
    def of_texts(cls, prompts: Prompts) -> Self:
        """Measure one prompt or a list of prompts, each given as text or as token ids."""
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            return cls(estimate_tokens(prompts), 1, _hash_blocks(prompts))
        tokens = sum(1 if isinstance(each, int) else estimate_tokens(each) for each in prompts)
        return cls(tokens, len(prompts), _hash_blocks(prompts[0]))

    @classmethod
    def of_batch(cls, prompts: Sequence[Self]) -> Self:
        """Add up the prompts of one request, of which there is at least one."""
        tokens = sum([each.tokens for each in prompts])
        count = sum([each.count for each in prompts])
        return cls(tokens, count, prompts[0].blocks, any(each.has_media for each in prompts))

    @classmethod
    def of_pairs(cls, queries: Content, documents: Content) -> Self:
        """Measure the pairs to be scored. A lone query is read again with each document."""
        query_tokens, document_tokens = (
            [sum(map(_piece_tokens, _add_pieces(each, []))) for each in _as_list(side)]
            for side in (queries, documents)
        )
        repeats = len(document_tokens) if len(query_tokens) == 1 else 1
        tokens = sum(query_tokens) * repeats + sum(document_tokens)
        return cls(tokens, max(len(document_tokens), 1))

    def longer_by(self, tokens: int, has_media: bool = False) -> Self:
        return replace(self, tokens=self.tokens + tokens, has_media=self.has_media or has_media)

    def prefix_hashes(self, *namespace: object) -> Sequence[int]:
        """Return the block hashes, mixed with `namespace` so that they match only within it.

        An engine shares no cached block between adapters, or between cache salts.
        """
        seed = xxh3_64_intdigest(msgspec.json.encode(namespace)) >> 32
        return array(_HASH_TYPECODE, [block ^ seed for block in self.blocks])


def estimate_tokens(prompt: Prompts | list[int]) -> int:
    """Return the number of tokens in a list of ids, or an estimate for a text, rounded up."""
    return len(prompt) if isinstance(prompt, list) else -(-len(prompt) // CHARACTERS_PER_TOKEN)


def is_given(raw: Raw) -> bool:
    """Return whether a JSON field is present and not null."""
    return bool(raw) and raw != _NULL


def _hash_blocks(prompt: Prompts | list[int]) -> Sequence[int]:
    """Return a hash for each leading full block, which covers the blocks before it too."""
    size = BLOCK_TOKENS * (CHARACTERS_PER_TOKEN if isinstance(prompt, str) else 1)
    encode: Callable[[Any], bytes] = str.encode if isinstance(prompt, str) else msgspec.json.encode
    chain = 0
    ends = range(size, min(len(prompt), size * MAX_BLOCKS) + 1, size)
    chains = [chain := xxh3_64_intdigest(encode(prompt[end - size : end]), chain) for end in ends]
    return array(_HASH_TYPECODE, [each >> 32 for each in chains])


class _MediaHash(str):
    """The hash of a picture or a sound, which stands for it among a prompt's pieces of text."""


def _chat_pieces(messages: Iterable[Part], tools: Raw) -> Iterator[str]:
    """Yield a conversation's pieces of text, in the order in which a template writes them."""
    yield str(tools, "utf-8")
    for message in messages:
        yield str(message.role, "utf-8").ljust(TOKENS_PER_MESSAGE * CHARACTERS_PER_TOKEN)
        yield from _add_texts(message, [])


def _add_texts(part: Part, pieces: list[str]) -> list[str]:
    """Append a part's own text, and the pieces of the parts inside it, to `pieces`."""
    if part.text is not None:
        pieces.append(part.text)
    for content in (part.content, part.output):
        for each in _as_list(content):
            _add_pieces(each, pieces)
    pieces += [str(raw, "utf-8") for raw in filter(None, _other_text_fields(part)) if raw != _NULL]
    return pieces


def _add_pieces(part: Part | str, pieces: list[str]) -> list[str]:
    """Append a part's texts and its media to `pieces`. A part with no text is taken for media."""
    if isinstance(part, str):
        pieces.append(part)
        return pieces
    media = [raw for raw in filter(None, _media_fields(part)) if raw != _NULL]
    before = len(pieces)
    _add_texts(part, pieces)
    if media or len(pieces) == before:
        pieces.append(_MediaHash(xxh3_128_hexdigest(msgspec.json.encode(media))))
    return pieces


def _piece_tokens(piece: str) -> int:
    return TOKENS_PER_MEDIA_PART if isinstance(piece, _MediaHash) else estimate_tokens(piece)


def _as_list(content: Content) -> Sequence[Part | str]:
    if content is None:
        return ()
    return content if isinstance(content, list) else (content,)
