"""Finds out how long an engine lets an answer run, and whether it could resume a stream.

vLLM lists its sampling defaults nowhere. But the first event of a streamed response repeats the
settings in force, and comes before the model has run. So a few such streams are opened and dropped.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import msgspec

from router.engines.connection import HttpError, Response

PENALTIES = ("presence_penalty", "frequency_penalty")  # they count output, but not the prompt
MAX_EVENT_BYTES = 2**20
_NO_ANSWER = (HttpError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError, RecursionError)

Ask = Callable[[str, dict[str, object] | None], Awaitable[Response]]  # a GET if it has no fields


@dataclass(frozen=True, slots=True)
class Traits:
    """What is known of an engine. The defaults are those of one that has told us nothing."""

    context_length: int | None = None
    default_limit: int | None = None  # its model's own `max_new_tokens`
    limit_is_ceiling: bool = False  # whether that also holds against a request that asks for more
    penalties: tuple[str, ...] = ()  # those that its model's defaults switch on
    can_resume: bool = False  # whether all of that is known, and it serves `/detokenize`
    down: bool = False  # it could not be reached, so nothing can be said of it

    def output_limit(self, asked: int | None) -> int | None:
        """Return the most tokens that a sequence gets, or None if it may fill the context."""
        if asked and self.default_limit and self.limit_is_ceiling:
            return min(asked, self.default_limit)
        return asked or self.default_limit


class ModelCard(msgspec.Struct):
    """One entry of `/v1/models`."""

    id: str = ""
    max_model_len: int | None = None  # an adapter has none


class ModelList(msgspec.Struct):
    """The answer of `/v1/models`."""

    data: list[ModelCard]


class Detokenized(msgspec.Struct):
    """The answer of `/detokenize`."""

    prompt: str


class _Settings(msgspec.Struct):
    """The sampling settings that a response repeats."""

    max_output_tokens: int
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class _Created(msgspec.Struct):
    """The first event of a streamed response."""

    response: _Settings


async def discover(ask: Ask, timeout: float) -> Traits:
    """Ask an engine for its traits, and return those that it gave before it first failed to.

    Only a server that lists `max_model_len`, as vLLM does, is sent anything that could cost money.
    """
    traits = Traits(down=True)
    with contextlib.suppress(*_NO_ANSWER):
        async with asyncio.timeout(timeout):
            with await ask("/v1/models", None) as response:
                traits = Traits()
                cards = msgspec.json.decode(await response.read(), type=ModelList).data
            if lengths := [card.max_model_len for card in cards if card.max_model_len]:
                traits = Traits(min(lengths))
                traits = await _with_sampling_defaults(traits, ask)
                with await ask("/detokenize", {"tokens": [0]}) as response:
                    msgspec.json.decode(await response.read(), type=Detokenized)
                traits = replace(traits, can_resume=True)
    return traits


async def _with_sampling_defaults(traits: Traits, ask: Ask) -> Traits:
    short = await _settings_for(ask, input="Hi")
    long = await _settings_for(ask, input="Hi, and one, two, three, four")
    traits = replace(traits, penalties=tuple(name for name in PENALTIES if getattr(short, name)))
    limit = short.max_output_tokens
    if limit != long.max_output_tokens:  # it is only what the prompt leaves of the context
        return traits
    raised = await _settings_for(ask, input="Hi", max_output_tokens=limit + 1)
    return replace(traits, default_limit=limit, limit_is_ceiling=raised.max_output_tokens == limit)


async def _settings_for(ask: Ask, **fields: object) -> _Settings:
    with await ask("/v1/responses", fields | {"stream": True, "store": False}) as response:
        async for line in response.lines(MAX_EVENT_BYTES):
            if line.startswith(b"data:"):
                return msgspec.json.decode(line[5:], type=_Created).response
    raise HttpError("it streamed no response")
