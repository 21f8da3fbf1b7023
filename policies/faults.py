"""The record of failures in users' policies and plugins, for the log, status and the metrics."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace

MAX_ERROR_CHARACTERS = 300
MAX_TRACE_CHARACTERS = 8000


class UnusableAnswer(Exception):
    """A policy or plugin did not raise, but gave an answer that cannot be used."""


@dataclass(frozen=True, slots=True)
class Fault:
    """The failures so far of one method of one policy or plugin."""

    model: str
    policy: str  # as the config names it
    method: str
    count: int
    error: str  # a one-line summary of the latest failure
    trace: str  # the traceback of the first failure, if that was an exception


class Faults:
    """The faults of one model's policies and plugins."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._by_method: dict[tuple[str, str], Fault] = {}

    def __iter__(self) -> Iterator[Fault]:
        return iter(self._by_method.values())

    def note(self, policy: str, method: str, error: BaseException) -> None:
        """Record one failure of a policy's method."""
        summary = summarise(error)
        if known := self._by_method.get((policy, method)):
            fault = replace(known, count=known.count + 1, error=summary)
        else:
            trace = (
                ""
                if isinstance(error, UnusableAnswer)
                else _join(traceback.format_exception(error))
            )
            fault = Fault(self._model, policy, method, 1, summary, trace[-MAX_TRACE_CHARACTERS:])
        self._by_method[policy, method] = fault


def summarise(error: BaseException) -> str:
    """Return an error as one short printable line, even if its own `__str__` raises."""
    lines = (
        [str(error)]
        if isinstance(error, UnusableAnswer)
        else traceback.format_exception_only(error)
    )
    line = " ".join(_join(lines).split())[:MAX_ERROR_CHARACTERS]
    # The message may quote a client, whose control characters must not reach a terminal.
    return "".join(c if c.isprintable() else "?" for c in line)


def _join(lines: list[str]) -> str:
    """Join lines into one text, escaping whatever UTF-8 cannot encode."""
    return "".join(lines).encode(errors="backslashreplace").decode().rstrip()
