"""The base class of every section of the config, and the types of its values.

`Settings` gives each section camelCase keys, rejects unknown ones, and reports all errors at once.
`Duration`, `TimeLimit` and `Limit` read values with units, where `none` means no limit and is read
as infinity. This is in `policies`, the lowest layer, because a policy is a section too.
"""

import difflib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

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

KeyPath = tuple[str | int, ...]  # the place of a key in a config, such as ("models", 0, "name")
Problem = tuple[KeyPath, str]  # a key, and what is wrong with it
Written = Mapping[str, Any]  # a section as the user wrote it, before validation

# These are strict, or YAML's `yes` would be read as 1. `Settings` still takes a quoted number.
Count = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]

MAX_SECONDS = 1e10  # above any duration that Go can write, so an imported one fits
MAX_QUANTITY = 2**63 - 1
MAX_PROBLEMS = 200  # that are listed; each may cost a search for a suggestion

_NUMBER = r"(?:\d{1,40}+(?:\.\d*+)?|\.\d++)"
_QUOTED_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18})?")
_UNIT_SECONDS = {"ms": Decimal("0.001"), "s": Decimal(1), "m": Decimal(60), "h": Decimal(3600)}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|s|m|h)\s*")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+")
_SUFFIX_SCALES = {"": 1, "K": 1000} | {
    suffix: base**power
    for base, suffixes in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, suffix in enumerate(suffixes.split(), start=1)
}
_QUANTITY = re.compile(rf"({_NUMBER}(?:[eE]\+?\d\d?)?)\s*([A-Za-z]*)")


class Settings(BaseModel):
    """One frozen section of the config, such as a tenant or a policy's parameters."""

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
        """Return the problems that involve several keys. Override this to add such rules.

        The rules see the keys as written, so they can be reported along with any other errors.
        """
        return ()

    def overridden_by(self, other: Self) -> Self:
        """Return a copy that takes from `other` each key that was explicitly set there."""
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})

    @model_validator(mode="wrap")
    @classmethod
    def _report_all_problems(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate a section, and raise one error with its fields' problems and its conflicts."""
        if not isinstance(data, Mapping):
            return validate(data)
        known = [field.alias or name for name, field in cls.model_fields.items()]
        # A key left empty in YAML means its default.
        written = {
            key: value
            for key, value in _unquote_section(cls, data).items()
            if value is not None or key not in known
        }
        found = cls.conflicts(written)
        try:
            settings = validate(written)
        except ValidationError as error:
            found = chain((_reword(detail, known) for detail in error.errors()), found)
        problems = list(islice(found, MAX_PROBLEMS + 1))
        if len(problems) > MAX_PROBLEMS:
            problems[-1] = (), f"only the first {MAX_PROBLEMS} errors are listed"
        if problems:
            raise validation_error(problems)
        return settings


def _unquoter(kind: Any) -> Callable[[Any], Any]:
    """Return a function that reads a quoted number, as in `"2"`, wherever this type has a number.

    It reaches into inner sections too, since an outer section's rules see their keys.
    """
    origin = get_origin(kind)
    inner = [each for each in get_args(kind) if each is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(inner) == 1):
        return _unquoter(inner[0])
    if origin in (list, dict):
        return functools.partial(_unquote_items, _unquoter(inner[-1]))
    if isinstance(kind, type) and issubclass(kind, Settings):
        return functools.partial(_unquote_section, kind)
    return _unquote if kind in (int, float, int | str) else _unchanged


@functools.cache
def _unquoters_by_key(section: type[Settings]) -> dict[str, Callable[[Any], Any]]:
    return {f.alias or name: _unquoter(f.annotation) for name, f in section.model_fields.items()}


def _unquote_section(section: type[Settings], value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    by_key = _unquoters_by_key(section)
    return {key: by_key.get(key, _unchanged)(item) for key, item in value.items()}


def _unquote_items(unquote: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unquote(item) for key, item in value.items()}
    return [unquote(item) for item in value] if isinstance(value, list) else value


def _unquote(value: Any) -> Any:
    if isinstance(value, str) and (number := _QUOTED_NUMBER.fullmatch(value.strip())):
        return float(value) if number[1] else int(value)
    return value


def _unchanged(value: Any) -> Any:
    return value


def validation_error(problems: Iterable[Problem]) -> ValidationError:
    """Return a pydantic error that lists these problems.

    If it is raised inside a validator, its paths are appended to that validator's own.
    """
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
    """Return one line for each problem in an error, such as `models[0].name: is required`."""
    problems = (_reword(detail, ()) for detail in error.errors())
    return [f"{format_path(path)}: {message}" if path else message for path, message in problems]


def format_path(path: KeyPath) -> str:
    """Return a key's path as text, such as `models[0].name`."""
    return "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in path).removeprefix(".")


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the closest of the `known` names, or else all of them."""
    by_lower = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(str(name).lower(), by_lower, n=1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"expected one of: {', '.join(by_lower.values())}" if by_lower else "none is expected"


def entries(written: Written, key: str) -> Iterator[tuple[int, Written]]:
    """Yield each mapping in the list under `key`, with its index.

    Anything else is skipped, since the field's own validation reports it.
    """
    items = written.get(key)
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, Mapping):
            yield index, item


def repeats(written: Written, key: str, identity: str = "name") -> Iterator[Problem]:
    """Yield a problem for each item under `key` whose `identity` an earlier item has too."""
    seen = set()
    for index, item in entries(written, key):
        value = item.get(identity)
        if isinstance(value, str | int):
            if value in seen:
                yield (key, index, identity), f"{value!r} is listed twice"
            seen.add(value)


def _reword(detail: ErrorDetails, known: Iterable[str]) -> Problem:
    """Turn one of pydantic's errors into a problem in a config's own words."""
    path = detail["loc"]
    match detail["type"]:
        case "extra_forbidden":
            return path, f"unknown key; {suggest(path[-1], known)}"
        case "missing":
            return path, "is required"
        case "model_type" | "dict_type":
            return path, "should be a mapping of keys to values"
    return path, detail["msg"].removeprefix("Value error, ").removeprefix("Input ")


def parse_duration(value: object) -> float:
    """Return the seconds in a duration such as `200ms`, `1m30s`, `90` or `none`."""
    text = str(value).strip().lower()
    if _is_none(value):
        return math.inf
    if _is_plain_number(value) or re.fullmatch(_NUMBER, text):
        seconds = abs(float(text))  # a -0.0 would be written out in a form that is rejected
    elif _DURATION.fullmatch(text):
        parts = _DURATION_PART.findall(text)
        seconds = float(sum(Decimal(amount) * _UNIT_SECONDS[unit] for amount, unit in parts))
    else:
        raise ValueError(f"{value!r:.60} is not a duration; write one like 200ms, 1m30s or 90")
    if seconds > MAX_SECONDS:
        raise ValueError("is over 300 years; for no limit, write none")
    return seconds


def parse_quantity(value: object) -> float:
    """Return the whole number in a quantity such as `500`, `1k` or `10Gi`. `none` is infinity."""
    if _is_none(value):
        return math.inf
    match = _QUANTITY.fullmatch(str(value).strip())
    if match and match[2] in _SUFFIX_SCALES:
        amount = round(Fraction(match[1]) * _SUFFIX_SCALES[match[2]], 6)
        if amount > MAX_QUANTITY:
            raise ValueError("is 8Ei or more; for no limit, write none")
        if amount.denominator == 1:
            return int(amount)
    raise ValueError(f"{value!r:.60} is not a whole quantity; write one like 500, 1k or 10Gi")


def format_duration(seconds: float) -> str:
    """Return seconds as text that `parse_duration` reads back exactly."""
    if seconds == math.inf:
        return "none"
    return f"{Decimal(str(seconds)).normalize():f}s"


def _is_plain_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_none(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "none"


def _not_zero(value: float) -> float:
    if value == 0:
        raise ValueError("0 is not allowed here; for no limit, write none")
    return value


def text_or_number(kind: str) -> WithJsonSchema:
    """Return the JSON Schema of a value that may be written either way, titled `kind`."""
    return WithJsonSchema({"type": ["string", "number"], "title": kind})


# Seconds, written like 200ms, 1m30s or 90.
Duration = Annotated[
    float,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration),
    text_or_number("duration"),
]
# A duration above 0.
TimeLimit = Annotated[Duration, AfterValidator(_not_zero)]
# A whole quantity above 0, written like 500, 1k or 10Gi.
Limit = Annotated[
    float,
    PlainValidator(parse_quantity),
    AfterValidator(_not_zero),
    PlainSerializer(lambda amount: "none" if amount == math.inf else int(amount)),
    text_or_number("quantity"),
]
