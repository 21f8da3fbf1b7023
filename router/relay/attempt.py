"""One try at an answer: the prefill step if there is one, then the relay."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from router.engines.client import COMPUTE_HERE, EngineClient
from router.errors import ApiError
from router.flow.messages import Outcome
from router.relay.body import Body
from router.relay.call import Call
from router.relay.resumable import continuation, output_limit
from router.relay.rewriter import END, UNREADABLE
from router.relay.transcript import Transcript
from router.scheduler import Scheduler, now

CLOSE_WAIT = 0.1

_PASSED_ON = ("content-type", "retry-after")


@dataclass(eq=False)
class EngineFailure(Exception):
    """The engine's fault, not the request's, as far as can be told."""

    engine: EngineClient
    error: ApiError
    unreachable: bool = False


class Attempt:
    def __init__(
        self, call: Call, scheduler: Scheduler, engine: EngineClient, prefill: EngineClient | None
    ) -> None:
        self.untaken: Any = None  # the KV parameters of a prefill, until decode answers
        self._engine = engine
        self._prefill_engine = prefill
        self._call = call
        self._scheduler = scheduler
        self._rewriter = call.rewriter
        self._counted_before = call.output_tokens
        self._headers = {
            "x-sluice-queue-ms": str(round(call.queued_for * 1000)),
            "x-sluice-replica": engine.backend.endpoint.name,
        }

    async def run(self) -> bytes:
        """Streams events to the sink, and returns what is left to send once the place is free."""
        body = await self._body()
        extra: dict[str, Any] = {"return_token_ids": True} if self._rewriter.transcript else {}
        if self._prefill_engine:
            extra["kv_transfer_params"] = await self._kv_params(self._prefill_engine, body)
        data = body.for_engine(self._served_name(self._engine), **extra)
        async with self._post(self._engine, body.route, data) as response:
            self._headers["content-type"] = response.headers.get("content-type", "application/json")
            streams = body.streamed and response.content_type == "text/event-stream"
            rest = await (self._stream(response) if streams else self._whole(response))
        self._engine.health.succeeded()
        return rest

    def lost(self) -> EngineFailure:
        """The failure of an attempt that was revoked."""
        prefill = self._prefill_engine
        engine = prefill if prefill and prefill.health.lost else self._engine
        return _broken(engine, "has stopped answering")

    async def _body(self) -> Body:
        """The client's own, or one that asks for the rest of an answer that has begun."""
        rewriter = self._rewriter
        if not (rewriter.started and rewriter.transcript):
            rewriter.next_attempt(None)
            return self._call.body
        try:
            body = await self._continuation(rewriter.transcript)
        except (aiohttp.ClientError, *UNREADABLE) as error:
            raise _broken(self._engine, "could not continue the answer") from error
        rewriter.next_attempt(rewriter.transcript.seam())
        return body

    async def _continuation(self, transcript: Transcript) -> Body:
        engine, body, prompt = self._engine, self._call.body, transcript.prompt
        decode = functools.partial(engine.detokenize, self._served_name(engine))
        await transcript.drop_half_character(decode)
        limit = output_limit(body) or await engine.context_length() - len(prompt)
        return continuation(body, prompt, transcript.output, limit)

    async def _kv_params(self, engine: EngineClient, body: Body) -> Any:
        if body.splittable:
            self.untaken = await self._prefill(engine, body)
        self._scheduler.prefilled(self._call.arrival.id)
        return self.untaken or COMPUTE_HERE

    async def _prefill(self, engine: EngineClient, body: Body) -> Any:
        async with self._post(engine, body.route, body.for_prefill(self._served_name(engine))) as r:
            answer = await r.read()
        try:
            params = msgspec.json.decode(answer, type=dict[str, Any]).get("kv_transfer_params")
        except UNREADABLE:
            raise _broken(engine, "gave a prefill answer that is not JSON") from None
        engine.health.succeeded()
        return params

    async def _whole(self, response: aiohttp.ClientResponse) -> bytes:
        if self._rewriter.started:
            raise _broken(self._engine, "did not stream the rest of the answer")
        if not (answer := self._rewriter.whole(await response.read())):
            raise _broken(self._engine, "gave an answer that is not JSON")
        self._report_progress()
        await self._start({"content-length": str(len(answer))})
        return answer

    async def _stream(self, response: aiohttp.ClientResponse) -> bytes:
        """Clients hang up at `END`, so it is held back until the request counts as completed."""
        rewriter = self._rewriter
        while not rewriter.ended and (data := await response.content.readany()):
            await self._forward(rewriter.feed(data))
        if rewriter.error:
            raise self._failure(self._engine, rewriter.error_status, rewriter.error, {})
        if not rewriter.complete:
            raise _broken(self._engine, "ended its stream before the answer was finished")
        await self._forward(rewriter.missing_total())
        await _await_close(response)
        return END

    async def _forward(self, events: bytes) -> None:
        # vLLM sends its 200 before prefill. Ours waits for an event, so it can still change.
        if not (events or self._rewriter.complete):
            return
        call = self._call
        call.unsent += events
        self._report_progress()
        if call.first_byte_at is None:
            await self._start({"cache-control": "no-cache"})
        if call.unsent:
            await call.sink.write(call.unsent)
            call.unsent = b""

    async def _start(self, headers: dict[str, str]) -> None:
        await self._call.sink.start(self._headers | headers)
        self._call.first_byte_at = now()

    def _report_progress(self) -> None:
        call, counted = self._call, self._rewriter
        self.untaken = None
        call.input_tokens = counted.input_tokens
        # Half a character that is written again has been counted already.
        call.output_tokens = max(counted.output_tokens, self._counted_before)
        self._scheduler.progress(call.arrival.id, call.input_tokens, call.output_tokens)

    @contextlib.asynccontextmanager
    async def _post(
        self, engine: EngineClient, route: str, body: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which is what makes an engine abort."""
        try:
            async with engine.post(route, body, self._call.caller.request_id) as r:
                if r.status != 200:
                    headers = {name: r.headers[name] for name in _PASSED_ON if name in r.headers}
                    raise self._failure(engine, r.status, await r.read(), headers)
                yield r
        except aiohttp.ClientError as error:
            what = f"dropped the connection ({type(error).__name__})"
            raise _broken(engine, what, unreachable=True) from error

    def _failure(
        self, engine: EngineClient, status: int, body: bytes, headers: dict[str, str]
    ) -> Exception:
        headers = self._headers | {"content-type": "application/json"} | headers
        if 400 <= status < 500:
            return ApiError(status, Outcome.INVALID.value, body, headers)
        status = status if status >= 500 else 502
        return EngineFailure(engine, ApiError(status, Outcome.ENGINE_ERROR.value, body, headers))

    def _served_name(self, engine: EngineClient) -> str:
        return self._call.arrival.adapter or engine.backend.served_name


def _broken(engine: EngineClient, what: str, unreachable: bool = False) -> EngineFailure:
    message = f"The engine {engine.backend.endpoint.name} {what}."
    return EngineFailure(engine, ApiError.of(502, Outcome.ENGINE_ERROR.value, message), unreachable)


async def _await_close(response: aiohttp.ClientResponse) -> None:
    """Only so that the connection can be used again: the answer is whole, whatever follows."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(CLOSE_WAIT):
            await response.content.read()
