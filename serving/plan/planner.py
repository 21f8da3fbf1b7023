"""One planning pass: the records, the nodes and the time go in, and actions come out.

A pass takes one step for each model, so every decision rests on records that no other action of
that pass has changed. The reconciler applies the actions and plans again at once. A model takes
the first of these steps that has anything to do:

1. `turns.Turns` puts its sleepers to sleep, wakes them or starts them.
2. `rollout.halt` stops a rollout that fails, and `replica_set.scale` then replaces what is down.
3. `lifecycle.advance` starts, restarts, stops and releases the replicas that it has.
4. `rollout.promote` ends a rollout that has worked.
5. `replica_set.scale` brings it to the right number of groups and replicas.
6. `placement.Placer` finds nodes for the replicas that wait, or evicts others for them.
7. `rollout.RollingUpdater` uses what is still free to replace outdated replicas.
"""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from functools import cached_property

from serving.plan.actions import Action, Block, Drain
from serving.plan.capacity import Capacity, Occupancy
from serving.plan.claims import beyond_minimum
from serving.plan.lifecycle import advance
from serving.plan.placement import Placer
from serving.plan.records import Group, ModelState, Node, RoleReplica, groups_of, will_not_be_placed
from serving.plan.replica_set import GroupSet, ReplicaSet, RoleSet, scale
from serving.plan.rollout import RollingUpdater, halt, promote
from serving.plan.sharing import Shares
from serving.plan.turns import Turns


def plan(
    models: Collection[ModelState], nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    """Return the next actions for every model, without applying them.

    `busy` holds the ids of the entry processes that may have a request running.
    """
    shares = Shares(models, nodes)
    actions = Turns(models, shares, busy, now).take() or list(shares.end_excess(now))
    taking_turns = {action.model.name for action in actions}
    occupancy = Occupancy(models)
    remaining = []
    for model in models:
        if model.name in taking_turns:
            continue
        layout = ModelLayout(model, now, occupancy)
        if step := _urgent_step(layout, nodes, busy, shares, now):
            actions += step
        else:
            remaining.append(layout)

    capacity = Capacity(nodes.values(), models)
    placer = Placer(capacity, shares, models, now)
    actions += placer.place([(layout.model, layout.groups) for layout in remaining])

    stepped = {action.model.name for action in actions}
    for layout in remaining:
        if layout.model.name not in stepped:
            actions += layout.roll(capacity, shares)
    return actions


def plan_turns(
    models: Collection[ModelState], nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    """Return only the actions of sleepers' turns, which costs far less than a whole pass."""
    return Turns(models, Shares(models, nodes), busy, now).take()


def is_settled(model: ModelState, nodes: Mapping[str, Node], now: float) -> bool:
    """Return whether a model is up as its config says, with nothing left to do.

    What is beyond a gang or a minimum may never fit, and is not waited for.
    """
    layout = ModelLayout(model, now)
    optional = beyond_minimum(model, layout.groups)

    def is_expected(group: Group) -> bool:
        replicas = group.replicas
        waits_for_turn = model.spares and all(r.turn == "cold" for r in replicas)
        may_not_come = waits_for_turn or will_not_be_placed(replicas)
        return not (may_not_come and all(r.id in optional for r in replicas))

    expected = filter(is_expected, layout.groups)
    return (
        all(group.ready and len(group.live) == len(group.replicas) for group in expected)
        and not any(r.claim and not r.no_node_coming for r in model.role_replicas)
        and not any(replica_set.outdated() for replica_set in layout.replica_sets())
        and not _urgent_step(layout, nodes, (), Shares((), nodes), now)
    )


class ModelLayout:
    """One model's groups and replica sets during one pass. It chooses which to scale or roll."""

    def __init__(self, model: ModelState, now: float, occupancy: Occupancy | None = None) -> None:
        self.model = model
        self.groups = groups_of(model)
        self._occupancy = occupancy if model.scaled else None
        self._by_role = model.spec.rolls_by_role
        self._freeing = model.is_freeing(now)

    def scale(self) -> list[Action]:
        """Return the next step toward the wanted counts: of groups first, and then of roles."""
        occupancy = self._occupancy
        return (
            scale(self._group_set, occupancy)
            or [action for each in self._role_sets_to_scale() for action in scale(each, occupancy)]
            or self._drain_dropped_roles()
        )

    def roll(self, capacity: Capacity, shares: Shares) -> list[Action]:
        """Return the next step of the model's rollout, or record why it cannot take one."""
        updaters = [RollingUpdater(each, capacity, shares) for each in self._sets_to_roll()]
        actions = [action for updater in updaters for action in updater.roll()]
        reasons = () if actions else (updater.why_blocked() for updater in updaters)
        blocked = next(filter(None, reasons), "")
        if blocked != self.model.blocked:
            actions.append(Block(self.model, blocked))
        return actions

    def replica_sets(self) -> list[ReplicaSet]:
        """Return the set of groups, and the role sets of each group that needs a change."""
        return [self._group_set, *self._role_sets]

    def dropped_replicas(self) -> Iterator[tuple[Group, RoleReplica]]:
        """Yield the replicas of roles that the config no longer has.

        A model that rolls by group has none: such replicas go when their group is replaced.
        """
        if self._by_role:
            for group in self.groups:
                yield from ((group, r) for r in group.live if r.role not in group.size.wanted)

    @cached_property
    def _group_set(self) -> GroupSet:
        return GroupSet(self.model, self.groups, self._freeing)

    @cached_property
    def _role_sets(self) -> list[RoleSet]:
        # Nearly all groups need no change, nearly always, so skipping those keeps a pass quick.
        return [
            RoleSet(self.model, group, role, self._freeing)
            for group in self.groups
            if group.live and not self._roles_are_as_wanted(group)
            for role in group.size.wanted
        ]

    def _roles_are_as_wanted(self, group: Group) -> bool:
        model = self.model
        if self._by_role:
            revision = model.launch_revision
            if not all(model.is_on_revision(replica, revision) for replica in group.live):
                return False
        return sorted([(replica.role, replica.index) for replica in group.live]) == group.size.slots

    def _role_sets_to_scale(self) -> list[RoleSet]:
        """Return the role sets that may be scaled now.

        When autoscaling spreads a role over one more group, the groups that serve give up their
        share only once the new group is up.
        """
        sets = self._role_sets
        if sets and self.model.scaled and any(map(_is_in_first_start, self.groups)):
            return [s for s in sets if len(s.slots) <= s.wanted or not s.group.available]
        return sets

    def _drain_dropped_roles(self) -> list[Action]:
        """Drain the replicas of dropped roles. Useful ones serve until the other roles are up."""
        model = self.model
        actions: list[Action] = []
        for group, replica in self.dropped_replicas():
            may_recover = not replica.lacks and model.is_on_revision(replica, model.stable)
            if group.ready or not (replica.ready or may_recover) or not group.size.slots:
                actions.append(Drain(model, replica, "removed"))
        return actions

    def _sets_to_roll(self) -> Sequence[ReplicaSet]:
        """Return the sets whose outdated members may be replaced now.

        Roles roll in one group at a time, so that the other groups are whole meanwhile.
        """
        if not self._by_role:
            return [self._group_set] if self._group_set.outdated() else []
        sets = [role_set for role_set in self._role_sets if role_set.outdated()]
        if not sets:
            return []
        rolling = [group for group in self.groups if self._is_mid_rollout(group)]
        if len(rolling) > 1:
            return []
        chosen = rolling[0] if rolling else max((s.group for s in sets), key=lambda g: g.index)
        return [role_set for role_set in sets if role_set.group is chosen]

    def _is_mid_rollout(self, group: Group) -> bool:
        """Return whether a group has a predecessor draining, or a successor worth waiting for."""
        if any(replica.being_replaced for replica in group.replicas):
            return True
        successors = (replica for replica in group.live if replica.claim)
        return any(self._freeing or not (r.lacks and group.ready) for r in successors)


def _urgent_step(
    layout: ModelLayout,
    nodes: Mapping[str, Node],
    busy: Container[str],
    shares: Shares,
    now: float,
) -> list[Action]:
    """Return the actions of steps 2 to 5, which need no free resources."""
    model = layout.model
    # Going back comes first, or the revision that failed would be started once more.
    if back := layout.scale() if model.halted else halt(model, layout.groups, now):
        return back
    steps = (a for group in layout.groups for a in advance(model, group, nodes, busy, now))
    actions = [action for action in steps if not shares.disturbs_a_start(action)]
    return actions or promote(model, layout.groups) or layout.scale()


def _is_in_first_start(group: Group) -> bool:
    """Return whether a group was added by scaling, and is coming up for the first time."""
    return bool(group.live) and not any(
        r.has_worked or r.failures or r.claim or r.no_node_coming for r in group.live
    )
