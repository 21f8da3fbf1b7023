"""The routes that run the model."""

import uuid
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from serving.simulated import bodies, replies, text
from serving.simulated.dialects import MessageReply, ResponseReply
from serving.simulated.engine import RealTimeEngine
from serving.simulated.errors import NotFound, VllmError
from serving.simulated.handoff import Leases, take_prefill
from serving.simulated.models import Models
from serving.simulated.options import Options
from serving.simulated.replies import ChatReply, Json, Reply, ReplyChoice
from serving.simulated.sequence import Sequence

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
        self._stored: dict[str, tuple[list[bodies.ChatMessage], Reply]] = {}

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
        return await self._generate(request, await bodies.read(request, bodies.Chat), ChatReply)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, await bodies.read(request, bodies.Completion), Reply)

    async def messages(self, request: web.Request) -> web.StreamResponse:
        body = await bodies.read(request, bodies.Messages)
        return await self._generate(request, body, MessageReply)

    async def responses(self, request: web.Request) -> web.StreamResponse:
        body = await bodies.read(request, bodies.Responses)
        if body.previous_response_id:
            turns, reply = self._recall(body.previous_response_id)
            said = bodies.ChatMessage("assistant", reply.choices[0].text)
            body.input = [*turns, said, *body.turns()]
        return await self._generate(request, body, ResponseReply)

    async def stored_response(self, request: web.Request) -> web.Response:
        return _json(self._recall(request.match_info["id"])[1].whole())

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await bodies.read(request, bodies.Tokenize)
        self._models.resolve(body.model)
        ids = text.token_ids(body.prompts()[0])
        return _json({"count": len(ids), "max_model_len": self._context_length, "tokens": ids})

    async def count_tokens(self, request: web.Request) -> web.Response:
        body = await bodies.read(request, bodies.Messages)
        self._models.resolve(body.model)
        return _json({"input_tokens": text.count_tokens(body.prompts()[0])})

    async def embeddings(self, request: web.Request) -> web.Response:
        body = await bodies.read(request, bodies.Embedding)
        model = self._models.resolve(body.model)
        prompts = body.prompts()
        await self._run([self._sequence(body, prompt, 1) for prompt in prompts])
        return _json(replies.embeddings(_request_id(request), model, body, prompts))

    async def detokenize(self, request: web.Request) -> web.Response:
        body = await bodies.read(request, bodies.Detokenize)
        self._models.resolve(body.model)
        return _json({"prompt": text.unpadded(text.encode(body.tokens)).decode(errors="replace")})

    async def _generate(
        self, request: web.Request, body: bodies.Generation, shape: type[Reply]
    ) -> web.StreamResponse:
        # Before any other check: vLLM, too, frees the prefill of a decode that it refuses.
        prefilled = await self._take_prefill(body)
        model = self._models.resolve(body.model)
        self._check(body)
        reply = shape(_request_id(request), model, body, self._choices(body, prefilled))
        if isinstance(body, bodies.Responses) and body.store:
            self._store(body, reply)
        if body.stream:
            return await self._stream(request, reply)
        await self._run([choice.sequence for choice in reply.choices])
        return _json(reply.whole() | {"kv_transfer_params": self._lease(request, reply)})

    def _store(self, body: bodies.Responses, reply: Reply) -> None:
        self._stored[body.request_id] = body.turns(), reply
        if len(self._stored) > STORED_RESPONSES:
            del self._stored[next(iter(self._stored))]

    def _recall(self, response: str) -> tuple[list[bodies.ChatMessage], Reply]:
        if response not in self._stored:
            raise NotFound(f"No response has the id '{response}'.", "response_id")
        return self._stored[response]

    async def _take_prefill(self, body: bodies.Generation) -> int | None:
        params = body.kv_transfer_params or bodies.KvTransferParams()
        if params.do_remote_prefill:
            return await take_prefill(params)
        if self._only_decodes and not params.compute_here:
            raise VllmError("This engine only decodes: prefill first.", "kv_transfer_params")
        return None

    def _check(self, body: bodies.Generation) -> None:
        if body.stream_options and not body.stream:
            raise VllmError("stream_options needs stream to be true.", "stream_options")
        if (body.output_limit() or 0) > self._context_length:
            raise VllmError(
                f"max_tokens is over max_model_len={self._context_length}.", "max_tokens"
            )

    def _choices(self, body: bodies.Generation, prefilled: int | None) -> list[ReplyChoice]:
        prompts = body.prompts()
        if prefilled not in (None, text.checksum(prompts[0])):
            raise VllmError("The prefill was of another prompt.", "kv_transfer_params")
        choices = [
            ReplyChoice(prompt, self._sequence(body, prompt, self._output_tokens(body, prompt)))
            for prompt in prompts
            for _ in range(body.n or 1)
        ]
        params = body.kv_transfer_params or bodies.KvTransferParams()
        for choice in choices:
            choice.sequence.prefilled = bool(params.do_remote_prefill)
            choice.sequence.keep_blocks = bool(params.do_remote_decode)
        return choices

    def _output_tokens(self, body: bodies.Generation, prompt: bytes) -> int:
        """A chat turn that only the context limits ends at the default, on either route."""
        limit = body.output_limit()
        if limit == self._context_length - text.count_tokens(prompt):
            _, is_chat, said = text.unpadded(prompt).rpartition(b"assistant:")
            if is_chat:
                return max(DEFAULT_OUTPUT_TOKENS - text.count_tokens(said), 1)
        return limit or DEFAULT_OUTPUT_TOKENS

    def _sequence(self, body: bodies.Prompted, prompt: bytes, output_tokens: int) -> Sequence:
        prompt_tokens = text.count_tokens(prompt)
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
        hashes = text.block_hashes(prompt, self._block_size, namespace)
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
