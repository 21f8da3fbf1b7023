"""How fast one flow's queue has been moving since it was last empty."""

WINDOW = 30.0
# Departures granted on trust, so that a young backlog is never judged slow.
ASSUMED_DEPARTURES = 3


class DepartureRate:
    """It is measured, not derived, so it holds for any fairness policy and any bands above."""

    __slots__ = ("_served", "_since")

    def __init__(self, now: float) -> None:
        self._since, self._served = now, 0.0

    def served(self, now: float) -> None:
        if (elapsed := now - self._since) > WINDOW:
            self._since, self._served = now - WINDOW / 2, self._served * WINDOW / 2 / elapsed
        self._served += 1

    def seconds_for(self, requests: int, now: float) -> float:
        return requests * (now - self._since) / (self._served + ASSUMED_DEPARTURES)
