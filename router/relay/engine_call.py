"""Carries out one `Dispatch`: the prefill step if there is one, and then the answer's relay.

This is the hot path. `EngineCall._relay_at_once` runs for nearly every token, straight from the
engine's socket, and wakes no task.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from router.control.interface import Control, PrefillAbandoned, TransferFailed
from router.engines.client import COMPUTE_HERE, EngineClient
from router.engines.connection import HeadersTooLong, HttpError, NoConnection, Response, TooLong
from router.errors import ApiError, rate_limit_headers
from router.flow.events import Arrival, Dispatch, Outcome, Prefilled, Progressed, Reject
from router.relay.additions import Additions
from router.relay.failures import (
    NEVER_STARTED,
    EngineFailure,
    Fault,
    blaming_drops_on,
    error_from,
    failure_of,
)
from router.relay.outbox import STREAM_HEADERS, Outbox
from router.relay.response_id import ResponseId
from router.relay.resume import Splicer, Transcript
from router.relay.rewriter import Rewriter
from router.request.agents import Agent
from router.request.body import JSON_ERRORS, Body, Route
from router.request.caller import Caller, id_for_engine
from router.request.parser import BodyParser
from router.request.record import RequestRecord
from router.request.resumable import continuation, output_limit, overrides

if TYPE_CHECKING:
    from router.telemetry.spans import RequestSpan

# Only the first token frees any room, so the core hears of the rest in steps: whichever is sooner.
REPORT_TOKENS = 8
REPORT_SECONDS = 0.25

# vLLM opens an answer and only then finds that it has failed, as after a lost KV transfer. So the
# opening is held back this long for some content to follow, and the request can still start again.
OPENING_HELD_SECONDS = 0.05

QUICK_ANSWER_BYTES = 2**19  # an unstreamed answer of this size takes a millisecond or two

_JSON = "application/json"
_HEADERS_TOO_LONG = "The answer's headers are too long. For `bytes`, send fewer inputs at once."
_ERROR_HEADERS_PASSED_ON = {"content-type", "retry-after", "x-should-retry"}


@dataclass(eq=False, slots=True)
class OpenRequest:
    """A request as the front end holds it, from its arrival to its end, over all its attempts."""

    arrival: Arrival
    record: RequestRecord
    body: Body
    caller: Caller
    outbox: Outbox
    rewriter: Rewriter
    arrived_at: float
    salted: bool  # whether its `cache_salt` is Sluice's
    # The core's next command for it, while it waits.
    decision: asyncio.Future[Dispatch | Reject] = field(default_factory=asyncio.Future)
    unsent: bytes = b""  # the events that came with an attempt's end; they outlive a revoked one
    crashes: int = 0  # of engines, while they had it
    queued_for: float = 0.0
    first_byte_at: float | None = None  # of its answer; a keep-alive is none
    # The token counts that the core was last told.
    reported_input: int = 0
    reported_output: int = 0
    span: "RequestSpan | None" = None  # if requests are traced

    def close_record(self, now: float) -> RequestRecord:
        """Fill in the record's final token counts and times, and return it."""
        record = self.record
        counts = self.rewriter
        got_nothing = self.first_byte_at is None or not counts.has_content
        if got_nothing and record.outcome is not Outcome.CANCELLED:
            counts.forgive()  # it was rejected or failed, and its client got nothing for the work
        record.input_tokens = counts.input_tokens
        record.output_tokens = counts.output_tokens
        record.cached_tokens = counts.cached_tokens
        record.redone_tokens = counts.redone_tokens
        record.estimated = counts.estimated
        record.answer_id = counts.answer_id
        record.wait = self.queued_for
        record.duration = now - self.arrived_at
        if self.first_byte_at is not None:
            record.ttft = self.first_byte_at - self.arrived_at
        if self.span:
            self.span.end(record)
        return record


class EngineCall:
    """The exchange with the engines for one attempt at a request. Cancelling `run` aborts it."""

    def __init__(
        self,
        request: OpenRequest,
        control: Control,
        dispatch: Dispatch,
        parser: BodyParser,
        now: Callable[[], float],
    ) -> None:
        self.engine = engine = control.engine(dispatch.answer.endpoint)
        self.began_at: float | None = None  # once an engine has been sent the request
        self._prefill_engine = dispatch.prefill and control.engine(dispatch.prefill.endpoint)
        self._headers = {  # for the client
            "x-sluice-queue-ms": str(round(request.queued_for * 1000)),
            "x-sluice-replica": engine.backend.endpoint.name,
        }
        if dispatch.allowances:
            self._headers |= rate_limit_headers(dispatch.allowances)
        # The KV parameters of a finished prefill, until the decode engine shows that it took it.
        self._untaken_prefill: Any = None
        self._transfer_failed = False
        self._splicer: Splicer | None = None  # if it continues an answer
        self._request = request
        self._control = control
        self._dispatch = dispatch
        self._outbox = request.outbox
        self._parser = parser
        self._now = now
        self._rewriter = request.rewriter
        self._bounds = request.body.bounds
        self._request_id = id_for_engine(request.caller.request_id)
        self._silence = _SilenceTimeout(self._bounds.silence_timeout, now)
        self._sent_at: float | None = None  # to the engine that answers
        self._engine_wait = math.inf  # from the request's write to a stream's latest read
        self._earlier_output = request.reported_output  # the tokens of its earlier attempts
        self._bytes_since_event = 0  # that have come since the last event for the client
        # Progress is next reported at this output or at this time. Both are 0 until it first is.
        self._report_at_tokens = 0
        self._report_at = 0.0

    @property
    def engines(self) -> list[EngineClient]:
        return [engine for engine in (self._prefill_engine, self.engine) if engine]

    async def run(self) -> bytes:
        """Relay the answer to the outbox, and return its last bytes, to send once its room is free.

        Raise `EngineFailure` if another engine might do better, and otherwise `ApiError`.
        """
        try:
            rest = await self._answer_within_bounds()
        except BaseException as error:
            self._settle_counts(error)
            raise
        finally:
            self._abandon_prefill()
        if not self._transfer_failed:
            self.engine.health.succeeded()
        return rest

    def lost_engine_failure(self) -> EngineFailure:
        """Return the failure of a call that was revoked because one of its engines was lost."""
        prefill = self._prefill_engine
        engine = prefill if prefill and prefill.health.lost else self.engine
        fault = Fault.UNSENT if self.began_at is None else Fault.CRASH
        return failure_of(engine, "has stopped answering", fault)

    async def _answer_within_bounds(self) -> bytes:
        try:
            async with self._silence.enforced():
                return await self._answer()
        except TimeoutError:
            error = self._bounds.error_for("silenceTimeout")
            raise EngineFailure(self._awaited_engine, "fell silent", error, Fault.SILENCE) from None
        except HeadersTooLong:
            raise ApiError.of(502, Outcome.ENGINE_ERROR.value, _HEADERS_TOO_LONG).final() from None
        except TooLong:  # a request can ask for that much, so it is not held against the engine
            raise self._bounds.error_for("maxAnswerBytes").final() from None

    async def _answer(self) -> bytes:
        """Send the request, and send it again if what failed may be something that Sluice added."""
        body = await self._body_to_send()
        additions = await self._additions_to(body)
        self.began_at = self._now()
        await self._prefill_if_split(body)
        while True:
            try:
                rest = await self._exchange(body, additions)
            except ApiError as refusal:
                if self._report_at or not additions.withdraw_after(refusal):
                    raise
            except EngineFailure as failure:
                may_be_transfer = failure.fault in (Fault.ERROR, Fault.CRASH)
                if not (self._untaken_prefill and may_be_transfer and await self.engine.is_up()):
                    raise
                self._transfer_failed = True  # vLLM does not say so, but the next try will show it
                self._rewriter.interrupted()
            else:
                additions.accepted()
                return rest
            self._abandon_prefill()
            self._rewriter.next_attempt(self._splicer)

    async def _exchange(self, body: Body, additions: Additions) -> bytes:
        engine = self.engine
        extra = additions.fields
        if self._prefill_engine:
            extra["kv_transfer_params"] = self._untaken_prefill or COMPUTE_HERE
        self._sent_at = self._silence.since = self._now()
        post = self._post(engine, body, body.for_engine(self._served_name(engine), **extra))
        with blaming_drops_on(engine), await post as response:
            await self._check_status(engine, response)
            self._headers["content-type"] = response.headers.get("content-type", _JSON)
            if body.streamed and response.content_type == "text/event-stream":
                return await self._relay_stream(response)
            return await self._relay_whole(response)

    @property
    def _awaited_engine(self) -> EngineClient:
        return self.engine if self._sent_at else self._prefill_engine or self.engine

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
            fault = Fault.UNSENT if isinstance(error, NoConnection) else Fault.ERROR
            raise failure_of(self.engine, "could not continue the answer", fault) from error
        self._splicer = rewriter.transcript.splicer()
        rewriter.next_attempt(self._splicer)
        return body

    async def _continuation(self, transcript: Transcript) -> Body:
        """Return a completion of the token ids so far, so that nothing is tokenised twice."""
        engine = self.engine
        body = self._request.body
        prompt = transcript.prompt
        traits = await engine.traits()
        if not overrides(body, traits.penalties):  # here and below, the engine is not at fault
            raise failure_of(engine, "would sample the rest of the answer otherwise").error
        detokenize = functools.partial(engine.detokenize, self._served_name(engine))
        await transcript.drop_half_character(detokenize)
        written = len(transcript.output)
        room = traits.context_length and traits.context_length - len(prompt)
        limits = [each for each in (traits.output_limit(output_limit(body)), room) if each]
        if not limits:
            fault = Fault.UNSENT if traits.down else Fault.ERROR
            raise failure_of(engine, "did not give its context length", fault)
        if min(limits) <= written:
            raise failure_of(engine, "has no room for the rest of the answer").error
        limit = min(*limits, max(self._allowed_output, written + 1))
        return continuation(body, prompt, transcript.output, int(limit))

    @property
    def _allowed_output(self) -> float:
        """The tokens that the tenant's budget allows each of the request's sequences."""
        most = self._dispatch.max_output_tokens
        return math.inf if most is None else max(most // self._request.body.sequences, 1)

    async def _additions_to(self, body: Body) -> Additions:
        request = self._request
        wanted: dict[str, Any] = {"return_token_ids": True} if self._rewriter.transcript else {}
        if body.route is Route.RESPONSES:
            tenant = request.caller.tenant
            wanted["request_id"] = str(ResponseId.new(tenant, self.engine.id, body.model))
        additions = Additions(self.engine, body, wanted, request.salted)
        if self._allowed_output < math.inf:
            await additions.limit_output(int(self._allowed_output))
        if request.caller.agent is Agent.CLAUDE_CODE and body.route is Route.MESSAGES:
            await additions.fit_limit()  # it asks for what Anthropic's own models could write
        return additions

    # The prefill step of a split request.

    async def _prefill_if_split(self, body: Body) -> None:
        if prefill := self._prefill_engine:
            if body.splittable and self._has_adapter_version(prefill):
                self._untaken_prefill = await self._prefill(prefill, body)
            self._control.report(Prefilled(self._request.arrival.id), self._request.record)

    async def _prefill(self, engine: EngineClient, body: Body) -> Any:
        """Run the prefill step, and return the KV parameters by which decode can fetch it."""
        post = self._post(engine, body, body.for_prefill(self._served_name(engine)))
        with blaming_drops_on(engine), await post as response:
            await self._check_status(engine, response)
            answer = await self._read(response)
        try:
            return msgspec.json.decode(answer, type=dict[str, Any]).get("kv_transfer_params")
        except JSON_ERRORS:
            raise failure_of(engine, "gave a prefill answer that is not JSON") from None

    def _judge_transfer(self, prefill: EngineClient) -> None:
        """Report how the KV transfer went, now that the decode engine has begun its answer."""
        if self._transfer_failed:
            self._control.notify(TransferFailed(prefill.id, self.engine.id, self._dispatch.request))
        elif self._untaken_prefill:
            self._untaken_prefill = None
            prefill.health.succeeded()

    def _abandon_prefill(self) -> None:
        if params := self._untaken_prefill:
            self._untaken_prefill = None
            self._control.notify(PrefillAbandoned(self.engine.id, msgspec.json.encode(params)))

    def _has_adapter_version(self, engine: EngineClient) -> bool:
        """Return whether an engine has the weights that answer. A prefill may lag a change."""
        adapter, version = self._request.arrival.adapter, self._dispatch.adapter_version
        return not adapter or version in engine.backend.endpoint.versions_of(adapter)

    def _post(self, engine: EngineClient, body: Body, data: bytes) -> Awaitable[Response]:
        request, rank = self._request, self._dispatch.rank
        trace = request.span.headers if request.span else request.caller.trace
        return engine.post(body.route, data, self._request_id, trace, rank, body.content_type)

    def _served_name(self, engine: EngineClient) -> str:
        return self._dispatch.adapter_version or engine.backend.served_name

    # What the engine answers.

    async def _check_status(self, engine: EngineClient, response: Response) -> None:
        if response.status != 200:
            names = _ERROR_HEADERS_PASSED_ON & response.headers.keys()
            theirs = {name: response.headers[name] for name in names}
            raise self._error_from(engine, response.status, await self._read(response), theirs)

    def _error_from(
        self, engine: EngineClient, status: int, error: bytes, its_headers: dict[str, str]
    ) -> Exception:
        body = self._request.body
        headers = self._headers | {"content-type": _JSON} | its_headers
        path = None if body.previous_response else body.route
        return error_from(engine, status, error, headers, path)

    def _read(self, response: Response) -> Awaitable[bytes]:
        return response.read(self._bounds.max_answer_bytes)

    async def _relay_whole(self, response: Response) -> bytes:
        """Read an unstreamed answer, send the client its headers, and return its body."""
        answer = await self._read(response)
        if self._outbox.opened:
            raise failure_of(self.engine, "did not stream its answer")
        if self._request.body.binary_answer and response.content_type != _JSON and answer:
            metadata = self._rewriter.rewrite_metadata(answer, response.headers.get("metadata", ""))
            self._headers |= {"metadata": metadata} if metadata else {}
        elif rewritten := await self._rewrite_whole(answer):
            answer = rewritten
        else:
            raise failure_of(self.engine, "aborted the answer, or gave none")
        self._note_pace()
        self._open({"content-length": str(len(answer))})
        return answer

    async def _rewrite_whole(self, answer: bytes) -> bytes | None:
        """Rewrite an unstreamed answer: a large one in a child process, unless that fails."""
        if len(answer) > QUICK_ANSWER_BYTES:
            with contextlib.suppress(ApiError):
                whole, tenant = self._rewriter.whole(answer), self._request.caller.tenant
                return self._rewriter.count_whole(await self._parser.parse_apart(whole, tenant))
        return self._rewriter.rewrite_whole(answer)

    async def _relay_stream(self, response: Response) -> bytes:
        """Relay a stream's events, and return the last ones.

        vLLM sends its 200 before prefill. Ours waits for an event, so it can still be an error.
        """
        request = self._request
        rewriter = self._rewriter
        while True:
            self._engine_wait = response.received_at - response.sent_at
            request.unsent += self._rewrite(response.take())
            if rewriter.ended or response.complete:
                return self._end_stream(response)
            if request.unsent or response.on_piece:
                self._flush()
                await self._wait_for_reader()
                response.on_piece = self._relay_at_once
            if response.pieces or response.complete:
                continue
            if rewriter.begun and not rewriter.started:
                await self._hold_opening(response)
            else:
                await response.more()

    async def _hold_opening(self, response: Response) -> None:
        try:
            async with asyncio.timeout(OPENING_HELD_SECONDS):
                await response.more()
        except TimeoutError:
            self._request.unsent += self._rewriter.release_preamble()

    def _relay_at_once(self, data: bytes) -> bool:
        """Relay a piece of the stream without waiting, and return whether that could be done.

        A full outbox, and the end of the stream, are left to `_relay_stream`.
        """
        rewriter = self._rewriter
        if events := rewriter.rewrite_token(data):
            self._bytes_since_event = 0
        else:
            events = self._rewrite(data)
            if rewriter.ended:
                self._request.unsent = events
                return False
        if events and not self._outbox.put(events):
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

    def _end_stream(self, response: Response) -> bytes:
        """Return a finished stream's last events, or raise if it ended badly.

        Clients hang up at the closing event, so it must wait until the request counts as complete.
        """
        request = self._request
        rewriter = self._rewriter
        if rewriter.error or not rewriter.complete:
            if request.unsent:
                self._flush()
            if rewriter.error:
                raise self._error_from(self.engine, rewriter.error_status, rewriter.error, {})
            raise failure_of(self.engine, "ended its stream before the answer was finished")
        response.skip_rest()
        self._note_pace()
        self._open(STREAM_HEADERS)
        return request.unsent + rewriter.missing_total() + rewriter.closing

    # What the client is sent.

    def _flush(self) -> None:
        """Give the outbox the events that have come."""
        self._open(STREAM_HEADERS)
        events, self._request.unsent = self._request.unsent, b""
        if events:
            self._outbox.put(events)

    def _open(self, headers: dict[str, str]) -> None:
        """Report the answer's progress, and send its headers if none have gone out yet."""
        self._report_progress()
        if self._request.first_byte_at is None:
            self._outbox.open(headers | self._headers)
            self._request.first_byte_at = self._now()

    async def _wait_for_reader(self) -> None:
        self._silence.since = math.inf  # the engine is not silent while nobody listens to it
        await self._outbox.wait_for_room()
        self._silence.since = self._now()

    # What the Router is told.

    def _report_progress(self) -> None:
        """Tell the core of any new tokens, and restart the silence timeout."""
        request = self._request
        if self._prefill_engine and not self._report_at:
            self._judge_transfer(self._prefill_engine)
        input_tokens = self._rewriter.input_tokens
        # A resumed attempt may redo the tokens of a split character, so never report fewer.
        output_tokens = max(self._rewriter.output_tokens, self._earlier_output)
        changed = output_tokens != request.reported_output or input_tokens != request.reported_input
        if changed or not self._report_at:
            request.reported_input = input_tokens
            request.reported_output = output_tokens
            progress = Progressed(
                request.arrival.id, input_tokens, output_tokens, self._engine_wait
            )
            self._control.report(progress, request.record)
        self._silence.since = self._outbox.active_at = now = self._now()
        self._report_at_tokens = output_tokens + REPORT_TOKENS
        self._report_at = now + REPORT_SECONDS

    def _note_pace(self) -> None:
        written = self._rewriter.output_tokens - self._earlier_output
        seconds = self._now() - (self._sent_at or 0)
        self.engine.note_pace(written / self._request.body.sequences, seconds)

    def _settle_counts(self, error: BaseException) -> None:
        """Put the token counts right, for the core and for the bill, when a call is cut short."""
        rewriter = self._rewriter
        if self._report_at:  # this attempt has had output
            self._report_progress()
        elif rewriter.started:  # only an earlier one has, and its counts stand
            return
        elif isinstance(error, asyncio.CancelledError):
            rewriter.bill_estimate(self._estimate_output())
        elif not isinstance(error, EngineFailure) or error.fault not in NEVER_STARTED:
            rewriter.interrupted()

    def _estimate_output(self) -> int:
        """Estimate by the engine's pace what it has written of an answer that shows nothing yet."""
        body = self._request.body
        seconds = 0 if body.streamed or not self._sent_at else self._now() - self._sent_at
        limit = 0 if body.max_output_tokens == 0 else output_limit(body) or math.inf
        return int(min(seconds * self.engine.pace, limit, self._allowed_output)) * body.sequences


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
