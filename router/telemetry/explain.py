"""The Router's memory of requests. A request pays for one encoding, and a question for the rest."""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from router.clock import Clock
from router.flow.events import WaitSpan
from router.flow.snapshots import Snapshots
from router.request.record import EarlyRejection, RequestRecord
from router.timings import DEFAULT_TIMINGS, Timings

# MERGED account:
# MERGED One request as JSON, for `sluice explain` and the request log.


ELSEWHERE = "elsewhere"  # than in this Router's queues
NOTICEABLE = 0.001

Json = dict[str, Any]


def of_turned_away(request: EarlyRejection) -> Json:
    return {
        "requestId": request.request_id,
        "arrived": _date(request.arrived),
        "tenant": request.tenant,
        "outcome": "turned-away",
        "refusal": msgspec.structs.asdict(request.refusal),
    }


def of_open(record: RequestRecord, spans: Sequence[WaitSpan]) -> Json:
    state = "running" if spans and spans[-1].replica else "waiting"
    return {**_identity(record), "outcome": state, **_waits(spans, 0.0)}


def of_ended(record: RequestRecord, spans: Sequence[WaitSpan]) -> Json:
    return {
        **_identity(record),
        "outcome": record.outcome.value,
        **_waits(spans, record.wait),
        "ttft": _rounded(record.ttft),
        "duration": _rounded(record.duration),
        "inputTokens": record.input_tokens,
        "outputTokens": record.output_tokens,
        "refusal": record.refusal and msgspec.structs.asdict(record.refusal),
    }


def _identity(record: RequestRecord) -> Json:
    return {
        "requestId": record.request_id,
        "arrived": _date(record.arrived),
        "traceId": record.trace_id,
        "tenant": record.tenant,
        "model": record.model,
        "adapter": record.adapter,
        "objective": record.objective,
        "priority": record.priority,
    }


def _waits(spans: Sequence[WaitSpan], felt: float) -> Json:
    """`felt` is the front end's measure, which includes the way to the core and back."""
    total = defaultdict[str, float](float)
    for span in spans:
        for cause, seconds in span.waited.items():
            total[cause] += seconds
    queued = sum(total.values())
    if felt - queued >= NOTICEABLE:
        total[ELSEWHERE] = felt - queued
    attempts = [_attempt(span) for span in spans]
    return {"wait": _rounded(max(felt, queued)), "waitedOn": _longest(total), "attempts": attempts}


def _attempt(span: WaitSpan) -> Json:
    attempt = {"after": span.after, "waitedOn": _longest(span.waited), "replica": span.replica}
    if not span.picker:
        return attempt
    return attempt | {
        "prefill": span.prefill,
        "why": _why(span),
        "picker": span.picker,
        "replicas": dict(zip(("ready", "suitable", "withRoom"), span.choices, strict=True)),
        "inFlight": span.in_flight,
        "cachedTokens": span.cached_tokens,
    }


def _why(span: WaitSpan) -> str:
    ready, suitable, with_room = span.choices
    if with_room == 1:
        return "only-ready" if ready == 1 else "only-suitable" if suitable == 1 else "only-room"
    if span.picker == "least-work":
        return "cached-prefix" if span.most_cached else "least-work"
    return "picker"


def _longest(waited: Mapping[str, float]) -> dict[str, float]:
    return {cause: round(waited[cause], 6) for cause in sorted(waited, key=lambda c: -waited[c])}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)


def _date(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")


SHOWN = 20  # of those that share an id

_encode = msgspec.msgpack.Encoder().encode
_read_ended = msgspec.msgpack.Decoder(tuple[RequestRecord, list[WaitSpan]]).decode
_read_turned_away = msgspec.msgpack.Decoder(EarlyRejection).decode


class _Kept:
    """As bytes, which are small, and which the garbage collector never visits."""

    def __init__(self, size: int) -> None:
        self._ids, self._packed = deque[str](maxlen=size), deque[bytes](maxlen=size)

    def add(self, request_id: str, value: object) -> None:
        self._ids.append(request_id)
        self._packed.append(_encode(value))

    def last(self, request_id: str) -> list[bytes]:
        pairs = zip(self._ids, self._packed, strict=True)
        return [packed for each, packed in pairs if each == request_id][-SHOWN:]


class RecentRequests:
    def __init__(
        self,
        snapshots: Snapshots,
        open_records: Callable[[], Iterable[RequestRecord]],
        clock: Clock,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        self._clock = clock
        self.logging = False
        self._snapshots, self._open_records = snapshots, open_records
        self._ended = defaultdict[str, _Kept](lambda: _Kept(timings.requests_kept))
        self._turned_away = _Kept(timings.requests_kept)

    def ended(self, record: RequestRecord, spans: Sequence[WaitSpan]) -> None:
        self._ended[record.outcome].add(record.request_id, (record, spans))
        if self.logging:
            _log(of_ended(record, spans))

    def turned_away(self, request: EarlyRejection) -> None:
        self._turned_away.add(request.request_id, request)
        if self.logging:
            _log(of_turned_away(request))

    def find(self, request_id: str) -> list[Json]:
        """The newest first."""
        found = [self._open(r) for r in self._open_records() if r.request_id == request_id]
        for kept in self._ended.values():
            found += [of_ended(*_read_ended(each)) for each in kept.last(request_id)]
        for each in self._turned_away.last(request_id):
            found.append(of_turned_away(_read_turned_away(each)))
        return sorted(found, key=lambda each: each["arrived"], reverse=True)[:SHOWN]

    def _open(self, record: RequestRecord) -> Json:
        return of_open(record, self._snapshots.wait_spans(record.id, self._clock.now))


def _log(request: Json) -> None:
    """In ASCII, so that no name can end the line or steer a terminal."""
    with contextlib.suppress(OSError):  # a full disk must not cost a request its answer or its bill
        print(json.dumps(request), flush=True)
