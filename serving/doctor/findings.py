"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check. A `fault` stops something from working, and a `warning` may."""

    level: Literal["ok", "warning", "fault"]
    check: str
    text: str
    remedy: str | None = None


def ok(check: str, text: str) -> Finding:
    return Finding("ok", check, text)


def warning(check: str, text: str, remedy: str) -> Finding:
    return Finding("warning", check, text, remedy)


def fault(check: str, text: str, remedy: str) -> Finding:
    return Finding("fault", check, text, remedy)


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
