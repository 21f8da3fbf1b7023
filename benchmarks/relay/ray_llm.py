"""The paced engine as Ray Serve LLM's engine. Only the peer's environment imports this."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from ray.llm._internal.serve.core.engine.protocol import LLMEngine

from benchmarks.relay.answers import Ask, Pacer, read_ask


class _Events(asyncio.Queue[bytes]):
    def send(self, event: bytes) -> None:
        self.put_nowait(event)

    def end(self) -> None:
        self.put_nowait(b"")


class PacedEngine(LLMEngine):
    def __init__(self, llm_config: object) -> None:
        self._pacer = Pacer()

    async def start(self) -> None:
        pass

    def routing_stats(self) -> dict[str, Any]:
        return {}

    def chat(self, request: Any, raw_request_info: object = None) -> Any:
        unread = msgspec.Raw()  # the load asks for nothing that depends on the prompt
        return self._stream(Ask(request.model, unread, request.user, request.max_tokens))

    async def build_asgi_app(self) -> FastAPI:
        """For direct streaming, in place of vLLM's own app, and with none of its validation."""

        async def chat(request: Request) -> StreamingResponse:
            events = self._stream(read_ask(await request.body()))
            return StreamingResponse(events, media_type="text/event-stream")

        async def models(request: Request) -> JSONResponse:
            return JSONResponse({"object": "list", "data": [{"id": "chat"}]})

        app = FastAPI()
        app.add_route("/v1/chat/completions", chat, ["POST"])
        app.add_route("/v1/models", models)
        return app

    async def _stream(self, ask: Ask) -> AsyncGenerator[str, None]:
        self._pacer.start(ask, events := _Events())
        try:
            while event := await events.get():
                yield event.decode()
        finally:
            self._pacer.abort(events)

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("The paced engine only streams chats.")

    completions = embeddings = transcriptions = resolve_lora = reset_prefix_cache = _unused
