"""Makes way for the replicas that do not fit, by holding nodes and evicting weaker claims."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from serving.plan.actions import Action, Evict, Hold
from serving.plan.capacity import EPSILON, Capacity
from serving.plan.claims import NO_BAND, Claim, Contest, gpus_of
from serving.plan.records import HandoverReason, ModelState, RoleReplica
from serving.plan.sharing import Share, Shares

# A search for victims looks at every node for each replica that could go, so a pass makes few.
SEARCHES_PER_PASS = 4
# A node that the autoscaler has not brought by now may never come: clouds run out of GPUs.
NODE_PATIENCE = 300.0


class Occupant(NamedTuple):
    """The claims that must all go to free some GPUs: a single one, or those of a whole share."""

    claims: list[Claim]
    nodes: set[str]
    gpus: float
    share: Share | None


def expects_no_node(replica: RoleReplica, now: float) -> bool:
    return replica.no_node_coming or now - replica.created_at > NODE_PATIENCE


class Evictor:
    """Makes way, during one pass, for the replicas that did not fit.

    It must be asked about the most deserving first, as each may close nodes to those that follow.
    """

    def __init__(
        self,
        capacity: Capacity,
        shares: Shares,
        models: Collection[ModelState],
        evictable: list[Claim],
        contest: Contest,
        now: float,
    ) -> None:
        self._capacity = capacity
        self._shares = shares
        self._models = models
        self._evictable = evictable
        self._contest = contest
        self._now = now
        self._searches = 0

    def make_way(
        self,
        model: ModelState,
        replicas: list[RoleReplica],
        domain: str | None,
        claim: Claim | None,
    ) -> Iterator[Action]:
        """Hold the nodes where the replicas will fit once others have left, and evict for them.

        With no claim, they are part of their model's minimum.
        """
        nodes = replicas[0].held
        victims: list[Occupant] = []
        coming_free = any(_nodes_of([replica]).intersection(nodes) for _, replica in self._leaving)
        if not (coming_free or self._ray_count_lags):
            nodes, victims = self._search(model, replicas, domain, claim)
        self._capacity.close(nodes)
        yield from (Hold(model, replica, nodes) for replica in replicas if replica.held != nodes)
        losers = [
            (loser, self._contest.why_beats(claim, loser)) for v in victims for loser in v.claims
        ]
        for victim in victims:
            self._occupants.remove(victim)
        for loser, why in losers:
            assert why
            self._contest.give_up(loser)
            yield from (Evict(loser.model, r, to=model.name, why=why) for r in loser.replicas)

    def could_evict(
        self, model: ModelState, replicas: list[RoleReplica], claim: Claim | None
    ) -> bool:
        """Return whether evictions would make room for these replicas."""
        capacity = self._capacity
        shapes = [model.bundles(replica) for replica in replicas]
        with capacity.tentatively():
            for occupant in self._candidates(model, replicas, claim):
                self._free(occupant)
            return capacity.take(shapes, model.spec.network_topology) is not None

    def _candidates(
        self, model: ModelState, replicas: list[RoleReplica], claim: Claim | None
    ) -> list[Occupant]:
        """Return the occupants that could be evicted for these replicas.

        While a new node may come, only sheddable work is evicted, for work that is not.
        """
        if claim and not claim.needed:
            return []
        no_node = expects_no_node(replicas[0], self._now)
        urgent = not claim or claim.band >= 0
        joinable = model.bundles(replicas[0]) if model.sleeps(replicas[0]) else None

        def loses(holder: Claim) -> bool:
            sheddable = holder.band != NO_BAND and holder.guard < 0
            if holder.model is model or not (no_node or (urgent and sheddable)):
                return False
            return self._why_loses(holder, claim) is not None

        return [
            occupant
            for occupant in self._occupants
            if not (occupant.share and occupant.share.bundles == joinable)
            and all(map(loses, occupant.claims))
        ]

    def _why_loses(self, holder: Claim, taker: Claim | None) -> HandoverReason | None:
        """Return why a holder loses, if it does. A pause in its work does not end a sleeper."""
        sleeps = holder.model.sleeps(holder.replicas[0])
        if sleeps and taker and not taker.first and holder.guard >= taker.band:
            return None
        return self._contest.why_beats(taker, holder)

    def _search(
        self,
        model: ModelState,
        replicas: list[RoleReplica],
        domain: str | None,
        claim: Claim | None,
    ) -> tuple[list[str], list[Occupant]]:
        """Return the nodes where the replicas will fit, and who must be evicted from them."""
        if self._searches >= SEARCHES_PER_PASS:
            return [], []
        candidates = self._candidates(model, replicas, claim)
        if not (candidates or self._leaving):
            return [], []
        if gpus_of(model, replicas) > self._obtainable_gpus(candidates) + EPSILON:
            return [], []  # or a few that can never fit would use up every search
        self._searches += 1
        capacity = self._capacity
        candidates.sort(key=self._eviction_order)
        shapes = [model.bundles(replica) for replica in replicas]
        topology = model.spec.network_topology
        victims = []
        with capacity.tentatively():
            for owner, replica in self._leaving:
                capacity.free(owner, [replica])
            packing = capacity.take(shapes, topology, domain)
            for candidate in candidates:
                if packing is not None:
                    break
                victims.append(candidate)
                self._free(candidate)
                packing = capacity.take(shapes, topology, domain)
        nodes = {spot.node for spots in packing or () for spot in spots}
        return sorted(nodes), [victim for victim in victims if victim.nodes & nodes]

    def _free(self, occupant: Occupant) -> None:
        for claim in occupant.claims:
            self._capacity.free(claim.model, claim.replicas)
        for model, replica in occupant.share.members if occupant.share else ():
            self._capacity.free(model, [replica])

    def _obtainable_gpus(self, candidates: list[Occupant]) -> float:
        """Return the most GPUs that could be had: free, coming free, or by eviction."""
        free = sum(max(free.gpus, 0) for free in self._capacity.resources())
        leaving = sum(gpus_of(model, [replica]) for model, replica in self._leaving)
        return free + leaving + sum(occupant.gpus for occupant in candidates)

    def _eviction_order(self, occupant: Occupant) -> tuple[object, ...]:
        """Return a sort key that takes the weakest claim first.

        Of idle models, that is the one least likely to be used next. Between equals it clears the
        emptiest node first, to free GPUs in one piece.
        """
        claims = occupant.claims
        strength = max((c.band, c.needed, c.first, -self._contest.level(c)) for c in claims)
        idle = (claim.model for claim in claims if not claim.model.in_use)
        free_gpus = sum(free.gpus for free in self._capacity.resources(occupant.nodes))
        return (
            strength[:3],
            sum(model.usage.activity(self._now) for model in idle),
            strength[3] if strength[1] else 0,
            -free_gpus,
            sorted(occupant.nodes),
            any(replica.ready for claim in claims for replica in claim.replicas),
        )

    @cached_property
    def _occupants(self) -> list[Occupant]:
        occupants = []
        by_share = defaultdict(list)
        for claim in self._evictable:
            if share := self._shares.of(claim.replicas[0]):
                by_share[share].append(claim)
            elif nodes := _nodes_of(claim.replicas):
                occupants.append(Occupant([claim], nodes, claim.gpus, None))
        for share, claims in by_share.items():
            if len(claims) == len(share.staying):
                occupants.append(Occupant(claims, {share.node}, claims[0].gpus, share))
        return occupants

    @cached_property
    def _leaving(self) -> list[tuple[ModelState, RoleReplica]]:
        """The replicas that are already on their way out, and will free their resources."""
        return [
            (model, replica)
            for model in self._models
            for replica in model.role_replicas
            if replica.placement and not replica.live
            if not ((share := self._shares.of(replica)) and share.staying)
        ]

    @cached_property
    def _ray_count_lags(self) -> bool:
        return any(model.has_just_released(self._now) for model in self._models)


def _nodes_of(replicas: list[RoleReplica]) -> set[str]:
    return {node for replica in replicas if replica.placement for node in replica.placement.nodes}
