"""Patches for two faults of vLLM 0.32 that cannot be seen or mended from outside its server."""

import contextlib
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send


class Mends:
    """ASGI middleware that applies the patches.

    It is middleware because `--middleware` is what vLLM loads in each of its API processes.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        with contextlib.suppress(ImportError, AttributeError):  # a role may bring another vLLM
            _fail_aborted_answers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
        if scope.get("path") == "/v1/load_lora_adapter":
            _load_only_once(scope["app"].state.openai_serving_models)


def _fail_aborted_answers() -> None:
    """Make vLLM report an answer that it has aborted as an error.

    On SIGTERM vLLM cuts every answer short. On `/v1/responses`, and in a chat that has begun a tool
    call, it would then report the answer as complete.
    """
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing

    check = GenerateBaseServing._raise_if_error

    def raise_if_aborted(handler: object, finish_reason: str | None, request_id: str) -> None:
        check(handler, "error" if finish_reason == "abort" else finish_reason, request_id)

    GenerateBaseServing._raise_if_error = raise_if_aborted


def _load_only_once(models: Any) -> None:
    """Clear `load_inplace` on each adapter, or vLLM would read it from disk at every step."""
    for adapter in models.lora_requests.values():
        adapter.load_inplace = False
