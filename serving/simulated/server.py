"""The HTTP application: its routes, and what every request passes through."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from serving.replica.guard import KEY_VARIABLE, OPEN_PATH, bears
from serving.simulated import protocol
from serving.simulated.engine import TAKE_PATH, Leases, RealTimeEngine, take_prefill
from serving.simulated.options import Options
from serving.simulated.protocol import (
    ChatReply,
    InvalidAdapter,
    Json,
    MessageReply,
    NotFound,
    Reply,
    ReplyChoice,
    ResponseReply,
    VllmError,
)
from serving.simulated.scheduler import Scheduler, Sequence

# MERGED models:
# MERGED The names that the engine answers to: its model, and the LoRA adapters loaded.


class Models:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._adapters: dict[str, str] = {}

    def resolve(self, name: str | None) -> str:
        if name and name != self._options.name and name not in self._adapters:
            raise NotFound(f"The model `{name}` does not exist.", "model")
        return name or self._options.name

    async def list(self, _: web.Request) -> web.Response:
        base = self._options
        cards = [_card(base.name, base.model, None, base.context_length)]
        cards += [_card(name, path, base.name, None) for name, path in self._adapters.items()]
        return web.json_response({"object": "list", "data": cards})

    async def load_adapter(self, request: web.Request) -> web.Response:
        adapter = await protocol.read(request, protocol.AdapterBody)
        name = adapter.lora_name
        if not name or not adapter.lora_path:
            raise InvalidAdapter("An adapter needs a lora_name and a lora_path.")
        if name == self._options.name:
            raise InvalidAdapter(f"'{name}' is the base model's name.")
        if name in self._adapters and not adapter.load_inplace:
            raise InvalidAdapter(f"The adapter '{name}' has already been loaded.")
        self._adapters[name] = adapter.lora_path
        return web.Response(text=f"Success: loaded the adapter '{name}'.")

    async def unload_adapter(self, request: web.Request) -> web.Response:
        name = (await protocol.read(request, protocol.AdapterBody)).lora_name
        if self._adapters.pop(name, None) is None:
            raise NotFound(f"The adapter '{name}' is not loaded.")
        return web.Response(text=f"Success: unloaded the adapter '{name}'.")


def _card(name: str, root: str, parent: str | None, max_length: int | None) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_length,
    }


# MERGED inference:
# MERGED The routes that run the model.


DEFAULT_OUTPUT_TOKENS = 16
STORED_RESPONSES = 1000


class Inference:
    def __init__(
        self, options: Options, engine: RealTimeEngine, models: Models, leases: Leases
    ) -> None:
        self._engine = engine
        self._models = models
        self._leases = leases
        self._block_size = options.block_size
        self._context_length = options.context_length
        self._only_decodes = options.kv_transfer.kv_role == "kv_consumer"
        self._stored: dict[str, tuple[list[protocol.ChatMessage], Reply]] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self.chat),
            web.post("/v1/completions", self.completions),
            web.post("/v1/responses", self.responses),
            web.get("/v1/responses/{id}", self.stored_response),
            web.post("/v1/messages", self.messages),
            web.post("/v1/messages/count_tokens", self.count_tokens),
            web.post("/v1/embeddings", self.embeddings),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
        ]

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, await protocol.read(request, protocol.Chat), ChatReply)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(
            request, await protocol.read(request, protocol.Completion), Reply
        )

    async def messages(self, request: web.Request) -> web.StreamResponse:
        body = await protocol.read(request, protocol.Messages)
        return await self._generate(request, body, MessageReply)

    async def responses(self, request: web.Request) -> web.StreamResponse:
        body = await protocol.read(request, protocol.Responses)
        if body.previous_response_id:
            turns, reply = self._recall(body.previous_response_id)
            said = protocol.ChatMessage("assistant", reply.choices[0].text)
            body.input = [*turns, said, *body.turns()]
        return await self._generate(request, body, ResponseReply)

    async def stored_response(self, request: web.Request) -> web.Response:
        return _json(self._recall(request.match_info["id"])[1].whole())

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await protocol.read(request, protocol.Tokenize)
        self._models.resolve(body.model)
        ids = protocol.token_ids(body.prompts()[0])
        return _json({"count": len(ids), "max_model_len": self._context_length, "tokens": ids})

    async def count_tokens(self, request: web.Request) -> web.Response:
        body = await protocol.read(request, protocol.Messages)
        self._models.resolve(body.model)
        return _json({"input_tokens": protocol.count_tokens(body.prompts()[0])})

    async def embeddings(self, request: web.Request) -> web.Response:
        body = await protocol.read(request, protocol.Embedding)
        model = self._models.resolve(body.model)
        prompts = body.prompts()
        await self._run([self._sequence(body, prompt, 1) for prompt in prompts])
        return _json(protocol.embeddings(_request_id(request), model, body, prompts))

    async def detokenize(self, request: web.Request) -> web.Response:
        body = await protocol.read(request, protocol.Detokenize)
        self._models.resolve(body.model)
        return _json(
            {"prompt": protocol.unpadded(protocol.encode(body.tokens)).decode(errors="replace")}
        )

    async def _generate(
        self, request: web.Request, body: protocol.Generation, shape: type[Reply]
    ) -> web.StreamResponse:
        # Before any other check: vLLM, too, frees the prefill of a decode that it refuses.
        prefilled = await self._take_prefill(body)
        model = self._models.resolve(body.model)
        self._check(body)
        reply = shape(_request_id(request), model, body, self._choices(body, prefilled))
        if isinstance(body, protocol.Responses) and body.store:
            self._store(body, reply)
        if body.stream:
            return await self._stream(request, reply)
        await self._run([choice.sequence for choice in reply.choices])
        return _json(reply.whole() | {"kv_transfer_params": self._lease(request, reply)})

    def _store(self, body: protocol.Responses, reply: Reply) -> None:
        self._stored[body.request_id] = body.turns(), reply
        if len(self._stored) > STORED_RESPONSES:
            del self._stored[next(iter(self._stored))]

    def _recall(self, response: str) -> tuple[list[protocol.ChatMessage], Reply]:
        if response not in self._stored:
            raise NotFound(f"No response has the id '{response}'.", "response_id")
        return self._stored[response]

    async def _take_prefill(self, body: protocol.Generation) -> int | None:
        params = body.kv_transfer_params or protocol.KvTransferParams()
        if params.do_remote_prefill:
            return await take_prefill(params)
        if self._only_decodes and not params.compute_here:
            raise VllmError("This engine only decodes: prefill first.", "kv_transfer_params")
        return None

    def _check(self, body: protocol.Generation) -> None:
        if body.stream_options and not body.stream:
            raise VllmError("stream_options needs stream to be true.", "stream_options")
        if (body.output_limit() or 0) > self._context_length:
            raise VllmError(
                f"max_tokens is over max_model_len={self._context_length}.", "max_tokens"
            )

    def _choices(self, body: protocol.Generation, prefilled: int | None) -> list[ReplyChoice]:
        prompts = body.prompts()
        if prefilled not in (None, protocol.checksum(prompts[0])):
            raise VllmError("The prefill was of another prompt.", "kv_transfer_params")
        choices = [
            ReplyChoice(prompt, self._sequence(body, prompt, self._output_tokens(body, prompt)))
            for prompt in prompts
            for _ in range(body.n or 1)
        ]
        params = body.kv_transfer_params or protocol.KvTransferParams()
        for choice in choices:
            choice.sequence.prefilled = bool(params.do_remote_prefill)
            choice.sequence.keep_blocks = bool(params.do_remote_decode)
        return choices

    def _output_tokens(self, body: protocol.Generation, prompt: bytes) -> int:
        """A chat turn that only the context limits ends at the default, on either route."""
        limit = body.output_limit()
        if limit == self._context_length - protocol.count_tokens(prompt):
            _, is_chat, said = protocol.unpadded(prompt).rpartition(b"assistant:")
            if is_chat:
                return max(DEFAULT_OUTPUT_TOKENS - protocol.count_tokens(said), 1)
        return limit or DEFAULT_OUTPUT_TOKENS

    def _sequence(self, body: protocol.Prompted, prompt: bytes, output_tokens: int) -> Sequence:
        prompt_tokens = protocol.count_tokens(prompt)
        room = self._context_length - prompt_tokens
        if not prompt:
            raise VllmError("The prompt is empty.")
        if room < 1:
            raise VllmError(
                f"The maximum context length is {self._context_length} tokens, "
                f"and the prompt has {prompt_tokens}.",
                "input_tokens",
            )
        namespace = (self._models.resolve(body.model), body.cache_salt)
        hashes = protocol.block_hashes(prompt, self._block_size, namespace)
        return Sequence(prompt_tokens, min(output_tokens, room), hashes)

    async def _run(self, sequences: list[Sequence]) -> None:
        async for _ in self._engine.generate(sequences):
            pass

    async def _stream(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            if early := reply.events(reply.early_chunks()):
                await response.write(early)
            await self._send_tokens(response, reply)
            self._lease(request, reply)  # as in vLLM, though a stream does not carry the params
            await response.write(reply.events(reply.closing_chunks()) + reply.end)
        return response

    async def _send_tokens(self, response: web.StreamResponse, reply: Reply) -> None:
        opening = list(reply.opening_chunks())  # held back until the prefill is over
        sequences = [choice.sequence for choice in reply.choices]
        async with aclosing(self._engine.generate(sequences)) as tokens:
            async for index in tokens:
                await response.write(reply.events([*opening, reply.token_chunk(index)]))
                opening.clear()

    def _lease(self, request: web.Request, reply: Reply) -> Json | None:
        """As in vLLM, every sequence is held, but a reply has room for the params of only one."""
        host, port, *_ = request.get_extra_info("sockname", ("", 0))
        params = [
            self._leases.grant(choice.sequence, choice.prompt, host, port)
            for choice in reply.choices
            if choice.sequence.keep_blocks
        ]
        return params[0] if params else None


def _request_id(request: web.Request) -> str:
    return request.headers.get("x-request-id") or uuid.uuid4().hex


def _json(body: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


# MERGED metrics:
# MERGED The metrics that a router reads, under vLLM's names and labels.


class EngineMetrics(Collector):
    def __init__(self, scheduler: Scheduler, model_name: str) -> None:
        self._scheduler = scheduler
        self._labels = {"engine": "0", "model_name": model_name}

    async def scrape(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self), headers={"content-type": CONTENT_TYPE_LATEST}
        )

    def collect(self) -> Iterator[Metric]:
        scheduler, totals, labels = self._scheduler, self._scheduler.totals, self._labels
        yield _gauge("num_requests_running", len(scheduler.running), labels)
        yield _gauge("num_requests_waiting", len(scheduler.waiting), labels)
        yield _gauge("kv_cache_usage_perc", scheduler.pool.usage, labels)
        yield _gauge("cache_config_info", 1, self._cache_config())
        yield _counter("prompt_tokens", totals.prompt_tokens, labels)
        yield _counter("generation_tokens", totals.generated_tokens, labels)
        yield _counter("request_success", totals.finished, labels | {"finished_reason": "length"})
        yield _counter("num_preemptions", totals.preemptions, labels)
        yield _counter("prefix_cache_queries", totals.queried_tokens, labels)
        yield _counter("prefix_cache_hits", totals.hit_tokens, labels)

    def _cache_config(self) -> dict[str, str]:
        limits = self._scheduler.limits
        return {
            "engine": "0",
            "block_size": str(limits.block_size),
            "num_gpu_blocks": str(limits.num_blocks),
            "kv_cache_size_tokens": str(limits.kv_tokens),
            "enable_prefix_caching": str(limits.prefix_caching),
        }


def _gauge(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", "Simulated.", labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _counter(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = CounterMetricFamily(f"vllm:{name}", "Simulated.", labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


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
