"""What scaling policies and launch plugins have got wrong, on its way to the router's table."""

import math
from collections.abc import Container

from policies.faults import Fault, Faults

# A policy can fail twice a second for ever, and each new count makes a new table.
RECOUNT_EVERY = 5.0


class FleetFaults:
    def __init__(self) -> None:
        self._by_model: dict[str, Faults] = {}
        self._published: tuple[Fault, ...] = ()
        self._published_at = -math.inf

    def of(self, model: str) -> Faults:
        return self._by_model.setdefault(model, Faults(model))

    def to_publish(self, models: Container[str], now: float) -> tuple[Fault, ...]:
        faults = tuple(f for name, own in self._by_model.items() if name in models for f in own)
        if len(faults) != len(self._published) or now >= self._published_at + RECOUNT_EVERY:
            self._published, self._published_at = faults, now
        return self._published
