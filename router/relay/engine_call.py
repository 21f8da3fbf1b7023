"""Carries out one `Dispatch`: the prefill step if there is one, and then the answer's relay.

This is the hot path. `EngineCall._relay_at_once` runs for nearly every token, straight from the
engine's socket, and wakes no task.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from router.control.interface import Control
from router.engine_protocol import Rank
from router.engines.client import COMPUTE_HERE, EngineClient
from router.engines.connection import HttpError, NoConnection, Response, TooLong
from router.errors import ApiError
from router.flow.events import Arrival, Dispatch, Outcome, Prefilled, Progressed, Reject
from router.relay.response_id import ResponseId
from router.relay.resume import Transcript
from router.relay.rewriter import Rewriter
from router.request.body import JSON_ERRORS, Body, Route
from router.request.caller import Caller, id_for_engine
from router.request.record import RequestRecord
from router.request.resumable import continuation, output_limit

# Only the first token frees any room, so the core hears of the rest in steps: whichever is sooner.
REPORT_TOKENS = 8
REPORT_SECONDS = 0.25

_JSON = "application/json"
_ERROR_HEADERS_PASSED_ON = {"content-type", "retry-after"}
_KEY_REJECTED = {401, 403, 407}


class Sink(Protocol):
    """Where an answer goes: an HTTP response, or a handle's caller.

    A method may wait for a slow reader before it sends, but never after. So one that is cancelled
    has sent nothing.
    """

    async def start(self, headers: dict[str, str]) -> None: ...

    async def write(self, events: bytes) -> None: ...


@dataclass(eq=False, slots=True)
class OpenRequest:
    """A request as the front end holds it, from its arrival to its end, over all its attempts."""

    arrival: Arrival
    record: RequestRecord
    body: Body
    caller: Caller
    sink: Sink
    rewriter: Rewriter
    arrived_at: float
    # The core's next command for it, while it waits.
    decision: asyncio.Future[Dispatch | Reject] = field(default_factory=asyncio.Future)
    unsent: bytes = b""  # events that wait for a slow reader; they outlive a revoked attempt
    queued_for: float = 0.0
    first_byte_at: float | None = None
    # The token counts that the core was last told.
    reported_input: int = 0
    reported_output: int = 0

    def close_record(self, now: float) -> RequestRecord:
        """Fill in the record's final token counts and times, and return it."""
        record = self.record
        counts = self.rewriter
        if self.first_byte_at is None and record.outcome is not Outcome.CANCELLED:
            counts.forgive()  # it was rejected or failed, and its client got nothing for the work
        record.input_tokens = counts.input_tokens
        record.output_tokens = counts.output_tokens
        record.cached_tokens = counts.cached_tokens
        record.redone_tokens = counts.redone_tokens
        record.estimated = counts.estimated
        record.wait = self.queued_for
        record.duration = now - self.arrived_at
        if self.first_byte_at is not None:
            record.ttft = self.first_byte_at - self.arrived_at
        return record


@dataclass(eq=False)
class EngineFailure(Exception):
    """An attempt failed, and as far as can be told the fault is the engine's, not the request's."""

    engine: EngineClient
    error: ApiError  # what the client gets if no retry succeeds
    unreachable: bool = False


class EngineCall:
    """The exchange with the engines for one attempt at a request. Cancelling `run` aborts it."""

    def __init__(
        self,
        request: OpenRequest,
        control: Control,
        engine: EngineClient,
        prefill: EngineClient | None,
        rank: Rank,
        now: Callable[[], float],
    ) -> None:
        self.headers = {  # for the client
            "x-sluice-queue-ms": str(round(request.queued_for * 1000)),
            "x-sluice-replica": engine.backend.endpoint.name,
        }
        # The KV parameters of a finished prefill, until the decode engine shows that it took it.
        self.untaken_prefill: Any = None
        self._request = request
        self._control = control
        self._engine = engine
        self._prefill_engine = prefill
        self._rank = rank
        self._now = now
        self._rewriter = request.rewriter
        self._bounds = request.body.bounds
        self._request_id = id_for_engine(request.caller.request_id)
        self._silence = _SilenceTimeout(self._bounds.silence_timeout, now)
        self._sent_at: float | None = None  # to the engine that answers
        self._earlier_output = request.reported_output  # the tokens of its earlier attempts
        self._bytes_since_event = 0  # that have come since the last event for the client
        # Progress is next reported at this output or at this time. Both are 0 until it first is.
        self._report_at_tokens = 0
        self._report_at = 0.0

    async def run(self) -> bytes:
        """Relay the answer to the sink, and return its last bytes, to send once its room is free.

        Raise `EngineFailure` if another engine might do better, and otherwise `ApiError`.
        """
        try:
            rest = await self._answer_within_bounds()
        except BaseException as error:
            self._settle_counts(error)
            raise
        self._engine.health.succeeded()
        return rest

    def lost_engine_failure(self) -> EngineFailure:
        """Return the failure of a call that was revoked because one of its engines was lost."""
        prefill = self._prefill_engine
        engine = prefill if prefill and prefill.health.lost else self._engine
        return _failure(engine, "has stopped answering")

    async def _answer_within_bounds(self) -> bytes:
        try:
            async with self._silence.enforced():
                return await self._answer()
        except TimeoutError:
            error = self._bounds.error_for("silenceTimeout")
            raise EngineFailure(self._awaited_engine, error) from None
        except TooLong:  # a request can ask for that much, so it is not held against the engine
            raise self._bounds.error_for("maxAnswerBytes") from None

    async def _answer(self) -> bytes:
        engine = self._engine
        body = await self._body_to_send()
        extra = await self._extra_fields(body)
        self._sent_at = self._silence.since = self._now()
        post = self._post(engine, body.route, body.for_engine(self._served_name(engine), **extra))
        with _blaming_drops_on(engine), await post as response:
            await self._check_status(engine, response)
            self.headers["content-type"] = response.headers.get("content-type", _JSON)
            if body.streamed and response.content_type == "text/event-stream":
                return await self._relay_stream(response)
            return await self._relay_whole(response)

    @property
    def _awaited_engine(self) -> EngineClient:
        return self._engine if self._sent_at else self._prefill_engine or self._engine

    # What the engine is sent.

    async def _body_to_send(self) -> Body:
        """Return the client's body, or one that asks for the rest of an answer that has begun."""
        rewriter = self._rewriter
        if not (rewriter.started and rewriter.transcript):
            rewriter.next_attempt(None)
            return self._request.body
        try:
            body = await self._continuation(rewriter.transcript)
        except (HttpError, *JSON_ERRORS) as error:
            raise _failure(self._engine, "could not continue the answer") from error
        except ApiError:  # as when its context is shorter than the last one's; it is not at fault
            raise _failure(self._engine, "has no room for the rest of the answer").error from None
        rewriter.next_attempt(rewriter.transcript.splicer())
        return body

    async def _continuation(self, transcript: Transcript) -> Body:
        """Return a completion of the token ids so far, so that nothing is tokenised twice."""
        engine = self._engine
        body = self._request.body
        prompt = transcript.prompt
        detokenize = functools.partial(engine.detokenize, self._served_name(engine))
        await transcript.drop_half_character(detokenize)
        limit = output_limit(body) or ((await engine.traits()).context_length or 0) - len(prompt)
        return continuation(body, prompt, transcript.output, limit)

    async def _extra_fields(self, body: Body) -> dict[str, Any]:
        """Return the fields that Sluice adds to the body. A split request is prefilled for them."""
        extra: dict[str, Any] = {"return_token_ids": True} if self._rewriter.transcript else {}
        if body.route is Route.RESPONSES:
            tenant = self._request.caller.tenant
            extra["request_id"] = str(ResponseId.new(tenant, self._engine.id, body.model))
        if self._prefill_engine:
            if body.splittable:
                self.untaken_prefill = await self._prefill(self._prefill_engine, body)
            self._control.report(Prefilled(self._request.arrival.id), self._request.record)
            extra["kv_transfer_params"] = self.untaken_prefill or COMPUTE_HERE
        return extra

    async def _prefill(self, engine: EngineClient, body: Body) -> Any:
        """Run the prefill step, and return the KV parameters by which decode can fetch it."""
        post = self._post(engine, body.route, body.for_prefill(self._served_name(engine)))
        with _blaming_drops_on(engine), await post as response:
            await self._check_status(engine, response)
            answer = await self._read(response)
        try:
            params = msgspec.json.decode(answer, type=dict[str, Any]).get("kv_transfer_params")
        except JSON_ERRORS:
            raise _failure(engine, "gave a prefill answer that is not JSON") from None
        engine.health.succeeded()
        return params

    def _post(self, engine: EngineClient, route: Route, data: bytes) -> Awaitable[Response]:
        return engine.post(route, data, self._request_id, self._request.caller.trace, self._rank)

    def _served_name(self, engine: EngineClient) -> str:
        return self._request.arrival.adapter or engine.backend.served_name

    # What the engine answers.

    async def _check_status(self, engine: EngineClient, response: Response) -> None:
        if response.status != 200:
            names = _ERROR_HEADERS_PASSED_ON & response.headers.keys()
            theirs = {name: response.headers[name] for name in names}
            body = await self._read(response)
            raise _error_from(engine, response.status, body, self.headers, theirs)

    def _read(self, response: Response) -> Awaitable[bytes]:
        return response.read(self._bounds.max_answer_bytes)

    async def _relay_whole(self, response: Response) -> bytes:
        """Read an unstreamed answer, send the client its headers, and return its body."""
        if self._rewriter.started:
            raise _failure(self._engine, "did not stream the rest of the answer")
        answer = self._rewriter.rewrite_whole(await self._read(response))
        if not answer:
            raise _failure(self._engine, "aborted the answer, or gave one that is not JSON")
        self._report_progress()
        self._note_pace()
        await self._send_headers({"content-length": str(len(answer))})
        return answer

    async def _relay_stream(self, response: Response) -> bytes:
        """Relay a stream's events, and return the last ones.

        vLLM sends its 200 before prefill. Ours waits for an event, so it can still be an error.
        """
        request = self._request
        rewriter = self._rewriter
        while True:
            events = self._rewrite(response.take())
            request.unsent += events
            if rewriter.ended or response.complete:
                return await self._end_stream(response)
            if events or response.on_piece:
                await self._flush()
                response.on_piece = self._relay_at_once
            if not (response.pieces or response.complete):
                await response.more()

    def _relay_at_once(self, data: bytes) -> bool:
        """Relay a piece of the stream without waiting, and return whether that could be done.

        A slow reader, and the end of the stream, are left to `_relay_stream`.
        """
        rewriter = self._rewriter
        events = self._rewrite(data)
        if rewriter.ended or (events and not _done_at_once(self._request.sink.write(events))):
            self._request.unsent = events
            return False
        if rewriter.output_tokens >= self._report_at_tokens or self._now() >= self._report_at:
            self._report_progress()
        return True

    def _rewrite(self, data: bytes) -> bytes:
        """Return the client's events that a piece completes. Raise if an event never ends."""
        if events := self._rewriter.feed(data):
            self._bytes_since_event = 0
            return events
        self._bytes_since_event += len(data)
        if self._bytes_since_event > self._bounds.max_answer_bytes:
            raise TooLong
        return events

    async def _end_stream(self, response: Response) -> bytes:
        """Return a finished stream's last events, or raise if it ended badly.

        Clients hang up at the closing event, so it must wait until the request counts as complete.
        """
        request = self._request
        rewriter = self._rewriter
        if rewriter.error or not rewriter.complete:
            if request.unsent:
                await self._flush()
            if rewriter.error:
                raise _error_from(self._engine, rewriter.error_status, rewriter.error, self.headers)
            raise _failure(self._engine, "ended its stream before the answer was finished")
        response.skip_rest()
        self._note_pace()
        await self._prepare_to_write()
        return request.unsent + rewriter.missing_total() + rewriter.closing

    # What the client is sent.

    async def _flush(self) -> None:
        """Send the client the events that have piled up, waiting for it if need be."""
        await self._prepare_to_write()
        if self._request.unsent:
            await self._wait_for_reader(self._request.sink.write(self._request.unsent))
            self._request.unsent = b""

    async def _prepare_to_write(self) -> None:
        """Report a stream's progress, and send its headers if they have not gone out yet."""
        self._report_progress()
        if self._request.first_byte_at is None:
            await self._send_headers({"cache-control": "no-cache"})

    async def _send_headers(self, headers: dict[str, str]) -> None:
        await self._wait_for_reader(self._request.sink.start(self.headers | headers))
        self._request.first_byte_at = self._now()

    async def _wait_for_reader(self, sending: Awaitable[None]) -> None:
        self._silence.since = math.inf  # the engine is not silent while nobody listens to it
        try:
            async with asyncio.timeout(self._bounds.send_timeout):
                await sending
        except TimeoutError:
            raise self._bounds.error_for("sendTimeout") from None
        self._silence.since = self._now()

    # What the Router is told.

    def _report_progress(self) -> None:
        """Tell the core of any new tokens, and restart the silence timeout."""
        request = self._request
        self.untaken_prefill = None
        input_tokens = self._rewriter.input_tokens
        # A resumed attempt may redo the tokens of a split character, so never report fewer.
        output_tokens = max(self._rewriter.output_tokens, self._earlier_output)
        changed = output_tokens != request.reported_output or input_tokens != request.reported_input
        if changed or not self._report_at:
            request.reported_input = input_tokens
            request.reported_output = output_tokens
            progress = Progressed(request.arrival.id, input_tokens, output_tokens)
            self._control.report(progress, request.record)
        self._silence.since = now = self._now()
        self._report_at_tokens = output_tokens + REPORT_TOKENS
        self._report_at = now + REPORT_SECONDS

    def _note_pace(self) -> None:
        written = self._rewriter.output_tokens - self._earlier_output
        seconds = self._now() - (self._sent_at or 0)
        self._engine.note_pace(written / self._request.body.sequences, seconds)

    def _settle_counts(self, error: BaseException) -> None:
        """Put the token counts right, for the core and for the bill, when a call is cut short."""
        rewriter = self._rewriter
        if self._report_at:  # this attempt has had output
            self._report_progress()
        elif rewriter.started:  # only an earlier one has, and its counts stand
            return
        elif isinstance(error, asyncio.CancelledError):
            rewriter.bill_estimate(self._estimate_output())
        elif not isinstance(error.__cause__, NoConnection):  # an engine may have worked on it
            rewriter.interrupted()

    def _estimate_output(self) -> int:
        """Estimate by the engine's pace what it has written of an answer that shows nothing yet."""
        body = self._request.body
        seconds = 0 if body.streamed or not self._sent_at else self._now() - self._sent_at
        limit = 0 if body.max_output_tokens == 0 else output_limit(body) or math.inf
        return int(min(seconds * self._engine.pace, limit)) * body.sequences


class _SilenceTimeout:
    """A timeout that is put off by assigning to `since`, which is far cheaper than a new timer."""

    __slots__ = ("_limit", "_now", "_timer", "since")

    def __init__(self, limit: float, now: Callable[[], float]) -> None:
        self.since = math.inf  # the last sign of life, or infinity while none is expected
        self._limit = limit
        self._now = now

    @contextlib.asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Raise `TimeoutError` out of the block once a silence has lasted for the limit."""
        self.since = self._now()
        async with asyncio.timeout(None) as timeout:
            self._check(timeout)
            try:
                yield
            finally:
                self._timer.cancel()

    def _check(self, timeout: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        left = self._limit - max(self._now() - self.since, 0)
        if left > 0:
            self._timer: asyncio.TimerHandle = loop.call_later(left, self._check, timeout)
        else:
            timeout.reschedule(loop.time())


def _failure(engine: EngineClient, what: str, unreachable: bool = False) -> EngineFailure:
    """Return a failure for which the client would get a 502 that says what the engine did."""
    message = f"The engine {engine.backend.endpoint.name} {what}."
    return EngineFailure(engine, ApiError.of(502, Outcome.ENGINE_ERROR.value, message), unreachable)


def _error_from(
    engine: EngineClient,
    status: int,
    body: bytes,
    our_headers: dict[str, str],
    its_headers: dict[str, str] | None = None,
) -> Exception:
    """Return the exception for an engine's own error. Only a 4xx is the request's fault."""
    if status in _KEY_REJECTED:  # the key is ours, not the client's, and the body may quote it
        return _failure(engine, f"refused the router's key with {status}; check its apiKey")
    headers = our_headers | {"content-type": _JSON} | (its_headers or {})
    if 400 <= status < 500:
        return ApiError(status, Outcome.INVALID.value, body, headers)
    status = status if status >= 500 else 502
    return EngineFailure(engine, ApiError(status, Outcome.ENGINE_ERROR.value, body, headers))


@contextlib.contextmanager
def _blaming_drops_on(engine: EngineClient) -> Iterator[None]:
    """Turn a broken connection inside the block into a failure of this engine."""
    try:
        yield
    except TooLong:
        raise
    except HttpError as error:
        what = f"dropped the connection ({type(error).__name__})"
        raise _failure(engine, what, unreachable=True) from error


def _done_at_once(write: Coroutine[Any, Any, None]) -> bool:
    """Run a sink's `write` if it needs no wait, and return whether it ran.

    A sink waits only before it sends, so a write that would wait can be dropped and repeated later.
    """
    for _ in write.__await__():
        write.close()
        return False
    return True
