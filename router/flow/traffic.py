"""The report of one model's traffic, from which the autoscaler decides its replicas."""

from dataclasses import dataclass, field

from policies.views import JobLoad, Stage, Tokens


@dataclass(frozen=True, slots=True)
class Demand:
    """The work that was asked of a model during the period, and what is queued at its end."""

    arrivals: int = 0  # including those that were later rejected
    offered: Tokens = field(default_factory=Tokens)  # by those arrivals
    queued: int = 0
    backlog: Tokens = field(default_factory=Tokens)  # estimated, for those still queued


@dataclass(frozen=True, slots=True)
class StageLoad:
    """How busy the ready replicas of one stage are at the end of the period."""

    ready: int = 0
    fullness: float = 0.0
    running: int = 0
    sheddable: int = 0  # of those running
    engine_waiting: int = 0
    kv_usage: float = 0.0


@dataclass(frozen=True, slots=True)
class TenantLoad:
    """One tenant's work in one band: its open requests, or its arrivals if those are more."""

    priority: int
    tenant: str
    requests: int
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Traffic:
    """What one model was asked, and what it got done, over a period of `seconds`."""

    seconds: float = 0.0
    firm: Demand = Demand()  # of priority 0 and above
    sheddable: Demand = Demand()  # of priorities below 0
    served: Tokens = field(default_factory=Tokens)
    stages: dict[Stage, StageLoad] = field(default_factory=dict)
    busy: bool = False  # whether any request arrived, is queued or is running
    tenants: tuple[TenantLoad, ...] = ()  # the largest, from the highest band down
    jobs: tuple[JobLoad, ...] = ()
