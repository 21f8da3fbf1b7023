"""What each replica has been sent and has not finished, which is the load that every gate reads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Reversible

from msgspec import Struct

from policies import Holding, Reading, Request
from router.engine_protocol import YIELD_RATIO, EngineReport, usage
from router.flow.contexts import Contexts
from router.flow.events import Endpoint
from router.flow.prefix_index import ASSUMED_KV_CAPACITY, PrefixIndex

ASSUMED_MAX_SEQUENCES = 1024  # for an engine that does not say


class ReplicaLoad:
    """One replica's attempts, and totals that are always the sum over those attempts.

    Policies see it as a `policies.Replica`, which explains each total.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.report: EngineReport | None = None  # its scheduler plugin's latest
        self.has_plugin = False
        self.describe(endpoint)
        self.reading: Reading | None = None
        self.updates = 0  # rises whenever one of its attempts makes progress
        self.in_flight = self.sequences = self.unanswered = 0
        self.tokens = self.prefill_tokens = self.unseen_tokens = 0
        self.holdings: dict[tuple[int, str], FlowHolding] = {}  # by priority and tenant
        self.adapters: dict[str, int] = {}  # those in use, each with its number of attempts
        self.adapters_served: set[str] = set()  # those of them of which an attempt has ended
        self.contexts = Contexts()
        self.offload_tokens = 0  # the size of its engine's cache in CPU memory
        self._protected = 0  # attempts that are light, or outrank others
        self._pacing = False  # as of the last report
        self._attempts: dict[int, AttemptLoad] = {}
        self._prefixes = PrefixIndex()
        self.cached_tokens: Callable[[Request], int] = self._prefixes.cached_tokens

    @property
    def attempts(self) -> Reversible[AttemptLoad]:
        """Its attempts, oldest first."""
        return self._attempts.values()

    @property
    def busy(self) -> bool:
        return bool(self._attempts)

    @property
    def paced(self) -> bool:
        return self._pacing or self._protected > 0

    @property
    def cache_tokens(self) -> int:
        """The tokens of contexts that it can keep. A CPU cache copies what the GPU's has."""
        return max(self._prefixes.capacity, self.offload_tokens)

    def usage(self, tokens: int, sequences: int) -> float:
        """Return the share of this replica that so many tokens and sequences take."""
        slots = self.max_sequences or ASSUMED_MAX_SEQUENCES
        return usage(tokens, sequences, self._prefixes.capacity, slots)

    def has_slot_for(self, adapter: str | None) -> bool:
        """Return whether its engine could run this adapter beside those that are in use."""
        if not adapter or adapter in self.adapters:
            return True
        return len(self.adapters) < (self.endpoint.max_adapters or math.inf)

    def holding_of(self, request: Request, by_key: bool) -> FlowHolding | None:
        """Return what a request's tenant holds in its band, or what its key does."""
        holding = self.holdings.get((request.priority, request.tenant))
        return holding.keys.get(request.key) if holding and by_key else holding

    def yielding_to(self, request: Request) -> list[FlowHolding]:
        """Return the holdings of lower bands, and of rivals far over an `owed` request's own."""
        band = request.priority
        yielding = [each for (priority, _), each in self.holdings.items() if priority < band]
        if not request.owed:
            return yielding
        if request.among_keys:
            tenants = self.holdings.get((band, request.tenant))
            rivals = list(tenants.keys.values()) if tenants else []
        else:
            rivals = [each for (priority, _), each in self.holdings.items() if priority == band]
        own = self.holding_of(request, request.among_keys) or Holding()
        used = self.usage(own.tokens + request.input_tokens, own.sequences + request.sequences)
        bar = YIELD_RATIO * used / (1.0 if request.among_keys else request.share)
        return yielding + [
            each
            for each in rivals
            if self.usage(each.tokens, each.sequences) >= bar * each.share > 0
        ]

    def ahead_of(self, request: Request) -> Holding | None:
        ahead = Holding(self.tokens, self.sequences, self.prefill_tokens + self.unseen_tokens)
        yielding = self.yielding_to(request)
        for each in yielding:
            ahead.tokens -= each.tokens
            ahead.sequences -= each.sequences
            ahead.prefill_tokens -= each.prefill_tokens
        if request.light and request.among_keys:
            for (priority, tenant), each in self.holdings.items():
                if priority == request.priority and tenant != request.tenant:
                    ahead.prefill_tokens -= each.prefill_tokens
                    ahead.passed_sequences += each.sequences
        return ahead if yielding or ahead.passed_sequences else None

    def take_report(self, report: EngineReport | None) -> None:
        """Keep the scheduler plugin's latest report, or with None note that it has stopped."""
        self._pacing = bool(report and self.report and report.paced_steps > self.report.paced_steps)
        self.report = report
        self.has_plugin = report is not None
        self.offload_tokens = report.offload_tokens if report else 0
        self._prefixes.take_report(report)
        self.describe(self.endpoint)

    def describe(self, endpoint: Endpoint) -> None:
        """Take on an endpoint's description, keeping the load."""
        self.endpoint = endpoint
        self.id = endpoint.id
        self.name = endpoint.name
        self.stage = endpoint.stage
        self.group = endpoint.group
        self.max_sequences = self.report.max_sequences if self.report else endpoint.max_sequences

    def reserve(self, attempt_id: int, request: Request, now: float) -> AttemptLoad:
        """Count a new attempt, and assume that its prompt is cached here from now on."""
        key = request.priority, request.tenant
        holding = self.holdings.get(key) or self.holdings.setdefault(key, FlowHolding())
        holding.share = request.share
        keys = holding.keys
        own = keys.get(request.key) or keys.setdefault(request.key, FlowHolding())
        own.attempts += 1
        if request.adapter:
            self.adapters[request.adapter] = self.adapters.get(request.adapter, 0) + 1
        if request.light or request.outranks:
            self._protected += 1
        attempt = AttemptLoad(attempt_id, request, self, now, holding, own, request.input_tokens)
        attempt.prefill_tokens = max(request.input_tokens - self.cached_tokens(request), 1)
        if self.stage != "prefill":
            shows_first_token = (
                request.streamed or self.has_plugin or request.max_output_tokens in (0, 1)
            )
            attempt.watched = shows_first_token and self.stage == "whole"
        if request.prefix_hashes:
            self._prefixes.add(request)
        self._attempts[attempt_id] = attempt
        self._count(attempt, +1)
        return attempt

    def advance(self, attempt: AttemptLoad, input_tokens: int, output_tokens: int) -> None:
        """Count an attempt's new token totals. The first call marks the end of its prefill."""
        growth = input_tokens + output_tokens - attempt.input_tokens - attempt.output_tokens
        self.tokens += growth
        attempt.holding.tokens += growth
        attempt.key_holding.tokens += growth
        attempt.input_tokens = input_tokens
        attempt.output_tokens = output_tokens
        if not attempt.answering:
            attempt.answering = True
            self.unanswered -= 1
            self._end_prefill(attempt)
        self.updates += 1

    def free_slot(self, attempt: AttemptLoad) -> None:
        self._count(attempt, -1)
        attempt.holds_slot = False
        self._count(attempt, +1)

    def release(self, attempt: AttemptLoad) -> None:
        del self._attempts[attempt.id]
        self._count(attempt, -1)
        request = attempt.request
        if request.light or request.outranks:
            self._protected -= 1
        attempt.key_holding.attempts -= 1
        if not attempt.key_holding.attempts:
            del attempt.holding.keys[request.key]
            if not attempt.holding.keys:
                del self.holdings[request.priority, request.tenant]
        if adapter := request.adapter:
            self.adapters[adapter] -= 1
            self.adapters_served.add(adapter)
            if not self.adapters[adapter]:
                del self.adapters[adapter]
                self.adapters_served.remove(adapter)

    def observe(self, reading: Reading) -> None:
        """Keep a reading, and infer from it which prefills that cannot be watched have begun.

        An engine starts requests in order, so those that it reports as waiting are the last sent.
        """
        self.reading = reading
        self._prefixes.capacity = reading.kv_capacity or ASSUMED_KV_CAPACITY
        if self.unseen_tokens:
            sent = [a for a in self.attempts if a.prefill_tokens and a.sent_at < reading.at]
            for attempt in sent[: max(len(sent) - reading.waiting, 0)]:
                if not attempt.watched:
                    self._end_prefill(attempt)

    @contextlib.contextmanager
    def without(self, attempt: AttemptLoad) -> Iterator[None]:
        """Leave an attempt out of the totals for the moment, as if it had ended."""
        self._count(attempt, -1)
        try:
            yield
        finally:
            self._count(attempt, +1)

    def _end_prefill(self, attempt: AttemptLoad) -> None:
        self._count_prefill(attempt, -1)
        attempt.prefill_tokens = 0

    def _count(self, attempt: AttemptLoad, sign: int) -> None:
        """Add an attempt to the totals, or with a `sign` of -1 subtract it."""
        tokens = sign * (attempt.input_tokens + attempt.output_tokens)
        self.tokens += tokens
        attempt.holding.tokens += tokens
        attempt.key_holding.tokens += tokens
        if attempt.holds_slot:
            self.in_flight += sign
            sequences = sign * attempt.request.sequences
            self.sequences += sequences
            attempt.holding.sequences += sequences
            attempt.key_holding.sequences += sequences
        if not attempt.answering:
            self.unanswered += sign
            self._count_prefill(attempt, sign)

    def _count_prefill(self, attempt: AttemptLoad, sign: int) -> None:
        attempt.holding.prefill_tokens += sign * attempt.prefill_tokens
        attempt.key_holding.prefill_tokens += sign * attempt.prefill_tokens
        if attempt.watched:
            self.prefill_tokens += sign * attempt.prefill_tokens
        else:
            self.unseen_tokens += sign * attempt.prefill_tokens


class FlowHolding(Holding, eq=False, gc=False):
    """The part of a replica that one tenant holds in one band, or that one of its keys does."""

    share: float = 1.0  # that of a tenant's latest attempt; keys have equal shares
    keys: dict[str, FlowHolding] = {}  # a tenant's, by name
    attempts: int = 0  # a key's


class AttemptLoad(Struct, eq=False):
    """One attempt's part of a replica's load. `policies.Attempt` explains its fields."""

    id: int
    request: Request
    replica: ReplicaLoad
    sent_at: float
    holding: FlowHolding
    key_holding: FlowHolding
    input_tokens: int
    output_tokens: int = 0
    prefill_tokens: int = 0
    watched: bool = True
    answering: bool = False
    interrupted: bool = False
    transit: float = 0.0
    # A finished prefill has given up its slot, but holds its tokens until decode takes them.
    holds_slot: bool = True
    # Whether the front end has had output. A scheduler plugin can show it `answering` sooner.
    delivering: bool = False
    reported_output: int = 0  # what has been counted as service on the plugin's word alone
