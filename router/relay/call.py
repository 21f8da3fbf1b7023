"""One request, as the front end holds it."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from router.flow.messages import Arrival, Dispatch, Outcome, Reject
from router.record import RequestRecord
from router.relay.body import Body
from router.relay.rewriter import Rewriter
from router.scheduler import now


@dataclass(frozen=True, slots=True)
class Caller:
    request_id: str
    tenant: str = "default"
    objective: str | None = None
    objective_must_exist: bool = True  # EPP's header gives the default for an unknown one
    ttft: float | None = None
    in_cluster: bool = False
    key_hash: str = field(default="", repr=False)
    model: str | None = None  # in place of the body's
    max_wait: float | None = None
    trace: dict[str, str] = field(default_factory=dict)  # headers, for the engine


class Sink(Protocol):
    """Where an answer goes: an HTTP response, or a handle's caller.

    It may wait for a slow reader before it sends, never after: a cancelled call has sent nothing.
    """

    async def start(self, headers: dict[str, str]) -> None: ...

    async def write(self, events: bytes) -> None: ...


@dataclass(eq=False, slots=True)
class OpenRequest:
    arrival: Arrival
    record: RequestRecord
    body: Body
    caller: Caller
    sink: Sink
    rewriter: Rewriter
    arrived_at: float
    decision: asyncio.Future[Dispatch | Reject] = field(default_factory=asyncio.Future)
    unsent: bytes = b""  # events that were waiting for a slow reader when an attempt was revoked
    queued_for: float = 0.0
    first_byte_at: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0

    def close_record(self) -> RequestRecord:
        record, tally = self.record, self.rewriter
        if self.first_byte_at is None and record.outcome is not Outcome.CANCELLED:
            tally.forgive()  # refused or failed, with nothing to show for the work
        record.input_tokens, record.output_tokens = tally.input_tokens, tally.output_tokens
        record.cached_tokens, record.redone_tokens = tally.cached_tokens, tally.redone_tokens
        record.estimated = tally.estimated
        record.wait, record.duration = self.queued_for, now() - self.arrived_at
        if self.first_byte_at is not None:
            record.ttft = self.first_byte_at - self.arrived_at
        return record
