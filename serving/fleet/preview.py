"""What applying a config would do to the engines."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from serving.config.root import Config
from serving.fleet.state import FleetState
from serving.plan.capacity import Capacity, Shape
from serving.plan.groups import groups_of, size_of
from serving.plan.lacking import lacking
from serving.plan.records import ModelState, Node, RoleReplica
from serving.plan.scaling import surplus
from serving.plan.shaping import Shaper

NO_LAUNCH: Mapping[str, list[str]] = {"restarts": [], "unplaceable": []}


def preview(state: FleetState, new: Config, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    # Configuring touches no unit, so those can be shared.
    copies = {name: replace(s, revisions=dict(s.revisions)) for name, s in state.servings.items()}
    after = replace(state, servings=copies)
    after.configure({}, new, now=0)
    fates = [_Fate(serving) for serving in after.servings.values()]
    capacity = Capacity(nodes.values(), after.servings.values())
    for fate in fates:
        capacity.free(fate.serving, fate.going())
    return {
        "restarts": [name for fate in fates for name in fate.restarts()],
        "unplaceable": [lack for fate in fates for lack in fate.unplaceable(capacity)],
    }


class _Fate:
    """What would become of one model's units."""

    def __init__(self, serving: ModelState) -> None:
        self.serving = serving
        self._groups = groups_of(serving)
        shaper = Shaper(serving, self._groups, now=0)
        rows = shaper.rows()
        self._removed = {unit.id for row in rows for m in surplus(row) for unit in m.units}
        self._removed |= {unit.id for _, unit in shaper.dropped()}
        self._outdated = {unit.id for row in rows for m in row.outdated() for unit in m.units}

    def restarts(self) -> Iterator[str]:
        for unit in self.serving.units.values():
            if unit.id in self._outdated and unit.id not in self._removed and unit.placement:
                yield from (self.serving.name_of(unit, replica) for replica in unit.replicas)

    def going(self) -> list[RoleReplica]:
        return [unit for unit in self.serving.units.values() if not self._stays(unit)]

    def unplaceable(self, capacity: Capacity) -> Iterator[str]:
        """Packs what is missing from the end state around what stays."""
        serving, topology = self.serving, self.serving.spec.network_topology
        lacks = []
        for staying, shapes in self._missing():
            domain = capacity.domain_of(staying, topology)
            if shapes and capacity.take(shapes, topology, domain) is None:
                lacks.append(lacking(capacity, shapes, topology))
        for lack, groups in Counter(lacks).items():
            yield f"{serving.name}: {groups} of {serving.wanted} groups; each {lack}"

    def _missing(self) -> Iterator[tuple[list[RoleReplica], list[Shape]]]:
        """For each group of the end state, the units that it has and the shapes that it lacks."""
        kept = {}
        for group in self._groups:
            if staying := [unit for unit in group.live if self._stays(unit)]:
                kept[group.index] = group.revision, staying
        new: list[tuple[str, list[RoleReplica]]] = [(self.serving.aim, [])]
        for revision, staying in [*kept.values(), *new * (self.serving.wanted - len(kept))]:
            wanted = Counter(size_of(self.serving, revision).wanted)
            roles = wanted - Counter(unit.role for unit in staying)
            bundles = self.serving.revisions[revision].bundles
            yield staying, [bundles[role] for role in roles.elements()]

    def _stays(self, unit: RoleReplica) -> bool:
        going = unit.id in self._removed or unit.id in self._outdated
        return unit.live and unit.placement is not None and not going
