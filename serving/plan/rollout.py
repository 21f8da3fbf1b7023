"""Rolls a new revision out, and decides when it has succeeded or must stop.

`RollingUpdater` creates the successors of outdated members, and `replica_set.scale` drains each
old member once its successor is ready. `promote` or `halt` ends the rollout.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial

from policies.settings import format_duration
from serving.plan.actions import Action, Fetch, Halt, Promote
from serving.plan.capacity import Capacity, Packing
from serving.plan.records import Group, ModelState, NodeReservation, RoleReplica
from serving.plan.replica_set import Member, ReplicaSet
from serving.plan.sharing import Shares, Sleeper

# After this many, a revision counts as broken, so that an engine that exits as it starts need not
# use up the whole `startupTimeout`.
FAILED_STARTS = 3
# Each try at a successor looks at every node, so this keeps a pass linear in the size of the fleet.
TRIES_PER_PASS = 32
FETCHING = "the new weights are still being fetched"


class RollingUpdater:
    """Gives one replica set's outdated members their successors, during one pass.

    It keeps within `maxSurge` and `maxUnavailable`, and never drains a member for a successor
    that would still not fit, or would first have to download its weights.
    """

    def __init__(self, replica_set: ReplicaSet, capacity: Capacity, shares: Shares) -> None:
        self._shares = shares
        self._set = replica_set
        self._capacity = capacity
        self._topology = replica_set.model.spec.network_topology
        self._domain = capacity.domain_of(replica_set.neighbours, self._topology)
        members = replica_set.members
        self._successor_starting = any(
            not (member.outdated or member.ready or replica_set.is_stuck(member))
            for member in members
        )
        self._awaits_weights = False
        self._surge_left = replica_set.surge_left()
        available = {m.index for m in members if (m.available if m.outdated else m.ready)}
        self._unavailable_left = len(available) - replica_set.min_available()

    def roll(self) -> list[Action]:
        """Return the actions that create successors: beside the old members, or in their place."""
        one_at_a_time = self._set.budget.cautious
        if one_at_a_time and (self._successor_starting or self._set.draining):
            return []
        actions = []
        for old in self._candidates():
            actions += self._surge(old) or self._replace(old)
            if actions and one_at_a_time:
                break
        return actions

    def why_blocked(self) -> str:
        """Return why `roll` found nothing to do, or "" if it is only a matter of time."""
        if self._successor_starting or self._set.freeing:
            return ""
        if self._awaits_weights:
            return FETCHING
        return self._capacity.describe_shortage(self._set.successor_shapes(), self._topology)

    def _candidates(self) -> list[Member]:
        """Return the outdated members that have no successor yet, from the highest number down.

        Those that are down go first, but are skipped while the new revision has yet to come up.
        """
        alone = (slot[0] for slot in self._set.slots.values() if len(slot) == 1)
        olds = (m for m in alone if m.outdated and (m.available or not self._successor_starting))
        return heapq.nsmallest(TRIES_PER_PASS, olds, key=lambda old: (old.available, -old.index))

    def _surge(self, old: Member) -> list[Action]:
        """Create a successor beside the old member, if the budget allows it and it fits."""
        if self._surge_left <= 0:
            return []
        packing = self._capacity.take(self._set.successor_shapes(), self._topology, self._domain)
        if packing is None and not self._fits_on_a_share():
            return []
        self._surge_left -= 1
        return list(self._set.create(old.index, NodeReservation(_nodes_of(packing), after=[])))

    def _replace(self, old: Member) -> list[Action]:
        """Drain the old member first, if the budget allows it and its successor would then fit."""
        surge_may_soon_fit = self._surge_left > 0 and self._set.freeing
        if old.available and (self._unavailable_left <= 0 or surge_may_soon_fit):
            return []
        model = self._set.model
        shapes = [*self._set.successor_shapes(), *self._set.companion_shapes()]
        take = partial(self._capacity.take_in_place_of, model, old.replicas, shapes, self._domain)
        with self._capacity.tentatively():
            packing = take()
        if packing is None and not self._fits_on_a_share(old.replicas):
            return []
        own_nodes = [node for r in old.replicas if r.placement for node in r.placement.nodes]
        nodes = _nodes_of(packing) or own_nodes
        if old.available:
            if lacking := model.nodes_lacking_weights(nodes):
                self._awaits_weights = True
                unasked = [node for node in lacking if node not in model.fetched]
                return [Fetch(model, unasked)] if unasked else []
            self._unavailable_left -= 1
        take()
        return self._set.replace(old, nodes)

    def _fits_on_a_share(self, without: Sequence[RoleReplica] = ()) -> bool:
        """Return whether the successor is a sleeper, and could live on GPUs that others have."""
        model = self._set.model
        revision = model.launch_revision
        if not model.revisions[revision].sleeps:
            return False
        gone = [Sleeper(model, replica) for replica in without]
        shares = self._shares.like(tuple(self._set.successor_shapes()[0]))
        return any(self._shares.has_room(share, model, revision, gone) for share in shares)


def promote(model: ModelState, groups: Sequence[Group]) -> list[Action]:
    """Make the target revision stable if it is up everywhere."""
    return [Promote(model)] if not model.halted and _should_promote(model, groups) else []


def halt(model: ModelState, groups: Sequence[Group], now: float) -> list[Action]:
    """Halt the rollout of a revision that fails."""
    if not model.rolling or _should_promote(model, groups):
        return []
    why = next(_reasons_to_halt(model, groups, now), None)
    return [Halt(model, why)] if why else []


def _should_promote(model: ModelState, groups: Sequence[Group]) -> bool:
    replicas = [replica for group in groups for replica in group.live]
    target = model.target
    if model.stable == target and all(replica.revision == target for replica in replicas):
        return False  # it has been promoted already
    updated = all(model.is_on_revision(replica, target) for replica in replicas)
    return updated and any(group.ready for group in groups)


def _reasons_to_halt(model: ModelState, groups: Sequence[Group], now: float) -> Iterator[str]:
    timeout = model.spec.startup_timeout
    not_placed = f"it was not placed within startupTimeout, {format_duration(timeout)}"
    # While an old replica drains, the GPUs that the new one waits for may be about to come free.
    draining = any(not replica.live for replica in model.role_replicas)
    stalled = not draining and now - model.progressed_at > timeout
    # While nothing serves, each further try would keep the model down for another start.
    tries = FAILED_STARTS if any(group.available for group in groups) else 1
    for group, replica in _untried_replicas(model, groups):
        if _keeps_failing(replica, tries, timeout, now):
            yield replica.last_failure
        overdue = stalled and not group.ready and now - replica.created_at > timeout
        # A sleeper that has its placement and waits for its turn is sure to get one.
        if overdue and not replica.granted and (why := model.why_waiting(replica)):
            yield f"{not_placed}: {why}"
    if stalled and model.blocked:
        yield f"{not_placed}: {model.blocked}"


def _untried_replicas(
    model: ModelState, groups: Sequence[Group]
) -> Iterator[tuple[Group, RoleReplica]]:
    """Yield the replicas that have yet to work, and run something that `stable` did not."""
    for group in groups:
        for replica in group.live:
            new = not replica.has_worked and model.is_on_revision(replica, model.target)
            if new and not model.is_on_revision(replica, model.stable):
                yield group, replica


def _keeps_failing(replica: RoleReplica, tries: int, timeout: float, now: float) -> bool:
    out_of_time = replica.placement is not None and now - replica.placement.since > timeout
    return replica.failures >= (1 if out_of_time else tries)


def _nodes_of(packing: Packing | None) -> list[str]:
    return sorted({spot.node for spots in packing or () for spot in spots})
