"""Records, nodes, traffic and time in; actions out. Scaling, rollout and recovery are cases of it.

A pass takes one step for each model, so every decision rests on records that no other action of
that pass has changed. The reconciler applies them and plans again at once. The most urgent first:

1. `lifecycle` and `recovery`: start, restart, stop and release the units that there are.
2. `rollout`: promote the new revision, or halt it.
3. `scaling`: have the right number of groups and units.
4. `placing` and `competing`: find nodes for those that wait, or make way for them.
5. `rolling`: with the room that is left, give outdated ones their successors.
"""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from functools import cached_property

from serving.plan.actions import Action, Block, Drain
from serving.plan.capacity import Capacity, Occupancy
from serving.plan.lifecycle import advance
from serving.plan.placement import Placer, beyond_minimum
from serving.plan.records import Group, ModelState, Node, RoleReplica, groups_of, out_of_reach
from serving.plan.replica_set import GroupSet, ReplicaSet, RoleSet, scale
from serving.plan.rollout import Roller, judge

# MERGED shaping:
# MERGED Lays one model out in rows, and chooses which of them to scale or to roll.


class Shaper:
    """Lasts one pass."""

    def __init__(
        self,
        serving: ModelState,
        groups: Sequence[Group],
        now: float,
        occupancy: Occupancy | None = None,
    ) -> None:
        self.serving, self.groups = serving, groups
        self._occupancy = occupancy if serving.scaled else None
        self._by_role = serving.spec.rolls_by_role
        self._freeing = serving.is_freeing(now)

    def scale(self) -> list[Action]:
        return (
            scale(self._group_row, self._occupancy)
            or [action for row in self._rows_to_scale() for action in scale(row, self._occupancy)]
            or self._drop_roles()
        )

    def roll(self, capacity: Capacity) -> list[Action]:
        rollers = [Roller(row, capacity) for row in self._rows_to_roll()]
        actions = [action for roller in rollers for action in roller.roll()]
        obstacles = () if actions else (roller.obstacle() for roller in rollers)
        if (blocked := next(filter(None, obstacles), "")) != self.serving.blocked:
            actions.append(Block(self.serving, blocked))
        return actions

    def rows(self) -> list[ReplicaSet]:
        """Without the rows of roles that are as they should be."""
        return [self._group_row, *self._role_rows]

    def dropped(self) -> Iterator[tuple[Group, RoleReplica]]:
        """Units of roles that the spec no longer has. By group, they go with their group."""
        for group in self.groups if self._by_role else ():
            yield from ((group, u) for u in group.live if u.role not in group.size.wanted)

    @cached_property
    def _group_row(self) -> GroupSet:
        return GroupSet(self.serving, self.groups, self._freeing)

    @cached_property
    def _role_rows(self) -> list[RoleSet]:
        return [
            RoleSet(self.serving, group, role, self._freeing)
            for group in self.groups
            if group.live and not self._is_in_shape(group)
            for role in group.size.wanted
        ]

    def _rows_to_scale(self) -> list[RoleSet]:
        """Roles that grow into one more group are spread thinner, but only once that one is up."""
        rows = self._role_rows
        if rows and self.serving.scaled and any(map(_is_on_its_way, self.groups)):
            return [row for row in rows if len(row.slots) <= row.wanted or not row.group.serving]
        return rows

    def _is_in_shape(self, group: Group) -> bool:
        """A short cut: nearly all groups are, nearly always."""
        serving = self.serving
        if self._by_role and not all(serving.runs(unit, serving.aim) for unit in group.live):
            return False
        return sorted([(unit.role, unit.index) for unit in group.live]) == group.size.slots

    def _drop_roles(self) -> list[Action]:
        """They serve until those that remain are up."""
        serving, actions = self.serving, list[Action]()
        for group, unit in self.dropped():
            useful = unit.ready or (not unit.lacks and serving.runs(unit, serving.stable))
            if group.ready or not useful or not group.size.slots:
                actions.append(Drain(serving, unit, "removed"))
        return actions

    def _rows_to_roll(self) -> Sequence[ReplicaSet]:
        """By role, one group rolls at a time, so that the others are whole meanwhile."""
        if not self._by_role:
            return [self._group_row] if self._group_row.outdated() else []
        rows = [row for row in self._role_rows if row.outdated()]
        if not rows:
            return []
        changing = [group for group in self.groups if self._is_changing(group)]
        turn = changing or [max((row.group for row in rows), key=lambda group: group.index)]
        return [row for row in rows if turn == [row.group]]

    def _is_changing(self, group: Group) -> bool:
        if any(unit.being_replaced for unit in group.units):
            return True
        successors = (unit for unit in group.live if unit.claim)
        return any(self._freeing or not (unit.lacks and group.ready) for unit in successors)


def _is_on_its_way(group: Group) -> bool:
    """A group that has been added, and is in its first start."""
    other = (u.has_worked or u.failures or u.claim or u.no_node_coming for u in group.live)
    return bool(group.live) and not any(other)


def plan(
    servings: Collection[ModelState], nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    """`busy` holds the ids of the entries that may have a request running."""
    actions, calm, occupancy = [], [], Occupancy(servings)
    for serving in servings:
        shaper = Shaper(serving, groups_of(serving), now, occupancy)
        if step := _urgent_step(shaper, nodes, busy, now):
            actions += step
        else:
            calm.append(shaper)

    capacity = Capacity(nodes.values(), servings)
    actions += Placer(capacity, servings, now).place([(s.serving, s.groups) for s in calm])
    stepped = {action.serving.name for action in actions}
    for shaper in calm:
        if shaper.serving.name not in stepped:
            actions += shaper.roll(capacity)
    return actions


def is_settled(serving: ModelState, nodes: Mapping[str, Node], now: float) -> bool:
    """Whether it is up as its spec says. What is beyond a gang or a minimum may never fit."""
    shaper = Shaper(serving, groups_of(serving), now)
    spare = {unit.id for units in beyond_minimum(serving, shaper.groups) for unit in units}
    owed = (g for g in shaper.groups if not (out_of_reach(g.units) and _within(g, spare)))
    return (
        all(group.ready and len(group.live) == len(group.units) for group in owed)
        and not any(unit.claim and not unit.no_node_coming for unit in serving.units.values())
        and not any(row.outdated() for row in shaper.rows())
        and not _urgent_step(shaper, nodes, (), now)
    )


def _within(group: Group, ids: Container[str]) -> bool:
    return all(unit.id in ids for unit in group.units)


def _urgent_step(
    shaper: Shaper, nodes: Mapping[str, Node], busy: Container[str], now: float
) -> list[Action]:
    serving, groups = shaper.serving, shaper.groups
    moves = [action for group in groups for action in advance(serving, group, nodes, busy, now)]
    return moves or judge(serving, groups, now) or shaper.scale()
