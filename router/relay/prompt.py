"""A prompt's size and prefix hashes, estimated with no tokeniser."""

from collections.abc import Iterator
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

_NULL = Raw(b"null")

Prompts = str | list[str | int | list[int]]


class Part(Struct):
    text: str | None = None
    image_url: Raw = _NULL
    video_url: Raw = _NULL
    audio_url: Raw = _NULL
    input_audio: Raw = _NULL


class Message(Struct):
    role: Raw = Raw()
    content: str | list[Part | str] | None = None
    tool_calls: Raw = Raw()

    @property
    def parts(self) -> list[Part | str]:
        return self.content if isinstance(self.content, list) else [self.content or ""]


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int  # of all its texts together
    count: int = 1
    blocks: tuple[int, ...] = ()  # chained hashes of the first text's leading full blocks
    has_media: bool = False

    @classmethod
    def of_chat(cls, messages: list[Message], tools: Raw) -> Self:
        """Laid out as a chat template would, so that a follow-up turn extends the one before."""
        text = "".join([str(tools, "utf-8"), *(piece for m in messages for piece in _render(m))])
        media = any(_text_of(part) is None for message in messages for part in message.parts)
        tokens = _size(tools) + sum(map(_message_tokens, messages))
        return cls(tokens, 1, _hash_blocks(text), media)

    @classmethod
    def of_texts(cls, prompts: Prompts) -> Self:
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            return cls(_size(prompts), 1, _hash_blocks(prompts))
        tokens = sum(1 if isinstance(prompt, int) else _size(prompt) for prompt in prompts)
        return cls(tokens, len(prompts), _hash_blocks(prompts[0]))

    def prefix_hashes(self, *namespace: object) -> tuple[int, ...]:
        """An engine shares no block between adapters or cache salts."""
        seed = xxh3_64_intdigest(msgspec.json.encode(namespace))
        return tuple([block ^ seed for block in self.blocks])


def _hash_blocks(prompt: Prompts | list[int]) -> tuple[int, ...]:
    size = BLOCK_TOKENS * (CHARACTERS_PER_TOKEN if isinstance(prompt, str) else 1)
    hashes, chain = [], 0
    for end in range(size, min(len(prompt), size * MAX_BLOCKS) + 1, size):
        chain = xxh3_64_intdigest(msgspec.json.encode(prompt[end - size : end]), chain)
        hashes.append(chain)
    return tuple(hashes)


def _render(message: Message) -> Iterator[str]:
    """Each piece is about as long as the tokens that are counted for it."""
    yield str(message.role, "utf-8").ljust(TOKENS_PER_MESSAGE * CHARACTERS_PER_TOKEN)
    for part in message.parts:
        if (text := _text_of(part)) is None:
            digest = xxh3_128_hexdigest(msgspec.json.encode(part))
            text = digest.ljust(TOKENS_PER_MEDIA_PART * CHARACTERS_PER_TOKEN)
        yield text
    yield str(message.tool_calls, "utf-8")


def _message_tokens(message: Message) -> int:
    texts = map(_text_of, message.parts)
    content = sum(TOKENS_PER_MEDIA_PART if text is None else _size(text) for text in texts)
    return TOKENS_PER_MESSAGE + content + _size(message.tool_calls)


def _text_of(part: Part | str) -> str | None:
    return part if isinstance(part, str) else part.text


def _size(prompt: Prompts | list[int] | Raw) -> int:
    return len(prompt) if isinstance(prompt, list) else -(-len(prompt) // CHARACTERS_PER_TOKEN)
