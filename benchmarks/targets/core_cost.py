"""The flow core's CPU time for one request, with no engine and no simulator around it."""

import itertools
import random
import time
from collections import deque
from collections.abc import Iterator

from benchmarks.targets.bench import Bench
from benchmarks.targets.figures import Figure
from benchmarks.targets.setups import DEFAULT, Setup
from policies import Reading
from router.flow.config import TenantLimits
from router.flow.core import FlowCore
from router.flow.events import (
    Arrival,
    Command,
    Configured,
    Dispatch,
    Endpoint,
    Finished,
    LimitsChanged,
    MetricsSeen,
    Progressed,
    ReplicasChanged,
)
from router.request.prompt import BLOCK_TOKENS

REPLICAS = 8
SLOTS = 64
KV_TOKENS = 467_280
PROMPT_TOKENS = 1024
OUTPUT_TOKENS = 200
TICK = 0.001  # seconds of virtual time in a round
ROUNDS = 1000
REPEATS = 30
FREE_SLOTS = 256  # in the loads that have no backlog
EVERY_LIMIT = TenantLimits.model_validate(
    dict.fromkeys(["concurrency", "requestsPerMinute"], "1k")
    | dict.fromkeys(["tokensPerMinute", "tokensPerDay", "tokensPerMonth"], "1G")
)


def core_cost(bench: Bench) -> Iterator[Figure]:
    """Yield the CPU cost of a request under a backlog, with room, and with tenants' limits."""

    def measure(setup: Setup) -> tuple[float, ...]:
        loads = (
            Load(setup, 1000, 10_000, bench.seed),
            Load(setup, 10_000, 100_000, bench.seed),
            Load(setup, 1000, -FREE_SLOTS, bench.seed),
            Load(setup, 1000, -FREE_SLOTS, bench.seed, EVERY_LIMIT),
        )
        # Time the loads in turn and keep the least of each, since other work can only add.
        times = [[load.microseconds() for load in loads] for _ in range(REPEATS)]
        small, large, unqueued, limited = map(min, zip(*times, strict=True))
        return small, large / small, unqueued, limited - unqueued

    cost, growth, unqueued, limits = Bench(bench.traces).each(measure, [DEFAULT])  # no workers
    yield Figure("Core alone", "CPU for a request", "µs", cost, at_most=100)
    yield Figure("Core alone", "at 10x tenants and queue", "x", growth, at_most=1.5)
    yield Figure("Core alone", "CPU for a request that finds room", "µs", unqueued, at_most=100)
    yield Figure("Core alone", "more with all five limits set", "µs", limits)


class Load:
    """A flow core with a steady backlog of `queued` requests, or if that is negative, free slots.

    In each round one request arrives, one is answered and one ends.
    """

    def __init__(
        self, setup: Setup, tenants: int, queued: int, seed: int, limits: TenantLimits | None = None
    ) -> None:
        self._core = FlowCore()
        self.snapshots = self._core.snapshots
        self._now = 0.0
        self._starting: deque[int] = deque()  # dispatched, and with no tokens yet
        self._running: deque[int] = deque()
        self._arrivals = _arrivals(tenants, seed)
        roomy = Setup(setup.name, setup.flow_control | {"maxRequests": "1M"})
        pool = roomy.config(REPLICAS).routing().models["chat"].pool_settings
        self._core.handle(Configured({"chat": pool}, {}), 0.0)
        if limits:
            self._core.handle(LimitsChanged({f"tenant-{n}": limits for n in range(tenants)}), 0.0)
        replicas = [Endpoint(str(n), str(n), max_sequences=SLOTS) for n in range(REPLICAS)]
        self._core.handle(ReplicasChanged("chat", replicas), 0.0)
        for replica in replicas:
            self._core.handle(MetricsSeen("chat", replica.id, Reading(0.0, 0, 0.0, KV_TOKENS)), 0.0)
        for arrival in itertools.islice(self._arrivals, queued + REPLICAS * SLOTS):
            self._collect_dispatches(self._core.handle(arrival, 0.0))
        while self._starting:
            self._answer()

    def microseconds(self) -> float:
        """Run `ROUNDS` rounds, and return the mean CPU time of one."""
        arrivals = list(itertools.islice(self._arrivals, ROUNDS))
        began = time.process_time()
        for arrival in arrivals:
            self._now += TICK
            self._collect_dispatches(self._core.handle(arrival, self._now))
            self._collect_dispatches(
                self._core.handle(Finished(self._running.popleft()), self._now)
            )
            while self._starting:
                self._answer()
        return (time.process_time() - began) / ROUNDS * 1e6

    def _answer(self) -> None:
        request = self._starting.popleft()
        self._running.append(request)
        self._collect_dispatches(
            self._core.handle(Progressed(request, PROMPT_TOKENS, OUTPUT_TOKENS), self._now)
        )

    def _collect_dispatches(self, commands: list[Command]) -> None:
        for command in commands:
            assert isinstance(command, Dispatch), "the backlog must stay whole"
            self._starting.append(command.request)


def _arrivals(tenants: int, seed: int) -> Iterator[Arrival]:
    draw = random.Random(seed)
    for number in itertools.count():
        yield Arrival(
            number,
            "chat",
            f"tenant-{draw.randrange(tenants)}",
            input_tokens=PROMPT_TOKENS,
            prefix_hashes=tuple(draw.getrandbits(63) for _ in range(PROMPT_TOKENS // BLOCK_TOKENS)),
            prefix_block_tokens=BLOCK_TOKENS,
        )
