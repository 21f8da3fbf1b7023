"""The inference routes, in plain ASGI: they carry every token, so they skip the framework."""

import asyncio

from starlette.types import Receive, Scope, Send

from router.errors import ApiError
from router.relay.body import Body, Route
from router.relay.frontend import FrontEnd
from router.relay.rewriter import frame


class _Response:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._started = False

    async def start(self, headers: dict[str, str], status: int = 200) -> None:
        encoded = [(key.encode(), text.encode(errors="replace")) for key, text in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        self._started = True

    async def write(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end(self, rest: bytes) -> None:
        await self._send({"type": "http.response.body", "body": rest})

    async def fail(self, error: ApiError) -> None:
        """Mid-stream this is an error event and no `[DONE]`, which OpenAI's clients raise."""
        if self._started:
            return await self.end(frame(error.body))
        await self.start(error.headers | {"content-length": str(len(error.body))}, error.status)
        return await self.end(error.body)


async def infer(front: FrontEnd, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
    response = _Response(send)
    try:
        caller = front.identify(scope["headers"])
        if (data := await _read_body(front, receive)) is None:
            return
        answer = asyncio.create_task(front.serve(Body(route, data), caller, response))
        # Serve cancels on a disconnect too, but a request header can switch that off.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answer, departure), return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            client_left = answer.cancel()
        if not client_left:
            await response.end(answer.result())
    except ApiError as error:
        await response.fail(error)


async def _read_body(front: FrontEnd, receive: Receive) -> bytes | None:
    parts, size = [], 0
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        front.check_size(size := size + len(parts[-1]))
        if not message.get("more_body"):
            return b"".join(parts)
    return None
