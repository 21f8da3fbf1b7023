"""Judges a new revision: it becomes the stable one, or its rollout stops."""

import heapq
from collections.abc import Iterator, Sequence

from policies.settings import format_duration
from router.flow.events import Outlook
from serving.plan.actions import Action, Halt, Promote
from serving.plan.capacity import Capacity, Packing, lacking
from serving.plan.records import Group, ModelState, NodeReservation, RoleReplica, can_answer
from serving.plan.replica_set import Member, ReplicaSet

# An engine that exits as it starts need not use up the whole `startupTimeout`.
FAILED_STARTS = 3


def judge(serving: ModelState, groups: Sequence[Group], now: float) -> list[Action]:
    if serving.halted:
        return []
    if _has_rolled_out(serving, groups):
        return [Promote(serving)]
    if serving.rolling and (why := next(_reasons_to_halt(serving, groups, now), None)):
        return [Halt(serving, why)]
    return []


def _has_rolled_out(serving: ModelState, groups: Sequence[Group]) -> bool:
    units, target = [unit for group in groups for unit in group.live], serving.target
    if serving.stable == target and all(unit.revision == target for unit in units):
        return False
    updated = all(serving.runs(unit, target) for unit in units)
    return updated and any(group.ready for group in groups)


def _reasons_to_halt(serving: ModelState, groups: Sequence[Group], now: float) -> Iterator[str]:
    timeout = serving.spec.startup_timeout
    not_placed = f"it was not placed within startupTimeout, {format_duration(timeout)}"
    # While an old unit drains, the GPUs that the new one waits for may be about to come free.
    draining = any(not unit.live for unit in serving.units.values())
    stalled = not draining and now - serving.progressed_at > timeout
    for group, unit in _on_trial(serving, groups):
        if _keeps_failing(unit, timeout, now):
            yield unit.last_failure
        overdue = stalled and not group.ready and now - unit.created_at > timeout
        if overdue and (wait := serving.wait_of(unit)):
            yield f"{not_placed}: {wait}"
    if stalled and serving.blocked:
        yield f"{not_placed}: {serving.blocked}"


def _on_trial(serving: ModelState, groups: Sequence[Group]) -> Iterator[tuple[Group, RoleReplica]]:
    """Units that have yet to work, and run something that the stable revision did not."""
    for group in groups:
        for unit in group.live:
            new = not unit.has_worked and serving.runs(unit, serving.target)
            if new and not serving.runs(unit, serving.stable):
                yield group, unit


def _keeps_failing(unit: RoleReplica, timeout: float, now: float) -> bool:
    out_of_time = unit.placement is not None and now - unit.placement.since > timeout
    return unit.failures >= (1 if out_of_time else FAILED_STARTS)


# MERGED rolling:
# MERGED Gives outdated members their successors, within the budget, and only where they would fit.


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


# MERGED outlook:
# MERGED What a request should expect of a model that has no ready replica.


def outlook_of(serving: ModelState) -> Outlook:
    live = [unit for unit in serving.units.values() if unit.live]
    stuck = [unit for unit in live if _is_stuck(serving, unit)]
    why = next(filter(None, (_trouble(serving, unit) for unit in (*stuck, *live))), "")
    if not (serving.scaled and _may_grow(serving)):
        return Outlook(why=why)
    # A group needs all of its roles, and a model needs only one of its groups.
    roles = {(unit.group, unit.role) for unit in live}
    coming = {(unit.group, unit.role) for unit in live if not _is_stuck(serving, unit)}
    if not live or {group for group, _ in roles} - {group for group, _ in roles - coming}:
        return Outlook(patience=serving.spec.startup_timeout, why=why)
    return Outlook(hopeless=all(unit.too_large or unit.placement for unit in stuck), why=why)


def _may_grow(serving: ModelState) -> bool:
    """A fixed `replicas: 0` stops a model, whatever else of it is autoscaled."""
    spec = serving.spec
    return spec.range.most > 0 and can_answer(role.name for role in spec.roles if role.range.most)


def _is_stuck(serving: ModelState, unit: RoleReplica) -> bool:
    if unit.placement:
        # A new revision that never starts makes way for the one that worked.
        on_trial = serving.stable and not (unit.has_worked or serving.runs(unit, serving.stable))
        return not (unit.ready or on_trial) and unit.failures >= FAILED_STARTS
    return unit.no_node_coming and not unit.held


def _trouble(serving: ModelState, unit: RoleReplica) -> str:
    """For any caller to read, so without what the engine printed."""
    if unit.placement:
        return f"{unit.last_failure.splitlines()[0]}." if unit.failures and not unit.ready else ""
    if unit.too_large and unit.no_node_coming:
        return f"It cannot be placed: {serving.wait_of(unit)}."
    if unit.lacks and unit.no_node_coming:
        return "The cluster has no room for one, and no node can be added."
    return "It is waiting for a node." if unit.lacks else ""
