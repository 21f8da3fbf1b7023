"""One try at an answer: the prefill step if there is one, then the relay."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from router.clock import now
from router.control.interface import Control
from router.engines.client import COMPUTE_HERE, EngineClient
from router.engines.connection import HttpError, NoConnection, Response, TooLong
from router.errors import ApiError
from router.flow.events import Arrival, Dispatch, Outcome, Prefilled, Progressed, Reject
from router.relay.response_id import ResponseId
from router.relay.resume import Transcript
from router.relay.rewriter import Rewriter
from router.request.body import UNREADABLE, Body, Route
from router.request.caller import Caller, id_for_engine
from router.request.record import RequestRecord
from router.request.resumable import continuation, output_limit

# MERGED call:
# MERGED One request, as the front end holds it.


class Sink(Protocol):
    """Where an answer goes: an HTTP response, or a handle's caller.

    It may wait for a slow reader before it sends, never after: a cancelled call has sent nothing.
    """

    async def start(self, headers: dict[str, str]) -> None: ...

    async def write(self, events: bytes) -> None: ...


@dataclass(eq=False, slots=True)
class OpenRequest:
    arrival: Arrival
    record: RequestRecord
    body: Body
    caller: Caller
    sink: Sink
    rewriter: Rewriter
    arrived_at: float
    decision: asyncio.Future[Dispatch | Reject] = field(default_factory=asyncio.Future)
    unsent: bytes = b""  # events that were waiting for a slow reader when an attempt was revoked
    queued_for: float = 0.0
    first_byte_at: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0

    def close_record(self) -> RequestRecord:
        record, tally = self.record, self.rewriter
        if self.first_byte_at is None and record.outcome is not Outcome.CANCELLED:
            tally.forgive()  # refused or failed, with nothing to show for the work
        record.input_tokens, record.output_tokens = tally.input_tokens, tally.output_tokens
        record.cached_tokens, record.redone_tokens = tally.cached_tokens, tally.redone_tokens
        record.estimated = tally.estimated
        record.wait, record.duration = self.queued_for, now() - self.arrived_at
        if self.first_byte_at is not None:
            record.ttft = self.first_byte_at - self.arrived_at
        return record


# MERGED failures:
# MERGED What goes wrong at an engine, as the client's error, and whether the engine is to blame.


_KEY_REFUSED = {401, 403, 407}


@dataclass(eq=False)
class EngineFailure(Exception):
    """The engine's fault, not the request's, as far as can be told."""

    engine: EngineClient
    error: ApiError
    unreachable: bool = False


def answered(
    engine: EngineClient,
    status: int,
    body: bytes,
    ours: dict[str, str],
    theirs: dict[str, str] | None = None,
) -> Exception:
    """The engine's own error, with our headers and those of its own that are passed on."""
    if status in _KEY_REFUSED:  # ours, not the client's, and its words may quote the key
        return broken(engine, f"refused the router's key with {status}; check its apiKey")
    headers = ours | {"content-type": "application/json"} | (theirs or {})
    if 400 <= status < 500:
        return ApiError(status, Outcome.INVALID.value, body, headers)
    status = status if status >= 500 else 502
    return EngineFailure(engine, ApiError(status, Outcome.ENGINE_ERROR.value, body, headers))


def broken(engine: EngineClient, what: str, unreachable: bool = False) -> EngineFailure:
    message = f"The engine {engine.backend.endpoint.name} {what}."
    return EngineFailure(engine, ApiError.of(502, Outcome.ENGINE_ERROR.value, message), unreachable)


@contextlib.contextmanager
def dropped_by(engine: EngineClient) -> Iterator[None]:
    try:
        yield
    except TooLong:
        raise
    except HttpError as error:
        what = f"dropped the connection ({type(error).__name__})"
        raise broken(engine, what, unreachable=True) from error


# MERGED silence:
# MERGED A timeout that each sign of life puts off, for the price of one assignment.


class Silence:
    __slots__ = ("_limit", "_timer", "since")

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.since = math.inf  # while nothing is being waited for

    @contextlib.asynccontextmanager
    async def bounded(self) -> AsyncIterator[None]:
        """Raises TimeoutError."""
        self.since = now()
        async with asyncio.timeout(None) as timeout:
            self._look(timeout)
            try:
                yield
            finally:
                self._timer.cancel()

    def _look(self, timeout: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        if (left := self._limit - max(now() - self.since, 0)) > 0:
            self._timer: asyncio.TimerHandle = loop.call_later(left, self._look, timeout)
        else:
            timeout.reschedule(loop.time())


# After the first, a token frees nothing, so the core hears of them in steps.
REPORT_TOKENS = 8
REPORT_SECONDS = 0.25

_JSON = "application/json"
_PASSED_ON = {"content-type", "retry-after"}


class EngineCall:
    def __init__(
        self,
        call: OpenRequest,
        control: Control,
        engine: EngineClient,
        prefill: EngineClient | None,
    ) -> None:
        self.untaken: Any = None  # the KV parameters of a prefill, until decode answers
        self._engine = engine
        self._prefill_engine = prefill
        self._call = call
        self._control = control
        self._rewriter = call.rewriter
        self._bounds = call.body.bounds
        self._silence = Silence(self._bounds.silence_timeout)
        self._held = 0  # bytes that have come since the last event for the client
        self._counted_before = call.output_tokens
        self._report_at_tokens, self._report_at = 0, 0.0
        self._sent_at: float | None = None
        self._request_id = id_for_engine(call.caller.request_id)
        self.headers = {
            "x-sluice-queue-ms": str(round(call.queued_for * 1000)),
            "x-sluice-replica": engine.backend.endpoint.name,
        }

    async def run(self) -> bytes:
        """Streams events to the sink, and returns what is left to send once the place is free."""
        try:
            rest = await self._answer_in_time()
        except BaseException as error:
            self._cut_short(error)
            raise
        self._engine.health.succeeded()
        return rest

    def lost(self) -> EngineFailure:
        """The failure of an attempt that was revoked."""
        prefill = self._prefill_engine
        engine = prefill if prefill and prefill.health.lost else self._engine
        return broken(engine, "has stopped answering")

    async def _answer_in_time(self) -> bytes:
        try:
            async with self._silence.bounded():
                return await self._answer()
        except TimeoutError:
            raise EngineFailure(self._awaited, self._bounds.refusal("silenceTimeout")) from None
        except TooLong:  # a request can ask for that much, so it is not held against the engine
            raise self._bounds.refusal("maxAnswerBytes") from None

    async def _answer(self) -> bytes:
        body = await self._body()
        extra = await self._extra_fields(body)
        self._sent_at = self._silence.since = now()
        with dropped_by(self._engine), await self._post(self._engine, body, extra) as response:
            await self._check(self._engine, response)
            self.headers["content-type"] = response.headers.get("content-type", _JSON)
            streams = body.streamed and response.content_type == "text/event-stream"
            return await (self._stream(response) if streams else self._whole(response))

    @property
    def _awaited(self) -> EngineClient:
        return self._engine if self._sent_at else self._prefill_engine or self._engine

    async def _body(self) -> Body:
        """The client's own, or one that asks for the rest of an answer that has begun."""
        rewriter = self._rewriter
        if not (rewriter.started and rewriter.transcript):
            rewriter.next_attempt(None)
            return self._call.body
        try:
            body = await self._continuation(rewriter.transcript)
        except (HttpError, *UNREADABLE) as error:
            raise broken(self._engine, "could not continue the answer") from error
        except ApiError:  # as when its context is shorter than the last one's; it is not at fault
            raise broken(self._engine, "has no room for the rest of the answer").error from None
        rewriter.next_attempt(rewriter.transcript.seam())
        return body

    async def _continuation(self, transcript: Transcript) -> Body:
        engine, body, prompt = self._engine, self._call.body, transcript.prompt
        decode = functools.partial(engine.detokenize, self._served_name(engine))
        await transcript.drop_half_character(decode)
        limit = output_limit(body) or await engine.context_length() - len(prompt)
        return continuation(body, prompt, transcript.output, limit)

    async def _extra_fields(self, body: Body) -> dict[str, Any]:
        extra: dict[str, Any] = {"return_token_ids": True} if self._rewriter.transcript else {}
        if body.route is Route.RESPONSES:
            tenant, endpoint = self._call.caller.tenant, self._engine.backend.endpoint.id
            extra["request_id"] = str(ResponseId.new(tenant, endpoint, body.model))
        if self._prefill_engine:
            extra["kv_transfer_params"] = await self._kv_params(self._prefill_engine, body)
        return extra

    async def _kv_params(self, engine: EngineClient, body: Body) -> Any:
        if body.splittable:
            self.untaken = await self._prefill(engine, body)
        self._control.report(Prefilled(self._call.arrival.id), self._call.record)
        return self.untaken or COMPUTE_HERE

    async def _prefill(self, engine: EngineClient, body: Body) -> Any:
        data = body.for_prefill(self._served_name(engine))
        post = engine.post(body.route, data, self._request_id, self._call.caller.trace)
        with dropped_by(engine), await post as response:
            await self._check(engine, response)
            answer = await self._read(response)
        try:
            params = msgspec.json.decode(answer, type=dict[str, Any]).get("kv_transfer_params")
        except UNREADABLE:
            raise broken(engine, "gave a prefill answer that is not JSON") from None
        engine.health.succeeded()
        return params

    async def _whole(self, response: Response) -> bytes:
        if self._rewriter.started:
            raise broken(self._engine, "did not stream the rest of the answer")
        if not (answer := self._rewriter.whole(await self._read(response))):
            raise broken(self._engine, "aborted the answer, or gave one that is not JSON")
        self._report_progress()
        self._note_pace()
        await self._start({"content-length": str(len(answer))})
        return answer

    async def _stream(self, response: Response) -> bytes:
        """vLLM sends its 200 before prefill. Ours waits for an event, so it can still change."""
        call, rewriter = self._call, self._rewriter
        while True:
            events = self._feed(response.take())
            call.unsent += events
            if rewriter.ended or response.complete:
                return await self._end_stream(response)
            if events or response.stand_in:
                await self._flush()
                response.stand_in = self._relay_at_once
            if not (response.pieces or response.complete):
                await response.more()

    def _relay_at_once(self, data: bytes) -> bool:
        """The way of nearly every token. A slow reader, and the end, are left to `_stream`."""
        rewriter = self._rewriter
        events = self._feed(data)
        if rewriter.ended or (events and not _done_at_once(self._call.sink.write(events))):
            self._call.unsent = events
            return False
        if rewriter.output_tokens >= self._report_at_tokens or now() >= self._report_at:
            self._report_progress()
        return True

    def _feed(self, data: bytes) -> bytes:
        if events := self._rewriter.feed(data):
            self._held = 0
        elif (held := self._held + len(data)) > self._bounds.max_answer_bytes:
            raise TooLong
        else:
            self._held = held
        return events

    async def _end_stream(self, response: Response) -> bytes:
        """Clients hang up at the closing event, so it goes once the request counts as complete."""
        call, rewriter = self._call, self._rewriter
        if rewriter.error or not rewriter.complete:
            if call.unsent:
                await self._flush()
            if rewriter.error:
                raise answered(self._engine, rewriter.error_status, rewriter.error, self.headers)
            raise broken(self._engine, "ended its stream before the answer was finished")
        response.skip_rest()
        self._note_pace()
        await self._announce()
        return call.unsent + rewriter.missing_total() + rewriter.closing

    async def _flush(self) -> None:
        await self._announce()
        if self._call.unsent:
            await self._to_reader(self._call.sink.write(self._call.unsent))
            self._call.unsent = b""

    async def _announce(self) -> None:
        self._report_progress()
        if self._call.first_byte_at is None:
            await self._start({"cache-control": "no-cache"})

    async def _start(self, headers: dict[str, str]) -> None:
        await self._to_reader(self._call.sink.start(self.headers | headers))
        self._call.first_byte_at = now()

    async def _to_reader(self, sending: Awaitable[None]) -> None:
        self._silence.since = math.inf  # the engine is not being listened to
        try:
            async with asyncio.timeout(self._bounds.send_timeout):
                await sending
        except TimeoutError:
            raise self._bounds.refusal("sendTimeout") from None
        self._silence.since = now()

    def _report_progress(self) -> None:
        call, counted = self._call, self._rewriter
        self.untaken = None
        # Half a character that is written again has been counted already.
        output = max(counted.output_tokens, self._counted_before)
        changed = (call.input_tokens, call.output_tokens) != (counted.input_tokens, output)
        if changed or not self._report_at:
            call.input_tokens, call.output_tokens = counted.input_tokens, output
            self._control.report(
                Progressed(call.arrival.id, call.input_tokens, output), call.record
            )
        self._silence.since = heard = now()
        self._report_at_tokens, self._report_at = output + REPORT_TOKENS, heard + REPORT_SECONDS

    def _note_pace(self) -> None:
        written = self._rewriter.output_tokens - self._counted_before
        self._engine.wrote(written / self._call.body.sequences, now() - (self._sent_at or 0))

    def _cut_short(self, error: BaseException) -> None:
        """Leaves the counts right, for the core and for the bill."""
        body, rewriter = self._call.body, self._rewriter
        if self._report_at:
            self._report_progress()
        elif rewriter.started:
            return
        elif isinstance(error, asyncio.CancelledError):
            # An unstreamed answer shows nothing until its end, so go by the engine's pace.
            unseen = 0 if body.streamed or not self._sent_at else now() - self._sent_at
            limit = 0 if body.max_output_tokens == 0 else output_limit(body) or math.inf
            rewriter.guess(int(min(unseen * self._engine.pace, limit)) * body.sequences)
        elif not isinstance(error.__cause__, NoConnection):
            rewriter.interrupted()

    def _post(self, engine: EngineClient, body: Body, extra: dict[str, Any]) -> Awaitable[Response]:
        data = body.for_engine(self._served_name(engine), **extra)
        return engine.post(body.route, data, self._request_id, self._call.caller.trace)

    async def _check(self, engine: EngineClient, response: Response) -> None:
        if response.status != 200:
            headers = {
                name: response.headers[name] for name in _PASSED_ON & response.headers.keys()
            }
            body = await self._read(response)
            raise answered(engine, response.status, body, self.headers, headers)

    def _read(self, response: Response) -> Awaitable[bytes]:
        return response.read(self._bounds.max_answer_bytes)

    def _served_name(self, engine: EngineClient) -> str:
        return self._call.arrival.adapter or engine.backend.served_name


def _done_at_once(write: Coroutine[Any, Any, None]) -> bool:
    """A sink waits only before it sends, so a write that would wait can be dropped and repeated."""
    for _ in write.__await__():
        write.close()
        return False
    return True
