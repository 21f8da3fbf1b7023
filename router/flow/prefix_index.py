"""Which prompts one replica has in its prefix cache."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from policies import Request
from router.engine_protocol import MAX_WATCHED_PROMPTS, EngineReport

ASSUMED_KV_CAPACITY = 500_000  # tokens, for an engine that does not say
MAX_INDEXED_BLOCKS = 65_536
# An engine that reports its evictions is believed, up to this many times its capacity. The bound
# clears away the prompts whose eviction went unheard.
REPORTED_SLACK = 2


class _Prompt:
    """One request's prompt. Each block belongs to the last prompt that used it."""

    __slots__ = ("block_tokens", "hashes", "start", "tokens")

    def __init__(self, request: Request) -> None:
        # Its own blocks, from number `start` on. They are let go once no report is expected.
        self.hashes = request.prefix_hashes
        self.start = 0
        self.tokens = request.input_tokens
        self.block_tokens = request.prefix_block_tokens

    def give_up(self, blocks: int) -> None:
        """Leave its first `blocks` to a later prompt, so that a session's turns cost as one."""
        self.hashes = self.hashes[blocks - self.start :]
        self.start = blocks


class PrefixIndex:
    """What one replica has in its prefix cache. A wrong entry costs only time.

    A prompt counts as cached from its dispatch until the engine reports that it is evicted. For an
    engine that does not report, the index evicts as vLLM would: the least recently used first, and
    a prompt's tail before its head.
    """

    def __init__(self) -> None:
        self.capacity = ASSUMED_KV_CAPACITY
        self._offload_tokens = 0
        self._evicted: dict[int, float] | None = None  # as last reported
        self._blocks: OrderedDict[int, _Prompt] = OrderedDict()  # by hash
        self._prompts: OrderedDict[int, _Prompt] = OrderedDict()  # the latest, by request
        self._tokens = 0

    def cached_tokens(self, request: Request) -> int:
        """Return how many tokens of a request's prompt are probably cached."""
        hashes = request.prefix_hashes
        if not hashes or hashes[0] not in self._blocks:
            return 0
        matched = self._leading_blocks(hashes)
        # The last token is always computed.
        return max(min(matched * request.prefix_block_tokens, request.input_tokens - 1), 0)

    def add(self, request: Request) -> None:
        """Record a prompt's blocks as just used, and evict what no longer fits."""
        blocks = self._blocks
        prompt = _Prompt(request)
        tokens = self._tokens + prompt.block_tokens * len(prompt.hashes)
        depth = len(prompt.hashes)
        for block in reversed(request.prefix_hashes):
            if earlier := blocks.pop(block, None):
                tokens -= earlier.block_tokens
                if depth > earlier.start:
                    earlier.give_up(depth)
            blocks[block] = prompt
            depth -= 1
        most = max(self.capacity, self._offload_tokens)
        if self._evicted is not None:
            most *= REPORTED_SLACK
        while tokens > most or len(blocks) > MAX_INDEXED_BLOCKS:
            tokens -= blocks.popitem(last=False)[1].block_tokens
        self._tokens = tokens
        self._await_reports(request.id, prompt)

    def take_report(self, report: EngineReport | None) -> None:
        """Remove what the engine has newly evicted. With None, go back to guessing."""
        known = self._evicted or {}
        self._evicted = report.evicted if report else None
        self._offload_tokens = report.offload_tokens if report else 0
        if self._evicted and self._evicted != known:
            for request, share in self._evicted.items() - known.items():
                if prompt := self._prompts.get(request):
                    self._cut(prompt, int(share * prompt.tokens) // max(prompt.block_tokens, 1))
                    if not share:
                        del self._prompts[request]

    def _await_reports(self, request: int, prompt: _Prompt) -> None:
        """Keep a prompt's hashes for as long as the engine may report on it."""
        if earlier := self._prompts.pop(request, None):
            earlier.hashes = ()
        if self._evicted is None:
            prompt.hashes = ()
            return
        self._prompts[request] = prompt
        if len(self._prompts) > MAX_WATCHED_PROMPTS:
            self._prompts.popitem(last=False)[1].hashes = ()

    def _cut(self, prompt: _Prompt, kept: int) -> None:
        """Remove a prompt's blocks after the first `kept`, but for those of a later prompt."""
        blocks = self._blocks
        kept = max(kept - prompt.start, 0)
        for block in prompt.hashes[kept:]:
            if blocks.get(block) is prompt:
                del blocks[block]
                self._tokens -= prompt.block_tokens
        prompt.hashes = prompt.hashes[:kept]

    def _leading_blocks(self, hashes: Sequence[int]) -> int:
        """Return how many of a prompt's first blocks are here.

        Hashes are chained and tails are evicted first, so those present come before those absent.
        """
        return bisect.bisect_left(hashes, True, key=lambda block: block not in self._blocks)
