"""Checks that a policy keeps the rules that Sluice relies on. There is one for each family.

A check runs the policy through a seeded series of events. Call it from any test runner. If the
policy fails, it raises an AssertionError that names the rule that was broken:

    def test_my_policy():
        check_fairness(MyPolicy())
"""

import contextlib
import gc
import itertools
import math
from collections.abc import Callable, Iterator
from random import Random
from types import FunctionType, ModuleType
from typing import Any

from policies.fakes import FakeBand, FakeFlow, FakePool, FakeReplica
from policies.guards import MAX_AMOUNT
from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.views import Load, Reading, Request, Tokens

STEPS = 600  # the length of each random run
# A policy may remember up to this many tenants that have left, but must then stop growing.
PASSING_TENANTS = 2000

# Asks a pool's policy where a request goes, and checks the answer. None means that it waits.
Decide = Callable[[FakePool, Request, list[FakeReplica]], FakeReplica | None]


def check_fairness(policy: FairnessPolicy) -> None:
    """Check that a fairness policy chooses an offered flow, repeatably and in bounded memory."""
    with _naming_failures(policy):
        _check_repeatable(lambda: list(_run_band(FakeBand(policy))))
        band = FakeBand(policy)
        _check_state_is_bounded(band.state, lambda request: _pass_through_band(band, request))


def check_ordering(policy: OrderingPolicy) -> None:
    """Check that an ordering policy gives a consistent order, and that its sort keys agree."""
    with _naming_failures(policy):
        requests = list(itertools.islice(_random_requests(Random(0)), 24))
        pairs = list(itertools.product(requests, repeat=2))
        order = {(a.id, b.id): _sign(policy.compare(a, b)) for a, b in pairs}
        for a, b in pairs:
            _check_pair(policy, a, b, order[a.id, b.id], order[b.id, a.id])
        for x, y, z in itertools.permutations((request.id for request in requests), 3):
            in_line = order[x, y] <= 0 and order[y, z] <= 0
            _require(not in_line or order[x, z] <= 0, "compare must be transitive")


def check_saturation(policy: SaturationController) -> None:
    """Check that a gate permits only offered replicas, repeatably and in bounded memory.

    It must also let any request onto an idle replica that has no fresh reading.
    """
    with _naming_failures(policy):
        _require(0 < policy.metrics_interval < math.inf, "metrics_interval must be above 0")
        _check_pool_policy(lambda: FakePool(policy), _checked_permit)
        _check_idle_pool_admits(FakePool(policy))


def check_picker(policy: ReplicaPicker) -> None:
    """Check that a picker chooses an offered replica, repeatably and in bounded memory."""
    with _naming_failures(policy):
        _check_pool_policy(lambda: FakePool(policy), _checked_pick)


def check_scaling(policy: ScalingPolicy) -> None:
    """Check that a scaling policy gives a usable count and finite figures, repeatably."""
    with _naming_failures(policy):
        _check_repeatable(lambda: list(_run_scaling(policy)))


def footprint(root: object) -> int:
    """Measure an object's size, as the number of references in all the data that it reaches."""
    seen = {id(root)}
    pending = [root]
    references = 0
    while pending:
        for held in gc.get_referents(pending.pop()):
            references += 1
            if id(held) not in seen and not isinstance(held, type | ModuleType | FunctionType):
                seen.add(id(held))
                pending.append(held)
    return references


def _run_band(band: FakeBand) -> Iterator[str]:
    """Put a band through a seeded mix of events, and yield each tenant that is chosen."""
    rng = Random(0)
    running = []
    for request in itertools.islice(_random_requests(rng), STEPS):
        if rng.random() < 0.5:
            band.enqueue(request, weight=1.0 + int(request.tenant[-1]))
        if band.backlogged and rng.random() < 0.1:
            flow = rng.choice(list(band.backlogged.values()))
            band.cancel(flow, rng.choice(flow.queue))
        if band.backlogged and rng.random() < 0.45:
            running.append(band.start(_checked_select(band)))
            yield running[-1].tenant
        if running and rng.random() < 0.45:
            band.finish(running.pop(rng.randrange(len(running))), rng.randrange(200))


def _run_scaling(policy: ScalingPolicy) -> Iterator[str]:
    """Yield the count that a policy wants for each of a seeded series of loads.

    Some of the loads have no replica, and some have no request.
    """
    rng = Random(0)
    state = policy.new_state()
    for step in range(STEPS):
        ready, arrivals, queued = (rng.choice([0, 0, 1, 7]) for _ in range(3))
        load = Load(
            seconds=0.5,
            current=ready,
            ready=ready,
            cold_start=60,
            arrivals=arrivals,
            offered=Tokens(100 * arrivals, 10 * arrivals),
            queued=queued,
            backlog=Tokens(100 * queued, 10 * queued),
            running=ready,
            served=Tokens(50 * ready, 5 * ready),
            fullness=rng.random() if ready else 0,
        )
        for method in ("desired", "reserve"):
            count = getattr(policy, method)(state, load, step / 2)
            sane = isinstance(count, int | float) and 0 <= count <= MAX_AMOUNT
            _require(sane, f"{method} must give a number from 0 to a billion")
            yield str(count)
        figures = policy.figures(state).values()
        _require(all(map(math.isfinite, figures)), "figures must be finite numbers")


def _pass_through_band(band: FakeBand, request: Request) -> None:
    """Queue a request, and then either cancel it or run it to its end."""
    flow = band.enqueue(request)
    if request.id % 2:
        band.cancel(flow, request)
    else:
        band.finish(band.start(_checked_select(band)), 10)


def _checked_select(band: FakeBand) -> FakeFlow:
    """Ask the band's fairness policy for a flow and its share, and check the answers."""
    flows = band.backlogged
    chosen: Any = band.policy.select_queue(band.state, flows)
    _require(flows == band.backlogged, "select_queue must not change the flows it is given")
    _require(chosen in flows.values(), "select_queue must return one of the flows it is given")
    _require(
        band.policy.select_queue(band.state, flows) is chosen,
        "choosing must cost nothing: asked twice, select_queue must give the same flow",
    )
    share: Any = band.policy.share(band.state, chosen)
    sane = isinstance(share, int | float) and 0 <= share <= MAX_AMOUNT
    _require(sane, "share must give a number from 0 to a billion")
    _require(
        band.policy.share(band.state, chosen) == share,
        "asked twice, share must give the same number",
    )
    return flows[chosen.tenant]


def _check_pair(policy: OrderingPolicy, a: Request, b: Request, ab: float, ba: float) -> None:
    """Check the order of two requests, given the sign of `compare` for each way round."""
    _require(a is not b or ab == 0, "compare must give 0 for a request and itself")
    _require(ab == -ba, "compare(a, b) and compare(b, a) must have opposite signs")
    _require(_sign(policy.compare(a, b)) == ab, "compare must give the same answer every time")
    first, second = policy.sort_key(a), policy.sort_key(b)
    agrees = (first < second, first == second) == (ab < 0, ab == 0)
    _require(agrees, "sort_key must give the same order as compare")


def _check_pool_policy(new_pool: Callable[[], FakePool], decide: Decide) -> None:
    """Check that a gate or a picker decides repeatably and in bounded memory."""
    _check_repeatable(lambda: list(_run_pool(new_pool(), decide)))
    pool = new_pool()
    _check_state_is_bounded(pool.state, lambda request: _pass_through_pool(pool, decide, request))


def _run_pool(pool: FakePool, decide: Decide) -> Iterator[str]:
    """Put a pool through a seeded mix of events, and yield the name of each replica chosen."""
    rng = Random(0)
    for request in itertools.islice(_random_requests(rng), STEPS):
        now = request.arrival
        offered = rng.sample(pool.replicas, rng.randint(1, 3))
        if replica := decide(pool, request, offered):
            pool.start(request, replica, now)
            yield replica.name
        if pool.attempts:
            pool.advance(rng.choice(pool.attempts), rng.randrange(50), now)
        if pool.attempts and rng.random() < 0.8:
            pool.finish(rng.choice(pool.attempts), now)
        if rng.random() < 0.3:
            capacity = rng.choice([None, 100_000])
            pool.read(offered[0], Reading(now, rng.randrange(8), rng.random(), capacity))
        if rng.random() < 0.02:
            pool.restart(offered[0], now)


def _pass_through_pool(pool: FakePool, decide: Decide, request: Request) -> None:
    """Run a request to its end if it is admitted. Restart the replica after every other one."""
    if replica := decide(pool, request, pool.replicas):
        attempt = pool.start(request, replica, request.arrival)
        pool.advance(attempt, 10, request.arrival)
        pool.finish(attempt, request.arrival)
        if request.id % 2:
            pool.restart(replica, request.arrival)


def _checked_permit(
    pool: FakePool, request: Request, offered: list[FakeReplica]
) -> FakeReplica | None:
    """Ask the pool's gate about a request, check its answers, and return a permitted replica."""
    gate = pool.policy
    assert isinstance(gate, SaturationController)
    given = list(offered)
    now = request.arrival
    permitted = gate.should_dispatch(pool.state, request, given, now)
    _require(given == offered, "should_dispatch must not change the replicas it is given")
    _require(
        isinstance(permitted, list | tuple) and all(replica in offered for replica in permitted),
        "should_dispatch must return a list drawn from the replicas it is given",
    )
    _require(
        list(gate.should_dispatch(pool.state, request, given, now)) == list(permitted),
        "asking must cost nothing: asked twice, should_dispatch must give the same replicas",
    )
    _require(gate.recheck_after(pool.state, given, now) > 0, "recheck_after must be above 0")
    full = gate.saturation(pool.state, offered[0], now)
    _require(0 <= full < math.inf, "saturation must be a finite number, 0 or above")
    return next((replica for replica in offered if replica in permitted), None)


def _check_idle_pool_admits(pool: FakePool) -> None:
    """Check that a gate lets a request of any size onto an idle replica with no fresh reading.

    No request is running whose end could open the gate, so one that is kept out would wait for
    ever.
    """
    list(_run_pool(pool, _checked_permit))
    for attempt in pool.attempts:
        pool.finish(attempt, STEPS)
    stale = Reading(STEPS, waiting=1000, kv_usage=1.0, kv_capacity=100_000)
    for reading, size in itertools.product((None, stale), (1, 10**7)):
        replica = pool.replicas[0]
        replica.reading = None
        if reading:
            pool.read(replica, reading)
        request = Request(STEPS, "late", arrival=STEPS + 3600, input_tokens=size)
        _require(
            _checked_permit(pool, request, [replica]) is replica,
            "an idle replica with stale or no metrics must take a request, however large",
        )


def _checked_pick(pool: FakePool, request: Request, offered: list[FakeReplica]) -> FakeReplica:
    """Ask the pool's picker for a replica, and check its answer."""
    picker = pool.policy
    assert isinstance(picker, ReplicaPicker)
    given = list(offered)
    chosen = picker.pick(pool.state, request, given)
    _require(given == offered, "pick must not change the replicas it is given")
    _require(chosen in offered, "pick must return one of the replicas it is given")
    return next(replica for replica in offered if replica is chosen)


def _check_repeatable(run: Callable[[], list[str]]) -> None:
    _require(
        run() == run(),
        "the same events must give the same decisions: keep all that changes, "
        "a seeded random generator too, in what new_state returns",
    )


def _check_state_is_bounded(state: object, pass_through: Callable[[Request], None]) -> None:
    """Check that a policy's state stops growing while new tenants keep coming and going."""
    sizes = []
    for first in (0, PASSING_TENANTS):
        for number in range(first, first + PASSING_TENANTS):
            request = Request(
                id=number,
                tenant=f"tenant-{number}",
                arrival=number,
                input_tokens=100,
                adapter="a",
                prefix_hashes=(number,),
                prefix_block_tokens=64,
            )
            pass_through(request)
        sizes.append(footprint(state))
    _require(
        sizes[1] - sizes[0] < PASSING_TENANTS / 4,
        "its state must not grow with the tenants, requests or replicas that have come and gone",
    )


def _random_requests(rng: Random) -> Iterator[Request]:
    """Yield an endless series of varied requests from five tenants."""
    for number in itertools.count():
        arrival = number // 2 * 0.05  # in pairs, so that there are ties
        yield Request(
            id=number,
            tenant=f"tenant-{rng.randrange(5)}",
            arrival=arrival,
            deadline=arrival + rng.choice([0.5, 60, math.inf]),
            input_tokens=rng.choice([0, 10, 500, 8000]),
            max_output_tokens=rng.choice([None, 16, 1000]),
            sequences=rng.choice([1, 1, 4]),
            body_bytes=rng.randrange(50_000),
            streamed=rng.random() < 0.8,
            sparse=rng.random() < 0.3,
            adapter=rng.choice([None, None, "a", "b"]),
            prefix_hashes=rng.choice([(), (1, 2), (1, 3, 4)]),
            prefix_block_tokens=64,
            resumed_at=rng.choice([0, 0, 0, 8]),
        )


def _sign(number: float) -> float:
    """Return -1, 0 or 1. A nan, as from `inf - inf`, stays nan and so equals nothing."""
    if number > 0:
        return 1
    return -1 if number < 0 else number


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)


@contextlib.contextmanager
def _naming_failures(policy: object) -> Iterator[None]:
    """Turn any exception into an AssertionError that names the policy."""
    name = type(policy).__name__
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from error
    except Exception as error:
        raise AssertionError(f"{name}: a policy must not raise, but got {error!r}") from error
