"""A prompt's size and prefix hashes, estimated with no tokeniser."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4  # the chat template's markers
TOKENS_PER_MEDIA_PART = 512  # its bytes say nothing of its tokens

BLOCK_TOKENS = 64
MAX_BLOCKS = 1024  # prompts that agree for this long belong on one replica anyway

_HASHES = "I"  # 4 bytes each while a request waits. A collision costs only a wrong guess.
_NULL = Raw(b"null")

Prompts = str | list[str | int | list[int]]


class Part(Struct):
    """A message, or a piece of one, in any of the APIs."""

    role: Raw = Raw()
    text: str | None = None
    content: "Content" = None
    output: "Content" = None
    # What the model wrote besides text.
    tool_calls: Raw = Raw()
    arguments: Raw = Raw()
    input: Raw = Raw()
    thinking: Raw = Raw()
    # Only to tell one piece of media from another.
    image_url: Raw = _NULL
    video_url: Raw = _NULL
    audio_url: Raw = _NULL
    input_audio: Raw = _NULL
    source: Raw = _NULL


Content = str | Part | list[Part | str] | None


class _Media(str):
    """Stands in a prompt's text for a picture or a sound."""


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int  # of all its texts together
    count: int = 1
    blocks: Sequence[int] = ()  # chained hashes of the first text's leading full blocks
    has_media: bool = False

    @classmethod
    def of_chat(cls, messages: Iterable[Part], tools: Raw) -> Self:
        """Laid out as a chat template would, so that a follow-up turn extends the one before."""
        tokens, has_media, start = 0, False, []
        for piece in _laid_out(messages, tools):
            if tokens < 2 * MAX_BLOCKS * BLOCK_TOKENS:  # well past all that is hashed
                start.append(piece)
            tokens += tokens_in(piece)
            has_media |= isinstance(piece, _Media)
        return cls(tokens, 1, _hash_blocks("".join(start)), has_media)

    @classmethod
    def of_texts(cls, prompts: Prompts) -> Self:
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            return cls(tokens_in(prompts), 1, _hash_blocks(prompts))
        tokens = sum(1 if isinstance(prompt, int) else tokens_in(prompt) for prompt in prompts)
        return cls(tokens, len(prompts), _hash_blocks(prompts[0]))

    @classmethod
    def of_pairs(cls, queries: Content, documents: Content) -> Self:
        """A lone query is read again with each document."""
        first, second = (
            [sum(map(tokens_in, _pieces(each))) for each in _listed(side)]
            for side in (queries, documents)
        )
        repeats = len(second) if len(first) == 1 else 1
        return cls(sum(first) * repeats + sum(second), max(len(second), 1))

    def prefix_hashes(self, *namespace: object) -> Sequence[int]:
        """An engine shares no block between adapters or cache salts."""
        seed = xxh3_64_intdigest(msgspec.json.encode(namespace)) >> 32
        return array(_HASHES, [block ^ seed for block in self.blocks])


def tokens_in(prompt: Prompts | list[int]) -> int:
    return len(prompt) if isinstance(prompt, list) else -(-len(prompt) // CHARACTERS_PER_TOKEN)


def _hash_blocks(prompt: Prompts | list[int]) -> Sequence[int]:
    size = BLOCK_TOKENS * (CHARACTERS_PER_TOKEN if isinstance(prompt, str) else 1)
    hashes, chain = array(_HASHES), 0
    for end in range(size, min(len(prompt), size * MAX_BLOCKS) + 1, size):
        block = prompt[end - size : end]
        data = block.encode() if isinstance(block, str) else msgspec.json.encode(block)
        chain = xxh3_64_intdigest(data, chain)
        hashes.append(chain >> 32)
    return hashes


def _laid_out(messages: Iterable[Part], tools: Raw) -> Iterator[str]:
    yield str(tools, "utf-8")
    for message in messages:
        yield str(message.role, "utf-8").ljust(TOKENS_PER_MESSAGE * CHARACTERS_PER_TOKEN)
        yield from _texts(message)


def _listed(content: Content) -> Sequence[Part | str]:
    if content is None:
        return ()
    return content if isinstance(content, list) else (content,)


def _texts(part: Part) -> Iterator[str]:
    if part.text is not None:
        yield part.text
    for content in (part.content, part.output):
        for each in _listed(content):
            yield from _pieces(each)
    for raw in (part.tool_calls, part.arguments, part.input, part.thinking):
        if raw:
            yield str(raw, "utf-8")


def _pieces(part: Part | str) -> Iterator[str]:
    """Each is about as long as the tokens that are counted for it."""
    texts = iter((part,)) if isinstance(part, str) else _texts(part)
    if (first := next(texts, None)) is None:
        digest = xxh3_128_hexdigest(msgspec.json.encode(part))
        first = _Media(digest.ljust(TOKENS_PER_MEDIA_PART * CHARACTERS_PER_TOKEN))
    yield first
    yield from texts
