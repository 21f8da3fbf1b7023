"""A prompt's size and prefix hashes, estimated with no tokeniser."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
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
_MEDIA_LENGTH = TOKENS_PER_MEDIA_PART * CHARACTERS_PER_TOKEN
_NULL = Raw(b"null")

Prompts = str | list[str | int | list[int]]


class Part(Struct):
    """A message, or a piece of one, in any of the APIs."""

    role: Raw = Raw()
    text: str | None = None
    content: "Content" = None
    output: "Content" = None
    # Whatever else a template writes out.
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
    # Only to tell one piece of media from another.
    image_url: Raw = Raw()
    video_url: Raw = Raw()
    audio_url: Raw = Raw()
    input_audio: Raw = Raw()
    source: Raw = Raw()


_written = attrgetter(
    *("name", "tools", "tool_calls", "function_call", "arguments", "input"),
    *("thinking", "reasoning", "reasoning_content", "summary", "refusal"),
)
_media = attrgetter("image_url", "video_url", "audio_url", "input_audio", "source")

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
                start.append(piece.ljust(_MEDIA_LENGTH) if isinstance(piece, _Media) else piece)
            tokens += _tokens_of(piece)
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
            [sum(map(_tokens_of, _add_pieces(each, []))) for each in _listed(side)]
            for side in (queries, documents)
        )
        repeats = len(second) if len(first) == 1 else 1
        return cls(sum(first) * repeats + sum(second), max(len(second), 1))

    def longer_by(self, tokens: int, has_media: bool = False) -> Self:
        return replace(self, tokens=self.tokens + tokens, has_media=self.has_media or has_media)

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


def is_given(raw: Raw) -> bool:
    return bool(raw) and raw != _NULL


def _laid_out(messages: Iterable[Part], tools: Raw) -> Iterator[str]:
    yield str(tools, "utf-8")
    for message in messages:
        yield str(message.role, "utf-8").ljust(TOKENS_PER_MESSAGE * CHARACTERS_PER_TOKEN)
        yield from _add_texts(message, [])


def _listed(content: Content) -> Sequence[Part | str]:
    if content is None:
        return ()
    return content if isinstance(content, list) else (content,)


def _add_texts(part: Part, pieces: list[str]) -> list[str]:
    if part.text is not None:
        pieces.append(part.text)
    for content in (part.content, part.output):
        for each in _listed(content):
            _add_pieces(each, pieces)
    pieces += [str(raw, "utf-8") for raw in filter(None, _written(part)) if raw != _NULL]
    return pieces


def _add_pieces(part: Part | str, pieces: list[str]) -> list[str]:
    """A part with no text is taken for media."""
    if isinstance(part, str):
        pieces.append(part)
        return pieces
    before, media = len(pieces), [raw for raw in filter(None, _media(part)) if raw != _NULL]
    if len(_add_texts(part, pieces)) == before or media:
        pieces.append(_Media(xxh3_128_hexdigest(msgspec.json.encode(media))))
    return pieces


def _tokens_of(piece: str) -> int:
    return TOKENS_PER_MEDIA_PART if isinstance(piece, _Media) else tokens_in(piece)


# MERGED media:
# MERGED The URLs that an engine would fetch for a prompt.


# Those that hold content parts, on any route.
PROMPT_FIELDS = frozenset(
    """
    messages system input previous_input_messages
    query queries documents items text_1 text_2 data_1 data_2
    """.split()  # noqa: SIM905
)
# vLLM takes these with or without a `type`, as a string or as an object with a `url`.
_LINKS = frozenset({"image_url", "audio_url", "video_url", "source"})
_NESTED = frozenset({"content", "output"})


def may_have_urls(data: bytes) -> bool:
    """Each is under a key that ends in `url`, whose letters JSON may also write as escapes."""
    return b'url"' in data or (b"\\" in data and (b"\\u007" in data or b"\\u006" in data))


def media_urls(fields: Mapping[str, Raw]) -> tuple[str, ...]:
    """All but `data:` URLs, so that one with an odd scheme is not let through unseen."""
    prompts = [msgspec.json.decode(raw) for name, raw in fields.items() if name in PROMPT_FIELDS]
    return tuple(url for url in _urls(prompts) if url and url[:5].lower() != "data:")


def _urls(node: object) -> Iterator[str]:
    if isinstance(node, list):
        for each in node:
            yield from _urls(each)
    elif isinstance(node, dict):
        for name, value in node.items():
            if name in _NESTED:
                yield from _urls(value)
            elif name in _LINKS and isinstance(url := _link(name, value), str):
                yield url


def _link(name: str, value: object) -> object:
    if isinstance(value, dict):
        return value.get("url")
    return None if name == "source" else value
