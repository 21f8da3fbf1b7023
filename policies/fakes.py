"""A fake band and a fake pool of replicas, on which `contracts` tries a policy.

They implement the protocols of `views`, and call a policy's hooks in the order that the flow core
does.
"""

from collections import deque
from dataclasses import dataclass, field

from policies.interfaces import FairnessPolicy, PoolPolicy
from policies.views import Holding, Reading, Request, Stage


@dataclass(eq=False)
class FakeFlow:
    """A `Flow` whose requests go in the order of their arrival."""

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
    """One priority band's flows, which tell a fairness policy of every change."""

    def __init__(self, policy: FairnessPolicy) -> None:
        self.policy = policy
        self.state = policy.new_state()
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
        """Dispatch the request at the head of a flow, and return it."""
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
    """An `Attempt` whose progress is set by `FakePool`."""

    request: Request
    replica: "FakeReplica"
    sent_at: float
    input_tokens: int
    output_tokens: int = 0
    answering: bool = False
    interrupted: bool = False
    transit: float = 0.0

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
    """A `Replica` whose totals are summed from its attempts each time that they are read."""

    name: str
    max_sequences: int | None = None
    reading: Reading | None = None
    attempts: list[FakeAttempt] = field(default_factory=list)
    stage: Stage = "whole"
    restarts: int = 0
    cached: set[int] = field(default_factory=set)  # the prefix hashes of its last request
    group: str = ""
    has_plugin: bool = False
    paced: bool = False

    def ahead_of(self, request: Request) -> Holding | None:
        ahead = [a for a in self.attempts if a.request.priority >= request.priority]
        if len(ahead) == len(self.attempts):
            return None
        return Holding(
            sum(attempt.input_tokens + attempt.output_tokens for attempt in ahead),
            sum(attempt.request.sequences for attempt in ahead),
            sum(attempt.prefill_tokens for attempt in ahead),
        )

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
        return sum(1 for attempt in self.attempts if not attempt.answering)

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
    """Three replicas, which tell a gate or a picker of every change."""

    def __init__(self, policy: PoolPolicy) -> None:
        self.policy = policy
        self.state = policy.new_state()
        self.replicas = [
            FakeReplica("a"),
            FakeReplica("b", max_sequences=2),
            FakeReplica("c", max_sequences=8),
        ]

    @property
    def attempts(self) -> list[FakeAttempt]:
        return [attempt for replica in self.replicas for attempt in replica.attempts]

    def start(self, request: Request, replica: FakeReplica, now: float) -> FakeAttempt:
        """Dispatch a request to a replica, and return its attempt."""
        attempt = FakeAttempt(request, replica, now, request.input_tokens)
        replica.attempts.append(attempt)
        replica.cached = set(request.prefix_hashes)
        self.policy.on_dispatched(self.state, attempt)
        return attempt

    def advance(self, attempt: FakeAttempt, output_tokens: int, now: float) -> None:
        """Have an attempt write more output tokens."""
        attempt.output_tokens += output_tokens
        attempt.answering = True
        self.policy.on_tokens(self.state, attempt, now)

    def finish(self, attempt: FakeAttempt, now: float) -> None:
        attempt.replica.attempts.remove(attempt)
        self.policy.on_finished(self.state, attempt, now)

    def read(self, replica: FakeReplica, reading: Reading) -> None:
        """Give a replica a new reading."""
        replica.reading = reading
        self.policy.on_reading(self.state, replica)

    def restart(self, replica: FakeReplica, now: float) -> None:
        """Interrupt a replica's attempts, and replace it with one of the same name and a new id."""
        for attempt in list(replica.attempts):
            attempt.interrupted = True
            self.finish(attempt, now)
        self.policy.on_replica_gone(self.state, replica)
        fresh = FakeReplica(replica.name, replica.max_sequences, restarts=replica.restarts + 1)
        self.replicas[self.replicas.index(replica)] = fresh
