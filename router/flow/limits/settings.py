"""A tenant's `limits`, and a model's `tokenWeights`."""

import math
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from policies.settings import Problem, Settings, Written, repeats
from policies.units import Limit

MOST = 10**15  # below this, sums of tokens are exact


def _countable(limit: float) -> float:
    if MOST < limit < math.inf:
        raise ValueError("should be at most 1P; for no limit, write none")
    return limit


Amount = Annotated[Limit, AfterValidator(_countable)]
Weight = Annotated[float, Field(strict=True, ge=0, le=10**6, allow_inf_nan=False)]


class Limits(Settings):
    concurrency: Amount = math.inf
    """Requests running at once. The excess waits."""
    requests_per_minute: Amount = math.inf
    """The excess gets 429."""
    tokens_per_minute: Amount = math.inf
    """The excess gets 429."""
    tokens_per_day: Amount = math.inf
    """A budget for each UTC day."""
    tokens_per_month: Amount = math.inf
    """A budget for each UTC month."""

    @property
    def any(self) -> bool:
        return any(getattr(self, name) < math.inf for name in Limits.model_fields)


class ObjectiveLimits(Limits):
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    """The objective's."""


class TenantLimits(Limits):
    """A request must be within its tenant's limits, and within those of its objective here."""

    objectives: list[ObjectiveLimits] = []
    """Further limits, each on the requests of one objective."""

    @classmethod
    def conflicts(cls, written: Written) -> Iterable[Problem]:
        return repeats(written, "objectives")


class TokenWeights(Settings):
    """What one of a model's tokens counts for against a limit."""

    input: Weight = 1.0
    """For a token of the prompt."""
    output: Weight = 1.0
    """For a token of the answer."""

    def cost(self, input_tokens: float, output_tokens: float) -> float:
        return self.input * input_tokens + self.output * output_tokens
