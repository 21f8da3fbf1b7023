"""The HTTP application: its routes, and what every request passes through."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from serving.replica.guard import KEY_VARIABLE, OPEN_PATH, bears
from serving.simulated.engine import RealTimeEngine
from serving.simulated.errors import VllmError
from serving.simulated.handoff import TAKE_PATH, Leases
from serving.simulated.inference import Inference
from serving.simulated.metrics import EngineMetrics
from serving.simulated.models import Models
from serving.simulated.options import Options
from serving.simulated.scheduler import Scheduler

__all__ = ["SCHEDULER", "Options", "create_app"]

MAX_BODY_BYTES = 256 * 2**20

SCHEDULER = web.AppKey("scheduler", Scheduler)


def create_app(options: Options, engine: RealTimeEngine | None = None) -> web.Application:
    engine = engine or RealTimeEngine(options.limits, options.speed)
    app = web.Application(
        middlewares=[
            _starting(options.startup_delay),
            # `TAKE_PATH` stands for vLLM's side channel, and is of no use without a lease's id.
            _locked(os.getenv(KEY_VARIABLE), lambda path: path not in (OPEN_PATH, TAKE_PATH)),
            _locked(options.api_key, lambda path: path.startswith("/v1")),
            _refusals,
        ],
        client_max_size=MAX_BODY_BYTES,
        # A client that leaves cancels its handler, which aborts its sequences.
        handler_args={"handler_cancellation": True},
    )
    app[SCHEDULER] = engine.scheduler
    app.add_routes(_routes(options, engine))
    app.cleanup_ctx.append(partial(_run_engine, engine))
    return app


def _routes(options: Options, engine: RealTimeEngine) -> list[web.RouteDef]:
    models = Models(options)
    leases = Leases(engine, options.kv_transfer)
    inference = Inference(options, engine, models, leases)
    return [
        web.get("/health", _health),
        web.get("/metrics", EngineMetrics(engine.scheduler, options.name).scrape),
        web.get("/v1/models", models.list),
        web.post("/v1/load_lora_adapter", models.load_adapter),
        web.post("/v1/unload_lora_adapter", models.unload_adapter),
        *inference.routes(),
        web.post(TAKE_PATH, leases.hand_over),
    ]


async def _run_engine(engine: RealTimeEngine, _: web.Application) -> AsyncIterator[None]:
    task = asyncio.create_task(engine.run())
    yield
    task.cancel()


async def _health(_: web.Request) -> web.Response:
    return web.Response()


def _starting(delay: float) -> Middleware:
    ready_at = time.monotonic() + delay

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if time.monotonic() < ready_at:
            raise web.HTTPServiceUnavailable
        return await handler(request)

    return middleware


def _locked(key: str | None, covers: Callable[[str], bool]) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("authorization", "")
        if key and covers(request.path) and not bears(authorization, key):
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    return middleware


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except VllmError as error:
        return error.response()
    except web.HTTPNotFound:
        return web.json_response({"detail": "Not Found"}, status=404)
