"""The tokens that a request is charged for, from the usage of any of the APIs."""

import msgspec
from msgspec import Struct

from router.request.body import FREE, Body, Size
from router.request.prompt import tokens_in

# Where the APIs put what the model wrote.
_WRITTEN = frozenset(
    {"text", "content", "reasoning", "reasoning_content", "thinking", "arguments", "name"}
)
_NOT_WRITTEN = frozenset({"tools", "tool_choice", "logprobs", "prompt_logprobs", "metadata"})


class _Details(Struct):
    cached_tokens: Size | None = None


class Usage(Struct):
    prompt_tokens: Size | None = None
    completion_tokens: Size | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: object = None  # vLLM gives these when it has a reasoning parser
    # The Responses API's names, and Anthropic's, whose input leaves out what the cache counts.
    input_tokens: Size | None = None
    output_tokens: Size | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Size | None = None
    cache_creation_input_tokens: Size | None = None

    @property
    def read(self) -> int:
        cache = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return self.prompt_tokens or (self.input_tokens or 0) + cache

    @property
    def cached(self) -> int | None:
        details = self.prompt_tokens_details or self.input_tokens_details
        return details.cached_tokens if details else self.cache_read_input_tokens

    @property
    def written(self) -> int | None:
        return self.output_tokens if self.completion_tokens is None else self.completion_tokens


class TokenCount:
    """All 0 until an engine has worked on the request. Right at any moment, however it ends."""

    # Past 30 attributes in its dict, each waiting request's rewriter would take a kilobyte more.
    __slots__ = (
        "_billed",
        "_estimate",
        "_input_guessed",
        "_output_guessed",
        "_wasted",
        "_writes",
        "cached_tokens",
        "input_tokens",
        "output_tokens",
        "redone_tokens",
    )

    def __init__(self, body: Body) -> None:
        self.input_tokens = 0  # the cached ones among them
        self.cached_tokens = 0
        self.output_tokens = 0
        self.redone_tokens = 0  # read or written again after a pause or a failure; not billed
        self._estimate = body.prompt.tokens
        self._wasted = 0
        self._billed = body.route not in FREE
        self._writes = body.max_output_tokens != 0
        self._input_guessed = self._output_guessed = False

    @property
    def estimated(self) -> bool:
        """Whether any count is ours, for want of the engine's."""
        return self._input_guessed or self._output_guessed

    def guess(self, output_tokens: int) -> None:
        """For work of which the engine has said nothing yet."""
        self.input_tokens, self.output_tokens = self._estimate, output_tokens
        self._input_guessed = self._billed
        self._output_guessed = self._writes

    def forgive(self) -> None:
        """The client has had nothing of the work so far, through no fault of its own."""
        self._wasted = self._estimate + self.output_tokens
        self.input_tokens = self.cached_tokens = self.output_tokens = 0
        self._input_guessed = self._output_guessed = False

    def _redo(self) -> None:
        """A continuation reads or writes everything so far again."""
        self.redone_tokens += self._wasted + self.input_tokens + self.output_tokens
        self._wasted = 0

    def _take_input(self, usage: Usage) -> None:
        if read := usage.read:
            self.input_tokens, self._input_guessed = read, False
            self.cached_tokens = min(usage.cached or self.cached_tokens, read)

    def _take_totals(self, usage: Usage) -> None:
        self._take_input(usage)
        if (written := usage.written) is not None:
            self.output_tokens, self._output_guessed = written, False


def estimate_output(answer: bytes) -> int:
    try:
        return _tokens_written(msgspec.json.decode(answer))
    except (ValueError, RecursionError):
        return tokens_in(answer.decode("latin-1"))


def _tokens_written(node: object, name: str = "") -> int:
    if isinstance(node, dict):
        return sum(_tokens_written(v, k) for k, v in node.items() if k not in _NOT_WRITTEN)
    if isinstance(node, list):
        return sum(_tokens_written(each, name) for each in node)
    return tokens_in(node) if isinstance(node, str) and name in _WRITTEN else 0
