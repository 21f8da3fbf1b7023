"""Serves an inference request over HTTP: reads it, and writes its answer or its error.

This is plain ASGI, with no framework, because every token passes through it.
"""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.api.connection import WRITE_NOW
from router.api.reader import RequestReader
from router.api.reply import HttpSink
from router.errors import ApiError
from router.request.agents import agent_of
from router.request.body import Route


async def infer(
    reader: RequestReader, route: Route, scope: Scope, receive: Receive, send: Send
) -> None:
    """Serve one inference request, from its first byte to the last of its answer."""
    front = reader.front
    # An error in a stream of the Responses API is numbered, so there the sink must see each event.
    write_now = None if route is Route.RESPONSES else scope.get(WRITE_NOW)
    sink = HttpSink(send, front.config.bounds.send_timeout, write_now)
    try:
        caller, body = await reader.read(route, scope, receive)
        with _UntilDisconnect(receive):
            await sink.end(await front.serve(body, caller, sink))
    except ApiError as error:
        await sink.fail(route, error, agent_of(scope["headers"]))
    except ClientDisconnect:
        pass


class _UntilDisconnect:
    """Cancels its `with` block when the client disconnects, and swallows that cancellation.

    Serve cancels such a request too, but a header can switch that off.
    """

    __slots__ = ("_cancelled", "_disconnect", "_task")

    def __init__(self, receive: Receive) -> None:
        self._task = asyncio.current_task()
        self._disconnect = asyncio.ensure_future(receive())  # the only message after the body
        self._cancelled = False

    def __enter__(self) -> None:
        self._disconnect.add_done_callback(self._cancel_task)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        self._disconnect.remove_done_callback(self._cancel_task)
        self._disconnect.cancel()
        if not (self._cancelled and task):
            return False
        other_cancellations = task.uncancel()
        return kind is asyncio.CancelledError and not other_cancellations

    def _cancel_task(self, _: object) -> None:
        self._cancelled = bool(self._task and self._task.cancel())
