"""Notices which prompts an engine has evicted from its prefix cache, for the Router to hear of.

It looks up a few of each prompt's blocks now and then, so it needs no hook in the cache. It names a
prompt by the Router's id for the request, so no token, hash or salt leaves the engine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from router.engine_protocol import MAX_WATCHED_PROMPTS, UNRANKED

MARKS = 32  # the blocks of a prompt that are looked up, evenly spread
MIN_TOKENS = 256  # a shorter prompt is not worth its place among those watched
LOOK_INTERVAL = 0.2  # seconds between two looks at the cache of a busy engine
REPEAT_SECONDS = 1.0  # how long an eviction stays in the reports, since a reader may miss some

Hash = TypeVar("Hash")


@dataclass(slots=True)
class _Prompt(Generic[Hash]):
    """The marks of a prompt that were still cached at the last look."""

    marks: list[Hash]
    shares: list[float]  # of the prompt's tokens, up to the end of each mark


class CacheWatch(Generic[Hash]):
    """Watches the prompts of the latest requests to have left one engine."""

    def __init__(self, is_cached: Callable[[Hash], object], block_tokens: int) -> None:
        self._is_cached = is_cached
        self._block_tokens = block_tokens
        self._prompts: dict[int, _Prompt[Hash]] = {}  # by request, oldest first
        self._evicted: dict[int, tuple[float, float]] = {}  # by request: when, and the share left
        self._next_look = 0.0

    def started(self, request: int) -> None:
        """Forget an earlier attempt of a request that has come back."""
        self._prompts.pop(request, None)
        self._evicted.pop(request, None)

    def ended(self, request: int, prompt_tokens: int, blocks: Sequence[Hash]) -> None:
        """Begin to watch a prompt. `blocks` has the hash of each of its leading full blocks."""
        if request == UNRANKED.request or prompt_tokens < MIN_TOKENS or request in self._prompts:
            return
        count = min(len(blocks), prompt_tokens // self._block_tokens)
        ends = range(count, 0, -(count // MARKS + 1))[::-1]
        shares = [round(end * self._block_tokens / prompt_tokens, 4) for end in ends]
        self._prompts[request] = _Prompt([blocks[end - 1] for end in ends], shares)
        if len(self._prompts) > MAX_WATCHED_PROMPTS:
            del self._prompts[next(iter(self._prompts))]

    def evictions(self, now: float, is_idle: bool) -> dict[int, float]:
        """Return what goes in `EngineReport.evicted`. An engine that goes idle looks at once."""
        if is_idle or now >= self._next_look:
            self._next_look = now + LOOK_INTERVAL
            self._look(now)
        return {request: share for request, (_, share) in self._evicted.items()}

    def _look(self, now: float) -> None:
        """Find the prompts that have lost their last mark. A cache evicts a prompt's tail first."""
        is_cached = self._is_cached
        since = now - REPEAT_SECONDS
        self._evicted = {key: each for key, each in self._evicted.items() if each[0] > since}
        shrunk = [
            (request, prompt)
            for request, prompt in self._prompts.items()
            if not (prompt.marks and is_cached(prompt.marks[-1]))
        ]
        for request, prompt in shrunk:
            marks = prompt.marks
            while marks and not is_cached(marks[-1]):
                marks.pop()
            self._evicted[request] = now, prompt.shares[len(marks) - 1] if marks else 0.0
            if not marks:
                del self._prompts[request]
