"""What the default scaling policy keeps beyond the load's needs: for bursts, and for batch jobs."""

import math
import random

import pytest

from policies import JobLoad, Load, Tokens
from policies.scaling import OfferedWork

CAPACITY = 10  # requests a second for each replica, of one token each
STEP = 2.0
HOUR = 3600


class Role:
    """Feeds the policy a load, on replicas that come at once, and notes the most that it wants."""

    def __init__(self, replicas=1, scale_down_delay=None):
        self.policy = OfferedWork()
        self.state = self.policy.new_state()
        self.replicas = replicas
        self.delay = scale_down_delay

    def step(self, requests, jobs=()):
        """Pass one step, with the jobs taking all spare room. Return the reserve, rounded up."""
        room = self.replicas * CAPACITY * STEP
        served = room if any(job.queued for job in jobs) else min(requests, room)
        use = served / room
        load = Load(
            STEP,
            current=self.replicas,
            ready=self.replicas,
            cold_start=60,
            arrivals=requests,
            offered=Tokens(requests),
            served=Tokens(served),
            fullness=0.2 * use / (1 - 0.8 * use),
            jobs=tuple(jobs),
            scale_down_delay=self.delay,
        )
        self.needed = self.policy.desired(self.state, load, 0)
        return math.ceil(self.policy.reserve(self.state, load, 0))

    def offer(self, replicas, seconds, jobs=()):
        """Offer this many replicas' work for a time. Return the reserve at each step."""
        return [self.step(replicas * CAPACITY * STEP, jobs) for _ in range(int(seconds / STEP))]

    def bursts(self, count, size=3, gap=120):
        for _ in range(count):
            self.offer(size, 40)
            kept = self.offer(0, gap)
        return kept


def job(replica_seconds, seconds, queued=True):
    return JobLoad(Tokens(replica_seconds * CAPACITY), seconds, queued)


def test_bursts_that_recur_keep_replicas_through_their_gaps_which_the_load_does_not_need():
    role = Role(replicas=4)
    assert min(role.bursts(3, gap=400)) > 3 and role.needed == 0


def test_the_reserve_shrinks_toward_the_bursts_size_as_more_are_seen():
    role = Role(replicas=4)
    assert role.bursts(2)[-1] > role.bursts(14)[-1] == 4


def test_the_reserve_ends_when_the_bursts_do():
    role = Role(replicas=4)
    role.bursts(3)
    assert role.offer(0, 300)[-1] == 0


def test_one_burst_is_left_to_the_delay_on_scaling_down():
    assert Role(replicas=4).bursts(1)[10:] == [0] * 50


def test_nothing_is_kept_for_small_bursts_or_if_the_config_sets_the_delay():
    assert max(Role().bursts(3, size=0.3)) == 0
    assert max(Role(replicas=4, scale_down_delay=300).bursts(3)) == 0


def test_a_long_rise_is_no_burst():
    role = Role(replicas=4)
    assert max(role.offer(0, 20) + role.offer(3, 600) + role.offer(0, 60)) == 0


@pytest.mark.parametrize("rate", [2, 6, 20])
def test_chance_in_a_steady_load_is_no_burst(rate):
    role, draw = Role(replicas=3), random.Random(rate)
    counts = (sum(draw.random() < rate * STEP / 200 for _ in range(200)) for _ in range(900))
    assert max(map(role.step, counts)) == 0


@pytest.mark.parametrize(("other", "share"), [(0, 0.95), (0.5, 0.45)])
def test_a_job_that_will_end_in_time_adds_no_replica(other, share):
    assert max(Role().offer(other, 300, [job(share * HOUR, HOUR)])) == 1


def test_a_job_that_would_miss_its_window_gets_enough_and_no_more_is_needed():
    role = Role()
    reserves = role.offer(0.5, 120, [job(2.4 * HOUR, HOUR)])
    assert max(reserves[:25]) == 1, "a passing peak of other work must not add replicas"
    assert reserves[-1] == 4 and role.needed < 1


def test_a_job_keeps_the_replicas_that_it_still_needs_and_lets_the_others_go():
    assert Role(replicas=6).offer(0, 60, [job(2 * HOUR, HOUR)])[-1] == 3


def test_an_urgent_job_has_only_its_turn_beside_a_large_one():
    urgent, large = job(0.7 * HOUR, HOUR), job(5 * HOUR, 24 * HOUR)
    assert max(Role().offer(0, 120, [urgent])) == 1
    assert max(Role().offer(0, 120, [urgent, large])) == 2


@pytest.mark.parametrize("hopeless", [job(9 * HOUR, HOUR, queued=False), job(HOUR, 50)])
def test_no_replica_is_added_for_a_job_that_it_would_not_help(hopeless):
    assert max(Role().offer(0.5, 120, [hopeless])) <= 1
