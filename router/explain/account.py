"""One request as JSON, for `sluice explain` and the request log."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from router.flow.messages import WaitSpan
from router.record import EarlyRejection, RequestRecord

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


def of_open(record: RequestRecord, legs: Sequence[WaitSpan]) -> Json:
    state = "running" if legs and legs[-1].replica else "waiting"
    return {**_identity(record), "outcome": state, **_waits(legs, 0.0)}


def of_ended(record: RequestRecord, legs: Sequence[WaitSpan]) -> Json:
    return {
        **_identity(record),
        "outcome": record.outcome.value,
        **_waits(legs, record.wait),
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


def _waits(legs: Sequence[WaitSpan], felt: float) -> Json:
    """`felt` is the front end's measure, which includes the way to the core and back."""
    total = defaultdict[str, float](float)
    for leg in legs:
        for cause, seconds in leg.waited.items():
            total[cause] += seconds
    queued = sum(total.values())
    if felt - queued >= NOTICEABLE:
        total[ELSEWHERE] = felt - queued
    attempts = [_attempt(leg) for leg in legs]
    return {"wait": _rounded(max(felt, queued)), "waitedOn": _longest(total), "attempts": attempts}


def _attempt(leg: WaitSpan) -> Json:
    attempt = {"after": leg.after, "waitedOn": _longest(leg.waited), "replica": leg.replica}
    if not leg.picker:
        return attempt
    return attempt | {
        "prefill": leg.prefill,
        "why": _why(leg),
        "picker": leg.picker,
        "replicas": dict(zip(("ready", "suitable", "withRoom"), leg.choices, strict=True)),
        "inFlight": leg.in_flight,
        "cachedTokens": leg.cached_tokens,
    }


def _why(leg: WaitSpan) -> str:
    ready, suitable, with_room = leg.choices
    if with_room == 1:
        return "only-ready" if ready == 1 else "only-suitable" if suitable == 1 else "only-room"
    if leg.picker == "least-work":
        return "cached-prefix" if leg.most_cached else "least-work"
    return "picker"


def _longest(waited: Mapping[str, float]) -> dict[str, float]:
    return {cause: round(waited[cause], 6) for cause in sorted(waited, key=lambda c: -waited[c])}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)


def _date(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")
