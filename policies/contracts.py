"""The rules that the flow core relies on, as one check for each family of policy.

Call the check from any test runner; it raises AssertionError, naming the rule that was broken:

    def test_my_policy():
        check_fairness(MyPolicy())
"""

import contextlib
import gc
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from types import FunctionType, ModuleType
from typing import Any

from msgspec.structs import replace

from policies.guards import ABSURD
from policies.interfaces import (
    FairnessPolicy,
    OrderingPolicy,
    PoolPolicy,
    ReplicaPicker,
    SaturationController,
    ScalingPolicy,
)
from policies.views import Load, Reading, Request, Stage, Tokens

# MERGED rehearsal:
# MERGED Stand-ins for a band and a pool, which call a policy's hooks as the flow core does.


@dataclass(eq=False)
class FakeFlow:
    tenant: str
    weight: float
    running: int = 0
    queue: deque[Request] = field(default_factory=deque)

    @property
    def queued(self) -> int:
        return len(self.queue)

    @property
    def head(self) -> Request:
        return self.queue[0]

    @property
    def head_key(self) -> int:
        return self.head.id


class FakeBand:
    def __init__(self, policy: FairnessPolicy) -> None:
        self.policy, self.state = policy, policy.new_state()
        self.flows: dict[str, FakeFlow] = {}

    @property
    def backlogged(self) -> dict[str, FakeFlow]:
        return {tenant: flow for tenant, flow in self.flows.items() if flow.queued}

    def enqueue(self, request: Request, weight: float = 1.0) -> FakeFlow:
        flow = self.flows.setdefault(request.tenant, FakeFlow(request.tenant, weight))
        flow.queue.append(request)
        self.policy.on_enqueued(self.state, flow, request)
        return flow

    def cancel(self, flow: FakeFlow, request: Request) -> None:
        flow.queue.remove(request)
        self.policy.on_dequeued(self.state, flow, request)
        self._drop_if_idle(flow)

    def start(self, flow: FakeFlow) -> Request:
        request = flow.queue.popleft()
        flow.running += 1
        self.policy.on_dequeued(self.state, flow, request)
        self.policy.on_dispatched(self.state, flow, request)
        return request

    def finish(self, request: Request, output_tokens: int) -> None:
        flow = self.flows[request.tenant]
        # The engine's count of the input corrects the estimate.
        self.policy.on_tokens(self.state, flow, -(request.input_tokens // 10), output_tokens)
        flow.running -= 1
        self.policy.on_finished(self.state, flow, request)
        self._drop_if_idle(flow)

    def _drop_if_idle(self, flow: FakeFlow) -> None:
        if not flow.queued and not flow.running:
            del self.flows[flow.tenant]


@dataclass(eq=False)
class FakeAttempt:
    request: Request
    replica: "FakeReplica"
    sent_at: float
    input_tokens: int
    output_tokens: int = 0
    answering: bool = False
    interrupted: bool = False

    @property
    def watched(self) -> bool:
        return self.replica.stage == "prefill" or (
            self.request.streamed and self.replica.stage == "whole"
        )

    @property
    def prefill_tokens(self) -> int:
        return 0 if self.answering else self.input_tokens


@dataclass(eq=False)
class FakeReplica:
    name: str
    max_sequences: int | None = None
    reading: Reading | None = None
    attempts: list[FakeAttempt] = field(default_factory=list)
    stage: Stage = "whole"
    restarts: int = 0
    cached: set[int] = field(default_factory=set)  # prefix hashes
    group: str = ""

    @property
    def id(self) -> str:
        return f"{self.name}.{self.restarts}"

    @property
    def in_flight(self) -> int:
        return len(self.attempts)

    @property
    def sequences(self) -> int:
        return sum(attempt.request.sequences for attempt in self.attempts)

    @property
    def unanswered(self) -> int:
        return sum(not attempt.answering for attempt in self.attempts)

    @property
    def prefill_tokens(self) -> int:
        return sum(attempt.prefill_tokens for attempt in self.attempts if attempt.watched)

    @property
    def unseen_tokens(self) -> int:
        return sum(attempt.prefill_tokens for attempt in self.attempts if not attempt.watched)

    @property
    def tokens(self) -> int:
        return sum(attempt.input_tokens + attempt.output_tokens for attempt in self.attempts)

    def cached_tokens(self, request: Request) -> int:
        blocks = len(self.cached.intersection(request.prefix_hashes))
        return min(blocks * request.prefix_block_tokens, request.input_tokens)


class FakePool:
    def __init__(self, policy: PoolPolicy) -> None:
        self.policy, self.state = policy, policy.new_state()
        self.replicas = [
            FakeReplica("a"),
            FakeReplica("b", max_sequences=2),
            FakeReplica("c", max_sequences=8),
        ]

    @property
    def attempts(self) -> list[FakeAttempt]:
        return [attempt for replica in self.replicas for attempt in replica.attempts]

    def start(self, request: Request, replica: FakeReplica, now: float) -> FakeAttempt:
        replica.attempts.append(attempt := FakeAttempt(request, replica, now, request.input_tokens))
        replica.cached = set(request.prefix_hashes)
        self.policy.on_dispatched(self.state, attempt)
        return attempt

    def advance(self, attempt: FakeAttempt, output_tokens: int, now: float) -> None:
        attempt.output_tokens += output_tokens
        attempt.answering = True
        self.policy.on_tokens(self.state, attempt, now)

    def finish(self, attempt: FakeAttempt, now: float) -> None:
        attempt.replica.attempts.remove(attempt)
        self.policy.on_finished(self.state, attempt, now)

    def read(self, replica: FakeReplica, reading: Reading) -> None:
        replica.reading = reading
        self.policy.on_reading(self.state, replica)

    def restart(self, replica: FakeReplica, now: float) -> None:
        for attempt in list(replica.attempts):
            attempt.interrupted = True
            self.finish(attempt, now)
        self.policy.on_replica_gone(self.state, replica)
        again = FakeReplica(replica.name, replica.max_sequences, restarts=replica.restarts + 1)
        self.replicas[self.replicas.index(replica)] = again


STEPS = 600
# A policy may remember up to this many tenants that have left.
TENANTS = 2000

Decide = Callable[[FakePool, Request, list[FakeReplica]], FakeReplica | None]


def check_fairness(policy: FairnessPolicy) -> None:
    with _blaming(policy):
        _check_repeatable(lambda: list(_run_band(FakeBand(policy))))
        band = FakeBand(policy)
        _check_lets_go(band.state, lambda request: _pass_through_band(band, request))


def check_ordering(policy: OrderingPolicy) -> None:
    with _blaming(policy):
        requests = list(itertools.islice(_requests(Random(0)), 24))
        pairs = list(itertools.product(requests, repeat=2))
        order = {(a.id, b.id): _sign(policy.compare(a, b)) for a, b in pairs}
        for a, b in pairs:
            _check_pair(policy, a, b, order[a.id, b.id], order[b.id, a.id])
        for x, y, z in itertools.permutations((request.id for request in requests), 3):
            in_line = order[x, y] <= 0 and order[y, z] <= 0
            _require(not in_line or order[x, z] <= 0, "compare must be transitive")


def check_saturation(policy: SaturationController) -> None:
    with _blaming(policy):
        _require(0 < policy.metrics_interval < math.inf, "metrics_interval must be above 0")
        _check_pool_policy(lambda: FakePool(policy), _permit)
        _check_idle_pool_admits(FakePool(policy))


def check_picker(policy: ReplicaPicker) -> None:
    with _blaming(policy):
        _check_pool_policy(lambda: FakePool(policy), _pick)


def check_scaling(policy: ScalingPolicy) -> None:
    with _blaming(policy):
        _check_repeatable(lambda: list(_run_scaling(policy)))


def footprint(root: object) -> int:
    """The references held by everything that `root` reaches, code and classes aside."""
    seen, pending, references = {id(root)}, [root], 0
    while pending:
        for held in gc.get_referents(pending.pop()):
            references += 1
            if id(held) not in seen and not isinstance(held, type | ModuleType | FunctionType):
                seen.add(id(held))
                pending.append(held)
    return references


def _run_band(band: FakeBand) -> Iterator[str]:
    """The tenants chosen, over a seeded mix of events."""
    rng, running = Random(0), []
    for request in itertools.islice(_requests(rng), STEPS):
        if rng.random() < 0.5:
            band.enqueue(request, weight=1.0 + int(request.tenant[-1]))
        if band.backlogged and rng.random() < 0.1:
            flow = rng.choice(list(band.backlogged.values()))
            band.cancel(flow, rng.choice(flow.queue))
        if band.backlogged and rng.random() < 0.45:
            running.append(band.start(_select(band)))
            yield running[-1].tenant
        if running and rng.random() < 0.45:
            band.finish(running.pop(rng.randrange(len(running))), rng.randrange(200))


def _run_scaling(policy: ScalingPolicy) -> Iterator[str]:
    """The counts wished for, over seeded loads, with no replica and with no request among them."""
    rng, state = Random(0), policy.new_state()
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
        wish = policy.desired(state, load, step / 2)
        sane = isinstance(wish, int | float) and 0 <= wish <= ABSURD
        _require(sane, "desired must give a number from 0 to a billion")
        figures = policy.figures(state).values()
        _require(all(map(math.isfinite, figures)), "figures must be finite numbers")
        yield str(wish)


def _pass_through_band(band: FakeBand, request: Request) -> None:
    flow = band.enqueue(request)
    if request.id % 2:
        band.cancel(flow, request)
    else:
        band.finish(band.start(_select(band)), 10)


def _select(band: FakeBand) -> FakeFlow:
    flows = band.backlogged
    chosen: Any = band.policy.select_queue(band.state, flows)
    _require(flows == band.backlogged, "select_queue must not change the flows it is given")
    _require(chosen in flows.values(), "select_queue must return one of the flows it is given")
    _require(
        band.policy.select_queue(band.state, flows) is chosen,
        "choosing must cost nothing: asked twice, select_queue must give the same flow",
    )
    return flows[chosen.tenant]


def _check_pair(policy: OrderingPolicy, a: Request, b: Request, ab: float, ba: float) -> None:
    _require(a is not b or ab == 0, "compare must give 0 for a request and itself")
    _require(ab == -ba, "compare(a, b) and compare(b, a) must have opposite signs")
    _require(_sign(policy.compare(a, b)) == ab, "compare must give the same answer every time")
    first, second = policy.sort_key(a), policy.sort_key(b)
    agrees = (first < second, first == second) == (ab < 0, ab == 0)
    _require(agrees, "sort_key must give the same order as compare")


def _check_pool_policy(new_pool: Callable[[], FakePool], decide: Decide) -> None:
    _check_repeatable(lambda: list(_run_pool(new_pool(), decide)))
    pool = new_pool()
    _check_lets_go(pool.state, lambda request: _pass_through_pool(pool, decide, request))


def _run_pool(pool: FakePool, decide: Decide) -> Iterator[str]:
    """The replicas chosen, over a seeded mix of events."""
    rng = Random(0)
    for request in itertools.islice(_requests(rng), STEPS):
        now, offered = request.arrival, rng.sample(pool.replicas, rng.randint(1, 3))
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
    if replica := decide(pool, request, pool.replicas):
        attempt = pool.start(request, replica, request.arrival)
        pool.advance(attempt, 10, request.arrival)
        pool.finish(attempt, request.arrival)
        if request.id % 2:
            pool.restart(replica, request.arrival)


def _permit(pool: FakePool, request: Request, offered: list[FakeReplica]) -> FakeReplica | None:
    gate, given, now = pool.policy, list(offered), request.arrival
    assert isinstance(gate, SaturationController)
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
    """No finish is coming that could unblock it, so what it refuses would wait for ever."""
    list(_run_pool(pool, _permit))
    for attempt in pool.attempts:
        pool.finish(attempt, STEPS)
    long_ago = Reading(STEPS, waiting=1000, kv_usage=1.0, kv_capacity=100_000)
    for reading, size in itertools.product((None, long_ago), (1, 10**7)):
        replica = pool.replicas[0]
        replica.reading = None
        if reading:
            pool.read(replica, reading)
        request = Request(STEPS, "late", arrival=STEPS + 3600, input_tokens=size)
        _require(
            _permit(pool, request, [replica]) is replica,
            "an idle replica with stale or no metrics must take a request, however large",
        )


def _pick(pool: FakePool, request: Request, offered: list[FakeReplica]) -> FakeReplica:
    picker, given = pool.policy, list(offered)
    assert isinstance(picker, ReplicaPicker)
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


def _check_lets_go(state: object, pass_through: Callable[[Request], None]) -> None:
    sizes = []
    for first in (0, TENANTS):
        for number in range(first, first + TENANTS):
            own = Request(number, f"tenant-{number}", arrival=number, input_tokens=100)
            pass_through(replace(own, adapter="a", prefix_hashes=(number,), prefix_block_tokens=64))
        sizes.append(footprint(state))
    _require(
        sizes[1] - sizes[0] < TENANTS / 4,
        "its state must not grow with the tenants, requests or replicas that have come and gone",
    )


def _requests(rng: Random) -> Iterator[Request]:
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
    """NaN, which `inf - inf` gives, stays NaN and so equals nothing."""
    return 1 if number > 0 else -1 if number < 0 else number


def _require(kept: bool, rule: str) -> None:
    if not kept:
        raise AssertionError(rule)


@contextlib.contextmanager
def _blaming(policy: object) -> Iterator[None]:
    name = type(policy).__name__
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from error
    except Exception as error:
        raise AssertionError(f"{name}: a policy must not raise, but got {error!r}") from error
