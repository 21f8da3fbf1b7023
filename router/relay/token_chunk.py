"""vLLM's chunk in the middle of an answer with one choice, byte for byte. Nearly all are one.

The rewriter's fast path cuts such a chunk, which takes half as long as parsing it and writing it
again. Up to its text, a chunk has the same head as the one before. A pattern matches the rest, and
only if that is valid JSON. It has few alternatives, since each costs as much as fifty letters.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

END = b"}]}\n\n"  # of a chunk that has been cut within its choice

# vLLM escapes only what it must, so no escape is half of a pair.
_TEXT = rb'[^"\\\x00-\x1f]*+(?:\\(?:["\\bfnrt]|u00[01][0-9a-f])[^"\\\x00-\x1f]*+)*+'
_COUNT = rb"[1-9]\d{0,8}+"
_HEAD = re.compile(
    rb'(data: \{"id":"%b","object":"%b","created":(?:0|[1-9]\d*+),"model":)"%b"' % ((_TEXT,) * 3)
    + rb'(,"choices":\[\{"index":0,(?:"(?P<text>text)"|"delta":\{(?:"(?P<chat>content|reasoning)"'
    + rb'|"tool_calls":\[\{"index":(?:0|[1-9]\d*+),"function":\{"arguments")):")'
)

MatchRest = Callable[[bytes, int], re.Match[bytes] | None]


def _rest(after_text: bytes, after_reason: bytes = b"", before_ids: bytes = b"") -> MatchRest:
    """Return what matches all that follows a head.

    The groups are the choice's remainder, its fields of ids, the token ids as JSON, the input and
    output tokens so far, and any details of those.
    """
    choice = rb'%b"%b,"logprobs":null,"finish_reason":null%b' % (_TEXT, after_text, after_reason)
    return re.compile(
        rb'(%b)(%b,"token_ids":([][0-9,nul]*+))\}\],' % (choice, before_ids)
        + rb'"usage":\{"prompt_tokens":(%b),"total_tokens":%b,' % (_COUNT, _COUNT)
        + rb'"completion_tokens":(%b)' % _COUNT
        + rb'(?:,"completion_tokens_details":(?:null|(\{"reasoning_tokens":(?:0|%b)\})))?' % _COUNT
        + rb"\}\}\n\n"
    ).fullmatch


_OF_COMPLETION = _rest(b"", b',"stop_reason":null', b',"prompt_token_ids":null')
_OF_CHAT = _rest(rb"\}")
_OF_TOOL_CALL = _rest(rb"\}\}\]\}")


@dataclass(frozen=True, slots=True)
class Head:
    """How some chunks of a stream begin."""

    from_engine: bytes
    for_client: bytes
    match_rest: MatchRest
    is_plain: bool  # whether their text is the tokens' own, and not the work of a parser


NO_HEAD = Head(b"\xff", b"", _OF_CHAT, False)  # no UTF-8 begins so


def head_of(event: bytes, clients_model: bytes) -> Head:
    """Return an event's head, or `NO_HEAD` if it does not begin as such a chunk does."""
    found = _HEAD.match(event)
    if not found:
        return NO_HEAD
    rest = _OF_COMPLETION if found["text"] else _OF_CHAT if found["chat"] else _OF_TOOL_CALL
    is_plain = bool(found["text"]) or found["chat"] == b"content"
    return Head(found[0], found[1] + clients_model + found[2], rest, is_plain)
