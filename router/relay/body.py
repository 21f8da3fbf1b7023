"""A request's body: checked and sized once, then passed on with its fields as they came."""

import codecs
import enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from router.errors import ApiError

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4  # the chat template's markers
TOKENS_PER_MEDIA_PART = 512  # its bytes say nothing of its tokens

# Fields with which a caller could steer the engine past the router.
STEERING = ("priority", "request_id", "background", "kv_transfer_params", "ec_transfer_params")

_TRUE = Raw(b"true")
_USAGE_IN_EVERY_EVENT = {"include_usage": _TRUE, "continuous_usage_stats": _TRUE}

Prompts = str | list[str | int | list[int]]
Size = Annotated[int, Meta(ge=0, lt=2**31)]


class Route(enum.StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"


class _Part(Struct):
    text: str | None = None


class _Message(Struct):
    content: str | list[_Part | str] | None = None
    tool_calls: Raw = Raw()


class _Known(Struct):
    """The fields that the router reads. The engine checks the rest."""

    model: str
    messages: Annotated[list[_Message], Meta(min_length=1)] | None = None
    prompt: Prompts | None = None
    prompt_embeds: Raw = Raw()
    input: Prompts | None = None
    tools: Raw = Raw()
    n: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_tokens: Size | None = None
    max_completion_tokens: Size | None = None
    stream: bool | None = None
    stream_options: dict[str, Raw] | None = None


_read_known = msgspec.json.Decoder(_Known).decode
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Body:
    """Keeps only views into the bytes that came, so a queued request costs its body once."""

    def __init__(self, route: Route, data: bytes) -> None:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            data.decode()  # the decoders do not check what they skip
            known, self._fields = _read_known(data), _read_fields(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ApiError.bad_request(f"The body is not a valid request: {error}") from None
        self.route = route
        self.size = len(data)
        self.model = known.model
        self.prompts, self.input_tokens = _measure(route, known)
        self.sequences = self.prompts * (known.n or 1)
        self.max_output_tokens = known.max_completion_tokens or known.max_tokens
        self.streamed = bool(known.stream)
        if route is Route.EMBEDDINGS:
            self.max_output_tokens, self.streamed = 0, False
        self._stream_options = known.stream_options or {}
        for name in STEERING:
            self._fields.pop(name, None)

    @property
    def splittable(self) -> bool:
        """A prefill's reply has room for the KV parameters of only one sequence."""
        return self.sequences == 1 and self.route is not Route.EMBEDDINGS

    def asks_for(self, stream_option: str) -> bool:
        return self._stream_options.get(stream_option) == _TRUE

    def fingerprint(self) -> int:
        """Equal for a request that its client sends again."""
        return hash(msgspec.json.encode(self._fields))

    def for_engine(self, model: str, **extra: Any) -> bytes:
        fields = {**self._fields, "model": model, **extra}
        if self.streamed:
            fields["stream_options"] = self._stream_options | _USAGE_IN_EVERY_EVENT
        return msgspec.json.encode(fields)

    def for_prefill(self, model: str) -> bytes:
        """vLLM's first step of a split request: one token, unstreamed, with the KV cache kept."""
        left_out = ("stream", "stream_options", "max_completion_tokens", "min_tokens")
        fields = {name: value for name, value in self._fields.items() if name not in left_out}
        keep_kv = {"do_remote_decode": True, "do_remote_prefill": False}
        return msgspec.json.encode(
            {**fields, "model": model, "max_tokens": 1, "kv_transfer_params": keep_kv}
        )


def _measure(route: Route, known: _Known) -> tuple[int, int]:
    """How many prompts there are, and about how many tokens in all."""
    if route is not Route.COMPLETIONS and known.messages:
        return 1, sum(map(_message_tokens, known.messages)) + _text_tokens(known.tools)
    if route is Route.COMPLETIONS and known.prompt is not None:
        return _measure_prompts(known.prompt)
    if route is Route.COMPLETIONS and known.prompt_embeds:
        return 1, TOKENS_PER_MEDIA_PART
    if route is Route.EMBEDDINGS and known.input is not None:
        return _measure_prompts(known.input)
    needed = {Route.CHAT: "messages", Route.COMPLETIONS: "prompt", Route.EMBEDDINGS: "input"}[route]
    raise ApiError.bad_request(f"The body needs `{needed}`.", param=needed)


def _measure_prompts(prompts: Prompts) -> tuple[int, int]:
    if isinstance(prompts, str):
        return 1, _text_tokens(prompts)
    if not prompts or isinstance(prompts[0], int):
        return 1, len(prompts)
    sizes = (len(p) if isinstance(p, list) else _text_tokens(str(p)) for p in prompts)
    return len(prompts), sum(sizes)


def _message_tokens(message: _Message) -> int:
    parts = message.content if isinstance(message.content, list) else [message.content or ""]
    texts = (part if isinstance(part, str) else part.text for part in parts)
    content = sum(TOKENS_PER_MEDIA_PART if text is None else _text_tokens(text) for text in texts)
    return TOKENS_PER_MESSAGE + content + _text_tokens(message.tool_calls)


def _text_tokens(text: str | Raw) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)
