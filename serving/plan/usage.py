"""What a model has lately been asked for, and by whom. GPUs are shared out by it."""

import heapq
import math
from dataclasses import dataclass, field

from router.flow.traffic import Traffic

# Use fades over both of these spans, so that it tells of a burst and of a habit.
SHORT_SPAN = 60.0
LONG_SPAN = 1800.0
BAND_KEPT_FOR = 600.0
TENANTS_KEPT = 16  # in each band, those with the most work


@dataclass(slots=True)
class BandUsage:
    """One priority's recent work for a model."""

    last_at: float
    work: dict[str, float] = field(default_factory=dict)  # fading request-seconds, by tenant
    weights: dict[str, float] = field(default_factory=dict)  # of those tenants


@dataclass(slots=True)
class Usage:
    """A model's recent traffic. It is stored in the records, and does not change while idle."""

    last_at: float = 0.0  # when it last had a request, queued or running
    queued: int = 0
    running: int = 0
    queued_since: float | None = None  # since when its queue has not been empty
    needed: dict[str, int] = field(default_factory=dict)  # replicas by role, before any delay
    bands: dict[int, BandUsage] = field(default_factory=dict)  # by priority
    short_use: float = 0.0  # the share of the time that it was at work, as of `last_at`
    long_use: float = 0.0

    def note(self, traffic: Traffic, now: float) -> None:
        """Take in one report of traffic."""
        self.queued = traffic.firm.queued + traffic.sheddable.queued
        self.running = sum(stage.running for stage in traffic.stages.values())
        if not self.queued:
            self.queued_since = None
        elif self.queued_since is None:
            self.queued_since = now
        if not traffic.busy:
            return
        short_kept, long_kept = self._kept(now)
        # Time spent only waiting is left out, or one cold start would pass for a busy minute.
        at_work = self.running or traffic.firm.arrivals or traffic.sheddable.arrivals
        seconds = min(traffic.seconds, 1.0) if at_work else 0.0
        self.short_use = self.short_use * short_kept + seconds / SHORT_SPAN
        self.long_use = self.long_use * long_kept + seconds / LONG_SPAN
        self.last_at = now
        self._note_bands(traffic, short_kept, now)

    def activity(self, now: float) -> float:
        """Return the share of the coming time for which the model is likely to be at work."""
        short_kept, long_kept = self._kept(now)
        return (self.short_use * short_kept + self.long_use * long_kept) / 2

    def bands_since(self, time: float) -> list[int]:
        """Return the priorities that have had work since then, the highest first."""
        return sorted((p for p, band in self.bands.items() if band.last_at >= time), reverse=True)

    def _kept(self, now: float) -> tuple[float, float]:
        age = max(now - self.last_at, 0)
        return math.exp(-age / SHORT_SPAN), math.exp(-age / LONG_SPAN)

    def _note_bands(self, traffic: Traffic, kept: float, now: float) -> None:
        self.bands = {p: b for p, b in self.bands.items() if now - b.last_at < BAND_KEPT_FOR}
        for band in self.bands.values():
            band.work = {tenant: work * kept for tenant, work in band.work.items()}
        for load in traffic.tenants:
            band = self.bands.setdefault(load.priority, BandUsage(now))
            band.last_at = now
            band.work[load.tenant] = band.work.get(load.tenant, 0) + load.requests * traffic.seconds
            band.weights[load.tenant] = load.weight
        for band in self.bands.values():
            if len(band.work) > TENANTS_KEPT:
                most = heapq.nlargest(TENANTS_KEPT, band.work, band.work.__getitem__)
                band.work = {tenant: band.work[tenant] for tenant in most}
                band.weights = {tenant: band.weights[tenant] for tenant in most}
