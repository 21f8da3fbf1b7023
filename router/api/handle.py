"""Serves inference through a Ray handle, `serve.get_app_handle("sluice")`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.frontend import FrontEnd
from router.relay.rewriter import DONE_EVENT
from router.relay.stream import payload_of
from router.request.body import JSON_ERRORS, Body, Route
from router.request.caller import Caller, from_arguments, normalise_id

Json = dict[str, Any]


class HandleApi:
    """The methods of the app's handle, for the Serve deployments to inherit.

    Each takes a body and, by keyword, `tenant`, `objective`, `ttft_ms`, `request_id` and `session`.
    Only built-in types go in or come out, so a caller need not have Sluice installed.
    """

    front: FrontEnd

    async def chat(self, body: Json, **options: Any) -> Json:
        return await self._answer(Route.CHAT, body, options)

    async def completions(self, body: Json, **options: Any) -> Json:
        return await self._answer(Route.COMPLETIONS, body, options)

    async def embeddings(self, body: Json, **options: Any) -> Json:
        return await self._answer(Route.EMBEDDINGS, body, options)

    async def stream_chat(self, body: Json, **options: Any) -> AsyncIterator[Json]:
        return self._stream(Route.CHAT, body, options)

    async def stream_completions(self, body: Json, **options: Any) -> AsyncIterator[Json]:
        return self._stream(Route.COMPLETIONS, body, options)

    async def _answer(self, route: Route, body: Json, options: Json) -> Json:
        with _portable_errors():
            parsed, caller = await self._parse(route, body, options, stream=False)
            return _decode_answer(await self.front.serve(parsed, caller, _QueueSink()))

    async def _stream(self, route: Route, body: Json, options: Json) -> AsyncIterator[Json]:
        sink = _QueueSink()
        with _portable_errors():
            parsed, caller = await self._parse(route, body, options, stream=True)
            answer = asyncio.create_task(self.front.serve(parsed, caller, sink))
            answer.add_done_callback(lambda _: sink.events.put_nowait(None))
            try:
                while events := await sink.events.get():
                    for chunk in _chunks(events):
                        yield chunk
                rest = await answer
                if rest.endswith(DONE_EVENT):
                    for chunk in _chunks(rest.removesuffix(DONE_EVENT)):
                        yield chunk
                else:  # the engine did not stream
                    yield _decode_answer(rest)
            finally:
                answer.cancel()

    async def _parse(
        self, route: Route, body: Json, options: Json, stream: bool
    ) -> tuple[Body, Caller]:
        """Check a call's arguments. A rejection is reported to the Router."""
        bounds = self.front.config.bounds
        caller = None
        try:
            caller = from_arguments(bounds, **options)
            parse = self.front.parser.parse_object
            return await parse(route, body, stream, bounds, caller.tenant), caller
        except ApiError as error:
            sent = options.get("request_id")
            request_id = normalise_id(sent if isinstance(sent, str) else None)
            self.front.reject_early(error, request_id, caller)
            raise


class _QueueSink:
    """Holds a stream's events until the handle's caller takes them.

    It never blocks, so a stream whose caller has stopped reading still ends and frees its place.
    """

    def __init__(self) -> None:
        self.events: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def start(self, headers: dict[str, str]) -> None:
        """Do nothing, since a handle's caller gets no headers."""

    async def write(self, events: bytes) -> None:
        self.events.put_nowait(events)


def _chunks(events: bytes) -> Iterator[Json]:
    for event in events.split(b"\n\n"):
        if payload := payload_of(event):
            yield _decode_answer(payload)


def _decode_answer(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except JSON_ERRORS:
        raise ApiError.of(502, Outcome.ENGINE_ERROR.value, "The answer is not JSON.") from None


@contextlib.contextmanager
def _portable_errors() -> Iterator[None]:
    """Turn an ApiError into a RuntimeError, which a caller without Sluice can unpickle."""
    try:
        yield
    except ApiError as error:
        portable = RuntimeError(f"{error.status} {error.body.decode(errors='replace')}")
        vars(portable).update(
            status=error.status, reason=error.reason, retry_after=error.retry_after
        )
        raise portable from None
