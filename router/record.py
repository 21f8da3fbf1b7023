"""How one request went, as plain data. Each ends with one, and the Router accounts by it."""

from dataclasses import dataclass

from router.flow.messages import Outcome


@dataclass(slots=True)
class Record:
    """Opened when the request arrives, so that the Router has it should a gateway die."""

    id: int  # the `Arrival`'s
    request_id: str
    model: str
    tenant: str
    objective: str | None
    priority: int
    streamed: bool
    outcome: Outcome = Outcome.CANCELLED
    wait: float = 0.0  # seconds in the queue, over all attempts
    ttft: float | None = None  # seconds from arrival to the answer's first byte, if one was sent
    input_tokens: int = 0
    output_tokens: int = 0
