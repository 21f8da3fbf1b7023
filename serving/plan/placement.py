"""Gives waiting units their nodes: a gang whole or not at all.

Successors go first, then every model's minimum, then the rest. Among each, gangs go before units
beyond a gang, and then the longest wait goes first.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from serving.plan.actions import Action, Drain, Hold, Place, Wait
from serving.plan.capacity import Capacity, Packing, lacking
from serving.plan.lifecycle import vacate
from serving.plan.records import Group, ModelState, RoleReplica

# MERGED competing:
# MERGED Too few GPUs: every model gets its minimum before any gets more, and the longest wait wins.
# MERGED
# MERGED A model of fixed size is all minimum. An autoscaled one in use has a minimum of at least
# one.


# A node that the autoscaler has not brought by now may never come: clouds run out of GPUs.
NODE_PATIENCE = 300.0
# Each looks at every node for each replica that could go, so this keeps a pass quick.
SEARCHES_PER_PASS = 4


class Holder(NamedTuple):
    serving: ModelState
    units: Sequence[RoleReplica]

    @property
    def nodes(self) -> set[str]:
        return {node for unit in self.units if unit.placement for node in unit.placement.nodes}


def _gpus(holder: Holder) -> float:
    return sum(bundle.gpus for unit in holder.units for bundle in holder.serving.bundles(unit))


def beyond_minimum(serving: ModelState, groups: Iterable[Group]) -> Iterator[list[RoleReplica]]:
    """Whole groups, and single units of the others. What is placed or serving is the minimum."""
    if not serving.scaled:
        return
    ranked = sorted(
        (group for group in groups if group.live),
        key=lambda g: (not g.serving, not any(unit.placement for unit in g.live), g.index),
    )
    slots = list(dict.fromkeys(group.index for group in ranked))
    kept = set(slots[: max(serving.spec.range.least, serving.in_use)])
    for group in ranked:
        if group.index in kept:
            yield from ([unit] for unit in _extra_units(serving, group))
        else:
            yield group.live


def _extra_units(serving: ModelState, group: Group) -> Iterator[RoleReplica]:
    for role in serving.spec.roles:
        if role.autoscaling:
            units = [unit for unit in group.live if unit.role == role.name]
            units.sort(key=lambda unit: (not unit.ready, not unit.placement, unit.index))
            slots = list(dict.fromkeys(unit.index for unit in units))
            least = max(role.range.least, serving.in_use)
            extra = set(slots[max(least, group.size.gang.get(role.name, 0) * bool(least)) :])
            yield from (unit for unit in units if unit.index in extra)


class Contest:
    """Lasts one pass. It is told of those that found no room, the most deserving first."""

    def __init__(
        self, capacity: Capacity, servings: Collection[ModelState], spare: list[Holder], now: float
    ) -> None:
        self._capacity, self._servings, self._now = capacity, servings, now
        self._spare = [holder for holder in spare if holder.nodes]
        self._searches = 0

    def make_way(
        self, serving: ModelState, units: list[RoleReplica], domain: str | None, entitled: bool
    ) -> Iterator[Action]:
        """Holds the nodes where it will fit, and if it is entitled, drains what is in its way."""
        nodes, victims = units[0].held, list[Holder]()
        coming_free = any(holder.nodes.intersection(nodes) for holder in self._leaving)
        if not (coming_free or self._counts_lag):
            may_evict = entitled and self._out_of_patience(units[0])
            nodes, victims = self._search(serving, units, domain, may_evict)
        self._capacity.close(nodes)
        yield from (Hold(serving, unit, nodes) for unit in units if unit.held != nodes)
        for victim in victims:
            self._spare.remove(victim)
            yield from (
                Drain(victim.serving, unit, "removed", serving.name) for unit in victim.units
            )

    def _search(
        self, serving: ModelState, units: list[RoleReplica], domain: str | None, may_evict: bool
    ) -> tuple[list[str], list[Holder]]:
        others = [h for h in self._spare if h.serving is not serving] if may_evict else []
        if not (others or self._leaving) or self._searches >= SEARCHES_PER_PASS:
            return [], []
        if _gpus(Holder(serving, units)) > self._most_gpus(serving, may_evict) + 1e-6:
            return [], []  # or a few that can never fit would use up every search
        self._searches += 1
        others.sort(key=self._cost)
        shapes, victims = [serving.bundles(unit) for unit in units], list[Holder]()

        def take() -> Packing | None:
            return self._capacity.take(shapes, serving.spec.network_topology, domain)

        with self._capacity.supposing():
            for holder in self._leaving:
                self._capacity.free(*holder)
            while (packing := take()) is None and len(victims) < len(others):
                victims.append(others[len(victims)])
                self._capacity.free(*victims[-1])
        nodes = {spot.node for spots in packing or () for spot in spots}
        return sorted(nodes), [victim for victim in victims if victim.nodes & nodes]

    def _most_gpus(self, serving: ModelState, may_evict: bool) -> float:
        free = sum(max(room.gpus, 0) for room in self._capacity.rooms()) + self._leaving_gpus
        others = (gpus for name, gpus in self._spare_gpus.items() if name != serving.name)
        return free + (sum(others) if may_evict else 0)

    def _cost(self, holder: Holder) -> tuple[float, list[str], bool]:
        """Node by node, the emptiest first, so that what is freed comes in one piece."""
        free = sum(room.gpus for room in self._capacity.rooms(holder.nodes))
        return -free, sorted(holder.nodes), any(unit.ready for unit in holder.units)

    def _out_of_patience(self, unit: RoleReplica) -> bool:
        return unit.no_node_coming or self._now - unit.created_at > NODE_PATIENCE

    @cached_property
    def _leaving(self) -> list[Holder]:
        units = ((s, unit) for s in self._servings for unit in s.units.values())
        return [Holder(s, [unit]) for s, unit in units if unit.placement and not unit.live]

    @cached_property
    def _leaving_gpus(self) -> float:
        return sum(map(_gpus, self._leaving))

    @cached_property
    def _spare_gpus(self) -> dict[str, float]:
        gpus = defaultdict[str, float](float)
        for holder in self._spare:
            gpus[holder.serving.name] += _gpus(holder)
        return gpus

    @cached_property
    def _counts_lag(self) -> bool:
        return any(serving.has_just_released(self._now) for serving in self._servings)


# Ray starts actors no faster, and it keeps a pass linear in the size of the fleet.
PLACEMENTS_PER_PASS = 32


class PlacementRequest(NamedTuple):
    serving: ModelState
    group: Group
    units: list[RoleReplica]
    is_gang: bool


class Placer:
    """Lasts one pass."""

    def __init__(self, capacity: Capacity, servings: Collection[ModelState], now: float) -> None:
        self._capacity, self._servings, self._now = capacity, servings, now
        self._placed: set[str] = set()
        self._refusals: dict[object, tuple[str, bool]] = {}  # it will not fit later either
        self._half_placed: dict[str, PlacementRequest] = {}  # each model's youngest

    def place(self, models: Sequence[tuple[ModelState, Sequence[Group]]]) -> Iterator[Action]:
        requests = [r for s, groups in models for group in groups for r in requests_of(s, group)]
        asking = models if requests else ()
        spare = [Holder(s, units) for s, groups in asking for units in beyond_minimum(s, groups)]
        self._spare = {unit.id for holder in spare for unit in holder.units}
        self._contest = Contest(self._capacity, self._servings, spare, self._now)
        requests.sort(key=lambda r: (not self._is_due(r), not r.is_gang, r.units[0].created_at))
        yield from self._serve(request for request in requests if request.units[0].claim)
        self._keep_holds({serving.name for serving, _ in models})
        for serving in self._servings:
            self._hold_claims(serving)
        yield from self._serve(request for request in requests if not request.units[0].claim)
        for request in self._half_placed.values():
            yield from self._break_up(request.serving, request.group)

    def _is_due(self, request: PlacementRequest) -> bool:
        return request.units[0].id not in self._spare

    def _serve(self, requests: Iterable[PlacementRequest]) -> Iterator[Action]:
        for request in requests:
            if len(self._placed) >= PLACEMENTS_PER_PASS:
                return
            yield from self._try(request)

    def _try(self, request: PlacementRequest) -> Iterator[Action]:
        serving, group, units, is_gang = request
        capacity, topology = self._capacity, serving.spec.network_topology
        domain = capacity.domain_of(group.live, topology)
        key = (serving.name, domain, *[(unit.revision, unit.role) for unit in units])
        if key not in self._refusals:
            shapes = [serving.bundles(unit) for unit in units]
            avoid = {node for unit in units for node in unit.refused_on}
            if packing := capacity.take(shapes, topology, domain, avoid):
                self._placed.update(unit.id for unit in units)
                yield from (Place(serving, *pair) for pair in zip(units, packing, strict=True))
                return
            too_large = not capacity.could_hold(shapes, topology)
            self._refusals[key] = lacking(capacity, shapes, topology), too_large
            due = self._is_due(request)
            # A successor competes only once the room that it was left has proved too little.
            if not units[0].claim or (due and not serving.is_freeing(self._now)):
                yield from self._contest.make_way(serving, units, domain, due)
        refusal = self._refusals[key]
        yield from (Wait(serving, u, *refusal) for u in units if (u.lacks, u.too_large) != refusal)
        if is_gang and any(unit.placement for unit in group.live):
            self._half_placed[serving.name] = request

    def _keep_holds(self, asking: Container[str]) -> None:
        """A model that has a more urgent step to take in this pass keeps its turn."""
        for serving in self._servings:
            if serving.name not in asking:
                self._capacity.close(node for unit in serving.units.values() for node in unit.held)

    def _hold_claims(self, serving: ModelState) -> None:
        """Room comes free bit by bit, and nothing else may take the first bits."""
        waiting = (unit for unit in serving.units.values() if unit.claim and not unit.placement)
        claims = [unit.claim for unit in waiting if unit.claim and unit.id not in self._placed]
        if claims and serving.is_freeing(self._now):
            self._capacity.close(node for claim in claims for node in claim.nodes)

    def _break_up(self, serving: ModelState, group: Group) -> Iterator[Action]:
        """What is left of it cannot answer, and may hold just what another broken group needs."""
        if not serving.is_freeing(self._now):
            yield from (vacate(serving, u) for u in group.live if u.placement and not u.leaving)


def requests_of(serving: ModelState, group: Group) -> list[PlacementRequest]:
    waiting = [unit for unit in group.live if not unit.placement]
    if not waiting:
        return []
    gang = [] if group.established else group.unplaced_gang()
    return [
        PlacementRequest(serving, group, units, bool(gang))
        for units in ([gang] if gang else ([unit] for unit in waiting))
        if not any(map(serving.awaits_predecessor, units))
    ]
