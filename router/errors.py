"""The error that a caller gets, and the one map from the flow core's outcomes to HTTP."""

import math
from dataclasses import dataclass, field
from typing import Self

import msgspec

from router.flow.events import Allowances, Outcome, Reject, Rule

# The statuses are those of llm-d's Endpoint Picker (EPP).
_STATUS_AND_MESSAGE = {
    Outcome.SATURATED: (429, "The queue is full (flowControl.maxRequests or maxBytes)."),
    Outcome.FLOW_LIMIT: (
        429,
        "This tenant's queue is full (flowControl.maxRequestsPerFlow or maxBytesPerFlow).",
    ),
    Outcome.TTL_EXPIRED: (429, "The request waited in the queue for its whole TTL."),
    Outcome.SHED: (429, "The request can no longer get its first token in time (onMiss: shed)."),
    Outcome.PAUSE_EXPIRED: (429, "The request was paused for too long (flowControl.maxPause)."),
    Outcome.RATE_LIMITED: (429, "Rate limit reached."),
    Outcome.BUDGET_SPENT: (429, "The token budget does not cover this request."),
    Outcome.NO_ENDPOINTS: (503, "No replica of this model is ready."),
    Outcome.SHUTTING_DOWN: (503, "The server is shutting down."),
}
# Given a longer `Retry-After`, some releases of the official clients retry at once.
MAX_RETRY_WAIT = 60
_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class ApiError(Exception):
    """An error response, ready to send. Its body is in OpenAI's form, or is an engine's own."""

    status: int
    reason: str  # the error's code, which for an admitted request is an `Outcome`
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})
    message: str = ""  # empty if the body is an engine's
    rule: Rule | None = None  # the setting that made the flow core reject the request

    def __post_init__(self) -> None:
        wait = self.retry_after or 0
        worth_retrying = self.status in _TRANSIENT_STATUSES and wait <= MAX_RETRY_WAIT
        # OpenAI's and Anthropic's clients obey this header, whatever the status.
        self.headers.setdefault("x-should-retry", "true" if worth_retrying else "false")

    @property
    def retry_after(self) -> int | None:
        """The seconds in the `Retry-After` header, if it gives a number of them."""
        seconds = self.headers.get("retry-after", "")
        return int(seconds) if seconds.isdecimal() and len(seconds) < 19 else None

    @property
    def is_transient(self) -> bool:
        """Whether the client is told to send the request again."""
        return self.headers["x-should-retry"] == "true"

    def final(self) -> Self:
        """Tell the client not to send the request again, and return the error."""
        self.headers["x-should-retry"] = "false"
        return self

    @classmethod
    def of(cls, status: int, code: str, message: str, param: str | None = None) -> Self:
        """Build an error with a body in OpenAI's form. `param` names the field at fault."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(status, kind)
        error = {"message": message, "type": kind, "param": param, "code": code}
        return cls(status, code, msgspec.json.encode({"error": error}), message=message)

    @classmethod
    def bad_request(cls, message: str, param: str | None = None) -> Self:
        return cls.of(400, "invalid_request", message, param)

    @classmethod
    def unauthorised(cls, code: str, message: str) -> Self:
        error = cls.of(401, code, message)
        error.headers["www-authenticate"] = "Bearer"
        return error

    @classmethod
    def from_reject(cls, reject: Reject) -> Self:
        """Build the error for a request that the flow core has rejected."""
        status, message = _STATUS_AND_MESSAGE[reject.outcome]
        error = cls.of(status, reject.outcome.value, f"{message} {reject.detail}".strip())
        error.rule = reject.rule
        error.headers["retry-after"] = str(math.ceil(reject.retry_after))
        error.headers["x-llm-d-request-dropped-reason"] = reject.outcome.value
        if reject.allowances:
            error.headers |= rate_limit_headers(reject.allowances)
        if reject.outcome is Outcome.BUDGET_SPENT or reject.retry_after > MAX_RETRY_WAIT:
            error.final()
        return error


def rate_limit_headers(allowances: Allowances) -> dict[str, str]:
    """Return OpenAI's `x-ratelimit-*` headers for what is left of a tenant's rate limits."""
    headers = {}
    for kind, allowance in (("requests", allowances.requests), ("tokens", allowances.tokens)):
        if allowance:
            headers[f"x-ratelimit-limit-{kind}"] = str(allowance.limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(allowance.remaining)
            headers[f"x-ratelimit-reset-{kind}"] = _format_reset(allowance.reset)
    return headers


def _format_reset(seconds: float) -> str:
    """Format a duration as OpenAI does: 20ms, 1.5s, 6m0s."""
    minutes, ms = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{ms / 1000:g}s"
    return f"{ms}ms" if 0 < ms < 1000 else f"{ms / 1000:g}s"
