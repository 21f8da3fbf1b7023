"""The default scaling policy, and how it learns a replica's capacity."""

import math

import pytest

from policies.scaling import SAMPLE_SECONDS, OfferedWork, ReplicaThroughput
from policies.views import Load, Tokens


def test_a_queue_that_never_clears_adds_a_replica_though_no_more_is_offered_than_served():
    policy, work = OfferedWork(), Tokens(100, 10)
    state = policy.new_state()
    full = {"current": 1, "ready": 1, "fullness": 1, "cold_start": 60}
    load = Load(0.5, arrivals=1, offered=work, served=work, queued=1, backlog=work, **full)
    counts = [policy.desired(state, load, step / 2) for step in range(30)]
    assert counts[0] == 1 < counts[-1] < 2


@pytest.mark.parametrize("crowding", [0, 0.5, 0.9])
def test_capacity_is_learned_from_a_replica_that_is_never_full(crowding):
    capacity = ReplicaThroughput()
    for sample in range(200):
        fullness = 0.35 + 0.25 * math.sin(sample / 5)
        rate = 1000 * fullness / (1 - crowding + crowding * fullness)
        capacity.observe(SAMPLE_SECONDS, rate * SAMPLE_SECONDS, fullness)
    assert capacity.per_replica == pytest.approx(1000, rel=0.05)


def test_capacity_follows_a_change_and_is_kept_through_idleness():
    capacity = ReplicaThroughput()
    for rate, fullness in [(1000, 1)] * 100 + [(400, 1)] * 30 + [(0, 0)] * 1000:
        capacity.observe(SAMPLE_SECONDS, rate * SAMPLE_SECONDS, fullness)
    assert capacity.per_replica == pytest.approx(400, rel=0.05)


def test_unstreamed_work_counts_for_all_the_time_that_it_took():
    capacity = ReplicaThroughput()
    for work in [0, 0, 3000] * 5:
        capacity.observe(SAMPLE_SECONDS, work, 1)
    assert capacity.per_replica == pytest.approx(1000 / SAMPLE_SECONDS)
