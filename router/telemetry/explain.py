"""Remembers recent requests, and explains them as JSON, for the commands and the request log.

Remembering a request costs one encoding. All else is left until somebody asks, and is then done a
slice at a time, so that no decision waits for it.
"""

import asyncio
import contextlib
import heapq
import json
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field

from router.clock import Clock
from router.engine_protocol import Standing
from router.flow.events import Outcome, WaitSpan
from router.flow.snapshots import Snapshots
from router.request.record import EarlyRejection, RequestRecord
from router.telemetry.diagnosis import Survey
from router.telemetry.exposition import in_slices
from router.telemetry.phases import Run, split
from router.timings import DEFAULT_TIMINGS, Timings

MAX_MATCHES = 20  # callers choose their ids, so many requests may share one
MAX_LISTED = 200
_AT_A_TIME = 64  # requests, which take about a millisecond to read and compare
# The cause given to waiting outside this Router's queues, if that lasted long enough to show.
_ELSEWHERE = "elsewhere"
_MIN_ELSEWHERE_SECONDS = 0.001
_TURNED_AWAY = "turned-away"
_NOT_FAILURES = (Outcome.COMPLETED, Outcome.CANCELLED)
# A batch's sound lines are kept apart. They would evict the rest, and are meant to be slow.
_BATCH_LINES = "batch"
_RAN = (*_NOT_FAILURES, _BATCH_LINES, Outcome.ENGINE_ERROR)  # those that kept an engine busy

Json = dict[str, Any]
Remembered = Run | EarlyRejection

_encode = msgspec.msgpack.Encoder().encode
_decode_run = msgspec.msgpack.Decoder(Run).decode
_decode_early_rejection = msgspec.msgpack.Decoder(EarlyRejection).decode


class RequestQuery(BaseModel):
    """Which of the slow and the failed requests to list."""

    only: Literal["slow", "failed"] | None = None
    tenant: str | None = None
    key: str | None = None
    model: str | None = None
    limit: int = Field(20, ge=1, le=MAX_LISTED)

    def matches(self, request: Remembered) -> bool:
        if isinstance(request, EarlyRejection):
            is_whose = self.tenant in (None, request.tenant) and self.key in (None, request.key)
            return is_whose and not self.model
        record = request.record
        return (
            self.tenant in (None, record.tenant)
            and self.key in (None, record.key)
            and self.model in (None, record.model, record.adapter, record.asked_for)
        )


class RecentRequests:
    """The open requests, and the latest of each outcome.

    A `tenant` who asks is shown only its own, and no other tenant's name.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        open_records: Callable[[], Iterable[RequestRecord]],
        clock: Clock,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        self.logging = False  # whether each request's explanation is also printed when it ends
        self._snapshots = snapshots
        self._open_records = open_records
        self._clock = clock
        # By outcome. They are kept as bytes, which are small and which the garbage collector skips.
        self._ended = {
            outcome: deque[bytes](maxlen=timings.requests_kept)
            for outcome in (*Outcome, _TURNED_AWAY, _BATCH_LINES)
        }
        self._searching = asyncio.Lock()  # many searches at once would together hold the loop

    def record(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        """Remember a request that has ended."""
        encoded = _encode((record, spans, self._clock.now))
        is_line = record.batch and record.outcome in _NOT_FAILURES
        self._ended[_BATCH_LINES if is_line else record.outcome].append(encoded)
        if self.logging:
            _log(_explain_ended(_decode_run(encoded)))

    def record_early_rejection(self, request: EarlyRejection) -> None:
        """Remember a request that was rejected before it reached any queue."""
        self._ended[_TURNED_AWAY].append(_encode(request))
        if self.logging:
            _log(_explain_early_rejection(request))

    async def find(self, name: str, tenant: str | None = None) -> list[Json]:
        """Explain the requests that have this id, or whose answer has. The newest come first."""

        def matches(request: Remembered) -> bool:
            if isinstance(request, EarlyRejection):
                return name == request.request_id and tenant in (None, request.tenant)
            record = request.record
            return name in (record.request_id, record.answer_id) and tenant in (None, record.tenant)

        async with self._searching:
            running = {r.record.id: _explain_open(r) for r in self._open_runs(name) if matches(r)}
            ended = await self._latest(self._ended, name, matches, MAX_MATCHES)
            for run in ended:
                if isinstance(run, Run):
                    running.pop(run.record.id, None)  # it ended during the search
            survey = await self._survey(_models_of(ended))
            found = [*running.values(), *await _explain(ended, survey, tenant)]
        return sorted(found, key=lambda each: each["arrived"], reverse=True)[:MAX_MATCHES]

    async def notable(self, query: RequestQuery, tenant: str | None = None) -> list[Json]:
        """Explain the latest requests that were slow or that failed. The newest come first."""
        if tenant is not None:
            if query.tenant not in (None, tenant):
                return []
            query = query.model_copy(update={"tenant": tenant})
        async with self._searching:
            needle = query.key or query.tenant or query.model or ""
            found: list[Remembered] = []
            if query.only != "slow":
                failures = self._ended.keys() - {*_NOT_FAILURES, _BATCH_LINES}
                found += await self._latest(failures, needle, query.matches, query.limit)
            if query.only == "failed":
                return await _explain(found, await self._survey(_models_of(found)), tenant)
            survey = await self._survey({*self._snapshots.model_names(), *_models_of(found)})

            def is_slow(run: Remembered) -> bool:
                return isinstance(run, Run) and query.matches(run) and survey.is_slow(run)

            found += await self._latest(_NOT_FAILURES, needle, is_slow, query.limit)
            return await _explain(_newest(found, query.limit), survey, tenant)

    def _open_runs(self, request_id: str | None = None) -> Iterable[Run]:
        for record in list(self._open_records()):
            if request_id in (None, record.request_id):
                now = self._clock.now
                yield Run(record, list(self._snapshots.wait_spans(record.id, now)), now)

    async def _read(self, outcome: str, needle: str) -> AsyncIterator[list[Remembered]]:
        """Yield an outcome's requests in slices, the newest first. Each has this text somewhere."""
        decode = _decode_early_rejection if outcome == _TURNED_AWAY else _decode_run
        text = needle.encode(errors="replace")
        async for some in in_slices(reversed(self._ended[outcome].copy()), _AT_A_TIME):
            yield [decode(encoded) for encoded in some if text in encoded]

    async def _latest(
        self,
        outcomes: Iterable[str],
        needle: str,
        matches: Callable[[Remembered], bool],
        limit: int,
    ) -> list[Remembered]:
        found: list[Remembered] = []
        for outcome in outcomes:
            enough = len(found) + limit
            async for some in self._read(outcome, needle):
                found += filter(matches, some)
                if len(found) >= enough:
                    break
        return _newest(found, limit)

    async def _survey(self, models: Collection[str]) -> Survey:
        """Survey the requests of some models."""
        survey = Survey()
        if not models:
            return survey
        async for running in in_slices(self._open_runs(), _AT_A_TIME):
            for open_run in running:
                survey.add(open_run)
        for outcome in _RAN:
            async for some in self._read(outcome, "" if len(models) > 1 else min(models)):
                for run in some:
                    if isinstance(run, Run) and run.record.model in models:
                        survey.add(run)
        return survey


def _models_of(requests: Iterable[Remembered]) -> set[str]:
    return {request.record.model for request in requests if isinstance(request, Run)}


def _newest(requests: list[Remembered], limit: int) -> list[Remembered]:
    def arrived(request: Remembered) -> float:
        return request.record.arrived if isinstance(request, Run) else request.arrived

    return heapq.nlargest(limit, requests, key=arrived)


async def _explain(ended: list[Remembered], survey: Survey, tenant: str | None) -> list[Json]:
    explained = []
    for request in ended:
        if isinstance(request, Run):
            explained.append(_explain_ended(request) | survey.diagnose(request, tenant is None))
            await asyncio.sleep(0)
        else:
            explained.append(_explain_early_rejection(request))
    return explained


def _log(explanation: Json) -> None:
    """Print one line of JSON. It is ASCII, so that no name can end the line or steer a terminal."""
    with contextlib.suppress(OSError):  # a full disk must not cost a request its answer or its bill
        print(json.dumps(explanation), flush=True)


# One request as JSON.


def _explain_open(run: Run) -> Json:
    record, spans = run.record, run.spans
    state = "running" if spans and spans[-1].replica else "waiting"
    return {**_identity(record), "outcome": state, **_explain_waits(spans, 0.0)}


def _explain_ended(run: Run) -> Json:
    record = run.record
    phases, pauses = split(run)
    return {
        **_identity(record),
        "answerId": record.answer_id,
        "passedOver": [{"model": model, "reason": why} for model, why in record.passed_over],
        "outcome": record.outcome.value,
        **_explain_waits(run.spans, record.wait),
        "phases": {phase: _rounded(seconds) for phase, seconds in phases.items()},
        "pausedBy": _longest_first(pauses),
        "ttft": _rounded(record.ttft),
        "duration": _rounded(record.duration),
        "inputTokens": record.input_tokens,
        "cachedTokens": record.cached_tokens,
        "outputTokens": record.output_tokens,
        "refusal": record.rejection and msgspec.structs.asdict(record.rejection),
    }


def _explain_early_rejection(request: EarlyRejection) -> Json:
    return {
        "requestId": request.request_id,
        "arrived": _iso_time(request.arrived),
        "tenant": request.tenant,
        "key": request.key,
        "outcome": _TURNED_AWAY,
        "refusal": msgspec.structs.asdict(request.rejection),
    }


def _identity(record: RequestRecord) -> Json:
    """Return the fields that say which request this is, and whose."""
    return {
        "requestId": record.request_id,
        "arrived": _iso_time(record.arrived),
        "traceId": record.trace_id,
        "tenant": record.tenant,
        "key": record.key,
        "batch": record.batch,
        "model": record.model,
        "adapter": record.adapter,
        "objective": record.objective,
        "priority": record.priority,
    }


def _explain_waits(spans: Sequence[WaitSpan], front_end_wait: float) -> Json:
    """Return how long a request waited, for which causes, and where each of its attempts went.

    The wait that its front end measured also includes the way to the core and back.
    """
    by_cause = defaultdict[str, float](float)
    for span in spans:
        for cause, seconds in span.waited.items():
            by_cause[cause] += seconds
    core_wait = sum(by_cause.values())
    if front_end_wait - core_wait >= _MIN_ELSEWHERE_SECONDS:
        by_cause[_ELSEWHERE] = front_end_wait - core_wait
    return {
        "wait": _rounded(max(front_end_wait, core_wait)),
        "waitedOn": _longest_first(by_cause),
        "sessionTurn": (spans[0].session_turn or None) if spans else None,
        "attempts": [_explain_attempt(span) for span in spans],
    }


def _explain_attempt(span: WaitSpan) -> Json:
    attempt = {
        "after": span.after,
        "waitedOn": _longest_first(span.waited),
        "replica": span.replica,
    }
    if not span.picker:  # this Router has chosen no replica for it
        return attempt
    return attempt | {
        "prefill": span.prefill,
        "why": _why_chosen(span),
        "picker": span.picker,
        "replicas": dict(zip(("ready", "suitable", "withRoom"), span.choices, strict=True)),
        "inFlight": span.in_flight,
        "cachedTokens": span.cached_tokens,
        "standing": Standing(span.standing).name.lower(),
        "enginePreemptions": span.preemptions,
        "paced": span.paced,
    }


def _why_chosen(span: WaitSpan) -> str:
    """Return the reason why an attempt went to its replica."""
    ready, suitable, with_room = span.choices
    if with_room == 1:
        if ready == 1:
            return "only-ready"
        return "only-suitable" if suitable == 1 else "only-room"
    if span.picker == "least-work":
        return "cached-prefix" if span.most_cached else "least-work"
    return "picker"


def _longest_first(waited: Mapping[str, float]) -> dict[str, float]:
    causes = sorted(waited, key=lambda cause: -waited[cause])
    return {cause: round(waited[cause], 6) for cause in causes}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)


def _iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")
