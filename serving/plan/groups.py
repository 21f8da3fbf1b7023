"""Groups, read off their units."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from serving.plan.records import ModelState, RoleReplica

SPLIT_ROLES = frozenset({"prefill", "decode"})


def can_answer(roles: Iterable[str]) -> bool:
    """Whether units of these roles are enough to answer a request."""
    present = set(roles)
    return present == SPLIT_ROLES or not present <= SPLIT_ROLES


class Size(NamedTuple):
    """How many units of each role a group should have, and the fewest that it can start with."""

    wanted: dict[str, int]
    gang: dict[str, int]
    slots: list[tuple[str, int]]  # each wanted unit's role and number, sorted


def size_of(serving: ModelState, revision: str) -> Size:
    """Counts are not part of a revision, so an older group follows the newest spec too."""
    newest, least = serving.revisions[serving.target].roles, serving.spec.gang_policy
    scaled = serving.scaled.roles if serving.scaled else {}
    wanted, gang = {}, {}
    for name, role in serving.revisions[revision].roles.items():
        spec = newest.get(name, role)
        wanted[name] = count = scaled.get(name, spec.first_count)
        fewest = least.min_role_replicas.get(name, spec.range.least)
        gang[name] = min(max(fewest, name in SPLIT_ROLES), count)
    if not any(gang.values()) and any(wanted.values()):
        gang[next(name for name in wanted if wanted[name])] = 1
    return Size(wanted, gang, [(role, i) for role in sorted(wanted) for i in range(wanted[role])])


class Group:
    """As it is in one pass."""

    def __init__(
        self, units: list[RoleReplica], live: list[RoleReplica], revision: str, size: Size
    ) -> None:
        self.units, self.live, self.revision, self.size = units, live, revision, size
        self.id, self.index = units[0].group, units[0].group_index
        up, coming = [], False
        for unit in live:
            if unit.ready:
                up.append(unit.role)
            elif not unit.lacks and unit.role in size.wanted:
                coming = True
        # Units beyond the gang that have found no room do not hold a group back.
        self.ready = bool(up) and not coming and self._covers_gang(up)
        self.serving = self.ready or can_answer(up)

    @cached_property
    def established(self) -> bool:
        """What has worked and still has its room can answer, so it carries on without its gang."""
        return can_answer(unit.role for unit in self.live if unit.has_worked and unit.granted)

    @cached_property
    def may_start(self) -> bool:
        return self.established or self._covers_gang([u.role for u in self.live if u.granted])

    @cached_property
    def asking_since(self) -> float | None:
        """When the oldest placement that Ray has yet to grant was asked for."""
        placements = (unit.placement for unit in self.live)
        return min((p.since for p in placements if p and not p.granted), default=None)

    def unplaced_gang(self) -> list[RoleReplica]:
        short = dict(self.size.gang)
        for unit in self.live:
            if unit.placement and unit.role in short:
                short[unit.role] -= 1
        missing = []
        for unit in self.live:
            if not unit.placement and short.get(unit.role, 0) > 0:
                short[unit.role] -= 1
                missing.append(unit)
        return missing

    def _covers_gang(self, roles: list[str]) -> bool:
        return all(roles.count(role) >= least for role, least in self.size.gang.items())


def groups_of(serving: ModelState) -> list[Group]:
    by_id: dict[str, list[RoleReplica]] = {}
    for unit in serving.units.values():
        by_id.setdefault(unit.group, []).append(unit)
    sizes = {revision: size_of(serving, revision) for revision in serving.revisions}
    # Where roles roll on their own, a group has no revision but the one that it is heading for.
    shared = serving.aim if serving.spec.rolls_by_role else None
    groups = []
    for units in by_id.values():
        live = [unit for unit in units if unit.live]
        revision = shared or (live or units)[0].revision
        groups.append(Group(units, live, revision, sizes[revision]))
    return groups
