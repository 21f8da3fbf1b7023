"""What one flow did in a while, in a form that adds up and never grows with the traffic."""

import bisect
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

from router.flow.messages import Outcome

# Durations are counted in buckets that widen with them, from a millisecond to three days.
_WIDENING = 2 ** (1 / 16)  # so the middle of one is within 2.2% of all that it holds
bucket_of = functools.partial(bisect.bisect, [0.001 * _WIDENING**step for step in range(448)])


def percentile(buckets: Mapping[int, int], share: float) -> float | None:
    left = share * sum(buckets.values())
    for bucket in sorted(buckets):
        if (left := left - buckets[bucket]) <= 0:
            return round(0.001 * _WIDENING ** (bucket - 0.5), 6) if bucket else 0
    return None


@dataclass(slots=True)
class FlowStats:
    # Over the while:
    input_tokens: int = 0
    output_tokens: int = 0
    outcomes: defaultdict[Outcome, int] = field(default_factory=lambda: defaultdict(int))
    waits: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))  # by bucket
    ttfts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    # At its end:
    running: int = 0
    waiting: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))  # by cause
    longest_wait: float = 0.0

    @classmethod
    def total(cls, tallies: Iterable["FlowStats"]) -> Self:
        """Of several flows in the same while."""
        total = cls()
        for tally in tallies:
            total.add_past(tally)
            total.running += tally.running
            total.longest_wait = max(total.longest_wait, tally.longest_wait)
            _add(total.waiting, tally.waiting)
        return total

    def add_past(self, other: "FlowStats") -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        _add(self.outcomes, other.outcomes)
        _add(self.waits, other.waits)
        _add(self.ttfts, other.ttfts)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def queued(self) -> int:
        return sum(self.waiting.values())

    @property
    def requests(self) -> int:
        return self.running + self.queued + sum(self.outcomes.values())

    @property
    def cause(self) -> str | None:
        """What most of its waiting requests wait for."""
        return max(self.waiting, key=self.waiting.__getitem__, default=None)

    @property
    def refusals(self) -> dict[str, int]:
        """The commonest first. What an engine failed is counted too."""
        counts = Counter(self.outcomes).most_common()
        return {outcome.value: count for outcome, count in counts if outcome not in _NO_REFUSAL}


_NO_REFUSAL = (Outcome.COMPLETED, Outcome.CANCELLED, Outcome.INVALID)
_Key = TypeVar("_Key")


def _add(total: defaultdict[_Key, int], more: Mapping[_Key, int]) -> None:
    for key, count in more.items():
        total[key] += count
