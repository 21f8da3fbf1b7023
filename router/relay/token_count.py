"""Counts the tokens that a request is billed for, from the usage that any of the APIs reports."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from router.request.body import TOKENIZER_ROUTES, Body, Count
from router.request.prompt import AUDIO_TOKENS_PER_SECOND, estimate_tokens

# The fields in which the APIs put what the model wrote.
_OUTPUT_FIELDS = frozenset(
    {"text", "content", "reasoning", "reasoning_content", "thinking", "arguments", "name"}
)
# Fields that may hold some of the above, though nothing in them is output.
_NON_OUTPUT_FIELDS = frozenset({"tools", "tool_choice", "logprobs", "prompt_logprobs", "metadata"})


class _InputDetails(Struct):
    """The breakdown of the input in a `Usage`."""

    cached_tokens: Count | None = None


class Usage(Struct):
    """The `usage` object of an answer or an event, with the fields of all the APIs."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _InputDetails | None = None
    completion_tokens_details: object = None  # vLLM gives these when it has a reasoning parser
    # The Responses API's names, and Anthropic's, whose `input_tokens` leaves out the cache's two.
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _InputDetails | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    seconds: Annotated[float, Meta(ge=0, lt=2**24)] | None = None  # of a transcription's sound

    @property
    def total_input(self) -> int:
        """The input tokens, including the cached ones, or 0 if they are not given."""
        cache = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        sound = round((self.seconds or 0) * AUDIO_TOKENS_PER_SECOND)
        return self.prompt_tokens or (self.input_tokens or 0) + cache or sound

    @property
    def cached_input(self) -> int | None:
        details = self.prompt_tokens_details or self.input_tokens_details
        return details.cached_tokens if details else self.cache_read_input_tokens

    @property
    def total_output(self) -> int | None:
        return self.output_tokens if self.completion_tokens is None else self.completion_tokens


class TokenCount:
    """The tokens to bill for one request, which are right at any moment, however it ends.

    All are 0 until an engine has worked on the request. They are the engine's own counts where it
    gives them, and estimates otherwise.
    """

    # `Rewriter` extends this class. With over 30 attributes in its dict, the rewriter of each
    # waiting request would take a kilobyte more.
    __slots__ = (
        "_billed",
        "_generates",
        "_input_estimated",
        "_output_estimated",
        "_prompt_estimate",
        "_unbilled_tokens",
        "cached_tokens",
        "input_tokens",
        "output_tokens",
        "redone_tokens",
    )

    def __init__(self, body: Body) -> None:
        self.input_tokens = 0  # including the cached ones
        self.cached_tokens = 0
        self.output_tokens = 0
        self.redone_tokens = 0  # read or written again after a pause or a failure; not billed
        self._prompt_estimate = body.prompt.tokens
        self._unbilled_tokens = 0  # the work of an interrupted attempt, which the next does again
        self._billed = body.route not in TOKENIZER_ROUTES
        self._generates = body.max_output_tokens != 0
        self._input_estimated = self._output_estimated = False

    @property
    def estimated(self) -> bool:
        """Whether any count is an estimate, because the engine has not given it."""
        return self._input_estimated or self._output_estimated

    def bill_estimate(self, output_tokens: int) -> None:
        """Bill the prompt's estimated size and this much output, until the engine gives counts."""
        self.input_tokens = self._prompt_estimate
        self.output_tokens = output_tokens
        self._input_estimated = self._billed
        self._output_estimated = self._generates

    def forgive(self) -> None:
        """Bill nothing for the work so far, which the client lost through no fault of its own."""
        self._unbilled_tokens = self._prompt_estimate + self.output_tokens
        self.input_tokens = self.cached_tokens = self.output_tokens = 0
        self._input_estimated = self._output_estimated = False

    def _count_redone(self) -> None:
        """Count all the work so far as redone, since a new attempt reads or writes it again."""
        self.redone_tokens += self._unbilled_tokens + self.input_tokens + self.output_tokens
        self._unbilled_tokens = 0

    def _take_input(self, usage: Usage) -> None:
        """Take the engine's count of the input, if `usage` has one."""
        if tokens := usage.total_input:
            self.input_tokens = tokens
            self._input_estimated = False
            self.cached_tokens = min(usage.cached_input or self.cached_tokens, tokens)

    def _take_totals(self, usage: Usage) -> None:
        """Take the engine's counts of the input and of the whole output, where `usage` has them."""
        self._take_input(usage)
        tokens = usage.total_output
        if tokens is not None:
            self.output_tokens = tokens
            self._output_estimated = False


def estimate_output(answer: bytes) -> int:
    """Estimate the tokens that the model wrote, in an unstreamed answer that has no usage."""
    try:
        return _estimate_output_in(msgspec.json.decode(answer))
    except (ValueError, RecursionError):
        return estimate_tokens(answer.decode("latin-1"))


def _estimate_output_in(node: object, name: str = "") -> int:
    if isinstance(node, dict):
        keys = node.keys() - _NON_OUTPUT_FIELDS
        return sum(_estimate_output_in(node[key], key) for key in keys)
    if isinstance(node, list):
        return sum(_estimate_output_in(each, name) for each in node)
    return estimate_tokens(node) if isinstance(node, str) and name in _OUTPUT_FIELDS else 0
