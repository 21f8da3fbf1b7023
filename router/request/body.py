"""A request's body: checked and sized once, then passed on with its fields as they came."""

import codecs
import enum
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct

from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.errors import ApiError
from router.request import prompt as media
from router.request.prompt import (
    CHARACTERS_PER_TOKEN,
    TOKENS_PER_MEDIA_PART,
    Content,
    Part,
    Prompt,
    Prompts,
    is_given,
)

# MERGED route:
# MERGED The routes that reach an engine, and which fields of a body the router reads on each.
# MERGED
# MERGED A field that vLLM ignores on a route is not read there, so it cannot make a request look
# smaller.


class Route(enum.StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    EMBEDDINGS = "/v1/embeddings"
    SCORE = "/score"
    SCORE_V1 = "/v1/score"
    RERANK = "/rerank"
    RERANK_V1 = "/v1/rerank"
    RERANK_V2 = "/v2/rerank"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"
    COUNT_TOKENS = "/v1/messages/count_tokens"


CHUNKED = frozenset({Route.CHAT, Route.COMPLETIONS})  # their streams are chunks, then `[DONE]`
GENERATING = CHUNKED | {Route.RESPONSES, Route.MESSAGES}
SCORING = frozenset({Route.SCORE, Route.SCORE_V1, Route.RERANK, Route.RERANK_V1, Route.RERANK_V2})
FREE = frozenset({Route.TOKENIZE, Route.DETOKENIZE, Route.COUNT_TOKENS})  # the model does not run
ANTHROPIC = frozenset({Route.MESSAGES, Route.COUNT_TOKENS})

_SAMPLING = "n max_tokens min_tokens temperature return_token_ids stream stream_options"
_OWN_FIELDS = {
    Route.CHAT: f"messages tools max_completion_tokens {_SAMPLING}",
    Route.COMPLETIONS: f"prompt prompt_embeds {_SAMPLING}",
    Route.RESPONSES: (
        "input previous_input_messages instructions tools max_output_tokens previous_response_id"
        " stream"
    ),
    Route.MESSAGES: "messages system tools max_tokens stream",
    Route.EMBEDDINGS: "input messages",
    **dict.fromkeys(SCORING, "query queries documents items text_1 text_2 data_1 data_2"),
    **dict.fromkeys(FREE, ""),
}
FIELDS_READ = {
    route: frozenset(("model", "cache_salt", *names.split()))
    for route, names in _OWN_FIELDS.items()
}

# What else may be written into each prompt. Only its length is read.
_TEMPLATE = ("chat_template", "chat_template_kwargs")
TEMPLATED: dict[Route, tuple[str, ...]] = {
    Route.CHAT: ("documents", *_TEMPLATE),
    Route.COMPLETIONS: ("suffix",),
    Route.RESPONSES: ("chat_template_kwargs",),
    Route.MESSAGES: ("chat_template_kwargs",),
    Route.EMBEDDINGS: _TEMPLATE,
    **dict.fromkeys(SCORING, ("instruction", "chat_template_kwargs")),
    **dict.fromkeys(FREE, ()),
}


# MERGED known:
# MERGED The fields of a body that the router reads. The engine checks the rest.


Fields = dict[str, Raw]
Size = Annotated[int, Meta(ge=0, lt=2**31)]

LONGEST_MODEL = 1024  # a header can name the model, and then every event repeats whatever this was

_NEEDED = {
    Route.CHAT: "messages",
    Route.MESSAGES: "messages",
    Route.COMPLETIONS: "prompt",
    Route.RESPONSES: "input",
    Route.EMBEDDINGS: "input",
    **dict.fromkeys(SCORING, "documents"),
}


class BodyFields(Struct):
    model: Annotated[str, Meta(max_length=LONGEST_MODEL)]
    cache_salt: str | None = None
    messages: Annotated[list[Part], Meta(min_length=1)] | None = None
    system: Content = None
    instructions: str | None = None
    tools: Raw = Raw()
    prompt: Prompts | None = None
    prompt_embeds: Raw = Raw()
    input: str | list[str | int | list[int] | Part] | None = None
    previous_input_messages: list[Part] | None = None
    previous_response_id: str | None = None
    # The two sides of a score go by several names.
    query: Content = None
    queries: Content = None
    text_1: Content = None
    data_1: Content = None
    documents: Content = None
    items: Content = None
    text_2: Content = None
    data_2: Content = None
    n: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_tokens: Size | None = None
    max_completion_tokens: Size | None = None
    max_output_tokens: Size | None = None
    min_tokens: Size | None = None
    temperature: Any = None
    return_token_ids: Any = None
    stream: bool | None = None
    stream_options: Fields | None = None


_read = msgspec.json.Decoder(BodyFields).decode


def read_known(route: Route, fields: Fields) -> BodyFields:
    return _read(
        msgspec.json.encode({name: fields[name] for name in FIELDS_READ[route] & {*fields}})
    )


def prompt_of(route: Route, known: BodyFields, fields: Fields) -> Prompt:
    prompt = _main_prompt(route, known)
    if characters := sum([len(fields[name]) for name in TEMPLATED[route] if name in fields]):
        prompt = prompt.longer_by(characters // CHARACTERS_PER_TOKEN * prompt.count)
    return prompt


def _main_prompt(route: Route, known: BodyFields) -> Prompt:
    if messages := known.messages or (_turns(known) if route is Route.RESPONSES else None):
        system = known.system or known.instructions
        opening = [Part(Raw(b'"system"'), content=system)] if system else []
        return Prompt.of_chat(opening + messages, known.tools)
    if is_given(known.prompt_embeds):
        return Prompt.of_texts(known.prompt or "").longer_by(TOKENS_PER_MEDIA_PART, has_media=True)
    if known.prompt is not None:
        return Prompt.of_texts(known.prompt)
    if known.input is not None:
        return _of_input(known.input)
    if documents := known.data_2 or known.documents or known.items or known.text_2:
        queries = known.data_1 or known.query or known.queries or known.text_1
        return Prompt.of_pairs(queries, documents)
    if route in FREE:
        return Prompt(0)
    raise ApiError.bad_request(f"The body needs `{_NEEDED[route]}`.", param=_NEEDED[route])


def _turns(known: BodyFields) -> list[Part]:
    earlier = known.previous_input_messages or []
    if isinstance(known.input, str):
        return [*earlier, Part(Raw(b'"user"'), content=known.input)]
    return [*earlier, *(item for item in known.input or () if isinstance(item, Part))]


def _of_input(given: str | list[str | int | list[int] | Part]) -> Prompt:
    """vLLM also embeds a conversation that is given as `input`."""
    if isinstance(given, list) and Part in map(type, given):
        return Prompt.of_chat([item for item in given if isinstance(item, Part)], Raw())
    return Prompt.of_texts(cast(Prompts, given))


# Fields with which a caller could steer the engine past the router, or hide its output from it.
STEERING = frozenset(
    """
    priority request_id background kv_transfer_params ec_transfer_params kv_cache_report_mode
    stream_interval
    """.split()  # noqa: SIM905
)
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_EXTRAS = "vllm_xargs"  # vLLM merges these with some of the above
# Some servers match names in any letter case, and would read these in place of what we checked.
_CHECKED = STEERING.union(
    media.PROMPT_FIELDS, BodyFields.__struct_fields__, [_EXTRAS], *TEMPLATED.values()
)
_TRUE = Raw(b"true")
_USAGE_IN_EVERY_EVENT = {"include_usage": _TRUE, "continuous_usage_stats": _TRUE}

read_fields = msgspec.json.Decoder(Fields).decode
_read_extras = msgspec.json.Decoder(Fields | None).decode


class Body:
    """Keeps only views into the bytes that came, so a queued request costs its body once."""

    def __init__(self, route: Route, data: bytes, bounds: Bounds = DEFAULT_BOUNDS) -> None:
        bounds.check_body(bounds.body.passed_by_json(data))
        self.bounds = bounds
        self._data = data = data.removeprefix(codecs.BOM_UTF8)
        try:
            if not data.isascii():
                data.decode()  # the decoders do not check what they skip
            self.fields = _harmless(read_fields(data))
            known = read_known(route, self.fields)
            self.prompt = prompt_of(route, known, self.fields)
        except UNREADABLE as error:
            raise _invalid(error) from None
        self.route = route
        self.size = len(data)
        self.model = known.model
        self.previous_response = known.previous_response_id
        self.sequences = self.prompt.count * (known.n or 1)
        if self.sequences > bounds.max_sequences:
            raise bounds.refusal("maxSequences")
        self.min_tokens = known.min_tokens or 0
        self.greedy: bool = known.temperature == 0
        self.wants_token_ids = bool(known.return_token_ids)
        limit = known.max_completion_tokens or known.max_output_tokens or known.max_tokens
        self.max_output_tokens = limit if route in GENERATING else 0
        self.streamed = bool(known.stream)
        self._stream_options = known.stream_options or {}
        self._own_salt = known.cache_salt

    @property
    def splittable(self) -> bool:
        """A prefill's reply has room for the KV parameters of only one sequence, and a stored
        conversation is on only one engine."""
        return self.sequences == 1 and self.route in GENERATING and not self.previous_response

    @property
    def media_urls(self) -> tuple[str, ...]:
        """Every URL that the engine would fetch."""
        try:
            return media.media_urls(self.fields) if media.may_have_urls(self._data) else ()
        except UNREADABLE as error:
            raise _invalid(error) from None

    def salt_with(self, text: str) -> None:
        """Requests then share cached prefixes only if this and their own salt are both the same."""
        salt = hashlib.sha256(msgspec.json.encode((text, self._own_salt))).hexdigest()
        self.fields["cache_salt"] = Raw(msgspec.json.encode(salt))

    def take_prefix_hashes(self, model: str, adapter: str | None) -> Sequence[int]:
        """Only once, so that a waiting request does not hold them twice."""
        prompt = self.prompt
        self.prompt = Prompt(prompt.tokens, prompt.count, has_media=prompt.has_media)
        return prompt.prefix_hashes(model, adapter, self.fields.get("cache_salt"))

    def release(self) -> None:
        """A failure's traceback would keep the bytes until the cycle collector came round."""
        self._data, self.fields, self._stream_options = b"", {}, {}

    def asks_for(self, stream_option: str) -> bool:
        return self._stream_options.get(stream_option) == _TRUE

    def fingerprint(self) -> int:
        """Equal for a request that its client sends again."""
        return hash(msgspec.json.encode(self.fields))

    def for_engine(self, model: str, **extra: Any) -> bytes:
        fields = {**self.fields, "model": model, **extra}
        if self.streamed and self.route in CHUNKED:
            fields["stream_options"] = self._stream_options | _USAGE_IN_EVERY_EVENT
        return msgspec.json.encode(fields)

    def for_prefill(self, model: str) -> bytes:
        """vLLM's first step of a split request: one token, unstreamed, with the KV cache kept."""
        left_out = ("stream", "stream_options", "max_completion_tokens", "min_tokens")
        fields = {name: value for name, value in self.fields.items() if name not in left_out}
        keep_kv = {"do_remote_decode": True, "do_remote_prefill": False}
        is_response = self.route is Route.RESPONSES
        one_token = {"max_output_tokens": 1, "store": False} if is_response else {"max_tokens": 1}
        return msgspec.json.encode(
            {**fields, "model": model, **one_token, "kv_transfer_params": keep_kv}
        )


def _harmless(fields: Fields) -> Fields:
    """Of a name that is given twice, only the last has been kept."""
    for name in list(fields):
        folded = name.casefold()
        if folded in STEERING or (folded != name and folded in _CHECKED):
            del fields[name]
    if _EXTRAS in fields and (extras := _read_extras(fields[_EXTRAS])):
        kept = {name: value for name, value in extras.items() if name.casefold() not in STEERING}
        fields[_EXTRAS] = Raw(msgspec.json.encode(kept))
    return fields


def _invalid(error: Exception) -> ApiError:
    return ApiError.bad_request(f"The body is not a valid request: {error}")
