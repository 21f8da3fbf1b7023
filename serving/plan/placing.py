"""Gives waiting units their nodes: a gang whole or not at all.

Successors go first, then every model's minimum, then the rest. Among each, gangs go before units
beyond a gang, and then the longest wait goes first.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from serving.plan.actions import Action, Place, Wait
from serving.plan.capacity import Capacity
from serving.plan.competing import Contest, Holder, beyond_minimum
from serving.plan.groups import Group
from serving.plan.lacking import lacking
from serving.plan.records import ModelState, RoleReplica
from serving.plan.recovery import vacate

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
