"""How much work one replica can do, learned without having to fill one.

An engine batches, so it slows as it fills, and half full is far more than half its throughput. The
time that work spends in it grows in a line with its fullness. So does fullness over throughput, by
Little's law. That line's shape is learned slowly, and its height from the last minute or so.
"""

import math

PERIOD = 10.0  # of one sample: longer than most answers, so that work in and work out agree
SHAPE_MEMORY = 180  # samples
HEIGHT_MEMORY = 6  # samples
# The share of a full replica's slowness that comes from being full. It is 0 for one that runs
# requests side by side at no cost, and about 0.9 for a GPU limited by its KV cache.
ASSUMED_CROWDING, MOST_CROWDING = 0.8, 0.95
# The assumption counts for as much as this sum of squared differences in fullness.
TRUST = 0.05


class ReplicaThroughput:
    def __init__(self) -> None:
        self.per_replica: float | None = None
        self._seconds = self._work = self._fullness = 0.0  # of the sample being taken
        self._recent_work = self._recent_use = 0.0
        self._weight = self._mean_fullness = self._mean_slowness = 0.0
        self._variance = self._covariance = 0.0

    def observe(self, seconds: float, work: float, fullness: float) -> None:
        """`work` is what one replica did in that time."""
        self._seconds += seconds
        self._work += work
        self._fullness += fullness * seconds
        if self._seconds >= PERIOD and self._work > 0:
            self._learn(self._work / self._seconds, self._fullness / self._seconds)
        if self._seconds >= PERIOD and (self._work > 0 or not fullness):
            self._seconds = self._work = self._fullness = 0.0

    def _learn(self, rate: float, fullness: float) -> None:
        if fullness <= 0:
            return
        self._fit(fullness, fullness / rate)
        crowding = self._crowding()
        use = fullness / (1 - crowding + crowding * fullness)
        kept = math.exp(-1 / HEIGHT_MEMORY)
        self._recent_work = kept * self._recent_work + rate
        self._recent_use = kept * self._recent_use + use
        self.per_replica = self._recent_work / self._recent_use

    def _fit(self, fullness: float, slowness: float) -> None:
        kept = math.exp(-1 / SHAPE_MEMORY)
        self._weight = kept * self._weight + 1
        fuller, slower = fullness - self._mean_fullness, slowness - self._mean_slowness
        self._mean_fullness += fuller / self._weight
        self._mean_slowness += slower / self._weight
        self._variance = kept * self._variance + fuller * (fullness - self._mean_fullness)
        self._covariance = kept * self._covariance + slower * (fullness - self._mean_fullness)

    def _crowding(self) -> float:
        fullness, slowness = self._mean_fullness, self._mean_slowness
        assumed = slowness * ASSUMED_CROWDING / (1 - ASSUMED_CROWDING * (1 - fullness))
        slope = max(self._covariance + TRUST * assumed, 0) / (self._variance + TRUST)
        return min(slope / (slowness + slope * (1 - fullness)), MOST_CROWDING)
