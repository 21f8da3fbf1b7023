"""Request bodies, and the prompts in them. Fields that are not named here are ignored."""

import base64
import math
import random
import struct
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from serving.simulated.scheduler import Sequence

# MERGED errors:
# MERGED Refusals, in vLLM's form.


class VllmError(Exception):
    status = 400
    type = "BadRequestError"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def response(self) -> web.Response:
        error = {"message": str(self), "type": self.type, "param": self.param, "code": self.status}
        return web.json_response({"error": error}, status=self.status)


class MalformedBody(VllmError):
    type = "Bad Request"


class InvalidAdapter(VllmError):
    type = "InvalidUserInput"


class NotFound(VllmError):
    status = 404
    type = "NotFoundError"


# MERGED text:
# MERGED What stands in for a tokeniser and a model. A token is four bytes.


TOKEN_BYTES = 4

# One token each, so an output is as long when it comes back in a prompt.
WORDS = tuple(
    f" {word}"
    for word in """
    air ash bay bed cod cup dam day dew dry ebb eel elm fen fin fog gap hay ice ivy jet
    keg lap log low mud net oak oar orb ray rod run sap sea sky sun tap the tug vat wet
    """.split()  # noqa: SIM905
)


def encode(prompt: str | list[int]) -> bytes:
    if isinstance(prompt, str):
        return prompt.encode()
    return b"".join(token.to_bytes(TOKEN_BYTES) for token in prompt)


def token_ids(text: bytes) -> list[int]:
    starts = range(0, len(text), TOKEN_BYTES)
    return [int.from_bytes(text[start : start + TOKEN_BYTES]) for start in starts]


def unpadded(text: bytes) -> bytes:
    """A text's last token may be short, and gains zeros on its way through an id."""
    return text.replace(b"\0", b"")


def count_tokens(text: bytes) -> int:
    return -(-len(text) // TOKEN_BYTES)


def block_hashes(text: bytes, block_size: int, namespace: object) -> Iterator[int]:
    """A hash for each full block, of the namespace and all the text up to the block's end."""
    size = block_size * TOKEN_BYTES
    prefix = hash(namespace)
    for end in range(size, len(text) + 1, size):
        prefix = hash((prefix, text[end - size : end]))
        yield prefix


def checksum(text: bytes) -> int:
    return zlib.crc32(text)


def continuation(text: bytes) -> Iterator[str]:
    """Each token depends on the text before it alone, so a broken stream can be resumed exactly."""
    state = checksum(unpadded(text))
    while True:
        word = WORDS[state % len(WORDS)]
        state = zlib.crc32(word.encode(), state)
        yield word


def embedding(text: bytes, dimensions: int) -> list[float]:
    """A unit vector that is always the same for the same text."""
    generator = random.Random(checksum(text))
    vector = [generator.gauss() for _ in range(dimensions)]
    norm = math.hypot(*vector)
    return [value / norm for value in vector]


MEDIA_TOKENS = 256  # for an image or a sound, however many bytes it has

Count = Annotated[int, Meta(ge=1)]
SmallCount = Annotated[int, Meta(ge=1, le=16_384)]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Prompts = str | list[TokenId | str | list[TokenId]]
Body = TypeVar("Body", bound=Struct)


async def read(request: web.Request, shape: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MalformedBody(str(error)) from error


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class KvTransferParams(Struct):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_host: str | None = None
    remote_port: int | None = None
    remote_prefill_cached_tokens: int | None = None

    @property
    def compute_here(self) -> bool:
        """Said outright, so that a prefill left out by mistake still shows."""
        return self.do_remote_decode is False and self.do_remote_prefill is False


class Prompted(Struct, kw_only=True):
    model: str | None = None
    cache_salt: str | None = None

    def prompts(self) -> list[bytes]:
        raise NotImplementedError


class Generation(Prompted, kw_only=True):
    max_tokens: Count | None = None
    n: SmallCount | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None  # checked, though output is fixed
    return_token_ids: bool | None = False
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    kv_transfer_params: KvTransferParams | None = None

    def output_limit(self) -> int | None:
        return self.max_tokens

    def reply_id(self) -> str | None:
        return None


class Completion(Generation, kw_only=True):
    prompt: Prompts

    def prompts(self) -> list[bytes]:
        return _encode_each(self.prompt)


class ChatMessage(Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    tool_calls: list[Any] | None = None

    def render(self) -> bytes:
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        content = b"".join(map(_render_part, parts))
        return f"{self.role}:".encode() + content + _render_json(self.tool_calls)


class Chat(Generation, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    tools: list[Any] | None = None
    max_completion_tokens: Count | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def prompts(self) -> list[bytes]:
        if self.continue_final_message and self.add_generation_prompt:
            raise VllmError("continue_final_message needs add_generation_prompt to be false.")
        turns = (
            [*self.messages, ChatMessage("assistant")]
            if self.add_generation_prompt
            else self.messages
        )
        return [_render_json(self.tools) + b"\n".join(turn.render() for turn in turns)]


class Messages(Chat, kw_only=True):
    system: str | list[str | dict[str, Any]] | None = None

    def prompts(self) -> list[bytes]:
        opening = [ChatMessage("system", self.system)] if self.system else []
        return Chat(messages=opening + self.messages, tools=self.tools).prompts()


class Responses(Generation, kw_only=True):
    input: str | list[ChatMessage]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    previous_response_id: str | None = None
    request_id: str = msgspec.field(default_factory=lambda: f"resp_{uuid.uuid4().hex}")
    store: bool | None = True

    def turns(self) -> list[ChatMessage]:
        return [ChatMessage("user", self.input)] if isinstance(self.input, str) else self.input

    def output_limit(self) -> int | None:
        return self.max_output_tokens

    def reply_id(self) -> str:
        return self.request_id

    def prompts(self) -> list[bytes]:
        return Messages(messages=self.turns(), system=self.instructions).prompts()


class Tokenize(Prompted, kw_only=True):
    prompt: str = ""
    messages: list[ChatMessage] | None = None

    def prompts(self) -> list[bytes]:
        return Chat(messages=self.messages).prompts() if self.messages else [self.prompt.encode()]


class Embedding(Prompted, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: SmallCount | None = None

    def prompts(self) -> list[bytes]:
        return _encode_each(self.input)


class Detokenize(Struct):
    tokens: list[TokenId]
    model: str | None = None


class AdapterBody(Struct):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False


def _encode_each(prompts: Prompts) -> list[bytes]:
    if isinstance(prompts, str):
        return [encode(prompts)]
    token_ids = [each for each in prompts if isinstance(each, int)]
    whole_prompts = [each for each in prompts if not isinstance(each, int)]
    if token_ids and whole_prompts:
        raise MalformedBody("A list holds either token ids or prompts, not both.")
    return [encode(prompt) for prompt in whole_prompts or [token_ids]]


def _render_part(part: str | dict[str, Any]) -> bytes:
    if isinstance(part, str):
        return encode(part)
    if "text" in part:
        return encode(str(part["text"]))
    return encode([checksum(_render_json(part))] * MEDIA_TOKENS)


def _render_json(value: object) -> bytes:
    return msgspec.json.encode(value) if value else b""


# MERGED replies:
# MERGED Replies, whole and streamed, in vLLM's shapes.


Json = dict[str, Any]

EMBEDDING_DIMENSIONS = 32


class ReplyChoice:
    """One sequence, and how much of its text the client has been given."""

    def __init__(self, prompt: bytes, sequence: Sequence) -> None:
        self.prompt = prompt
        self.sequence = sequence
        self.tokens = 0
        self.text = ""
        self._words = continuation(prompt)

    @property
    def finish_reason(self) -> str | None:
        length = self.sequence.prompt_tokens + self.tokens
        return "length" if length == self.sequence.max_length else None

    def take(self, tokens: int) -> str:
        self.tokens += tokens
        self.text += (words := "".join(islice(self._words, tokens)))
        return words


class Reply:
    """A text completion. `choices` has `n` in a row for each prompt."""

    id_prefix: ClassVar = "cmpl"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"
    end: ClassVar = b"data: [DONE]\n\n"

    def __init__(
        self, request_id: str, model: str, body: Generation, choices: list[ReplyChoice]
    ) -> None:
        self.choices = choices
        self._body = body
        self._id = body.reply_id() or f"{self.id_prefix}-{request_id}"
        self._model = model
        self._created = int(time.time())
        options = body.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._continuous_usage = options.include_usage and options.continuous_usage_stats

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._content(choice.take(choice.sequence.generated)))
            for index, choice in enumerate(self.choices)
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._total_usage()}

    def events(self, chunks: Iterable[Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)

    def early_chunks(self) -> Iterator[Json]:
        """Those that do not wait for the prefill."""
        yield from ()

    def opening_chunks(self) -> Iterator[Json]:
        yield from ()

    def token_chunk(self, index: int) -> Json:
        word = self.choices[index].take(1)
        return self._chunk(index, self._delta(word) | self._new_ids(index, word))

    def closing_chunks(self) -> Iterator[Json]:
        if self._final_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._total_usage()}

    def _content(self, words: str) -> Json:
        return {"text": words}

    def _delta(self, words: str) -> Json:
        return {"text": words}

    def _new_ids(self, index: int, word: str) -> Json:
        """A completion gives the prompt's ids in its first choice."""
        prompt = self._prompt_ids(index) if self.choices[index].tokens == 1 else {}
        return prompt | self._ids("token_ids", word.encode())

    def _prompt_ids(self, index: int) -> Json:
        return self._ids("prompt_token_ids", self.choices[index].prompt)

    def _ids(self, name: str, tokens: bytes) -> Json:
        return {name: token_ids(tokens)} if self._body.return_token_ids else {}

    def _chunk(self, index: int, delta: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [self._choice(index, delta)])
        if self._continuous_usage:
            choice = self.choices[index]
            chunk["usage"] = _usage(choice.sequence.prompt_tokens, choice.tokens)
        return chunk

    def _choice(self, index: int, content: Json) -> Json:
        finish_reason = self.choices[index].finish_reason
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _total_usage(self) -> Json:
        prompts = [choice.sequence for choice in self.choices[:: self._body.n]]
        prompt_tokens = sum(prompt.prompt_tokens for prompt in prompts)
        usage = _usage(prompt_tokens, sum(choice.tokens for choice in self.choices))
        return usage | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens(prompts)}}

    def _cached_tokens(self, prompts: list[Sequence]) -> int:
        params = self._body.kv_transfer_params
        if params and params.do_remote_prefill:  # a decode reports its prefill engine's hit
            return params.remote_prefill_cached_tokens or 0
        return sum(prompt.cached_tokens or 0 for prompt in prompts)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(len(self.choices)):
            opening = self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
            yield opening | self._prompt_ids(index)

    def _new_ids(self, index: int, word: str) -> Json:
        return self._ids("token_ids", word.encode())

    def _content(self, words: str) -> Json:
        return {"message": {"role": "assistant", "content": words}}

    def _delta(self, words: str) -> Json:
        return {"delta": {"content": words}}


def embeddings(request_id: str, model: str, body: Embedding, prompts: list[bytes]) -> Json:
    return {
        "id": f"embd-{request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": [
            {"index": index, "object": "embedding", "embedding": _embed(prompt, body)}
            for index, prompt in enumerate(prompts)
        ],
        "usage": _usage(sum(map(count_tokens, prompts)), 0),
    }


def _embed(prompt: bytes, body: Embedding) -> list[float] | str:
    vector = embedding(prompt, body.dimensions or EMBEDDING_DIMENSIONS)
    if body.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return vector


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }


# MERGED dialects:
# MERGED Replies of the Responses API and of Anthropic's, in vLLM's shapes. Text only.


class _NamedEvents(Reply):
    end = b""

    def events(self, chunks: Iterable[Json]) -> bytes:
        framed = b"event: %b\ndata: %b\n\n"
        return b"".join(framed % (c["type"].encode(), msgspec.json.encode(c)) for c in chunks)

    def _said(self) -> str:
        choice = self.choices[0]
        choice.take(choice.sequence.generated - choice.tokens)
        return choice.text

    def _counts(self) -> tuple[int, int, int]:
        """Read, cached and written."""
        choice = self.choices[0]
        return choice.sequence.prompt_tokens, self._cached_tokens([choice.sequence]), choice.tokens


class MessageReply(_NamedEvents):
    id_prefix = "chatcmpl"

    def whole(self) -> Json:
        return self._message([{"type": "text", "text": self._said()}], "max_tokens")

    def opening_chunks(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], None)}
        block = {"type": "text", "text": ""}
        yield {"type": "content_block_start", "index": 0, "content_block": block}

    def token_chunk(self, index: int) -> Json:
        delta = {"type": "text_delta", "text": self.choices[0].take(1)}
        return {"type": "content_block_delta", "index": 0, "delta": delta}

    def closing_chunks(self) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": 0}
        delta = {"stop_reason": "max_tokens", "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _message(self, content: list[Json], stop_reason: str | None) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._model,
            "stop_reason": stop_reason,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        read, cached, written = self._counts()
        usage = {"input_tokens": read - cached, "output_tokens": written}
        return usage | {"cache_read_input_tokens": cached}


class ResponseReply(_NamedEvents):
    id_prefix = "resp"
    _PLACE: Json = {"item_id": "msg_0", "output_index": 0, "content_index": 0}

    def whole(self) -> Json:
        output = [self._item([self._part(self._said())])]
        read, cached, written = self._counts()
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage_in_full = usage | {"input_tokens_details": {"cached_tokens": cached}}
        return self._response("incomplete", output) | {"usage": usage_in_full}

    def early_chunks(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress", [])}

    def opening_chunks(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": 0, "item": self._item([])}
        yield {"type": "response.content_part.added", "part": self._part(""), **self._PLACE}

    def token_chunk(self, index: int) -> Json:
        delta = {"delta": self.choices[0].take(1), "logprobs": []}
        return {"type": "response.output_text.delta", **delta, **self._PLACE}

    def closing_chunks(self) -> Iterator[Json]:
        yield {"type": "response.completed", "response": self.whole()}

    def _response(self, status: str, output: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": output,
        }

    def _item(self, content: list[Json]) -> Json:
        return {"id": "msg_0", "type": "message", "role": "assistant", "content": content}

    def _part(self, words: str) -> Json:
        return {"type": "output_text", "text": words, "annotations": []}
