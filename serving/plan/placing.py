"""Gives waiting units their nodes: a gang whole or not at all.

Successors go first, then gangs, then units beyond a gang; and among each, the longest wait.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from serving.plan.actions import Action, Place, Wait
from serving.plan.capacity import Capacity
from serving.plan.groups import Group
from serving.plan.lacking import lacking
from serving.plan.records import Serving, Unit
from serving.plan.recovery import vacate

# Ray starts actors no faster, and it keeps a pass linear in the size of the fleet.
PLACEMENTS_PER_PASS = 32


class _Request(NamedTuple):
    serving: Serving
    group: Group
    units: list[Unit]
    is_gang: bool


class Placer:
    """Lasts one pass."""

    def __init__(self, capacity: Capacity, now: float) -> None:
        self._capacity, self._now = capacity, now
        self._placed: set[str] = set()
        self._refusals: dict[object, str] = {}  # what did not fit once will not fit later either
        self._half_placed: dict[str, _Request] = {}  # each model's youngest

    def place(
        self, groups: Iterable[tuple[Serving, Group]], servings: Iterable[Serving]
    ) -> Iterator[Action]:
        requests = [request for serving, group in groups for request in _requests(serving, group)]
        requests.sort(key=lambda request: (not request.is_gang, request.units[0].created_at))
        yield from self._serve(request for request in requests if request.units[0].claim)
        for serving in servings:
            self._hold_claims(serving)
        yield from self._serve(request for request in requests if not request.units[0].claim)
        for request in self._half_placed.values():
            yield from self._break_up(request.serving, request.group)

    def _serve(self, requests: Iterable[_Request]) -> Iterator[Action]:
        for request in requests:
            if len(self._placed) >= PLACEMENTS_PER_PASS:
                return
            yield from self._try(request)

    def _try(self, request: _Request) -> Iterator[Action]:
        serving, group, units, is_gang = request
        topology = serving.spec.network_topology
        domain = self._capacity.domain_of(group.live, topology)
        key = (serving.name, domain, *[(unit.revision, unit.role) for unit in units])
        if key not in self._refusals:
            shapes = [serving.bundles(unit) for unit in units]
            avoid = {node for unit in units for node in unit.refused_on}
            if packing := self._capacity.take(shapes, topology, domain, avoid):
                self._placed.update(unit.id for unit in units)
                yield from (Place(serving, *pair) for pair in zip(units, packing, strict=True))
                return
            self._refusals[key] = lacking(self._capacity, shapes, topology)
        lacks = self._refusals[key]
        yield from (Wait(serving, unit, lacks) for unit in units if unit.lacks != lacks)
        if is_gang and any(unit.placement for unit in group.live):
            self._half_placed[serving.name] = request

    def _hold_claims(self, serving: Serving) -> None:
        """Room comes free bit by bit, and nothing else may take the first bits."""
        waiting = (unit for unit in serving.units.values() if unit.claim and not unit.placement)
        claims = [unit.claim for unit in waiting if unit.claim and unit.id not in self._placed]
        if claims and serving.is_freeing(self._now):
            self._capacity.close(node for claim in claims for node in claim.nodes)

    def _break_up(self, serving: Serving, group: Group) -> Iterator[Action]:
        """What is left of it cannot answer, and may hold just what another broken group needs."""
        if not serving.is_freeing(self._now):
            yield from (vacate(serving, u) for u in group.live if u.placement and not u.leaving)


def _requests(serving: Serving, group: Group) -> list[_Request]:
    waiting = [unit for unit in group.live if not unit.placement]
    if not waiting:
        return []
    gang = [] if group.established else group.unplaced_gang()
    return [
        _Request(serving, group, units, bool(gang))
        for units in ([gang] if gang else ([unit] for unit in waiting))
        if not any(map(serving.awaits_predecessor, units))
    ]
