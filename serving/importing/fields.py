"""A cursor into a document that remembers what has been read, so the rest can be reported."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar

from policies.settings import KeyPath, format_path, suggest
from policies.units import parse_duration, parse_quantity
from serving.config.documents import ConfigError

Value = TypeVar("Value")

NO_SUCH_SETTING = "Sluice has no such setting"


@dataclass(frozen=True)
class Note:
    source: str
    path: str
    kind: Literal["left out", "changed"]
    reason: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.source, self.path, self.kind, self.reason)))


@dataclass
class Source:
    name: str
    notes: list[Note] = field(default_factory=list)
    read: set[KeyPath] = field(default_factory=set)
    partly_read: set[KeyPath] = field(default_factory=set)


@dataclass(frozen=True)
class Field:
    """One that is absent has the value None, as do all below it."""

    source: Source
    value: Any
    path: KeyPath = ()

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        return Field(self.source, self._shaped(dict, "a mapping").get(key), (*self.path, key))

    def entries(self) -> list[tuple[str, "Field"]]:
        return [(composed(str(key)), self[key]) for key in self._shaped(dict, "a mapping")]

    def items(self) -> list["Field"]:
        listed = enumerate(self._shaped(list, "a list"))
        return [Field(self.source, item, (*self.path, index)) for index, item in listed]

    def take(self) -> Any:
        self.source.read.add(self.path)
        self.source.partly_read.update(self.path[:length] for length in range(len(self.path)))
        return self.value

    def text(self, default: str | None = None) -> str:
        return composed(self.verbatim(default))

    def verbatim(self, default: str | None = None) -> str:
        """For what goes to a program, where it may name a file."""
        if isinstance(self.value, dict | list):
            self.fail("should be text")
        return self._read(lambda v: str(v).lower() if isinstance(v, bool) else str(v), default)

    def one_of(self, *choices: str) -> str:
        """The first is the default."""
        if (chosen := self.text(choices[0])) not in choices:
            self.fail(f"{chosen!r} is not known; {suggest(chosen, choices)}")
        return chosen

    def integer(self, default: int | None = None) -> int:
        return self._read(lambda value: int(str(value)), default, "should be a whole number")

    def number(self, default: float | None = None) -> float:
        return self._read(_finite, default, "should be a number")

    def flag(self) -> bool:
        return self.one_of("false", "true") == "true"

    def quantity(self, default: float | None = None) -> float:
        return self._read(parse_quantity, default)

    def amount(self) -> float:
        """A quantity that need not be whole. Kubernetes writes 0.8 back as 800m."""
        return self._read(_amount, None, "should be a number, such as 5, 0.8, 800m or 1k")

    def duration(self, default: float | None = None) -> float:
        return self._read(parse_duration, default)

    def labels(self) -> dict[str, str]:
        return {key: value.text() for key, value in self.entries()}

    def leave(self, reason: str) -> None:
        if self.take() not in (None, "", [], {}):
            self._note("left out", reason)

    def change(self, reason: str) -> None:
        self._note("changed", reason)

    def omit(self, part: str, reason: str) -> None:
        """For something inside a command, which has no path of its own."""
        self._note("left out", f"{part}: {reason}")

    def fail(self, problem: str) -> NoReturn:
        parts = self.source.name, format_path(self.path), problem
        raise ConfigError(": ".join(filter(None, parts)))

    def leave_the_rest(self, reasons: Mapping[str, str]) -> None:
        """`reasons` are by key."""
        for unread in list(self._unread()):
            keys = (key for key in reversed(unread.path) if isinstance(key, str))
            unread.leave(next((reasons[key] for key in keys if key in reasons), NO_SUCH_SETTING))

    def _unread(self) -> Iterator["Field"]:
        if self.path in self.source.read:
            return
        if self.path not in self.source.partly_read:
            yield self
        elif isinstance(self.value, dict | list):
            listed = isinstance(self.value, list)
            for child in self.items() if listed else [child for _, child in self.entries()]:
                yield from child._unread()

    def _shaped(self, kind: type, name: str) -> Any:
        if self and not isinstance(self.value, kind):
            self.fail(f"should be {name}")
        return self.value or kind()

    def _read(self, parse: Callable[[Any], Value], default: Value | None, why: str = "") -> Value:
        if self.take() is None:
            return self.fail("is required") if default is None else default
        try:
            return parse(self.value)
        except ValueError as error:
            self.fail(why or str(error))

    def _note(self, kind: Literal["left out", "changed"], reason: str) -> None:
        note = Note(self.source.name, format_path(self.path), kind, reason)
        if note not in self.source.notes:
            self.source.notes.append(note)


def composed(name: str) -> str:
    """As keyboards type it, and so as clients send it. Some editors save an accent apart."""
    return unicodedata.normalize("NFC", name)


def _amount(value: Any) -> float:
    if (text := str(value)).endswith("m"):
        return _finite(_finite(text[:-1]) / 1000)
    return _finite(parse_quantity(text) if text[-1:].isalpha() else text)


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(str(value))):
        raise ValueError
    return int(number) if number.is_integer() else number
