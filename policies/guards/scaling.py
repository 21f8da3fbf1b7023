import math
import numbers
from functools import partial
from typing import Any

from policies.guards.guard import PolicyGuard, States, amount, by_name, number
from policies.views import Load


class GuardedScaling(PolicyGuard):
    """Where the policy fails, the count stays: another policy's guess could cost GPUs."""

    def desired(self, states: States, load: Load, now: float) -> float:
        wish = self._ask("desired", amount, states, load, now)
        return load.current if wish is None else wish

    def figures(self, states: States) -> dict[str, float]:
        """They are saved as JSON, which has no place for nan or infinity."""
        figures = self._ask("figures", partial(by_name, check=_figure), states) or {}
        return {name: value for name, value in figures.items() if math.isfinite(value)}


def _figure(answer: Any) -> float:
    return float(answer) if isinstance(answer, numbers.Real) else number(answer)
