"""Decides what a request is owed, and gives it the `Rank` that its engine obeys.

A tenant's fair share of a band is the room that the band's running requests hold, divided by the
shares that the fairness policy gives their tenants. Room is memory or slots, whichever is the
scarcer. A tenant's demand is what it holds, and what it has queued behind its next request.

A tenant is owed service if its whole demand is under its fair share, or if what it holds is far
under it. It is light if even its demand is far under it. Nobody is owed unless one tenant
dominates the band, or others have a backlog.

A key of a tenant that is owed nothing is judged in the same way, against that tenant's other keys.
"""

from collections import defaultdict
from collections.abc import Iterable
from operator import truediv

import xxhash
from msgspec.structs import replace

from router.engine_protocol import YIELD_RATIO, Rank, Standing
from router.flow.pool import Pool
from router.flow.queues import Band, Queues
from router.flow.replica_load import FlowHolding, ReplicaLoad
from router.flow.ticket import Ticket

LIGHT_DEMAND = 0.5  # of its fair share
OWED_HOLDING = 0.25  # likewise
# A tenant dominates a band if it holds this much of all that the band holds.
FLOOD_SHARE = 0.25
# Where no tenant holds that much, chance alone puts some of a crowd well under their fair share.
# One is then owed only if its demand, with its next request, is under this much of it.
LIGHT_IN_A_CROWD = 0.2
# Keys are judged only in a tenant that holds this much of its band. In a smaller one, chance alone
# sets them apart, and they only take turns in its queue.
LARGE_TENANT = 0.1
SURVEY_SECONDS = 0.5  # a survey is redone after this, or once a quarter of the requests are new


class _Shares:
    """What some rivals hold over all replicas: the tenants of a band, or the keys of a tenant."""

    def __init__(self, holdings: Iterable[tuple[ReplicaLoad, str, FlowHolding]]) -> None:
        self.used = defaultdict[str, float](float)
        shares: dict[str, float] = {}  # a rival with no share is not isolated, and does not count
        for replica, name, holding in holdings:
            self.used[name] += replica.usage(holding.tokens, holding.sequences)
            if holding.share:
                shares[name] = holding.share
        used = [self.used[name] for name in shares]
        self.total = sum(used)
        self.shares = sum(shares.values())
        self.highest = max(map(truediv, used, shares.values()), default=0.0)
        self.dominated = max(used, default=0.0) >= FLOOD_SHARE * self.total


class _Survey:
    """What the tenants of one band hold, and the keys of its large tenants."""

    def __init__(self, pool: Pool, priority: int, now: float) -> None:
        self.stale_at = now + SURVEY_SECONDS
        self.dispatches_left = sum(replica.in_flight for replica in pool.ready) // 4
        self.tenants = _Shares(
            (replica, tenant, holding)
            for replica in pool.ready
            for (band, tenant), holding in replica.holdings.items()
            if band == priority
        )
        large = LARGE_TENANT * sum(self.tenants.used.values())
        self.keys = {
            tenant: _Shares(
                (replica, *each)
                for replica in pool.ready
                if (holding := replica.holdings.get((priority, tenant)))
                for each in holding.keys.items()
            )
            for tenant, used in self.tenants.used.items()
            if used >= large
        }


class Standings:
    """Judges the standing of one model's requests, as each comes to the front of the queue."""

    def __init__(self, queues: Queues, pool: Pool) -> None:
        self._bands = queues.bands
        self._pool = pool
        self._surveys: dict[int, _Survey] = {}  # by priority

    def judge(self, ticket: Ticket, may_preempt: bool, now: float) -> None:
        """Bring up to date what a queued request says of its share, and of what it is owed."""
        request = ticket.request
        band = self._bands[request.priority]
        share = band.share_of(ticket)
        standing = Standing.PLAIN
        among_keys = False
        if may_preempt and share and len(band.flows) > 1:
            standing = self._standing(ticket, band, self._survey(band.priority, now).tenants, share)
        outranks = may_preempt and len(self._bands) > 1 and self._has_lower(request.priority)
        keys = band.flows[request.tenant].keys
        # While a lower band can give way to all its keys, none needs room from another.
        rivals = len(keys.backlogged if outranks else keys.flows) if keys else 0
        if may_preempt and not standing and keys and rivals > 1:
            held = self._survey(band.priority, now).keys.get(request.tenant)
            standing = self._standing(ticket, keys, held, 1.0) if held else standing
            among_keys = standing > 0
        owed, light = standing > 0, standing > 1
        before = request.share, request.owed, request.light, request.among_keys, request.outranks
        if before != (share, owed, light, among_keys, outranks):
            ticket.request = replace(
                request,
                share=share,
                owed=owed,
                light=light,
                among_keys=among_keys,
                outranks=outranks,
            )

    def rank(self, ticket: Ticket, pinned: bool) -> Rank:
        """Return the rank of a request that is being dispatched."""
        request = ticket.request
        if survey := self._surveys.get(request.priority):
            survey.dispatches_left -= 1
        standing = Standing.PLAIN
        if request.owed:
            standing = Standing.LIGHT if request.light else Standing.OWED
        ticket.spans[-1].standing = standing
        return Rank(
            request.id,
            request.priority,
            _number_for(request.tenant),
            request.share,
            Standing.PLAIN if request.among_keys else standing,
            pinned,
            not request.streamed,
            _number_for(request.key) if request.key else 0,
            standing if request.among_keys else Standing.PLAIN,
        )

    def _has_lower(self, priority: int) -> bool:
        return any(band.flows and band.priority < priority for band in self._bands.values())

    def _standing(self, ticket: Ticket, band: Band, survey: _Shares, share: float) -> Standing:
        """Judge a request among the flows of its band, or of its tenant's inner band of keys."""
        if not (survey.highest and (survey.dominated or len(band.backlogged) > 1)):
            return Standing.PLAIN
        request = ticket.request
        size = self._pool.ready[0].usage(request.input_tokens, request.sequences)
        queued = size * band.flow_of(ticket).queued
        in_a_crowd = LIGHT_IN_A_CROWD * survey.total * share / max(survey.shares, len(band.flows))
        if queued > in_a_crowd and not survey.dominated:
            return Standing.PLAIN  # whatever it holds, so the replicas need no scan
        by_key = band is not self._bands[request.priority]
        held = 0.0
        for replica in self._pool.ready:
            if holding := replica.holding_of(request, by_key):
                held += replica.usage(holding.tokens, holding.sequences)
        if survey.highest < YIELD_RATIO * (held + size) / share:
            return Standing.PLAIN
        if not survey.dominated:
            return Standing.LIGHT if held + queued <= in_a_crowd else Standing.PLAIN
        demand = held + queued - size
        fair = survey.total * share / (survey.shares + (0.0 if held else share))
        if demand <= LIGHT_DEMAND * fair:
            return Standing.LIGHT
        return Standing.OWED if demand < fair or held <= OWED_HOLDING * fair else Standing.PLAIN

    def _survey(self, priority: int, now: float) -> _Survey:
        survey = self._surveys.get(priority)
        if not survey or now >= survey.stale_at or survey.dispatches_left < 0:
            self._surveys = {p: each for p, each in self._surveys.items() if p in self._bands}
            survey = self._surveys[priority] = _Survey(self._pool, priority, now)
        return survey


def _number_for(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode()) >> 1
