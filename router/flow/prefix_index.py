"""Which prompts one replica has in its prefix cache."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from policies import Request

ASSUMED_KV_CAPACITY = 500_000  # tokens, for an engine that does not say
MAX_INDEXED_BLOCKS = 65_536


class PrefixIndex:
    """What one replica probably has in its prefix cache. A wrong guess costs only time.

    It evicts as vLLM does: the least recently used first, and a prompt's tail before its head.
    """

    def __init__(self) -> None:
        self.capacity = ASSUMED_KV_CAPACITY
        self._blocks: OrderedDict[int, int] = OrderedDict()  # each hash, with its tokens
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
        tokens = self._tokens
        size = request.prefix_block_tokens
        for block in reversed(request.prefix_hashes):
            if block in blocks:
                tokens -= blocks.pop(block)
            blocks[block] = size
            tokens += size
        while tokens > self.capacity or len(blocks) > MAX_INDEXED_BLOCKS:
            tokens -= blocks.popitem(last=False)[1]
        self._tokens = tokens

    def _leading_blocks(self, hashes: Sequence[int]) -> int:
        """Return how many of a prompt's first blocks are here.

        Hashes are chained and tails are evicted first, so those present come before those absent.
        """
        return bisect.bisect_left(hashes, True, key=lambda block: block not in self._blocks)
