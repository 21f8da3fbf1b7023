"""The extension points and the built-in policies: pure decisions over read-only views."""

from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
)
from policies.views import Attempt, Flow, Reading, Replica, Request

__all__ = [
    "Attempt",
    "FairnessPolicy",
    "Flow",
    "OrderingPolicy",
    "Reading",
    "Replica",
    "ReplicaPicker",
    "Request",
    "SaturationController",
]
