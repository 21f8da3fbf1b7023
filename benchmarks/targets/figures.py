"""The results of the benchmarks, each with its target."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One measure of one workload: its value for each setup, and the default config's target."""

    workload: str
    measure: str
    unit: str  # "s", "ms", "%", "x", "µs", "/s", or "" for a count
    values: dict[str, float]  # by setup, the default first
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def default(self) -> float:
        """The default config's value."""
        return next(iter(self.values.values()))

    @property
    def target(self) -> str:
        """The target as text, or an empty string if there is none."""
        if self.at_least > -math.inf:
            return f"≥ {self.show(self.at_least)}"
        return f"≤ {self.show(self.at_most)}" if self.at_most < math.inf else ""

    @property
    def met(self) -> bool:
        """Whether the default config meets the target."""
        return self.at_least <= self.default <= self.at_most

    def show(self, value: float) -> str:
        """Format a value in this figure's unit."""
        if self.unit == "%":
            return f"{value:.1%}"
        if self.unit == "/s":
            return f"{value:.3f}"
        return f"{value:,.{2 if self.unit and value < 10 else 0}f} {self.unit}".strip()


def relative(values: dict[str, float], to: str) -> dict[str, float]:
    """Return each setup's value divided by that of the setup named `to`."""
    return {name: value / values[to] for name, value in values.items()}
