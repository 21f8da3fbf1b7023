"""What is learned from one model's answers: true prompt sizes, and the time to a first token."""

import math

from policies.averages import TenantAverages
from router.flow.events import Arrival

# Added to both counts, so that the chat template around a short prompt is not taken for a ratio.
PADDING_TOKENS = 256
MAX_SIZE_RATIO = 4.0  # an estimate is corrected by at most this factor, either way

SAMPLE_WEIGHT = 0.05  # of the latest first token, in the moving averages
TRUST_HALF_LIFE = 30.0  # seconds
MARGIN_DEVIATIONS = 1.5  # about nine first tokens in ten come sooner than predicted


class PromptSizes:
    """Corrects estimates of a prompt's tokens by what engines have counted for the same tenant.

    The tokens in a character vary with the tokenizer and the language, and so with the tenant.
    """

    def __init__(self) -> None:
        self._ratios = TenantAverages()

    def corrected(self, arrival: Arrival) -> int:
        return round(arrival.input_tokens * (self._ratios.get(arrival.tenant) or 1.0))

    def learn(self, arrival: Arrival, counted: int) -> None:
        ratio = (counted + PADDING_TOKENS) / (arrival.input_tokens + PADDING_TOKENS)
        self._ratios.add(arrival.tenant, min(max(ratio, 1 / MAX_SIZE_RATIO), MAX_SIZE_RATIO))


class FirstTokenTimes:
    """Predicts the seconds from dispatch to first token, from the tokens to prefill.

    It fits a moving least-squares line to recent requests.
    """

    def __init__(self) -> None:
        self._samples = 0
        self._learned_at = 0.0
        self._mean_tokens = self._mean_seconds = 0.0
        self._variance = self._covariance = 0.0
        self._deviation = 0.0  # the mean distance of a sample from the line

    def predict(self, tokens: int, now: float) -> float:
        """Return a time within which the first token will probably come.

        The prediction fades while no sample confirms it. Otherwise a high one could shed every
        request that would correct it.
        """
        trust = math.exp2(-max(now - self._learned_at, 0) / TRUST_HALF_LIFE)
        return trust * (self._line(tokens) + MARGIN_DEVIATIONS * self._deviation)

    def learn(self, tokens: int, seconds: float, now: float) -> None:
        if self._samples:
            self._deviation += SAMPLE_WEIGHT * (abs(seconds - self._line(tokens)) - self._deviation)
        self._samples += 1
        self._learned_at = now
        weight = max(SAMPLE_WEIGHT, 1 / self._samples)
        extra_tokens = tokens - self._mean_tokens
        extra_seconds = seconds - self._mean_seconds
        self._mean_tokens += weight * extra_tokens
        self._mean_seconds += weight * extra_seconds
        self._variance = (1 - weight) * (self._variance + weight * extra_tokens * extra_tokens)
        self._covariance = (1 - weight) * (self._covariance + weight * extra_tokens * extra_seconds)

    def _line(self, tokens: int) -> float:
        if self._covariance <= 0:
            return self._mean_seconds
        # Cap the slope at the mean time per token, since prompts of one size make it unreliable.
        slope = min(
            self._covariance / (self._variance + 1), self._mean_seconds / (self._mean_tokens + 1)
        )
        return self._mean_seconds + slope * (tokens - self._mean_tokens)
