"""What the router and whoever runs the engines tell each other, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from policies.faults import Fault
from router.config.routing import RouterConfig
from router.config.secrets import SecretRef
from router.flow.events import Endpoint, Outlook
from router.flow.traffic import Traffic


@dataclass(frozen=True)
class Backend:
    """An endpoint, and how to reach it."""

    endpoint: Endpoint
    model: str
    url: str
    served_name: str  # what the engine calls the model
    api_key: str | SecretRef | None = field(default=None, repr=False)
    external: bool = False  # someone else runs it, so nobody vouches for it
    draining: bool = False


@dataclass(frozen=True)
class Scale:
    """How one role has been autoscaled, for the metrics."""

    model: str
    role: str
    desired: int
    decisions: dict[str, int]  # by reason
    figures: dict[str, float]  # of the last


@dataclass(frozen=True)
class Table:
    """Everything the router needs. A backend of ours that is no longer listed has stopped."""

    version: int
    config: RouterConfig
    backends: tuple[Backend, ...]
    outlooks: dict[str, Outlook] = field(default_factory=dict)
    scales: tuple[Scale, ...] = ()
    faults: tuple[Fault, ...] = ()  # of scaling policies and launch plugins


@dataclass(frozen=True)
class Report:
    """One router's state, as of the table with this version."""

    router: str
    version: int = 0
    busy: frozenset[str] = frozenset()  # endpoint ids
    condemned: dict[str, str] = field(default_factory=dict)  # endpoint id: why
    traffic: dict[str, Traffic] = field(default_factory=dict)  # of each model that is autoscaled


@dataclass(frozen=True)
class AdminReply:
    status: int
    body: Any
    etag: str | None = None
    table: Table | None = None  # to be in force before the reply is sent


class FleetLink(Protocol):
    async def sync(self, report: Report) -> Table | None:
        """A newer table than the report's, or None if none comes soon."""

    async def admin(self, operation: str, *arguments: Any) -> AdminReply: ...
