"""Which requests can be continued from their token ids, and the request that does it.

Only fields that are known to survive the move are allowed, so a new one errs on the safe side.
"""

from typing import Any

import msgspec
from msgspec import Raw

from router.config.bounds import NO_BOUNDS
from router.request.body import CHUNKED, Body, Route

COMPLETION_MAX_TOKENS = 16  # OpenAI's default, which vLLM keeps. A chat has none.

# These mean the same on both routes, and do not tell the prompt from the output.
_CARRIED = frozenset(
    """
    model stream temperature top_p top_k min_p repetition_penalty logit_bias allowed_token_ids
    stop_token_ids ignore_eos skip_special_tokens include_stop_str_in_output
    cache_salt session_id user
    """.split()  # noqa: SIM905
)
# These have done their work once the prompt is token ids, or the router sees to them.
_SPENT = frozenset(
    """
    messages prompt documents chat_template chat_template_kwargs reasoning_effort
    add_generation_prompt continue_final_message add_special_tokens truncate_prompt_tokens
    truncation_side max_tokens max_completion_tokens min_tokens stream_options return_token_ids
    metadata store service_tier prompt_cache_key safety_identifier parallel_tool_calls
    """.split()  # noqa: SIM905
)
# Any other field must be null, or have a value that switches it off.
_OFF: dict[str, tuple[Any, ...]] = {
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
_SHORT = 32  # bytes; no value that switches a field off is longer


def is_resumable(body: Body) -> bool:
    if body.route not in CHUNKED or not body.streamed:
        return False
    if body.sequences != 1 or body.prompt.has_media:
        return False
    others = body.fields.keys() - _CARRIED - _SPENT
    if body.greedy:
        others.discard("seed")
    return all(_is_off(name, body.fields[name]) for name in others)


def output_limit(body: Body) -> int | None:
    """None where the answer may run to the end of the context."""
    default = COMPLETION_MAX_TOKENS if body.route is Route.COMPLETIONS else None
    return body.max_output_tokens or default


def continuation(body: Body, prompt: list[int], output: list[int], limit: int) -> Body:
    """A completion, since only that route takes token ids."""
    fields: dict[str, object] = {name: body.fields[name] for name in body.fields.keys() & _CARRIED}
    fields |= {"prompt": prompt + output, "max_tokens": limit - len(output)}
    if body.min_tokens > len(output):
        fields["min_tokens"] = body.min_tokens - len(output)
    return Body(Route.COMPLETIONS, msgspec.json.encode(fields), NO_BOUNDS)


def _is_off(name: str, value: Raw) -> bool:
    """Compared as JSON, in which `false` is not `0`."""
    if len(value) > _SHORT:
        return False
    written = bytes(value).replace(b" ", b"")
    return written in map(msgspec.json.encode, (None, *_OFF.get(name, ())))
