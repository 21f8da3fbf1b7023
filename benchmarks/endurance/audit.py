"""Compares what the clients saw with what the engines recorded. Each check yields problems."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.endurance.faults import Fault
from benchmarks.endurance.load import Result
from benchmarks.endurance.verdicts import Ending
from benchmarks.endurance.witness import Attempt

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


def check_rate(spans: Iterable[tuple[float, float]], limit: int) -> Iterator[str]:
    """Yield the first stretch of time in which more requests ran than `limit` a minute allows.

    A span is from when a request was sent until it ran, so it was admitted somewhere within.
    """
    in_order = sorted(spans, key=lambda span: span[1])
    for start, _ in in_order:
        ends = (ran for sent, ran in in_order if sent >= start)
        for taken, end in enumerate(ends, 1):
            if taken > limit * (1 + (end - start) / 60):
                yield f"{taken} requests ran in {end - start:.0f} s, at a limit of {limit} a minute"
                return


def check_bills(
    results: Iterable[Result], billed: Iterable[str], episodes: Sequence[Episode]
) -> Iterator[str]:
    """Yield each request with two rows in the ledger, and each that was answered and has none.

    A record is lost only if the gateway that holds it dies while there is no Router.
    """
    rows = Counter(billed)
    fatal = [episode for episode in episodes if episode.fault.name == "two at once"]
    for result in results:
        count = rows.pop(result.name, 0)
        due = result.ending is Ending.WHOLE and not any(e.covers(result.end) for e in fatal)
        if count > 1 or count < due:
            yield f"{result.name} ended as {result.ending}, and has {count} rows in the ledger"
    yield from (f"{name} was billed, but never sent" for name in rows)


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
