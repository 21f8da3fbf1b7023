"""The base of every piece of config: camelCase keys, none unknown, and all errors at once."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

KeyPath = tuple[str | int, ...]
Problem = tuple[KeyPath, str]
Written = Mapping[str, Any]

# Strict, or YAML's `yes` would be read as 1.
Count = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        protected_namespaces=(),
    )

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        """Rules between keys. They read the keys as written, so they run beside other errors."""
        return ()

    def overridden_by(self, other: Self) -> Self:
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})

    @model_validator(mode="wrap")
    @classmethod
    def _report_everything(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, Mapping):
            return validate(data)
        # A key left empty in YAML means its default.
        known = [field.alias or name for name, field in cls.model_fields.items()]
        written = {
            key: value for key, value in data.items() if value is not None or key not in known
        }
        problems = list(cls.conflicts(written))
        try:
            settings = validate(written)
        except ValidationError as error:
            problems[:0] = [_reword(detail, known) for detail in error.errors()]
        if problems:
            raise validation_error(problems)
        return settings


def validation_error(problems: Iterable[Problem]) -> ValidationError:
    """Raised inside a validator, its paths are appended to that validator's own."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("config", "{message}", {"message": message}),
            loc=path,
            input=None,
        )
        for path, message in problems
    ]
    return ValidationError.from_exception_data("config", details)


def describe(error: ValidationError) -> list[str]:
    """One line an error: `models[0].name: is required`."""
    problems = (_reword(detail, ()) for detail in error.errors())
    return [f"{format_path(path)}: {message}" if path else message for path, message in problems]


def format_path(path: KeyPath) -> str:
    return "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in path).removeprefix(".")


def suggest(name: object, known: Iterable[str]) -> str:
    by_lower = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(str(name).lower(), by_lower, n=1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"expected one of: {', '.join(by_lower.values())}" if by_lower else "none is expected"


def entries(written: Written, key: str) -> Iterator[tuple[int, Written]]:
    """The well-formed items of a list; its field reports the others."""
    items = written.get(key)
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, Mapping):
            yield index, item


def repeats(written: Written, key: str, identity: str = "name") -> Iterator[Problem]:
    seen = set()
    for index, item in entries(written, key):
        value = item.get(identity)
        if isinstance(value, str | int):
            if value in seen:
                yield (key, index, identity), f"{value!r} is listed twice"
            seen.add(value)


def _reword(detail: ErrorDetails, known: Iterable[str]) -> Problem:
    path = detail["loc"]
    match detail["type"]:
        case "extra_forbidden":
            return path, f"unknown key; {suggest(path[-1], known)}"
        case "missing":
            return path, "is required"
        case "model_type" | "dict_type":
            return path, "should be a mapping of keys to values"
    return path, detail["msg"].removeprefix("Value error, ").removeprefix("Input ")


# MERGED units:
# MERGED Durations and quantities as the config spells them. `none`, no limit, is read as infinity.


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
