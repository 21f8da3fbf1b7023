"""What a simulated run gives back, and the figures that sum it up. Times are virtual seconds."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from router.flow.events import Outcome
from serving.autoscaler import Decision
from serving.simulation.workload import Request

# A tenant's service is its input tokens plus this many times its output tokens, as the policy
# virtual-token-count weighs them by default.
OUTPUT_WEIGHT = 2


@dataclass(slots=True)
class Result:
    """What became of one request, as its client saw it."""

    request: Request
    target: float | None = None  # for TTFT: its own, or its objective's
    outcome: Outcome = Outcome.CANCELLED  # stays so if the run is cut short
    dispatched_at: float | None = None  # the first time
    first_token_at: float | None = None
    ended_at: float | None = None
    output_tokens: int = 0
    cached_tokens: int = 0  # of its prompt, when it was first prefilled
    pauses: int = 0
    replica: str | None = None  # the last one
    retry_after: float | None = None

    @property
    def completed(self) -> bool:
        return self.outcome is Outcome.COMPLETED

    @property
    def ttft(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.request.arrival

    @property
    def latency(self) -> float | None:
        return None if self.ended_at is None else self.ended_at - self.request.arrival

    @property
    def on_time(self) -> bool:
        """Whether the request completed, and met its TTFT target if it has one."""
        return self.completed and (self.ttft or 0) <= (self.target or math.inf)


@dataclass(frozen=True, slots=True)
class Sample:
    """The queues and engines at one moment, and each tenant's tokens since the last sample."""

    time: float
    queued: int  # in the router
    in_flight: int
    engine_waiting: int  # of those in flight
    kv_usage: float  # 0 to 1, the mean over the engines
    replicas: int  # of all roles, with those that are starting or draining
    # A token counts when an engine first reads or writes it, whenever the client hears of it.
    input_tokens: Counter[str]
    output_tokens: Counter[str]

    @property
    def tokens(self) -> int:
        return self.input_tokens.total() + self.output_tokens.total()

    def service(self, tenant: str) -> int:
        """Return a tenant's weighted tokens in this sample."""
        return self.input_tokens[tenant] + OUTPUT_WEIGHT * self.output_tokens[tenant]


@dataclass(frozen=True)
class Run:
    """A finished simulation: a result for each request, and samples over time."""

    results: list[Result]  # in order of arrival
    samples: list[Sample]
    sample_every: float  # seconds
    replicas: int  # groups, at the start
    replica_seconds: float  # of all roles, each from its order to its release; a share once
    decisions: list[tuple[float, Decision]] | None  # the autoscaler's; None without one
    duration: float
    engine_preemptions: int  # inside the engines: by the scheduler plugin, or for lack of memory
    recomputed_tokens: int  # after those preemptions, and after the Router's pauses
    notes: tuple[str, ...]  # what in the config was not simulated
    gpus: int | None = None  # the size of the pool, if the run had one
    handovers: dict[str, int] = field(default_factory=dict)  # of GPUs between models, by reason
    wakes: int = 0
    cold_starts: int = 0  # after the run began

    @property
    def tenants(self) -> list[str]:
        return sorted({result.request.tenant for result in self.results})

    @property
    def recomputed_share(self) -> float:
        """The tokens that were computed again, as a share of all that were served."""
        return self.recomputed_tokens / (sum(each.tokens for each in self.samples) or 1)

    @property
    def turns_per_second(self) -> float | None:
        """The completed requests of sessions, for each second of the run; None if it had none."""
        turns = [result.completed for result in self.results if result.request.session]
        return sum(turns) / (self.duration or math.inf) if turns else None

    def service(self, start: float = 0.0, end: float = math.inf) -> dict[str, int]:
        """Return each tenant's weighted tokens from `start` to `end`, to the nearest samples."""
        samples = self._between(start, end)
        return {tenant: sum(each.service(tenant) for each in samples) for tenant in self.tenants}

    def tokens_per_second(self, start: float = 0.0, end: float = math.inf) -> float:
        """Return the throughput, input and output together, to the nearest samples."""
        tokens = sum(each.tokens for each in self._between(start, end))
        return tokens / (min(end, self.duration) - start) if tokens else 0.0

    def _between(self, start: float, end: float) -> list[Sample]:
        """Return the samples whose interval has its middle between `start` and `end`."""
        return [each for each in self.samples if start <= each.time - self.sample_every / 2 < end]


@dataclass(frozen=True)
class Summary:
    """The figures of a set of results.

    A TTFT is over the requests that got a token, and a latency over those that completed. Either is
    `nan` if there are none.
    """

    requests: int
    completed: int
    on_time: int  # completed, and within its TTFT target if it has one
    outcomes: dict[str, int]
    ttft_mean: float
    ttft_p50: float
    ttft_p99: float
    latency_mean: float
    latency_p99: float
    input_tokens: int
    output_tokens: int
    cached_share: float  # of the input tokens
    pauses: int


def summarise(results: Sequence[Result]) -> Summary:
    answered = [result for result in results if result.ttft is not None]
    ttfts = [result.ttft for result in results if result.ttft is not None]
    latencies = [result.latency or 0.0 for result in results if result.completed]
    input_tokens = sum(result.request.input_tokens for result in answered)
    return Summary(
        requests=len(results),
        completed=len(latencies),
        on_time=sum(1 for result in results if result.on_time),
        outcomes=dict(Counter(result.outcome.value for result in results).most_common()),
        ttft_mean=statistics.fmean(ttfts or [math.nan]),
        ttft_p50=percentile(ttfts, 50),
        ttft_p99=percentile(ttfts, 99),
        latency_mean=statistics.fmean(latencies or [math.nan]),
        latency_p99=percentile(latencies, 99),
        input_tokens=input_tokens,
        output_tokens=sum(result.output_tokens for result in results),
        cached_share=sum(result.cached_tokens for result in answered) / (input_tokens or 1),
        pauses=sum(result.pauses for result in results),
    )


def by_tenant(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Group results by their tenant, in order of name."""
    grouped = defaultdict(list)
    for result in results:
        grouped[result.request.tenant].append(result)
    return dict(sorted(grouped.items()))


def by_model(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Group the results of a run on a pool by their model, in order of name."""
    grouped = defaultdict(list)
    for result in results:
        grouped[result.request.model or ""].append(result)
    return dict(sorted(grouped.items()))


def percentile(values: Iterable[float], percent: float) -> float:
    """Return the least value that `percent` of the values do not exceed, or `nan` for none."""
    ordered = sorted(values)
    if not ordered:
        return math.nan
    rank = math.ceil(len(ordered) * percent / 100)
    return ordered[max(0, rank - 1)]
