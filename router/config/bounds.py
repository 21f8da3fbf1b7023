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

HIGHEST_MAX_SEQUENCES = 2**20  # keeps a bill within the ledger's integers
LOWEST_MAX_HEADER_BYTES = 1024  # or the request that would raise the bound could not be made

CONFIG_VARIABLE = "SLUICE_MAX_CONFIG_BYTES"  # a config cannot hold the bound on reading itself
DEFAULT_MAX_CONFIG_BYTES = 8 * 2**20
MAX_CONFIG_DEPTH = 64
CONFIG_BYTES_PER_VALUE = 16  # turns the bound on a config's size into one on its values


class _BoundError(NamedTuple):
    """The error for exceeding one bound."""

    status: int
    code: str
    message_start: str


_ERRORS = {
    "maxBodyBytes": _BoundError(413, "body_too_large", "The body is over"),
    "maxBodyDepth": _BoundError(413, "body_too_deep", "The body is nested deeper than"),
    "maxBodyValues": _BoundError(413, "too_many_values", "The body has more values than"),
    "maxBodyParts": _BoundError(
        413, "too_many_parts", "The body has more strings, lists and objects than"
    ),
    "maxSequences": _BoundError(400, "too_many_sequences", "The body asks for more sequences than"),
    "maxHeaderBytes": _BoundError(431, "headers_too_large", "The path and headers are over"),
    "uploadTimeout": _BoundError(408, "upload_timeout", "The body did not arrive within"),
    "maxFileBytes": _BoundError(413, "file_too_large", "The file is over"),
    "maxStoredBytes": _BoundError(413, "storage_quota_exceeded", "The tenant's files would pass"),
    # These end a request that has been admitted, so each has an `Outcome` for its code.
    "sendTimeout": _BoundError(408, "cancelled", "The client read nothing for"),
    "silenceTimeout": _BoundError(502, "engine-error", "The engine sent nothing for"),
    "maxAnswerBytes": _BoundError(502, "engine-error", "The answer, or one event of it, is over"),
}
# The bounds that are checked before admission. No outcome has an underscore in its name.
BOUND_BY_ERROR_CODE = {error.code: key for key, error in _ERRORS.items() if "_" in error.code}
_BOUND_BY_MEASURE = {
    "size": "maxBodyBytes",
    "depth": "maxBodyDepth",
    "values": "maxBodyValues",
    "parts": "maxBodyParts",
}


def _check_max_sequences(sequences: float) -> float:
    if sequences > HIGHEST_MAX_SEQUENCES:
        raise ValueError(f"should be at most {HIGHEST_MAX_SEQUENCES}")
    return sequences


def _check_max_header_bytes(header_bytes: float) -> float:
    if header_bytes < LOWEST_MAX_HEADER_BYTES:
        raise ValueError(f"should be at least {LOWEST_MAX_HEADER_BYTES}")
    return header_bytes


class Bounds(Settings):
    """The bounds on the size and the duration of one request and its answer."""

    max_body_bytes: Limit = 64 * 2**20
    """The largest request body, and the first of the [bounds](api.md#bounds). The default holds a
    million tokens and a dozen large images."""
    max_body_depth: Limit = 128
    """How deeply a body may nest lists and objects."""
    max_body_values: Limit = 4_000_000
    """The most values in a body. Each token id is one."""
    max_body_parts: Limit = 500_000
    """The most strings, keys, lists and objects in a body. They take far longer to read than
    numbers."""
    max_sequences: Annotated[Limit, AfterValidator(_check_max_sequences)] = 100_000
    """The most sequences in a request: its prompts, times its `n`."""
    max_header_bytes: Annotated[Limit, AfterValidator(_check_max_header_bytes)] = 32 * 2**10
    """The most bytes in a request's path, query and headers together."""
    max_tenant_name_length: Limit = 128
    """The most characters in a tenant's name, as a header or a handle call gives it."""
    upload_timeout: TimeLimit = 300.0
    """How long the whole of a body may take to arrive."""
    send_timeout: TimeLimit = 120.0
    """How long a client may read nothing of its answer before its request is cancelled."""
    silence_timeout: TimeLimit = 3600.0
    """How long an engine may send nothing for a request. A prefill, or an unstreamed answer, must
    fit in this time."""
    max_answer_bytes: Limit = 512 * 2**20
    """The largest unstreamed answer, and the largest event of a stream."""
    max_file_bytes: Limit = 2 * 2**30
    """The largest file that may be uploaded for a [batch](batches.md)."""
    max_batch_lines: Limit = 1_000_000
    """The most requests in a batch."""
    max_stored_bytes: Limit = 100 * 2**30
    """The most that one tenant may keep in files, its batches' results included."""

    def check_body_json(self, data: bytes) -> None:
        """Raise a 413 if a body, given as JSON, is over one of the bounds on bodies."""
        if measure := self._body_bounds.exceeded_by_json(data):
            raise self.error_for(_BOUND_BY_MEASURE[measure])

    def check_body_object(self, body: object) -> None:
        """Raise a 413 if a body, given as Python objects, is over one of the bounds on bodies."""
        if measure := self._body_bounds.exceeded_by(body):
            raise self.error_for(_BOUND_BY_MEASURE[measure])

    def error_for(self, key: str) -> ApiError:
        """Return the error for exceeding the bound with this config key, such as `sendTimeout`."""
        status, code, message_start = _ERRORS[key]
        return ApiError.of(status, code, f"{message_start} {key}, {self.shown(key)}.")

    def shown(self, key: str) -> int | str:
        """Return the value of the bound with this config key, as a config would write it."""
        value = getattr(self, to_snake(key))
        if value == math.inf:
            return "none"
        return format_duration(value) if key.endswith("Timeout") else int(value)

    @property
    def _body_bounds(self) -> "JsonBounds":
        return JsonBounds(
            self.max_body_bytes, self.max_body_depth, self.max_body_values, self.max_body_parts
        )


DEFAULT_BOUNDS = Bounds()
# For a body that the router makes from one that it has already admitted.
NO_BOUNDS = Bounds.model_validate(dict.fromkeys(_BOUND_BY_MEASURE.values(), "none"))


# JSON is measured by its marks, which are its quotes, brackets, braces and commas.
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: +1, +1, -1, -1
_CONTAINERS = (dict, list, tuple, set, frozenset)


class JsonBounds(NamedTuple):
    """The most that a JSON document may have of each of four measures.

    A document is measured without being parsed, since one byte of JSON can become a hundred bytes
    of objects.
    """

    size: float  # in bytes
    depth: float
    values: float  # those that hold no other value
    parts: float  # strings, keys, lists and objects

    def exceeded_by_json(self, data: bytes) -> str | None:
        """Return the name of a measure that a JSON text exceeds, or None.

        Broken JSON is measured rightly up to its first fault, which is where a parser stops.
        """
        if len(data) > self.size:
            return "size"
        # Most documents are within bounds even if every byte and every bracket is counted.
        if len(data) < min(self.values, self.parts) and _opens_at_most(data, self.depth):
            return None
        if b'\\"' in data:  # an escaped quote does not end its string
            data = data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        marks = data.translate(None, _ALL_BUT_MARKS)
        strings = marks.count(b'"') // 2
        if strings > self.parts:
            return "parts"
        outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        return self._exceeded_by_marks(outside_strings, strings)

    def exceeded_by(self, value: object) -> str | None:
        """Return the name of a measure that a Python value exceeds, or None.

        An object that is held twice counts twice. The count is low, so that nothing is rejected
        that would pass as JSON: only text has a size, and only lists and objects are parts.
        """
        size = depth = parts = 0
        values = 1
        level = [value]
        while level:
            size += sum([len(each) for each in level if isinstance(each, str | bytes)])
            inner: list[Collection[object]] = [e for e in level if isinstance(e, _CONTAINERS)]
            if inner:
                depth += 1
            parts += len(inner)
            values += sum([len(each) - 1 for each in inner if each])
            if measure := self.exceeded_by_counts(size, depth, values, parts):
                return measure
            keys = chain.from_iterable(each for each in inner if isinstance(each, dict))
            size += sum([len(key) for key in keys if isinstance(key, str)])
            level = [*chain.from_iterable(e.values() if isinstance(e, dict) else e for e in inner)]
        return None

    def exceeded_by_counts(self, *counts: int) -> str | None:
        """Return the name of the first measure that its count exceeds, or None.

        The counts are in the order of the fields, and the later ones may be left out.
        """
        for name, count, most in zip(self._fields, counts, self, strict=False):
            if count > most:
                return name
        return None

    def _exceeded_by_marks(self, marks: bytes, strings: int) -> str | None:
        """Measure a document by the marks outside its strings, and the number of its strings."""
        opened = marks.count(b"[") + marks.count(b"{")
        steps = array("b", marks.translate(_DEPTH_STEPS, b",")[: 2 * int(min(self.parts, opened))])
        depth = max(accumulate(steps), default=0)
        return self.exceeded_by_counts(0, depth, marks.count(b",") + 1, strings + opened)


def _opens_at_most(data: bytes, most: float) -> bool:
    """Return whether a text has at most this many `[` and `{`. `count` would take far longer."""
    if most >= len(data):
        return True
    enough = int(most) + 1
    return len(data) - len(data.replace(b"[", b"", enough).replace(b"{", b"", enough)) <= most


def config_bounds() -> JsonBounds:
    """Return the bounds on a config, which apply with its YAML aliases written out."""
    try:
        size = parse_quantity(os.environ.get(CONFIG_VARIABLE) or DEFAULT_MAX_CONFIG_BYTES)
    except ValueError as error:
        raise ValueError(f"{CONFIG_VARIABLE}: {error}") from None
    values = size / CONFIG_BYTES_PER_VALUE
    return JsonBounds(size, MAX_CONFIG_DEPTH, values, parts=values)


def config_problem(measure: str) -> str:
    """Return the end of the sentence that says that a config exceeds this measure."""
    most = config_bounds()
    if measure == "depth":
        return f"is nested over {most.depth} deep"
    if measure == "size":
        return f"is over {most.size:,} bytes; {CONFIG_VARIABLE} raises the limit"
    return f"has over {most.values:,.0f} values; {CONFIG_VARIABLE} raises the limit"
