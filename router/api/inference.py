"""The inference routes, in plain ASGI: they carry every token, so they skip the framework."""

import asyncio
import contextlib

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.api.dialects import error_event, error_reply
from router.api.identify import id_among
from router.api.upload import check_head, read_body
from router.errors import ApiError
from router.relay.body import Body
from router.relay.call import Caller
from router.relay.frontend import FrontEnd
from router.relay.route import Route

EPP_QUEUE_MS = b"x-llm-d-flow-queue-duration-ms"


class _Response:
    __slots__ = ("_last", "_send", "_started", "_timeout")

    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._started, self._last = False, b""

    async def start(self, headers: dict[str, str], status: int = 200) -> None:
        encoded = [(key.encode(), text.encode(errors="replace")) for key, text in headers.items()]
        if "x-sluice-replica" in headers:
            encoded.append((EPP_QUEUE_MS, headers.get("x-sluice-queue-ms", "0").encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        self._started = True

    async def write(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": True})
        self._last = events

    async def end(self, rest: bytes, head: tuple[dict[str, str], int] | None = None) -> None:
        """If the reader never takes it, the server closes the connection on an unfinished body."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                if head:
                    await self.start(*head)
                await self._send({"type": "http.response.body", "body": rest})

    async def fail(self, route: Route, error: ApiError) -> None:
        if self._started:
            return await self.end(error_event(route, error, self._last))
        headers, body = error_reply(route, error)
        return await self.end(body, (headers | {"content-length": str(len(body))}, error.status))


async def infer(front: FrontEnd, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
    response = _Response(send, front.config.bounds.send_timeout)
    try:
        caller, body = await _read_request(front, route, scope, receive)
        with _UntilDeparture(receive):
            await response.end(await front.serve(body, caller, response))
    except ApiError as error:
        await response.fail(route, error)
    except ClientDisconnect:
        pass


class _UntilDeparture:
    """Ends its block when the client leaves. Serve does too, but a header can switch that off."""

    __slots__ = ("_departure", "_left", "_task")

    def __init__(self, receive: Receive) -> None:
        self._task = asyncio.current_task()
        self._departure = asyncio.ensure_future(receive())
        self._left = False

    def __enter__(self) -> None:
        self._departure.add_done_callback(self._leave)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        self._departure.remove_done_callback(self._leave)
        self._departure.cancel()
        return bool(self._left and task and not task.uncancel() and kind is asyncio.CancelledError)

    def _leave(self, _: object) -> None:
        self._left = bool(self._task and self._task.cancel())


async def _read_request(
    front: FrontEnd, route: Route, scope: Scope, receive: Receive
) -> tuple[Caller, Body]:
    tenant, bounds = None, front.config.bounds
    try:
        check_head(scope, bounds)
        tenant = (caller := front.identify(scope["headers"])).tenant
        return caller, Body(route, await read_body(scope, receive, bounds), bounds)
    except ApiError as error:
        front.turn_away(error, id_among(scope["headers"]), tenant)
        raise
