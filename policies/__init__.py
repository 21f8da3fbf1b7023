"""Sluice's scheduling and scaling decisions, and what you need to write your own.

A policy makes one kind of decision, such as which tenant goes next. It does no I/O and reads no
clock, so the same code runs in the router and in the simulator.

To write one, subclass a base class from `interfaces`, decide from the read-only `views` that it is
given, and test it with `contracts`. The built-in policies are in `fairness`, `ordering`,
`saturation`, `token_budget`, `picking` and `scaling`. `registry` loads the policy that a config
names, and `guards` keeps a failing one from stopping Sluice.
"""

from policies.interfaces import (
    FairnessPolicy,
    KeyedOrdering,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.views import (
    Attempt,
    Flow,
    Holding,
    JobLoad,
    Load,
    Reading,
    Replica,
    Request,
    Stage,
    Tokens,
    Turn,
)

__all__ = [
    "Attempt",
    "FairnessPolicy",
    "Flow",
    "Holding",
    "JobLoad",
    "KeyedOrdering",
    "Load",
    "OrderingPolicy",
    "Reading",
    "Replica",
    "ReplicaPicker",
    "Request",
    "SaturationController",
    "ScalingPolicy",
    "Stage",
    "Tokens",
    "Turn",
]
