"""The extension points and the built-in policies: pure decisions over read-only views."""

from policies.interfaces import (
    FairnessPolicy,
    KeyedOrdering,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.views import Attempt, Flow, Load, Reading, Replica, Request, Stage, Tokens

__all__ = [
    "Attempt",
    "FairnessPolicy",
    "Flow",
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
]
