from dataclasses import dataclass, field, replace

from policies import Request
from router.flow.ledger import Attempt


@dataclass(eq=False, slots=True)
class Ticket:
    """A request from its arrival to its end. It is running while it has attempts, else waiting."""

    request: Request
    model: str
    adapter: str | None
    expires: float
    # Whether it counts against the queue bounds, and so can be displaced. A caller that waits for
    # room does not, nor does a request that has been dispatched before.
    bounded: bool
    attempts: list[Attempt] = field(default_factory=list)
    failed_on: str | None = None
    resumable: bool = False
    # The request's own totals, over all attempts. The input is an estimate until the engine counts.
    input_tokens: int = 0
    output_tokens: int = 0
    weights: str | None = None  # those that wrote its output
    paused: bool = False
    pinned: bool = False  # it turned out that it cannot be paused

    def fold_output_into_prompt(self) -> None:
        """What the next attempt must read, and may still write."""
        request = self.request
        limit, written = request.max_output_tokens, self.output_tokens - request.resumed_at
        self.request = replace(
            request,
            input_tokens=self.input_tokens + self.output_tokens,
            max_output_tokens=limit and max(limit - written, 1),
            resumed_at=self.output_tokens,
        )
