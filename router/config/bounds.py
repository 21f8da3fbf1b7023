"""How large and how slow one request, one answer or one config may be."""

import math
import os
from array import array
from collections.abc import Collection
from itertools import accumulate, chain
from typing import Annotated, NamedTuple

from pydantic import AfterValidator
from pydantic.alias_generators import to_snake

from policies.settings import Limit, Settings, TimeLimit, format_duration, parse_quantity
from router.errors import ApiError

# MERGED shape:
# MERGED Measures JSON without building it, since a byte of it can become a hundred bytes of
# objects.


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


CONFIG_VARIABLE = "SLUICE_MAX_CONFIG_BYTES"  # a config cannot hold the limit on reading it
CONFIG_BYTES = 8 * 2**20
CONFIG_DEPTH = 64
CONFIG_BYTES_PER_VALUE = 16

MOST_SEQUENCES = 2**20  # keeps a bill within the ledger's integers
FEWEST_HEADER_BYTES = 1024  # or the request that would raise the limit could not be made


def _billable(sequences: float) -> float:
    if sequences > MOST_SEQUENCES:
        raise ValueError(f"should be at most {MOST_SEQUENCES}")
    return sequences


def _usable(header_bytes: float) -> float:
    if header_bytes < FEWEST_HEADER_BYTES:
        raise ValueError(f"should be at least {FEWEST_HEADER_BYTES}")
    return header_bytes


class _Refusal(NamedTuple):
    status: int
    code: str
    what: str


# A code that is an outcome ends a request that has been admitted.
_REFUSALS = {
    "maxBodyBytes": _Refusal(413, "body_too_large", "The body is over"),
    "maxBodyDepth": _Refusal(413, "body_too_deep", "The body is nested deeper than"),
    "maxBodyValues": _Refusal(413, "too_many_values", "The body has more values than"),
    "maxBodyParts": _Refusal(
        413, "too_many_parts", "The body has more strings, lists and objects than"
    ),
    "maxSequences": _Refusal(400, "too_many_sequences", "The body asks for more sequences than"),
    "maxHeaderBytes": _Refusal(431, "headers_too_large", "The path and headers are over"),
    "uploadTimeout": _Refusal(408, "upload_timeout", "The body did not arrive within"),
    "sendTimeout": _Refusal(408, "cancelled", "The client read nothing for"),
    "silenceTimeout": _Refusal(502, "engine-error", "The engine sent nothing for"),
    "maxAnswerBytes": _Refusal(502, "engine-error", "The answer, or one event of it, is over"),
}
KEYS_BY_CODE = {refusal.code: key for key, refusal in _REFUSALS.items() if "_" in refusal.code}
_KEYS_OF_SHAPE = {
    "size": "maxBodyBytes",
    "depth": "maxBodyDepth",
    "values": "maxBodyValues",
    "parts": "maxBodyParts",
}


class Bounds(Settings):
    max_body_bytes: Limit = 64 * 2**20
    """The first of the [bounds](bounds.md). It holds a million tokens and a dozen large images."""
    max_body_depth: Limit = 128
    """Lists and objects inside one another, in a body."""
    max_body_values: Limit = 4_000_000
    """In a body. Each token id is one."""
    max_body_parts: Limit = 500_000
    """Strings, keys, lists and objects in a body, which take far longer to read than numbers."""
    max_sequences: Annotated[Limit, AfterValidator(_billable)] = 100_000
    """A request's prompts, times its `n`."""
    max_header_bytes: Annotated[Limit, AfterValidator(_usable)] = 32 * 2**10
    """A request's path, query and headers together."""
    max_tenant_name_length: Limit = 128
    """Characters in a tenant's name, as a header or a handle call gives it."""
    upload_timeout: TimeLimit = 300.0
    """For the whole of a body to arrive."""
    send_timeout: TimeLimit = 120.0
    """A client that takes nothing of its answer for this long loses its place."""
    silence_timeout: TimeLimit = 3600.0
    """For an engine to send anything for one request, which a prefill or an unstreamed answer
    must fit in."""
    max_answer_bytes: Limit = 512 * 2**20
    """An unstreamed answer, or one event of a stream."""

    @property
    def body(self) -> Shape:
        return Shape(
            self.max_body_bytes, self.max_body_depth, self.max_body_values, self.max_body_parts
        )

    def shown(self, key: str) -> int | str:
        if (value := getattr(self, to_snake(key))) == math.inf:
            return "none"
        return format_duration(value) if key.endswith("Timeout") else int(value)

    def refusal(self, key: str) -> ApiError:
        status, code, what = _REFUSALS[key]
        return ApiError.of(status, code, f"{what} {key}, {self.shown(key)}.")

    def check_body(self, excess: str | None) -> None:
        if excess:
            raise self.refusal(_KEYS_OF_SHAPE[excess])


DEFAULT_BOUNDS = Bounds()
# For a body of our own making, from one that has been let in.
NO_BOUNDS = Bounds.model_validate(dict.fromkeys(_KEYS_OF_SHAPE.values(), "none"))


def config_shape() -> Shape:
    """The largest config, with its aliases written out."""
    try:
        size = parse_quantity(os.environ.get(CONFIG_VARIABLE) or CONFIG_BYTES)
    except ValueError as error:
        raise ValueError(f"{CONFIG_VARIABLE}: {error}") from None
    values = size / CONFIG_BYTES_PER_VALUE
    return Shape(size, CONFIG_DEPTH, values, parts=values)


def config_problem(excess: str) -> str:
    most = config_shape()
    if excess == "depth":
        return f"is nested over {most.depth} deep"
    over = f"is over {most.size:,} bytes"
    if excess != "size":
        over = f"has over {most.values:,.0f} values"
    return f"{over}; {CONFIG_VARIABLE} raises the limit"
