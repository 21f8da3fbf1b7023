"""The scheduler plugin's half in vLLM's API server: ranks go in, and reports come out."""

import asyncio
import logging
import os
from contextvars import ContextVar
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from router.engine_protocol import RANK_HEADER, REPORTS_PATH, EngineReport
from serving.replica.report_socket import SOCKET_VARIABLE, as_line

logger = logging.getLogger(__name__)

MEDIA_TYPE = "application/x-ndjson"
EXIT_INTERVAL = 0.1  # how often a stream of reports checks whether the server is stopping

# The rank header of the HTTP request that is being served.
_rank: ContextVar[str] = ContextVar("rank", default="")


class RouterLink:
    """ASGI middleware that hands each request's rank to the scheduler, and serves its reports.

    Every route's requests pass through one method of vLLM's `InputProcessor`. The rank is put in
    their trace headers there, which no field of a body can set.
    """

    def __init__(self, app: ASGIApp, input_processor: Any = None) -> None:
        self._app = app
        self._socket = os.environ.get(SOCKET_VARIABLE)
        self._fault: str | None = None
        try:
            if not input_processor:
                from vllm.v1.engine.input_processor import InputProcessor

                input_processor = InputProcessor
            self._hook(input_processor)
        except Exception as error:  # a role may bring another vLLM
            self._fail(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == REPORTS_PATH and scope.get("method") == "GET":
            return await self._serve_reports(scope, receive, send)
        _rank.set(dict(scope.get("headers", ())).get(RANK_HEADER.encode(), b"").decode("latin-1"))
        return await self._app(scope, receive, send)

    def _hook(self, input_processor: Any) -> None:
        assign_id = input_processor.assign_request_id

        def assign_id_and_rank(request: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._fault:
                try:
                    headers = request.trace_headers or {}
                    request.trace_headers = {**headers, RANK_HEADER: _rank.get()}
                except Exception as error:
                    self._fail(error)
            return assign_id(request, *args, **kwargs)

        input_processor.assign_request_id = staticmethod(assign_id_and_rank)

    def _fail(self, error: Exception) -> None:
        self._fault = f"ranks cannot reach the scheduler: {type(error).__name__}: {error}"
        logger.error("Sluice's scheduler plugin is off; vLLM schedules alone", exc_info=error)

    async def _serve_reports(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Stream the scheduler's reports until it, the reader or this server goes away."""
        try:
            if not self._socket:
                raise FileNotFoundError
            reports, connection = await asyncio.open_unix_connection(self._socket, limit=2**24)
        except FileNotFoundError:
            return await Response(status_code=404)(scope, receive, send)
        except OSError:
            return await Response(status_code=503)(scope, receive, send)
        headers = [(b"content-type", MEDIA_TYPE.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ends = self._pipe(reports, send), _until_disconnect(receive), _until_exit(scope)
        tasks = [asyncio.create_task(end) for end in ends]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            connection.close()
            for task in tasks:
                task.cancel()
        return await send({"type": "http.response.body", "body": b""})

    async def _pipe(self, reports: asyncio.StreamReader, send: Send) -> None:
        while (line := await reports.readline()).endswith(b"\n"):
            body = as_line(EngineReport(fault=self._fault)) if self._fault else line
            await send({"type": "http.response.body", "body": body, "more_body": True})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _until_exit(scope: Scope) -> None:
    """Return once uvicorn is stopping, which it would not do while a response is open."""
    server = getattr(scope["app"].state, "server", None)
    while not getattr(server, "should_exit", False):
        await asyncio.sleep(EXIT_INTERVAL)
