"""Splits a request's time into phases, and finds what is usual for each and what ran beside it.

All of this is worked out from remembered requests when somebody asks.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from router.flow.events import Outcome, WaitSpan
from router.request.record import RequestRecord

QUEUE, PREFILL, DECODE, PAUSES = "queue", "prefill", "decode", "pauses"
ENGINE = "engine"  # prefill and decode together, if nothing showed when the first token came
SET_ASIDE = "engine-preemption"

# A phase is slow if it takes this many times the usual, and this many seconds more.
SLOW_FACTOR = 1.5
SLOW_SECONDS = 0.5
# A rough measure of work, by which requests of different sizes are compared.
_PREFILL_OVERHEAD_TOKENS = 256
_INPUT_TOKENS_PER_OUTPUT = 100
_MIN_DECODE_STEPS = 4  # fewer may come in one piece, and so show no pace
# A sample of each key's answers is enough, and quicker.
_ALL_OF_THE_FIRST = 50
_THEN_ONE_IN = 10

Seconds = dict[str, float]


class Run(Struct, array_like=True, gc=False):
    """A request as it is remembered. `until` is its end by the core's clock, or else now."""

    record: RequestRecord
    spans: list[WaitSpan]
    until: float

    def attempts(self) -> Iterator[tuple[WaitSpan, float, WaitSpan | None]]:
        """Yield each span that led to a replica, when that attempt ended, and the next span."""
        for span, following in itertools.zip_longest(self.spans, self.spans[1:]):
            if span.replica and following:
                yield span, (following.sent_at or self.until) - _waited(following), following
            elif span.replica:
                yield span, self.until, None

    def first_wait(self) -> tuple[float, float]:
        """Return when its first wait in the queue began and ended."""
        ended = (self.spans and self.spans[0].sent_at) or self.until
        return ended - sum(map(_waited, self.spans[:1])), ended


class Split(NamedTuple):
    """The time of a request that has ended."""

    phases: Seconds  # they add up to its duration
    pauses: Seconds  # that phase, by cause


def split(run: Run) -> Split:
    """Split the time of a request that has ended.

    A pause is all the time that an interruption cost: the wait, work that was thrown away, and
    reading the prompt again.
    """
    record = run.record
    began, dispatched = run.first_wait()
    queue = max(record.wait - sum(map(_waited, run.spans[1:])), dispatched - began)
    pauses = defaultdict[str, float](float)
    prefill = None
    for span, ended, following in run.attempts():
        first_token = span.first_token_at
        if following:
            pauses[following.after] += _waited(following)
        if following and not (record.streamed and first_token is not None):
            pauses[following.after] += ended - span.sent_at
            continue
        pauses[SET_ASIDE] += span.set_aside
        if prefill is not None:
            pauses[span.after] += (ended if first_token is None else first_token) - span.sent_at
        elif first_token is not None and span.after != "restart":
            prefill = first_token - span.sent_at
    if record.streamed and record.ttft is not None and len(run.spans) == 1:
        prefill = record.ttft - queue  # the gateway's own measure, which has no delay in it
    duration = run.until - began if record.duration is None else record.duration
    paused = sum(pauses.values())
    running = max(duration - queue - paused, 0.0)
    if not any(span.replica for span in run.spans):
        phases = {QUEUE: duration}
    elif prefill is None and not record.streamed and (record.output_tokens or record.ttft is None):
        phases = {QUEUE: queue, ENGINE: running, PAUSES: paused}
    else:
        prefill = running if prefill is None else min(max(prefill, 0.0), running)
        phases = {QUEUE: queue, PREFILL: prefill, DECODE: running - prefill, PAUSES: paused}
    return Split(phases, {cause: seconds for cause, seconds in pauses.items() if seconds > 0})


class Usual:
    """What each phase usually takes, going by the requests that were answered.

    That is the pace which a quarter of a model's answers reach, or of the same key's if that is
    quicker. A median would not do: in a flood, most answers are the flood's.
    """

    def __init__(self) -> None:
        # Seconds for each unit of work, by phase, model and perhaps tenant and key.
        self._paces = defaultdict[tuple[str | None, ...], list[float]](list)
        self._seen = defaultdict[tuple[str | None, ...], int](int)
        self._quartiles: dict[tuple[str | None, ...], float] = {}

    def add(self, run: Run) -> None:
        """Learn from a request, if it was answered. All must be added before the first question."""
        record = run.record
        if record.outcome is not Outcome.COMPLETED:
            return
        caller = record.model, record.tenant, record.key
        self._seen[caller] += 1
        if self._seen[caller] > _ALL_OF_THE_FIRST and self._seen[caller] % _THEN_ONE_IN:
            return
        work = _work(record)
        for phase, seconds in _with_engine(split(run).phases).items():
            if phase != PAUSES and (phase != DECODE or work[DECODE] >= _MIN_DECODE_STEPS):
                pace = seconds / work[phase]
                self._paces[phase, record.model].append(pace)
                self._paces[phase, *caller].append(pace)

    def of(self, record: RequestRecord, phase: str) -> float | None:
        """Return a phase's usual seconds for a request of this size, or None if that is unknown."""
        if phase == PAUSES:
            return 0.0
        everyone = phase, record.model
        if len(self._paces[everyone]) < 2:  # the one might be this request itself
            return 0.0 if phase == QUEUE else None
        own = *everyone, record.tenant, record.key
        pace = min(self._quartile(group) for group in (everyone, own) if self._paces[group])
        return pace * _work(record)[phase]

    def slowest(self, record: RequestRecord, phases: Seconds) -> str | None:
        """Return the slow phase that lost the most time, or None if none was slow."""
        lost = {}
        for phase, seconds in _with_engine(phases).items():
            usual = self.of(record, phase) if seconds > SLOW_SECONDS else None
            if usual is not None and seconds > SLOW_FACTOR * usual + SLOW_SECONDS:
                lost[phase] = seconds - usual
        if PREFILL in lost or DECODE in lost:
            lost.pop(ENGINE, None)  # their sum counts only where the usual of each cannot tell
        return max(lost, key=lost.__getitem__, default=None)

    def _quartile(self, group: tuple[str | None, ...]) -> float:
        if group not in self._quartiles:
            paces = sorted(self._paces[group])
            self._quartiles[group] = paces[(len(paces) - 1) // 4]
        return self._quartiles[group]


def _with_engine(phases: Seconds) -> Seconds:
    return phases | {ENGINE: phases[PREFILL] + phases[DECODE]} if PREFILL in phases else phases


def _work(record: RequestRecord) -> dict[str, float]:
    """Return the units of work that a request had in each phase."""
    read = max((record.input_tokens or record.prompt_tokens) - record.cached_tokens, 0)
    read += _PREFILL_OVERHEAD_TOKENS
    steps = max(record.output_tokens / max(record.sequences, 1) - 1, 0)
    return {QUEUE: 1, PREFILL: read, DECODE: steps, ENGINE: steps + read / _INPUT_TOKENS_PER_OUTPUT}


class Stay(Struct, gc=False):
    """The time that one attempt spent on a replica."""

    request: int
    tenant: str
    key: str | None
    replica: str | None
    began: float
    ended: float


def stays_of(run: Run) -> list[Stay]:
    record = run.record
    return [
        Stay(record.id, record.tenant, record.key, span.replica, span.sent_at, ended)
        for span, ended, _ in run.attempts()
    ]


def running_beside(
    own: Stay, stays: Iterable[Stay], name_tenants: bool
) -> dict[tuple[str | None, str | None], float]:
    """Return how many others ran during a stay on average, by tenant, and by key in its own tenant.

    A stay with no replica is compared with all of them.
    """
    running = defaultdict[tuple[str | None, str | None], float](float)
    began, ended = own.began, own.ended
    for other in stays:
        if other.ended <= began or other.began >= ended or other.request == own.request:
            continue
        if ended > began and own.replica in (None, other.replica):
            share = (min(ended, other.ended) - max(began, other.began)) / (ended - began)
            if other.tenant == own.tenant:
                running[other.tenant, other.key] += share
            else:
                running[other.tenant if name_tenants else None, None] += share
    return running


def _waited(span: WaitSpan) -> float:
    return sum(span.waited.values())
