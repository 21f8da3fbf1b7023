"""What a gateway and the Router say to each other. Neither bodies nor tokens are among it.

    Router:   Setup, RollCall          Dispatched            Kept
    gateway:     Confirmed, Survived..., Present, Arrived    Progressed..., Ended

A gateway tells of its open requests only in answer to a `Resync`. One comes on each new
connection, and again after the Router has given up on a silent gateway.
"""

from typing import Any

from msgspec import Struct

from router.flow.messages import Arrival, Dispatch, RecoveredRequest, Reject, Revoke
from router.record import EarlyRejection, RequestRecord


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class Arrived(Message):
    arrival: Arrival
    record: RequestRecord


class Survived(Message):
    survivor: RecoveredRequest
    record: RequestRecord


class Present(Message):
    """Every `Survived` has been sent."""

    pid: int


class Prefilled(Message):
    request: int


class Progressed(Message):
    request: int
    input_tokens: int
    output_tokens: int


class Requeued(Message):
    request: int
    failed_on: str


class Paused(Message):
    request: int


class Resumed(Message):
    request: int


class KeptRunning(Message):
    request: int


class Ended(Message):
    record: RequestRecord


class Refused(Message):
    request: EarlyRejection


class Succeeded(Message):
    endpoint: str


class Failed(Message):
    endpoint: str
    fingerprint: int
    tenant: str
    unreachable: bool


class Blamed(Message):
    endpoint: str


class Untaken(Message):
    """A prefill that this decode engine should have taken."""

    endpoint: str
    params: bytes  # JSON


class Confirmed(Message):
    """The `Setup` with this serial is in force."""

    serial: int


class Question(Message):
    """An HTTP request for one of the Router's own routes."""

    id: int
    scope: dict[str, Any]
    body: bytes


class Setup(Message):
    serial: int
    # The admin token, the config and the backends. Pickled, since a config holds users' policies.
    contents: bytes


class Resync(Message):
    pass


class Dispatched(Message):
    command: Dispatch


class Rejected(Message):
    command: Reject


class Revoked(Message):
    command: Revoke
    lost: list[str]  # those of the attempt's engines that have hung or stopped


class Kept(Message):
    """This many more records have been taken, and need not be offered to the next Router."""

    records: int


class Answer(Message):
    id: int
    events: list[dict[str, Any]]  # ASGI's


Up = (
    Arrived
    | Survived
    | Present
    | Prefilled
    | Progressed
    | Requeued
    | Paused
    | Resumed
    | KeptRunning
    | Ended
    | Refused
    | Succeeded
    | Failed
    | Blamed
    | Untaken
    | Confirmed
    | Question
)
Down = Setup | Resync | Dispatched | Rejected | Revoked | Kept | Answer
