import math

import pytest

from policies.scaling import PERIOD, ReplicaThroughput


@pytest.mark.parametrize("crowding", [0, 0.5, 0.9])
def test_it_is_learned_from_a_replica_that_is_never_full(crowding):
    capacity = ReplicaThroughput()
    for sample in range(200):
        fullness = 0.35 + 0.25 * math.sin(sample / 5)
        rate = 1000 * fullness / (1 - crowding + crowding * fullness)
        capacity.observe(PERIOD, rate * PERIOD, fullness)
    assert capacity.per_replica == pytest.approx(1000, rel=0.05)


def test_it_follows_a_change_and_is_kept_through_idleness():
    capacity = ReplicaThroughput()
    for rate, fullness in [(1000, 1)] * 100 + [(400, 1)] * 30 + [(0, 0)] * 1000:
        capacity.observe(PERIOD, rate * PERIOD, fullness)
    assert capacity.per_replica == pytest.approx(400, rel=0.05)


def test_unstreamed_work_counts_for_all_the_time_that_it_took():
    capacity = ReplicaThroughput()
    for work in [0, 0, 3000] * 5:
        capacity.observe(PERIOD, work, 1)
    assert capacity.per_replica == pytest.approx(1000 / PERIOD)
