"""A request's body: checked and sized once, then passed on with its fields as they came."""

import codecs
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from router.bounds import DEFAULT_BOUNDS, Bounds
from router.errors import ApiError
from router.relay import media
from router.relay.known import BodyFields, Fields, prompt_of, read_known
from router.relay.prompt import Prompt
from router.relay.route import CHUNKED, GENERATING, TEMPLATED, Route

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
