"""Makes an OpenTelemetry span of each request, between its caller's span and its engine's.

The spans are made in the gateway, so the Router does no work for them. They hold no prompt, no
answer and no error message, since a message may quote the prompt.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.request.caller import Caller
from router.request.record import RequestRecord

CLOSE_TIMEOUT = 2.0  # seconds for the last spans to reach a collector

_W3C = TraceContextTextMapPropagator()


class Tracer:
    """Starts requests' spans, and exports them from a thread that no request waits for."""

    def __init__(self, exporters: Iterable[SpanExporter]) -> None:
        named = OTELResourceDetector().detect().attributes.get(SERVICE_NAME, "sluice")
        resource = Resource.create({SERVICE_NAME: named})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("sluice")

    def begin(self, route: str, caller: Caller, record: RequestRecord) -> "RequestSpan":
        """Start a request's span, and note its trace in its record."""
        span = self._start(route, caller)
        record.trace_id = _trace_id(span)
        return RequestSpan(self._tracer, span)

    def turn_away(self, route: str, caller: Caller, code: str) -> None:
        """Write the span of a request that was rejected before it reached a queue."""
        span = self._start(route, caller)
        _end(span, "turned-away", code)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._provider.shutdown), CLOSE_TIMEOUT)

    def _start(self, route: str, caller: Caller) -> trace.Span:
        attributes = {
            "http.route": str(route),
            "sluice.request_id": caller.request_id,
            "sluice.tenant": caller.tenant,
            "sluice.key": caller.key,
            "sluice.batch": caller.batch,
        }
        parent = _W3C.extract(caller.trace, Context())
        kind = trace.SpanKind.SERVER
        return self._tracer.start_span(f"POST {route}", parent, kind, _known(attributes))


@dataclass(slots=True)
class _Wait:
    """One wait in the queue, in Unix nanoseconds, and the replica that the request then went to."""

    began: int
    ended: int
    replica: str | None = None


class RequestSpan:
    """The span of one request. A child for each of its phases is written when it ends."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())
        self._waits: list[_Wait] = []
        self.headers: dict[str, str] = {}  # the trace headers for the engine
        _W3C.inject(self.headers, self._context)

    def waited(self, seconds: float) -> None:
        """Note a wait in the queue that has just ended."""
        now = time.time_ns()
        self._waits.append(_Wait(now - round(seconds * 1e9), now))

    def sent_to(self, replica: str) -> None:
        self._waits[-1].replica = replica

    def end(self, record: RequestRecord) -> None:
        record.trace_id = _trace_id(self._span)  # a fallback may have opened another record
        if not self._span.is_recording():
            return
        for name, began, ended, replica in self._phases(record, time.time_ns()):
            where = _known({"sluice.replica": replica})
            child = self._tracer.start_span(name, self._context, attributes=where, start_time=began)
            child.end(ended)
        attributes = {
            "gen_ai.request.model": record.asked_for,
            "gen_ai.response.model": record.adapter or record.model,
            "gen_ai.response.id": record.answer_id,
            "gen_ai.usage.input_tokens": record.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "sluice.objective": record.objective,
            "sluice.priority": record.priority,
        }
        self._span.set_attributes(_known(attributes))
        _end(self._span, record.outcome.value, record.rejection.code if record.rejection else None)

    def _phases(
        self, record: RequestRecord, now: int
    ) -> Iterator[tuple[str, int, int, str | None]]:
        """Yield each wait and what followed it. Only a stream shows a gateway its first token."""
        first_token = now
        if record.ttft is not None and record.duration is not None:
            first_token -= round((record.duration - record.ttft) * 1e9)
        for wait, following in itertools.zip_longest(self._waits, self._waits[1:]):
            yield "queue" if wait is self._waits[0] else "pause", wait.began, wait.ended, None
            sent, ended = wait.ended, following.began if following else now
            if wait.replica and not record.streamed:
                yield "engine", sent, ended, wait.replica
            elif wait.replica:
                if first_token > sent:
                    yield "prefill", sent, min(first_token, ended), wait.replica
                if first_token < ended:
                    yield "decode", max(first_token, sent), ended, wait.replica


def _trace_id(span: trace.Span) -> str:
    return trace.format_trace_id(span.get_span_context().trace_id)


def _end(span: trace.Span, outcome: str, error_code: str | None) -> None:
    span.set_attribute("sluice.outcome", outcome)
    if error_code:
        span.set_attribute("error.type", error_code)
        span.set_status(trace.StatusCode.ERROR)
    span.end()


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
