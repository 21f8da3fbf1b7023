"""How the core's work and memory grow with its load. Cost is counted in steps, never timed."""

import functools
import itertools
import sys
from random import Random

import pytest

from policies import FairnessPolicy
from policies.contracts import footprint
from policies.heap import Heap
from policies.registry import FairnessRef, PickerRef, SaturationRef
from tests.router.flow.harness import Rig, endpoint, ref

FAIRNESS = list(FairnessRef.family.built_in)

pytestmark = pytest.mark.slow


@functools.total_ordering
class VisibleKey:
    """Makes the comparisons that `heapq` does in C show up as lines of Python."""

    def __init__(self, key):
        self.key = key

    def __eq__(self, other):
        return self.key == getattr(other, "key", other)

    def __lt__(self, other):
        return self.key < getattr(other, "key", other)

    def __float__(self):
        return float(self.key)


@pytest.fixture
def visible_keys(monkeypatch):
    put = Heap.put
    monkeypatch.setattr(
        Heap, "put", lambda heap, item, *key: put(heap, item, *map(VisibleKey, key))
    )


def count_steps(work):
    """Calls and lines of Python run, so that every turn of a loop counts."""
    steps, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal steps
        steps += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return steps


def steps_with_backlog(size, tenants, fairness):
    listed = {str(number): 1 for number in range(size + 400)}  # or they would share one flow
    rng, rig = Random(0), Rig(fairnessPolicy=ref(fairness), maxRequests=size, weights=listed)
    numbers = itertools.count()

    def send():
        rig.send(str(next(numbers) % tenants), ttft=rng.random(), input_tokens=rng.randrange(99))

    def serve(rounds):
        for _ in range(rounds):
            rig.progress(request := next(iter(rig.running)))
            rig.finish(request)
            send()
            send()  # the queue is full, so this one displaces

    for _ in range(size + 1):
        send()
    serve(1)
    return count_steps(lambda: serve(150))


@pytest.mark.usefixtures("visible_keys")
@pytest.mark.parametrize("fairness", FAIRNESS)
@pytest.mark.parametrize("tenants", [1, 10**9], ids=["one-flow", "a-flow-each"])
def test_the_work_for_a_request_is_logarithmic_in_the_backlog(fairness, tenants):
    small, large = (steps_with_backlog(size, tenants, fairness) for size in (64, 64**2))
    assert large < 2 * small


@pytest.mark.usefixtures("visible_keys")
def test_the_count_exposes_a_policy_that_scans():
    scanning = f"{__name__}:Scanning"
    small, large = (steps_with_backlog(size, 10**9, scanning) for size in (16, 16**2))
    assert large > 2 * small


class Scanning(FairnessPolicy):
    def select_queue(self, state, flows):
        return min(flows.values(), key=lambda flow: flow.head.id)


# Every built-in appears at least once, since the families' states are independent.
MIXES = list(
    itertools.zip_longest(FAIRNESS, SaturationRef.family.built_in, PickerRef.family.built_in)
)


@pytest.mark.parametrize("backlog", [0, 50], ids=["idle", "backlogged"])
@pytest.mark.parametrize("mix", MIXES, ids=str)
def test_nothing_grows_with_the_tenants_seen(mix, backlog):
    keys = ("fairnessPolicy", "saturationController", "replicaPicker")
    policies = {key: ref(name) for key, name in zip(keys, mix, strict=True) if name}
    rig = Rig([endpoint("a", max_sequences=2)], maxRequests=40, **policies)
    sizes = []
    for number in range(10_000):
        rig.send(f"tenant-{number}", priority=number % 2, input_tokens=10 + number % 7)
        if number >= backlog:
            rig.progress(request := next(iter(rig.running)), 10, 3)
            rig.finish(request)
        if number % 1250 == 1249:
            sizes.append(footprint(rig.core))
    assert len(rig.open_requests()) >= backlog / 2
    # One reference for each tenant would add 5,000; the heaps' slack comes and goes.
    assert max(sizes[4:]) - max(sizes[:4]) < 2000
