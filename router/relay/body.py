"""A request's body: checked and sized once, then passed on with its fields as they came."""

import codecs
import enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from router.errors import ApiError
from router.relay.prompt import TOKENS_PER_MEDIA_PART, Message, Prompt, Prompts

# Fields with which a caller could steer the engine past the router.
STEERING = ("priority", "request_id", "background", "kv_transfer_params", "ec_transfer_params")

_TRUE = Raw(b"true")
_USAGE_IN_EVERY_EVENT = {"include_usage": _TRUE, "continuous_usage_stats": _TRUE}

Fields = dict[str, Raw]
Size = Annotated[int, Meta(ge=0, lt=2**31)]


class Route(enum.StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"


class _Known(Struct):
    """The fields that the router reads. The engine checks the rest."""

    model: str
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    prompt: Prompts | None = None
    prompt_embeds: Raw = Raw()
    input: Prompts | None = None
    tools: Raw = Raw()
    n: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_tokens: Size | None = None
    max_completion_tokens: Size | None = None
    min_tokens: Size | None = None
    temperature: Any = None
    return_token_ids: Any = None
    stream: bool | None = None
    stream_options: Fields | None = None


_read_known = msgspec.json.Decoder(_Known).decode
_read_fields = msgspec.json.Decoder(Fields).decode


class Body:
    """Keeps only views into the bytes that came, so a queued request costs its body once."""

    def __init__(self, route: Route, data: bytes) -> None:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            data.decode()  # the decoders do not check what they skip
            known, self.fields = _read_known(data), _read_fields(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ApiError.bad_request(f"The body is not a valid request: {error}") from None
        self.route = route
        self.size = len(data)
        self.model = known.model
        self.prompt = _prompt(route, known)
        self.sequences = self.prompt.count * (known.n or 1)
        self.min_tokens = known.min_tokens or 0
        self.greedy: bool = known.temperature == 0
        self.wants_token_ids = bool(known.return_token_ids)
        self.max_output_tokens = known.max_completion_tokens or known.max_tokens
        self.streamed = bool(known.stream)
        if route is Route.EMBEDDINGS:
            self.max_output_tokens, self.streamed = 0, False
        self._stream_options = known.stream_options or {}
        for name in STEERING:
            self.fields.pop(name, None)

    @property
    def splittable(self) -> bool:
        """A prefill's reply has room for the KV parameters of only one sequence."""
        return self.sequences == 1 and self.route is not Route.EMBEDDINGS

    def asks_for(self, stream_option: str) -> bool:
        return self._stream_options.get(stream_option) == _TRUE

    def fingerprint(self) -> int:
        """Equal for a request that its client sends again."""
        return hash(msgspec.json.encode(self.fields))

    def for_engine(self, model: str, **extra: Any) -> bytes:
        fields = {**self.fields, "model": model, **extra}
        if self.streamed:
            fields["stream_options"] = self._stream_options | _USAGE_IN_EVERY_EVENT
        return msgspec.json.encode(fields)

    def for_prefill(self, model: str) -> bytes:
        """vLLM's first step of a split request: one token, unstreamed, with the KV cache kept."""
        left_out = ("stream", "stream_options", "max_completion_tokens", "min_tokens")
        fields = {name: value for name, value in self.fields.items() if name not in left_out}
        keep_kv = {"do_remote_decode": True, "do_remote_prefill": False}
        return msgspec.json.encode(
            {**fields, "model": model, "max_tokens": 1, "kv_transfer_params": keep_kv}
        )


def _prompt(route: Route, known: _Known) -> Prompt:
    if route is not Route.COMPLETIONS and known.messages:
        return Prompt.of_chat(known.messages, known.tools)
    if route is Route.COMPLETIONS and known.prompt is not None:
        return Prompt.of_texts(known.prompt)
    if route is Route.COMPLETIONS and known.prompt_embeds:
        return Prompt(TOKENS_PER_MEDIA_PART, has_media=True)
    if route is Route.EMBEDDINGS and known.input is not None:
        return Prompt.of_texts(known.input)
    needed = {Route.CHAT: "messages", Route.COMPLETIONS: "prompt", Route.EMBEDDINGS: "input"}[route]
    raise ApiError.bad_request(f"The body needs `{needed}`.", param=needed)
