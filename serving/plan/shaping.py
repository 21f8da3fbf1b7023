"""Lays one model out in rows, and chooses which of them to scale or to roll."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from serving.plan.actions import Action, Block, Drain
from serving.plan.capacity import Capacity
from serving.plan.groups import Group
from serving.plan.occupancy import Occupancy
from serving.plan.records import ModelState, RoleReplica
from serving.plan.rolling import Roller
from serving.plan.rows import GroupSet, ReplicaSet, RoleSet
from serving.plan.scaling import scale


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
