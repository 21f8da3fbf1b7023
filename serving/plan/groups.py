"""Groups, read off their units."""

from collections import Counter
from collections.abc import Iterable

from serving.plan.records import Serving, Unit

SPLIT_ROLES = frozenset({"prefill", "decode"})


def can_answer(roles: Iterable[str]) -> bool:
    """Whether units of these roles are enough to answer a request."""
    present = set(roles)
    return bool(present - SPLIT_ROLES) or present == SPLIT_ROLES


class Counts:
    """How many units of each role a group should have, and the fewest it can start with.

    Counts are not part of a revision, so an older group follows the newest spec too.
    """

    def __init__(self, serving: Serving) -> None:
        newest, least = serving.spec.roles, serving.spec.gang_policy.min_role_replicas
        self.wanted: dict[str, dict[str, int]] = {}
        self.gang: dict[str, dict[str, int]] = {}
        for key, revision in serving.revisions.items():
            counts = {role.name: role.replicas for role in (*revision.spec.roles, *newest)}
            self.wanted[key] = {role: counts[role] for role in revision.roles}
            self.gang[key] = {r: min(least.get(r, n), n) for r, n in self.wanted[key].items()}


class Group:
    __slots__ = ("gang", "id", "index", "live", "ready", "revision", "serving", "units")

    def __init__(self, units: list[Unit], counts: Counts) -> None:
        self.units = units
        self.live = [unit for unit in units if unit.live]
        first = (self.live or units)[0]
        self.id, self.index, self.revision = first.group, first.group_index, first.revision
        self.gang = counts.gang[first.revision]
        up = [unit.role for unit in self.live if unit.ready]
        self.serving = can_answer(up)
        # Units beyond the gang that have found no room do not hold a group back.
        self.ready = (
            self.serving
            and all(up.count(role) >= least for role, least in self.gang.items())
            and len(up) == sum(unit.placement is not None for unit in self.live)
        )

    def gang_to_place(self) -> list[Unit]:
        """The waiting units that must be placed together, or not at all."""
        placed = Counter(unit.role for unit in self.live if unit.placement)
        if can_answer(placed):
            return []
        gang = []
        for unit in self.live:
            least = max(self.gang.get(unit.role, 0), unit.role in SPLIT_ROLES)
            if not unit.placement and placed[unit.role] < least:
                placed[unit.role] += 1
                gang.append(unit)
        return gang


def groups_of(serving: Serving, counts: Counts) -> list[Group]:
    by_id: dict[str, list[Unit]] = {}
    for unit in serving.units.values():
        by_id.setdefault(unit.group, []).append(unit)
    return [Group(units, counts) for units in by_id.values()]
