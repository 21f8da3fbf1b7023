"""Policies that fail on purpose, for testing the guards.

Each is a sound policy with three more parameters: the `method` that fails, the `way` in which it
fails, and the `rate` at which it does. With no `method` all fail, and with no `way` it is random.
"""

import asyncio
import copy
import math
import random
import sys
from typing import Any

from policies import OrderingPolicy
from policies.fairness import VirtualTokenCount
from policies.ordering import EarliestDeadlineFirst
from policies.picking import LeastWork
from policies.saturation import ConcurrencyLimit
from policies.scaling import OfferedWork

CHANCE = random.Random(0)


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError("not even this works")


def _raise(error):
    raise error


def _offered(arguments):
    """Return the list of replicas among a method's arguments, or an empty list."""
    return next((each for each in arguments if isinstance(each, list)), [])


def _lookalike(*arguments):
    """Return a copy of an offered flow or replica, which is not the one that was offered."""
    flows = [flow for each in arguments if hasattr(each, "values") for flow in each.values()]
    return copy.copy([*flows, *_offered(arguments), object()][0])


# The ways to fail, by name. Each is called with the arguments of the method that it replaces.
RAISES = {
    "raises": lambda *_: _raise(KeyError("oops \ud800")),
    "exits": lambda *_: sys.exit(3),
    "cancels": lambda *_: _raise(asyncio.CancelledError()),
    "unspeakable": lambda *_: _raise(UnprintableError()),
}
# None of these is a proper answer to any method that must give one.
NONSENSE = {
    "none": lambda *_: None,
    "nan": lambda *_: math.nan,
    "lookalike": _lookalike,
    "lookalikes": lambda *arguments: [_lookalike(*arguments)],
    "clears": lambda *arguments: _offered(arguments).clear(),
    "odd-names": lambda *_: {1: math.nan},
}
# Each of these is a proper answer to some method, and wrong for the others.
DOUBTFUL = {
    "text": lambda *_: "a",
    "true": lambda *_: True,
    "negative": lambda *_: -1,
    "absurd": lambda *_: 10**400,
    "nothing": lambda *_: [],
    "twice": lambda *arguments: _offered(arguments) * 2,
    "random": lambda *_: CHANCE.uniform(-1, 1),
    "random-names": lambda *_: {"a": CHANCE.choice([-1, math.inf, "x"])},
}
WAYS = RAISES | NONSENSE | DOUBTFUL

POOL_HOOKS = "on_dispatched on_tokens on_finished on_reading on_replica_gone"
FAIRNESS_HOOKS = "on_enqueued on_dequeued on_dispatched on_tokens on_finished"


def _unruly_subclass(base, methods):
    """Return a subclass of `base` in which each of the named methods can be made to fail."""

    def unruly_method(name):
        def method(self, *arguments):
            if self.method in (name, None) and CHANCE.random() < self.rate:
                return WAYS[self.way or CHANCE.choice(list(WAYS))](*arguments)
            return getattr(base, name)(self, *arguments)

        return method

    class Unruly(base):
        method: Any = None
        way: Any = None
        rate: float = 1.0

    return type("Unruly", (Unruly,), {name: unruly_method(name) for name in methods.split()})


class _ByDeadline(OrderingPolicy):
    def compare(self, a, b):
        return (a.deadline > b.deadline) - (a.deadline < b.deadline)


Fairness = _unruly_subclass(VirtualTokenCount, f"new_state select_queue share {FAIRNESS_HOOKS}")
Comparing = _unruly_subclass(_ByDeadline, "compare")
Keyed = _unruly_subclass(EarliestDeadlineFirst, "sort_key")
Gate = _unruly_subclass(
    ConcurrencyLimit, f"new_state should_dispatch recheck_after saturation pressures {POOL_HOOKS}"
)
Picker = _unruly_subclass(LeastWork, f"new_state pick shortlist {POOL_HOOKS}")
Scaling = _unruly_subclass(OfferedWork, "new_state desired figures")

KEYS = {
    "Fairness": "fairnessPolicy",
    "Comparing": "orderingPolicy",
    "Keyed": "orderingPolicy",
    "Gate": "saturationController",
    "Picker": "replicaPicker",
    "Scaling": "scalingPolicy",
}


def name_of(kind):
    """Return the `pluginRef` of one of the policies here."""
    return f"{__name__}:{kind}"


def unruly(kind, method=None, way=None, **parameters):
    """Return the piece of config that puts one of the policies here in force."""
    parameters = {"method": method, "way": way, **parameters}
    return {KEYS[kind]: {"pluginRef": name_of(kind), "parameters": parameters}}
