"""Says how strong each replica's claim to its GPUs is, and when one claim beats another.

A model of fixed size is all minimum, and an autoscaled one has its `minReplicas`. A minimum is
never taken, and beats all but the last replica of a model with work that is not sheddable.
Beyond the minimums:

1. Only a replica that is needed now can take a GPU.
2. A higher band beats a lower one, and keeps its claim for a while after its last request.
3. Within a band, a replica that is needed beats one that is not.
4. Then GPUs move toward equal shares for tenants. Between equals, a model's first replica wins.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from serving.autoscaler import IN_USE_FOR
from serving.plan.records import Group, HandoverReason, ModelState, RoleReplica

# A lower band may not take a GPU in a pause this short, as getting it back costs a cold start.
BAND_GUARD = 60.0
NO_BAND = -math.inf
# Shares are estimates. The gap between these two keeps a GPU from going back and forth.
CLEARLY_LESS = 0.9
NO_MORE = 1.05


@dataclass(frozen=True, slots=True, eq=False)
class Claim:
    """Replicas beyond a model's `minReplicas` that would give up their GPUs together."""

    model: ModelState
    replicas: list[RoleReplica]
    first: bool  # the model is in use, and could not answer without them
    needed: bool  # its load needs them now; others only wait out `scaleDownDelay`
    band: float  # the priority of the work that they are for
    guard: float  # the same, looking back over `BAND_GUARD`

    @property
    def gpus(self) -> float:
        return gpus_of(self.model, self.replicas)


def claims_of(model: ModelState, groups: Collection[Group], now: float) -> Iterator[Claim]:
    """Yield the claims for all that a model has beyond its `minReplicas`."""
    extra = set[str]()
    for replicas, rank in _beyond(model, groups, model.in_use):
        extra.update(replica.id for replica in replicas)
        yield _claim(model, replicas, rank, False, now)
    for replicas, _ in _beyond(model, groups, in_use=False):
        if first := [replica for replica in replicas if replica.id not in extra]:
            yield _claim(model, first, 0, True, now)


def beyond_minimum(model: ModelState, groups: Collection[Group]) -> set[str]:
    """Return the ids of the replicas beyond `minReplicas`, and beyond the first if it is in use."""
    return {r.id for replicas, _ in _beyond(model, groups, model.in_use) for r in replicas}


def band_of(model: ModelState, since: float, position: float = 0.0) -> float:
    """Return the priority of a model's work since then, or `NO_BAND` if it has had none.

    With its work sorted from the highest band down, `position` says how far along to look, from 0
    to 1. So a trickle of urgent requests speaks only for the first replica.
    """
    if not model.scaled:
        return math.inf  # it is all minimum, and the routers report nothing of it
    usage = model.usage
    bands = usage.bands_since(since)
    if not bands:
        return 0 if model.in_use and not usage.bands else NO_BAND
    if not scales_for_sheddable(model):
        bands = [priority for priority in bands if priority >= 0] or bands
    works = [sum(usage.bands[priority].work.values()) for priority in bands]
    left = position * sum(works)
    for priority, work in zip(bands, works, strict=True):
        left -= work
        if left < 0 or not position:
            return priority
    return bands[-1]


def scales_for_sheddable(model: ModelState) -> bool:
    parts = (model.spec, *model.spec.roles)
    return any(part.autoscaling and part.autoscaling.scale_for_sheddable for part in parts)


def gpus_of(model: ModelState, replicas: Iterable[RoleReplica]) -> float:
    return sum(bundle.gpus for replica in replicas for bundle in model.bundles(replica))


class Contest:
    """Decides between the claims of one pass. It counts the GPUs that each tenant has in a band."""

    def __init__(self, claims: Collection[Claim]) -> None:
        self._claims = claims

    def why_beats(self, taker: Claim | None, holder: Claim) -> HandoverReason | None:
        """Return why one claim may take another's GPUs, or None if it may not.

        A taker of None is a part of some model's minimum.
        """
        if taker is None:
            return None if holder.first and holder.guard >= 0 else "minimum"
        if not taker.needed or holder.guard > taker.band:
            return None
        if holder.band == NO_BAND:
            return "idle"
        if holder.guard < taker.band:
            return "priority"
        if not holder.needed:
            return "idle"
        taker_has = self.level(taker)
        holder_has = self.level(holder)
        taker_would_have = taker_has + _gain(taker, holder, taker.gpus)
        if taker.first and not holder.first:
            return "first-replica" if taker_would_have <= NO_MORE * holder_has else None
        holder_would_have = holder_has - _gain(holder, taker, max(taker.gpus, holder.gpus))
        fairer = taker_would_have < CLEARLY_LESS * holder_has and holder_would_have > taker_has
        return "fair-share" if fairer else None

    def level(self, claim: Claim) -> float:
        """Return the GPUs for each unit of weight that a claim's typical tenant has in its band."""
        held = self._held
        return sum(
            share * held[claim.band, name] / weight for name, share, weight in _tenants(claim)
        )

    def give_up(self, claim: Claim) -> None:
        """Stop counting a claim's GPUs, which have been taken in this pass."""
        for tenant, share, _ in _tenants(claim):
            self._held[claim.band, tenant] -= share * claim.gpus

    @cached_property
    def _held(self) -> dict[tuple[float, str], float]:
        held = defaultdict[tuple[float, str], float](float)
        for claim in self._claims:
            gpus = gpus_of(claim.model, (r for r in claim.replicas if r.placement and r.holds_gpu))
            for tenant, share, _ in _tenants(claim):
                held[claim.band, tenant] += share * gpus
        return held


def _gain(taker: Claim, giver: Claim, gpus: float) -> float:
    """Return by how much a claim's level would rise. A tenant of both models gains nothing."""
    lost = {tenant: share for tenant, share, _ in _tenants(giver)}
    return sum(
        share * (share - lost.get(tenant, 0)) * gpus / weight
        for tenant, share, weight in _tenants(taker)
    )


def _tenants(claim: Claim) -> list[tuple[str, float, float]]:
    """Return each tenant of a claim's band, with its share of the model's work and its weight."""
    band = None if claim.band == NO_BAND else claim.model.usage.bands.get(int(claim.band))
    total = sum(band.work.values()) if band else 0
    if not (band and total):
        return [("", 1.0, 1.0)]
    return [(tenant, work / total, band.weights[tenant]) for tenant, work in band.work.items()]


def _claim(
    model: ModelState, replicas: list[RoleReplica], rank: int, first: bool, now: float
) -> Claim:
    assert model.scaled
    role = replicas[0].role
    count = model.usage.needed.get(role, model.scaled.groups * model.scaled.roles.get(role, 1))
    position = rank / max(count, 1)
    # Time in which no router has reported is no pause in the traffic.
    latest = min(now, model.usage.last_at + IN_USE_FOR) if model.in_use else now
    return Claim(
        model,
        replicas,
        first,
        needed=first or (model.in_use and rank < count),
        band=band_of(model, latest - IN_USE_FOR, position) if model.in_use else NO_BAND,
        guard=band_of(model, latest - BAND_GUARD, position),
    )


def _beyond(
    model: ModelState, groups: Iterable[Group], in_use: bool
) -> Iterator[tuple[list[RoleReplica], int]]:
    """Yield what a model has beyond a minimum: whole groups, and single replicas of the others.

    Each comes with how many replicas of its role count before it. Those that are serving or placed
    count first. With `in_use`, the minimum is at least one.
    """
    if not model.scaled:
        return
    ranked = sorted((group for group in groups if group.live), key=_most_useful_first)
    ranks = _ranks(group.index for group in ranked)
    minimum = max(model.spec.replica_range.least, in_use)
    for group in ranked:
        rank = ranks[group.index]
        if rank < minimum:
            yield from _beyond_role_minimums(model, group, rank, in_use)
        else:
            yield group.live, rank * group.size.wanted.get(group.live[0].role, 1)


def _beyond_role_minimums(
    model: ModelState, group: Group, group_rank: int, in_use: bool
) -> Iterator[tuple[list[RoleReplica], int]]:
    for role in model.spec.roles:
        if role.autoscaling:
            replicas = [replica for replica in group.live if replica.role == role.name]
            replicas.sort(key=lambda r: (not r.ready, not r.placement, r.index))
            ranks = _ranks(replica.index for replica in replicas)
            minimum = max(role.replica_range.least, in_use)
            if minimum:
                minimum = max(minimum, group.size.gang.get(role.name, 0))
            for replica in replicas:
                if (rank := ranks[replica.index]) >= minimum:
                    yield [replica], group_rank * len(ranks) + rank


def _ranks(slots: Iterable[int]) -> dict[int, int]:
    """Number these slots in order. A successor has its predecessor's slot, and so its rank."""
    return {slot: rank for rank, slot in enumerate(dict.fromkeys(slots))}


def _most_useful_first(group: Group) -> tuple[bool, bool, bool, int]:
    awake = any(replica.serving for replica in group.live)
    placed = any(replica.placement for replica in group.live)
    return not group.available, not awake, not placed, group.index
