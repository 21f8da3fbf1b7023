"""The paced engine as Ray Serve LLM's engine. Only the peer's environment imports this."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from ray.llm._internal.serve.core.engine.protocol import LLMEngine

from benchmarks.relay.answers import ChatRequest, Pacer, decode_request


class _Events(asyncio.Queue[bytes]):
    """A `Sink` that queues an answer's events, and then an empty one to mark the end."""

    def send(self, event: bytes) -> None:
        self.put_nowait(event)

    def end(self) -> None:
        self.put_nowait(b"")


class PacedEngine(LLMEngine):
    """Takes vLLM's place inside a replica of Ray Serve LLM."""

    def __init__(self, llm_config: object) -> None:
        self._pacer = Pacer()

    async def start(self) -> None:
        pass

    def routing_stats(self) -> dict[str, Any]:
        return {}

    def chat(self, request: Any, raw_request_info: object = None) -> Any:
        unread = msgspec.Raw()  # the load asks for nothing that depends on the prompt
        return self._stream(ChatRequest(request.model, unread, request.user, request.max_tokens))

    async def build_asgi_app(self) -> FastAPI:
        """Return the app for direct streaming. Unlike vLLM's own, it validates nothing."""

        async def chat(request: Request) -> StreamingResponse:
            events = self._stream(decode_request(await request.body()))
            return StreamingResponse(events, media_type="text/event-stream")

        async def models(request: Request) -> JSONResponse:
            return JSONResponse({"object": "list", "data": [{"id": "chat"}]})

        app = FastAPI()
        app.add_route("/v1/chat/completions", chat, ["POST"])
        app.add_route("/v1/models", models)
        return app

    async def _stream(self, request: ChatRequest) -> AsyncGenerator[str, None]:
        events = _Events()
        self._pacer.start(request, events)
        try:
            while event := await events.get():
                yield event.decode()
        finally:
            self._pacer.abort(events)

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("The paced engine only streams chats.")

    completions = embeddings = transcriptions = resolve_lora = reset_prefix_cache = _unused
