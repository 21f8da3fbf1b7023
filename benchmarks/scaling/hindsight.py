"""A schedule made knowing the whole load. It still pays for each cold start."""

import math

from policies import Load, ScalingPolicy

PERIOD = 10.0  # seconds


class Schedule(ScalingPolicy):
    """A scaling policy that follows a list of counts made in advance."""

    needs: list[int]  # replicas, for each period

    def desired(self, state: None, load: Load, now: float) -> float:
        """Return the most replicas needed from now until a new one could be ready.

        So a replica is ordered just in time, and kept through a gap only if that is cheaper.
        """
        first = int(now // PERIOD)
        last = int((now + load.cold_start + load.seconds) // PERIOD)
        return max(self.needs[first : last + 1], default=0)


def needs(busy_engines: list[float], use: float) -> list[int]:
    """Return how many replicas each period's work needs, with each used to this share."""
    return [math.ceil(work / use) for work in busy_engines]
