"""One model's bands: which request is next, and which must go when the queues are full."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from policies.heap import Heap
from router.flow.band import MEASURES, Band, Measure, size_of
from router.flow.settings import Bound, PoolSettings
from router.flow.ticket import Ticket


class Queues:
    def __init__(self, settings: PoolSettings, weights: Mapping[str, float]) -> None:
        self.bands: dict[int, Band] = {}
        self._backlogged: Heap[int] = Heap()  # priorities, highest first
        self.configure(settings, weights, ())

    def configure(
        self, settings: PoolSettings, weights: Mapping[str, float], tickets: Iterable[Ticket]
    ) -> None:
        self._control, self._weights = settings.flow_control, weights
        listed = {band.priority for band in self._control.priority_bands}
        self._named = {0, *listed, *settings.priorities}
        by_priority = defaultdict(list)
        for ticket in tickets:
            by_priority[ticket.request.priority].append(ticket)
        for priority in self._named | self.bands.keys():
            rules = self._control.rules_for(priority)
            band = self.band(priority).reconfigured(rules, weights, by_priority[priority])
            self.bands[priority] = band
            self._refile(band)

    def band(self, priority: int) -> Band:
        if priority not in self.bands:
            self.bands[priority] = Band(priority, self._control.rules_for(priority), self._weights)
        return self.bands[priority]

    @property
    def max_pause(self) -> float:
        return self._control.max_pause

    def next(self) -> Ticket | None:
        """Bands are strict: while the highest has anything queued, the others wait."""
        return self.bands[self._backlogged.first()].next() if self._backlogged else None

    def enqueue(self, ticket: Ticket) -> None:
        self._change(Band.enqueue, ticket)

    def park(self, ticket: Ticket) -> None:
        self._change(Band.park, ticket)

    def remove(self, ticket: Ticket) -> None:
        self._change(Band.remove, ticket)

    def start(self, ticket: Ticket) -> None:
        self._change(Band.start, ticket)

    def stop(self, ticket: Ticket) -> None:
        self._change(Band.stop, ticket)

    def overflows_flow(self, newcomer: Ticket) -> bool:
        band = self.bands[newcomer.request.priority]
        size = band.flows[newcomer.request.tenant].size
        return any(size[by] > getattr(band.rules.flow_bound, by) for by in MEASURES)

    def make_room(self, newcomer: Ticket) -> list[Ticket]:
        """Who must be removed now that `newcomer` is queued: others, or else itself alone."""
        band = self.bands[newcomer.request.priority]
        shared = Bound(self._control.max_requests, self._control.max_bytes)
        victims: list[Ticket] = []
        for bands, bound in (([band], band.rules.bound), (list(self.bands.values()), shared)):
            for measure in MEASURES:
                _shed(bands, measure, getattr(bound, measure), newcomer, victims)
        if newcomer not in victims:
            return victims
        # It does not get in after all, so nobody need make way for it.
        for ticket in reversed(victims):
            self.bands[ticket.request.priority].count(ticket)
        return [newcomer]

    def _change(self, change: Callable[[Band, Ticket], None], ticket: Ticket) -> None:
        band = self.band(ticket.request.priority)
        change(band, ticket)
        self._refile(band)

    def _refile(self, band: Band) -> None:
        if not band.backlogged:
            self._backlogged.discard(band.priority)
        elif band.priority not in self._backlogged:
            self._backlogged.put(band.priority, -band.priority)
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
        lowest = min((band for band in bands if band.size[measure]), key=lambda b: b.priority)
        victims.append(victim := lowest.newest_of_longest(measure))
        lowest.uncount(victim)
        excess -= size_of(victim, measure)
