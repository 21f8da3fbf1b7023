"""Numbered slots: a model's groups, or a group's units of one role. Both scale and roll alike.

A successor takes its predecessor's number, beside it during a surge, so a partition always means
the same slots.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from serving.config.role import RollingUpdate, RolloutBudget
from serving.plan.actions import Action, Create, Drain, NewUnit
from serving.plan.capacity import Occupancy, Shape
from serving.plan.records import (
    Cause,
    Group,
    ModelState,
    NodeReservation,
    RoleReplica,
    out_of_reach,
    size_of,
)

_NO_ROLLOUT = RolloutBudget(unavailable=0, surge=0, partition=0)


@dataclass(slots=True, eq=False)
class Member:
    index: int
    units: Sequence[RoleReplica]
    serving: bool  # it answers requests
    ready: bool  # and is complete enough to take over from another
    outdated: bool = False

    @property
    def placed(self) -> bool:
        return any(unit.placement for unit in self.units)


class ReplicaSet(ABC):
    neighbours: Sequence[RoleReplica] = ()  # a new member joins their topology domain

    def __init__(
        self,
        serving: ModelState,
        wanted: int,
        least: int,  # what autoscaling may bring it down to
        limits: RollingUpdate | None,  # None where the rollout goes by the other kind of row
        members: list[Member],
        draining: int,  # members that were replaced and are not yet gone
        freeing: bool,  # see `Serving.is_freeing`
    ) -> None:
        self.serving, self.wanted, self.members, self.draining = serving, wanted, members, draining
        self._least, self._limits, self.freeing = least, limits, freeing
        self.budget = limits.budget(wanted) if limits else _NO_ROLLOUT
        # A partition keeps what has worked from what has not, so it needs both.
        self.partition = self.budget.partition if serving.rolling else 0
        self.slots: dict[int, list[Member]] = {}
        for member in members:
            member.outdated = limits is not None and self._is_outdated(member)
            self.slots.setdefault(member.index, []).append(member)

    @abstractmethod
    def create(self, index: int, claim: NodeReservation | None = None) -> Iterator[Action]: ...

    @abstractmethod
    def needs(self) -> list[Shape]:
        """What must be placed before a successor can start."""

    def also_needed(self) -> list[Shape]:
        """What must be placed with it, once its predecessor is gone."""
        return []

    def outdated(self) -> list[Member]:
        return [member for member in self.members if member.outdated]

    def retire(self, members: Iterable[Member], cause: Cause) -> list[Action]:
        return [Drain(self.serving, unit, cause) for member in members for unit in member.units]

    def replace(self, old: Member, nodes: list[str]) -> list[Action]:
        """The successor waits until the old one is gone, and so uses up no surge."""
        after = {unit.id for unit in old.units}
        for claim in filter(None, (unit.claim for unit in old.units)):  # it was a successor itself
            nodes = [*nodes, *claim.nodes]
            after.update(key for key in claim.after if key in self.serving.units)
        handed_on = NodeReservation(sorted(set(nodes)), sorted(after)) if nodes else None
        return [*self.retire([old], "replaced"), *self.create(old.index, handed_on)]

    def fewest_available(self) -> int:
        """What autoscaling wants beyond the cluster's size is not owed, or nothing would roll."""
        absent = sum(all(out_of_reach(m.units) for m in slot) for slot in self.slots.values())
        owed = max(self.wanted - absent, min(self._least, self.wanted))
        return owed - (self._limits.budget(owed).unavailable if self._limits else 0)

    def surge_left(self) -> int:
        awaits = self.serving.awaits_predecessor
        present = sum(m.serving or not any(map(awaits, m.units)) for m in self.members)
        return self.wanted + self.budget.surge - present - self.draining

    def is_proven(self, member: Member) -> bool:
        return all(self.serving.runs(unit, self.serving.stable) for unit in member.units)

    def is_stuck(self, member: Member) -> bool:
        """Whether it has found no room, and none is about to come."""
        return not (self.freeing or member.placed) and any(unit.lacks for unit in member.units)

    def _is_outdated(self, member: Member) -> bool:
        serving = self.serving
        if serving.halted:  # what is up stays up, and the rest makes way for what worked
            failing = any(unit.failures and not unit.ready for unit in member.units)
            return (failing or not member.serving) and not self.is_proven(member)
        if member.index < self.partition:
            return False
        return not all(serving.runs(unit, serving.target) for unit in member.units)


class GroupSet(ReplicaSet):
    def __init__(self, serving: ModelState, groups: Sequence[Group], freeing: bool) -> None:
        # Groups whose every role is scaled to 0 are no groups.
        wanted = serving.wanted if size_of(serving, serving.aim).slots else 0
        spec = serving.spec
        limits = None if spec.rolls_by_role else spec.rollout_strategy.rolling_update_configuration
        members = [Member(g.index, g.live, g.serving, g.ready) for g in groups if g.live]
        gone = (group for group in groups if not group.live)
        draining = sum(any(unit.being_replaced for unit in group.units) for group in gone)
        super().__init__(serving, wanted, spec.range.least, limits, members, draining, freeing)

    def create(self, index: int, claim: NodeReservation | None = None) -> Iterator[Action]:
        serving = self.serving
        revision = serving.stable if serving.stable and index < self.partition else serving.aim
        size = size_of(serving, revision)
        units = [
            _new_unit(serving, revision, role, i, claim if i < size.gang[role] else None)
            for role, i in size.slots
        ]
        if units:
            yield Create(serving, None, index, units)

    def needs(self) -> list[Shape]:
        bundles = self.serving.revisions[self.serving.aim].bundles
        gang = size_of(self.serving, self.serving.aim).gang
        return [bundles[role] for role, least in gang.items() for _ in range(least)]


class RoleSet(ReplicaSet):
    def __init__(self, serving: ModelState, group: Group, role: str, freeing: bool) -> None:
        self.group, self.role, self.neighbours = group, role, group.live
        wanted = group.size.wanted[role]
        members = [Member(u.index, [u], u.ready, u.ready) for u in group.live if u.role == role]
        draining = sum(unit.role == role and unit.being_replaced for unit in group.units)
        spec = serving.revisions[group.revision].roles[role]
        limits = spec if serving.spec.rolls_by_role else None
        least = spec.range.least if serving.scaled else wanted
        super().__init__(serving, wanted, least, limits, members, draining, freeing)

    def create(self, index: int, claim: NodeReservation | None = None) -> Iterator[Action]:
        group = self.group
        unit = _new_unit(self.serving, group.revision, self.role, index, claim)
        yield Create(self.serving, group.id, group.index, [unit])

    def needs(self) -> list[Shape]:
        return [self.serving.revisions[self.serving.aim].bundles[self.role]]

    def also_needed(self) -> list[Shape]:
        return [self.serving.bundles(unit) for unit in self.group.unplaced_gang()]


def _new_unit(
    serving: ModelState, revision: str, role: str, index: int, claim: NodeReservation | None
) -> NewUnit:
    """Of its group's revision, unless its role's own partition holds it back."""
    stable = serving.stable
    if stable and serving.rolling and serving.spec.rolls_by_role:
        spec = serving.revisions[serving.target].roles[role]
        count = size_of(serving, serving.target).wanted[role]
        if index < spec.budget(count).partition and serving.role_hash(stable, role):
            revision = stable
    return NewUnit(role, index, revision, claim)


# MERGED scaling:
# MERGED Brings a row to one member in each of the slots that it should have. None of this needs
# room.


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
