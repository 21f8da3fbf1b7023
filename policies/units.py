"""Durations and quantities as the config spells them. `none`, no limit, is read as infinity."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer, PlainValidator, WithJsonSchema

LONGEST = 1e10  # seconds, which is more than Go can write
LARGEST = 2**63 - 1

_NUMBER = r"(?:\d{1,40}+(?:\.\d*+)?|\.\d++)"
_SECONDS = {"ms": Decimal("0.001"), "s": Decimal(1), "m": Decimal(60), "h": Decimal(3600)}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|s|m|h)\s*")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+")
_SCALES = {"": 1, "K": 1000} | {
    suffix: base**power
    for base, suffixes in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, suffix in enumerate(suffixes.split(), start=1)
}
_QUANTITY = re.compile(rf"({_NUMBER}(?:[eE]\+?\d\d?)?)\s*([A-Za-z]*)")


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    if _is_none(value):
        return math.inf
    if _is_amount(value) or re.fullmatch(_NUMBER, text):
        seconds = abs(float(text))  # -0.0 could not be read back
    elif _DURATION.fullmatch(text):
        parts = _DURATION_PART.findall(text)
        seconds = float(sum(Decimal(amount) * _SECONDS[unit] for amount, unit in parts))
    else:
        raise ValueError(f"{value!r:.60} is not a duration; write one like 200ms, 1m30s or 90")
    if seconds > LONGEST:
        raise ValueError("is over 300 years; for no limit, write none")
    return seconds


def parse_quantity(value: object) -> float:
    if _is_none(value):
        return math.inf
    match = _QUANTITY.fullmatch(str(value).strip())
    if match and match[2] in _SCALES:
        amount = round(Fraction(match[1]) * _SCALES[match[2]], 6)
        if amount > LARGEST:
            raise ValueError("is 8Ei or more; for no limit, write none")
        if amount.denominator == 1:
            return int(amount)
    raise ValueError(f"{value!r:.60} is not a whole quantity; write one like 500, 1k or 10Gi")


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
