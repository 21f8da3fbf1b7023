"""Statistics of flows, in a form that can be added up and that never grows with the traffic.

A flow is one tenant's requests in one priority band of one model.
"""

import bisect
import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

from router.flow.events import Outcome

MAX_FLOWS_SHOWN = 10  # the busiest of all, and again the busiest of the listed tenants

# Durations are counted in buckets that widen with them, from a millisecond to three days.
_SHORTEST = 0.001
_WIDENING = 2 ** (1 / 16)  # so that a bucket's middle is within 2.2% of all that it holds
_BUCKET_BOUNDS = [_SHORTEST * _WIDENING**step for step in range(448)]

_NOT_REJECTIONS = (Outcome.COMPLETED, Outcome.CANCELLED, Outcome.INVALID)

_Key = TypeVar("_Key")


@dataclass(slots=True)
class FlowStats:
    """What one flow, or several together, did in an interval, and its state at the end of it."""

    # Its activity during the interval. Waits and TTFTs are counted by `bucket_of`.
    input_tokens: int = 0
    output_tokens: int = 0
    ended_input_tokens: int = 0  # of the answered requests that have ended
    cached_tokens: int = 0  # a part of those
    outcomes: defaultdict[Outcome, int] = field(default_factory=lambda: defaultdict(int))
    waits: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    ttfts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    # Its state at the end of the interval.
    running: int = 0
    waiting: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))  # by cause
    longest_wait: float = 0.0

    @classmethod
    def total(cls, flows: Iterable["FlowStats"]) -> Self:
        """Return the sum of several flows' statistics for the same interval."""
        total = cls()
        for stats in flows:
            total.add_activity(stats)
            total.running += stats.running
            total.longest_wait = max(total.longest_wait, stats.longest_wait)
            _add_counts(total.waiting, stats.waiting)
        return total

    def add_activity(self, other: "FlowStats") -> None:
        """Add the other's tokens and ended requests, but not its waiting or running ones."""
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.ended_input_tokens += other.ended_input_tokens
        self.cached_tokens += other.cached_tokens
        _add_counts(self.outcomes, other.outcomes)
        _add_counts(self.waits, other.waits)
        _add_counts(self.ttfts, other.ttfts)

    @property
    def tokens(self) -> int:
        """The input and output tokens. It is negative if an estimate was corrected downwards."""
        return self.input_tokens + self.output_tokens

    @property
    def cache_hits(self) -> float | None:
        """The share of the input that engines found cached, or None if no answer has ended."""
        read = self.ended_input_tokens
        return round(min(self.cached_tokens / read, 1), 3) if read else None

    @property
    def queued(self) -> int:
        return sum(self.waiting.values())

    @property
    def requests(self) -> int:
        """The number of requests that are running, are waiting or have ended."""
        return self.running + self.queued + sum(self.outcomes.values())

    @property
    def main_cause(self) -> str | None:
        """What most of the waiting requests wait for, or None if none waits."""
        return max(self.waiting, key=self.waiting.__getitem__, default=None)

    @property
    def rejections(self) -> dict[str, int]:
        """The count of each kind of rejection, and of engine errors, the commonest first."""
        counts = Counter(self.outcomes).most_common()
        return {outcome.value: count for outcome, count in counts if outcome not in _NOT_REJECTIONS}


# A priority and a tenant. The tenant None stands for all of a band's flows that are not shown.
FlowKey = tuple[int, str | None]
Flows = dict[FlowKey, FlowStats]


def keep_busiest(flows: Flows, listed_tenants: Collection[str]) -> Flows:
    """Return the busiest flows, and the sum of each band's other flows under the tenant None.

    The tenants that the config lists are also ranked on their own, so that a crowd of unknown
    names cannot hide them.
    """
    requests = {key: stats.requests for key, stats in flows.items() if key[1] is not None}
    listed = [key for key in requests if key[1] in listed_tenants]
    shown = {
        *heapq.nlargest(MAX_FLOWS_SHOWN, requests, key=requests.__getitem__),
        *heapq.nlargest(MAX_FLOWS_SHOWN, listed, key=requests.__getitem__),
    }
    groups = defaultdict(list)
    for key, stats in flows.items():
        priority, _ = key
        groups[key if key in shown else (priority, None)].append(stats)
    return {key: FlowStats.total(group) for key, group in groups.items()}


# Returns the bucket of a duration in seconds. Every request calls it, and a partial is quickest.
bucket_of = functools.partial(bisect.bisect, _BUCKET_BOUNDS)


def percentile(buckets: Mapping[int, int], share: float) -> float | None:
    """Return the seconds within which this share of the durations lie, or None if there are none.

    `buckets` holds the number of durations in each bucket.
    """
    remaining = share * sum(buckets.values())
    for bucket in sorted(buckets):
        remaining -= buckets[bucket]
        if remaining <= 0:
            return round(_SHORTEST * _WIDENING ** (bucket - 0.5), 6) if bucket else 0
    return None


def _add_counts(total: defaultdict[_Key, int], more: Mapping[_Key, int]) -> None:
    for key, count in more.items():
        total[key] += count
