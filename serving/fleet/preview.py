"""What applying a config would do."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from serving.config.root import Config
from serving.config.show import differences
from serving.fleet.state import FleetState
from serving.plan.capacity import Capacity
from serving.plan.groups import Counts
from serving.plan.records import Node, Serving, Unit


def preview(
    state: FleetState, old: Config, new: Config, nodes: Mapping[str, Node]
) -> dict[str, Any]:
    after = copy.deepcopy(state)
    after.configure({}, new, now=0)
    return {
        "changes": differences(old, new),
        "restarts": [
            serving.name_of(unit, replica)
            for serving, unit, replica in after.replicas()
            if unit.live and _would_restart(serving, unit)
        ],
        "unplaceable": list(_unplaceable(state, after, nodes)),
    }


def _would_restart(serving: Serving, unit: Unit) -> bool:
    spec, target = serving.spec, serving.target
    role = serving.revisions[target].roles.get(unit.role)
    if serving.removed or serving.halted or unit.group_index >= spec.replicas:
        return False
    if not spec.rolls_by_role:
        budget = spec.rollout_strategy.rolling_update_configuration.budget(spec.replicas)
        return unit.revision != target and unit.group_index >= budget.partition
    changed = serving.role_hash(unit.revision, unit.role) != serving.role_hash(target, unit.role)
    return bool(role and changed and unit.index >= role.budget(role.replicas).partition)


def _unplaceable(before: FleetState, after: FleetState, nodes: Mapping[str, Node]) -> Iterator[str]:
    """Packs the end state into what is free or ours now."""
    capacity = Capacity(nodes.values(), before.servings.values())
    for serving, unit in before.units():
        capacity.free(serving, unit)
    for serving in after.servings.values():
        bundles = serving.revisions[serving.target].bundles
        counts = Counts(serving).wanted[serving.target]
        shapes = [bundles[role] for role, count in counts.items() for _ in range(count)]
        wanted, topology = serving.spec.replicas, serving.spec.network_topology
        for placed in range(0 if serving.removed else wanted):
            if capacity.take(shapes, topology) is None:
                lacks = capacity.lacking(shapes, topology)
                yield f"{serving.name}: {wanted - placed} of {wanted} groups; each {lacks}"
                break
