"""Which streams can be resumed from their token ids, and the request that resumes one.

That request, the continuation, is a completion whose prompt is the old prompt plus the output so
far. A stream is resumable only if all its fields are known to survive that change, so a field that
vLLM adds later errs on the safe side.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

from router.config.bounds import NO_BOUNDS
from router.request.body import CHUNKED_ROUTES, Body, Route

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default, which vLLM keeps. A chat has none.

# A continuation keeps these. They mean the same in a chat and a completion, and they treat prompt
# tokens and output tokens alike.
_COPIED_FIELDS = frozenset(
    """
    model stream temperature top_p top_k min_p repetition_penalty logit_bias allowed_token_ids
    stop_token_ids ignore_eos skip_special_tokens include_stop_str_in_output
    cache_salt session_id user
    """.split()  # noqa: SIM905
)
# A continuation does without these. They have done their work once the prompt is token ids, or else
# the router applies them itself.
_DROPPED_FIELDS = frozenset(
    """
    messages prompt documents chat_template chat_template_kwargs reasoning_effort
    add_generation_prompt continue_final_message add_special_tokens truncate_prompt_tokens
    truncation_side max_tokens max_completion_tokens min_tokens stream_options return_token_ids
    metadata store service_tier prompt_cache_key safety_identifier parallel_tool_calls
    """.split()  # noqa: SIM905
)
# Any other field must be null, or have a value that switches it off.
_OFF_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "logprobs": (False,),
    "echo": (False,),
    "stop": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}
_MAX_OFF_VALUE_BYTES = 32
_NULL = Raw(b"null")
# A continuation keeps these too, though they are off, since a model's defaults may switch them on.
_PENALTIES = frozenset({"frequency_penalty", "presence_penalty"})


def is_resumable(body: Body) -> bool:
    """Return whether a request's answer could be stopped midway and continued on any replica."""
    if body.route not in CHUNKED_ROUTES or not body.streamed:
        return False
    if body.sequences != 1 or body.prompt.has_media:
        return False
    others = body.fields.keys() - _COPIED_FIELDS - _DROPPED_FIELDS
    if body.greedy:
        others.discard("seed")
    return all(_is_off(name, body.fields[name]) for name in others)


def overrides(body: Body, names: Iterable[str]) -> bool:
    """Return whether a request gives its own value for each of these defaults of a model."""
    return all(body.fields.get(name, _NULL) != _NULL for name in names)


def output_limit(body: Body) -> int | None:
    """Return the most tokens that a sequence may write, or None if it may fill the context."""
    default = DEFAULT_COMPLETION_TOKENS if body.route is Route.COMPLETIONS else None
    return body.max_output_tokens or default


def continuation(body: Body, prompt: list[int], output: list[int], limit: int) -> Body:
    """Return the request for the rest of an answer, which may have `limit` tokens in all.

    It is a completion even for a chat, since only that route takes token ids.
    """
    copied = body.fields.keys() & (_COPIED_FIELDS | _PENALTIES)
    fields: dict[str, object] = {name: body.fields[name] for name in copied}
    fields |= {"prompt": prompt + output, "max_tokens": limit - len(output)}
    if body.min_tokens > len(output):
        fields["min_tokens"] = min(body.min_tokens, limit) - len(output)
    return Body(Route.COMPLETIONS, msgspec.json.encode(fields), NO_BOUNDS)


def _is_off(name: str, value: Raw) -> bool:
    """Return whether a value switches its field off. It is compared as JSON: `false` is not `0`."""
    if len(value) > _MAX_OFF_VALUE_BYTES:
        return False
    written = bytes(value).replace(b" ", b"")
    return written in map(msgspec.json.encode, (None, *_OFF_VALUES.get(name, ())))
