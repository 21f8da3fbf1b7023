"""What a front end tells the Router, and what it asks of it.

A front end reports the flow core's own events (`router.flow.events`), and the notices below, which
concern the metrics and the engines' health. `remote` sends them over the gateway's socket, and in
the Router `local` acts on them.
"""

from collections.abc import Iterable
from typing import Protocol

from router.control.quarantine import QuarantineNotice
from router.engines.client import EngineClient
from router.flow.events import Arrival, AttemptEvent, Message
from router.jobs import JobSummary
from router.request.record import EarlyRejection, RequestRecord
from router.table import Backend


class Resumed(Message, frozen=True):
    """A stream that had begun is being continued by a new attempt."""

    request: int


class RejectedEarly(Message, frozen=True):
    """A request was rejected before it reached the flow core."""

    request: EarlyRejection


class EngineSucceeded(Message, frozen=True):
    """An engine has answered a request in full."""

    endpoint: str


class EngineFailed(Message, frozen=True):
    """An engine has failed a request, through its own fault or the request's."""

    endpoint: str
    fingerprint: int  # of the request's body, so that one request sent many times counts once
    tenant: str
    unreachable: bool
    why: str = ""  # for the status


class EngineDeclined(Message, frozen=True):
    """An engine has declined a request that another might take, as with a 429 or a 401."""

    endpoint: str
    why: str
    retry_after: float  # the seconds that it asked to be left alone, or 0


class TransferFailed(Message, frozen=True):
    """A decode engine failed a request with a prefill's KV cache, and then answered it without."""

    endpoint: str  # the prefill engine's
    decode: str
    request: int


class EngineBlamed(Message, frozen=True):
    """A failure that was reported has proved to be the engine's fault, and not the request's."""

    endpoint: str


class PrefillAbandoned(Message, frozen=True):
    """A decode engine did not take the prefill that was made for it, whose memory must be freed."""

    endpoint: str  # the decode engine's
    kv_transfer_params: bytes  # JSON


class JobsSeen(Message, frozen=True):
    """These are now the batches that have not ended, and the few that ended last."""

    jobs: list[JobSummary]


RequestUpdate = AttemptEvent | Resumed
Notice = (
    RejectedEarly
    | EngineSucceeded
    | EngineFailed
    | EngineDeclined
    | TransferFailed
    | EngineBlamed
    | PrefillAbandoned
    | QuarantineNotice
    | JobsSeen
)


class Control(Protocol):
    """A front end's link to the Router. No call waits; commands come back by `FrontEnd.deliver`."""

    def open(self, arrival: Arrival, record: RequestRecord) -> None:
        """Queue a new request."""

    def report(self, update: RequestUpdate, record: RequestRecord) -> None:
        """Tell the Router what has happened to an open request."""

    def close(self, record: RequestRecord) -> None:
        """End a request: free its room, count it and bill it."""

    def notify(self, notice: Notice) -> None:
        """Tell the Router something that concerns no open request."""

    def backends(self) -> Iterable[Backend]: ...

    def engine(self, endpoint: str) -> EngineClient:
        """Return the client for an endpoint that a `Dispatch` has named, or one of `backends`."""
