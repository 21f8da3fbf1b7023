"""The base of every piece of config: camelCase keys, none unknown, and all errors at once."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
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
