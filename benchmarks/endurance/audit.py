"""Compares what the clients saw with what the engines recorded. Each check yields problems."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.endurance.faults import Fault
from benchmarks.endurance.load import Result
from benchmarks.endurance.verdicts import Ending
from benchmarks.endurance.witness import Attempt

LONGEST_TRANSIT = 5.0  # seconds from a client to the Router

_NEVER_RIGHT = (Ending.WRONG, Ending.CUT_SILENTLY, Ending.HUNG)


@dataclass(frozen=True)
class Episode:
    """One fault, and the span of time in which it may explain a failed request."""

    fault: Fault
    start: float
    recovery: float  # seconds from the end of the harm until the app was healthy
    end: float  # when every request that it could have touched had ended

    def covers(self, moment: float) -> bool:
        return self.start <= moment <= self.end

    def failures(self, results: Iterable[Result]) -> list[Result]:
        return [result for result in results if result.failed and self.covers(result.end)]

    def explains(self, result: Result) -> bool:
        broken = result.ending is Ending.BROKEN
        allowed = self.fault.may_break_connections if broken else self.fault.may_fail_requests
        return allowed and self.covers(result.end)


def check_endings(results: Iterable[Result], episodes: Sequence[Episode]) -> Iterator[str]:
    """Yield each failure that no fault explains, and each ending that is never right."""
    for result in results:
        excused = not result.failed or any(episode.explains(result) for episode in episodes)
        if result.ending in _NEVER_RIGHT or not excused:
            before = [episode.fault.name for episode in episodes if episode.start <= result.end]
            cause = before[-1] if before else "no fault"
            yield f"{result.name}: {result.ending}, after '{cause}': {result.detail[:300]}"


def check_attempts(results: Iterable[Result], attempts: Sequence[Attempt]) -> Iterator[str]:
    """Yield each request whose ending does not fit what the engines did for it."""
    made = _grouped(attempts, lambda attempt: attempt.request)
    for result in results:
        own = made.pop(result.name, [])
        if result.ending is Ending.WHOLE and not any(attempt.finished for attempt in own):
            yield f"{result.name} was answered whole, but no engine finished it"
        if result.ending is Ending.REFUSED and own:
            yield f"{result.name} was refused, but ran"
        if peak(own) > 1:
            yield f"{result.name} ran twice at once: {own}"
        if result.ending is not Ending.LEFT and any(a.ran and a.start > result.end for a in own):
            yield f"{result.name} ran again after it had ended as {result.ending}"
    yield from (f"{name} ran, but never ended for its client" for name in made)


def peaks(attempts: Iterable[Attempt], key: Callable[[Attempt], str]) -> dict[str, int]:
    """Return the most attempts that ran at once, for each value of `key`."""
    return {name: peak(group) for name, group in _grouped(attempts, key).items()}


def check_limit(peaks: Mapping[str, int], prefix: str, limit: int) -> Iterator[str]:
    """Yield each peak over the limit, among those whose names begin with `prefix`."""
    for name, most in peaks.items():
        if name.startswith(prefix) and most > limit:
            yield f"{name} ran {most} at once, over its limit of {limit}"


def check_rate(sent: Sequence[float], episodes: Iterable[Episode], limit: int) -> Iterator[str]:
    """Yield each span in which more requests ran than `limit` a minute allows.

    The spans lie between restarts of the Router, since each Router begins with a full allowance.
    """
    restarts = (at for e in episodes if e.fault.may_restart_router for at in (e.start, e.end))
    edges = [min(sent, default=0), *restarts, max(sent, default=0)]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        taken = sum(start <= at <= end for at in sent)
        if taken > limit * (1 + (max(end - start, 0) + LONGEST_TRANSIT) / 60):
            yield f"{taken} requests ran in {end - start:.0f} s, at a limit of {limit} a minute"


def peak(attempts: Iterable[Attempt]) -> int:
    """Return the most attempts that ran at once."""
    steps = (step for a in attempts if a.end > a.start for step in ((a.start, 1), (a.end, -1)))
    running = most = 0
    for _, step in sorted(steps):
        running += step
        most = max(most, running)
    return most


def _grouped(
    attempts: Iterable[Attempt], key: Callable[[Attempt], str]
) -> dict[str, list[Attempt]]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[key(attempt)].append(attempt)
    return groups
