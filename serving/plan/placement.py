"""Places waiting role replicas on nodes, and evicts others for them when GPUs are too few.

A gang is placed whole or not at all. The successors of a rollout go first, then every model's
minimum, then the rest by the strength of their `claims`. Between equals, gangs go before single
replicas beyond a gang, and then the longest wait goes first.

A sleeper takes GPUs of its own if any are free, and otherwise joins the share that is least busy.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from serving.plan.actions import Action, Evict, Join, Place, Verdict, Wait
from serving.plan.capacity import Capacity, Spot
from serving.plan.claims import Claim, Contest, claims_of
from serving.plan.eviction import Evictor, expects_no_node
from serving.plan.lifecycle import vacate
from serving.plan.records import Group, ModelState, RoleReplica, groups_of
from serving.plan.sharing import Share, Shares, Sleeper

# Ray starts actors no faster, and the limit keeps a pass linear in the size of the fleet.
PLACEMENTS_PER_PASS = 32
# Swaps take up to twice as long as the work between them, so a share this busy cannot keep up.
FULL_LOAD = 0.35


class PlacementRequest(NamedTuple):
    """Replicas that must be placed together: a group's gang, or one replica beyond it."""

    model: ModelState
    group: Group
    replicas: list[RoleReplica]
    is_gang: bool


class Placer:
    """Chooses, for one pass, which waiting replicas are placed, and on which nodes."""

    def __init__(
        self, capacity: Capacity, shares: Shares, models: Collection[ModelState], now: float
    ) -> None:
        self._shares = shares
        self._shares_changed = False  # in a way that only the next pass will see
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
        if requests:  # a fleet at rest skips the work
            self._weigh_claims({model.name: groups for model, groups in models})
        requests.sort(key=self._place_in_line)

        yield from self._place_each(request for request in requests if request.replicas[0].claim)
        self._close_held_nodes(except_for={model.name for model, _ in models})
        self._close_reserved_nodes()
        yield from self._place_each(
            request for request in requests if not request.replicas[0].claim
        )
        for request in self._broken_gangs.values():
            yield from self._break_up(request.model, request.group)

    def _weigh_claims(self, groups: dict[str, Sequence[Group]]) -> None:
        """Work out every model's claims. Only those with `groups` may be evicted in this pass."""
        claims = [
            claim
            for model in self._models
            for claim in claims_of(model, groups.get(model.name) or groups_of(model), self._now)
        ]
        self._claims = {replica.id: claim for claim in claims for replica in claim.replicas}
        self._contest = Contest(claims)
        self._evictable = groups.keys()
        evictable = [claim for claim in claims if claim.model.name in groups]
        self._evictor = Evictor(
            self._capacity, self._shares, self._models, evictable, self._contest, self._now
        )

    def _place_in_line(self, request: PlacementRequest) -> tuple[object, ...]:
        replica = request.replicas[0]
        strength: tuple[float, ...] = ()  # a minimum's, which sorts first
        if claim := self._claims.get(replica.id):
            level = self._contest.level(claim)
            strength = not claim.needed, -claim.band, not replica.held, level, not claim.first
            if not claim.needed:  # every idle model's first engine goes before any second
                strength = True, replica.group_index
        return strength, not request.is_gang, replica.created_at

    def _place_each(self, requests: Iterable[PlacementRequest]) -> Iterator[Action]:
        for request in requests:
            if len(self._placed) >= PLACEMENTS_PER_PASS:
                return
            # A gang has sleepers only while a rollout takes `sleep` away.
            if len(request.replicas) == 1 and request.model.sleeps(request.replicas[0]):
                yield from self._place_sleeper(request)
            else:
                yield from self._place_one(request)

    def _place_sleeper(self, request: PlacementRequest) -> Iterator[Action]:
        """Place a sleeper on free GPUs or on a share. If it must wait, try to make way.

        A model's further engines wait for a node, rather than join a share that cannot keep up.
        """
        model, _, (replica,), _ = request
        sleeper = Sleeper(model, replica)
        if self._shares_changed:
            return
        with self._capacity.tentatively():
            has_own = self._capacity.take([model.bundles(replica)], model.spec.network_topology)
        if has_own:
            self._shares_changed = True
            yield from self._place_one(request)
            return
        share = self._best_share(sleeper)
        if share and (self._keeps_up(share, sleeper) or self._has_no_other_hope(sleeper)):
            self._shares.add(share, sleeper)
            self._placed.add(replica.id)
            spot = Spot(share.node, share.placement.devices[0])
            yield Join(model, replica, [spot], share.placement)
        elif not share and (ending := self._end_a_sleeper_for(sleeper)) is not None:
            self._shares_changed = True
            yield from ending
        else:
            yield from self._place_one(request)
            if replica.lacks and not (model.in_use or replica.too_large or replica.no_node_coming):
                yield Verdict(model, replica, no_node_coming=True)  # as none is asked for

    def _best_share(self, sleeper: Sleeper) -> Share | None:
        """Return the share with room whose members are least busy, and then fewest."""
        model, replica = sleeper
        shares = [
            share
            for share in self._shares_for(sleeper)
            if self._shares.has_room(share, model, replica.revision)
        ]
        return min(shares, key=lambda s: (s.load(self._now), len(s.members)), default=None)

    def _shares_for(self, sleeper: Sleeper) -> list[Share]:
        """Return the shares that would give a model a further GPU. A successor may use any."""
        model, replica = sleeper
        shares = self._shares.like(model.bundles(replica))
        if replica.claim:
            return shares
        return [share for share in shares if all(m.model is not model for m in share.staying)]

    def _keeps_up(self, share: Share, sleeper: Sleeper) -> bool:
        model, replica = sleeper
        if replica.claim or not any(r.placement and r.live for r in model.role_replicas):
            return True  # any share will answer sooner than a new node
        return share.load(self._now) + sleeper.load(self._now) / 2 <= FULL_LOAD

    def _has_no_other_hope(self, sleeper: Sleeper) -> bool:
        model, replica = sleeper
        if not expects_no_node(replica, self._now) or replica.held:
            return False
        return not self._evictor.could_evict(model, [replica], self._claims.get(replica.id))

    def _end_a_sleeper_for(self, sleeper: Sleeper) -> list[Action] | None:
        """Return what frees memory for a sleeper that is needed, or None if nothing would."""
        model, replica = sleeper
        claim = self._claims.get(replica.id)
        if not (claim and claim.needed):
            return None
        shares = self._shares_for(sleeper)
        for share in shares:
            leaving = [member for member in share.members if not member.replica.live]
            if leaving and self._shares.has_room(share, model, replica.revision, leaving):
                return []
        victims = []
        for share in shares:
            weaker = [member for member in share.staying if self._may_end(member, claim)]
            if weaker and self._shares.has_room(share, model, replica.revision, weaker):
                victims += weaker
        victim = min(victims, key=lambda member: member.worth(self._now), default=None)
        if not victim or not (victim.has_sibling or expects_no_node(replica, self._now)):
            return None
        return [Evict(*victim, to=model.name, why="memory")]

    def _may_end(self, member: Sleeper, taker: Claim) -> bool:
        claim = self._claims.get(member.replica.id)
        if not claim or member.model.name not in self._evictable:
            return False
        if not (member.replica.holds_gpu or claim.needed):
            return True  # it has no GPU for its band to guard
        return self._contest.why_beats(taker, claim) is not None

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
            claim = self._claims.get(replicas[0].id)
            # A successor competes only once what its predecessor freed has proved too little.
            essential = not claim or claim.first
            if not replicas[0].claim or (essential and not model.is_freeing(self._now)):
                yield from self._evictor.make_way(model, replicas, domain, claim)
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
