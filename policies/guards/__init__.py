"""Stands between the core and a user's policy, which may raise or answer with nonsense.

A guard has its policy's methods, and never raises. It hands the policy copies of the core's
collections, checks each answer, and notes each failure. A built-in policy, the stand-in, then makes
that one decision. The stand-in hears every hook, so that it is always ready to.
"""

from typing import Any, cast

from policies.faults import Faults
from policies.guards.fairness import GuardedFairness
from policies.guards.guard import PolicyGuard
from policies.guards.ordering import GuardedOrdering
from policies.guards.pool import GuardedGate, GuardedPicker
from policies.registry import FairnessRef, OrderingRef, PickerRef, Plugin, PolicyRef, SaturationRef

_GUARDS: dict[type[PolicyRef[Any]], type[PolicyGuard]] = {
    FairnessRef: GuardedFairness,
    OrderingRef: GuardedOrdering,
    SaturationRef: GuardedGate,
    PickerRef: GuardedPicker,
}


def guarded(ref: PolicyRef[Plugin], faults: Faults) -> Plugin:
    """A built-in policy comes back as it is, and so pays nothing."""
    return ref.policy if ref.is_built_in else cast(Plugin, _GUARDS[type(ref)](ref, faults))
