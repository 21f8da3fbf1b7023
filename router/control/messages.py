"""What a gateway and the Router say to each other. Neither prompts nor answers are among it.

They exchange the flow core's events and commands, the notices of `interface`, and the messages
here. A new connection, and then one request, go like this:

    Router:   Setup, Resync                        Dispatch                       RecordsStored
    gateway:    SetupApplied, Opened..., Resynced, Opened    Progressed..., Closed

A gateway reports the requests that it already has only in answer to a `Resync`. One comes on each
new connection, and again after the Router has given up on a silent gateway.
"""

from typing import Any

from router.control.interface import Notice, RequestUpdate
from router.control.quarantine import Bulletin
from router.control.wire import RouterAddress
from router.flow.events import Arrival, Dispatch, Message, RecoveredRequest, Reject, Revoke
from router.request.record import RequestRecord

AsgiEvent = dict[str, Any]

# From a gateway to the Router.


class Opened(Message, frozen=True):
    """A request that the Router does not have yet, with a record to bill should the gateway die."""

    event: Arrival | RecoveredRequest
    record: RequestRecord


class Closed(Message, frozen=True):
    """A request has ended with this record."""

    record: RequestRecord


class Billed(Message, frozen=True):
    """A batch's line has its result on the disk, so its record is now to be billed."""

    record: RequestRecord


class Resynced(Message, frozen=True):
    """The gateway has reported every open request, in answer to a `Resync`."""

    name: str
    pid: int


class SetupApplied(Message, frozen=True):
    """The `Setup` with this serial is in force on the gateway."""

    serial: int


class ForwardedRequest(Message, frozen=True):
    """An HTTP request for one of the Router's own routes, such as `/metrics`."""

    id: int
    scope: dict[str, Any]  # ASGI's
    body: bytes


class LimitQuery(Message, frozen=True):
    """Would a tenant's limits refuse a prompt? A gateway asks before it reads a costly body."""

    id: int
    tenant: str
    objective: str | None
    tokens: float  # weighted


ToRouter = (
    Opened
    | RequestUpdate
    | Closed
    | Billed
    | Notice
    | Resynced
    | SetupApplied
    | ForwardedRequest
    | LimitQuery
)

# From the Router to a gateway.


class Setup(Message, frozen=True):
    """What the gateway is to use from now on. It is pickled, as a config holds users' policies."""

    serial: int
    backends: bytes  # those of this Router's models
    settings: bytes | None  # the admin token and the config: from the first Router, if they are new


class OtherRouters(Message, frozen=True):
    """Where the Routers after the first were last known to listen, by index."""

    addresses: dict[int, RouterAddress]


class Resync(Message, frozen=True):
    """The gateway is to report every request that it has open."""


class Revoked(Message, frozen=True):
    """A `Revoke`, with what the gateway needs to say which engine failed."""

    command: Revoke
    lost: list[str]  # those of the attempt's endpoints that have hung or stopped


class RecordsStored(Message, frozen=True):
    """This many more of the gateway's records are safe, and need not go to the next Router."""

    count: int


class ForwardedResponse(Message, frozen=True):
    """One event of the response to the `ForwardedRequest` with this id."""

    id: int
    event: AsgiEvent | None  # None after the last


class LimitAnswer(Message, frozen=True):
    """The answer to the `LimitQuery` with this id."""

    id: int
    reject: Reject | None


ToGateway = (
    Setup
    | OtherRouters
    | Resync
    | Dispatch
    | Reject
    | Revoked
    | Bulletin
    | RecordsStored
    | ForwardedResponse
    | LimitAnswer
)
