"""Remembers recent requests, and explains each as JSON for `sluice explain` and the request log.

Remembering a request costs one encoding. The search and the JSON are left until somebody asks.
"""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from router.clock import Clock
from router.engine_protocol import Standing
from router.flow.events import WaitSpan
from router.flow.snapshots import Snapshots
from router.request.record import EarlyRejection, RequestRecord
from router.timings import DEFAULT_TIMINGS, Timings

MAX_MATCHES = 20  # callers choose their ids, so many requests may share one
# The cause given to waiting outside this Router's queues, if that lasted long enough to show.
_ELSEWHERE = "elsewhere"
_MIN_ELSEWHERE_SECONDS = 0.001

Json = dict[str, Any]

_encode = msgspec.msgpack.Encoder().encode
_decode_ended = msgspec.msgpack.Decoder(tuple[RequestRecord, list[WaitSpan]]).decode
_decode_early_rejection = msgspec.msgpack.Decoder(EarlyRejection).decode


class RecentRequests:
    """Finds a request by its id, among the open ones and the latest of each outcome."""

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
        self._ended_by_outcome = defaultdict[str, _RingBuffer](
            lambda: _RingBuffer(timings.requests_kept)
        )
        self._early_rejections = _RingBuffer(timings.requests_kept)

    def record(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        """Remember a request that has ended."""
        self._ended_by_outcome[record.outcome].add(record.request_id, (record, spans))
        if self.logging:
            _log(_explain_ended(record, spans))

    def record_early_rejection(self, request: EarlyRejection) -> None:
        """Remember a request that was rejected before it reached any queue."""
        self._early_rejections.add(request.request_id, request)
        if self.logging:
            _log(_explain_early_rejection(request))

    def find(self, request_id: str) -> list[Json]:
        """Return the explanations of the requests that have this id, the newest first."""
        found = [
            _explain_open(record, self._snapshots.wait_spans(record.id, self._clock.now))
            for record in self._open_records()
            if record.request_id == request_id
        ]
        for ended in self._ended_by_outcome.values():
            for encoded in ended.find(request_id):
                found.append(_explain_ended(*_decode_ended(encoded)))
        for encoded in self._early_rejections.find(request_id):
            found.append(_explain_early_rejection(_decode_early_rejection(encoded)))
        found.sort(key=lambda explanation: explanation["arrived"], reverse=True)
        return found[:MAX_MATCHES]


class _RingBuffer:
    """The latest requests, as bytes, which are small and which the garbage collector skips."""

    def __init__(self, size: int) -> None:
        self._ids = deque[str](maxlen=size)
        self._encoded = deque[bytes](maxlen=size)

    def add(self, request_id: str, request: object) -> None:
        self._ids.append(request_id)
        self._encoded.append(_encode(request))

    def find(self, request_id: str) -> list[bytes]:
        """Return the latest requests that have this id, still encoded."""
        entries = zip(self._ids, self._encoded, strict=True)
        return [encoded for entry_id, encoded in entries if entry_id == request_id][-MAX_MATCHES:]


def _log(explanation: Json) -> None:
    """Print one line of JSON. It is ASCII, so that no name can end the line or steer a terminal."""
    with contextlib.suppress(OSError):  # a full disk must not cost a request its answer or its bill
        print(json.dumps(explanation), flush=True)


# One request as JSON.


def _explain_open(record: RequestRecord, spans: Sequence[WaitSpan]) -> Json:
    state = "running" if spans and spans[-1].replica else "waiting"
    return {**_identity(record), "outcome": state, **_explain_waits(spans, 0.0)}


def _explain_ended(record: RequestRecord, spans: Sequence[WaitSpan]) -> Json:
    return {
        **_identity(record),
        "outcome": record.outcome.value,
        **_explain_waits(spans, record.wait),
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
        "outcome": "turned-away",
        "refusal": msgspec.structs.asdict(request.rejection),
    }


def _identity(record: RequestRecord) -> Json:
    """Return the fields that say which request this is, and whose."""
    return {
        "requestId": record.request_id,
        "arrived": _iso_time(record.arrived),
        "traceId": record.trace_id,
        "tenant": record.tenant,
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
