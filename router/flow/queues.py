"""One model's bands: which request is next, and which must go when the queues are full."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping

from policies.faults import Faults
from router.flow.band import MEASURES, Band, FlowQueue, Measure, size_of
from router.flow.drain import DepartureRate
from router.flow.messages import Rule
from router.flow.settings import Bound, PoolSettings
from router.flow.ticket import Ticket

_KEYS = {"requests": "maxRequests", "bytes": "maxBytes"}


class Queues:
    def __init__(
        self, settings: PoolSettings, weights: Mapping[str, float], faults: Faults
    ) -> None:
        self._faults = faults
        self.bands: dict[int, Band] = {}
        self._backlogged: list[int] = []  # priorities, in rising order
        self._guaranteed: dict[int, Band] = {}  # those that are backlogged and have a `minShare`
        self.configure(settings, weights, ())

    def configure(
        self, settings: PoolSettings, weights: Mapping[str, float], tickets: Iterable[Ticket]
    ) -> None:
        self._control, self._weights = settings.flow_control, weights
        listed = {band.priority for band in self._control.priority_bands}
        self._named = {0, *listed, *settings.priorities}
        self._guaranteed.clear()
        by_priority = defaultdict(list)
        for ticket in tickets:
            by_priority[ticket.request.priority].append(ticket)
        for priority in self._named | self.bands.keys():
            rules = self._control.rules_for(priority, self._faults)
            band = self.band(priority).reconfigured(rules, weights, by_priority[priority])
            self.bands[priority] = band
            self._refile(band)

    def band(self, priority: int) -> Band:
        if not (band := self.bands.get(priority)):
            rules = self._control.rules_for(priority, self._faults)
            band = self.bands[priority] = Band(priority, rules, self._weights)
        return band

    def flow(self, ticket: Ticket) -> FlowQueue | None:
        band = self.bands.get(ticket.request.priority)
        return band.flows.get(ticket.request.tenant) if band else None

    def next(self) -> Ticket | None:
        """While the highest band has anything queued the others wait, unless they are owed."""
        if self._guaranteed and (owed := [p for p, band in self._guaranteed.items() if band.owed]):
            return self.bands[max(owed)].next()
        return self.bands[self._backlogged[-1]].next() if self._backlogged else None

    def enqueue(self, ticket: Ticket, now: float) -> None:
        band = self.band(ticket.request.priority)
        flow = band.enqueue(ticket)
        if not flow.drain:
            flow.drain = DepartureRate(now)
        if flow.queued == 1 == len(band.backlogged):
            self._refile(band)

    def park(self, ticket: Ticket) -> None:
        band = self.band(ticket.request.priority)
        band.park(ticket)
        self._refile(band)

    def remove(self, ticket: Ticket) -> None:
        band = self.band(ticket.request.priority)
        band.remove(ticket)
        self._refile(band)

    def start(self, ticket: Ticket, now: float) -> None:
        band = self.bands[ticket.request.priority]
        if drain := band.flows[ticket.request.tenant].drain:
            drain.served(now)
        if band.credit < 0:
            band.credit = 0.0  # room that nobody above it wanted is no debt
        if self._guaranteed:
            self._share_out(band, ticket.request.input_tokens)
        band.start(ticket)
        if not band.backlogged:
            self._refile(band)

    def charge(self, ticket: Ticket, input_tokens: int, output_tokens: int) -> None:
        band = self.bands[ticket.request.priority]
        band.charge(ticket, input_tokens, output_tokens)
        if self._guaranteed:
            self._share_out(band, input_tokens + output_tokens)

    def stop(self, ticket: Ticket) -> None:
        band = self.bands[ticket.request.priority]
        band.stop(ticket)
        if not band.flows and band.priority not in self._named:
            self._refile(band)

    def count(self, newcomer: Ticket) -> bool:
        """Against the bounds, from now on. Returns whether its own flow is within its bound."""
        band, newcomer.bounded = self.band(newcomer.request.priority), True
        bound, size = band.rules.flow_bound, band.count(newcomer).size
        if bound.holds(size):
            return True
        measure = "requests" if size["requests"] > bound.requests else "bytes"
        newcomer.over = Rule("band", f"{_KEYS[measure]}PerFlow", getattr(bound, measure))
        return False

    def make_room(self, newcomer: Ticket) -> list[Ticket]:
        """Who must be removed now that `newcomer` is queued: others, or else itself alone."""
        band = self.bands[newcomer.request.priority]
        if band.rules.bound.holds(band.size) and self._within_shared_bound():
            return []
        shared = Bound(self._control.max_requests, self._control.max_bytes)
        victims: list[Ticket] = []
        for bands, bound in (([band], band.rules.bound), (list(self.bands.values()), shared)):
            for measure in MEASURES:
                limit, before = getattr(bound, measure), len(victims)
                _shed(bands, measure, limit, newcomer, victims)
                for victim in victims[before:]:
                    victim.over = Rule(
                        "model" if bound is shared else "band", _KEYS[measure], limit
                    )
        if newcomer not in victims:
            return victims
        # It does not get in after all, so nobody need make way for it.
        for ticket in reversed(victims):
            self.bands[ticket.request.priority].count(ticket)
        return [newcomer]

    def _within_shared_bound(self) -> bool:
        requests, size = self._control.max_requests, self._control.max_bytes
        for band in self.bands.values():
            requests -= band.size["requests"]
            size -= band.size["bytes"]
        return requests >= 0 and size >= 0

    def _share_out(self, served: Band, tokens: int) -> None:
        """A waiting band earns its `minShare` of every token served, and pays for its own."""
        for band in self._guaranteed.values():
            band.credit += tokens * (band.rules.min_share - (band is served))

    def _refile(self, band: Band) -> None:
        place = bisect.bisect_left(self._backlogged, band.priority)
        filed = band.priority in self._backlogged[place : place + 1]
        if not band.backlogged:
            del self._backlogged[place : place + filed]
            self._guaranteed.pop(band.priority, None)
            band.credit = min(band.credit, 0.0)
        else:
            if not filed:
                self._backlogged.insert(place, band.priority)
            if band.rules.min_share:
                self._guaranteed[band.priority] = band
        if not band.flows and band.priority not in self._named:
            del self.bands[band.priority]


def _shed(
    bands: list[Band], measure: Measure, limit: float, newcomer: Ticket, victims: list[Ticket]
) -> None:
    """Adds to `victims`. They only stop counting, so one that is spared has not lost its turn."""
    # No more in all than the newcomer's own size: a limit lowered live evicts nobody by itself.
    growth = size_of(newcomer, measure) - sum(size_of(victim, measure) for victim in victims)
    excess = min(sum(band.size[measure] for band in bands) - limit, growth)
    while excess > 0 and newcomer not in victims[-1:]:
        # What waits on its tenant's own limit must displace nobody, whatever its priority.
        newest = {band.newest_of_longest(measure): band for band in bands if band.size[measure]}
        victims.append(victim := min(newest, key=lambda t: (not t.held, t.request.priority)))
        newest[victim].uncount(victim)
        excess -= size_of(victim, measure)
