"""The inference routes, and a request's JSON body on each of them.

A body is checked and sized once. The router reads only the fields that it needs, and passes the
others to the engine byte for byte, for the engine to check.
"""

import enum
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct
from pydantic import TypeAdapter, ValidationError
from xxhash import xxh3_64_intdigest

from router.config.bounds import DEFAULT_BOUNDS, Bounds
from router.errors import ApiError
from router.request.agents import session_in_body
from router.request.media import MEDIA_FIELDS, find_media_hosts
from router.request.outline import outline_of
from router.request.prompt import (
    CHARACTERS_PER_TOKEN,
    TOKENS_PER_MEDIA_PART,
    Content,
    Part,
    Prompt,
    Prompts,
    estimate_tokens,
    is_given,
)


class Route(enum.StrEnum):
    """A path whose POST requests are passed to an engine."""

    CHAT = "/v1/chat/completions"
    CHAT_BATCH = "/v1/chat/completions/batch"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    TRANSCRIPTIONS = "/v1/audio/transcriptions"
    TRANSLATIONS = "/v1/audio/translations"
    EMBEDDINGS = "/v1/embeddings"
    COHERE_EMBED = "/v2/embed"
    POOLING = "/pooling"
    CLASSIFY = "/classify"
    SCORE = "/score"
    SCORE_V1 = "/v1/score"
    RERANK = "/rerank"
    RERANK_V1 = "/v1/rerank"
    RERANK_V2 = "/v2/rerank"
    GENERATIVE_SCORING = "/generative_scoring"
    DECISIONS = "/v1/systemone"
    INVOCATIONS = "/invocations"  # SageMaker's, on which the body decides what is meant
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"
    COUNT_TOKENS = "/v1/messages/count_tokens"


AUDIO_ROUTES = frozenset({Route.TRANSCRIPTIONS, Route.TRANSLATIONS})  # their bodies are forms
# Their streams are chunks, and then `[DONE]`.
CHUNKED_ROUTES = AUDIO_ROUTES | {Route.CHAT, Route.COMPLETIONS}
GENERATING_ROUTES = CHUNKED_ROUTES | {Route.CHAT_BATCH, Route.RESPONSES, Route.MESSAGES}
POOLING_ROUTES = frozenset({Route.EMBEDDINGS, Route.POOLING, Route.CLASSIFY})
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
# These keep down what the event loop does with a body after it has been parsed.
MAX_FIELDS = 1024  # at the top level, and in `stream_options`
MAX_ID_LENGTH = 4096  # of `cache_salt` and `previous_response_id`
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what bad JSON can raise

Fields = dict[str, Raw]  # a JSON object whose values are left unparsed
Count = Annotated[int, Meta(ge=0, lt=2**31)]

read_fields = msgspec.json.Decoder(Fields).decode

_SPLITTABLE_ROUTES = (Route.CHAT, Route.COMPLETIONS, Route.RESPONSES, Route.MESSAGES)
# An escape for half of a UTF-16 pair, with no other half beside it.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u[dD].)..)"
)
# It is bounded, since an endpoint that keeps it must not be sent a prompt that looks small.
_BILLING_BLOCK = re.compile(r"x-anthropic-billing-header.{0,1024}", re.DOTALL)
_SYSTEM = Raw(b'"system"')
_FLAG = TypeAdapter[bool | None](bool | None)
_MAX_FLAG_BYTES = 64


class Body:
    """A request's checked body: what the router needs to know of it, and its fields as they came.

    Making one takes time for each value in it, so `BodyParser` makes some in another process. What
    it then holds has few items, however many the body has. Raises ApiError if the body is invalid
    or over a bound.
    """

    content_type = "application/json"

    def __init__(
        self, route: Route, data: bytes, bounds: Bounds = DEFAULT_BOUNDS, outline: bytes = b""
    ) -> None:
        """`outline` is that of `data`, if it has been made already."""
        try:
            data, sent = _as_utf8(data), data
            if len(data) > bounds.max_body_bytes:
                raise bounds.error_for("maxBodyBytes")
            outline = outline if outline and data is sent else outline_of(data)
            bounds.check_body_json(outline)
            self.fields = _drop_unsafe_fields(_read_mended_fields(data))
            if route is Route.INVOCATIONS:
                route = _invoked_route(self.fields)
            known = _read_known_fields(route, self.fields)
            self.prompt = _measure_prompt(route, known, self.fields)
            in_lists = route in (Route.COHERE_EMBED, Route.DECISIONS)
            self.media_hosts = find_media_hosts(outline, self.fields, in_lists)
        except JSON_ERRORS as error:
            raise invalid_body(error) from None
        self.bounds = bounds
        self.route = route
        self.size = len(data)
        self._hash = xxh3_64_intdigest(data) >> 1
        self.model = known.model or ""  # `Rights.authorise` fills an empty one in
        self.session = session_in_body(self.fields)
        self.previous_response = known.previous_response_id
        self.binary_answer = known.encoding_format in ("bytes", "bytes_only")  # it is not JSON
        self.sequences = self.prompt.count * (known.n or 1)
        if self.sequences > bounds.max_sequences:
            raise bounds.error_for("maxSequences")
        self.min_tokens = known.min_tokens or 0
        self.greedy: bool = known.temperature == 0
        self.wants_token_ids = bool(known.return_token_ids)
        limit = known.max_completion_tokens or known.max_output_tokens or known.max_tokens
        self.max_output_tokens = limit if route in GENERATING_ROUTES else 0  # None if not given
        streamed = _read_flag(known.stream)
        if streamed is None:
            raise invalid_body("`stream` must be true or false")
        self.streamed = streamed
        self.stream_options = {k: v.copy() for k, v in (known.stream_options or {}).items()}
        self._callers_salt = known.cache_salt

    @property
    def splittable(self) -> bool:
        """Whether one engine can do the request's prefill and another its decode.

        A prefill's reply has room for the KV parameters of only one sequence, and a stored
        conversation is on only one engine.
        """
        splits = self.route in _SPLITTABLE_ROUTES
        return splits and self.sequences == 1 and not self.previous_response

    def has_stream_option(self, name: str) -> bool:
        return bool(_read_flag(self.stream_options.get(name, Raw())))

    def fingerprint(self) -> int:
        """Return a hash of the body, which is the same when a client sends the request again."""
        return self._hash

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

        An extra field replaces the caller's, and one that is None removes it.
        """
        fields = {**self.fields, "model": model, **extra}
        return msgspec.json.encode({k: v for k, v in fields.items() if v is not None})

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
        self.fields = {}
        self.stream_options = {}


def invalid_body(problem: object) -> ApiError:
    return ApiError.bad_request(f"The body is not a valid request: {problem}")


def _read_flag(raw: Raw) -> bool | None:
    """Read a flag as vLLM does, to which "yes" and 1 are true. Return None if it is no flag."""
    if len(raw) > _MAX_FLAG_BYTES:
        return None
    try:
        return bool(raw and _FLAG.validate_json(bytes(raw)))
    except ValidationError:
        return None


def _as_utf8(data: bytes) -> bytes:
    """Return JSON as checked UTF-8 with no BOM. The decoders do not check what they skip."""
    encoding = json.detect_encoding(data)
    if encoding != "utf-8":
        return data.decode(encoding).encode()
    if not data.isascii():
        data.decode()
    return data


def _read_mended_fields(data: bytes) -> Fields:
    try:
        return read_fields(data)
    except msgspec.DecodeError:  # it refuses half a character, even in what it only skips
        return read_fields(mend_half_characters(data))


def mend_half_characters(data: bytes) -> bytes:
    """Put U+FFFD in place of each half of an emoji, as is left when JavaScript cuts a text."""
    if b"\\" not in data or not (b"\\ud" in data or b"\\uD" in data):
        return data
    # With each escaped backslash written as a number, every backslash left begins an escape.
    mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", data.replace(b"\\\\", b"\\u005c"))
    return mended if count else data


def _invoked_route(fields: Fields) -> Route:
    """Return the route that a body sent to `/invocations` is for, if it asks for text."""
    if "messages" in fields:
        return Route.CHAT
    return Route.COMPLETIONS if fields.keys() & {"prompt", "prompt_embeds"} else Route.INVOCATIONS


_Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
_Input = str | list[str | int | list[int | Part] | Part]


class _KnownFields(Struct):
    """Every field that the router reads, on any route."""

    model: Annotated[str, Meta(max_length=MAX_MODEL_LENGTH)] | None = None
    cache_salt: _Id | None = None
    messages: Annotated[list[Part | list[Part]], Meta(min_length=1)] | None = None
    system: Content = None
    instructions: str | None = None
    tools: Raw = Raw()
    prompt: Prompts | None = None
    prompt_embeds: Raw = Raw()
    input: _Input | None = None
    data: Raw = Raw()  # for one of vLLM's input plugins
    encoding_format: Any = None
    previous_input_messages: list[Part] | None = None
    previous_response_id: _Id | None = None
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
    stream: Raw = Raw()
    stream_options: Annotated[Fields, Meta(max_length=MAX_FIELDS)] | None = None


def _with_common_fields(names: str) -> frozenset[str]:
    return frozenset(("model", "cache_salt", *names.split()))


_SAMPLING = "n max_tokens min_tokens temperature return_token_ids stream stream_options"
_SCORE_SIDES = "query queries documents items text_1 text_2 data_1 data_2"

# A field that vLLM ignores on a route is not read there, so it cannot make a request look smaller.
_FIELDS_READ = {
    Route.CHAT: _with_common_fields(f"messages tools max_completion_tokens {_SAMPLING}"),
    Route.CHAT_BATCH: _with_common_fields("messages n max_tokens max_completion_tokens"),
    Route.COMPLETIONS: _with_common_fields(f"prompt prompt_embeds {_SAMPLING}"),
    Route.RESPONSES: _with_common_fields(
        "input previous_input_messages instructions tools max_output_tokens previous_response_id"
        " stream"
    ),
    Route.MESSAGES: _with_common_fields("messages system tools max_tokens stream"),
    **dict.fromkeys(AUDIO_ROUTES, _with_common_fields("n max_completion_tokens stream")),
    **dict.fromkeys(POOLING_ROUTES, _with_common_fields("input messages data encoding_format")),
    Route.INVOCATIONS: _with_common_fields(f"input data encoding_format {_SCORE_SIDES}"),
    **dict.fromkeys(SCORING_ROUTES, _with_common_fields(_SCORE_SIDES)),
}
_ALWAYS_READ = _with_common_fields("")

# Other fields that a template may write into each prompt. Only their length is read.
_TEMPLATE_FIELDS: dict[Route, tuple[str, ...]] = {
    Route.CHAT: ("documents", "chat_template", "chat_template_kwargs"),
    Route.CHAT_BATCH: ("chat_template", "chat_template_kwargs"),
    Route.COMPLETIONS: ("suffix",),
    Route.RESPONSES: ("chat_template_kwargs",),
    Route.MESSAGES: ("chat_template_kwargs",),
    Route.DECISIONS: ("state", "instructions", "chat_template_kwargs"),
    Route.INVOCATIONS: ("instruction", "chat_template", "chat_template_kwargs"),
    **dict.fromkeys(POOLING_ROUTES, ("chat_template", "chat_template_kwargs")),
    **dict.fromkeys(SCORING_ROUTES, ("instruction", "chat_template_kwargs")),
}

# The field that the error names when a body has no prompt.
_REQUIRED_FIELD = {
    Route.CHAT: "messages",
    Route.CHAT_BATCH: "messages",
    Route.MESSAGES: "messages",
    Route.COMPLETIONS: "prompt",
    Route.RESPONSES: "input",
    Route.INVOCATIONS: "messages",
    Route.COHERE_EMBED: "texts",
    Route.GENERATIVE_SCORING: "items",
    Route.DECISIONS: "questions",
    **dict.fromkeys(POOLING_ROUTES, "input"),
    **dict.fromkeys(SCORING_ROUTES, "documents"),
}

_XARGS = "vllm_xargs"  # vLLM merges this object with some of the steering fields
_CHECKED_FIELDS = STEERING_FIELDS.union(
    MEDIA_FIELDS,
    ["texts", "questions"],
    _KnownFields.__struct_fields__,
    [_XARGS],
    *_TEMPLATE_FIELDS.values(),
)

# Like vLLM, it takes "16" and 16.0 for 16.
_decode_known_fields = msgspec.json.Decoder(_KnownFields, strict=False).decode
_decode_xargs = msgspec.json.Decoder(Fields | None).decode


def _drop_unsafe_fields(fields: Fields) -> Fields:
    """Remove the steering fields, and any checked field that is spelt in another letter case.

    Some servers match names in any case, and would read such a field in place of the one that was
    checked. Of a name that is given twice, the decoder has already kept only the last.
    """
    if len(fields) > MAX_FIELDS:
        raise invalid_body(f"it has over {MAX_FIELDS:,} fields")
    for name in list(fields):
        folded = name.casefold()
        if folded in STEERING_FIELDS or (folded != name and folded in _CHECKED_FIELDS):
            del fields[name]
    if _XARGS in fields and (xargs := _decode_xargs(fields[_XARGS])):
        kept = {name: raw for name, raw in xargs.items() if name.casefold() not in STEERING_FIELDS}
        fields[_XARGS] = Raw(msgspec.json.encode(kept))
    return fields


def _read_known_fields(route: Route, fields: Fields) -> _KnownFields:
    wanted = {name: fields[name] for name in _FIELDS_READ.get(route, _ALWAYS_READ) & {*fields}}
    return _decode_known_fields(msgspec.json.encode(wanted))


def _measure_prompt(route: Route, known: _KnownFields, fields: Fields) -> Prompt:
    """Measure the request's prompt, with whatever a template may add to it."""
    prompt = _measure_main_prompt(route, known, fields)
    if not prompt:
        required = _REQUIRED_FIELD[route]
        raise ApiError.bad_request(f"The body needs `{required}`.", param=required)
    added = _TEMPLATE_FIELDS.get(route, ())
    characters = sum([len(fields[name]) for name in added if name in fields])
    if characters:
        prompt = prompt.longer_by(characters // CHARACTERS_PER_TOKEN * prompt.count)
    return prompt


def _measure_main_prompt(route: Route, known: _KnownFields, fields: Fields) -> Prompt | None:
    messages = _input_as_messages(known) if route is Route.RESPONSES else known.messages
    if messages:
        system = known.system or known.instructions
        opening = [Part(_SYSTEM, content=system)] if system else []
        chat = [*opening, *messages]
        if route is Route.MESSAGES:
            chat = [_without_billing_block(message) for message in chat]
        return _measure_chats(chat, known.tools)
    if is_given(known.prompt_embeds):
        return Prompt.of_texts(known.prompt or "").longer_by(TOKENS_PER_MEDIA_PART, has_media=True)
    if known.prompt is not None:
        return Prompt.of_texts(known.prompt)
    if known.input is not None:
        return _measure_input(known.input)
    if documents := known.data_2 or known.documents or known.items or known.text_2:
        queries = known.data_1 or known.query or known.queries or known.text_1
        return Prompt.of_pairs(queries, documents)
    if is_given(known.data):
        return Prompt(TOKENS_PER_MEDIA_PART, has_media=True)
    if route in TOKENIZER_ROUTES or route in AUDIO_ROUTES:
        return Prompt(0)
    return _measure_rare_prompt(route, fields)


def _without_billing_block(message: Part | list[Part]) -> Part | list[Part]:
    """Leave out the block that Claude Code puts in a system message, and vLLM drops.

    It may differ in each request, and would then hide that the rest of the prompt is cached.
    """
    if isinstance(message, Part) and message.role == _SYSTEM and isinstance(message.content, list):
        kept = [part for part in message.content if not _is_billing_block(part)]
        return msgspec.structs.replace(message, content=kept)
    return message


def _is_billing_block(part: Part | str) -> bool:
    text = part.text if isinstance(part, Part) else None
    return bool(text and _BILLING_BLOCK.fullmatch(text)) and part == Part(text=text)


def _measure_rare_prompt(route: Route, fields: Fields) -> Prompt | None:
    """Measure the prompt of a route whose fields are like no other route's."""

    def read(name: str, kind: Any) -> Any:
        return msgspec.json.decode(fields.get(name, b"null"), type=kind | None) or ()

    if route is Route.GENERATIVE_SCORING and (items := read("items", Prompts)):
        prompt = Prompt.of_texts(items)
        return prompt.longer_by(estimate_tokens(read("query", Prompts) or "") * prompt.count)
    if route is Route.DECISIONS and (questions := read("questions", Fields)):
        media = sum([len(read(name, list[Raw])) for name in ("images", "audio", "videos")])
        text = len(fields["questions"]) // CHARACTERS_PER_TOKEN
        count = len(questions)
        return Prompt(text + media * TOKENS_PER_MEDIA_PART * count, count, has_media=bool(media))
    if route is Route.COHERE_EMBED:
        pictures = [Part(image_url=image) for image in read("images", list[Raw])]
        inputs = [*read("texts", list[str]), *pictures, *read("inputs", list[Part])]
        return Prompt.of_pairs(None, inputs) if inputs else None
    return None


def _input_as_messages(known: _KnownFields) -> list[Part]:
    """Return the conversation in a request to the Responses API."""
    earlier = known.previous_input_messages or []
    if isinstance(known.input, str):
        return [*earlier, Part(Raw(b'"user"'), content=known.input)]
    return [*earlier, *(item for item in known.input or () if isinstance(item, Part))]


def _measure_input(given: _Input) -> Prompt:
    """Measure an `input` of texts or token ids, or of conversations, which vLLM embeds too."""
    if isinstance(given, list) and given:
        first = given[0][0] if isinstance(given[0], list) and given[0] else given[0]
        if isinstance(first, Part):
            return _measure_chats(given, Raw())
    return Prompt.of_texts(cast(Prompts, given))


def _measure_chats(items: Sequence[object], tools: Raw) -> Prompt:
    """Measure a list of messages, or a batch, which is a list of such lists."""
    chats = [item for item in items if isinstance(item, list)] or [list(items)]
    first, *others = ([m for m in chat if isinstance(m, Part)] for chat in chats)
    prompt = Prompt.of_chat(first, tools)
    if not others:
        return prompt
    batch = Prompt.of_batch([prompt, *(Prompt.of_chat(chat, Raw()) for chat in others)])
    # Each chat has the tools too, but they are read only once: they may be most of the body.
    return batch.longer_by(len(others) * estimate_tokens(str(tools, "utf-8")))
