"""Replica sets, and the scaling that brings each to its wanted size.

A replica set is a number of like members, each in a numbered slot. A model's groups are one
(`GroupSet`), and so are a group's replicas of one role (`RoleSet`). Both kinds are scaled and
rolled out by the same code.

In a rollout a successor takes its predecessor's number, and shares the slot with it during a
surge. So a partition always means the same slots.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from serving.config.role import RollingUpdate, RolloutBudget
from serving.plan.actions import Action, Create, Drain, NewReplica
from serving.plan.capacity import Occupancy, Shape
from serving.plan.records import (
    Group,
    LeavingCause,
    ModelState,
    NodeReservation,
    RoleReplica,
    size_of,
    will_not_be_placed,
)

_NO_ROLLOUT = RolloutBudget(unavailable=0, surge=0, partition=0)


@dataclass(slots=True, eq=False)
class Member:
    """One member of a replica set: a whole group, or a single role replica."""

    index: int  # its slot
    replicas: Sequence[RoleReplica]
    available: bool  # it answers requests
    ready: bool  # it is also complete enough to take over from another member
    outdated: bool = False  # a rollout is to replace it

    @property
    def placed(self) -> bool:
        return any(replica.placement for replica in self.replicas)


class ReplicaSet(ABC):
    """The members that are scaled and rolled out together, as they are during one pass."""

    neighbours: Sequence[RoleReplica] = ()  # a new member joins their topology domain

    def __init__(
        self,
        model: ModelState,
        wanted: int,
        minimum: int,  # what autoscaling may bring it down to
        limits: RollingUpdate | None,  # None if the model rolls by the other kind of set
        members: list[Member],
        draining: int,  # how many members were replaced and are not yet gone
        freeing: bool,  # see `ModelState.is_freeing`
    ) -> None:
        self.model = model
        self.wanted = wanted
        self.members = members
        self.draining = draining
        self.freeing = freeing
        self._minimum = minimum
        self._limits = limits
        self.budget = limits.budget(wanted) if limits else _NO_ROLLOUT
        # A partition divides the stable revision from a new one, so it applies only with both.
        self.partition = self.budget.partition if model.rolling else 0
        self.slots: dict[int, list[Member]] = {}
        for member in members:
            member.outdated = limits is not None and self._is_outdated(member)
            self.slots.setdefault(member.index, []).append(member)

    @abstractmethod
    def create(self, index: int, reservation: NodeReservation | None = None) -> Iterator[Action]:
        """Yield the action that adds a member in this slot."""

    @abstractmethod
    def successor_shapes(self) -> list[Shape]:
        """Return what must be placed before a successor can start."""

    def companion_shapes(self) -> list[Shape]:
        """Return what must be placed along with a successor, once its predecessor is gone."""
        return []

    def outdated(self) -> list[Member]:
        return [member for member in self.members if member.outdated]

    def drain(self, members: Iterable[Member], cause: LeavingCause) -> list[Action]:
        return [Drain(self.model, replica, cause) for m in members for replica in m.replicas]

    def replace(self, old: Member, nodes: list[str]) -> list[Action]:
        """Drain a member, and create its successor with these nodes reserved for it.

        The successor waits until the old member is gone, and so uses up no surge.
        """
        after = {replica.id for replica in old.replicas}
        for replica in old.replicas:
            if inherited := replica.claim:  # the old member was a successor itself
                nodes = [*nodes, *inherited.nodes]
                after.update(key for key in inherited.after if key in self.model.units)
        reservation = NodeReservation(sorted(set(nodes)), sorted(after)) if nodes else None
        return [*self.drain([old], "replaced"), *self.create(old.index, reservation)]

    def min_available(self) -> int:
        """Return how many members must stay available during a rollout.

        What autoscaling wants beyond the cluster's size does not count, or nothing would roll.
        """
        absent = sum(
            1 for slot in self.slots.values() if all(will_not_be_placed(m.replicas) for m in slot)
        )
        expected = max(self.wanted - absent, min(self._minimum, self.wanted))
        return expected - (self._limits.budget(expected).unavailable if self._limits else 0)

    def surge_left(self) -> int:
        """Return how many more members may be added without going over `maxSurge`."""
        waits = self.model.awaits_predecessor
        present = sum(1 for m in self.members if m.available or not any(map(waits, m.replicas)))
        return self.wanted + self.budget.surge - present - self.draining

    def is_stable(self, member: Member) -> bool:
        """Return whether a member runs the last revision that worked."""
        return all(self.model.is_on_revision(r, self.model.stable) for r in member.replicas)

    def is_stuck(self, member: Member) -> bool:
        """Return whether a member could not be placed, and its model is freeing nothing."""
        return not (self.freeing or member.placed) and any(r.lacks for r in member.replicas)

    def _is_outdated(self, member: Member) -> bool:
        model = self.model
        if model.halted:  # what is up stays up, and the rest goes back to the stable revision
            failing = any(replica.failures and not replica.ready for replica in member.replicas)
            return (failing or not member.available) and not self.is_stable(member)
        if member.index < self.partition:
            return False
        return not all(model.is_on_revision(r, model.target) for r in member.replicas)


class GroupSet(ReplicaSet):
    """A model's groups, as a replica set."""

    def __init__(self, model: ModelState, groups: Sequence[Group], freeing: bool) -> None:
        spec = model.spec
        # If every role is scaled to 0, a group would be empty, so none is wanted.
        wanted = model.wanted_groups if size_of(model, model.launch_revision).slots else 0
        limits = None if spec.rolls_by_role else spec.rollout_strategy.rolling_update_configuration
        members = [Member(g.index, g.live, g.available, g.ready) for g in groups if g.live]
        leaving = (group for group in groups if not group.live)
        draining = sum(1 for group in leaving if any(r.being_replaced for r in group.replicas))
        super().__init__(
            model, wanted, spec.replica_range.least, limits, members, draining, freeing
        )

    def create(self, index: int, reservation: NodeReservation | None = None) -> Iterator[Action]:
        model = self.model
        revision = model.launch_revision
        if model.stable and index < self.partition:
            revision = model.stable
        size = size_of(model, revision)
        replicas = [
            _new_replica(model, revision, role, i, reservation if i < size.gang[role] else None)
            for role, i in size.slots
        ]
        if replicas:
            yield Create(model, None, index, replicas)

    def successor_shapes(self) -> list[Shape]:
        revision = self.model.launch_revision
        bundles = self.model.revisions[revision].bundles
        gang = size_of(self.model, revision).gang
        return [bundles[role] for role, count in gang.items() for _ in range(count)]


class RoleSet(ReplicaSet):
    """One group's replicas of one role, as a replica set."""

    def __init__(self, model: ModelState, group: Group, role: str, freeing: bool) -> None:
        self.group = group
        self.role = role
        self.neighbours = group.live
        wanted = group.size.wanted[role]
        members = [Member(r.index, [r], r.ready, r.ready) for r in group.live if r.role == role]
        draining = sum(1 for r in group.replicas if r.role == role and r.being_replaced)
        spec = model.revisions[group.revision].roles[role]
        limits = spec if model.spec.rolls_by_role else None
        minimum = spec.replica_range.least if model.scaled else wanted
        super().__init__(model, wanted, minimum, limits, members, draining, freeing)

    def create(self, index: int, reservation: NodeReservation | None = None) -> Iterator[Action]:
        group = self.group
        replica = _new_replica(self.model, group.revision, self.role, index, reservation)
        yield Create(self.model, group.id, group.index, [replica])

    def successor_shapes(self) -> list[Shape]:
        return [self.model.revisions[self.model.launch_revision].bundles[self.role]]

    def companion_shapes(self) -> list[Shape]:
        return [self.model.bundles(replica) for replica in self.group.unplaced_gang()]


def scale(replica_set: ReplicaSet, occupancy: Occupancy | None) -> list[Action]:
    """Return the next step toward one member in each wanted slot. No step needs free resources."""
    return (
        replica_set.drain(surplus(replica_set, occupancy), "removed")
        or replica_set.drain(_superseded(replica_set), "replaced")
        or _replace_useless(replica_set)
        or _fill_empty_slots(replica_set)
    )


def surplus(replica_set: ReplicaSet, occupancy: Occupancy | None = None) -> list[Member]:
    """Return the members to remove from a set that has more slots than it wants.

    Those that do not serve go first; then those on the emptiest node, then the highest numbers.
    """

    def worth(member: Member) -> tuple[object, ...]:
        return (
            member.available,
            any(replica.serving for replica in member.replicas),
            member.index < replica_set.partition,
            member.placed,
            member.ready,
            not member.outdated,
            occupancy.fullest_node(member.replicas) if occupancy else 0,
            -member.index,
        )

    slots = replica_set.slots.values()
    excess = max(len(slots) - replica_set.wanted, 0)
    least_worth = heapq.nsmallest(excess, slots, key=lambda slot: max(map(worth, slot)))
    return [member for slot in least_worth for member in slot]


def _superseded(replica_set: ReplicaSet) -> list[Member]:
    """Return the members that another in the same slot has made needless."""
    superseded = []
    for slot in replica_set.slots.values():
        if len(slot) > 1:
            kept = _members_to_keep(replica_set, slot)
            superseded += [member for member in slot if member not in kept]
    return superseded


def _members_to_keep(replica_set: ReplicaSet, slot: list[Member]) -> list[Member]:
    """Return the best member of a slot, or two while a successor is still on its way."""
    ranked = sorted(slot, key=lambda m: (m.available, m.ready, replica_set.is_stable(m)))
    outdated = [member for member in ranked if member.outdated]
    current = [member for member in ranked if not member.outdated]
    if not (outdated and current):
        return [ranked[-1]]
    old, new = outdated[-1], current[-1]
    if new.ready or _is_useless(replica_set, old):
        return [new]
    if replica_set.is_stuck(new):  # the resources for the surge have gone, so decide afresh
        return [old]
    return [old, new]


def _replace_useless(replica_set: ReplicaSet) -> list[Action]:
    """Replace the outdated members that are down for good, whatever the rollout's limits."""
    actions = []
    for old in replica_set.members:
        if old.outdated and _is_useless(replica_set, old):
            nodes = [node for r in old.replicas if r.placement for node in r.placement.nodes]
            actions += replica_set.replace(old, nodes)
    return actions


def _is_useless(replica_set: ReplicaSet, old: Member) -> bool:
    """Return whether a member is down, and either cannot be placed or is not on `stable`."""
    return not old.available and (replica_set.is_stuck(old) or not replica_set.is_stable(old))


def _fill_empty_slots(replica_set: ReplicaSet) -> list[Action]:
    missing = replica_set.wanted - len(replica_set.slots)
    if missing <= 0:
        return []
    allowed = max(min(missing, replica_set.surge_left()), 0)
    empty = (index for index in itertools.count() if index not in replica_set.slots)
    return [action for i in itertools.islice(empty, allowed) for action in replica_set.create(i)]


def _new_replica(
    model: ModelState, revision: str, role: str, index: int, reservation: NodeReservation | None
) -> NewReplica:
    """Describe a new replica of this revision, or of the stable one below its role's partition."""
    stable = model.stable
    if stable and model.rolling and model.spec.rolls_by_role:
        spec = model.revisions[model.target].roles[role]
        count = size_of(model, model.target).wanted[role]
        if index < spec.budget(count).partition and model.role_hash(stable, role):
            revision = stable
    return NewReplica(role, index, revision, reservation)
