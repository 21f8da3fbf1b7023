"""Figures for any set of results."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from serving.simulation.results import Result


@dataclass(frozen=True)
class Summary:
    """A time is over the requests that got that far, and is `nan` if none did."""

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
    ttfts = [result.ttft for result in results if result.ttft is not None]
    latencies = [result.latency or 0.0 for result in results if result.completed]
    answered = [result for result in results if result.ttft is not None]
    input_tokens = sum(result.request.input_tokens for result in answered)
    return Summary(
        requests=len(results),
        completed=len(latencies),
        on_time=sum(result.on_time for result in results),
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
    grouped = defaultdict(list)
    for result in results:
        grouped[result.request.tenant].append(result)
    return dict(sorted(grouped.items()))


def percentile(values: Iterable[float], percent: float) -> float:
    """The least of the values that at least `percent` of them do not exceed."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)] if ordered else math.nan
