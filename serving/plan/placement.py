"""Places waiting role replicas on nodes, and evicts others for them when GPUs are too few.

A gang is placed whole or not at all. The successors of a rollout go first, then every model's
minimum, then the rest. Within each of these, gangs go before single replicas beyond a gang, and
then the longest wait goes first.

A model of fixed size is all minimum. An autoscaled model's minimum is its `minReplicas`, and at
least one while it is in use. Only what is beyond a minimum can be evicted.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from serving.plan.actions import Action, Evict, Hold, Place, Wait
from serving.plan.capacity import EPSILON, Capacity
from serving.plan.lifecycle import vacate
from serving.plan.records import Group, ModelState, RoleReplica

# Ray starts actors no faster, and the limit keeps a pass linear in the size of the fleet.
PLACEMENTS_PER_PASS = 32
# A search for victims looks at every node for each replica that could go, so a pass makes few.
SEARCHES_PER_PASS = 4
# A node that the autoscaler has not brought by now may never come: clouds run out of GPUs.
NODE_PATIENCE = 300.0


class PlacementRequest(NamedTuple):
    """Replicas that must be placed together: a group's gang, or one replica beyond it."""

    model: ModelState
    group: Group
    replicas: list[RoleReplica]
    is_gang: bool


class Occupant(NamedTuple):
    """Replicas of one model that would give up their resources together."""

    model: ModelState
    replicas: Sequence[RoleReplica]

    @property
    def nodes(self) -> set[str]:
        return {node for r in self.replicas if r.placement for node in r.placement.nodes}

    @property
    def gpus(self) -> float:
        return sum(bundle.gpus for r in self.replicas for bundle in self.model.bundles(r))


class Placer:
    """Chooses, for one pass, which waiting replicas are placed, and on which nodes."""

    def __init__(self, capacity: Capacity, models: Collection[ModelState], now: float) -> None:
        self._capacity = capacity
        self._models = models
        self._now = now
        self._placed: set[str] = set()  # replica ids
        # What did not fit will not fit later in the pass either: the message, and `too_large`.
        self._shortages: dict[object, tuple[str, bool]] = {}
        self._broken_gangs: dict[str, PlacementRequest] = {}  # the last of each model, by its name

    def place(self, models: Sequence[tuple[ModelState, Sequence[Group]]]) -> Iterator[Action]:
        """Yield the actions that place these models' waiting replicas, or say why they wait."""
        requests = [
            request
            for model, groups in models
            for group in groups
            for request in requests_of(model, group)
        ]
        evictable = [
            Occupant(model, replicas)
            for model, groups in (models if requests else ())  # a fleet at rest skips the work
            for replicas in beyond_minimum(model, groups)
        ]
        self._beyond_minimum = {r.id for occupant in evictable for r in occupant.replicas}
        self._evictor = Evictor(self._capacity, self._models, evictable, self._now)
        requests.sort(key=self._place_in_line)

        yield from self._place_each(request for request in requests if request.replicas[0].claim)
        self._close_held_nodes(except_for={model.name for model, _ in models})
        self._close_reserved_nodes()
        yield from self._place_each(
            request for request in requests if not request.replicas[0].claim
        )
        for request in self._broken_gangs.values():
            yield from self._break_up(request.model, request.group)

    def _place_in_line(self, request: PlacementRequest) -> tuple[bool, bool, float]:
        return (
            not self._is_within_minimum(request),
            not request.is_gang,
            request.replicas[0].created_at,
        )

    def _is_within_minimum(self, request: PlacementRequest) -> bool:
        return request.replicas[0].id not in self._beyond_minimum

    def _place_each(self, requests: Iterable[PlacementRequest]) -> Iterator[Action]:
        for request in requests:
            if len(self._placed) >= PLACEMENTS_PER_PASS:
                return
            yield from self._place_one(request)

    def _place_one(self, request: PlacementRequest) -> Iterator[Action]:
        """Place a request's replicas if they fit. If not, record why, and try to make way."""
        model, group, replicas, is_gang = request
        capacity = self._capacity
        topology = model.spec.network_topology
        domain = capacity.domain_of(group.live, topology)
        kind = (model.name, domain, *[(replica.revision, replica.role) for replica in replicas])
        if kind not in self._shortages:
            shapes = [model.bundles(replica) for replica in replicas]
            avoid = {node for replica in replicas for node in replica.refused_on}
            if packing := capacity.take(shapes, topology, domain, avoid):
                for replica, spots in zip(replicas, packing, strict=True):
                    self._placed.add(replica.id)
                    yield Place(model, replica, spots)
                return
            too_large = not capacity.fits_when_empty(shapes, topology)
            self._shortages[kind] = capacity.describe_shortage(shapes, topology), too_large
            within_minimum = self._is_within_minimum(request)
            # A successor competes only once what its predecessor freed has proved too little.
            if not replicas[0].claim or (within_minimum and not model.is_freeing(self._now)):
                yield from self._evictor.make_way(model, replicas, domain, within_minimum)
        shortage = self._shortages[kind]
        for replica in replicas:
            if (replica.lacks, replica.too_large) != shortage:
                yield Wait(model, replica, *shortage)
        if is_gang and any(replica.placement for replica in group.live):
            self._broken_gangs[model.name] = request

    def _close_held_nodes(self, except_for: Container[str]) -> None:
        """Keep the nodes held for the models that take a more urgent step in this pass."""
        for model in self._models:
            if model.name not in except_for:
                self._capacity.close(node for r in model.role_replicas for node in r.held)

    def _close_reserved_nodes(self) -> None:
        """Keep the nodes reserved for waiting successors.

        Their resources come free bit by bit, and nothing else may take the first bits.
        """
        for model in self._models:
            reservations = [
                replica.claim
                for replica in model.role_replicas
                if replica.claim and not replica.placement and replica.id not in self._placed
            ]
            if reservations and model.is_freeing(self._now):
                self._capacity.close(node for each in reservations for node in each.nodes)

    def _break_up(self, model: ModelState, group: Group) -> Iterator[Action]:
        """Give up the nodes of a group whose gang cannot be completed.

        The rest of the group cannot serve, and another incomplete group may need its nodes.
        """
        if not model.is_freeing(self._now):
            yield from (vacate(model, r) for r in group.live if r.placement and not r.leaving)


class Evictor:
    """Makes way, during one pass, for the replicas that did not fit.

    It must be asked about the most deserving first, as each may close nodes to those that follow.
    """

    def __init__(
        self,
        capacity: Capacity,
        models: Collection[ModelState],
        evictable: list[Occupant],
        now: float,
    ) -> None:
        self._capacity = capacity
        self._models = models
        self._evictable = [occupant for occupant in evictable if occupant.nodes]
        self._now = now
        self._searches = 0

    def make_way(
        self,
        model: ModelState,
        replicas: list[RoleReplica],
        domain: str | None,
        within_minimum: bool,
    ) -> Iterator[Action]:
        """Hold the nodes where the replicas will fit once others have left.

        If they are part of their model's minimum, and no new node is to be expected, also drain
        other models' replicas that are in the way.
        """
        nodes = replicas[0].held
        victims: list[Occupant] = []
        coming_free = any(occupant.nodes.intersection(nodes) for occupant in self._leaving)
        if not (coming_free or self._ray_count_lags):
            may_evict = within_minimum and self._expects_no_node(replicas[0])
            nodes, victims = self._search(model, replicas, domain, may_evict)
        self._capacity.close(nodes)
        yield from (Hold(model, replica, nodes) for replica in replicas if replica.held != nodes)
        for victim in victims:
            self._evictable.remove(victim)
            for replica in victim.replicas:
                yield Evict(victim.model, replica, to=model.name, why="minimum")

    def _search(
        self, model: ModelState, replicas: list[RoleReplica], domain: str | None, may_evict: bool
    ) -> tuple[list[str], list[Occupant]]:
        """Return the nodes where the replicas will fit, and who must be evicted from them."""
        candidates = [o for o in self._evictable if o.model is not model] if may_evict else []
        if not (candidates or self._leaving) or self._searches >= SEARCHES_PER_PASS:
            return [], []
        if Occupant(model, replicas).gpus > self._obtainable_gpus(model, may_evict) + EPSILON:
            return [], []  # or a few that can never fit would use up every search
        self._searches += 1
        candidates.sort(key=self._eviction_order)
        capacity = self._capacity
        shapes = [model.bundles(replica) for replica in replicas]
        topology = model.spec.network_topology
        victims = []
        with capacity.tentatively():
            for occupant in self._leaving:
                capacity.free(occupant.model, occupant.replicas)
            packing = capacity.take(shapes, topology, domain)
            for candidate in candidates:
                if packing is not None:
                    break
                victims.append(candidate)
                capacity.free(candidate.model, candidate.replicas)
                packing = capacity.take(shapes, topology, domain)
        nodes = {spot.node for spots in packing or () for spot in spots}
        return sorted(nodes), [victim for victim in victims if victim.nodes & nodes]

    def _obtainable_gpus(self, model: ModelState, may_evict: bool) -> float:
        """Return the most GPUs that a model could get: free, coming free, or by eviction."""
        gpus = sum(max(free.gpus, 0) for free in self._capacity.resources()) + self._leaving_gpus
        if may_evict:
            gpus += sum(count for name, count in self._evictable_gpus.items() if name != model.name)
        return gpus

    def _eviction_order(self, occupant: Occupant) -> tuple[float, list[str], bool]:
        """Return a sort key that clears the emptiest node first, to free GPUs in one piece."""
        free_gpus = sum(free.gpus for free in self._capacity.resources(occupant.nodes))
        return -free_gpus, sorted(occupant.nodes), any(r.ready for r in occupant.replicas)

    def _expects_no_node(self, replica: RoleReplica) -> bool:
        return replica.no_node_coming or self._now - replica.created_at > NODE_PATIENCE

    @cached_property
    def _leaving(self) -> list[Occupant]:
        """The replicas that are already on their way out, and will free their resources."""
        return [
            Occupant(model, [replica])
            for model in self._models
            for replica in model.role_replicas
            if replica.placement and not replica.live
        ]

    @cached_property
    def _leaving_gpus(self) -> float:
        return sum(occupant.gpus for occupant in self._leaving)

    @cached_property
    def _evictable_gpus(self) -> dict[str, float]:
        """The GPUs that each model has beyond its minimum, by the model's name."""
        gpus = defaultdict[str, float](float)
        for occupant in self._evictable:
            gpus[occupant.model.name] += occupant.gpus
        return gpus

    @cached_property
    def _ray_count_lags(self) -> bool:
        return any(model.has_just_released(self._now) for model in self._models)


def requests_of(model: ModelState, group: Group) -> list[PlacementRequest]:
    """Return what a group needs placed: the rest of its gang, or else each waiting replica."""
    waiting = [replica for replica in group.live if not replica.placement]
    if not waiting:
        return []
    gang = [] if group.established else group.unplaced_gang()
    batches = [gang] if gang else [[replica] for replica in waiting]
    return [
        PlacementRequest(model, group, replicas, bool(gang))
        for replicas in batches
        if not any(map(model.awaits_predecessor, replicas))
    ]


def beyond_minimum(model: ModelState, groups: Iterable[Group]) -> Iterator[list[RoleReplica]]:
    """Yield what a model has beyond its minimum: whole groups, and single replicas of the others.

    Those that are serving or placed are the first to count as the minimum.
    """
    if not model.scaled:
        return
    ranked = sorted(
        (group for group in groups if group.live),
        key=lambda g: (not g.available, not any(r.placement for r in g.live), g.index),
    )
    indices = list(dict.fromkeys(group.index for group in ranked))
    minimum = set(indices[: _minimum(model, model.spec.replica_range.least)])
    for group in ranked:
        if group.index in minimum:
            yield from ([replica] for replica in _beyond_role_minimums(model, group))
        else:
            yield group.live


def _beyond_role_minimums(model: ModelState, group: Group) -> Iterator[RoleReplica]:
    for role in model.spec.roles:
        if role.autoscaling:
            replicas = [replica for replica in group.live if replica.role == role.name]
            replicas.sort(key=lambda r: (not r.ready, not r.placement, r.index))
            indices = list(dict.fromkeys(replica.index for replica in replicas))
            minimum = _minimum(model, role.replica_range.least)
            if minimum:
                minimum = max(minimum, group.size.gang.get(role.name, 0))
            beyond = set(indices[minimum:])
            yield from (replica for replica in replicas if replica.index in beyond)


def _minimum(model: ModelState, min_replicas: int) -> int:
    return max(min_replicas, 1) if model.in_use else min_replicas
