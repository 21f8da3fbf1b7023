"""Request bodies, and the prompts in them. Fields that are not named here are ignored."""

import uuid
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from serving.simulated import text
from serving.simulated.errors import MalformedBody, VllmError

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
        return [text.encode(prompts)]
    token_ids = [each for each in prompts if isinstance(each, int)]
    whole_prompts = [each for each in prompts if not isinstance(each, int)]
    if token_ids and whole_prompts:
        raise MalformedBody("A list holds either token ids or prompts, not both.")
    return [text.encode(prompt) for prompt in whole_prompts or [token_ids]]


def _render_part(part: str | dict[str, Any]) -> bytes:
    if isinstance(part, str):
        return text.encode(part)
    if "text" in part:
        return text.encode(str(part["text"]))
    return text.encode([text.checksum(_render_json(part))] * MEDIA_TOKENS)


def _render_json(value: object) -> bytes:
    return msgspec.json.encode(value) if value else b""
