"""The extension points and the built-in policies: pure decisions over read-only views."""

from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.views import Attempt, Flow, Load, Reading, Replica, Request

__all__ = [
    "Attempt",
    "FairnessPolicy",
    "Flow",
    "Load",
    "OrderingPolicy",
    "Reading",
    "Replica",
    "ReplicaPicker",
    "Request",
    "SaturationController",
    "ScalingPolicy",
]
