"""The record of what users' policies and plugins have got wrong. Others log and serve it."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace

LONGEST_ERROR, LONGEST_TRACE = 300, 8000


class Nonsense(Exception):
    """An answer that cannot be used."""


@dataclass(frozen=True, slots=True)
class Fault:
    model: str
    policy: str  # as the config names it
    method: str
    count: int
    error: str  # the last
    trace: str  # of the first, if it raised


class Faults:
    """One model's."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._seen: dict[tuple[str, str], Fault] = {}

    def __iter__(self) -> Iterator[Fault]:
        return iter(self._seen.values())

    def note(self, policy: str, method: str, error: BaseException) -> None:
        said = summarise(error)
        if known := self._seen.get((policy, method)):
            fault = replace(known, count=known.count + 1, error=said)
        else:
            trace = "" if isinstance(error, Nonsense) else _text(traceback.format_exception(error))
            fault = Fault(self._model, policy, method, 1, said, trace[-LONGEST_TRACE:])
        self._seen[policy, method] = fault


def summarise(error: BaseException) -> str:
    """Even if its own `__str__` raises."""
    lines = [str(error)] if isinstance(error, Nonsense) else traceback.format_exception_only(error)
    line = " ".join(_text(lines).split())[:LONGEST_ERROR]
    return "".join(c if c.isprintable() else "?" for c in line)  # it may quote a client


def _text(lines: list[str]) -> str:
    return "".join(lines).encode(errors="backslashreplace").decode().rstrip()
