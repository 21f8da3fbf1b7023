"""Gives outdated members their successors, within the budget, and only where they would fit."""

import heapq

from serving.plan.actions import Action
from serving.plan.capacity import Capacity, Packing
from serving.plan.lacking import lacking
from serving.plan.records import NodeReservation
from serving.plan.rows import Member, ReplicaSet

# Each try looks at every node, so this keeps a pass linear in the size of the fleet.
TRIES_PER_PASS = 32


class Roller:
    """Lasts one pass over one row."""

    def __init__(self, row: ReplicaSet, capacity: Capacity) -> None:
        self._row, self._capacity = row, capacity
        self._topology = row.serving.spec.network_topology
        self._domain = capacity.domain_of(row.neighbours, self._topology)
        self._starting = any(not (m.outdated or m.ready or row.is_stuck(m)) for m in row.members)
        self._surge_left = row.surge_left()
        available = {m.index for m in row.members if (m.serving if m.outdated else m.ready)}
        self._unavailable_left = len(available) - row.fewest_available()

    def roll(self) -> list[Action]:
        row = self._row
        if row.budget.cautious and (self._starting or row.draining):
            return []
        actions = []
        for old in self._candidates():
            actions += self._surge(old) or self._replace(old)
            if actions and row.budget.cautious:
                break
        return actions

    def obstacle(self) -> str:
        """Why `roll` found nothing to do, unless it is only a matter of time."""
        if self._starting or self._row.freeing:
            return ""
        return lacking(self._capacity, self._row.needs(), self._topology)

    def _candidates(self) -> list[Member]:
        """Those that are down go first, unless the new revision has itself yet to come up."""
        alone = (slot[0] for slot in self._row.slots.values() if len(slot) == 1)
        olds = (m for m in alone if m.outdated and (m.serving or not self._starting))
        return heapq.nsmallest(TRIES_PER_PASS, olds, key=lambda old: (old.serving, -old.index))

    def _surge(self, old: Member) -> list[Action]:
        if self._surge_left <= 0:
            return []
        packing = self._capacity.take(self._row.needs(), self._topology, self._domain)
        if packing is None:
            return []
        self._surge_left -= 1
        return list(self._row.create(old.index, NodeReservation(_nodes(packing), after=[])))

    def _replace(self, old: Member) -> list[Action]:
        row = self._row
        surge_may_soon_fit = self._surge_left > 0 and row.freeing
        if old.serving and (self._unavailable_left <= 0 or surge_may_soon_fit):
            return []
        needs = [*row.needs(), *row.also_needed()]
        packing = self._capacity.take_in_place_of(row.serving, old.units, needs, self._domain)
        if packing is None:
            return []
        self._unavailable_left -= old.serving
        return row.replace(old, _nodes(packing))


def _nodes(packing: Packing) -> list[str]:
    return sorted({spot.node for spots in packing for spot in spots})
