"""What is learned from one model's answers: true prompt sizes, and the time to a first token."""

import math

from policies.averages import TenantAverages
from router.flow.events import Arrival

# Added to both counts, so that the chat template around a short prompt is not taken for a ratio.
PADDING = 256
MAX_ERROR = 4.0

STEP = 0.05
HALF_LIFE = 30.0
MARGIN = 1.5  # mean deviations: about nine first tokens in ten come sooner


class PromptSizes:
    """Tokens to a character vary with the tokenizer and the language, and so with the tenant."""

    def __init__(self) -> None:
        self._ratios = TenantAverages()

    def corrected(self, arrival: Arrival) -> int:
        return round(arrival.input_tokens * (self._ratios.get(arrival.tenant) or 1.0))

    def learn(self, arrival: Arrival, counted: int) -> None:
        ratio = (counted + PADDING) / (arrival.input_tokens + PADDING)
        self._ratios.add(arrival.tenant, min(max(ratio, 1 / MAX_ERROR), MAX_ERROR))


class FirstTokenTimes:
    """From dispatch to first token: a moving least-squares line over the tokens to prefill."""

    def __init__(self) -> None:
        self._samples, self._learned_at = 0, 0.0
        self._tokens = self._seconds = self._variance = self._covariance = self._deviation = 0.0

    def predict(self, tokens: int, now: float) -> float:
        """It fades while nothing confirms it, or it could shed all that would correct it."""
        trust = math.exp2(-max(now - self._learned_at, 0) / HALF_LIFE)
        return trust * (self._line(tokens) + MARGIN * self._deviation)

    def learn(self, tokens: int, seconds: float, now: float) -> None:
        if self._samples:
            self._deviation += STEP * (abs(seconds - self._line(tokens)) - self._deviation)
        self._samples, self._learned_at = self._samples + 1, now
        step = max(STEP, 1 / self._samples)
        more, longer = tokens - self._tokens, seconds - self._seconds
        self._tokens += step * more
        self._seconds += step * longer
        self._variance = (1 - step) * (self._variance + step * more * more)
        self._covariance = (1 - step) * (self._covariance + step * more * longer)

    def _line(self, tokens: int) -> float:
        if self._covariance <= 0:
            return self._seconds
        # Prompts of nearly one size say nothing of the slope, so no token costs over the mean.
        slope = min(self._covariance / (self._variance + 1), self._seconds / (self._tokens + 1))
        return self._seconds + slope * (tokens - self._tokens)
