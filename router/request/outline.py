"""The outline of a JSON text, which is the text with its long strings left empty.

Most of a large prompt is in such strings. Its outline has the same structure and the same keys, and
is far quicker to measure and to search.
"""

import json

import numpy as np
from numpy.typing import NDArray

LONG_STRING = 256  # bytes; no key that matters is so long, even if it is written in escapes
# Past any of these, a text is its own outline, so that making one never takes much time or memory.
LEAST_BYTES, MAX_BYTES = 2**14, 2**22
MAX_QUOTES = MAX_BACKSLASHES = 2**15
MAX_BACKSLASHES_IN_A_ROW = 15  # before a quote: those of JSON in JSON, four levels deep

_QUOTE, _BACKSLASH = b'"\\'


def outline_of(data: bytes) -> bytes:
    """Return a text's outline. That of broken JSON is right up to its first fault."""
    if not LEAST_BYTES <= len(data) <= MAX_BYTES or json.detect_encoding(data) != "utf-8":
        return data
    quotes = _unescaped_quotes(np.frombuffer(data, np.uint8))
    strings = quotes[: len(quotes) // 2 * 2].reshape(-1, 2)
    long = strings[strings[:, 1] - strings[:, 0] > LONG_STRING]
    starts, ends = [0, *long[:, 1].tolist()], [*(long[:, 0] + 1).tolist(), len(data)]
    return b"".join([data[start:end] for start, end in zip(starts, ends, strict=True)])


def _unescaped_quotes(text: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Return the places of the quotes that open and close strings, or none if that is slow."""
    is_backslash = text == _BACKSLASH
    is_quote = text == _QUOTE
    is_quote[2:] &= is_backslash[1:-1] <= is_backslash[:-2]  # most escapes go here, all at once
    too_many = np.count_nonzero(is_quote) > MAX_QUOTES
    if not (too_many or np.count_nonzero(is_backslash) > MAX_BACKSLASHES):
        quotes = np.flatnonzero(is_quote)
        is_escaped = np.zeros(len(quotes), bool)
        in_row = np.arange(len(quotes))  # those with only backslashes for `back` bytes before them
        for back in range(1, MAX_BACKSLASHES_IN_A_ROW + 2):
            in_row = in_row[is_backslash.take(quotes[in_row] - back, mode="clip")]
            if not len(in_row):
                return quotes.compress(~is_escaped)
            is_escaped[in_row] = back % 2
    return np.empty(0, np.intp)
