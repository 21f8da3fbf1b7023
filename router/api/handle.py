"""The methods of `serve.get_app_handle("sluice")`. Only built-in types go in or come out.

Each takes a body and, by keyword, `tenant`, `objective`, `ttft_ms` and `request_id`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from router.errors import ApiError
from router.flow.events import Outcome
from router.relay.frontend import FrontEnd
from router.relay.rewriter import END
from router.relay.stream import payload_of
from router.request.body import UNREADABLE, Body, Route
from router.request.caller import Caller, from_arguments, known_as

Json = dict[str, Any]


class _Buffer:
    """Never blocks, so a stream whose caller has stopped reading still ends and frees its place."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def start(self, headers: dict[str, str]) -> None:
        """A handle's caller gets no headers."""

    async def write(self, events: bytes) -> None:
        self.events.put_nowait(events)


class HandleApi:
    front: FrontEnd

    async def chat(self, body: Json, **who: Any) -> Json:
        return await self._whole(Route.CHAT, body, who)

    async def completions(self, body: Json, **who: Any) -> Json:
        return await self._whole(Route.COMPLETIONS, body, who)

    async def embeddings(self, body: Json, **who: Any) -> Json:
        return await self._whole(Route.EMBEDDINGS, body, who)

    async def stream_chat(self, body: Json, **who: Any) -> AsyncIterator[Json]:
        return self._stream(Route.CHAT, body, who)

    async def stream_completions(self, body: Json, **who: Any) -> AsyncIterator[Json]:
        return self._stream(Route.COMPLETIONS, body, who)

    async def _whole(self, route: Route, body: Json, who: Json) -> Json:
        with _portable_errors():
            answer = await self.front.serve(*self._parse(route, body, who, False), _Buffer())
            return _decode(answer)

    async def _stream(self, route: Route, body: Json, who: Json) -> AsyncIterator[Json]:
        buffer = _Buffer()
        with _portable_errors():
            answer = asyncio.create_task(
                self.front.serve(*self._parse(route, body, who, True), buffer)
            )
            answer.add_done_callback(lambda _: buffer.events.put_nowait(None))
            try:
                while events := await buffer.events.get():
                    for chunk in _chunks(events):
                        yield chunk
                rest = await answer
                streamed = rest.endswith(END)  # or else the engine answered whole
                for chunk in _chunks(rest.removesuffix(END)) if streamed else [_decode(rest)]:
                    yield chunk
            finally:
                answer.cancel()

    def _parse(self, route: Route, body: Json, who: Json, stream: bool) -> tuple[Body, Caller]:
        tenant, bounds = None, self.front.config.bounds
        try:
            tenant = (caller := from_arguments(bounds, **who)).tenant
            bounds.check_body(bounds.body.passed_by(body))  # `[text] * n` is small until written
            return Body(route, _encode(body, stream), bounds), caller
        except ApiError as error:
            sent = who.get("request_id")
            self.front.turn_away(error, known_as(sent if isinstance(sent, str) else None), tenant)
            raise


def _encode(body: Json, stream: bool) -> bytes:
    """The method, not the body, says whether to stream."""
    try:
        fields = {**body, "stream": True}
        if not stream:
            fields = {k: v for k, v in fields.items() if k not in ("stream", "stream_options")}
        return msgspec.json.encode(fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise ApiError.bad_request(f"The body is not a dict of JSON values: {error}") from None


def _chunks(events: bytes) -> Iterator[Json]:
    for event in events.split(b"\n\n"):
        if payload := payload_of(event):
            yield _decode(payload)


def _decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except UNREADABLE:
        raise ApiError.of(502, Outcome.ENGINE_ERROR.value, "The answer is not JSON.") from None


@contextlib.contextmanager
def _portable_errors() -> Iterator[None]:
    """A class of ours could not be unpickled by a caller that does not have it."""
    try:
        yield
    except ApiError as error:
        portable = RuntimeError(f"{error.status} {error.body.decode(errors='replace')}")
        seconds = error.headers.get("retry-after", "")
        retry_after = int(seconds) if seconds.isdecimal() else None
        vars(portable).update(status=error.status, reason=error.reason, retry_after=retry_after)
        raise portable from None
