"""Gives waiting units their nodes: the longest wait first, and a gang whole or not at all."""

from collections.abc import Iterator, Sequence

from serving.plan.actions import Action, Drain, Place, Wait
from serving.plan.capacity import Capacity
from serving.plan.groups import Group
from serving.plan.records import Serving, Unit

# Ray starts actors no faster, and it keeps a pass linear in the size of the fleet.
PLACEMENTS_PER_PASS = 32


class Placer:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._left = PLACEMENTS_PER_PASS
        self._refused: dict[object, str] = {}  # what did not fit once will not fit later either

    def place(self, groups: Sequence[tuple[Serving, Group]]) -> Iterator[Action]:
        """Every gang comes before any group's units beyond its gang."""
        waiting = [(s, group) for s, group in groups if any(not u.placement for u in group.live)]
        waiting.sort(key=lambda item: item[1].live[0].created_at)
        beyond = []
        for serving, group in waiting:
            if gang := group.gang_to_place():
                yield from self._place_gang(serving, group, gang)
            else:
                beyond.append((serving, group))
        for serving, group in beyond:
            # One at first, so that the others can be put beside it.
            spare = [unit for unit in group.live if not unit.placement]
            for unit in spare if len(spare) < len(group.live) else spare[:1]:
                yield from self._try(serving, group, [unit])

    def _place_gang(self, serving: Serving, group: Group, gang: list[Unit]) -> Iterator[Action]:
        placed = False
        for action in self._try(serving, group, gang):
            placed |= isinstance(action, Place)
            yield action
        if placed or self._left <= 0:
            return
        # What is left of it cannot answer, and may hold just what another broken group needs.
        for unit in group.live:
            if unit.placement and not unit.leaving:
                yield Drain(serving, unit, "removed")

    def _try(self, serving: Serving, group: Group, units: list[Unit]) -> Iterator[Action]:
        if self._left <= 0:
            return
        topology = serving.spec.network_topology
        shapes = tuple(serving.bundles(unit) for unit in units)
        placed = (unit.placement.nodes[0] for unit in group.live if unit.placement)
        beside = next(placed, None) if topology.group_policy else None
        key = (serving.name, beside, *((unit.revision, unit.role) for unit in units))
        if key not in self._refused:
            if nodes := self._capacity.take(shapes, topology, beside):
                self._left -= len(units)
                yield from (Place(serving, *pair) for pair in zip(units, nodes, strict=True))
                return
            self._refused[key] = self._capacity.lacking(shapes, topology)
        lacks = self._refused[key]
        yield from (Wait(serving, unit, lacks) for unit in units if unit.lacks != lacks)
