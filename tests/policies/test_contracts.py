"""The contract checks pass every sound policy, and name the rule that a broken one breaks."""

import itertools
import math
import re

import pytest

from policies import registry
from policies.contracts import (
    check_fairness,
    check_ordering,
    check_picker,
    check_saturation,
    check_scaling,
)
from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.scaling import TargetMetric
from tests.policies.own_policies import Alphabetical, LastByName, ShortestFirst, TokenCap

CHECKS = {
    FairnessPolicy: check_fairness,
    OrderingPolicy: check_ordering,
    SaturationController: check_saturation,
    ReplicaPicker: check_picker,
    ScalingPolicy: check_scaling,
}
FAMILIES = [each.family for each in vars(registry).values() if hasattr(each, "family")]
BUILT_IN = [policy for family in FAMILIES for policy in family.built_in.values()]


def broken_rule(policy):
    """Run the check of the policy's family, and return its complaint, or None if it passes."""
    [check] = [check for base, check in CHECKS.items() if isinstance(policy, base)]
    try:
        check(policy)
    except AssertionError as error:
        return str(error)
    return None


def test_every_family_has_a_check():
    assert {family.base for family in FAMILIES} == set(CHECKS)


@pytest.mark.parametrize("policy", [*BUILT_IN, Alphabetical, ShortestFirst, TokenCap, LastByName])
def test_sound_policies_pass(policy):
    required = {"metrics": [{"name": "queued", "targetValue": 2}]} if policy is TargetMetric else {}
    assert broken_rule(policy(**required)) is None


def test_a_scaling_policy_must_give_a_count():
    assert "a number from 0" in broken_rule(variant(ScalingPolicy, desired=lambda *_: math.nan))


def variant(base, **methods):
    """Return a policy named `Broken`, which is `base` with these methods replaced."""
    return type("Broken", (base,), {"__module__": __name__, **methods})()


def hoarder(base, hook):
    """Return a policy that remembers every tenant that `hook` is told of."""

    def remember(self, state, subject, *_):
        state.add(getattr(subject, "request", subject).tenant)

    return variant(base, new_state=lambda self: set(), **{hook: remember})


def nth(items, number):
    return list(items)[number % len(items)]


def unrepeatable(base, method, decide):
    """Return a policy whose state is the number of states that were made before it."""
    states = itertools.count()
    return variant(base, new_state=lambda self: next(states), **{method: decide})


def rotating(base, method, decide):
    """Return a policy whose state is a counter, so that it can answer differently each time."""
    return variant(base, new_state=lambda self: itertools.count(), **{method: decide})


def changes_its_mind():
    """Return an ordering that finds all requests equal after its first 600 comparisons."""
    calls = itertools.count()
    return variant(ShortestFirst, compare=lambda _, a, b: (a.id - b.id) * (next(calls) < 600))


def gate(decide):
    """Return a gate that permits `decide(request, replicas)`."""
    return variant(TokenCap, should_dispatch=lambda _, s, request, rs, now: decide(request, rs))


def stale_is_full(request, replicas):
    return [r for r in replicas if r.reading is None or r.reading.waiting < 100]


BROKEN = [
    ("share must give a number", variant(Alphabetical, share=lambda *_: -1.0)),
    ("share must give a number", variant(Alphabetical, share=lambda *_: math.nan)),
    ("share must give the same", rotating(Alphabetical, "share", lambda _, s, flow: next(s))),
    ("one of the flows", variant(Alphabetical, select_queue=lambda _, s, flows: min(flows))),
    ("not change the flows", variant(Alphabetical, select_queue=lambda _, s, f: f.popitem()[1])),
    (
        "choosing must cost nothing",
        rotating(Alphabetical, "select_queue", lambda _, s, f: nth(f.values(), next(s))),
    ),
    (
        "same decisions",
        unrepeatable(Alphabetical, "select_queue", lambda _, s, f: nth(f.values(), s)),
    ),
    ("must not grow", hoarder(Alphabetical, "on_enqueued")),
    ("must not raise.*KeyError", variant(Alphabetical, select_queue=lambda _, s, f: f["gone"])),
    ("and itself", variant(ShortestFirst, compare=lambda _, a, b: -1)),
    ("itself|opposite", variant(ShortestFirst, compare=lambda _, a, b: a.deadline - b.deadline)),
    ("opposite signs", variant(ShortestFirst, compare=lambda _, a, b: a.id > b.id)),
    ("transitive", variant(ShortestFirst, compare=lambda _, a, b: (a.id - b.id + 1) % 3 - 1)),
    ("every time", changes_its_mind()),
    ("sort_key must", variant(ShortestFirst, sort_key=lambda _, request: -request.input_tokens)),
    ("a list drawn from", gate(lambda request, replicas: True)),
    ("a list drawn from", gate(lambda request, replicas: [r.name for r in replicas])),
    ("not change the replicas", gate(lambda request, replicas: [replicas.pop()])),
    (
        "asking must cost nothing",
        rotating(TokenCap, "should_dispatch", lambda _, s, r, rs, now: rs[: next(s) % 2]),
    ),
    (
        "same decisions",
        unrepeatable(TokenCap, "should_dispatch", lambda _, s, r, rs, now: [nth(rs, s)]),
    ),
    ("an idle replica", gate(stale_is_full)),
    ("an idle replica", gate(lambda request, replicas: [r for r in replicas if r.reading])),
    ("an idle replica", gate(lambda request, rs: rs if request.input_tokens < 10**6 else [])),
    ("saturation must be", variant(TokenCap, saturation=lambda *_: math.nan)),
    ("metrics_interval", variant(TokenCap, metrics_interval=property(lambda _: 0))),
    ("must not grow", hoarder(TokenCap, "on_dispatched")),
    ("one of the replicas", variant(LastByName, pick=lambda _, s, r, replicas: replicas[0].name)),
    ("not change the replicas", variant(LastByName, pick=lambda _, s, r, replicas: replicas.pop())),
    (
        "same decisions",
        unrepeatable(LastByName, "pick", lambda _, s, r, replicas: nth(replicas, s)),
    ),
    ("must not grow", hoarder(LastByName, "on_finished")),
]


@pytest.mark.parametrize(("rule", "policy"), BROKEN, ids=[rule for rule, _ in BROKEN])
def test_a_broken_policy_is_told_which_rule(rule, policy):
    assert re.match(f"Broken: .*({rule})", broken_rule(policy) or "it passed")
