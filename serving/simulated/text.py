"""What stands in for a tokeniser and a model. A token is four bytes."""

import math
import random
import zlib
from collections.abc import Iterator

TOKEN_BYTES = 4

# One token each, so an output is as long when it comes back in a prompt.
WORDS = tuple(
    f" {word}"
    for word in """
    air ash bay bed cod cup dam day dew dry ebb eel elm fen fin fog gap hay ice ivy jet
    keg lap log low mud net oak oar orb ray rod run sap sea sky sun tap the tug vat wet
    """.split()  # noqa: SIM905
)


def encode(prompt: str | list[int]) -> bytes:
    if isinstance(prompt, str):
        return prompt.encode()
    return b"".join(token.to_bytes(TOKEN_BYTES) for token in prompt)


def token_ids(text: bytes) -> list[int]:
    starts = range(0, len(text), TOKEN_BYTES)
    return [int.from_bytes(text[start : start + TOKEN_BYTES]) for start in starts]


def unpadded(text: bytes) -> bytes:
    """A text's last token may be short, and gains zeros on its way through an id."""
    return text.replace(b"\0", b"")


def count_tokens(text: bytes) -> int:
    return -(-len(text) // TOKEN_BYTES)


def block_hashes(text: bytes, block_size: int, namespace: object) -> Iterator[int]:
    """A hash for each full block, of the namespace and all the text up to the block's end."""
    size = block_size * TOKEN_BYTES
    prefix = hash(namespace)
    for end in range(size, len(text) + 1, size):
        prefix = hash((prefix, text[end - size : end]))
        yield prefix


def checksum(text: bytes) -> int:
    return zlib.crc32(text)


def continuation(text: bytes) -> Iterator[str]:
    """Each token depends on the text before it alone, so a broken stream can be resumed exactly."""
    state = checksum(unpadded(text))
    while True:
        word = WORDS[state % len(WORDS)]
        state = zlib.crc32(word.encode(), state)
        yield word


def embedding(text: bytes, dimensions: int) -> list[float]:
    """A unit vector that is always the same for the same text."""
    generator = random.Random(checksum(text))
    vector = [generator.gauss() for _ in range(dimensions)]
    norm = math.hypot(*vector)
    return [value / norm for value in vector]
