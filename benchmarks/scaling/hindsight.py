"""A schedule made knowing the whole load. It still pays for each cold start."""

import math

from policies import Load, ScalingPolicy

PERIOD = 10.0


class Schedule(ScalingPolicy):
    needs: list[int]  # for each period

    def desired(self, state: None, load: Load, now: float) -> float:
        """A replica is ordered just in time, and kept through a gap only if that is cheaper."""
        first, last = int(now // PERIOD), int((now + load.cold_start + load.seconds) // PERIOD)
        return max(self.needs[first : last + 1], default=0)


def needs(busy_engines: list[float], use: float) -> list[int]:
    return [math.ceil(work / use) for work in busy_engines]
