"""Serves an inference request over HTTP: reads it, and writes its answer or its error.

This is plain ASGI, with no framework, because every token passes through it.
"""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.api.reply import HttpSink
from router.config.bounds import Bounds, config_bounds, config_problem
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.request.body import Body, Route
from router.request.caller import Caller, id_from_headers


async def infer(front: FrontEnd, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve one inference request, from its first byte to the last of its answer."""
    sink = HttpSink(send, front.config.bounds.send_timeout)
    try:
        caller, body = await _read_request(front, route, scope, receive)
        with _UntilDisconnect(receive):
            await sink.end(await front.serve(body, caller, sink))
    except ApiError as error:
        await sink.fail(route, error)
    except ClientDisconnect:
        pass


async def _read_request(
    front: FrontEnd, route: Route, scope: Scope, receive: Receive
) -> tuple[Caller, Body]:
    """Identify the caller, and only then read the body. A rejection is reported to the Router."""
    bounds = front.config.bounds
    tenant = None
    try:
        check_header_size(scope, bounds)
        caller = front.identify(scope["headers"])
        tenant = caller.tenant
        return caller, Body(route, await read_body(scope, receive, bounds), bounds)
    except ApiError as error:
        front.reject_early(error, id_from_headers(scope["headers"]), tenant)
        raise


def check_header_size(scope: Scope, bounds: Bounds) -> None:
    """Raise a 431 if the path, query and headers together are over `maxHeaderBytes`."""
    size = len(scope["path"]) + len(scope["query_string"])
    size += sum([len(name) + len(value) for name, value in scope["headers"]])
    if size > bounds.max_header_bytes:
        raise bounds.error_for("maxHeaderBytes")


async def read_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    """Return an inference request's body, or raise ApiError if it is too large or too slow."""
    data = await _read_up_to(bounds.max_body_bytes, scope, receive, bounds)
    if data is None:
        raise bounds.error_for("maxBodyBytes")
    return data


async def read_admin_body(scope: Scope, receive: Receive, bounds: Bounds) -> bytes:
    """Return an admin request's body, or raise ApiError if it is too large or too slow.

    Its size is bounded as a config's is, so that a low `maxBodyBytes` can always be raised again.
    """
    most = config_bounds()
    data = await _read_up_to(most.size, scope, receive, bounds)
    exceeded = "size" if data is None else most.exceeded_by_json(data)
    if exceeded:
        raise ApiError.of(413, "config_too_large", f"The body {config_problem(exceeded)}.")
    return data or b""


async def _read_up_to(limit: float, scope: Scope, receive: Receive, bounds: Bounds) -> bytes | None:
    """Return the body, or None as soon as it is known to be over `limit` bytes.

    The server then discards the rest of it, so the client can still read the error.
    """
    declared = dict(scope["headers"]).get(b"content-length", b"")
    if declared.isdigit() and float(declared) > limit:
        return None
    parts = []
    size = 0
    try:
        async with asyncio.timeout(bounds.upload_timeout):
            while (message := await receive())["type"] == "http.request":
                parts.append(message.pop("body", b""))  # popped, as Serve keeps the last message
                size += len(parts[-1])
                if size > limit:
                    return None
                if not message.get("more_body"):
                    return b"".join(parts)
    except TimeoutError:
        error = bounds.error_for("uploadTimeout")
        error.headers["connection"] = "close"
        raise error from None
    raise ClientDisconnect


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
