"""Learns how long one engine's steps take, so that `arbiter` can cut a step to a given length.

A step's time is taken to be a fixed cost, plus costs for each token that it computes, for each
token of context that its decodes read, and for each pair of tokens that its prefills attend to.
The four are fitted to recent steps by least squares, so nobody has to configure them.
"""

import math
from typing import NamedTuple

MEMORY = 0.998  # the weight that all earlier steps keep when one is added
MIN_STEPS = 4
REFIT_STEPS = 32  # a fit is redone this often, and at once after a step that it got wrong by
REFIT_ERROR = 0.25  # this share of the step's time
# Where the steps so far cannot tell the costs apart, these penalties prefer a low fixed cost. That
# gives a short step, from which the true one is then learned.
_PENALTIES = (1e-5, 1e-7, 1e-7, 1e-7)


class StepCost(NamedTuple):
    """What each part of a step costs, in seconds."""

    fixed: float
    token: float
    context_token: float
    token_pair: float

    def of_decode(self, context: int) -> float:
        return self.token + self.context_token * context

    def of_prefill(self, tokens: int, past: int) -> float:
        return tokens * (self.token + self.token_pair * (past + tokens / 2))

    def prefill_within(self, seconds: float, past: int) -> float:
        """Return how many tokens can be prefilled in this time, after `past` earlier ones."""
        if seconds <= 0:
            return 0.0
        linear = self.token + self.token_pair * past
        divisor = linear + math.sqrt(linear * linear + 2 * self.token_pair * seconds)
        return 2 * seconds / divisor if divisor else math.inf


class StepTimes:
    """Fits a `StepCost` to the steps that it is told of."""

    def __init__(self) -> None:
        self.cost: StepCost | None = None  # None until there have been a few steps
        self._steps = 0
        self._products = [[0.0] * 5 for _ in range(4)]  # the normal equations, with their sums

    def observe(self, tokens: int, context_tokens: int, token_pairs: float, seconds: float) -> None:
        if seconds <= 0:
            return
        # Dividing by the time fits relative errors, so one stalled step counts for almost nothing.
        row = (1 / seconds, tokens / seconds, context_tokens / seconds, token_pairs / seconds, 1.0)
        for products, factor in zip(self._products, row, strict=False):
            products[:] = [
                MEMORY * sum_ + factor * x for sum_, x in zip(products, row, strict=True)
            ]
        self._steps += 1
        if self._steps < MIN_STEPS:
            return
        predicted = sum(c * x for c, x in zip(self.cost, row, strict=False)) if self.cost else 0
        if abs(predicted - 1) > REFIT_ERROR or self._steps % REFIT_STEPS == 0:
            self.cost = self._fit()

    def _fit(self) -> StepCost:
        """Solve for the costs. One that comes out negative is dropped, and the rest solved anew."""
        kept = [index for index in range(4) if self._products[index][index] > 0]
        while True:
            costs = dict(zip(kept, self._solve(kept), strict=True))
            negative = [index for index in kept if costs[index] < 0]
            if not negative:
                return StepCost(*(costs.get(index, 0.0) for index in range(4)))
            kept.remove(negative[-1])

    def _solve(self, kept: list[int]) -> list[float]:
        """Solve the normal equations of these costs, by Gauss-Jordan elimination."""
        rows = [[self._products[i][j] for j in (*kept, 4)] for i in kept]
        for place, index in enumerate(kept):
            rows[place][place] *= 1 + _PENALTIES[index]
        for place, pivot in enumerate(rows):
            pivot[:] = [value / pivot[place] for value in pivot]
            for row in rows:
                if row is not pivot:
                    row[:] = [a - row[place] * b for a, b in zip(row, pivot, strict=True)]
        return [row[-1] for row in rows]
