"""Decides what a request is owed, and gives it the `Rank` that its engine obeys.

A tenant's fair share of a band is the room that the band's running requests hold, divided by the
shares that the fairness policy gives their tenants. Room is memory or slots, whichever is the
scarcer. A tenant's demand is what it holds, and what it has queued behind its next request.

A tenant is owed service if its whole demand is under its fair share, or if what it holds is far
under it. It is light if even its demand is far under it. Nobody is owed unless one tenant
dominates the band, or others have a backlog.
"""

from collections import defaultdict

import xxhash
from msgspec.structs import replace

from router.engine_protocol import YIELD_RATIO, Rank, Standing
from router.flow.pool import Pool
from router.flow.queues import Band, Queues
from router.flow.ticket import Ticket

LIGHT_DEMAND = 0.5  # of its fair share
OWED_HOLDING = 0.25  # likewise
# A tenant dominates a band if it holds this much of all that the band holds.
FLOOD_SHARE = 0.25
# Where no tenant holds that much, chance alone puts some of a crowd well under their fair share.
# One is then owed only if its demand, with its next request, is under this much of it.
LIGHT_IN_A_CROWD = 0.2
SURVEY_SECONDS = 0.5  # a survey is redone after this, or once a quarter of the requests are new


class _Survey:
    """What the tenants of one band hold, over all replicas."""

    def __init__(self, pool: Pool, priority: int, now: float) -> None:
        self.stale_at = now + SURVEY_SECONDS
        self.dispatches_left = sum(replica.in_flight for replica in pool.ready) // 4
        used = defaultdict[str, float](float)
        shares: dict[str, float] = {}
        for replica in pool.ready:
            for (band, tenant), holding in replica.holdings.items():
                if band == priority and holding.share:
                    used[tenant] += replica.usage(holding.tokens, holding.sequences)
                    shares[tenant] = holding.share
        self.total = sum(used.values())
        self.shares = sum(shares.values())
        self.highest = max((used[tenant] / shares[tenant] for tenant in used), default=0.0)
        self.dominated = max(used.values(), default=0.0) >= FLOOD_SHARE * self.total


class Standings:
    """Judges the standing of one model's requests, as each comes to the front of the queue."""

    def __init__(self, queues: Queues, pool: Pool) -> None:
        self._bands = queues.bands
        self._pool = pool
        self._surveys: dict[int, _Survey] = {}  # by priority

    def judge(self, ticket: Ticket, may_preempt: bool, now: float) -> None:
        """Bring a queued request's `share`, `owed`, `light` and `outranks` up to date."""
        request = ticket.request
        band = self._bands[request.priority]
        share = band.share_of(ticket)
        standing = Standing.PLAIN
        if may_preempt and share and len(band.flows) > 1:
            standing = self._standing(ticket, band, share, now)
        outranks = may_preempt and len(self._bands) > 1 and self._has_lower(request.priority)
        judged = share, standing > 0, standing > 1, outranks
        if judged != (request.share, request.owed, request.light, request.outranks):
            ticket.request = replace(
                request, share=share, owed=judged[1], light=judged[2], outranks=outranks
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
            xxhash.xxh3_64_intdigest(request.tenant.encode()) >> 1,
            request.share,
            standing,
            pinned,
            not request.streamed,
        )

    def _has_lower(self, priority: int) -> bool:
        return any(band.flows and band.priority < priority for band in self._bands.values())

    def _standing(self, ticket: Ticket, band: Band, share: float, now: float) -> Standing:
        survey = self._survey(band.priority, now)
        if not (survey.highest and (survey.dominated or len(band.backlogged) > 1)):
            return Standing.PLAIN
        request = ticket.request
        key = request.priority, request.tenant
        held = 0.0
        for replica in self._pool.ready:
            if holding := replica.holdings.get(key):
                held += replica.usage(holding.tokens, holding.sequences)
        size = self._pool.ready[0].usage(request.input_tokens, request.sequences)
        if survey.highest < YIELD_RATIO * (held + size) / share:
            return Standing.PLAIN
        demand = held + size * (band.flow_of(ticket).queued - 1)
        if not survey.dominated:
            fair = survey.total * share / max(survey.shares, len(band.flows))
            return Standing.LIGHT if demand + size <= LIGHT_IN_A_CROWD * fair else Standing.PLAIN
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
