"""What the simulated engine reads: vLLM's request bodies, the prompts in them, and its errors.

It has no tokenizer and no model. A token is four bytes of text, and an output is a string of short
words that depends only on the prompt. Fields of a body that are not named here are ignored.
"""

import math
import random
import uuid
import zlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

TOKEN_BYTES = 4
MEDIA_TOKENS = 256  # for an image or a sound, however many bytes it has

# With its space, each word is one token. So an output is as long when it comes back in a prompt.
WORDS = tuple(
    f" {word}"
    for word in """
    air ash bay bed cod cup dam day dew dry ebb eel elm fen fin fog gap hay ice ivy jet
    keg lap log low mud net oak oar orb ray rod run sap sea sky sun tap the tug vat wet
    """.split()  # noqa: SIM905
)

Count = Annotated[int, Meta(ge=1)]
SmallCount = Annotated[int, Meta(ge=1, le=16_384)]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Prompts = str | list[TokenId | str | list[TokenId]]
Body = TypeVar("Body", bound=Struct)


# Errors


class VllmError(Exception):
    """A rejected request, which is answered in the form of vLLM's errors."""

    status = 400
    type = "BadRequestError"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def response(self) -> web.Response:
        error = {"message": str(self), "type": self.type, "param": self.param, "code": self.status}
        return web.json_response({"error": error}, status=self.status)


class TransferFailed(VllmError):
    """A prefill whose KV cache could not be fetched. Like vLLM's error, it names no cause."""

    status = 500
    type = "InternalServerError"


class MalformedBody(VllmError):
    """A body that is not JSON of the route's shape."""

    type = "Bad Request"


class InvalidAdapter(VllmError):
    """A LoRA adapter that cannot be loaded."""

    type = "InvalidUserInput"


class NotFound(VllmError):
    """An unknown model, adapter, stored response or prefill."""

    status = 404
    type = "NotFoundError"


# Request bodies


async def read_body(request: web.Request, shape: type[Body]) -> Body:
    """Decode a request's JSON body as `shape`, or raise `MalformedBody`."""
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MalformedBody(str(error)) from error


class StreamOptions(Struct):
    """The `stream_options` of a body: when a stream reports its usage."""

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class KvTransferParams(Struct):
    """The `kv_transfer_params` of a body: its part in split prefill and decode."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_host: str | None = None
    remote_port: int | None = None
    remote_prefill_cached_tokens: int | None = None

    @property
    def prefill_is_local(self) -> bool:
        """Whether the request asks outright for this engine to compute its prompt.

        Leaving the flags out is not enough, so that a prefill skipped by mistake still shows.
        """
        return self.do_remote_decode is False and self.do_remote_prefill is False


class PromptBody(Struct, kw_only=True):
    """The base of every body that has prompts."""

    model: str | None = None
    cache_salt: str | None = None

    def prompts(self) -> list[bytes]:
        """Return each prompt as the bytes that the engine counts, caches and continues."""
        raise NotImplementedError


class Generation(PromptBody, kw_only=True):
    """The base of every body that asks for output."""

    max_tokens: Count | None = None
    n: SmallCount | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None  # checked, but has no effect
    return_token_ids: bool | None = False
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    kv_transfer_params: KvTransferParams | None = None

    def output_limit(self) -> int | None:
        """Return the client's limit on output tokens, under whichever name its API has."""
        return self.max_tokens

    def reply_id(self) -> str | None:
        """Return the id that the reply must have, if the body sets one."""
        return None


class Completion(Generation, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: Prompts

    def prompts(self) -> list[bytes]:
        return _encode_each(self.prompt)


class ChatMessage(Struct):
    """One turn of a chat."""

    role: str
    content: str | list[str | dict[str, Any]] | None = None
    tool_calls: list[Any] | None = None

    def render(self) -> bytes:
        """Return the turn as prompt text. This stands in for a chat template."""
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        content = b"".join(map(_render_part, parts))
        return f"{self.role}:".encode() + content + _render_json(self.tool_calls)


class Chat(Generation, kw_only=True):
    """The body of `/v1/chat/completions`."""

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
        turns = list(self.messages)
        if self.add_generation_prompt:
            turns.append(ChatMessage("assistant"))
        return [_render_json(self.tools) + b"\n".join(turn.render() for turn in turns)]


_BILLING = b"x-anthropic-billing-header"


class Messages(Chat, kw_only=True):
    """The body of Anthropic's `/v1/messages`."""

    system: str | list[str | dict[str, Any]] | None = None

    def prompts(self) -> list[bytes]:
        system = self.system
        if isinstance(system, list):  # vLLM drops Claude Code's billing block
            system = [part for part in system if not _render_part(part).startswith(_BILLING)]
        opening = [ChatMessage("system", system)] if system else []
        return Chat(messages=opening + self.messages, tools=self.tools).prompts()


class Responses(Generation, kw_only=True):
    """The body of `/v1/responses`."""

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


class Tokenize(PromptBody, kw_only=True):
    """The body of `/tokenize`."""

    prompt: str = ""
    messages: list[ChatMessage] | None = None

    def prompts(self) -> list[bytes]:
        return Chat(messages=self.messages).prompts() if self.messages else [self.prompt.encode()]


class Embedding(PromptBody, kw_only=True):
    """The body of `/v1/embeddings`."""

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: SmallCount | None = None

    def prompts(self) -> list[bytes]:
        return _encode_each(self.input)


class Detokenize(Struct):
    """The body of `/detokenize`."""

    tokens: list[TokenId]
    model: str | None = None


class AdapterBody(Struct):
    """The body of `/v1/load_lora_adapter` and `/v1/unload_lora_adapter`."""

    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False


def _encode_each(prompts: Prompts) -> list[bytes]:
    """Encode a `prompt` field, which is a text, a list of token ids, or a list of either."""
    if isinstance(prompts, str):
        return [encode(prompts)]
    ids = [each for each in prompts if isinstance(each, int)]
    whole_prompts = [each for each in prompts if not isinstance(each, int)]
    if ids and whole_prompts:
        raise MalformedBody("A list holds either token ids or prompts, not both.")
    return [encode(prompt) for prompt in whole_prompts or [ids]]


def _render_part(part: str | dict[str, Any]) -> bytes:
    """Return one part of a message as prompt text. Any media takes `MEDIA_TOKENS` tokens."""
    if isinstance(part, str):
        return encode(part)
    if "text" in part:
        return encode(str(part["text"]))
    return encode([checksum(_render_json(part))] * MEDIA_TOKENS)


def _render_json(value: object) -> bytes:
    return msgspec.json.encode(value) if value else b""


# What stands in for a tokenizer and a model


def encode(prompt: str | list[int]) -> bytes:
    """Return the bytes of a prompt that is given as text or as token ids."""
    if isinstance(prompt, str):
        return prompt.encode()
    return b"".join(token.to_bytes(TOKEN_BYTES) for token in prompt)


def token_ids(text: bytes) -> list[int]:
    starts = range(0, len(text), TOKEN_BYTES)
    return [int.from_bytes(text[start : start + TOKEN_BYTES]) for start in starts]


def unpadded(text: bytes) -> bytes:
    """Remove the zeros that a text's short last token gains on its way through a token id."""
    return text.replace(b"\0", b"")


def count_tokens(text: bytes) -> int:
    return -(-len(text) // TOKEN_BYTES)


def block_hashes(text: bytes, block_size: int, namespace: object) -> Iterator[int]:
    """Yield a hash for each full block, of the namespace and all the text up to the block's end."""
    size = block_size * TOKEN_BYTES
    prefix = hash(namespace)
    for end in range(size, len(text) + 1, size):
        prefix = hash((prefix, text[end - size : end]))
        yield prefix


def checksum(text: bytes) -> int:
    return zlib.crc32(text)


def continuation(text: bytes) -> Iterator[str]:
    """Yield the words that follow a text, without end.

    Each depends only on the text before it, so any engine can resume a broken stream exactly.
    """
    state = checksum(unpadded(text))
    while True:
        word = WORDS[state % len(WORDS)]
        state = zlib.crc32(word.encode(), state)
        yield word


def embedding(text: bytes, dimensions: int) -> list[float]:
    """Return a unit vector that is always the same for the same text."""
    generator = random.Random(checksum(text))
    vector = [generator.gauss() for _ in range(dimensions)]
    norm = math.hypot(*vector)
    return [value / norm for value in vector]
