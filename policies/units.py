"""Durations and quantities as the config spells them. `none`, no limit, is read as infinity."""

import math
import re
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer, PlainValidator, WithJsonSchema

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_SECONDS = {"ms": Decimal("0.001"), "s": Decimal(1), "m": Decimal(60), "h": Decimal(3600)}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|s|m|h)\s*")
_SCALES = {"": 1, "K": 1000} | {
    suffix: base**power
    for base, suffixes in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, suffix in enumerate(suffixes.split(), start=1)
}
_QUANTITY = re.compile(rf"({_NUMBER}(?:[eE]\d+)?)\s*([A-Za-z]*)")


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    if _is_amount(value) or re.fullmatch(_NUMBER, text):
        return float(text)
    if _is_none(value):
        return math.inf
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{value!r} is not a duration; write one like 200ms, 1m30s or 90")
    parts = _DURATION_PART.findall(text)
    return float(sum(Decimal(amount) * _SECONDS[unit] for amount, unit in parts))


def parse_quantity(value: object) -> float:
    if _is_none(value):
        return math.inf
    match = _QUANTITY.fullmatch(str(value).strip())
    if match and match[2] in _SCALES:
        amount = round(float(match[1]) * _SCALES[match[2]], 6)
        if amount.is_integer():
            return int(amount)
    raise ValueError(f"{value!r} is not a whole quantity; write one like 500, 1k or 10Gi")


def format_duration(seconds: float) -> str:
    if seconds == math.inf:
        return "none"
    return f"{Decimal(str(seconds)).normalize():f}s"


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_none(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "none"


def _not_zero(value: float) -> float:
    if value == 0:
        raise ValueError("0 is not allowed here; for no limit, write none")
    return value


def text_or_number(kind: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"], "title": kind})


Duration = Annotated[
    float,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration),
    text_or_number("duration"),
]
TimeLimit = Annotated[Duration, AfterValidator(_not_zero)]
Limit = Annotated[
    float,
    PlainValidator(parse_quantity),
    AfterValidator(_not_zero),
    PlainSerializer(lambda amount: "none" if amount == math.inf else int(amount)),
    text_or_number("quantity"),
]
