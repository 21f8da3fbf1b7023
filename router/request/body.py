"""The inference routes, and a request's JSON body on each of them.

A body is checked and sized once. The router reads only the fields that it needs, and passes the
others to the engine byte for byte, for the engine to check.
"""

import codecs
import enum
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct

from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.errors import ApiError
from router.request.prompt import (
    CHARACTERS_PER_TOKEN,
    PROMPT_FIELDS,
    TOKENS_PER_MEDIA_PART,
    Content,
    Part,
    Prompt,
    Prompts,
    find_media_urls,
    is_given,
    may_have_urls,
)


class Route(enum.StrEnum):
    """A path whose POST requests are passed to an engine."""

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


CHUNKED_ROUTES = frozenset(
    {Route.CHAT, Route.COMPLETIONS}
)  # their streams are chunks, then `[DONE]`
GENERATING_ROUTES = CHUNKED_ROUTES | {Route.RESPONSES, Route.MESSAGES}
SCORING_ROUTES = frozenset(
    {Route.SCORE, Route.SCORE_V1, Route.RERANK, Route.RERANK_V1, Route.RERANK_V2}
)
TOKENIZER_ROUTES = frozenset(
    {Route.TOKENIZE, Route.DETOKENIZE, Route.COUNT_TOKENS}
)  # the model does not run
ANTHROPIC_ROUTES = frozenset({Route.MESSAGES, Route.COUNT_TOKENS})

# Fields with which a caller could steer the engine past the router, or hide its output from the
# router. They are dropped.
STEERING_FIELDS = frozenset(
    """
    priority request_id background kv_transfer_params ec_transfer_params kv_cache_report_mode
    stream_interval
    """.split()  # noqa: SIM905
)
MAX_MODEL_LENGTH = 1024  # with the model named in a header, every event repeats what the body said
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what bad JSON can raise

Fields = dict[str, Raw]  # a JSON object whose values are left unparsed
Count = Annotated[int, Meta(ge=0, lt=2**31)]

read_fields = msgspec.json.Decoder(Fields).decode

_TRUE = Raw(b"true")
_USAGE_IN_EVERY_EVENT = {"include_usage": _TRUE, "continuous_usage_stats": _TRUE}


class Body:
    """A request's checked body: what the router needs to know of it, and its fields as they came.

    The fields are views into the bytes that came, so a queued request holds its body only once.
    Raises ApiError if the body is invalid or over a bound.
    """

    def __init__(self, route: Route, data: bytes, bounds: Bounds = DEFAULT_BOUNDS) -> None:
        bounds.check_body_json(data)
        self.bounds = bounds
        self._data = data = data.removeprefix(codecs.BOM_UTF8)
        try:
            if not data.isascii():
                data.decode()  # the JSON decoders do not check the encoding of what they skip
            self.fields = _drop_unsafe_fields(read_fields(data))
            known = _read_known_fields(route, self.fields)
            self.prompt = _measure_prompt(route, known, self.fields)
        except JSON_ERRORS as error:
            raise _invalid_body(error) from None
        self.route = route
        self.size = len(data)
        self.model = known.model
        self.previous_response = known.previous_response_id
        self.sequences = self.prompt.count * (known.n or 1)
        if self.sequences > bounds.max_sequences:
            raise bounds.error_for("maxSequences")
        self.min_tokens = known.min_tokens or 0
        self.greedy: bool = known.temperature == 0
        self.wants_token_ids = bool(known.return_token_ids)
        limit = known.max_completion_tokens or known.max_output_tokens or known.max_tokens
        self.max_output_tokens = limit if route in GENERATING_ROUTES else 0  # None if not given
        self.streamed = bool(known.stream)
        self._stream_options = known.stream_options or {}
        self._callers_salt = known.cache_salt

    @property
    def splittable(self) -> bool:
        """Whether one engine can do the request's prefill and another its decode.

        A prefill's reply has room for the KV parameters of only one sequence, and a stored
        conversation is on only one engine.
        """
        generates = self.route in GENERATING_ROUTES
        return generates and self.sequences == 1 and not self.previous_response

    @property
    def media_urls(self) -> tuple[str, ...]:
        """Every URL that the engine would fetch for this request."""
        try:
            return find_media_urls(self.fields) if may_have_urls(self._data) else ()
        except JSON_ERRORS as error:
            raise _invalid_body(error) from None

    def has_stream_option(self, name: str) -> bool:
        return self._stream_options.get(name) == _TRUE

    def fingerprint(self) -> int:
        """Return a hash of the body, which is the same when a client sends the request again."""
        return hash(msgspec.json.encode(self.fields))

    def salt_with(self, text: str) -> None:
        """Mix `text` into the request's `cache_salt`.

        Two requests then share cached prefixes only if their texts and their own salts both agree.
        """
        salt = hashlib.sha256(msgspec.json.encode((text, self._callers_salt))).hexdigest()
        self.fields["cache_salt"] = Raw(msgspec.json.encode(salt))

    def take_prefix_hashes(self, model: str, adapter: str | None) -> Sequence[int]:
        """Return the prompt's prefix hashes, and forget them so that they are not held twice."""
        prompt = self.prompt
        self.prompt = Prompt(prompt.tokens, prompt.count, has_media=prompt.has_media)
        return prompt.prefix_hashes(model, adapter, self.fields.get("cache_salt"))

    def for_engine(self, model: str, **extra: Any) -> bytes:
        """Return the body to send to an engine that serves the model under the name `model`.

        A stream is asked for its usage in every event, so that it can be billed wherever it ends.
        """
        fields = {**self.fields, "model": model, **extra}
        if self.streamed and self.route in CHUNKED_ROUTES:
            fields["stream_options"] = self._stream_options | _USAGE_IN_EVERY_EVENT
        return msgspec.json.encode(fields)

    def for_prefill(self, model: str) -> bytes:
        """Return the body for a prefill engine: one token, unstreamed, with the KV cache kept."""
        left_out = ("stream", "stream_options", "max_completion_tokens", "min_tokens")
        fields = {name: value for name, value in self.fields.items() if name not in left_out}
        keep_kv = {"do_remote_decode": True, "do_remote_prefill": False}
        is_response = self.route is Route.RESPONSES
        one_token = {"max_output_tokens": 1, "store": False} if is_response else {"max_tokens": 1}
        return msgspec.json.encode(
            {**fields, "model": model, **one_token, "kv_transfer_params": keep_kv}
        )

    def release(self) -> None:
        """Free the body's bytes once the request has ended.

        Otherwise a failure's traceback would keep them until the cycle collector came round.
        """
        self._data = b""
        self.fields = {}
        self._stream_options = {}


def _invalid_body(error: Exception) -> ApiError:
    return ApiError.bad_request(f"The body is not a valid request: {error}")


class _KnownFields(Struct):
    """Every field that the router reads, on any route."""

    model: Annotated[str, Meta(max_length=MAX_MODEL_LENGTH)]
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
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Any = None
    return_token_ids: Any = None
    stream: bool | None = None
    stream_options: Fields | None = None


def _with_common_fields(names: str) -> frozenset[str]:
    return frozenset(("model", "cache_salt", *names.split()))


_SAMPLING = "n max_tokens min_tokens temperature return_token_ids stream stream_options"
_SCORE_SIDES = "query queries documents items text_1 text_2 data_1 data_2"

# A field that vLLM ignores on a route is not read there, so it cannot make a request look smaller.
_FIELDS_READ = {
    Route.CHAT: _with_common_fields(f"messages tools max_completion_tokens {_SAMPLING}"),
    Route.COMPLETIONS: _with_common_fields(f"prompt prompt_embeds {_SAMPLING}"),
    Route.RESPONSES: _with_common_fields(
        "input previous_input_messages instructions tools max_output_tokens previous_response_id"
        " stream"
    ),
    Route.MESSAGES: _with_common_fields("messages system tools max_tokens stream"),
    Route.EMBEDDINGS: _with_common_fields("input messages"),
    **dict.fromkeys(SCORING_ROUTES, _with_common_fields(_SCORE_SIDES)),
    **dict.fromkeys(TOKENIZER_ROUTES, _with_common_fields("")),
}

# Other fields that a template may write into each prompt. Only their length is read.
_TEMPLATE_FIELDS: dict[Route, tuple[str, ...]] = {
    Route.CHAT: ("documents", "chat_template", "chat_template_kwargs"),
    Route.COMPLETIONS: ("suffix",),
    Route.RESPONSES: ("chat_template_kwargs",),
    Route.MESSAGES: ("chat_template_kwargs",),
    Route.EMBEDDINGS: ("chat_template", "chat_template_kwargs"),
    **dict.fromkeys(SCORING_ROUTES, ("instruction", "chat_template_kwargs")),
    **dict.fromkeys(TOKENIZER_ROUTES, ()),
}

# The field that the error names when a body has no prompt.
_REQUIRED_FIELD = {
    Route.CHAT: "messages",
    Route.MESSAGES: "messages",
    Route.COMPLETIONS: "prompt",
    Route.RESPONSES: "input",
    Route.EMBEDDINGS: "input",
    **dict.fromkeys(SCORING_ROUTES, "documents"),
}

_XARGS = "vllm_xargs"  # vLLM merges this object with some of the steering fields
_CHECKED_FIELDS = STEERING_FIELDS.union(
    PROMPT_FIELDS, _KnownFields.__struct_fields__, [_XARGS], *_TEMPLATE_FIELDS.values()
)

_decode_known_fields = msgspec.json.Decoder(_KnownFields).decode
_decode_xargs = msgspec.json.Decoder(Fields | None).decode


def _drop_unsafe_fields(fields: Fields) -> Fields:
    """Remove the steering fields, and any checked field that is spelt in another letter case.

    Some servers match names in any case, and would read such a field in place of the one that was
    checked. Of a name that is given twice, the decoder has already kept only the last.
    """
    for name in list(fields):
        folded = name.casefold()
        if folded in STEERING_FIELDS or (folded != name and folded in _CHECKED_FIELDS):
            del fields[name]
    if _XARGS in fields and (xargs := _decode_xargs(fields[_XARGS])):
        kept = {name: raw for name, raw in xargs.items() if name.casefold() not in STEERING_FIELDS}
        fields[_XARGS] = Raw(msgspec.json.encode(kept))
    return fields


def _read_known_fields(route: Route, fields: Fields) -> _KnownFields:
    wanted = {name: fields[name] for name in _FIELDS_READ[route] & {*fields}}
    return _decode_known_fields(msgspec.json.encode(wanted))


def _measure_prompt(route: Route, known: _KnownFields, fields: Fields) -> Prompt:
    """Measure the request's prompt, with whatever a template may add to it."""
    prompt = _measure_main_prompt(route, known)
    characters = sum([len(fields[name]) for name in _TEMPLATE_FIELDS[route] if name in fields])
    if characters:
        prompt = prompt.longer_by(characters // CHARACTERS_PER_TOKEN * prompt.count)
    return prompt


def _measure_main_prompt(route: Route, known: _KnownFields) -> Prompt:
    messages = _input_as_messages(known) if route is Route.RESPONSES else known.messages
    if messages:
        system = known.system or known.instructions
        opening = [Part(Raw(b'"system"'), content=system)] if system else []
        return Prompt.of_chat(opening + messages, known.tools)
    if is_given(known.prompt_embeds):
        return Prompt.of_texts(known.prompt or "").longer_by(TOKENS_PER_MEDIA_PART, has_media=True)
    if known.prompt is not None:
        return Prompt.of_texts(known.prompt)
    if known.input is not None:
        return _measure_input(known.input)
    if documents := known.data_2 or known.documents or known.items or known.text_2:
        queries = known.data_1 or known.query or known.queries or known.text_1
        return Prompt.of_pairs(queries, documents)
    if route in TOKENIZER_ROUTES:
        return Prompt(0)
    required = _REQUIRED_FIELD[route]
    raise ApiError.bad_request(f"The body needs `{required}`.", param=required)


def _input_as_messages(known: _KnownFields) -> list[Part]:
    """Return the conversation in a request to the Responses API."""
    earlier = known.previous_input_messages or []
    if isinstance(known.input, str):
        return [*earlier, Part(Raw(b'"user"'), content=known.input)]
    return [*earlier, *(item for item in known.input or () if isinstance(item, Part))]


def _measure_input(given: str | list[str | int | list[int] | Part]) -> Prompt:
    """Measure an `input` of texts or token ids, or of a conversation, which vLLM embeds too."""
    if isinstance(given, list) and Part in map(type, given):
        return Prompt.of_chat([item for item in given if isinstance(item, Part)], Raw())
    return Prompt.of_texts(cast(Prompts, given))
