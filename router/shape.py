"""Measures JSON without building it, since a byte of it can become a hundred bytes of objects."""

from array import array
from collections.abc import Collection
from itertools import accumulate, chain
from typing import NamedTuple


def _all_but(kept: bytes) -> bytes:
    return bytes(set(range(256)) - set(kept))


_NOT_MARKS = _all_but(b'"[]{},')
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: in, in, out, out
_CONTAINERS = (dict, list, tuple, set, frozenset)


class Shape(NamedTuple):
    """The most that is allowed. Each method gives the name of a measure that is passed, if any."""

    size: float
    depth: float
    values: float  # those that hold no other
    parts: float  # strings, keys, lists and objects

    def passed_by_json(self, data: bytes) -> str | None:
        """Broken JSON is measured rightly up to its first fault, which is where a parser stops."""
        if len(data) > self.size:
            return "size"
        marks = data.translate(None, _NOT_MARKS)  # most pass even with those in their strings
        opened = marks.count(b"[") + marks.count(b"{")
        if opened <= self.depth and len(marks) < min(self.values, self.parts):
            return None
        if b'\\"' in data:
            marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
        if (strings := marks.count(b'"') // 2) > self.parts:
            return "parts"
        outside = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        return self._passed_by_marks(outside, strings)

    def passed_by(self, value: object) -> str | None:
        """What it holds twice counts twice. It counts low, and so refuses nothing that would pass
        as JSON: only text has a size, and only lists and objects are parts."""
        level, size, depth, values, parts = [value], 0, 0, 1, 0
        while level:
            size += sum([len(each) for each in level if isinstance(each, str | bytes)])
            inner: list[Collection[object]] = [e for e in level if isinstance(e, _CONTAINERS)]
            depth, parts = depth + bool(inner), parts + len(inner)
            values += sum([len(each) - 1 for each in inner if each])
            if excess := self.passed_by_counts(size, depth, values, parts):
                return excess
            keys = chain.from_iterable(each for each in inner if isinstance(each, dict))
            size += sum([len(key) for key in keys if isinstance(key, str)])
            level = [*chain.from_iterable(e.values() if isinstance(e, dict) else e for e in inner)]
        return None

    def passed_by_counts(self, *counts: int) -> str | None:
        for name, count, most in zip(self._fields, counts, self, strict=False):
            if count > most:
                return name
        return None

    def _passed_by_marks(self, marks: bytes, strings: int) -> str | None:
        commas, opened = marks.count(b","), marks.count(b"[") + marks.count(b"{")
        steps = array("b", marks.translate(_STEPS, b",")[: 2 * int(min(self.parts, opened))])
        depth = max(accumulate(steps), default=0)
        return self.passed_by_counts(0, depth, commas + 1, strings + opened)
