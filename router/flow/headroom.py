"""Room kept free for higher bands, but only while they are in use."""

LATELY = 30.0
# By the number of higher bands seen lately. The second still keeps one slot free out of eight.
CEILINGS = (1.0, 0.85, 0.75)


class Headroom:
    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}

    def saw(self, priority: int, now: float) -> None:
        if priority not in self._seen_at:
            self._seen_at = {band: at for band, at in self._seen_at.items() if now - at < LATELY}
        self._seen_at[priority] = now

    def ceiling(self, priority: int, now: float) -> float:
        if len(self._seen_at) == 1 and priority in self._seen_at:
            return CEILINGS[0]
        above = 0
        for band, at in self._seen_at.items():
            above += band > priority and now - at < LATELY
        return CEILINGS[min(above, len(CEILINGS) - 1)]
