from dataclasses import dataclass, field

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
