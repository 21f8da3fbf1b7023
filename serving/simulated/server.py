"""The simulated engine's HTTP server: vLLM's routes and metrics, in front of the step model."""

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

from router.engine_protocol import RANK_HEADER, REPORTS_PATH, UNRANKED, Rank
from serving.replica.guard import KEY_VARIABLE, OPEN_PATH, has_bearer_key
from serving.simulated import protocol
from serving.simulated.engine import TAKE_PATH, Leases, RealTimeEngine, take_prefill
from serving.simulated.options import Options
from serving.simulated.protocol import InvalidAdapter, NotFound, VllmError, read_body
from serving.simulated.replies import (
    ChatReply,
    Json,
    MessageReply,
    Reply,
    ReplyChoice,
    ResponseReply,
    embeddings_reply,
)
from serving.simulated.scheduler import Scheduler, Sequence
from serving.simulated.sleep import SleepMode

MAX_BODY_BYTES = 256 * 2**20
DEFAULT_OUTPUT_TOKENS = 16  # where an answer ends if the client sets no limit
MAX_STORED_RESPONSES = 1000

SCHEDULER = web.AppKey("scheduler", Scheduler)  # lets a test look into a running engine


def create_app(options: Options, engine: RealTimeEngine | None = None) -> web.Application:
    """Return the engine's web application. Pass `engine` to run a subclass, as for faults."""
    engine = engine or RealTimeEngine(options.limits, options.speed, options.scheduler_plugin)
    sleep_mode = SleepMode(options, engine.scheduler)
    app = web.Application(
        middlewares=[
            _unavailable_for(options.startup_delay),
            # Sluice's engine key. `TAKE_PATH` stays open: it stands in for vLLM's side channel,
            # and is of no use without a lease's id.
            _require_key(os.getenv(KEY_VARIABLE), lambda path: path not in (OPEN_PATH, TAKE_PATH)),
            # vLLM's own key.
            _require_key(options.api_key, lambda path: path.startswith("/v1")),
            _errors_as_json,
            sleep_mode.hold_requests,
        ],
        client_max_size=MAX_BODY_BYTES,
        # A client that leaves cancels its handler, which aborts its sequences.
        handler_args={"handler_cancellation": True},
    )
    app[SCHEDULER] = engine.scheduler
    app.add_routes([*_routes(options, engine), *sleep_mode.routes()])
    if engine.scheduler.arbiter:
        reports = ReportStreams(engine)
        app.router.add_get(REPORTS_PATH, reports.stream, allow_head=False)
        app.on_shutdown.append(reports.end_all)
    app.cleanup_ctx.append(partial(_run_engine, engine))
    return app


def _routes(options: Options, engine: RealTimeEngine) -> list[web.RouteDef]:
    models = ServedModels(options)
    leases = Leases(engine, options.kv_transfer)
    inference = InferenceRoutes(options, engine, models, leases)
    return [
        web.get("/health", _health),
        web.get("/metrics", EngineMetrics(engine.scheduler, options.name).scrape),
        web.get("/v1/models", models.list_models),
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


def _unavailable_for(delay: float) -> Middleware:
    """Return a middleware that answers 503 for the first `delay` seconds, as if loading a model."""
    ready_at = time.monotonic() + delay

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if time.monotonic() < ready_at:
            raise web.HTTPServiceUnavailable
        return await handler(request)

    return middleware


def _require_key(key: str | None, covers: Callable[[str], bool]) -> Middleware:
    """Return a middleware that asks for `key`, if there is one, on the paths that it `covers`."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("authorization", "")
        if key and covers(request.path) and not has_bearer_key(authorization, key):
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    return middleware


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except VllmError as error:
        return error.response()
    except web.HTTPNotFound:
        return web.json_response({"detail": "Not Found"}, status=404)


class ReportStreams:
    """Serves the scheduler plugin's reports, one line of JSON each."""

    def __init__(self, engine: RealTimeEngine) -> None:
        self._engine = engine
        self._handlers: set[asyncio.Task[None]] = set()

    async def stream(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
        self._handlers.add(request.task)
        try:
            with suppress(ConnectionError):  # the reader has left
                await response.prepare(request)
                async with aclosing(self._engine.reports()) as reports:
                    async for report in reports:
                        await response.write(msgspec.json.encode(report) + b"\n")
        finally:
            self._handlers.discard(request.task)
        return response

    async def end_all(self, _: web.Application) -> None:
        """End the streams, which a server that is shutting down would otherwise wait for."""
        for handler in self._handlers:
            handler.cancel()


class ServedModels:
    """The names that the engine answers to: its model, and the LoRA adapters that are loaded."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._adapters: dict[str, str] = {}  # each one's path, by its name

    def resolve(self, name: str | None) -> str:
        """Return the name that a request is served under. Raises `NotFound` for an unknown one."""
        if name and name != self._options.name and name not in self._adapters:
            raise NotFound(f"The model `{name}` does not exist.", "model")
        return name or self._options.name

    async def list_models(self, _: web.Request) -> web.Response:
        base = self._options
        cards = [_model_card(base.name, base.model, None, base.context_length)]
        cards += [_model_card(name, path, base.name, None) for name, path in self._adapters.items()]
        return web.json_response({"object": "list", "data": cards})

    async def load_adapter(self, request: web.Request) -> web.Response:
        adapter = await read_body(request, protocol.AdapterBody)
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
        name = (await read_body(request, protocol.AdapterBody)).lora_name
        if self._adapters.pop(name, None) is None:
            raise NotFound(f"The adapter '{name}' is not loaded.")
        return web.Response(text=f"Success: unloaded the adapter '{name}'.")


def _model_card(
    name: str, root: str, parent: str | None, max_length: int | None
) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_length,
    }


class InferenceRoutes:
    """The routes that run the model or its tokenizer."""

    def __init__(
        self, options: Options, engine: RealTimeEngine, models: ServedModels, leases: Leases
    ) -> None:
        self._engine = engine
        self._models = models
        self._leases = leases
        self._base_model = options.name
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
        body = await read_body(request, protocol.Chat)
        return await self._generate(request, body, ChatReply)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, protocol.Completion)
        return await self._generate(request, body, Reply)

    async def messages(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, protocol.Messages)
        return await self._generate(request, body, MessageReply)

    async def responses(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, protocol.Responses)
        if body.previous_response_id:
            turns, reply = self._stored_response(body.previous_response_id)
            answer = protocol.ChatMessage("assistant", reply.choices[0].text)
            body.input = [*turns, answer, *body.turns()]
        return await self._generate(request, body, ResponseReply)

    async def stored_response(self, request: web.Request) -> web.Response:
        _, reply = self._stored_response(request.match_info["id"])
        return _json(reply.whole())

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request, protocol.Tokenize)
        self._models.resolve(body.model)
        ids = protocol.token_ids(body.prompts()[0])
        return _json({"count": len(ids), "max_model_len": self._context_length, "tokens": ids})

    async def count_tokens(self, request: web.Request) -> web.Response:
        body = await read_body(request, protocol.Messages)
        self._models.resolve(body.model)
        return _json({"input_tokens": protocol.count_tokens(body.prompts()[0])})

    async def embeddings(self, request: web.Request) -> web.Response:
        body = await read_body(request, protocol.Embedding)
        model = self._models.resolve(body.model)
        prompts = body.prompts()
        rank = _rank(request)
        await self._run([self._sequence(body, rank, prompt, 1) for prompt in prompts])
        return _json(embeddings_reply(_request_id(request), model, body, prompts))

    async def detokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request, protocol.Detokenize)
        self._models.resolve(body.model)
        text = protocol.unpadded(protocol.encode(body.tokens))
        return _json({"prompt": text.decode(errors="replace")})

    async def _generate(
        self, request: web.Request, body: protocol.Generation, reply_type: type[Reply]
    ) -> web.StreamResponse:
        """Run a request of any of the APIs, and answer it whole or as a stream."""
        # This comes before any check, because vLLM too frees the prefill of a rejected decode.
        prefill_checksum = await self._take_prefill(body)
        model = self._models.resolve(body.model)
        self._check(body)
        choices = self._choices(body, _rank(request), prefill_checksum)
        reply = reply_type(_request_id(request), model, body, choices)
        if isinstance(reply, ResponseReply):
            room = self._context_length - choices[0].sequence.prompt_tokens
            reply.output_limit = min(body.output_limit() or room, room)
        if isinstance(body, protocol.Responses) and body.store:
            self._store(body, reply)
        if body.stream:
            return await self._stream(request, reply)
        await self._run([choice.sequence for choice in reply.choices])
        return _json(reply.whole() | {"kv_transfer_params": self._grant_leases(request, reply)})

    def _store(self, body: protocol.Responses, reply: Reply) -> None:
        """Keep a response for `previous_response_id`, and forget the oldest if there are many."""
        self._stored[body.request_id] = body.turns(), reply
        if len(self._stored) > MAX_STORED_RESPONSES:
            del self._stored[next(iter(self._stored))]

    def _stored_response(self, response_id: str) -> tuple[list[protocol.ChatMessage], Reply]:
        if response_id not in self._stored:
            raise NotFound(f"No response has the id '{response_id}'.", "response_id")
        return self._stored[response_id]

    async def _take_prefill(self, body: protocol.Generation) -> int | None:
        """Take the request's prefill from another engine, if it has one. Return its checksum."""
        params = body.kv_transfer_params or protocol.KvTransferParams()
        if params.do_remote_prefill:
            return await take_prefill(params)
        if self._only_decodes and not params.prefill_is_local:
            raise VllmError("This engine only decodes: prefill first.", "kv_transfer_params")
        return None

    def _check(self, body: protocol.Generation) -> None:
        if body.stream_options and not body.stream:
            raise VllmError("stream_options needs stream to be true.", "stream_options")
        if (limit := body.output_limit() or 0) > self._context_length:
            raise VllmError(
                f"max_tokens={limit} cannot be greater than max_model_len={self._context_length}.",
                "max_tokens",
            )

    def _choices(
        self, body: protocol.Generation, rank: Rank, prefill_checksum: int | None
    ) -> list[ReplyChoice]:
        prompts = body.prompts()
        if prefill_checksum not in (None, protocol.checksum(prompts[0])):
            raise VllmError("The prefill was of another prompt.", "kv_transfer_params")
        choices = [
            ReplyChoice(
                prompt, self._sequence(body, rank, prompt, self._output_tokens(body, prompt))
            )
            for prompt in prompts
            for _ in range(body.n or 1)
        ]
        params = body.kv_transfer_params or protocol.KvTransferParams()
        for choice in choices:
            choice.sequence.prefilled = bool(params.do_remote_prefill)
            choice.sequence.keep_blocks = bool(params.do_remote_decode)
        return choices

    def _output_tokens(self, body: protocol.Generation, prompt: bytes) -> int:
        """Return how long the answer is: the client's limit, or else the default.

        A chat turn whose limit is all the rest of the context has, in effect, no limit. It ends at
        the default length too, also when it is continued through `/v1/completions`.
        """
        limit = body.output_limit()
        if limit == self._context_length - protocol.count_tokens(prompt):
            _, is_chat, answer = protocol.unpadded(prompt).rpartition(b"assistant:")
            if is_chat:
                return max(DEFAULT_OUTPUT_TOKENS - protocol.count_tokens(answer), 1)
        return limit or DEFAULT_OUTPUT_TOKENS

    def _sequence(
        self, body: protocol.PromptBody, rank: Rank, prompt: bytes, output_tokens: int
    ) -> Sequence:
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
        model = self._models.resolve(body.model)
        adapter = None if model == self._base_model else model
        hashes = protocol.block_hashes(prompt, self._block_size, (model, body.cache_salt))
        return Sequence(prompt_tokens, min(output_tokens, room), hashes, rank=rank, adapter=adapter)

    async def _run(self, sequences: list[Sequence]) -> None:
        async for _ in self._engine.generate(sequences):
            pass

    async def _stream(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            if early := reply.encode_events(reply.early_chunks()):
                await response.write(early)
            await self._send_tokens(response, reply)
            self._grant_leases(
                request, reply
            )  # as in vLLM, though a stream does not carry the params
            await response.write(reply.encode_events(reply.closing_chunks()) + reply.stream_end)
        return response

    async def _send_tokens(self, response: web.StreamResponse, reply: Reply) -> None:
        opening = list(reply.opening_chunks())  # held back until the prefill is over
        sequences = [choice.sequence for choice in reply.choices]
        async with aclosing(self._engine.generate(sequences)) as tokens:
            async for index in tokens:
                await response.write(reply.encode_events([*opening, reply.token_chunk(index)]))
                opening.clear()

    def _grant_leases(self, request: web.Request, reply: Reply) -> Json | None:
        """Hold the blocks of a prefill for a decode engine, and return its `kv_transfer_params`.

        As in vLLM, every sequence is held, but a reply has room for the params of only one.
        """
        host, port, *_ = request.get_extra_info("sockname", ("", 0))
        params = [
            self._leases.grant(choice.sequence, choice.prompt, host, port)
            for choice in reply.choices
            if choice.sequence.keep_blocks
        ]
        return params[0] if params else None


def _request_id(request: web.Request) -> str:
    return request.headers.get("x-request-id") or uuid.uuid4().hex


def _rank(request: web.Request) -> Rank:
    """Return the rank in a request's header. With none that can be read, it is unranked."""
    try:
        return msgspec.json.decode(request.headers.get(RANK_HEADER, ""), type=Rank)
    except (msgspec.DecodeError, UnicodeError):
        return UNRANKED


def _json(body: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


class EngineMetrics(Collector):
    """The metrics that a router reads, under vLLM's names and labels."""

    def __init__(self, scheduler: Scheduler, model_name: str) -> None:
        self._scheduler = scheduler
        self._labels = {"engine": "0", "model_name": model_name}

    async def scrape(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self), headers={"content-type": CONTENT_TYPE_LATEST}
        )

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        totals = scheduler.totals
        labels = self._labels
        yield _gauge("num_requests_running", len(scheduler.running), labels)
        yield _gauge("num_requests_waiting", len(scheduler.waiting), labels)
        yield _gauge(
            "num_requests_waiting_by_reason", scheduler.deferred, labels | {"reason": "deferred"}
        )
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
