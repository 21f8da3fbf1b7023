"""What the Router and the fleet, which runs the engines, tell each other.

The Router keeps sending a `Report`, and the fleet answers with a `Table` when it has a newer one.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from policies.faults import Fault
from router.config.routing import RouterConfig
from router.config.secrets import SecretRef
from router.division import ALONE, Seat
from router.flow.events import Endpoint, Outlook
from router.flow.traffic import Traffic


@dataclass(frozen=True)
class Backend:
    """One engine that the Router may send requests to, and how to reach it."""

    endpoint: Endpoint
    model: str
    url: str
    served_name: str  # what the engine calls the model
    api_key: str | SecretRef | None = field(default=None, repr=False)
    external: bool = False  # the fleet does not run it, so cannot say whether it is up
    draining: bool = False  # it finishes its requests, and gets no new ones


@dataclass(frozen=True)
class Scale:
    """How one role has been autoscaled, for the metrics."""

    model: str
    role: str
    desired: int  # replicas
    decisions: dict[str, int]  # how many there have been, by reason
    figures: dict[str, float]  # those that the last decision went by


@dataclass(frozen=True)
class GpuSharing:
    """How one model has shared GPUs with others, for the metrics."""

    model: str
    sleepers: dict[str, int]  # how many of its engines are in each state; empty without `sleep`
    handovers: dict[str, int]  # how often it has given GPUs up, by reason
    swap_seconds: dict[str, float]  # how long it has lately taken to "sleep" and to "wake"


@dataclass(frozen=True)
class Table:
    """All that the Router needs from the fleet: the config, and the engines that exist now.

    A backend that is no longer listed has stopped, unless it is external.
    """

    version: int
    config: RouterConfig
    backends: tuple[Backend, ...]
    outlooks: dict[str, Outlook] = field(default_factory=dict)  # by model
    scales: tuple[Scale, ...] = ()
    faults: tuple[Fault, ...] = ()  # of scaling policies and launch plugins
    sharing: tuple[GpuSharing, ...] = ()
    gpus: dict[str, float] = field(default_factory=dict)  # that each model holds, for the bill

    def part_for(self, seat: Seat) -> "Table":
        """Return the table with only the models and backends of one Router."""
        models = {name: model for name, model in self.config.models.items() if seat.has(name)}
        backends = tuple(backend for backend in self.backends if seat.has(backend.model))
        return replace(self, config=replace(self.config, models=models), backends=backends)


@dataclass(frozen=True)
class Report:
    """What a Router tells the fleet, as of the table with this version."""

    router: str  # an id that each new Router draws
    version: int = 0
    busy: frozenset[str] = frozenset()  # the endpoints that have requests on them
    condemned: dict[str, str] = field(default_factory=dict)  # endpoints to replace, and why
    traffic: dict[str, Traffic] = field(default_factory=dict)  # of each model that is autoscaled
    seat: Seat = ALONE  # it speaks only of this seat's models


@dataclass(frozen=True)
class AdminReply:
    """The fleet's answer to an admin operation, as it is to go out over HTTP."""

    status: int
    body: Any
    etag: str | None = None
    table: Table | None = None  # to be in force before the reply is sent


class FleetLink(Protocol):
    """The calls that the Router makes to the fleet."""

    async def sync(self, report: Report) -> Table | None:
        """Return a newer table than the report's, or None if none comes soon."""

    async def admin(self, operation: str, *arguments: Any) -> AdminReply:
        """Run the admin operation with this name, such as `status` or `get_config`."""
