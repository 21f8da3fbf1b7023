"""One try at an answer: the prefill step if there is one, then the relay."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Coroutine
from typing import Any

import msgspec

from router.api.context import id_for_engine
from router.control import Control
from router.engines.client import COMPUTE_HERE, EngineClient
from router.engines.http import HttpError, NoConnection, Response, TooLong
from router.errors import ApiError
from router.relay.body import UNREADABLE, Body
from router.relay.call import OpenRequest
from router.relay.failures import EngineFailure, answered, broken, dropped_by
from router.relay.resumable import continuation, output_limit
from router.relay.route import Route
from router.relay.silence import Silence
from router.relay.stored import ResponseId
from router.relay.transcript import Transcript
from router.scheduler import now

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
        self._control.prefilled(self._call.arrival.id)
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
            self._control.progress(call.arrival.id, call.input_tokens, output)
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
