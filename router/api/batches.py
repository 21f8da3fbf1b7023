"""Passes `/v1/files` and `/v1/batches` on to the process that owns them, in `router.batches`.

The gateway checks the key. Bodies go through in pieces, either way, at the pace of their reader.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send
from yarl import URL

from router.clock import now
from router.errors import ApiError
from router.relay.frontend import FrontEnd
from router.request.caller import Caller

PATHS = ("/v1/files", "/v1/files/{rest:path}", "/v1/batches", "/v1/batches/{rest:path}")
PASSWORD_HEADER = "x-sluice-password"
OWNER_HEADER = "x-sluice-owner"

FIND_TIMEOUT = 5.0  # a call to a replica that has just died may never return
FIND_INTERVAL = 0.1

_HEADERS_SENT_ON = ("content-type", "content-length")
_HEADERS_SENT_BACK = (*_HEADERS_SENT_ON, "x-should-retry", "x-content-type-options")
_MAY_EXIST = "The server of batches has restarted. The batch may have been created; list them."


@dataclass(frozen=True)
class BatchesAddress:
    """Where the batches' process listens, and its password. Only Ray hands it out."""

    host: str
    port: int
    password: str = field(repr=False)


FindBatches = Callable[[], Awaitable[BatchesAddress | str]]  # a text says why there is none


class BatchesProxy:
    """The ASGI app of those routes in a gateway. It waits up to `patience` for their process."""

    def __init__(self, front: FrontEnd, find: FindBatches, patience: float) -> None:
        self._front = front
        self._find = find
        self._patience = patience
        self._address: BatchesAddress | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = self._front.identify(scope["headers"])
        request = Request(scope, receive)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=5)) as session:
            response = await self._send_on(session, request, caller)
            # If either side fails midway, the response is left unfinished, which a client notices.
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                await self._send_back(response, request, send)

    async def _send_on(
        self, session: aiohttp.ClientSession, request: Request, caller: Caller
    ) -> aiohttp.ClientResponse:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        url = URL.build(scheme="http", host="host", path=path.removesuffix("/"))
        url = url.with_query(request.query_params.multi_items())
        has_body = request.method == "POST"
        headers = {k: v for k, v in request.headers.items() if has_body and k in _HEADERS_SENT_ON}
        headers[OWNER_HEADER] = json.dumps([caller.tenant, caller.key, caller.key_hash])
        deadline = now() + self._patience
        while True:
            address = await self._address_by(deadline)
            try:
                return await session.request(
                    request.method,
                    url.with_host(address.host).with_port(address.port),
                    headers=headers | {PASSWORD_HEADER: address.password},
                    data=self._body(request) if has_body else None,
                )
            except aiohttp.ClientError as error:
                if isinstance(error.__cause__, ApiError | ClientDisconnect):
                    raise error.__cause__ from None
                self._address = None
                unsent = isinstance(error, aiohttp.ClientConnectorError)
                if not unsent and (request.method, url.path) == ("POST", "/v1/batches"):
                    # A client that sent it again by itself could pay for two jobs.
                    raise _unavailable(_MAY_EXIST).final() from None
                if now() > deadline or not (unsent or request.method == "GET"):
                    raise _unavailable("The server of batches is restarting.") from None
            await asyncio.sleep(FIND_INTERVAL)

    async def _address_by(self, deadline: float) -> BatchesAddress:
        while not self._address:
            try:
                found = await asyncio.wait_for(self._find(), FIND_TIMEOUT)
            except Exception:
                found = "The server of batches is restarting."
            if isinstance(found, BatchesAddress):
                self._address = found
            elif now() > deadline:
                raise _unavailable(found)
            else:
                await asyncio.sleep(FIND_INTERVAL)
        return self._address

    async def _body(self, request: Request) -> AsyncIterator[bytes]:
        """Yield a request's body. A file may take any time, but no longer a pause than a body."""
        bounds = self._front.config.bounds
        pieces = request.stream()
        try:
            while piece := await asyncio.wait_for(anext(pieces), bounds.upload_timeout):
                yield piece
        except TimeoutError:
            raise bounds.error_for("uploadTimeout") from None

    async def _send_back(
        self, response: aiohttp.ClientResponse, request: Request, send: Send
    ) -> None:
        kept = [(k, response.headers[k]) for k in _HEADERS_SENT_BACK if k in response.headers]
        headers = [(name.encode(), value.encode()) for name, value in kept]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        async for piece in response.content.iter_any():
            if await request.is_disconnected():  # `send` would take the rest of a file in silence
                return
            async with asyncio.timeout(self._front.config.bounds.send_timeout):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def _unavailable(why: str) -> ApiError:
    error = ApiError.of(503, "batches_unavailable", why)
    error.headers["retry-after"] = "1"
    return error
