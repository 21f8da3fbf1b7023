"""Too few GPUs: every model gets its minimum before any gets more, and the longest wait wins.

A model of fixed size is all minimum. An autoscaled one in use has a minimum of at least one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from serving.plan.actions import Action, Drain, Hold
from serving.plan.capacity import Capacity, Packing
from serving.plan.groups import Group
from serving.plan.records import ModelState, RoleReplica

# A node that the autoscaler has not brought by now may never come: clouds run out of GPUs.
NODE_PATIENCE = 300.0
# Each looks at every node for each replica that could go, so this keeps a pass quick.
SEARCHES_PER_PASS = 4


class Holder(NamedTuple):
    serving: ModelState
    units: Sequence[RoleReplica]

    @property
    def nodes(self) -> set[str]:
        return {node for unit in self.units if unit.placement for node in unit.placement.nodes}


def _gpus(holder: Holder) -> float:
    return sum(bundle.gpus for unit in holder.units for bundle in holder.serving.bundles(unit))


def beyond_minimum(serving: ModelState, groups: Iterable[Group]) -> Iterator[list[RoleReplica]]:
    """Whole groups, and single units of the others. What is placed or serving is the minimum."""
    if not serving.scaled:
        return
    ranked = sorted(
        (group for group in groups if group.live),
        key=lambda g: (not g.serving, not any(unit.placement for unit in g.live), g.index),
    )
    slots = list(dict.fromkeys(group.index for group in ranked))
    kept = set(slots[: max(serving.spec.range.least, serving.in_use)])
    for group in ranked:
        if group.index in kept:
            yield from ([unit] for unit in _extra_units(serving, group))
        else:
            yield group.live


def _extra_units(serving: ModelState, group: Group) -> Iterator[RoleReplica]:
    for role in serving.spec.roles:
        if role.autoscaling:
            units = [unit for unit in group.live if unit.role == role.name]
            units.sort(key=lambda unit: (not unit.ready, not unit.placement, unit.index))
            slots = list(dict.fromkeys(unit.index for unit in units))
            least = max(role.range.least, serving.in_use)
            extra = set(slots[max(least, group.size.gang.get(role.name, 0) * bool(least)) :])
            yield from (unit for unit in units if unit.index in extra)


class Contest:
    """Lasts one pass. It is told of those that found no room, the most deserving first."""

    def __init__(
        self, capacity: Capacity, servings: Collection[ModelState], spare: list[Holder], now: float
    ) -> None:
        self._capacity, self._servings, self._now = capacity, servings, now
        self._spare = [holder for holder in spare if holder.nodes]
        self._searches = 0

    def make_way(
        self, serving: ModelState, units: list[RoleReplica], domain: str | None, entitled: bool
    ) -> Iterator[Action]:
        """Holds the nodes where it will fit, and if it is entitled, drains what is in its way."""
        nodes, victims = units[0].held, list[Holder]()
        coming_free = any(holder.nodes.intersection(nodes) for holder in self._leaving)
        if not (coming_free or self._counts_lag):
            may_evict = entitled and self._out_of_patience(units[0])
            nodes, victims = self._search(serving, units, domain, may_evict)
        self._capacity.close(nodes)
        yield from (Hold(serving, unit, nodes) for unit in units if unit.held != nodes)
        for victim in victims:
            self._spare.remove(victim)
            yield from (
                Drain(victim.serving, unit, "removed", serving.name) for unit in victim.units
            )

    def _search(
        self, serving: ModelState, units: list[RoleReplica], domain: str | None, may_evict: bool
    ) -> tuple[list[str], list[Holder]]:
        others = [h for h in self._spare if h.serving is not serving] if may_evict else []
        if not (others or self._leaving) or self._searches >= SEARCHES_PER_PASS:
            return [], []
        if _gpus(Holder(serving, units)) > self._most_gpus(serving, may_evict) + 1e-6:
            return [], []  # or a few that can never fit would use up every search
        self._searches += 1
        others.sort(key=self._cost)
        shapes, victims = [serving.bundles(unit) for unit in units], list[Holder]()

        def take() -> Packing | None:
            return self._capacity.take(shapes, serving.spec.network_topology, domain)

        with self._capacity.supposing():
            for holder in self._leaving:
                self._capacity.free(*holder)
            while (packing := take()) is None and len(victims) < len(others):
                victims.append(others[len(victims)])
                self._capacity.free(*victims[-1])
        nodes = {spot.node for spots in packing or () for spot in spots}
        return sorted(nodes), [victim for victim in victims if victim.nodes & nodes]

    def _most_gpus(self, serving: ModelState, may_evict: bool) -> float:
        free = sum(max(room.gpus, 0) for room in self._capacity.rooms()) + self._leaving_gpus
        others = (gpus for name, gpus in self._spare_gpus.items() if name != serving.name)
        return free + (sum(others) if may_evict else 0)

    def _cost(self, holder: Holder) -> tuple[float, list[str], bool]:
        """Node by node, the emptiest first, so that what is freed comes in one piece."""
        free = sum(room.gpus for room in self._capacity.rooms(holder.nodes))
        return -free, sorted(holder.nodes), any(unit.ready for unit in holder.units)

    def _out_of_patience(self, unit: RoleReplica) -> bool:
        return unit.no_node_coming or self._now - unit.created_at > NODE_PATIENCE

    @cached_property
    def _leaving(self) -> list[Holder]:
        units = ((s, unit) for s in self._servings for unit in s.units.values())
        return [Holder(s, [unit]) for s, unit in units if unit.placement and not unit.live]

    @cached_property
    def _leaving_gpus(self) -> float:
        return sum(map(_gpus, self._leaving))

    @cached_property
    def _spare_gpus(self) -> dict[str, float]:
        gpus = defaultdict[str, float](float)
        for holder in self._spare:
            gpus[holder.serving.name] += _gpus(holder)
        return gpus

    @cached_property
    def _counts_lag(self) -> bool:
        return any(serving.has_just_released(self._now) for serving in self._servings)
