"""How many groups and units there should be, and at which revision."""

from collections.abc import Iterator, Sequence

from serving.config.rollout import Budget
from serving.plan.actions import Action, Create, Drain
from serving.plan.capacity import Capacity, Shape
from serving.plan.groups import Counts, Group
from serving.plan.records import Serving, Unit
from serving.plan.rollout import is_on_trial
from serving.plan.slots import Changes, Fits, Member, converge

# Ray's count of free resources lags a release by up to a second or so.
RELEASE_LAG = 2.0

_NO_ROLLOUT = Budget(unavailable=0, surge=0, partition=0)


class Shaper:
    def __init__(self, serving: Serving, counts: Counts, capacity: Capacity, now: float) -> None:
        self.blocked = ""
        self._serving = serving
        self._counts = counts
        self._capacity = capacity
        self._now = now
        self._spec = serving.spec
        self._by_role = self._spec.rolls_by_role
        self._wanted = 0 if serving.removed else self._spec.replicas
        self._budget = self._spec.rollout_strategy.rolling_update_configuration.budget(self._wanted)
        self._fallback = serving.stable or serving.target

    def shape(self, groups: Sequence[Group]) -> Iterator[Action]:
        serving, budget = self._serving, _NO_ROLLOUT if self._by_role else self._budget
        live = [group for group in groups if group.live]
        members = [Member(g.index, g.live, self._is_current(g), g.serving, g.ready) for g in live]
        leaving = [group.units[0] for group in groups if not group.live]
        target = serving.target
        gang = [role for role, n in self._counts.gang[target].items() for _ in range(max(n, 0))]
        changes = converge(
            members, _replaced(leaving), self._wanted, budget, self._fits(gang or None, None)
        )
        yield from self._retire(changes, gang)
        kept = {unit.group_index: unit.revision for unit in leaving}
        for index in changes.fill:
            revision = self._revision_for(index, budget, kept)
            if units := tuple(self._units_of_new_group(revision)):
                yield Create(serving, None, index, units)
        if not changes.retire:
            yield from self._shape_roles(live)

    def _units_of_new_group(self, revision: str) -> Iterator[tuple[str, int, str]]:
        for role, count in self._counts.wanted[revision].items():
            budget = self._role_budget(role, count)
            for index in range(count):
                yield role, index, self._role_revision(role, index, budget, {}, revision)

    def _shape_roles(self, groups: Sequence[Group]) -> Iterator[Action]:
        """By role, one group rolls at a time, so that the others are whole meanwhile."""
        rolling = None
        if self._by_role and not self._serving.halted:
            unfinished = [group for group in groups if self._has_roles_to_roll(group)]
            rolling = max(unfinished, key=lambda g: (self._is_mid_roll(g), g.index), default=None)
        for group in groups:
            revision = self._aim() if self._by_role else group.revision
            wanted = self._counts.wanted[revision]
            roles = [unit.role for unit in group.units]
            settled = len(group.live) == len(roles) == sum(wanted.values())
            if (
                settled
                and group is not rolling
                and all(roles.count(r) == n for r, n in wanted.items())
            ):
                continue
            for role, count in wanted.items():
                yield from self._shape_role(group, role, count, revision, group is rolling)
            # A role that the spec has dropped serves until those that remain are up.
            up = [unit.role for unit in group.live if unit.ready]
            if self._by_role and all(up.count(role) >= count for role, count in wanted.items()):
                dropped = (unit for unit in group.live if unit.role not in wanted)
                yield from (Drain(self._serving, unit, "removed") for unit in dropped)

    def _shape_role(
        self, group: Group, role: str, count: int, revision: str, may_roll: bool
    ) -> Iterator[Action]:
        budget = self._role_budget(role, count)
        units = [unit for unit in group.units if unit.role == role]
        members = [
            Member(u.index, [u], not (may_roll and self._is_outdated(u)), u.ready, u.ready)
            for u in units
            if u.live
        ]
        leaving = [unit for unit in units if not unit.live]
        beside = next((u.placement.nodes[0] for u in group.live if u.placement), None)
        changes = converge(members, _replaced(leaving), count, budget, self._fits([role], beside))
        yield from self._retire(changes, [role])
        kept = {unit.index: unit.revision for unit in leaving}
        if changes.fill:
            new = tuple(
                (role, index, self._role_revision(role, index, budget, kept, revision))
                for index in changes.fill
            )
            yield Create(self._serving, group.id, group.index, new)

    def _retire(self, changes: Changes, roles: Sequence[str]) -> Iterator[Action]:
        if changes.blocked:
            self.blocked = self._capacity.lacking(self._shapes(roles), self._spec.network_topology)
        for member, cause in changes.retire:
            yield from (Drain(self._serving, unit, cause) for unit in member.units)

    def _fits(self, roles: Sequence[str] | None, beside: str | None) -> Fits:
        def fits(old: Member, in_its_place: bool) -> bool:
            # Going unavailable is not decided on a count that may be about to rise.
            if in_its_place and self._now - self._serving.released_at < RELEASE_LAG:
                return False
            freeing = [(self._serving, unit) for unit in old.units if in_its_place]
            shapes, topology = self._shapes(roles), self._spec.network_topology
            return self._capacity.take(shapes, topology, beside, freeing) is not None

        return fits

    def _shapes(self, roles: Sequence[str] | None) -> list[Shape]:
        bundles = self._serving.revisions[self._serving.target].bundles
        return [bundles[role] for role in roles or list(bundles)[:1]]

    def _aim(self) -> str:
        return self._fallback if self._serving.halted else self._serving.target

    def _revision_for(self, index: int, budget: Budget, kept: dict[int, str]) -> str:
        if index < budget.partition and not self._serving.halted:
            return kept.get(index, self._fallback)
        return self._aim()

    def _role_revision(
        self, role: str, index: int, budget: Budget, kept: dict[int, str], of_group: str
    ) -> str:
        revision = self._revision_for(index, budget, kept)
        return revision if self._by_role and self._serving.role_hash(revision, role) else of_group

    def _role_budget(self, role: str, count: int) -> Budget:
        spec = self._serving.revisions[self._serving.target].roles.get(role)
        return spec.budget(count) if spec and self._by_role else _NO_ROLLOUT

    def _is_current(self, group: Group) -> bool:
        serving = self._serving
        if self._by_role or serving.halted or group.index < self._budget.partition:
            return True
        return all(unit.revision == serving.target for unit in group.live)

    def _is_outdated(self, unit: Unit) -> bool:
        serving, role = self._serving, unit.role
        if (wanted := serving.role_hash(serving.target, role)) is None:
            return False
        partition = self._role_budget(role, self._counts.wanted[serving.target][role]).partition
        return unit.index >= partition and serving.role_hash(unit.revision, role) != wanted

    def _has_roles_to_roll(self, group: Group) -> bool:
        return self._is_mid_roll(group) or any(self._is_outdated(unit) for unit in group.live)

    def _is_mid_roll(self, group: Group) -> bool:
        serving = self._serving
        return _replaced([unit for unit in group.units if not unit.live]) > 0 or any(
            serving.rolling and is_on_trial(serving, unit) and not unit.has_worked
            for unit in group.live
        )


def _replaced(leaving: Sequence[Unit]) -> int:
    return sum(unit.leaving is not None and unit.leaving.cause == "replaced" for unit in leaving)
