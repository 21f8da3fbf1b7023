"""Brings a row to one member in each of the slots that it should have. None of this needs room."""

import heapq
import itertools

from serving.plan.actions import Action
from serving.plan.occupancy import Occupancy
from serving.plan.rows import Member, ReplicaSet


def scale(row: ReplicaSet, occupancy: Occupancy | None) -> list[Action]:
    return (
        row.retire(surplus(row, occupancy), "removed")
        or row.retire(_superseded(row), "replaced")
        or _replace_useless(row)
        or _fill(row)
    )


def surplus(row: ReplicaSet, occupancy: Occupancy | None = None) -> list[Member]:
    """Starting ones go before serving ones; then those on the emptiest node, or highest number."""

    def worth(m: Member) -> tuple[object, ...]:
        crowd = occupancy.around(m.units) if occupancy else 0
        return (
            m.serving,
            m.index < row.partition,
            m.placed,
            m.ready,
            not m.outdated,
            crowd,
            -m.index,
        )

    excess = max(len(row.slots) - row.wanted, 0)
    slots = heapq.nsmallest(excess, row.slots.values(), key=lambda slot: max(map(worth, slot)))
    return [member for slot in slots for member in slot]


def _superseded(row: ReplicaSet) -> list[Member]:
    superseded = []
    for slot in row.slots.values():
        if len(slot) > 1:
            kept = _survivors(row, slot)
            superseded += [member for member in slot if member not in kept]
    return superseded


def _survivors(row: ReplicaSet, slot: list[Member]) -> list[Member]:
    """Two share a slot only while a successor is on its way."""
    ranked = sorted(slot, key=lambda member: (member.serving, member.ready, row.is_proven(member)))
    best = {member.outdated: member for member in ranked}
    if len(best) == 1:
        return [ranked[-1]]
    old, new = best[True], best[False]
    if new.ready or _is_useless(row, old):
        return [new]
    # The room for a surge has gone, so the step is decided afresh.
    return [old] if row.is_stuck(new) else [old, new]


def _replace_useless(row: ReplicaSet) -> list[Action]:
    actions = []
    for old in row.members:
        if old.outdated and _is_useless(row, old):
            held = [node for unit in old.units if unit.placement for node in unit.placement.nodes]
            actions += row.replace(old, held)
    return actions


def _is_useless(row: ReplicaSet, old: Member) -> bool:
    """One that is down is still worth recovering if its revision has worked and it has room."""
    return not old.serving and (row.is_stuck(old) or not row.is_proven(old))


def _fill(row: ReplicaSet) -> list[Action]:
    if (empty := row.wanted - len(row.slots)) <= 0:
        return []
    free = (index for index in itertools.count() if index not in row.slots)
    indices = itertools.islice(free, max(min(empty, row.surge_left()), 0))
    return [action for index in indices for action in row.create(index)]
