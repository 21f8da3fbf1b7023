"""Patches for two faults of vLLM 0.32 that cannot be seen or mended from outside its server."""

import contextlib
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send


class Mends:
    """ASGI middleware that applies the patch to vLLM's API.

    It is middleware because `--middleware` is what vLLM loads in each of its API processes.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        with contextlib.suppress(ImportError, AttributeError):  # a role may bring another vLLM
            _fail_aborted_answers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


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


def hear_every_worker() -> None:
    """Make an engine's core read the reply of every worker to the loading of an adapter.

    vLLM stops at the first that fails, and takes the unread replies for those to its later calls.
    So one bad adapter would put an engine with several GPUs out of step.
    """
    from vllm.v1.executor.abstract import Executor

    def add_lora(executor: Any, request: object) -> bool:
        errors = executor.collective_rpc(_try_to_add, args=(request,))
        if error := next(filter(None, errors), None):
            raise RuntimeError(error)
        return True

    Executor.add_lora = add_lora


def _try_to_add(worker: Any, request: object) -> str | None:
    try:
        worker.add_lora(request)
    except Exception as error:
        return str(error) or repr(error)
    return None
