"""A change to a role's count, with its reason and numbers."""

from dataclasses import dataclass, field
from typing import Literal

REMEMBERED = 20

Reason = Literal["first-request", "more-load", "less-load", "idle"]


@dataclass(frozen=True, slots=True)
class Decision:
    role: str
    before: int  # over all groups
    after: int
    reason: Reason
    figures: dict[str, float]

    def __str__(self) -> str:
        numbers = ", ".join(f"{name} {value:g}" for name, value in self.figures.items())
        return f"{self.role} from {self.before} to {self.after}, {self.reason} ({numbers})"


@dataclass(slots=True)
class DecisionLog:
    recent: list[tuple[float, Decision]] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by role, then reason
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # each role's last
    problem: str | None = None  # why no decision can be made

    def add(self, decision: Decision, now: float) -> None:
        self.recent = [*self.recent, (now, decision)][-REMEMBERED:]
        counts = self.counts.setdefault(decision.role, {})
        counts[decision.reason] = counts.get(decision.reason, 0) + 1
        self.figures[decision.role] = decision.figures
